"""The report as a paper needs it: Table 1, small counts, the checklist and the files beside it."""

import csv
import itertools
from collections import defaultdict
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import ward

import doctorai as dai
from doctorai.data.next_visit import next_visit_cohort
from doctorai.data.outcomes import outcome_cohort
from doctorai.evaluation.calibration.calibrators import Calibrator
from doctorai.report.characteristics import characteristics, table_by
from doctorai.report.flow import flow_steps
from doctorai.report.small_counts import safe_counts, safe_table
from doctorai.report.tables import Cell, ReportTable, csv_of
from doctorai.workflows.explain import explanation_lines

EVENTS, LABELS = ward(300)
QUICK = {"labels": LABELS["binary"], "model": "xgboost", "log": lambda line: None}


def rows_of(table):
    return [[cell.text for cell in row] for row in table.rows]


@pytest.mark.parametrize(
    ("had", "cases", "patients"), [*itertools.product([5, 12, 20, 26, 60], [12, 25, 60], [80, 400])]
)
def test_no_small_count_can_be_worked_out(had, cases, patients):
    """Of all the tables with the same totals, one with a small count looks like another where that count differs."""
    alike = defaultdict(list)
    for both in range(max(0, had + cases - patients), min(had, cases) + 1):
        counts = np.array([[both, had - both], [cases - both, patients - had - cases + both]])
        shown = safe_table(counts, shares=True)
        alike[str(shown)].append(counts)
        if not ((counts > 0) & (counts < 11)).any() and had > 10:
            assert [[int(text.split()[0]) for text in row] for row in shown] == counts.tolist()
    for tables in map(np.array, alike.values()):
        assert not ((tables.min(0) == tables.max(0)) & (tables[0] > 0) & (tables[0] < 11)).any(), tables


def test_vague_counts_are_near_the_truth_and_the_same_for_every_small_count():
    assert len({str(safe_counts(np.array([215 - few, 40, few]), True)) for few in range(1, 11)}) == 1
    rng = np.random.default_rng(0)
    for _ in range(300):
        counts = rng.geometric(0.01, rng.integers(2, 5, 2))
        for text, count in zip(np.ravel(safe_table(counts)), counts.flat, strict=True):
            if text.startswith("about"):
                assert abs(int(text.split()[1].replace(",", "")) - count) <= 30
            elif text not in ("<11", "withheld"):
                assert int(text.replace(",", "")) == count > 10


def test_table_one_agrees_with_pandas():
    labels = LABELS["binary"].assign(weight=np.where(np.arange(300) % 3, np.arange(300.0), np.nan))
    tables = characteristics(outcome_cohort(EVENTS, labels, window="6h", features=["weight"]))
    table, cases = rows_of(tables["characteristics"]), labels[labels["boolean_value"]]
    by_name = {row[0]: at for at, row in enumerate(table)}
    assert table[0] == ["Patients", "300", str(300 - len(cases)), str(len(cases))]
    assert table[by_name["weight"]][3].startswith(f"{cases['weight'].median():.3g} (")
    assert table[by_name["weight"] + 1][:2] == ["Missing", "100 (33.3%)"]
    known = EVENTS[EVENTS["time"].between(*(labels["prediction_time"][0] - pd.to_timedelta(["359min", "0h"])))]
    drugged = known.loc[known["code"] == "drug A", "subject_id"].nunique()
    assert table[by_name["drug A"]][1] == f"{drugged} ({drugged / 300:.1%})"
    assert tables["characteristics-by-split"].columns == ["", "All", "Training", "Validation", "Test"]


def test_a_patient_counts_once_and_rare_values_are_not_named():
    cohort = next_visit_cohort(dai.synthetic_events(200))
    assert rows_of(characteristics(cohort)["characteristics"])[0][1] == str(cohort.table()["patients"].sum())
    patients = pd.DataFrame({"site": ["north"] * 97 + ["south"] * 100 + ["tiny island"] * 3})
    text = csv_of(table_by(patients, np.where(np.arange(200) % 2, "a", "b"))).decode()
    assert "tiny island" not in text and "<11" in text and '"about 100' in text
    assert table_by(patients, ["a"] * 195 + ["b"] * 5) is None


def test_no_cell_is_a_formula():
    table = ReportTable(["=A1", "@x"], [[Cell("-2+3"), Cell("-0.02", "-0.05 to 0.01")], [Cell("+x"), Cell("+1.5")]])
    lines = list(csv.reader(csv_of(table).decode("utf-8-sig").splitlines()))
    assert lines == [["'=A1", "'@x"], ["'-2+3", "−0.02 (-0.05 to 0.01)"], ["'+x", "1.5"]]


def test_a_run_has_its_title_methods_and_files_and_keeps_an_edited_one(tmp_path):
    dai.train(EVENTS, tmp_path / "m", title="Death <b>on</b> the ward", **QUICK)
    page, files = (tmp_path / "m/report.html").read_text("utf-8"), tmp_path / "m/report-files"
    assert "<h1>Death &lt;b&gt;on&lt;/b&gt; the ward" in page and "12a. Use of the data" in page
    assert {"characteristics.csv", "flow.svg", "roc.svg", "checklist.csv"} <= {each.name for each in files.iterdir()}
    assert all(ElementTree.parse(each).getroot().tag.endswith("svg") for each in files.glob("*.svg"))
    assert set(pd.read_csv(files / "predictors.csv")["Predictor"]) >= {"pulse", "sodium", "drug A", "drug B"}

    dai.evaluate(tmp_path / "m", EVENTS, tmp_path / "e", LABELS["binary"], log=QUICK["log"])
    page = (tmp_path / "e/report.html").read_text("utf-8")
    assert "12g. Computing" in page and "12a. Use" not in page and "on&lt;/b&gt; the ward" in page

    (files / "roc.svg").write_text("<svg>mine</svg>")
    with pytest.raises(dai.InputError, match="has changed since"):
        dai.train("no data", tmp_path / "m", overwrite=True, **QUICK)
    assert (files / "roc.svg").read_text() == "<svg>mine</svg>"


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": range(600), "age": rng.normal(60, 12, 600).round(), "sex": rng.choice(["F", "M"], 600)})
    table["ward"] = np.where(table.index < 9, "tiny island", rng.choice(["east", "west"], 600))
    table["smoker"] = rng.choice(["yes", "no"], 600)
    risk = (table["age"] - 60) / 12 + (table["sex"] == "M") + (table["smoker"] == "yes") + rng.normal(size=600)
    return table.assign(
        died=risk > 1.5, grade=np.array(["low", "middle", "high"])[np.digitize(risk, [0, 2])], cost=risk / 7
    )


@pytest.mark.parametrize("model", ["logistic", "xgboost"])
@pytest.mark.parametrize("outcome", ["died", "grade", "cost"])
def test_the_effects_shown_add_up_to_the_prediction_and_name_a_category_once(table, outcome, model, tmp_path):
    table = table[["id", "age", "sex", "ward", "smoker", outcome]]
    dai.train(table, tmp_path, outcome=outcome, model=model, cv=0, log=QUICK["log"])
    assert not any("tiny island" in each.read_text("utf-8") for each in tmp_path.glob("report*/*.csv"))
    assert pd.read_csv(tmp_path / "report-files/odds-ratios.csv")["Term"].str.contains(r"sex = . \(against").any()
    loaded = dai.load_model(tmp_path)
    predicted = loaded.predict(table).select_dtypes("floating").max(axis=1)
    for subject in (20, 21, 22):
        why = dai.explain_prediction(loaded, table, subject)
        total = why.attrs["start"] + why["effect"].sum() / why.attrs["effect_scale"]
        assert total == pytest.approx(predicted[subject], abs=2e-4)
        assert why.loc[why["input"] == "sex", "recorded"].tolist() == [table["sex"][subject]]
        lines = explanation_lines(why, top=3)
        *parts, whole = (float(line.split()[0].rstrip("%")) for line in lines if line.startswith(" "))
        assert sum(parts) == pytest.approx(whole) and all(parts[1:])


def test_folds_share_their_subgroups_and_an_odds_ratio_is_that_of_two_patients(table, tmp_path):
    table = table[["id", "age", "sex", "died"]].assign(age=table["age"] + np.linspace(0, 1, 600))
    found = dai.train(table, tmp_path, outcome="died", model="logistic", cv=3, log=QUICK["log"])
    assert len(found.fairness.sizes["age"]) == 3 and found.fairness.sizes["age"].sum() == 600
    ratios = pd.read_csv(tmp_path / "report-files/odds-ratios.csv", index_col=0)["Odds ratio"]
    ((term, ratio),) = ratios.filter(like="sex").items()
    model = replace(dai.load_model(tmp_path), calibrator=Calibrator())
    risks = model.predict(pd.DataFrame({"id": [1, 2], "age": 60, "sex": [term[6], term[-2]]}))["probability"]
    assert ratio == pytest.approx(np.divide(*(risks / (1 - risks))), abs=0.002)


def test_the_flow_is_the_same_whatever_small_number_was_lost():
    assert len({str(flow_steps([("All", 1509 + few, 0), ("Analysed", 1509, 0)])) for few in range(1, 11)}) == 1
