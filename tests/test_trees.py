"""The tree learner against XGBoost's own estimators."""

import numpy as np
import pandas as pd
import pytest
from helpers import fitted_trees, ward
from scipy.special import expit
from xgboost import XGBClassifier, XGBRegressor

import doctorai as dai
from doctorai.data.batches.samples import batches_of
from doctorai.data.next_visit import next_visit_cohort
from doctorai.data.outcomes import outcome_cohort
from doctorai.training.features import LATE_SUMMARIES, SUMMARIES, feature_table, features_of

EVENTS, LABELS = ward()
SPLITS = ("train", "valid", "test")


def reference(trees, estimator, truths, margins=(None, None, None), **more):
    parameters = {"random_state" if name == "seed" else name: value for name, value in trees.parameters.items()}
    model = estimator(n_estimators=60, early_stopping_rounds=3, **parameters | more)
    train, valid, test = map(trees.features, SPLITS)
    starts = {} if margins[0] is None else {"base_margin": margins[0], "base_margin_eval_set": [margins[1]]}
    model.fit(train, truths[0], eval_set=[(valid, truths[1])], verbose=False, **starts)
    predict = model.predict if estimator is XGBRegressor else model.predict_proba
    return predict(test, base_margin=margins[2]), model.best_iteration


WITH_ESTIMATOR = [mode for mode in LABELS if mode != "time-to-event"]  # XGBoost has none for discrete hazards


@pytest.mark.parametrize(("mode", "weight"), [*((mode, None) for mode in WITH_ESTIMATOR), ("multilabel", "balanced")])
def test_outcomes_are_bit_identical_to_xgboosts_estimators(mode, weight, tmp_path):
    cohort = outcome_cohort(EVENTS, LABELS[mode], "6h")
    trees = fitted_trees(cohort, rounds=60, patience=3, learning_rate=0.8, scale_pos_weight=weight)
    loaded = dai.load_model(dai.save_model(trees, tmp_path)).predictions(cohort["test"]).scores()
    assert np.array_equal(loaded, trees.predictions("test").scores())
    truths = [cohort[split].targets["outcome"] for split in SPLITS]
    if mode != "multilabel":
        expected, best = reference(trees, XGBRegressor if mode == "regression" else XGBClassifier, truths)
        assert np.array_equal(loaded, expected[:, 1:] if mode == "binary" else expected.reshape(loaded.shape))
        assert best < 55
        return
    for label in (cohort.task.labels.index("half"), cohort.task.labels.index("rare")):
        columns = [truth.toarray()[:, label] for truth in truths]
        more = {"scale_pos_weight": (~columns[0]).sum() / columns[0].sum()} if weight else {}
        assert np.array_equal(loaded[:, label], reference(trees, XGBClassifier, columns, **more)[0][:, 1])
    assert np.allclose(loaded[:, cohort.task.labels.index("no")], 0, atol=1e-5)


def test_next_visits_are_bit_identical_to_xgbclassifier():
    cohort = next_visit_cohort(dai.synthetic_events(250))
    trees = fitted_trees(cohort, rounds=60, patience=3)
    scores, fitted = trees.predictions("test").scores(), trees.predictor()
    lifts = [fitted.recurrence.lifts(next(batches_of(cohort[split]))) for split in SPLITS]
    margins = [fitted.start_margins(each, each.shape[0]) for each in lifts]
    for label in (0, 5, 20):
        truths = [cohort[split].targets["labels"].toarray()[:, label] for split in SPLITS]
        expected = reference(trees, XGBClassifier, truths, [each[:, label].copy() for each in margins])[0]
        assert np.array_equal(scores[:, label], expected[:, 1])
    rare = len(cohort.task.labels) - 1
    assert rare not in fitted.boosters and np.array_equal(scores[:, rare], expit(margins[2][:, rare]))


def test_features_are_what_pandas_gives_at_any_batch_size():
    cohort = outcome_cohort(EVENTS, LABELS["binary"], "6h")
    samples, layout = cohort["valid"], cohort.task.layout
    batch = samples.batch(np.arange(len(samples)))[0]
    together, names = features_of(batch, layout), feature_table(layout)["name"]
    for i in range(len(samples)):
        alone = features_of(samples.batch(np.array([i]))[0], layout)
        assert np.array_equal(alone.indices, together[i].indices) and np.array_equal(alone.data, together[i].data)
        row = pd.Series(alone.data, names[alone.indices])
        values = np.where(batch["value_mask"], batch["values"], np.nan)[6 * i : 6 * i + 6]
        for name, column in zip(layout.variables, values.T, strict=True):
            x = column[~np.isnan(column)]
            expected = [np.nan] * 9
            if len(x):
                late = np.average(x, weights=np.arange(1, 7)[~np.isnan(column)] ** 3)
                expected = [x[0], x[-1], x.min(), x.max(), x.mean(), x.std(), x[-1] - x[0], late, late - x.mean()]
            found = row.reindex([f"{name} ({summary})" for summary in SUMMARIES])
            np.testing.assert_allclose(found, [*expected, len(x)], atol=1e-5)
            half, hours = pd.Series(column[3:]), np.flatnonzero(~np.isnan(column)) + 1
            expected = [half.min(), half.max(), 6 - hours[-1] if len(x) else np.nan, half.sum(), sum((hours / 6) ** 3)]
            found = row.reindex([f"{name} ({summary})" for summary in LATE_SUMMARIES])
            np.testing.assert_allclose(found, expected, atol=1e-5)


def test_zero_and_missing_stay_apart_in_fitting_and_predicting():
    labels = pd.DataFrame({"subject_id": range(300), "x": [0, np.nan, 1] * 100, "boolean_value": [0, 1, 0] * 100})
    trees = fitted_trees(outcome_cohort(None, labels, features=["x"]), colsample_bynode=1)
    assert (trees.predict(None, labels[:3])["probability"] > 0.5).tolist() == [False, True, False]


def test_two_fits_are_identical_and_the_verbs_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dls = dai.outcome_dls(EVENTS, LABELS["binary"], "6h")
    trees, unfitted = fitted_trees(dls), dai.xgb_learner(dls)
    assert (
        trees.predictor().state()
        == fitted_trees(dls).predictor().state()
        != fitted_trees(dls, seed=1).predictor().state()
    )
    with pytest.raises(dai.InputError, match=r"fit\(\)"):
        unfitted.fit_one_cycle(8)
    with pytest.raises(dai.InputError, match="not been fitted"):
        unfitted.validate()
    trees.save("trees")
    assert unfitted.load("trees").validate() == trees.validate()
    with pytest.raises(dai.InputError, match=r"lack 'drug B \(count\)'"):
        dai.xgb_learner(dai.outcome_dls(EVENTS[EVENTS["code"] != "drug B"], LABELS["binary"], "6h")).load("trees")


@pytest.mark.parametrize(("weight", "expected"), [(3, [3, 3, 3]), ([1, 2, 3], [1, 2, 3]), ({"rare": 9}, [1, 1, 9])])
def test_each_label_has_its_weight(weight, expected):
    cohort = outcome_cohort(EVENTS, LABELS["multilabel"], "6h")
    assert sorted(dai.xgb_learner(cohort, scale_pos_weight=weight).weights) == expected
