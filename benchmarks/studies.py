"""Cross-validated studies: cohort tables beside scikit-learn, readmission, noise, intervals, and a new site."""

import json
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import doctorai as dai
from benchmarks._coverage import coverage
from benchmarks._data import data
from benchmarks._prepared import raw_table
from benchmarks.common import SCRATCH, Figure, run_cli

UCI = "uci-diabetes-130"


def between(low: float, high: float) -> str:
    return f"({low:.3f} to {high:.3f})"


def readmission() -> Iterator[Figure]:
    """Within 30 days, without those who died or went to a hospice."""
    run = run_cli(
        "train", data(UCI), "--task", "readmission", "--model", "xgboost", "--cv", 5, "--out", SCRATCH / "uci"
    )
    for line in json.loads((SCRATCH / "uci/metrics.json").read_text())["comparison"]:
        if line["metric"] == "auroc":
            yield Figure(
                f"UCI readmission, {line['model']}: AUROC", line["value"], beside=between(line["low"], line["high"])
            )
    yield Figure("UCI readmission: the whole command", run.seconds, "s")


def uci_table() -> pd.DataFrame:
    table = raw_table(data(UCI), "diabetic_data.csv", na_values="?", keep_default_na=False, low_memory=False)
    return table.drop(columns="encounter_id").assign(readmitted=table["readmitted"] == "<30")


def peers(x: pd.DataFrame) -> dict:
    """With scikit-learn's defaults, prepared as its guide shows."""
    numbers = list(x.select_dtypes("number"))
    texts = [name for name in x if name not in numbers]
    scaled = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    hot = OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=20)
    ordinal = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan, max_categories=250)
    return {
        "logistic regression": make_pipeline(
            make_column_transformer((hot, texts), (scaled, numbers)), LogisticRegression(max_iter=1000)
        ),
        "histogram boosting": make_pipeline(
            make_column_transformer((ordinal, texts), remainder="passthrough"),
            HistGradientBoostingClassifier(categorical_features=list(range(len(texts))), random_state=0),
        ),
    }


def beside_peers(name: str, table: pd.DataFrame, outcome: str, id: str | None = None) -> Iterator[Figure]:
    """The default for `--outcome`, and scikit-learn's models on the same folds."""
    result = dai.cross_validate(table, outcome=outcome, id=id)
    for model, line in result.assessment.comparison.xs("auroc", level="metric").iterrows():
        yield Figure(f"{name}, {model}: AUROC", line["value"], beside=between(line["low"], line["high"]))
    rows, sizes = result.predictions.ids["row"].to_numpy(), result.folds["predictions"]
    x, y = table.drop(columns=[outcome, *filter(None, [id])]).iloc[rows], result.predictions.truth
    folds = PredefinedSplit(np.arange(len(sizes)).repeat(sizes))
    for peer, pipeline in peers(x).items():
        risks = cross_val_predict(pipeline, x, y, cv=folds, method="predict_proba")[:, 1]
        yield Figure(f"{name}, scikit-learn's {peer}: AUROC", roc_auc_score(y, risks))


def small_tables() -> Iterator[Figure]:
    """Death, from what was known at the start. For mgus2 also progression, which is rare and hard to foresee."""
    flchain, mgus2 = (pd.read_csv(data(f"survival/{name}.csv.gz")) for name in ("flchain", "mgus2"))
    yield from beside_peers("flchain", flchain.drop(columns=["futime", "chapter"]), "death")
    mgus2 = mgus2.drop(columns=["id", "ptime", "futime"])
    yield from beside_peers("mgus2", mgus2.drop(columns="pstat"), "death")
    yield from beside_peers("mgus2, progression", mgus2.drop(columns="death"), "pstat")


def noise(tables: int) -> Iterator[Figure]:
    """150 patients and 300 columns that say nothing, tuned and cross-validated."""
    found = []
    for seed in range(tables):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame(rng.normal(size=(150, 300))).add_prefix("x").assign(died=rng.random(150) < 0.4)
        found.append(dai.cross_validate(table, outcome="died", tune=4).assessment.intervals.loc["auroc"])
        yield Figure(f"Noise {seed}, tuned: AUROC", found[-1]["value"], beside=between(*found[-1][["low", "high"]]))
    yield Figure("Noise, tuned: mean AUROC", np.mean([each["value"] for each in found]))


def new_site() -> Iterator[Figure]:
    """PhysioNet 2012's death in hospital, learnt without the cardiac surgery unit and recalibrated on half of it."""
    folders = data("physionet2012"), data("physionet2012-bc")
    events = pd.concat([dai.read_events(folder) for folder in folders], ignore_index=True)
    outcomes = pd.concat([pd.read_csv(file) for folder in folders for file in sorted(folder.glob("Outcomes-*"))])
    labels = pd.DataFrame(
        {"subject_id": outcomes["RecordID"].astype(str), "boolean_value": outcomes["In-hospital_death"]}
    )
    labels["prediction_time"] = pd.Timestamp("2000-01-03")
    is_there = labels["subject_id"].isin(
        events.loc[events["code"] == "ICU_TYPE//cardiac surgery recovery", "subject_id"]
    )
    theirs = events[events["subject_id"].isin(labels["subject_id"][is_there])]
    is_even = outcomes["RecordID"] % 2 == 0
    dai.train(events, SCRATCH / "home", labels=labels[~is_there], window="48h", model="xgboost", log=len)
    dai.recalibrate(SCRATCH / "home", theirs, SCRATCH / "there", labels[is_there & is_even], log=len)
    for when, folder in {"before": "home", "after": "there"}.items():
        found = dai.evaluate(SCRATCH / folder, theirs, labels=labels[is_there & ~is_even], split="all", log=len)
        curve, start = found.calibration_curve, f"Cardiac surgery's other {found.patients:,}, {when}"
        said, happened = 100 * np.average(curve[["predicted", "observed"]], 0, curve["claims"])
        yield Figure(f"{start}: mean risk", said, "%", f"{happened:.1f}% died; AUROC {found.metrics['auroc']:.3f}")
        for name, line in found.calibration.loc[["intercept", "slope"]].iterrows():
            yield Figure(f"{start}: {name}", line["value"], beside=between(line["low"], line["high"]))


def run(quick: bool = False) -> Iterator[Figure]:
    yield from small_tables()
    yield from noise(1 if quick else 3)
    yield from coverage(10 if quick else 120)
    yield from new_site()
    if not quick:
        yield from readmission()
        yield from beside_peers("UCI's table", uci_table(), "readmitted", "patient_nbr")
