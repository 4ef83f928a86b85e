"""The verdict and the drift check say only what is true."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import START, ward
from scipy.sparse import csr_array
from sklearn.metrics import roc_auc_score

import doctorai as dai
from doctorai.data.outcomes import outcome_cohort
from doctorai.evaluation.leaks import find_leaks
from doctorai.workflows.results import likely_leaks

QUIET = {"log": lambda line: None}
N = 400
EVENTS, LABELS = ward(N)
IDS, DIED = LABELS["binary"]["subject_id"], np.random.default_rng(1).random(N) < 0.2
CHANCE = LABELS["binary"].assign(boolean_value=DIED)


def rows(who, code, time=START, **columns):
    return pd.DataFrame({"subject_id": IDS[who], "time": time, "code": code, **columns})


def named(events, labels, **options):
    return [(leak.input, leak.label) for leak in likely_leaks(outcome_cohort(events, labels, **options))]


@pytest.mark.parametrize(
    ("name", "planted"),
    [
        ("autopsy", rows(DIED, "autopsy")),
        ("went home", rows(~DIED, "went home")),
        ("lactate", rows(DIED, "lactate", numeric_value=np.arange(DIED.sum()))),
        ("score", rows(slice(None), "score", numeric_value=DIED * 9 + np.linspace(0, 5, N))),
        ("STATUS//palliative", rows(DIED, "STATUS//palliative", pd.NaT)),
        ("number of steps", pd.concat(rows(DIED, "drug A", START - pd.Timedelta(days=1 + n)) for n in range(30))),
    ],
)
def test_a_planted_answer_is_named_whatever_kind_of_input_it_is(name, planted):
    assert (name, None) in named(pd.concat([EVENTS, planted]), CHANCE)


def test_an_entity_in_the_notes_is_named():
    notes = rows(slice(None), "NOTE//nursing", text_value=np.where(DIED, "Given morphine.", "Resting."))
    assert any("morphine" in name.lower() for name, _ in named(pd.concat([EVENTS, notes]), CHANCE))


def test_every_mode_is_screened():
    asked, noise = CHANCE.drop(columns="boolean_value"), np.random.default_rng(2).normal(size=N)
    asked = asked.assign(copy=DIED * 1.0, cost=np.exp(noise))
    for columns, expected in [
        ({"categorical_value": np.where(DIED, "died", np.resize(["home", "rehab"], N))}, ("copy", "died")),
        ({"boolean_value_a": np.resize([True, False], N), "boolean_value_b": DIED}, ("copy", "b")),
        ({"float_value": noise}, ("cost", None)),
    ]:
        assert named(EVENTS, asked.assign(**columns), features=["copy", "cost"]) == [expected]


@pytest.mark.parametrize("n", [30, 60, 200, 2000])
def test_neither_chance_nor_a_strong_honest_predictor_is_a_leak(n):
    generator = np.random.default_rng(n)
    truth = np.arange(n) % 5 < 2
    noise = generator.normal(size=(n, 200)) * (generator.random((n, 200)) < generator.random(200))
    honest = generator.normal(size=n) + 1.5 * truth
    assert 0.7 < roc_auc_score(truth, honest) < 0.95
    inputs = csr_array(np.column_stack([honest, noise]))
    assert find_leaks(inputs, list(map(str, range(201))), "binary", truth, ["outcome"], np.arange(n)) == []


@pytest.mark.parametrize("task", ["mortality", "los-3", "readmission"])
def test_the_demos_patients_raise_no_alarm(task):
    assert named(dai.synthetic_events(600, icu=True), task) == []


def test_the_verdict_leads_with_the_leak_everywhere_and_an_interval_may_have_no_width(tmp_path):
    labels = pd.DataFrame({"subject_id": range(800), "<x>": np.arange(800) % 3 // 2})
    labels["boolean_value"] = labels["<x>"] > 0
    trained = dai.train(None, tmp_path / "m", labels=labels, features=["<x>"], model="xgboost", **QUIET)
    evaluated = dai.evaluate(tmp_path / "m", None, tmp_path / "e", labels, **QUIET)
    for assessment, folder in ((trained, tmp_path / "m"), (evaluated, tmp_path / "e")):
        text, page = " ".join(assessment.text().split()), (folder / "report.html").read_text("utf-8")
        assert "Likely leak: the input '<x>'" in text and "95% interval 1.000 to 1.000" in text
        assert "does better" not in text + page and "<h2>Likely leak: the input &#39;&lt;x&gt;" in page
        assert json.loads((folder / "metrics.json").read_text())["verdict"]["kind"] == "likely leak"


def test_beating_a_spoilt_baseline_is_not_doing_better():
    truth = np.random.default_rng(0).normal(5, 0.3, 300)
    model, baseline = (dai.Predictions.from_arrays(truth, np.full(300, each), mode="regression") for each in (30, 100))
    verdict = dai.assess({"model": model}, {"base rate": baseline}).verdict
    assert verdict.kind == "worse" and "better" not in verdict.headline and "R² is -" in verdict.findings[0]


def measured(values, unit=None):
    return pd.DataFrame({"subject_id": np.arange(len(values)), "code": "x", "numeric_value": values, "unit": unit})


def drifts(old, new):
    saved = json.loads(json.dumps(dai.Profile.from_events(old).to_json()))
    return " ".join(dai.check_drift(dai.Profile.from_json(saved), new).sentences)


def test_drift_is_quiet_for_trifles_and_loud_for_real_shifts():
    one, other = np.random.default_rng(0).normal(size=(2, 3000))
    rounded, celsius = (12.4 + 0.1 * one).round(1), measured(37 + 0.6 * one, "°C")
    assert not drifts(measured(rounded), measured(rounded + 0.03))
    assert not drifts(measured(np.full(3000, 12.43)), measured(np.full(3000, 12.4)))
    assert not drifts(celsius, measured(98.6 + 1.08 * other, "°F"))
    assert "to 98." in drifts(celsius, measured(98.6 + 1.08 * other, "°C"))
    assert "Values shifted" in drifts(celsius, measured(37.4 + 0.6 * other, "°C"))
    assert "another spread" in drifts(celsius, measured(37 + 2 * other, "°C"))
    assert "Values shifted" in drifts(measured((one > 1.3) * 1.0), measured((other > 0.2) * 1.0))
    assert "Values shifted" in drifts(measured(np.full(3000, 12.4)), measured(np.full(3000, 124.0)))


def test_one_code_more_is_no_drift():
    def records(size):
        codes = np.random.default_rng(size).random((1000, 200)).argsort(1)[:, :size]
        return pd.DataFrame({"subject_id": np.arange(1000).repeat(size), "code": codes.ravel().astype(str)})

    assert not drifts(records(27), records(28)) and "from a median of 27 to 40" in drifts(records(27), records(40))
