"""Hourly sepsis on PhysioNet 2019, and the cost of many predictions from one record."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import doctorai as dai
from benchmarks._data import data
from benchmarks.common import SCRATCH, Figure, run_cli, run_python, timed
from doctorai.data.outcomes import outcome_cohort
from doctorai.data.splits import hash_fractions
from doctorai.workflows.settings import Settings
from doctorai.workflows.train import fit_model

FOLDS = 5
LABEL_ROWS = """
import sys, time, numpy as np, pandas as pd
from doctorai.data.outcomes import outcome_cohort
(n, k), day = map(int, sys.argv[1:]), np.datetime64("1990-01-01")
events = {"subject_id": np.arange(n).repeat(600), "time": day + np.tile(np.arange(200).repeat(3) * 7, n)}
events = pd.DataFrame(events | {"code": np.random.default_rng(0).integers(500, size=600 * n)})
labels = {"subject_id": np.arange(n).repeat(k), "prediction_time": day + np.tile((np.arange(k) + 1) * 1400 // k, n)}
labels, start = pd.DataFrame(labels | {"boolean_value": np.arange(n * k) % 7 == 0}), time.perf_counter()
outcome_cohort(events, labels)
print(time.perf_counter() - start)
"""


def scored(events: pd.DataFrame, is_test: np.ndarray) -> tuple[float, float]:
    """Utility and AUROC on the subjects that `is_test` marks. A tenth of the rest validate, and set the threshold."""
    subjects = events["subject_id"].array
    splits = np.select([is_test, hash_fractions(subjects.categories, b"valid") < 0.1], [2, 1], 0)
    events = events.assign(split=pd.Categorical.from_codes(splits[subjects.codes], ["train", "valid", "test"]))
    settings = Settings(task="sepsis")
    learner = fit_model(outcome_cohort(events, "sepsis"), settings, 0, lambda line: None)[settings.model]
    predictions = learner.predictions("test")
    return dai.metric(predictions, "utility", learner.threshold), dai.metric(predictions, "auroc")


def accuracy(events: pd.DataFrame, quick: bool) -> Iterator[Figure]:
    subjects, folds = events["subject_id"].array.categories, []
    for fold in range(1 if quick else FOLDS):
        folds.append(scored(events, np.floor(hash_fractions(subjects, b"fold") * FOLDS) == fold))
        yield Figure(f"Sepsis, fold {fold}: utility", folds[-1][0], beside=f"AUROC {folds[-1][1]:.3f}")
    (utility, auroc), spread = np.mean(folds, 0), np.std(folds, 0)[0]
    yield Figure("Sepsis, mean utility", utility, beside=f"± {spread:.3f}, AUROC {auroc:.3f}; the winner .430 ± .018")
    for trained, tested in () if quick else ("AB", "BA"):
        utility, auroc = scored(events, subjects.isin(events["subject_id"][events["code"] == f"HOSPITAL//{tested}"]))
        yield Figure(f"Sepsis, from hospital {trained} to {tested}: utility", utility, beside=f"AUROC {auroc:.3f}")


def speed(events: pd.DataFrame) -> Iterator[Figure]:
    learn = dai.gru_learner(dai.outcome_dls(events, "sepsis"))
    with learn.no_bar(), learn.no_logging():
        yield Figure("Sepsis, a GRU's epoch with its validation", timed(lambda: learn.fit_one_cycle(2)) / 2, "s", "10")
    trained = run_cli("train", data("physionet2019"), "--task", "sepsis", "--out", SCRATCH / "sepsis")
    yield Figure("doctorai train --task sepsis", trained.seconds, "s", "240")
    yield Figure("doctorai train --task sepsis, peak memory", trained.peak_gb, "GB", "4")


def label_rows(patients: int) -> Iterator[Figure]:
    for each in (10, 100):
        built, name = run_python("-c", LABEL_ROWS, patients, each), f"{patients * each:,} label rows"
        yield Figure(f"A cohort of {name} over {600 * patients:,} events", float(built.output), "s")
        yield Figure(f"A cohort of {name}, peak memory", built.peak_gb, "GB", "1.5")


def run(quick: bool) -> Iterator[Figure]:
    yield from label_rows(500 if quick else 5000)
    events = dai.synthetic_sepsis(1000) if quick else dai.read_events(data("physionet2019"))
    yield from () if quick else speed(events)
    yield from accuracy(events, quick)
