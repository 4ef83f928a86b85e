"""Cross-validation, tuning, options and thresholds: nothing is fitted on the patients whom it judges."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import ward
from sklearn.metrics import roc_auc_score

import doctorai as dai
from doctorai.data.folds import Folds
from doctorai.workflows import cross_validation

pytestmark = pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning")
QUICK = {"model": "xgboost", "set": {"rounds": 3}}


@pytest.fixture(autouse=True)
def one_process(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def patients(n=300, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    ids = [f"patient-{i}" for i in range(n)]
    return pd.DataFrame({"subject_id": ids, "x": x, "z": z, "boolean_value": rng.logistic(1.5 * x - 1) > 0})


def validated(table, **options):
    return dai.cross_validate(None, labels=table, features=["x", "z"], **{"model": "logistic", "cv": 3} | options)


def risks(result):
    return pd.Series(result.predictions.scores()[:, 0], result.predictions.ids["subject_id"].astype(str)).sort_index()


def test_folds_are_even_keep_patients_whole_and_ignore_the_order_of_rows():
    rng = np.random.default_rng(0)
    ids = rng.integers(400, size=1000).astype(str)
    is_case, order = ids.astype(int) < 40, rng.permutation(1000)
    fold = Folds.deal(ids, is_case, 5).of_rows(ids)
    assert (Folds.deal(ids[order], is_case[order], 5).of_rows(ids) == fold).all()
    by_patient = pd.DataFrame({"fold": fold, "case": is_case}).groupby(ids)
    assert by_patient["fold"].nunique().max() == 1 and np.ptp(by_patient.first().groupby("fold").sum()) <= 1
    folds = Folds.deal(ids, is_case, 5)
    trained = [[int(each) < 40 for each in set(ids) - set(folds.splits(fold))] for fold in range(5)]
    assert len({(len(each), sum(each)) for each in trained}) == 1  # Or else their base rates would rank the folds
    assert (Folds.deal(ids, is_case, 5, seed=1).of_rows(ids) != fold).any()


@pytest.mark.parametrize("options", [{}, {"model": "xgboost", "tune": 2, "set": {"rounds": 5}}])
def test_nothing_of_a_fold_shapes_its_model(options):
    """Wild inputs for half of a fold would move any scale, weight, calibration or threshold that saw them."""
    table = patients()
    fold = Folds.deal(table["subject_id"], table["boolean_value"], 3).of_rows(table["subject_id"])
    is_changed = (fold == 0) & (table.index % 2 == 0)
    before, after = (validated(each, **options) for each in (table, table.assign(x=table["x"].mask(is_changed, -3.0))))
    same = table["subject_id"][(fold == 0) & ~is_changed]
    np.testing.assert_array_equal(risks(before)[same], risks(after)[same])
    assert before.folds["threshold"][1] == after.folds["threshold"][1] and (risks(before) != risks(after)).any()


def test_the_figures_are_those_of_the_pooled_predictions_at_each_folds_threshold():
    result = validated(table := patients(), threshold="sensitivity=0.8")
    truth, scores = result.predictions.truth != 0, result.predictions.scores()[:, 0]
    assert sorted(risks(result).index) == sorted(table["subject_id"])
    assert result.metrics["auroc"] == pytest.approx(roc_auc_score(truth, scores))
    own = result.folds["threshold"].repeat(result.folds["patients"]).to_numpy()
    assert result.metrics["recall"] == pytest.approx((scores >= own)[truth].mean())
    assert 0.8 <= (scores >= result.model.threshold)[truth].mean() < 0.82


def test_the_result_is_the_same_in_two_processes(monkeypatch):
    alone = validated(patients(), **QUICK)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    pd.testing.assert_series_equal(risks(validated(patients(), **QUICK)), risks(alone), check_exact=True)


def test_the_saved_model_is_of_everyone_and_says_so(tmp_path):
    table, options = patients(), {"features": ["x", "z"], "model": "logistic", "log": len}
    dai.train(None, tmp_path, labels=table, cv=3, threshold=0.2, **options)
    figures = json.loads((tmp_path / "metrics.json").read_text())
    assert figures["patients"] == 300 == sum(each["patients"] for each in figures["cohort"].values())
    assert len(figures["folds"]) == 3 and figures["threshold"] == dai.load_model(tmp_path).threshold == 0.2
    assert not any(b"patient-" in path.read_bytes() for path in tmp_path.iterdir() if path.is_file())
    for labels, why in [(table, "All of these patients made"), (table[:200], "cannot be told")]:
        with pytest.raises(dai.InputError, match=why):
            dai.evaluate(tmp_path, None, labels=labels, log=len)
    assert dai.evaluate(tmp_path, None, labels=patients(100, 1), split="all", log=len).patients == 100


def test_given_test_patients_stay_out_of_every_fold(tmp_path):
    table = patients().assign(split=["train", "valid", "test"] * 100)
    is_test = table["split"] == "test"
    result, flipped = validated(table), validated(table.assign(boolean_value=table["boolean_value"] ^ is_test))
    assert set(risks(result).index) == set(table["subject_id"][~is_test]) and risks(result).equals(risks(flipped))
    again = dai.evaluate(dai.save_model(result.model, tmp_path), None, labels=table, log=len)
    assert again.patients == 100 and again.metrics["auroc"] == result.test.metrics["auroc"]


def test_a_cross_validated_network_is_no_start_for_its_own_patients():
    events, options = dai.synthetic_events(60), {"epochs": 1, "set": {"embedding_size": 8, "hidden_sizes": (8,)}}
    result = dai.cross_validate(events, cv=2, **options)
    assert result.assessment.gaps is not None
    with pytest.raises(dai.InputError, match="cannot be told"):
        dai.cross_validate(events, cv=2, epochs=1, init=result.model)
    with pytest.raises(dai.InputError, match="cannot be told"):
        dai.gru_learner(dai.next_visit_dls(events), init=result.model)


@pytest.mark.parametrize("mode", ["multiclass", "multilabel", "regression"])
def test_every_outcome(mode):
    events, tables = ward(120)
    result = dai.cross_validate(events, labels=tables[mode], model="logistic", cv=2)
    assert result.predictions.n_patients == 120 and result.assessment.verdict.kind in ("better", "likely leak")


def test_hourly_predictions_keep_each_stay_in_one_fold():
    result = dai.cross_validate(dai.synthetic_sepsis(120), task="sepsis", cv=2, **QUICK)
    assert result.folds["patients"].sum() == result.predictions.n_patients == 120
    assert np.isfinite(result.metrics["utility"]) and "logistic regression" in result.assessment.baselines


@pytest.mark.parametrize("name", ["recall@10", "brier"])
def test_folds_with_labels_of_their_own_are_pooled_without_changing_a_figure(name, monkeypatch):
    folds, judge = [], cross_validation.judge_folds
    monkeypatch.setattr(cross_validation, "judge_folds", lambda each, *rest: folds.extend(each) or judge(each, *rest))
    if name == "brier":  # One patient has a cause that their own fold's model has never seen
        table = patients().assign(duration=np.arange(300) % 97 + 1.0, event=["rare", "", *["usual", ""] * 149])
        whole = validated(table.drop(columns="boolean_value"), cv=2).predictions
    else:
        whole = dai.cross_validate(dai.synthetic_events(80), cv=2, **QUICK).predictions
    parts = [next(iter(fold.models.values())) for fold in folds]
    assert list(parts[0].labels) != list(parts[1].labels)
    for part, rows in zip(parts, np.arange(2)[:, None] == (np.arange(len(whole)) >= len(parts[0])), strict=True):
        assert dai.metric(whole.subset(rows), name) == pytest.approx(dai.metric(part, name))


def test_few_events_bring_advice_and_options_reach_the_learner(tmp_path):
    patients().to_csv(tmp_path / "labels.csv", index=False)
    words = ["train", "--labels", str(tmp_path / "labels.csv"), "--features", "x,z", "--out", str(tmp_path / "model")]
    assert dai.main([*words, "--model", "xgboost", "--set", "rounds=2", "--set", "patience=None"]) == 0
    assert dai.load_model(tmp_path / "model").predictor.boosters[0].num_boosted_rounds() == 2
    assert "--cv 5" in json.loads((tmp_path / "model" / "metrics.json").read_text())["verdict"]["cautions"][-1]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"cv": 1}, "2 or more"),
        ({"cv": 200}, "too few for 200 folds"),
        ({"runs": 2}, "give one of them"),
        ({"threshold": 20}, "between 0 and 1"),
        ({"threshold": "specificity=0.9"}, "sensitivity=0.8"),
        ({"set": {"penalti": 1}}, "did you mean 'penalty'"),
        ({"set": {"penalty": "high"}}, "a number above 0"),
        ({"set": {"seed": 1}}, "pass it as --seed"),
        ({"set": {"gru.lr": 1}}, "not for logistic"),
        ({"model": "ensemble", "set": {"max_depth": 1}}, "as in xgboost.max_depth"),
        ({"model": "xgboost", "set": {"max_depth": "deep"}}, "max_depth"),
        ({"model": "xgboost", "set": {"max_rows": "many"}}, "check the values"),
    ],
)
def test_mistakes_get_one_line(options, why):
    with pytest.raises(dai.InputError, match=why) as error:
        validated(patients(), **options)
    assert "\n" not in str(error.value)
