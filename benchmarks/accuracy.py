"""What the defaults achieve on the open data."""

import time
from collections.abc import Iterator

import numpy as np

import doctorai as dai
from benchmarks._data import data
from benchmarks.common import Figure
from doctorai.data.batches.samples import batches_of
from doctorai.data.events.timeline import MIN_GAP
from doctorai.data.next_visit import next_visit_cohort
from doctorai.workflows.settings import Settings
from doctorai.workflows.train import fit_model

RECALLS = ("recall@10", "recall@20", "recall@30")


def fitted(cohort, model: str, seed: int = 0):
    """What `doctorai train` fits, and the seconds that it took."""
    start = time.perf_counter()
    learners = fit_model(cohort, Settings(model), seed, log=lambda line: None)
    return learners[model], time.perf_counter() - start


def next_visits(name: str, seeds: int) -> Iterator[Figure]:
    cohort = next_visit_cohort(data(f"prepared/{name}.csv.gz"))
    for model, n in {"gru": seeds, "xgboost": 1}.items():
        learners, seconds = zip(*(fitted(cohort, model, seed) for seed in range(n)), strict=True)
        yield Figure(f"{name}, {model}: fit and calibrate", np.median(seconds), "s")
        if learners[0].predictor().predicts_gaps:
            yield gap_intervals(learners[0])
        for split in ("valid", "test"):
            own, made = learners[0].baselines(split)["own history"], [each.predictions(split) for each in learners]
            for recall in RECALLS:
                values, baseline = [dai.metric(each, recall) for each in made], dai.metric(own, recall)
                beside = f"{np.mean(values) - baseline:+.4f} over own history's {baseline:.4f}"
                yield Figure(f"{name}, {model}, {split}: {recall}, mean of {n}", np.mean(values), beside=beside)


def gap_intervals(learner) -> Figure:
    samples, predictor = learner.cohort["test"], learner.predictor()
    _, low, high = np.exp(np.concatenate([predictor.log_gaps(batch) for batch in batches_of(samples)])).T
    gaps = samples.targets["gap"].clip(MIN_GAP)
    return Figure("test gaps inside their 80% interval", np.mean((low <= gaps) & (gaps <= high)))


def run(quick: bool = False) -> Iterator[Figure]:
    for name in ("uci", "synthea"):
        yield from next_visits(name, 1 if quick else 3)
