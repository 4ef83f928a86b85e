"""The metrics of a time to event: beside scikit-survival's, the coverage of their intervals, and their cost."""

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

import doctorai as dai
from benchmarks.common import SCRATCH, Figure, run_python
from benchmarks.evaluation import interval_coverage
from doctorai.evaluation.predictions import chunk_rows
from doctorai.evaluation.survival.examples import example_risks


def beside_scikit_survival() -> Iterator[Figure]:
    """flchain's deaths by five years, scored by age. Its times are whole days, so many tie."""
    from sksurv import metrics
    from sksurv.datasets import load_flchain

    table, truth = load_flchain()
    died, risk, horizon = truth["death"], 1 / (1 + np.exp((90 - table["age"].to_numpy()) / 8)), 1826.25
    untied = truth.copy()
    untied["futime"] += np.random.default_rng(0).uniform(0.01, 1, len(truth))
    for times, each in (("no tied times", untied), ("whole days", truth)):
        ours = dai.metrics(dai.duration_predictions(each["futime"], died, risk, horizon))
        theirs = {
            "harrell_c": metrics.concordance_index_censored(died & (each["futime"] <= horizon), each["futime"], risk),
            "uno_c": metrics.concordance_index_ipcw(each, each, risk, horizon),
            "auroc": metrics.cumulative_dynamic_auc(each, each, risk, [horizon])[0],
            "brier": metrics.brier_score(each, each, 1 - risk, [horizon])[1],
        }
        gap = max(abs(ours[name] - values[0]) for name, values in theirs.items())
        yield Figure(f"largest gap from scikit-survival in four metrics, flchain, {times}", gap)


def outcome_coverage(runs: int, patients: int = 1000) -> pd.Series:
    """The share of outcomes whose own 95% interval holds the figure of a very large sample."""
    names = ["harrell_c", "uno_c", "auroc", "brier", "observed_over_expected"]
    true = pd.concat(dai.per_outcome(example_risks(200_000, seed), names=names) for seed in range(2))
    true, held = true.groupby("outcome", sort=False).mean(), []
    for seed in range(2, 2 + runs):
        found = dai.per_outcome(example_risks(patients, seed), names=names)
        held.append({name: true[name].between(found[f"{name}_low"], found[f"{name}_high"]).mean() for name in names})
    return pd.DataFrame(held).mean()


def random_risks(rows: int, outcomes: int, seed: int) -> Iterator[np.ndarray]:
    generator, step = np.random.default_rng(seed), chunk_rows(2 * outcomes)
    for start in range(0, rows, step):
        risk = generator.random((min(step, rows - start), outcomes), np.float32) / 50
        yield np.stack([risk / 5, risk], axis=2).reshape(len(risk), -1)


def assess_and_report(rows: int, outcomes: int) -> None:
    """Random risks by two horizons, with 5 rows a patient and 8 onsets a row, beside three baselines."""
    generator, patient = np.random.default_rng(0), np.arange(rows) // 5
    follow_up = np.ceil(generator.exponential(1500, rows))
    columns = generator.integers(outcomes // 8, size=(rows, 8)) + np.arange(8) * (outcomes // 8)
    days = np.ceil(generator.uniform(0.001, 1, (rows, 8)) * follow_up[:, None])
    onsets = csr_array((days.ravel(), columns.ravel(), np.arange(rows + 1) * 8), (rows, outcomes))
    model, *baselines = (
        dai.Predictions(
            "time-to-event",
            [str(outcome) for outcome in range(outcomes)],
            pd.DataFrame({"subject_id": patient}),
            onsets,
            partial(random_risks, rows, outcomes, seed),
            attributes=pd.DataFrame({"sex": patient % 2}),
            horizons=(365.25, 1826.25),
            follow_up=follow_up,
        )
        for seed in range(4)
    )
    SCRATCH.mkdir(parents=True, exist_ok=True)
    found = dai.assess({"model": model}, dict(zip("abc", baselines, strict=True)))
    dai.write_report(SCRATCH / "onset-report.html", found)


def run(quick: bool = False) -> Iterator[Figure]:
    yield from beside_scikit_survival()
    runs = 10 if quick else 500
    for name, share in outcome_coverage(runs).items():
        yield Figure(f"coverage of an outcome's 95% interval: {name}", share, "", f"{runs} samples of 1,000 patients")
    for name, share in interval_coverage("time-to-event", runs).items():
        yield Figure(f"coverage of 95% intervals: {name}", share, "", f"{runs} samples of 200 patients")
    rows, outcomes = (5_000, 40) if quick else (200_000, 1_000)
    large = run_python("-m", "benchmarks.survival_metrics", rows, outcomes)
    name = f"assessment and report, {rows:,} predictions of {outcomes:,} outcomes, 3 baselines"
    yield Figure(name, large.peak_gb, "GB", f"{large.seconds:.0f} s, making the scores included")


if __name__ == "__main__":
    assess_and_report(*map(int, sys.argv[1:]))
