"""Reading the 2019 challenge, and judging 200,000 hourly risks."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.special import expit

import doctorai as dai
from benchmarks._data import data
from benchmarks.common import SCRATCH, Figure, run_python, timed


def hourly_risks(stays: int) -> dict[str, dai.Predictions]:
    """An ensemble, its two members and a baseline, for stays of about 40 hours, of which 7% turn septic."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3.55, 0.55, stays).astype(int) + 1
    stay = np.arange(stays).repeat(lengths)
    hours = np.arange(len(stay)) - (lengths.cumsum() - lengths)[stay] + 1
    to_event = np.where(rng.random(stays) < 0.07, lengths - 3, np.nan)[stay] - hours
    odds = rng.normal(-4.6, 0.9, stays)[stay] + np.nan_to_num(1.8 - to_event / 20).clip(0)
    groups = {name: rng.integers(n, size=stays)[stay] for name, n in {"sex": 2, "site": 2, "unit": 3, "age": 5}.items()}
    noise = {"ensemble": 0.1, "trees": 0.4, "gru": 0.5}
    risks = {name: expit(odds + rng.normal(0, size, len(stay))) for name, size in noise.items()}
    made = partial(dai.hourly_predictions, to_event <= 6, subject_ids=stay, hours=hours, hours_to_event=to_event)
    return {name: made(each, attributes=groups) for name, each in (risks | {"base rate": 0.018 + 0 * odds}).items()}


def run(quick: bool) -> Iterator[Figure]:
    path = next(data("physionet2019").rglob("training_setB*")) if quick else data("physionet2019")
    read = run_python("-c", f"import doctorai; doctorai.read_events({str(path)!r})")
    yield Figure(f"read PhysioNet 2019{', hospital B' * quick}", read.seconds, "s", f"{read.peak_gb:.2f} GB")
    models = hourly_risks(500 if quick else 5000)
    baselines = {"base rate": models.pop("base rate")}

    def judge() -> None:
        dai.write_report(SCRATCH / "hourly.html", dai.assess(models, baselines, threshold=0.03))

    yield Figure(f"assess and report three models' {len(models['gru']):,} hourly risks", timed(judge), "s")
