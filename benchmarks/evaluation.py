"""The speed and memory of evaluation, and how often its intervals and conformal sets hold the truth."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import expit

from benchmarks.common import SCRATCH, Figure, run_python, timed
from doctorai.evaluation.assessment import assess
from doctorai.evaluation.calibration.conformal import fit_conformal
from doctorai.evaluation.fairness import fairness
from doctorai.evaluation.metrics.compare import compare
from doctorai.evaluation.metrics.figures import metric
from doctorai.evaluation.metrics.intervals import intervals
from doctorai.evaluation.predictions import Predictions, chunk_rows
from doctorai.evaluation.survival.arrays import duration_predictions


def correlated(generator: np.random.Generator, patients: int, mode: str = "binary") -> dict[str, Predictions]:
    """A model and a noisier rival. Patients have 1 to 8 visits, which share a frailty that neither model sees."""
    patient = np.arange(patients).repeat(generator.integers(1, 9, patients))
    width = {"multiclass": 4, "next-visit": 40}.get(mode, 1)

    def shared() -> np.ndarray:
        return generator.normal(size=(patients, width))[patient]

    known = shared() + generator.normal(0, 0.3, (len(patient), width)) - (3 if mode == "next-visit" else 1)
    actual = known + 2 * shared() + generator.logistic(size=known.shape)
    truth = {"regression": actual, "multiclass": actual.argmax(1)}.get(mode, actual > 0)
    leaving = shared() if mode == "time-to-event" else known

    def scored(odds: np.ndarray) -> Predictions:
        scores = odds if mode == "regression" else expit(odds)
        scores = scores / scores.sum(1, keepdims=True) if mode == "multiclass" else scores
        if mode == "time-to-event":
            days, last_seen = 365 * np.exp(-actual[:, 0] / 2), 730 * np.exp(2 * leaving[:, 0])
            return duration_predictions(np.minimum(days, last_seen), days <= last_seen, scores, 365, patient)
        return Predictions.from_arrays(truth, scores, patient, mode)

    return {"model": scored(known), "rival": scored(known + shared())}


def interval_coverage(mode: str, runs: int, patients: int = 200, resamples: int = 1000) -> dict[str, float]:
    """The share of samples whose 95% interval holds the figure of a very large sample."""
    generator = np.random.default_rng(0)
    population = correlated(generator, patients * (100 if mode == "next-visit" else 1000), mode)
    name = {"next-visit": "recall@10", "regression": "rmse", "time-to-event": "harrell_c"}.get(mode, "auroc")
    true, rival = (metric(each, name) for each in population.values())
    held = []
    for seed in range(runs):
        model, other = correlated(generator, patients, mode).values()
        line = compare({"model": model}, baselines={"rival": other}, names=[name], resamples=resamples, seed=seed)
        by_row = replace(model, ids=pd.DataFrame({"subject_id": np.arange(len(model))}))
        line, naive = line.iloc[0], intervals(by_row, [name], resamples=resamples, seed=seed).iloc[0]
        held.append(
            {
                name: line["low"] <= true <= line["high"],
                "paired difference": line["difference_low"] <= true - rival <= line["difference_high"],
                "resampling visits instead": naive["low"] <= true <= naive["high"],
            }
        )
    return pd.DataFrame(held).mean().to_dict()


def conformal_coverage(mode: str, runs: int, patients: int = 100) -> float:
    """The mean coverage, over new patients, of sets that promise 90%."""
    generator = np.random.default_rng(0)
    coverages = []
    for _ in range(runs):
        calibration, test = (correlated(generator, patients, mode)["model"] for _ in range(2))
        coverages.append(fit_conformal(calibration, 0.1).evaluate(test).loc["coverage", "value"])
    return float(np.mean(coverages))


def false_alarms(runs: int, patients: int = 400, resamples: int = 1000) -> pd.Series:
    """For each fairness measure, how often it finds a gap between four groups of unequal size drawn at random."""
    generator = np.random.default_rng(0)
    found = []
    for seed in range(runs):
        model = correlated(generator, patients)["model"]
        group = generator.choice(4, patients, p=[0.5, 0.3, 0.13, 0.07])[model.patient]
        found.append(fairness(model, group, 0.4, resamples=resamples, seed=seed).gaps.loc["group", "low"] > 0)
    return pd.DataFrame(found).mean()


def random_scores(visits: int, codes: int, seed: int) -> Iterator[np.ndarray]:
    generator, step = np.random.default_rng(seed), chunk_rows(codes)
    for start in range(0, visits, step):
        yield generator.random((min(step, visits - start), codes), np.float32) / 2


def streamed_visits(visits: int, codes: int) -> Predictions:
    """Random next-visit scores, made a chunk at a time, with 8 true codes a visit and 5 visits a patient."""
    generator, rows = np.random.default_rng(0), np.arange(visits)
    labels = generator.integers(codes // 8, size=(visits, 8)) + np.arange(8) * (codes // 8)
    truth = csr_array((np.ones(labels.size, np.int8), labels.ravel(), np.arange(visits + 1) * 8), (visits, codes))
    return Predictions(
        "next-visit",
        [str(code) for code in range(codes)],
        pd.DataFrame({"subject_id": pd.Categorical(rows // 5), "visits_seen": rows % 5 + 1}),
        truth,
        partial(random_scores, visits, codes, 0),
        repeats=truth.multiply(np.arange(codes) % 2 == 0).tocsr() != 0,
        base_rates=generator.beta(0.2, 10, codes),
        attributes=pd.DataFrame({"sex": pd.Categorical.from_codes(rows // 5 % 2, ["female", "male"])}),
    )


def assess_and_report(visits: int, codes: int) -> None:
    """All that `doctorai train` does with a next-visit model's predictions and its three baselines."""
    from doctorai.report.page import write_report

    model, baselines = streamed_visits(visits, codes), {}
    for seed, name in enumerate(["last visit", "own history", "most common"], 1):
        chunks, repeats = partial(random_scores, visits, codes, seed), model.repeats.copy()
        baselines[name] = replace(model, chunks=chunks, repeats=repeats, is_probability=name == "most common")
    write_report(SCRATCH / "report.html", assess({"model": model}, baselines))


def bootstrap_speed(rows: int, resamples: int) -> Iterator[Figure]:
    from sklearn.metrics import roc_auc_score

    generator = np.random.default_rng(0)
    risk = generator.beta(1, 6, rows)
    truth = generator.random(rows) < risk

    def loop() -> None:
        for _ in range(resamples):
            drawn = generator.integers(rows, size=rows)
            roc_auc_score(truth[drawn], risk[drawn])

    ours = timed(lambda: intervals(Predictions.from_arrays(truth, risk), ["auroc"], resamples=resamples), 3)
    theirs = timed(loop)
    name = f"{resamples:,} resamples of AUROC on {rows:,} predictions"
    yield Figure(name, ours, "s", f"a loop over scikit-learn: {theirs:.3g} s, {theirs / ours:.1f}x")


def run(quick: bool = False) -> Iterator[Figure]:
    yield from bootstrap_speed(100_000, 20 if quick else 1000)

    seconds = timed(lambda: assess_and_report(4_600, 760))
    yield Figure("assessment and report, 4,600 visits by 760 codes, 3 baselines", seconds, "s")
    visits = 5_000 if quick else 1_000_000
    large = run_python("-m", "benchmarks.evaluation", visits, 5_000)
    name = f"assessment and report, {visits:,} visits by 5,000 codes, 3 baselines"
    yield Figure(name, large.peak_gb, "GB", f"{large.seconds:.0f} s, making the scores included")

    runs = 10 if quick else 500
    for mode in ("binary", "next-visit", "regression"):
        for name, share in interval_coverage(mode, runs).items():
            yield Figure(f"coverage of 95% intervals, {mode}: {name}", share, "", f"{runs} samples of 200 patients")
    for mode in ("binary", "multiclass", "next-visit", "regression"):
        beside = f"{runs} samples of 100 calibration patients"
        yield Figure(f"coverage of 90% conformal sets, {mode}", conformal_coverage(mode, runs), "", beside)
    for name, share in false_alarms(runs).items():
        yield Figure(f"gaps found between equal groups: {name}", share, "", f"{runs} samples of 400 patients")


if __name__ == "__main__":
    assess_and_report(*map(int, sys.argv[1:]))
