"""How far next visits are predicted above the patient's own history, on UCI as downloaded."""

from collections.abc import Iterator

import numpy as np

import doctorai as dai
from benchmarks._data import data
from benchmarks.accuracy import fitted
from benchmarks.common import SCRATCH, Figure, run_cli
from doctorai.data.next_visit import next_visit_cohort


def margins(name: str, cohort, model: str, seeds: int) -> Iterator[Figure]:
    learners = [fitted(cohort, model, seed)[0] for seed in range(seeds)]
    for split in ("valid", "test"):
        own = dai.metric(learners[0].baselines(split)["own history"], "recall@10")
        gains = [dai.metric(each.predictions(split), "recall@10") - own for each in learners]
        beside = f"over {own:.4f}; by seed {', '.join(f'{gain:.4f}' for gain in gains)}"
        yield Figure(f"{name}, {model}, {split}: recall@10 above own history", np.mean(gains), beside=beside)


def run(quick: bool = False) -> Iterator[Figure]:
    folder, seeds = data("uci-diabetes-130"), 1 if quick else 3
    command = run_cli("train", folder, "--out", SCRATCH / "next-visits")
    yield Figure("doctorai train on UCI as downloaded", command.seconds, "s", f"{command.peak_gb:.1f} GB")
    cohort = next_visit_cohort(folder)
    for model in ("gru", "retain"):
        yield from margins("UCI as downloaded", cohort, model, seeds)
    yield from margins("UCI, diagnoses alone", next_visit_cohort(data("prepared/uci.csv.gz")), "retain", seeds)
