"""Figures that were easy to misread, each against what it should say."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import START, ward

import doctorai as dai
from doctorai.data.outcomes import outcome_cohort
from doctorai.evaluation.assessment import assess
from doctorai.evaluation.survival.findings import by_outcome
from doctorai.report.characteristics import characteristics, patient_table
from doctorai.report.flow import flow_steps


def test_outcomes_are_not_said_to_beat_an_equal_baseline_by_chance():
    rng, shape = np.random.default_rng(0), (150, 200)
    onsets = np.where(rng.random(shape) < 0.3, rng.integers(1, 300, shape), 0)
    risks, rival = rng.random((2, *shape, 1)) / 2
    risks[:, :3, 0] += 0.5 * (onsets[:, :3] > 0)  # Three outcomes are truly foreseen
    model, baseline = (dai.onset_predictions(np.full(150, 400), onsets, each, [365]) for each in (risks, rival))
    found = assess({"model": model}, {"noise": baseline})
    assert (found.extra["outcomes"]["difference_low"] > 0).sum() > 4
    assert "beats that baseline on 3 of 200, and trails on none" in next(by_outcome(found))


def test_no_gap_between_shares_can_pass_100_points():
    rng, group = np.random.default_rng(0), np.repeat(["a", "b"], 30)
    scores = np.where((group == "a") ^ (np.arange(60) % 29 == 0), 0.6, 0.1) + rng.random(60) / 10
    gaps = dai.fairness(dai.Predictions.from_arrays(np.arange(60) % 2, scores), group).gaps
    assert gaps["high"].max() == 1 and gaps["value"].max() < 1
    errors = dai.Predictions.from_arrays(rng.normal(0, 50, 60) * (group == "a"), np.zeros(60), mode="regression")
    assert dai.fairness(errors, group).gaps["high"].max() > 10


def test_the_largest_of_many_hospitals_are_judged_and_an_identifier_is_not():
    rng = np.random.default_rng(0)
    hospital = np.array([f"H{n:03}" for n in [*np.arange(20).repeat(15), *np.arange(20, 120).repeat(2)]])
    attributes = {"hospital": hospital, "record": [f"R{n}" for n in range(500)]}
    made = dai.Predictions.from_arrays(rng.random(500) < 0.5, rng.random(500), attributes=attributes)
    sizes = assess({"model": made}).fairness.sizes
    assert sizes.to_dict() == {("hospital", f"H{n:03}"): 15 for n in range(20)} | {("hospital", "all others"): 200}


def test_one_patients_stays_are_resampled_together():
    rng = np.random.default_rng(0)
    truth, risk = rng.random(100) < 0.4, rng.random(100)
    stays = [f"{patient}//STAY//{n}" for patient in range(100) for n in range(5)]
    copied = dai.Predictions.from_arrays(truth.repeat(5), risk.repeat(5), stays)
    np.testing.assert_allclose(dai.intervals(copied), dai.intervals(dai.Predictions.from_arrays(truth, risk)))


def test_table_1_of_an_hourly_model_has_the_first_days_measurements():
    taken = [("pulse", 0.5, 80), ("pulse", 3, 150), ("sodium", 5, 140), ("sodium", 9, 120), ("lactate", 27, 4)]
    rows = [(f"p{n}", START + pd.Timedelta(hours=at), code, x + n) for n in range(40) for code, at, x in taken]
    events = pd.DataFrame(rows, columns=["subject_id", "time", "code", "numeric_value"]).assign(split="train")
    rows = [(f"p{n}", START + pd.Timedelta(hours=at), n % 2 == 0) for n in range(40) for at in range(1, 31)]
    labels = pd.DataFrame(rows, columns=["subject_id", "prediction_time", "boolean_value"])
    cohort = outcome_cohort(events, labels.sample(frac=1, random_state=0), step="1h")
    table = patient_table(cohort)
    assert sorted(table["pulse"]) == list(range(80, 120)) and (table["sodium"] == table["pulse"] + 60).all()
    assert "lactate" not in table and "24 hours" in characteristics(cohort)["characteristics"].note


def test_the_flow_chart_rounds_no_count_that_is_exact_elsewhere():
    steps = flow_steps([("In the data", 32_269, 0), ("Analysed", 32_269, 1_241_735)], hides=True)
    assert [step.left for step in steps] == ["32,269 patients", "32,269 patients, 1,241,735 predictions"]
    first, last = flow_steps([("In the data", 32_272, 0), ("Analysed", 32_269, 0)])
    assert (first.left, last.lost, last.left) == ("about 32,280 patients", "<11 patients", "32,269 patients")


@pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning")
@pytest.mark.parametrize("mode", ["binary", "multilabel"])
def test_predict_flags_from_the_threshold_that_was_asked_for(mode, tmp_path):
    events, labels = ward(150)
    dai.train(events, tmp_path, labels=labels[mode], model="logistic", threshold=0.2, log=lambda line: None)
    table = dai.load_model(tmp_path).predict(events, labels[mode])
    risks, flags = table.filter(regex="^probability"), table.filter(regex="^flag")
    assert list(flags) == [re.sub("^probability", "flag", name) for name in risks]
    assert np.array_equal(flags, risks >= 0.2) and 0 < flags.iloc[:, 0].mean() < 1
