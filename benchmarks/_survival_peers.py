"""The open survival cohorts, in five folds, and what scikit-survival's Cox model and forest score on them."""

import json
import time
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import gettempdir

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv

from benchmarks._data import data

NAFLD = "prepared/nafld.csv.gz"
INDEX = pd.Timestamp("2000-01-01 12:00")
FOLDS, MONTH = 5, 365.25 / 12
OUTCOMES = {
    "nafld": ["MEDS_DEATH", "DIAGNOSIS//diabetes", "DIAGNOSIS//heart failure"],
    "pbcseq": ["death"],
    "mgus2": ["death", "progression"],
    "flchain": ["death"],
}
FOREST = {"n_estimators": 100, "min_samples_leaf": 15, "low_memory": True, "random_state": 0}
KEPT = Path(gettempdir()) / "doctorai-survival-peers"  # The forests take minutes, and never change


@cache
def nafld_events() -> pd.DataFrame:
    return pd.read_csv(data(NAFLD), parse_dates=["time"])


@cache
def table_of(name: str) -> pd.DataFrame:
    """A row for each prediction: `id`, `duration`, `event`, and features. pbcseq has a row for each visit."""
    table = pd.read_csv(data(f"survival/{name}.csv.gz"))
    table["sex"] = (table["sex"].str.upper() == "F").astype(float)
    if name == "pbcseq":
        event = table.pop("status").map({1: "transplant", 2: "death"})
        return table.assign(duration=table["futime"] - table["day"], event=event).drop(columns="futime")
    if name == "mgus2":
        event = table["death"].map({1: "death"}).mask(table["pstat"] == 1, "progression")
        table = table.assign(duration=table["ptime"] * MONTH, event=event, id=table["id"].astype(int))
        return table.drop(columns=["ptime", "pstat", "futime", "death"])
    table = table.assign(id=table.index + 1, duration=table["futime"], event=table["death"].map({1: "death"}))
    return table.drop(columns=["futime", "death", "chapter"])  # The chapter is the cause of death


@cache
def _nafld_features() -> pd.DataFrame:
    events = nafld_events()
    history = events[~(events["time"] > INDEX)].drop_duplicates().sort_values("time", kind="stable")
    by_code = history.groupby(["subject_id", "code"])
    last = by_code["numeric_value"].last().unstack().dropna(axis=1, how="all")
    counts = np.log1p(by_code.size().unstack(fill_value=0)).add_suffix(" count")
    age = (INDEX - history[history["code"] == "MEDS_BIRTH"].set_index("subject_id")["time"]).dt.days / 365.25
    return last.join(counts.loc[:, counts.nunique() > 1]).assign(age=age)


def rows_of(name: str, outcome: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The features of the rows at risk, and their `id`, `duration` and `is_case`. Other causes censor."""
    if name != "nafld":
        table = table_of(name)
        truth = table[["id", "duration"]].assign(is_case=table["event"] == outcome)
        return table.drop(columns=["id", "duration", "event"]), truth
    first = nafld_events().groupby(["subject_id", "code"])["time"].min().unstack()
    ends = first[[outcome, "MEDS_DEATH", "OBSERVATION_END"]].min(axis=1)
    days = (ends - INDEX) / pd.Timedelta("1D")
    truth = pd.DataFrame({"id": first.index, "duration": days, "is_case": first[outcome] == ends})[days > 0]
    return _nafld_features().loc[truth.index], truth


def harrell_c(truth: pd.DataFrame, risk: np.ndarray) -> float:
    """Over all of the follow-up, by scikit-survival, for every model."""
    return concordance_index_censored(truth["is_case"].to_numpy(), truth["duration"].to_numpy(), risk)[0]


def _fit_peer(name: str, outcome: str, peer: str, fold: int) -> tuple[float, float]:
    features, truth = rows_of(name, outcome)
    is_test, start = truth["id"] % FOLDS == fold, time.process_time()
    days = truth["duration"][~is_test]
    if peer == "forest" and name == "nafld":  # Its cost grows with the number of distinct times
        days = np.ceil(days / (3 * MONTH))
    model = RandomSurvivalForest(**FOREST) if peer == "forest" else CoxPHSurvivalAnalysis(alpha=1.0)
    model = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler(), model)
    risk = model.fit(features[~is_test], Surv.from_arrays(truth["is_case"][~is_test], days)).predict(features[is_test])
    seconds = time.process_time() - start
    return harrell_c(truth[is_test], risk), seconds


def peer_score(name: str, outcome: str, peer: str, folds: int = FOLDS) -> tuple[float, float]:
    """Harrell's C of "Cox" or "forest", and the CPU seconds to fit and predict: means over the folds."""
    path = KEPT / version("scikit-survival") / f"{name}-{outcome.rpartition('/')[2]}-{peer}-{folds}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([_fit_peer(name, outcome, peer, fold) for fold in range(folds)]))
    return tuple(np.mean(json.loads(path.read_text()), 0))
