"""The onset task on 100,000 outpatients and 1,000 codes: memory, and an epoch beside one of next visits."""

import json
import sys
from collections.abc import Iterator

import pandas as pd

from benchmarks.common import SCRATCH, Figure, cohort_csv, run_python


def run(quick: bool = False) -> Iterator[Figure]:
    patients, file = 5000 if quick else 100_000, SCRATCH / "onsets.parquet"
    run_python("-m", "benchmarks.onset_scale", cohort_csv("outpatient", patients), file)
    runs = {task: run_python("-m", "benchmarks._epoch", file, 1, task) for task in ("next_visit", "onset")}
    seconds = {task: json.loads(each.output)[0] for task, each in runs.items()}
    name = f"{patients:,} outpatients by 1,000 codes"
    yield Figure(f"{name}: peak memory", runs["onset"].peak_gb, "GB", f"next visits {runs['next_visit'].peak_gb:.2f}")
    yield Figure(f"{name}: an onset epoch", seconds["onset"], "s", f"next visits {seconds['next_visit']:.1f}")


if __name__ == "__main__":
    events = pd.read_csv(sys.argv[1], dtype={"code": "category", "split": "category"}, parse_dates=["time"])
    events[events["code"].isin([f"C{i}" for i in range(1000)])].to_parquet(sys.argv[2], index=False)
