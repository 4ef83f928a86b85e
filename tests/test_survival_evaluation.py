"""Risks by a horizon, from the arrays to the verdict and the report."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import doctorai as dai
from doctorai.data.outcomes import outcome_cohort
from doctorai.evaluation.calibration.calibrators import Calibrator
from doctorai.evaluation.survival import measures, risks
from doctorai.evaluation.survival.censoring import FollowUp
from doctorai.evaluation.survival.examples import example_risks
from doctorai.workflows.results import likely_leaks

YEAR, FIVE = 365.25, 1826.25


@pytest.fixture(scope="module")
def true():
    return example_risks(3000)


def test_an_outcome_is_judged_on_those_at_risk_with_death_competing(true):
    onsets, scores = true.truth.toarray(), true.scores()
    at_risk, is_case = onsets[:, 0] >= 0, onsets[:, 0] > 0
    ending = np.where(is_case, 1, np.where(onsets[:, 2] > 0, 2, 0))
    follow_up = FollowUp(np.where(is_case, onsets[:, 0], true.follow_up), ending)[at_risk]
    table, alone = dai.per_outcome(true, "1y"), dai.one_label(true, "diabetes")
    for name, measure in measures.MEASURES.items():
        expected = pytest.approx(measure(follow_up, scores[at_risk, 0], YEAR).value)
        assert table.loc["diabetes", name] == expected
        assert dai.metric(alone, f"{name}@365") == expected
        assert dai.metric(dai.at_horizon(alone, YEAR), name) == expected
        assert dai.metrics(true)[f"{name}@1y"] == pytest.approx(table[name].mean())


def test_true_risks_are_calibrated_though_half_are_censored():
    many = example_risks(40_000)
    assert np.mean((many.follow_up < FIVE) & (many.truth.toarray()[:, 2] == 0)) > 0.5
    assert dai.per_outcome(many)["observed_over_expected"].tolist() == pytest.approx([1, 1, 1], abs=0.05)
    assert dai.calibration_summary(many)["value"].tolist() == pytest.approx([0, 1, 0], abs=0.04)
    assert dai.fit_calibrator(many) == Calibrator()


def test_durations_and_onsets_say_the_same(true):
    dead, scores = true.truth.toarray()[:, 2] > 0, true.scores()[:, 4:]
    for event in (dead, dead.astype(int), np.where(dead, 1, np.nan), np.where(dead, "died", None)):
        own = dai.duration_predictions(true.follow_up, event, scores, [YEAR, FIVE])
        assert dai.metrics(own).tolist() == pytest.approx(dai.metrics(dai.one_label(true, "death")).tolist())
    ranks = dai.duration_predictions(true.follow_up, dead, 9 * scores[:, 1] - 4, FIVE, is_probability=False)
    assert dai.metrics(ranks).to_dict() == pytest.approx(dai.metrics(own)[["harrell_c", "uno_c", "auroc"]].to_dict())
    assert dai.assess({"cox": ranks}).verdict.kind == "no baseline"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"risks": [[0.9, 0.8], [0.7, 0.6]]}, "1 - survival"),
        ({"risks": [0.1, 0.2]}, "rows × outcomes × horizons"),
        ({"risks": [[0.1, 2], [0.1, 0.2]]}, "give probabilities"),
        ({"duration": [5, -1]}, "none below 0"),
        ({"duration": [5, np.nan]}, "NaN"),
        ({"horizons": [20, 10]}, "rising order"),
        ({"labels": ["stroke"]}, "names none of them"),
    ],
)
def test_mistaken_arrays_are_refused(change, message):
    right = {"duration": [5, 30], "event": [1, 0], "risks": [[0.1, 0.2], [0.1, 0.2]], "horizons": [10, 20]}
    with pytest.raises(dai.InputError, match=message):
        dai.duration_predictions(**right | change)


def test_what_does_not_apply_is_refused(true):
    for call in (dai.threshold_curve, dai.confusion_matrix, dai.net_benefit, dai.plot_incidence, dai.fit_conformal):
        with pytest.raises(dai.InputError):
            call(true)
    with pytest.raises(dai.InputError, match="no horizon '2y': choose from 1y, 5y"):
        dai.metric(true, "auroc@2y")
    with pytest.raises(dai.InputError, match="differ in their follow-up"):
        dai.compare({"one": true, "other": replace(true, follow_up=true.follow_up + 1)})
    assert dai.choose_threshold(true) is None


def test_intervals_match_a_bootstrap_that_recomputes_everything():
    model, generator = example_risks(800, noise=0.5), np.random.default_rng(0)
    names, onsets, scores = ["harrell_c", "auroc", "observed_over_expected"], model.truth.toarray(), model.scores()

    def taken(rows, ids=None):
        arrays = model.follow_up[rows], onsets[rows], scores[rows].reshape(-1, 3, 2), model.horizons
        return dai.onset_predictions(*arrays, ids, competing=["2"])

    resampled = [taken(generator.integers(800, size=800)) for _ in range(150)]
    spread = np.std([[dai.metric(each, name) for name in names] for each in resampled], axis=0)
    found = dai.intervals(model, names)
    assert (found["high"] - found["low"]).tolist() == pytest.approx(3.92 * spread, rel=0.2)
    # Each patient's row three times over is no more evidence.
    thrice = np.arange(800).repeat(3)
    np.testing.assert_allclose(dai.intervals(taken(thrice, thrice), names), found)


@pytest.mark.parametrize("bias", [0.4, 2.5])
def test_a_calibration_holds_at_other_horizons(bias):
    calibrator = dai.fit_calibrator(example_risks(8000, 1, bias=bias, horizons=(FIVE,)))
    assert Calibrator.from_json(json.loads(json.dumps(calibrator.to_json()))) == calibrator
    horizons = (30, YEAR, FIVE, 3000)
    raw, right = (example_risks(2000, 2, bias=each, horizons=horizons).scores() for each in (bias, 1))
    mended = calibrator.apply(raw)
    assert mended.mean(0) == pytest.approx(right.mean(0), rel=0.15)
    assert (np.diff(mended.reshape(-1, 3, 4)) >= 0).all()
    np.testing.assert_array_equal(calibrator.of_outcomes([1]).apply(raw[:, 4:8]), mended[:, 4:8])


def test_net_benefit_without_censoring_is_that_of_a_yes_or_no_outcome():
    generator = np.random.default_rng(0)
    risk = generator.random(300)
    is_case = generator.random(300) < risk
    timed = dai.duration_predictions(np.where(is_case, 10, 30), is_case, risk, 30)
    plain = dai.Predictions.from_arrays(is_case, risk)
    for analysis in (dai.net_benefit, dai.calibration_summary, dai.calibration_error):
        np.testing.assert_allclose(analysis(timed), analysis(plain), atol=1e-9)
    assert dai.metrics(timed)[["auroc", "brier"]].tolist() == pytest.approx(dai.metrics(plain)[["auroc", "brier"]])


def test_a_subgroup_is_not_marked_down_for_an_outcome_that_it_cannot_have(true):
    is_woman = (true.attributes["sex"] == "F").to_numpy()
    plain = dai.fairness(true, names=["harrell_c"]).groups["value"]
    assert plain["sex", "F", "harrell_c"] == pytest.approx(dai.metric(true.subset(is_woman), "harrell_c"))
    onsets, scores = true.truth.toarray(), true.scores()
    onsets[is_woman, 1], scores[:, 2:4] = -1, 0.1  # Only men have strokes, and those are not predicted at all
    found = dai.fairness(replace(true, truth=csr_array(onsets), chunks=lambda: iter([scores])), names=["harrell_c"])
    assert found.gaps.loc[("sex", "harrell_c"), "value"] < 0.03


def test_large_predictions_are_sampled_alike_and_say_so(monkeypatch):
    monkeypatch.setattr(risks, "MOST_ROWS", 1000)
    whole = example_risks(3000)
    chunked = replace(whole, chunks=lambda: iter(np.array_split(whole.scores(), 7)))
    sampled = whole.subset(np.isin(np.arange(3000), risks.held(whole).rows))
    assert dai.metric(chunked, "uno_c") == pytest.approx(dai.metric(sampled, "uno_c"), abs=1e-6)
    assert "The figures come from a random 1,000 of the predictions." in dai.assess({"m": chunked}).verdict.findings


def test_a_horizon_that_nobody_reached_is_not_judged():
    far = example_risks(horizons=(YEAR, 100 * YEAR))
    assert dai.metric(far, "auroc") == dai.metric(far, "auroc@1y") and np.isnan(dai.metric(far, "auroc@100y"))
    assert any("followed for 100 years" in line for line in dai.assess({"m": far}).verdict.findings)


def test_the_report_hides_small_counts_and_keeps_text_as_text(true, tmp_path):
    def renamed(predictions):
        onsets = predictions.truth.toarray()
        onsets[np.flatnonzero(onsets[:, 1])[7:], 1] = 0
        labels = ["<script>$x$", "rare disease", "MEDS_DEATH"]
        return replace(predictions, truth=csr_array(onsets), labels=labels, descriptions={labels[0]: "<b>sugar"})

    found = dai.assess({"model": renamed(true)}, {"guess": renamed(example_risks(3000, noise=3))})
    assert found.verdict.kind == "better"
    assert any("the 2 commonest outcomes" in line and "on 2 of 2" in line for line in found.verdict.findings)
    flow = [("All <i>", 3407, 3407), ("Adults", 3004, 3004), ("Followed", 3000, 3000)]
    dai.write_report(tmp_path / "report.html", found, flow=flow)
    page, figures = (tmp_path / "report.html").read_text("utf-8"), json.dumps(found.to_json(), allow_nan=False)
    assert "&lt;b&gt;sugar" in page and "All &lt;i&gt;" in page and "<script" not in page
    assert "rare disease" not in page + figures and "3,004" not in page and "Left out: &lt;11 patients" in page
    assert [line["outcome"] for line in json.loads(figures)["outcomes"]] == ["MEDS_DEATH", "<script>$x$"]


@pytest.mark.parametrize("patients", [1, 12, 60])
@pytest.mark.parametrize("has_cases", [True, False])
def test_few_patients_give_a_report_and_no_verdict(patients, has_cases, tmp_path):
    few = example_risks(patients)
    few = few if has_cases else replace(few, truth=csr_array(few.truth.shape))
    found = dai.assess({"model": few}, {"same": few})
    dai.write_report(tmp_path / "report.html", found)
    assert found.verdict.kind == "too few" and json.dumps(found.to_json(), allow_nan=False)


@pytest.mark.parametrize("leaked", [None, "status", "months followed"])
def test_a_column_that_gives_the_event_or_its_time_is_named(leaked):
    generator = np.random.default_rng(0)
    marker, last_seen = generator.normal(size=400), generator.uniform(1, 3000, 400)
    death = generator.exponential(1500 * np.exp(-marker))
    ids, days, died = {"subject_id": np.arange(400)}, np.minimum(death, last_seen), death <= last_seen
    columns = {"marker": marker, "status": 1 + died, "months followed": days / 30}
    table = pd.DataFrame(ids | columns | {"duration": days, "event": died * 1})
    cohort = outcome_cohort(None, table, features=["marker", *[leaked] * bool(leaked)])
    assert [leak.input for leak in likely_leaks(cohort)] == [leaked] * bool(leaked)
