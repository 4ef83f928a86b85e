"""The penalised regression agrees with scikit-learn's on a table prepared by hand, and is every outcome's baseline."""

import numpy as np
import pandas as pd
import pytest
from helpers import fitted_trees
from sklearn.linear_model import LogisticRegression, Ridge

import doctorai as dai


def patients(n=600):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"subject_id": np.arange(n).astype(str), "age": rng.uniform(20, 90, n), "smoker": rng.integers(2, size=n)}
    )
    risk = (table["age"] - 55) / 20 + table["smoker"] + rng.logistic(size=n)
    return table.assign(age=table["age"].mask(rng.random(n) < 0.1), split=["train", "test"] * (n // 2)), risk


@pytest.mark.parametrize("column", ["boolean_value", "categorical_value", "float_value"])
def test_it_is_scikit_learns(column):
    table, risk = patients()
    answers = {
        "boolean_value": risk > 1,
        "categorical_value": pd.cut(risk, [-99, 0, 1, 99], labels=[*"abc"]).astype(str),
    }
    table[column] = answers.get(column, risk)
    learner = dai.logistic_learner(dai.outcome_dls(None, table, features=["age", "smoker"]), penalty=3.0)
    is_train, age = table["split"] == "train", table["age"]
    usual = age[is_train].clip(*age[is_train].quantile([0.01, 0.99]))
    x = np.column_stack([((age - usual.mean()) / usual.std(ddof=0)).fillna(0), table["smoker"], age.isna()])
    if column == "float_value":
        expected = Ridge(3.0).fit(x[is_train], risk[is_train]).predict(x[~is_train])
    else:
        expected = (
            LogisticRegression(C=1 / 3, tol=1e-8).fit(x[is_train], table[column][is_train]).predict_proba(x[~is_train])
        )
    scores = learner.predictions("test").scores()
    np.testing.assert_allclose(scores, expected.reshape(300, -1)[:, -scores.shape[1] :], atol=3e-3)


def test_odds_ratios_are_what_the_model_does():
    table, risk = patients()
    learner = dai.logistic_learner(
        dai.outcome_dls(None, table.assign(boolean_value=risk > 1), features=["age", "smoker"])
    )
    asked = pd.DataFrame({"subject_id": [*"abc"], "age": [50, 51, 50], "smoker": [0, 0, 1]})
    risks = learner.predict(None, asked)["probability"].to_numpy(float)
    ratios = dai.odds_ratios(learner).set_index(["term", "per"])["odds_ratio"]
    odds = risks / (1 - risks)
    np.testing.assert_allclose(odds[1:] / odds[0], ratios[[("age", "unit"), ("smoker", "yes against no")]], rtol=1e-4)


@pytest.mark.parametrize(("is_linear", "said"), [(True, "not shown to be worth it"), (False, "does add to")])
def test_it_is_saved_beside_any_other_model_and_the_verdict_weighs_them(is_linear, said, tmp_path):
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(1500, 8))).add_prefix("x")
    noisy = x.assign(subject_id=x.index, boolean_value=x.sum(axis=1) > 0 if is_linear else x["x0"].abs() > 0.7)
    noisy["boolean_value"] ^= noisy.index % 7 == 0
    trees = fitted_trees(dai.outcome_dls(None, noisy, features=list(x)))
    assessment = dai.evaluate(dai.save_model(trees, tmp_path), None, labels=noisy, log=len)
    assert assessment.baselines == ["base rate", "logistic regression"] and len(dai.odds_ratios(tmp_path))
    assert said in " ".join(assessment.verdict.findings)
