"""Do the intervals of cross-validated figures hold the saved model's true figures 95% of the time?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import expit

import doctorai as dai
from benchmarks.common import Figure
from doctorai.data.folds import Folds
from doctorai.evaluation.pooling import pooled
from doctorai.training.linear.families import Logistic, choose_penalty, margins

SETTINGS = {  # Patients, columns, and the spread of the true log odds
    "noise": (400, 20, 0.0),
    "a weak signal": (400, 20, 0.6),
    "a strong signal": (400, 20, 1.6),
    "more patients": (1500, 10, 1.0),
}
NAMES = ["auroc", "brier"]


class Newton(Logistic):
    """The same fit as scikit-learn's, without its overhead, so that thousands of studies can be run."""

    def fit(self, x, y, penalty, start):
        x, weights = np.column_stack([x, np.ones(len(x))]), start[:, 0]
        ridge = np.append(np.full(len(weights) - 1, penalty), 0)
        for _ in range(3 if start[:-1].any() else 6):
            risk = expit(x @ weights)
            curvature = (x.T * (risk * (1 - risk))) @ x + np.diag(ridge)
            weights = weights - np.linalg.solve(curvature, x.T @ (risk - y[:, 0]) + ridge * weights)
        return weights[:, None]


def draw(rng, n, columns, spread):
    x = rng.normal(size=(n, columns))
    return x, rng.random(n) < expit(spread * x[:, :5].sum(1) / 5**0.5 - 1.4)


def fitted(x, y, splits, rng):
    """From inputs to calibrated risks, as a fold makes them."""
    family, own, valid = Newton(), splits == "train", splits == "valid"
    answers = y[own, None] * 1.0
    penalty = choose_penalty(family, x[own], answers, rng.permutation(own.sum()))
    weights = family.fit(x[own], answers, penalty, family.blank(x.shape[1], answers))
    calibrator = dai.fit_calibrator(dai.Predictions.from_arrays(y[valid], expit(margins(x[valid], weights))))
    return lambda new: calibrator.apply(expit(margins(new, weights)))


def study(rng, n, columns, spread):
    """The pooled predictions, and the true figures of the model of all the patients."""
    (x, y), ids = draw(rng, n, columns, spread), np.arange(n).astype(str)
    folds, parts = Folds.deal(ids, y, 5), []
    for fold in (*range(5), None):
        dealt = folds.splits(fold)
        splits = np.array([dealt.get(each, "train") for each in ids])
        model, held = fitted(x, y, splits, rng), splits == "fold"
        parts += [dai.Predictions.from_arrays(y[held], model(x[held]), ids[held])] if held.any() else []
    new_x, new_y = draw(rng, 10_000, columns, spread)
    new = dai.Predictions.from_arrays(new_y, model(new_x))
    return pooled(parts), np.array([dai.metric(new, name) for name in NAMES])


def coverage(studies: int) -> Iterator[Figure]:
    for setting, shape in SETTINGS.items():
        rng, covered, errors = np.random.default_rng(0), [], []
        for _ in range(studies):
            predictions, truth = study(rng, *shape)
            tables = [
                dai.intervals(each, NAMES, resamples=300)
                for each in (predictions, replace(predictions, variance_factor=1))
            ]
            covered.append([(table["low"] <= truth) & (truth <= table["high"]) for table in tables])
            errors.append(tables[0]["value"] - truth)
        for name, ours, plain, bias in zip(NAMES, *np.mean(covered, 0), np.mean(errors, 0), strict=True):
            beside = f"plain bootstrap {100 * plain:.1f}%; mean error {bias:+.4f}; {studies} studies"
            yield Figure(f"Coverage, {setting}: {name}", 100 * ours, "%", beside)
