"""XGBoost's own argument names are obeyed, or refused in one line."""

import numpy as np
import pytest
import xgboost as xgb
from helpers import ward

import doctorai as dai
from doctorai.data.outcomes import outcome_cohort

EVENTS, LABELS = ward(120)
COHORT = outcome_cohort(EVENTS, LABELS["binary"], "6h")


def fitted(**options):
    trees = dai.xgb_learner(COHORT, **options)
    trees.fit()
    return trees


@pytest.mark.parametrize("options", [{}, {"tree_method": "exact"}, {"tree_method": "approx"}, {"booster": "dart"}])
@pytest.mark.parametrize("rounds", ["num_boost_round", "n_estimators"])
def test_the_result_is_that_of_xgboosts_own_train(rounds, options, tmp_path):
    trees = fitted(**{rounds: 7}, early_stopping_rounds=None, eta=0.3, n_jobs=1, **options)
    assert trees.parameters.items() >= {"learning_rate": 0.3, **options}.items()
    train = xgb.DMatrix(trees.features("train"), COHORT["train"].targets["outcome"])
    expected = xgb.train(trees.parameters, train, 7).predict(xgb.DMatrix(trees.features("test")))
    loaded = dai.load_model(dai.save_model(trees, tmp_path))
    np.testing.assert_allclose(loaded.predictions(COHORT["test"]).scores()[:, 0], expected, rtol=1e-6)


def test_early_stopping_callbacks_and_logging_are_obeyed(capsys):
    trees = fitted(early_stopping_rounds=3, verbose_eval=True, eta=1)
    assert capsys.readouterr().out.count("valid-logloss") == trees.fitted.boosters[0].num_boosted_rounds() + 3
    still = fitted(rounds=4, patience=None, eta=0.3, callbacks=[xgb.callback.LearningRateScheduler([0.0] * 4)])
    first = fitted(rounds=1, patience=None, eta=0.3)
    np.testing.assert_allclose(still.predictions().scores(), first.predictions().scores(), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"booster": "gblinear"}, "grows no trees"),
        ({"booster": "forest"}, "XGBoost refuses"),
        ({"tree_method": "best"}, "XGBoost refuses.*hist"),
        ({"max_depth": -2}, "XGBoost refuses.*max_depth"),
        ({"objective": "binary:logitraw"}, "binary:logistic"),
        ({"rounds": 3, "num_boost_round": 4}, "the same option"),
        ({"num_boost_round": 0}, "1 or more"),
        ({"num_boost_rounds": 4}, "did you mean 'num_boost_round'"),
        ({"missing": 0}, "no option 'missing'"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_in_one_line(options, message):
    with pytest.raises(dai.InputError, match=message) as refusal:
        fitted(**options)
    assert "\n" not in str(refusal.value)


def test_trees_are_told_where_notes_are_as_networks_are():
    with pytest.raises(dai.InputError, match="trained without notes"):
        dai.use_notes(fitted(rounds=1), str.split)
