"""Metrics, curves and fairness against scikit-learn, Fairlearn and plain loops."""

from dataclasses import replace

import fairlearn.metrics as fl
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve as sk_calibration_curve

from doctorai.errors import InputError
from doctorai.evaluation.calibration.reliability import calibration_curve, calibration_error
from doctorai.evaluation.fairness import fairness
from doctorai.evaluation.metrics.breakdown import recall_breakdown
from doctorai.evaluation.metrics.classes import confusion_matrix, one_label, per_class
from doctorai.evaluation.metrics.curves import net_benefit, recall_curve, threshold_curve
from doctorai.evaluation.metrics.figures import metric, metrics, statistic
from doctorai.evaluation.predictions import Predictions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning:doctorai")
seeds, sizes = st.integers(0, 2**32 - 1), st.integers(2, 60)
NAN = {"zero_division": np.nan}


def assert_figures(found, expected):
    assert dict(found[list(expected)]) == pytest.approx(expected, nan_ok=True, abs=1e-9)


def tied_risks(generator, shape):
    return generator.integers(0, 11, shape) / 10


@given(seeds, sizes, st.sampled_from([0, 0.1, 0.5, 1]), st.sampled_from([0, 0.3, 0.5, 1]))
def test_binary_metrics_equal_scikit_learn(seed, n, rate, threshold):
    generator = np.random.default_rng(seed)
    truth, risk = (generator.random(n) < rate).astype(int), tied_risks(generator, n)
    flags, made = (risk >= threshold).astype(int), Predictions.from_arrays(truth, risk)
    expected = {
        "auroc": sk.roc_auc_score(truth, risk) if 0 < truth.sum() < n else np.nan,
        "average_precision": sk.average_precision_score(truth, risk) if truth.any() else np.nan,
        "accuracy": sk.accuracy_score(truth, flags),
        "precision": sk.precision_score(truth, flags, **NAN),
        "recall": sk.recall_score(truth, flags, **NAN),
        "specificity": sk.recall_score(truth, flags, pos_label=0, **NAN),
        "f1": sk.f1_score(truth, flags, **NAN),
        "kappa": sk.cohen_kappa_score(truth, flags, labels=[0, 1]),
        "brier": sk.brier_score_loss(truth, risk, pos_label=1),
        "log_loss": sk.log_loss(truth, risk, labels=[0, 1]),
    }
    assert_figures(metrics(made, threshold), expected)
    assert (confusion_matrix(made, threshold) == sk.confusion_matrix(truth, flags, labels=[0, 1])).all(axis=None)


@given(seeds, sizes, st.integers(1, 4))
def test_multiclass_metrics_equal_scikit_learn(seed, n, classes_present):
    generator = np.random.default_rng(seed)
    truth, counts = generator.integers(classes_present, size=n), generator.integers(1, 4, (n, 4))
    scores = counts / counts.sum(1, keepdims=True)
    made, chosen, labels = Predictions.from_arrays(truth, scores), scores.argmax(1), np.arange(4)
    expected = {f"{how}_f1": sk.f1_score(truth, chosen, average=how) for how in ("macro", "micro", "weighted")}
    expected["kappa"] = sk.cohen_kappa_score(truth, chosen, labels=labels)
    if len(set(truth)) == 4:
        expected["auroc"] = sk.roc_auc_score(truth, scores, multi_class="ovr")
    assert_figures(metrics(made), expected)
    assert (confusion_matrix(made) == sk.confusion_matrix(truth, chosen, labels=labels)).all(axis=None)
    by_class = sk.precision_recall_fscore_support(truth, chosen, labels=labels, **NAN)
    np.testing.assert_allclose(per_class(made)[["precision", "recall", "f1", "cases"]].T, by_class)


@given(seeds, sizes)
def test_multilabel_metrics_equal_scikit_learn(seed, n):
    generator = np.random.default_rng(seed)
    truth, risks = generator.random((n, 5)) < [0, 0.1, 0.5, 0.5, 0.9], tied_risks(generator, (n, 5))
    truth[~truth.any(1), -1] = True
    made, flags = Predictions.from_arrays(truth, risks), risks >= 0.4
    expected = {
        "jaccard": sk.jaccard_score(truth, flags, average="samples"),
        "hamming": sk.hamming_loss(truth, flags),
        "example_f1": sk.f1_score(truth, flags, average="samples"),
        "label_f1": sk.f1_score(truth, flags, average="macro", **NAN),
        "micro_f1": sk.f1_score(truth, flags, average="micro"),
    }
    assert_figures(metrics(made, 0.4), expected)
    by_label = sk.precision_recall_fscore_support(truth, flags, **NAN)
    np.testing.assert_allclose(per_class(made, 0.4)[["precision", "recall", "f1", "cases"]].T, by_label)
    assert metric(one_label(made, "2"), "brier") == pytest.approx(np.mean((risks[:, 2] - truth[:, 2]) ** 2))


@given(seeds, sizes, st.sampled_from([1, 1e6]))
def test_regression_metrics_equal_scikit_learn(seed, n, offset):
    generator = np.random.default_rng(seed)
    truth = offset + generator.exponential(size=n)
    values = truth + generator.normal(size=n).round(1)
    expected = {
        "mae": sk.mean_absolute_error(truth, values),
        "mse": sk.mean_squared_error(truth, values),
        "rmse": sk.root_mean_squared_error(truth, values),
        "r2": sk.r2_score(truth, values),
        "mape": sk.mean_absolute_percentage_error(truth, values),
        "median_ape": np.median(np.abs(values / truth - 1)),
    }
    assert dict(metrics(Predictions.from_arrays(truth, values))[list(expected)]) == pytest.approx(expected, abs=1e-6)


@given(seeds)
def test_a_resample_equals_scikit_learn_with_sample_weights(seed):
    generator = np.random.default_rng(seed)
    truth, risk = np.arange(60) % 2, tied_risks(generator, 60)
    made, counts = Predictions.from_arrays(truth, risk, np.arange(60) // 3), generator.multinomial(20, [0.05] * 20)
    for name, reference in {"auroc": sk.roc_auc_score, "average_precision": sk.average_precision_score}.items():
        expected = reference(truth, risk, sample_weight=counts.repeat(3))
        assert statistic(made, name)(counts[None].astype(float))[0] == pytest.approx(expected)


@given(seeds, sizes)
def test_curves_equal_scikit_learn(seed, n):
    generator = np.random.default_rng(seed)
    truth, risk = generator.permutation(n) % 2, tied_risks(generator, n)
    made = Predictions.from_arrays(truth, risk)
    curve = threshold_curve(made)
    roc = np.array(sk.roc_curve(truth, risk, drop_intermediate=False))[:, 1:]
    np.testing.assert_allclose([curve["false_positive_rate"], curve["recall"], curve.index], roc)
    np.testing.assert_allclose(curve["precision"][::-1], sk.precision_recall_curve(truth, risk)[0][:-1])
    observed, predicted = sk_calibration_curve(truth, risk, n_bins=10)
    np.testing.assert_allclose(calibration_curve(made)[["observed", "predicted"]].T, [observed, predicted])
    for threshold, benefit in net_benefit(made, [0.2, 0.95])["model"].items():
        _, false, _, true = sk.confusion_matrix(truth, risk >= threshold).ravel()
        assert benefit == pytest.approx((true - false * threshold / (1 - threshold)) / n)


@given(seeds, st.integers(1, 45))
def test_recall_and_its_breakdown_equal_a_plain_loop(seed, k):
    generator = np.random.default_rng(seed)
    truth, risks = generator.random((30, 40)) < 0.05, tied_risks(generator, (30, 40))
    repeats, unknown = truth & (generator.random(truth.shape) < 0.5), generator.poisson(0.3, 30)
    rates, seen = generator.choice([0.001, 0.005, 0.05, 0.3], 40), generator.integers(1, 14, 30)
    made = Predictions.from_arrays(truth, risks, mode="next-visit")
    made = replace(made, unknown=unknown, repeats=csr_array(repeats), base_rates=rates)
    made = replace(made, ids=made.ids.assign(visits_seen=seen), chunks=lambda: iter(np.array_split(risks, 4)))

    def recall(chosen, missed, k=k):
        tops = [sorted(range(40), key=lambda code: -row[code])[:k] for row in risks]
        rows = zip(chosen, tops, missed, strict=True)
        return np.mean([row[top].sum() / (row.sum() + more) for row, top, more in rows if row.sum() + more])

    middle = (seen >= 3) & (seen <= 5)
    expected = {
        "repeated": recall(repeats, 0 * unknown),
        "new": recall(truth & ~repeats, unknown),
        "common (5% of visits or more)": recall(truth & (rates >= 0.05), 0 * unknown),
        "rare (under 0.5%)": recall(truth & (rates < 0.005), unknown),
        "3 to 5 visits": recall(truth & middle[:, None], unknown * middle),
    }
    table = recall_breakdown(made, k, resamples=0)
    assert_figures(table["value"].droplevel("by"), expected)
    assert np.allclose(table["share"].groupby(level="by").sum(), 1)
    assert metric(made, f"recall@{k}") == pytest.approx(recall(truth, unknown))
    assert recall_curve(made)[7] == pytest.approx(recall(truth, unknown, 7))


@settings(max_examples=8)
@given(seeds, st.integers(2, 4))
def test_fairness_equals_fairlearn(seed, n_groups):
    generator = np.random.default_rng(seed)
    truth, risk, group = np.arange(80) // 4 % 2, tied_risks(generator, 80), np.arange(80) % n_groups
    found = fairness(Predictions.from_arrays(truth, risk), group, threshold=0.4, fewest=1, resamples=0)
    data = {"y_true": truth, "y_pred": (risk >= 0.4).astype(int), "sensitive_features": group}
    rates = {"flagged": fl.selection_rate, "recall": fl.true_positive_rate, "precision": sk.precision_score}
    frame = fl.MetricFrame(metrics=rates | {"false_positive_rate": fl.false_positive_rate}, **data)
    expected = {
        "demographic_parity": fl.demographic_parity_difference(**data),
        "equal_opportunity": fl.equal_opportunity_difference(**data),
        "equalised_odds": fl.equalized_odds_difference(**data),
        "predictive_parity": frame.difference()["precision"],
        "auroc": np.ptp([sk.roc_auc_score(truth[group == each], risk[group == each]) for each in range(n_groups)]),
    }
    assert_figures(found.gaps.loc["group", "value"], expected)
    np.testing.assert_allclose(found.groups["value"].unstack()[frame.by_group.columns], frame.by_group)


def test_groups_can_come_by_patient_and_small_ones_are_flagged():
    generator = np.random.default_rng(0)
    ids, risk = np.arange(400).repeat(2), generator.random(800)
    made = Predictions.from_arrays(generator.random(800) < risk, risk, ids)
    sites = pd.Series(["north"] * 200 + ["south"] * 150 + ["island"] * 5, np.arange(355).astype(str), name="site")
    found = fairness(made, sites.iloc[::-1])
    assert found.sizes["site"].to_dict() == {"island": 5, "north": 200, "south": 150, "not recorded": 45}
    flagged = found.groups.xs(("site", "flagged"), level=("attribute", "metric"))
    assert flagged.index[flagged["small"]].tolist() == ["island"] and np.isnan(flagged.loc["island", "low"])
    assert (found.gaps["left_out"] == 1).all() and "island" not in found.gaps[["highest", "lowest"]].to_numpy()
    for by, message in [(risk, "group them"), ("sex", "no attribute"), (None, "no attributes"), ([1], "each of the")]:
        with pytest.raises(InputError, match=message):
            fairness(made, by)


def test_every_shape_of_probabilities_gives_one_calibration_error():
    truth, risk = np.array([0, 1, 1, 0, 1]), np.array([0, 0, 0.55, 1, 1])
    for scores in (risk, risk[:, None], np.column_stack([1 - risk, risk])):
        made = Predictions.from_arrays(truth, scores)
        assert calibration_error(made) == pytest.approx((1 + 0.45 + 1) / 5)
        assert calibration_curve(made)["claims"].sum() == 5


def test_gaps_predicted_by_their_mean_log_explain_nothing():
    logs = np.log([1, 10, 100])
    assert metric(Predictions.from_arrays(logs, np.full(3, logs.mean())), "r2") == pytest.approx(0)


@pytest.mark.parametrize(
    "truth, scores, message",
    [
        ([0, 1], [0.1, np.nan], "NaN"),
        ([0, 1, 1], [0.1, 0.2], "lengths"),
        ([1, 2], [0.1, 0.2], "0 and 1"),
        ([0, 1], [-1, 2], "probabilities"),
        ([0, 3], [[0.5, 0.3, 0.2]] * 2, "no column"),
    ],
)
def test_mistaken_arrays_are_refused(truth, scores, message):
    with pytest.raises(InputError, match=message):
        Predictions.from_arrays(truth, scores)
