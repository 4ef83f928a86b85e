"""The commands, as a user runs them."""

import json
import subprocess
import sys

import pandas as pd
import pytest
from helpers import visits_table, ward

import doctorai as dai
from doctorai.cli import main
from doctorai.data.tasks import TASKS


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=None):
        status = main([str(argument) for argument in arguments])
        out, error = capsys.readouterr()
        assert status == bool(fails), error
        if fails:
            assert fails in error and error.count("\n") == 1
        return out

    return run


@pytest.fixture(scope="module")
def events_csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("events") / "events.csv"
    dai.synthetic_events(200).to_csv(path, index=False)
    return path


def metrics_in(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_train_predict_evaluate(run, events_csv, tmp_path):
    assert "own history" in run("train", events_csv, "--out", "m", "--epochs", 2, "--runs", 2, "--model", "ensemble")
    assert not (tmp_path / "m/unfinished").exists() and (tmp_path / "m/report.html").exists()
    assert set(metrics_in(tmp_path / "m")["runs"]) == {"0", "1", "mean", "std"}
    run("predict", "m", events_csv, "--out", "p.csv", "--top", 3)
    table = pd.read_csv("p.csv")
    assert list(table)[:6] == ["subject_id", "rank", "code", "probability", "description", "is_new"]
    assert len(table) == 600 and table["days_to_visit"].between(table["days_low"], table["days_high"]).all()
    assert "may have shaped the model" in run("evaluate", "m", events_csv, "--out", "e")
    assert metrics_in(tmp_path / "e")["metrics"] == pytest.approx(metrics_in(tmp_path / "m")["metrics"])
    run("train", events_csv, "--out", "m", fails="already holds a model")
    run("evaluate", "m", events_csv, "--out", "m", fails="holds a model")
    run("predict", "m", events_csv, "--out", events_csv, fails="would be lost")
    run("predict", "m", events_csv, "--out", "p.csv")
    run("predict", "m", events_csv, "--out", "p.doc", fails=".parquet")
    run("predict", "nowhere", events_csv, "--out", "p.csv", fails="model.json")


def test_evaluate_never_scores_training_patients_unasked(run, events_csv):
    events = pd.read_csv(events_csv, dtype=str)
    number = pd.factorize(events["subject_id"])[0]
    events.assign(split=pd.Series(["train", "train", "valid", "test"])[number % 4].array).to_csv("a.csv", index=False)
    events.assign(split=pd.Series(["test", "train", "valid", "train"])[number % 4].array).to_csv("b.csv", index=False)
    run("train", "a.csv", "--out", "m", "--model", "xgboost")
    assert "test patients" in run("evaluate", "m", "a.csv")
    run("evaluate", "m", "b.csv", fails="cannot be told")
    events.assign(split="test").to_csv("c.csv", index=False)
    run("evaluate", "m", "c.csv", fails="cannot be told")
    run("evaluate", "m", events_csv, fails="cannot be told")
    assert "all that were given" in run("evaluate", "m", events_csv, "--split", "all")


def test_a_label_table_from_training_to_prediction(run, tmp_path):
    events, labels = ward()
    events.to_csv("events.csv", index=False)
    labels["multiclass"].to_csv("labels.csv", index=False)
    labels["multiclass"].drop(columns="categorical_value")[::-1].to_csv("asked.csv", index=False)
    run("train", "events.csv", "--labels", "labels.csv", "--window", "6h", "--out", "m", "--epochs", 1)
    run("predict", "m", "events.csv", "--out", "p.parquet", fails="--labels")
    run("predict", "m", "events.csv", "--out", "p.parquet", "--labels", "asked.csv")
    table = pd.read_parquet("p.parquet")
    assert list(table)[2:] == ["probability_high", "probability_low", "probability_middle"]
    assert table["subject_id"].tolist() == labels["multiclass"]["subject_id"].tolist()[::-1]
    run("evaluate", "m", "events.csv", "--labels", "labels.csv", "--out", "e")
    assert metrics_in(tmp_path / "e")["metrics"] == pytest.approx(metrics_in(tmp_path / "m")["metrics"])


def test_formulas_stay_text_in_a_spreadsheet(run):
    visits_table({"=cmd()": [["=1+1"], ["=1+1", "@x"]], "-12": [["@x"], ["=1+1"]]}, split="train").to_csv("e.csv")
    assert "mean little" in run("train", "e.csv", "--out", "m", "--model", "xgboost")
    run("predict", "m", "e.csv", "--out", "p.csv")
    table = pd.read_csv("p.csv", dtype=str)
    assert set(table["subject_id"]) == {"'=cmd()", "-12"} and set(table["code"]) == {"'=1+1", "'@x"}


def test_a_saved_cohort_trains(run, events_csv):
    dai.save_cohort(dai.next_visit_dls(events_csv), "cohort")
    run("train", "cohort", "--out", "m", "--group", "ccs", fails="already settled")
    from_cohort, from_events = (
        run("train", data, "--out", "m", "--epochs", 1, "--overwrite") for data in ("cohort", events_csv)
    )
    assert from_cohort == from_events


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--window", "24h"], "is for outcomes"),
        (["--epochs", 0], "1 or more"),
        (["--task", "mortality", "--labels", "x.csv"], "one of them"),
        (["--task", "mortality"], "HOSPITAL_ADMISSION"),
        (["--test-from", "soon"], "write a date"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(run, events_csv, tmp_path, options, message):
    run("train", events_csv, "--out", "m", *options, fails=message)
    assert not (tmp_path / "m").exists()


def test_the_mimic_demo_runs_and_says_that_it_means_little(run, shared_data):
    assert "mean little" in run("train", shared_data / "mimic3-demo", "--out", "m", "--epochs", 1)
    assert "100 rows have no answer" in run("predict", "m", shared_data / "mimic3-demo", "--out", "p.csv")
    assert set(pd.read_csv("p.csv")["reason"]) == {"the patient has died"}  # The demo holds only such patients


@pytest.mark.parametrize("demo", ["mimic3-demo", "mimic4-demo"])
@pytest.mark.parametrize("task", list(TASKS)[1:])
def test_every_ready_task_runs_on_the_mimic_demos(run, shared_data, demo, task):
    arguments = ("train", shared_data / demo, "--task", task, "--model", "xgboost", "--out", "m")
    if task == "sepsis":  # MIMIC does not record its onset
        run(*arguments, fails="needs dated SEPSIS_ONSET events")
    else:
        assert "mean little" in run(*arguments)


def test_help_imports_nothing_heavy():
    code = (
        "import sys, doctorai.cli; doctorai.cli.build_parser(); print({'numpy', 'pandas', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_later_extract_is_not_taken_for_test_patients(run, events_csv):
    events = pd.read_csv(events_csv, dtype=str)
    cut = events[events["code"].str.startswith("DIAG")].groupby("subject_id")["time"].min().sort_values().iloc[150][:10]
    events[events["time"] >= cut].to_csv("later.csv", index=False)
    run("train", events_csv, "--out", "m", "--model", "xgboost", "--test-from", "2999-01-01", fails="a date between")
    run("train", events_csv, "--out", "m", "--model", "xgboost", "--test-from", cut)
    assert "test patients" in run("evaluate", "m", events_csv)
    run("evaluate", "m", "later.csv", fails="split by date")


def test_a_users_own_report_is_kept_and_a_run_that_never_began_binds_nothing(run, events_csv, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    run("train", events_csv, "--out", ".", fails="report.html is not known as a report")
    run("train", events_csv, "--out", "m", "--init", "nowhere", fails="model.json")
    (tmp_path / "m/unfinished").mkdir(parents=True, exist_ok=True)
    (tmp_path / "m/unfinished/settings.json").write_text('{"model": "paper"}')
    assert "Saved the model" in run("train", events_csv, "--out", "m", "--model", "xgboost", "--resume")
