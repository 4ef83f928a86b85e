"""What each part of the model adds, what transfer adds, and the speed of `doctorai paper train`.

Accuracy is on the validation patients, over three seeds, with a process for each core. To run only some parts,
name them in ABLATIONS, as in ABLATIONS="default,RETAIN,uci" or ABLATIONS="speed,transfer".
"""

import os
import pickle
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import hstack
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import doctorai as dai
from benchmarks._data import data
from benchmarks.common import SCRATCH, Figure, cohort_csv, timed, yardstick
from doctorai.data.events.timeline import MIN_GAP
from doctorai.paper.commands import sorted_batches, train_epoch
from doctorai.paper.files import read_patients
from doctorai.paper.network import PaperArchitecture, PaperLoss, PaperNetwork, adadelta
from doctorai.training.neural.learner import build_learner, default_epochs

DATA_SETS = ("uci", "synthea")
RECALLS = ("recall@10", "recall@20", "recall@30")
PAPER_EPOCHS = 40
PLAIN = {"pretrain": False}  # Some rows rule out pretraining, so none has it
ROWS: dict[str, dict[str, Any]] = {
    "own history": {},
    "default": {},
    "paper model": {"encoder": "paper"},
    "skip-gram": {"code_vectors": "skip-gram"},
    "no weight dropout": {"weight_dropout": 0.0},
    "no history term": {"history": False},
    "no time": {},
    "RETAIN": {"encoder": "retain"},
    "Transformer": {"encoder": "transformer"},
    "ensemble": {},
}


@cache
def events_of(name: str, quick: bool = False) -> pd.DataFrame:
    """A prepared data set without its test patients."""
    events = dai.read_events(data(f"prepared/{name}.csv.gz")).query("split != 'test'")
    return events[events["subject_id"].cat.codes % 25 == 0] if quick else events


def trained(learn: Any, epochs: int | None = None) -> Any:
    with learn.no_bar(), learn.no_logging():
        if isinstance(learn.model, PaperNetwork):
            learn.fit(epochs or PAPER_EPOCHS)
        else:
            learn.fit_one_cycle(epochs or default_epochs(learn.cohort))
    return learn


def linear_gap_r2(cohort: Any) -> float:
    """R² of ridge regression on the last visit's codes and log gap, at its best strength on validation."""

    def arrays(samples: Any) -> tuple:
        last, following = (np.log(days.clip(MIN_GAP)) for days in (samples.per_step["gaps"], samples.targets["gap"]))
        is_first = np.isin(np.arange(len(last)), samples.offsets)
        return hstack([samples.per_step["codes"], np.c_[last, is_first]], "csr", float), following

    training, (x, y) = arrays(cohort["train"]), arrays(cohort["valid"])
    return max(r2_score(y, Ridge(alpha).fit(*training).predict(x)) for alpha in (0.1, 1, 10, 100))


def ablation(name: str, row: str, seed: int, quick: bool) -> dict[str, float]:
    dls, epochs = dai.next_visit_dls(events_of(name, quick), time=row != "no time"), 1 if quick else None
    learn = build_learner(dls, seed, metrics=[], **ROWS[row] if row == "paper model" else PLAIN | ROWS[row])
    if row == "own history":
        figures = {each: dai.metric(learn.baselines()[row], each) for each in RECALLS}
        return figures | ({"gap R² of a linear model": linear_gap_r2(dls.cohort)} if dls.task.layout.has_gaps else {})
    trained(learn, epochs)
    if row == "ensemble":
        trees = dai.xgb_learner(dls, seed)
        trees.fit()
        learn = dai.ensemble_learner([learn, trees])
    predictions = learn.predictions()
    figures = {each: dai.metric(predictions, each) for each in RECALLS}
    return figures | ({"gap R²": dai.metric(learn.gap_predictions(), "r2")} if learn.predictor().predicts_gaps else {})


def transfer_recalls(seed: int, epochs: int | None = None, **options: Any) -> dict[str, float]:
    """Recall@10 after pretraining on half of uci's training patients and tuning on 300 of the others.

    Every model stops by the same 100 further patients, so the validation patients that score them guide none.
    """
    events, options = events_of("uci"), PLAIN | options
    scored = events.query("split == 'valid'").assign(split="test")
    ids = np.random.default_rng(seed).permutation(sorted(events.query("split == 'train'")["subject_id"].unique()))
    half, few, guides = (
        events[events["subject_id"].isin(part)] for part in np.split(ids, np.cumsum([len(ids) // 2, 300, 100]))[:3]
    )
    large, small = (dai.next_visit_dls(pd.concat([part, guides.assign(split="valid"), scored])) for part in (half, few))
    first = trained(build_learner(large, seed, metrics=[], **options), epochs)
    alike = dai.next_visit_dls(pd.concat([few, guides.assign(split="valid"), scored]), like=first)
    learners = {
        "300 patients alone": trained(build_learner(small, seed, metrics=[], **options), epochs),
        "pretrained, then tuned on 300": trained(build_learner(alike, seed, metrics=[], init=first), epochs),
        "pretrained only": first,
    }
    predictions = {name: learn.predictions("test") for name, learn in learners.items()}
    predictions["own history"] = learners["300 patients alone"].baselines("test")["own history"]
    return {name: dai.metric(each, "recall@10") for name, each in predictions.items()}


def speed(shape: str, quick: bool) -> Figure:
    """An epoch of `paper train` with its default flags, batches built on the clock as in the yardstick."""
    csv, path = cohort_csv(shape, 300 if quick else None), SCRATCH / "visits.train"
    events = pd.read_csv(csv, dtype={"code": str}).query("split == 'train'")
    ids, names = pd.factorize(events["code"])
    visits = events.assign(id=ids).groupby(["subject_id", "time"])["id"].agg(list)
    path.write_bytes(pickle.dumps(visits.groupby(level=0).agg(list).tolist(), 2))
    samples, _ = read_patients(str(path), len(names), str(path), len(names))
    network, batches = PaperNetwork(len(names), len(names), PaperArchitecture()), sorted_batches(samples, 100)
    loss, optimizer = PaperLoss(network), adadelta(network.parameters())
    seconds = timed(lambda: list(train_epoch(loss, optimizer, samples, batches)), 1 if quick else 3)
    dense = yardstick(csv, "dense")["dense"]
    return Figure(f"paper train, {shape}: one epoch", seconds, "s", f"dense yardstick {dense:.3g} s")


def one_thread() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def chosen(names: Any, among: Any) -> list[str]:
    """Those of `names` that ABLATIONS lists; all of them if it lists nothing of `among`."""
    wanted = {name.strip() for name in os.environ.get("ABLATIONS", "").split(",")} - {""}
    if unknown := wanted - {*ROWS, *DATA_SETS, "speed", "transfer"}:
        raise SystemExit(
            f"ABLATIONS has {min(unknown)!r}; choose from {', '.join([*ROWS, *DATA_SETS])}, speed, transfer"
        )
    return [name for name in names if name in wanted or not wanted & set(among)]


def run(quick: bool = False) -> Iterator[Figure]:
    parts, seeds = [*ROWS, "speed", "transfer"], range(1 if quick else 3)
    if chosen(["speed"], parts):
        yield from (speed(shape, quick) for shape in ("inpatient", "outpatient"))
    with ProcessPoolExecutor(1 if quick else None, get_context("spawn"), one_thread) as pool:
        jobs = {
            f"{name}, {row}": [pool.submit(ablation, name, row, seed, quick) for seed in seeds]
            for name in chosen(DATA_SETS, DATA_SETS)
            for row in chosen(ROWS, parts)
            if (name, row) != ("uci", "no time")  # It has no dates
        }
        if chosen(["transfer"], parts):
            jobs["uci, transfer, recall@10"] = [pool.submit(transfer_recalls, s, 1 if quick else None) for s in seeds]
        for title, futures in jobs.items():
            for name, values in pd.DataFrame([future.result() for future in futures]).items():
                yield Figure(f"{title}: {name}", values.mean(), "", "" if quick else f"± {values.std():.4f}")
