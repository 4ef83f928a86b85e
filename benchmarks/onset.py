"""Risks of onset: accuracy beside scikit-survival, recovery of known risks, and cost with many codes."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import doctorai as dai
from benchmarks._data import data
from benchmarks._survival_peers import (
    FOLDS,
    INDEX,
    NAFLD,
    OUTCOMES,
    harrell_c,
    nafld_events,
    peer_score,
    rows_of,
    table_of,
)
from benchmarks.common import SCRATCH, Figure, run_cli, run_python
from doctorai.data.batches.samples import Samples
from doctorai.data.cohort import Cohort
from doctorai.sources.synthetic.onsets import synthetic_onsets, true_risks
from doctorai.workflows.settings import Settings
from doctorai.workflows.train import cohort_for, fit_model

HORIZON = "5y"


def split_of(ids: pd.Series, fold: int) -> np.ndarray:
    """The fold is tested, and an eighth of the others validate. The peers learn from those too."""
    return np.select([ids % FOLDS == fold, ids // FOLDS % 8 == 0], ["test", "valid"], "train")


def fold_of(name: str, fold: int, split_of=split_of) -> Cohort:
    if name == "nafld":
        events = nafld_events().assign(split=lambda events: split_of(events["subject_id"], fold))
        return cohort_for(events, None, Settings(task="onset"))
    table = table_of(name).rename(columns={"id": "subject_id"})
    labels, events = table.assign(split=split_of(table["subject_id"], fold)), None
    features = list(table.columns.drop(["subject_id", "duration", "event"]))
    if name == "pbcseq":  # Each visit's values are events, and the model reads the visits so far
        labels["prediction_time"] = INDEX + pd.to_timedelta(table["day"], "D")
        features, measured = features[:4], features[4:]
        events = labels.melt(["subject_id", "prediction_time"], measured, "code", "numeric_value").dropna()
        events, labels = events.rename(columns={"prediction_time": "time"}), labels.drop(columns=measured)
    return cohort_for(events, labels, Settings(labels=labels, features=features, horizon=f"1y,{HORIZON}"))


def judged(name: str, samples: Samples) -> Samples:
    """The predictions that are compared: for NAFLD, those at the index date."""
    return samples.take(np.flatnonzero(samples.about["prediction_time"] == INDEX)) if name == "nafld" else samples


def risks_of(name: str, predictions: dai.Predictions) -> pd.DataFrame:
    """The five-year risks, indexed as the peers' rows are."""
    rows = predictions.ids["subject_id"].astype(int) if name == "nafld" else predictions.ids["row"]
    return pd.DataFrame(dai.at_horizon(predictions, HORIZON).scores(), rows.to_numpy(), predictions.labels)


def c_of(name: str, risks: pd.DataFrame, outcome: str, is_scored) -> float:
    truth = rows_of(name, outcome)[1]
    truth = truth[is_scored(truth["id"])]
    return harrell_c(truth, risks.loc[truth.index, outcome].to_numpy())


def _fold_figures(name: str, fold: int) -> Iterator[dict]:
    """Of the ensemble and each member, calibrated as `doctorai train` does."""
    start = time.process_time()
    cohort, learners = fold_of(name, fold), {}
    preparing, samples = time.process_time() - start, judged(name, cohort["test"])
    for model in (*cohort.task.target.members, "ensemble"):
        start = time.process_time()
        if model == "ensemble":
            learner = dai.ensemble_learner(list(learners.values()))
            learner.calibrate()
        else:
            learner = learners[model] = fit_model(cohort, Settings(model), 0, log=len)[model]
        predictions = learner.view().predictions(samples)
        risks, seconds = risks_of(name, predictions), preparing + time.process_time() - start
        for outcome in OUTCOMES[name]:
            one = dai.one_label(predictions, outcome)
            figures = {key: dai.metric(one, f"{key}@{HORIZON}") for key in ("observed", "expected")}
            c = c_of(name, risks, outcome, lambda ids: ids % FOLDS == fold)
            yield {"outcome": outcome, "model": model, "c": c, "seconds": seconds, **figures}


def accuracy(name: str, folds: int = FOLDS) -> Iterator[Figure]:
    table = pd.DataFrame([row for fold in range(folds) for row in _fold_figures(name, fold)])
    means = table.groupby(["outcome", "model"], sort=False).mean()
    for outcome in OUTCOMES[name]:
        peers = {peer: peer_score(name, outcome, peer, folds) for peer in ("Cox", "forest")}
        for model, row in means.loc[outcome].iterrows():
            beside = ", ".join(f"{peer} {c:.4f}" for peer, (c, _) in peers.items())
            yield Figure(f"{name}, {outcome}, {model}: Harrell's C", row["c"], beside=beside)
            yield Figure(f"{name}, {outcome}, {model}: observed over expected", row["observed"] / row["expected"])
    forest = sum(peer_score(name, outcome, "forest", folds)[1] for outcome in OUTCOMES[name])
    for model, seconds in means.loc[OUTCOMES[name][0], "seconds"].drop("ensemble").items():
        yield Figure(f"{name}, {model}: CPU time of a fold", seconds, "s", f"forests {forest:.2g}")


def recovery(patients: int) -> Iterator[Figure]:
    """Five-year risks of new patients at entry, against the generator's own."""
    cohort, new = cohort_for(synthetic_onsets(patients), None, Settings(task="onset")), synthetic_onsets(3000, seed=1)
    at = new.loc[new["code"] == "OBSERVATION_START", ["subject_id", "time"]].rename(columns={"time": "prediction_time"})
    truth = true_risks(new, 5 * 365.25, at)
    for model, learner in fit_model(cohort, Settings("ensemble"), 0, log=len).items():
        learner.calibrate()
        both = truth.merge(learner.view().predict(new, at, horizon=HORIZON), on=["subject_id", "outcome"])
        true, said = both["probability_x"], both["probability_y"]
        beside = f"mean risk {said.mean():.4f}, truly {true.mean():.4f}; correlation {true.corr(said):.3f}"
        yield Figure(f"synthetic, {model}: mean absolute error", (said - true).abs().mean(), beside=beside)


def many_codes(patients: int, codes: int = 1000) -> Path:
    """Timing only: about ten visits a patient and three codes a visit, drawn independently."""
    rng, path = np.random.default_rng(0), SCRATCH / f"onsets-{patients}.parquet"
    subject = np.repeat(np.arange(patients), 2 + rng.geometric(1 / 8, patients))
    day = pd.Series(rng.integers(1, 240, len(subject))).groupby(subject).cumsum().to_numpy()
    visit, shares = np.repeat(np.arange(len(subject)), 1 + rng.poisson(2, len(subject))), 1 / np.arange(5, codes + 5)
    names = [f"DIAGNOSIS//C{i}" for i in range(codes)]
    code = pd.Categorical.from_codes(rng.choice(codes, len(visit), p=shares / shares.sum()), names)
    times = INDEX + pd.to_timedelta(day[visit], "D")
    pd.DataFrame({"subject_id": subject[visit], "time": times, "code": code}).to_parquet(path)
    return path


def cost(patients: int) -> Iterator[Figure]:
    path = many_codes(patients)
    onset, next_visit = (
        json.loads(run_python("-m", "benchmarks._epoch", path, 1, loaders).output)[0]
        for loaders in ("onset_dls", "next_visit_dls")
    )
    yield Figure(f"{patients:,} patients by 1,000 codes: an epoch", onset, "s", f"next visits {next_visit:.3g}")
    whole = run_cli("train", path, "--task", "onset", "--epochs", 1, "--out", SCRATCH / "many-onsets")
    yield Figure("The whole command, with one epoch: peak memory", whole.peak_gb, "GB", f"{whole.seconds:.0f} s")


def run(quick: bool) -> Iterator[Figure]:
    command = run_cli("train", data(NAFLD), "--task", "onset", "--out", SCRATCH / "nafld")
    yield Figure("doctorai train nafld.csv.gz --task onset", command.seconds, "s")
    for name in OUTCOMES:
        yield from accuracy(name, 1 if quick else FOLDS)
    yield from recovery(2000 if quick else 5000)
    yield from cost(10_000 if quick else 100_000)
