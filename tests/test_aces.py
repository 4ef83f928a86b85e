"""Labels as ACES 0.7 writes them, and predictions as meds-evaluation 0.0.6 takes them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import doctorai as dai
from doctorai.cli import main

KEYS = {"subject_id": pa.int64(), "prediction_time": pa.timestamp("us"), "boolean_value": pa.bool_()}
LABELS = pa.schema(KEYS | {"integer_value": pa.int64(), "float_value": pa.float32(), "categorical_value": pa.string()})
SCORED = pa.schema(KEYS | {"predicted_boolean_value": pa.bool_(), "predicted_boolean_probability": pa.float32()})
ADMITTED = pd.Timestamp("2150-01-01 08:00")


def write(table, file, schema=None):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(table.to_dict("records"), schema), file)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A MEDS data set, ACES's folder of labels for it, and a model of those."""
    folder, rng = tmp_path_factory.mktemp("aces"), np.random.default_rng(0)
    stays = pd.DataFrame({"subject_id": rng.permutation(300) + 2**60, "boolean_value": rng.random(300) < 0.3})
    stays["prediction_time"] = ADMITTED + pd.Timedelta("24h")
    events = stays.assign(time=ADMITTED, code="LAB//lactate", numeric_value=rng.normal(2 + 3 * stays.boolean_value))
    events = events.drop(columns=["boolean_value", "prediction_time"])
    events.loc[300] = {"subject_id": stays.subject_id[299], "time": ADMITTED + pd.Timedelta("1h"), "code": "MEDS_DEATH"}
    for split, rows in {"train": slice(200), "tuning": slice(200, 240), "held_out": slice(240, None)}.items():
        write(events[rows], folder / f"meds/data/{split}/0.parquet")
        write(stays[rows], folder / f"labels/{split}/0.parquet", LABELS)
        write(stays[:0], folder / f"labels/{split}/1.parquet", LABELS)  # A shard with nobody in the cohort
    (folder / "labels/.logs").mkdir()
    (folder / "labels/.logs/multirun.yaml").write_text("hydra: {}\n")
    dai.train(folder / "meds", folder / "model", labels=folder / "labels", model="logistic", log=len)
    return folder, stays


def predict(folder, *options):
    return main(["predict", str(folder / "model"), str(folder / "meds"), *map(str, options)])


def test_predictions_have_the_schema_that_meds_evaluation_takes(study, tmp_path, capsys):
    folder, stays = study
    for name, options in {"meds": ["--meds"], "plain": []}.items():
        assert not predict(
            folder, "--labels", folder / "labels/held_out", "--out", tmp_path / f"{name}.parquet", *options
        )
    assert "not scored: 1 of 60 rows, which have no answer (the patient has died)" in capsys.readouterr().out
    assert pq.read_schema(tmp_path / "meds.parquet").equals(SCORED)
    table, plain = (pd.read_parquet(tmp_path / f"{name}.parquet") for name in ("meds", "plain"))
    assert table[list(KEYS)].values.tolist() == stays[240:299][list(KEYS)].values.tolist()
    assert list(table.predicted_boolean_probability) == list(plain.probability[:59])
    assert list(table.predicted_boolean_value) == list(
        plain.probability[:59] >= dai.load_model(folder / "model").threshold
    )
    assert (table.predicted_boolean_value == table.boolean_value).mean() > 0.75


@pytest.mark.parametrize(
    "name, change, cause",
    [
        ("p.csv", {}, "end it in .parquet"),
        ("p.parquet", {"boolean_value": None}, "no filled column boolean_value"),
        ("p.parquet", {"boolean_value": None, "float_value": 0.5}, "yes-or-no outcome"),
    ],
)
def test_what_meds_cannot_hold_is_refused(study, tmp_path, capsys, name, change, cause):
    folder, stays = study
    write(stays[240:].assign(**change), tmp_path / "labels.parquet", LABELS)
    assert predict(folder, "--labels", tmp_path / "labels.parquet", "--meds", "--out", tmp_path / name) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / name).exists()


def test_labels_for_data_that_is_not_in_meds_read_too(study, tmp_path):
    stays = study[1]
    table = stays.rename(columns={"prediction_time": "index_timestamp", "boolean_value": "label"}).astype(
        {"label": int}
    )
    table = table.assign(trigger=ADMITTED, **{"gap.end_summary": [{"window_name": "gap.end", "death": 0}] * len(table)})
    write(table, tmp_path / "cohort.parquet")
    labels = dai.read_labels(tmp_path / "cohort.parquet")
    assert list(labels.boolean_value) == list(stays.boolean_value)
    assert list(labels.prediction_time) == list(stays.prediction_time)
