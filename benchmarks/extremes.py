"""Peak memory with very many codes, and with one very long history. Each case runs in a process of its own."""

import json
import resource
import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd

import doctorai as dai
from benchmarks.common import SCRATCH, Figure, run_python, timed

START = np.datetime64("1990-01-01")


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def many_codes(pool: str) -> dict:
    """8,000 patients of 60 events, most of them drawn evenly from `pool` codes."""
    rng, n, found = np.random.default_rng(0), 8000 * 60, {}
    days = rng.integers(0, 3, n) * 30
    code = np.where(rng.random(n) < 0.4, rng.integers(50, size=n), rng.integers(int(pool), size=n))
    events = pd.DataFrame({"subject_id": np.arange(n) // 60, "time": START + days, "code": code})

    def note_epoch(line: str) -> None:
        if line.startswith("epoch"):
            found["trained"] = peak_gb()

    dai.train(events, SCRATCH / "model", model="gru", epochs=1, log=note_epoch)
    return found | {"reported": peak_gb(), "codes": events["code"].nunique()}


def long_history(model: str, visits: str) -> dict:
    """599 patients of 8 visits, and one in training with very many. A visit has 4 of 1,500 codes."""
    from doctorai.data.next_visit import next_visit_cohort

    lengths = np.append(np.full(599, 8), int(visits))
    subject, day = np.arange(600).repeat(4 * lengths), np.concatenate([np.arange(4 * n) // 4 for n in lengths])
    code = np.char.add("C", np.random.default_rng(0).integers(1500, size=len(day)).astype(str))
    split = np.where(subject == 599, "train", np.array(["train"] * 8 + ["valid", "test"])[subject % 10])
    events = pd.DataFrame({"subject_id": subject, "time": START + day, "code": code, "split": split})
    if model == "gru":
        learn = dai.gru_learner(dai.next_visit_dls(events))
        with learn.no_bar(), learn.no_logging():
            learn.fit(1)
    else:
        learn = dai.xgb_learner(next_visit_cohort(events), rounds=2, min_cases=52)
        learn.fit()
    return {"seconds": timed(lambda: dai.explain_prediction(learn, events, 599)), "peak": peak_gb()}


def apart(*arguments: object) -> dict:
    return json.loads(run_python("-m", "benchmarks.extremes", *arguments).output)


def run(quick: bool = False) -> Iterator[Figure]:
    for pool in (3000,) if quick else (30_000, 280_000):
        found = apart("many_codes", pool)
        beside = f"{found['trained']:.2f} after training"
        yield Figure(f"peak memory with the report, {found['codes']:,} codes", found["reported"], "GB", beside)
    visits = 500 if quick else 9000
    for model in ("gru", "xgboost"):
        found = apart("long_history", model, visits)
        yield Figure(f"{model}, one patient of {visits:,} visits: peak memory", found["peak"], "GB")
        yield Figure(f"{model}, one patient of {visits:,} visits: explaining them", found["seconds"], "s")


if __name__ == "__main__":
    print(json.dumps({"many_codes": many_codes, "long_history": long_history}[sys.argv[1]](*sys.argv[2:])))
