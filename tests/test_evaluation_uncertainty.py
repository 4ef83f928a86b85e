"""Intervals, conformal sets, calibrators and drift checks keep their promises in simulation."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression

from benchmarks.evaluation import conformal_coverage, correlated, false_alarms, interval_coverage
from doctorai.errors import InputError
from doctorai.evaluation.calibration.calibrators import Calibrator, choose_threshold, fit_calibrator
from doctorai.evaluation.calibration.conformal import fit_conformal
from doctorai.evaluation.calibration.reliability import calibration_error, calibration_summary
from doctorai.evaluation.drift.checks import Profile, check_drift
from doctorai.evaluation.fairness import fairness
from doctorai.evaluation.metrics.compare import compare
from doctorai.evaluation.metrics.figures import metric
from doctorai.evaluation.predictions import Predictions


def test_intervals_cover_with_correlated_visits():
    coverage = interval_coverage("binary", runs=100, patients=100, resamples=200)
    assert 0.89 <= coverage["auroc"] < 1 and 0.89 <= coverage["paired difference"] < 1
    assert coverage["resampling visits instead"] < 0.87


def test_equal_groups_are_seldom_called_unequal():
    assert false_alarms(runs=30, patients=250, resamples=200).mean() <= 0.08


def test_a_share_of_one_keeps_its_uncertainty():
    made = Predictions.from_arrays([1] * 20 + [0] * 20, [0.9] * 20 + [0.1] * 20)
    recall = fairness(made, ["all"] * 40).groups.loc["group", "all", "recall"]
    assert recall["low"] == pytest.approx(binomtest(20, 20).proportion_ci().low)


def test_models_of_different_rows_are_not_compared():
    model, other = correlated(np.random.default_rng(0), 30).values()
    with pytest.raises(InputError, match="subject_id"):
        compare({"model": model, "other": replace(other, ids=other.ids[::-1])})


@pytest.mark.parametrize("mode", ["binary", "multiclass", "next-visit", "regression"])
def test_conformal_sets_reach_their_level(mode):
    assert 0.89 <= conformal_coverage(mode, runs=30) <= 0.925


@pytest.mark.parametrize("n, alpha, cutoff", [(6, 0.1, np.inf), (9, 0.1, 9), (19, 0.1, 18), (99, 0.05, 95)])
def test_conformal_takes_the_textbook_rank(n, alpha, cutoff):
    errors = np.random.default_rng(0).permutation(n) + 1
    made = Predictions.from_arrays(errors, np.zeros(n), mode="regression")
    assert fit_conformal(made, alpha).predict(made)["high"].tolist() == [cutoff] * n


def test_conformal_gives_the_full_set_with_few_or_tied_scores():
    few = Predictions.from_arrays([0] * 6, [[0.9, 0.1, 0]] * 6)
    tied = Predictions.from_arrays(np.arange(30) % 3, np.full((30, 3), 1 / 3, np.float32))
    for made in (few, tied):
        assert fit_conformal(made, 0.1).predict(made)["set"].tolist() == [["0", "1", "2"]] * len(made)
        assert fit_conformal(made, 0.1).evaluate(made)["value"].tolist() == [1, 3]


def test_a_patient_with_many_visits_counts_once_in_conformal():
    errors, ids = np.r_[np.arange(2, 20), np.ones(500)], np.r_[np.arange(18), np.full(500, 18)]
    assert fit_conformal(Predictions.from_arrays(errors, 0 * errors, ids, "regression"), 0.1).cutoff == 18


def test_code_sets_are_what_evaluate_counts_and_unknown_codes_are_misses():
    made = correlated(np.random.default_rng(0), 80, "next-visit")["model"]
    made = replace(made, unknown=(np.arange(len(made)) % 3 == 0).astype(int))
    conformal = fit_conformal(made, 0.2)
    rows = zip(conformal.predict(made)["set"], made.truth.toarray(), made.unknown, strict=True)
    lines = [(row[list(map(int, codes))].sum() / (row.sum() + more or np.nan), len(codes)) for codes, row, more in rows]
    expected = pd.DataFrame(lines).groupby(made.patient).mean().mean()
    assert conformal.evaluate(made)["value"].tolist() == pytest.approx(expected.tolist())
    assert expected[0] >= 0.8
    with pytest.raises(InputError, match="outside the vocabulary"):
        fit_conformal(made, 0.02)


def test_fitting_to_the_wrong_patients_is_refused():
    made = correlated(np.random.default_rng(0), 30)["model"]
    for split in ("train", "valid", "test"):
        with pytest.raises(InputError, match="SplitRule"):
            fit_conformal(replace(made, split=split))
    for fit in (fit_calibrator, choose_threshold):
        with pytest.raises(InputError, match="validation"):
            fit(replace(made, split="test"))
    set_aside = replace(made, split="calibration")
    with pytest.raises(InputError, match="test split"):
        fit_conformal(set_aside).evaluate(set_aside)


def too_sure(seed, n=6000):
    generator = np.random.default_rng(seed)
    odds = generator.normal(-1, 1.2, n)
    return Predictions.from_arrays(generator.random(n) < expit(odds), expit(2 * odds))


@pytest.mark.parametrize("method", ["auto", "platt", "isotonic", "temperature"])
def test_calibrators_mend_risks_keep_the_ranking_and_survive_saving(method):
    calibrator, test = fit_calibrator(too_sure(0), method), too_sure(1)
    mended = Calibrator.from_json(json.loads(json.dumps(calibrator.to_json()))).calibrate(test)
    assert calibration_error(mended) < 0.025 < 0.08 < calibration_error(test)
    assert metric(mended, "auroc") == pytest.approx(metric(test, "auroc"))


def test_auto_bends_only_where_a_line_cannot_mend_the_risks():
    straight = too_sure(0)
    odds = logit(straight.scores()) / 2
    bent = Predictions.from_arrays(straight.truth, expit(np.where(odds > -1, 3 * odds + 2, odds / 3 - 2 / 3)))
    assert [fit_calibrator(made).method for made in (straight, bent)] == ["platt", "isotonic"]
    assert fit_calibrator(bent.subset(np.arange(6000) < 500)).method != "isotonic"


def test_platt_and_the_slope_equal_a_logistic_regression():
    made = too_sure(0)
    reference = LogisticRegression(C=np.inf, tol=1e-8).fit(logit(made.scores()), made.truth)
    line = (reference.coef_[0, 0], reference.intercept_[0])
    assert fit_calibrator(made, "platt").lines[0] == pytest.approx(line, abs=1e-3)
    assert calibration_summary(made).loc["slope", "value"] == pytest.approx(line[0], abs=1e-3)


def test_temperature_is_recovered_for_classes():
    generator = np.random.default_rng(0)
    logits = generator.normal(size=(5000, 4))
    made = Predictions.from_arrays((logits + generator.gumbel(size=logits.shape)).argmax(1), softmax(3 * logits, 1))
    assert fit_calibrator(made).lines[0][0] == pytest.approx(1 / 3, abs=0.02)


def test_drift_is_found_where_it_is_and_the_profile_names_no_rare_code():
    generator = np.random.default_rng(0)

    def ward(patients, scale=1):
        codes = generator.zipf(1.5, patients * 6).clip(max=500).astype(str)
        values = generator.normal(10, 1, len(codes)) * np.where(codes == "1", scale, 1)
        ids = (np.arange(len(codes)) // 6).astype(str)
        return pd.DataFrame({"subject_id": ids, "code": codes, "numeric_value": values})

    training = ward(1000)
    profile = Profile.from_events(training)
    assert training.groupby("code")["subject_id"].nunique()[list(profile.codes)].min() >= 11
    assert not any(check_drift(profile, ward(300)).sentences for _ in range(10))
    table = check_drift(profile, ward(300, scale=1.8)).table
    assert table.loc[table["drifted"], ["check", "name"]].to_numpy().tolist() == [["value", "1"]]
