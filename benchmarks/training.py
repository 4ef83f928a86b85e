"""A training epoch of the default model beside the yardsticks, taking turns."""

import json
from collections.abc import Iterator
from statistics import median

from benchmarks.common import Figure, cohort_csv, run_python, yardstick


def run(quick: bool = False) -> Iterator[Figure]:
    for shape in ("inpatient", "outpatient"):
        path, ours, theirs = cohort_csv(shape, 300 if quick else None), [], []
        for _ in range(1 if quick else 3):
            theirs.append(yardstick(path))
            ours.append(run_python("-m", "benchmarks._epoch", path, 3))
        seconds = median(epoch for each in ours for epoch in json.loads(each.output))
        yield Figure(f"{shape}: an epoch of fit_one_cycle", seconds, "s")
        for name in ("dense", "tuned", "floor"):
            other = median(each[name] for each in theirs)
            ratio = f"we take {seconds / other:.2f}x" if name == "floor" else f"we are {other / seconds:.2f}x faster"
            yield Figure(f"{shape}: the {name} yardstick", other, "s", ratio)
        yield Figure(
            f"{shape}: peak memory, from CSV to three validated epochs", max(run.peak_gb for run in ours), "GB"
        )
