import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import xgboost as xgb
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from torch import nn

import doctorai as dai
from benchmarks import explaining
from doctorai.cli import main
from doctorai.data.events.timeline import Timeline
from doctorai.evaluation.calibration.calibrators import Calibrator
from doctorai.explain.attention import attention_maps
from doctorai.explain.gradients import integrated_gradients
from doctorai.explain.importance import (
    cohort_contributions,
    draw_donors,
    global_importance,
    permutation_importance,
    swapped,
)
from doctorai.explain.methods import attribute
from doctorai.explain.plots import plot_attention, plot_contributions, plot_explanation
from doctorai.explain.prediction import explain_prediction, feature_totals
from doctorai.explain.trees import tree_shap
from doctorai.training.features import feature_table, features_of
from doctorai.training.neural.learner import build_learner
from doctorai.training.registry import explainers_of
from doctorai.training.uncertainty import prediction_spread
from doctorai.workflows.explain import explanation_lines

MODES = ["next-visit", "binary", "multiclass", "multilabel", "regression"]
KINDS = ["gru", "retain", "transformer", "trees", "ensemble"]
START, FIRST = pd.Timestamp("2020-01-01"), np.array([0])


@cache
def records():
    """Patients with every kind of input. Code `a`, variable `x` and aspirin in a note drive the outcomes."""
    rng, rows, scores = np.random.default_rng(0), [], []
    for patient in range(160):
        facts = [
            (pd.NaT, f"SEX//{'FM'[patient % 2]}", None),
            (START - pd.Timedelta(days=9000 + 90 * patient), "MEDS_BIRTH", None),
        ]
        facts += [(pd.NaT, "height", rng.normal(170, 9))] * (patient % 3 > 0)
        own, times = [], START + pd.to_timedelta(rng.integers(1, 40, rng.integers(2, 6)).cumsum(), "D")
        for time in times:
            own += [(time, code, None) for code in rng.choice(list("abcdefgh"), 2, replace=False)]
            own += [(time, name, rng.normal()) for name in "xy" if rng.random() < 0.7]
        own += [(times[0], "rare", None)] * (patient < 10)
        drug = rng.choice(["aspirin", "heparin", "insulin"])
        rows += [(str(patient), *row, None) for row in facts + own]
        rows.append((str(patient), times[0], "NOTE", None, f"Started {drug} 5 mg daily. Continue {drug}."))
        score = 2 * any(row[1] == "a" for row in own) + sum(row[2] for row in own if row[1] == "x")
        scores.append(score + (drug == "aspirin"))
    return dai.read_events(
        pd.DataFrame(rows, columns=["subject_id", "time", "code", "numeric_value", "text_value"])
    ), np.array(scores)


ADDED = ["input", "recorded", "effect"]


def labels_for(mode):
    score = records()[1]
    values = {
        "binary": {"boolean_value": score > 1.5},
        "multiclass": {"categorical_value": np.array(["low", "mid", "high"])[np.digitize(score, [1, 2.5])]},
        "multilabel": {"boolean_value_p": score > 1.5, "boolean_value_q": score < 0},
        "regression": {"float_value": 10 * score + 100},
    }
    ids = {"subject_id": [str(i) for i in range(len(score))], "prediction_time": START + pd.Timedelta(days=300)}
    return None if mode == "next-visit" else pd.DataFrame(ids | values[mode])


@cache
def loaders(mode):
    events = records()[0]
    return dai.next_visit_dls(events) if mode == "next-visit" else dai.outcome_dls(events, labels_for(mode))


def shaken(learn):
    """Random weights large enough for every input to matter, without the time that training takes."""
    generator = torch.Generator().manual_seed(0)
    for weight in learn.model.parameters():
        weight.data += 0.15 * torch.randn(weight.shape, generator=generator)
    return learn


@cache
def learner(mode, kind):
    if kind == "ensemble":
        return dai.ensemble_learner([learner(mode, "gru"), learner(mode, "trees")])
    if kind == "trees":
        trees = dai.xgb_learner(loaders(mode), rounds=8, patience=None, learning_rate=0.3, min_cases=10)
        trees.fit()
        return trees
    notes = {} if loaders(mode).task.mode == "next-visit" else {"notes": "mean"}
    return shaken(build_learner(loaders(mode), encoder=kind, embedding_size=8, hidden_sizes=(8, 8), **notes))


def unlabelled(mode, index):
    samples = loaders(mode).task.unlabelled(Timeline(records()[0]), labels_for(mode), Counter()).samples
    return samples.take(np.array(index))


def raw_scores(learn, samples):
    return np.concatenate(list(learn.predictor().scores(samples.batch(np.arange(len(samples)))[0]))).astype(float)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", MODES)
def test_contributions_sum_from_the_baseline_to_the_models_own_output(mode, kind):
    learn, samples = learner(mode, kind), unlabelled(mode, [4, 0, 17])
    labels = np.array([1, 0, 2]) % len(learn.cohort.task.labels)
    table, baseline, output = attribute(learn.predictor(), samples, labels)
    scores = raw_scores(learn, samples)[np.arange(3), labels]
    assert np.allclose(output, scores if mode == "regression" else logit(scores), atol=1e-4)
    tolerance = {"trees": 1e-6, "transformer": 0.005}.get(kind, 0.002) * getattr(learn.cohort.task, "spread", 1)
    assert np.allclose(table.groupby("sample")["contribution"].sum(), output - baseline, atol=tolerance)
    assert np.abs(output - baseline).max() > 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_is_explained_alike_alone_and_in_a_batch(kind):
    predictor, samples = learner("next-visit", kind).predictor(), unlabelled("next-visit", [4, 0, 17])
    for method in set(explainers_of(predictor)) - {"gradient-shap"}:
        together = attribute(predictor, samples, np.array([1, 0, 2]), method, rough=True).table.query("sample == 2")
        alone = attribute(predictor, samples.take(np.array([2])), np.array([2]), method, rough=True).table
        assert list(alone["feature"]) == list(together["feature"])
        assert np.allclose(alone["contribution"], together["contribution"], atol=1e-5)


@cache
def codes_only():
    events = records()[0]
    events = events.loc[events["code"].isin(list("abcdefgh")), ["subject_id", "time", "code"]]
    return events, dai.next_visit_dls(events, time=False)


def test_integrated_gradients_equal_captums():
    from captum.attr import IntegratedGradients

    dls = codes_only()[1]
    predictor = shaken(dai.gru_learner(dls, embedding_size=8, hidden_sizes=[8], history=False)).predictor()
    sample = replace(dls.cohort["train"].take(FIRST), every_step=False, targets={})
    ours = integrated_gradients(predictor, sample, np.array([3]), points=20).table["contribution"]
    batch = predictor.tensors(sample.batch(FIRST)[0])
    captum = IntegratedGradients(lambda x: torch.cat([predictor.module(batch | {"weights": w}).logits() for w in x]))
    assert np.allclose(ours, captum.attribute(batch["weights"][None], target=3, n_steps=20)[0], atol=1e-6)


def test_the_baseline_is_the_record_without_its_codes():
    dls = codes_only()[1]
    learn = shaken(dai.gru_learner(dls, embedding_size=8, hidden_sizes=[8]))
    sample = replace(dls.cohort["train"].take(FIRST), every_step=False, targets={})
    blank = replace(sample, per_step={"codes": type(sample.per_step["codes"])(sample.per_step["codes"].shape)})
    for label in range(len(dls.task.labels)):
        baseline = integrated_gradients(learn.predictor(), sample, np.array([label]), points=2).baseline
        assert np.allclose(expit(baseline), raw_scores(learn, blank)[0, label], atol=1e-6)


def test_the_papers_softmax_is_explained_even_with_gaps_of_zero():
    events = codes_only()[0]
    events = events.assign(visit_id=np.arange(len(events)).astype(str))  # Each code is a visit of its own
    learn = shaken(build_learner(dai.next_visit_dls(events), encoder="paper", embedding_size=8, hidden_sizes=[8]))
    table = explain_prediction(learn, events, "4")
    assert (table.loc[table["kind"] == "timing", "value"] == 0).any() and abs(table.attrs["residual"]) < 0.002
    assert np.isclose(
        expit(table.attrs["output"]), learn.predict(events[events["subject_id"] == "4"])["probability"][0]
    )


def test_a_users_linear_module_is_explained_by_its_weights():
    class Linear(nn.Module):
        def __init__(self, task):
            super().__init__()
            self.linear = nn.Linear(len(task.layout.codes), len(task.labels))

        def forward(self, batch):
            return dai.unpad(self.linear(batch["x"].cumsum(0)), batch)

    events = codes_only()[0]
    dls = dai.next_visit_dls(events, padded=True)
    table = explain_prediction(dai.network_learner(dls, module := Linear(dls.task)), events, "3", label="b")
    codes, weights = table[table["kind"] == "code"], module.linear.weight[dls.task.labels.index("b")].detach()
    assert np.allclose(codes["contribution"], weights[list(map(dls.task.layout.codes.index, codes["feature"]))])
    assert (table.loc[table["kind"] == "timing", "contribution"] == 0).all()


def test_sex_gets_nothing_from_a_network_that_treats_both_alike():
    learn = shaken(dai.gru_learner(loaders("next-visit"), embedding_size=8, hidden_sizes=[8]))
    weight, flags = learn.model.embedding.context["static"].weight.data, learn.cohort.task.layout.flags
    weight[:, flags.index("SEX//M")] = weight[:, flags.index("SEX//F")] = 1
    table = explain_prediction(learn, records()[0], "4")
    sex = table[table["feature"].str.startswith("SEX")]
    assert list(sex["feature"]) == ["SEX//F"] and abs(sex["contribution"].item()) < 0.002
    assert abs(permutation_importance(learn, "train", ["SEX//F"], "recall@2", repeats=1)["importance"].item()) < 1e-9


@pytest.mark.parametrize("notes", ["conv", "doc2vec"])
def test_every_note_encoder_credits_entities(notes):
    learn = shaken(dai.gru_learner(loaders("binary"), embedding_size=8, hidden_sizes=[8], notes=notes))
    table = explain_prediction(learn, records()[0], "4", labels_for("binary"))
    assert table.loc[table["kind"] == "entity", "contribution"].abs().min() > 0 and abs(table.attrs["residual"]) < 0.002


def test_gradient_shap_sums_from_its_own_baseline_and_repeats():
    predictor, sample = learner("binary", "gru").predictor(), unlabelled("binary", [4])
    found, plain = attribute(predictor, sample, FIRST, "gradient-shap"), attribute(predictor, sample, FIRST)
    assert np.isclose(found.table["contribution"].sum(), found.output - found.baseline, atol=0.002)
    assert np.isclose(found.output, plain.output, atol=1e-5) and abs(found.baseline - plain.baseline) > 1e-4
    assert found.table.equals(attribute(predictor, sample, FIRST, "gradient-shap").table)


def test_retains_contributions_to_a_visit_are_those_of_its_formula():
    dls = codes_only()[1]
    predictor = shaken(build_learner(dls, encoder="retain", embedding_size=8, reach=2)).predictor()
    sample = replace(dls.cohort["train"].take(dls.cohort["train"].lengths.argmax()[None]), every_step=False, targets={})
    by_step = attribute(predictor, sample, np.array([3])).table.groupby("step")["contribution"].sum()
    network, kept = predictor.module, []
    network(predictor.tensors(sample.batch(FIRST)[0]), kept)
    (seen,) = kept
    change = seen.embeddings - network.embedding.codes.bias.tanh()
    expected = seen.alpha * ((seen.beta * change) @ network.head.weight[3])
    assert np.allclose(by_step[seen.step.tolist()], expected.detach(), atol=1e-6)
    assert len(by_step) == 4 and (by_step[[0, 1]] == 0).all()


def test_rollout_and_chefer_equal_their_dense_definitions():
    predictor, sample = learner("next-visit", "transformer").predictor(), unlabelled("next-visit", [4])
    n, kept = int(sample.lengths[0]), []
    output = predictor.module.eval()(predictor.tensors(sample.batch(FIRST)[0]), kept).logits()[0, 2]

    def dense(band):
        return sum(torch.diag(band[ago:, ago], -ago) for ago in range(n)).detach().numpy()

    rollout = relevance = np.eye(n)
    for layer, gradient in zip(kept, torch.autograd.grad(output, kept), strict=True):
        rollout = (np.eye(n) + dense(layer.mean(0))) / 2 @ rollout
        relevance = relevance + dense((layer * gradient).relu().mean(0)) @ relevance
    rollout = rollout - np.eye(n) / 2 ** len(kept)
    for method, expected in {"attention": rollout[-1], "chefer": (relevance - np.eye(n))[-1]}.items():
        shares = attribute(predictor, sample, np.array([2]), method).table["contribution"]
        assert n > 2 and np.allclose(shares, expected / expected.sum(), atol=1e-5)
    assert np.allclose(attention_maps(predictor, sample)["Layer 1"].fillna(0), dense(kept[0].mean(0)), atol=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_shap_plus_bias_is_xgboosts_margin(mode):
    predictor, samples = learner(mode, "trees").predictor(), unlabelled(mode, range(20))
    batch = samples.batch(np.arange(20))[0]
    features = features_of(batch, predictor.task.layout)
    for label in range(len(predictor.task.labels)):
        start = predictor.start_margins(predictor.recurrence and predictor.recurrence.lifts(batch), 20)[:, label]
        margin = start
        if booster := predictor.boosters.get(0 if mode == "multiclass" else label):
            matrix = xgb.DMatrix(features, base_margin=start.copy() if predictor.recurrence else None)
            margin = booster.predict(matrix, output_margin=True)
        margin = margin[:, label] if mode == "multiclass" else margin
        assert np.allclose(predictor.contributions(batch, label).sum(axis=1), margin, atol=1e-4)


def test_a_features_total_is_the_sum_of_its_shapley_values():
    predictor, sample = learner("binary", "trees").predictor(), unlabelled("binary", [4])
    shapley = predictor.contributions(sample.batch(FIRST)[0]).to_numpy()[0, :-1]
    expected = pd.Series(shapley).groupby(feature_table(predictor.task.layout)["input"]).sum()
    expected = expected.rename(
        {"steps": "number of visits", "days since the step before": "days since the visit before"}
    )
    totals = tree_shap(predictor, sample, FIRST).table.groupby("feature")["contribution"].sum()
    assert np.allclose(totals.reindex(expected.index, fill_value=0), expected, atol=1e-6)


@pytest.mark.parametrize(("summary", "hour"), [("first", 1), ("highest", 2), ("lowest", 3), ("last", 4)])
def test_a_summary_is_traced_to_the_hour_that_gave_it(summary, hour):
    times = START + pd.to_timedelta([1, 2, 3, 4], "h")
    values = np.random.default_rng(0).normal(size=(60, 4)) + np.array([0, 20, -20, 0])
    events = pd.DataFrame({"subject_id": np.arange(60).repeat(4), "time": np.tile(times, 60), "code": "x"})
    events["numeric_value"] = values.ravel()
    labels = pd.DataFrame({"subject_id": range(60), "prediction_time": times[-1], "float_value": values[:, hour - 1]})
    trees = dai.xgb_learner(dai.outcome_dls(events, labels, window="4h"), rounds=2, max_depth=1, colsample_bynode=1)
    trees.fit()
    row = explain_prediction(trees, events, 0, labels).iloc[0]
    assert (row["step"], row["time"]) == (hour, times[hour - 1]), summary
    assert np.isclose(row["value"], values[0, hour - 1])


@cache
def planted():
    return explaining.fit_small(dai.outcome_dls(*explaining.planted(700)))


@pytest.mark.parametrize("kind", KINDS)
def test_every_method_finds_the_planted_cause_and_beats_random_removal(kind):
    learn = planted()[kind]
    for method in explainers_of(learn.predictor()):
        found = explaining.judge(learn, method, {"gradient-shap": 2, "attention": 30}.get(method, 8))
        # A network can pass a cause on without attending to it, so attention need only beat chance, which is 3 in 8.
        share, margin = (0.6, 0.05) if (kind, method) == ("transformer", "attention") else (0.85, 0.3)
        assert found["top three"] >= share and found["drop"] > found["random drop"] + margin, (method, found)
    assert global_importance(learn, "test")["feature"][0] == explaining.CAUSE
    ranked = permutation_importance(learn, "test", ["c1", "x", explaining.CAUSE], repeats=1)
    assert ranked["feature"][0] == explaining.CAUSE and ranked["importance"][0] > 0.2


@pytest.mark.parametrize("kind", ["gru", "trees"])
def test_the_table_names_the_patients_own_records(kind):
    learn, events, labels = learner("binary", kind), records()[0], labels_for("binary")
    table = explain_prediction(learn, events, 4, labels)
    assert list(table) == ["kind", "feature", "description", "step", "time", "value", "contribution", *ADDED]
    assert table["contribution"].abs().is_monotonic_decreasing and abs(table.attrs["residual"]) < 0.002
    own = events[(events["subject_id"] == "4") & (events["time"] > START)].astype({"code": "str"})
    timed = table[table["kind"].isin(["code", "variable"]) & table["step"].notna()]
    named = timed.merge(own, left_on=["feature", "time"], right_on=["code", "time"])
    assert len(named) == len(timed) >= len(own) - 1
    assert np.allclose(named["value"], named["numeric_value"].fillna(1))
    assert table.loc[table["feature"].str.startswith("DRUG//") & (table["value"] > 0), "value"].tolist() == [2]
    assert np.isclose(feature_totals(table)["contribution"].sum(), table["contribution"].sum())


def test_the_prediction_is_predicts_after_calibrating_and_saving(tmp_path):
    learn = shaken(dai.gru_learner(loaders("next-visit"), embedding_size=8, hidden_sizes=[8]))
    learn.calibrator = Calibrator("platt", ((0.5, -1.0),))
    events, model = records()[0], dai.load_model(dai.save_model(learn, tmp_path / "model"))
    table, best = explain_prediction(model, events, "4"), model.predict(events, top=1).set_index("subject_id").loc["4"]
    assert table.attrs["label"] == best["code"] and np.isclose(table.attrs["prediction"], best["probability"])
    assert not np.isclose(expit(table.attrs["output"]), best["probability"])
    pd.testing.assert_frame_equal(table, explain_prediction(learn, events.sample(frac=1, random_state=0), "4"))
    assert all(weight.grad is None for weight in learn.model.parameters())


@pytest.mark.parametrize("kind", ["gru", "ensemble"])
def test_only_what_was_known_at_the_chosen_time_is_named(kind):
    learn, events = learner("binary", kind).as_model(), records()[0]
    learn.task = replace(learn.task, gaps={})  # As if some training patients had had nothing on record
    visits = events.loc[(events["subject_id"] == "4") & (events["time"] > START), "time"].unique()
    labels = pd.DataFrame({"subject_id": ["4", "4", "4", "new"], "prediction_time": [*visits[[1, 2, 0]], START]})
    assert explain_prediction(learn, events, "4", labels)["time"].max() == visits[2]
    assert explain_prediction(learn, events, "4", labels, at=str(visits[0]))["time"].max() == visits[0]
    predicted = learn.predict(events, labels)["probability"]
    nothing = explain_prediction(learn, events, "new", labels)
    assert np.isclose(nothing.attrs["prediction"], predicted[3]) and nothing["step"].isna().all()
    assert explanation_lines(nothing) and plot_explanation(nothing)._repr_png_()
    with pytest.raises(dai.InputError, match="no prediction at 1999"):
        explain_prediction(learn, events, "4", labels, at="1999-01-01")


def test_features_as_the_only_input():
    labels = labels_for("binary").assign(score=records()[1], noise=np.arange(160) % 7).drop(columns="prediction_time")
    dls = dai.outcome_dls(None, labels, features=["score", "noise"])
    trees = dai.xgb_learner(dls, rounds=5, colsample_bynode=1)
    trees.fit()
    assert explain_prediction(trees, None, "4", labels)["feature"][0] == "score"
    both = dai.ensemble_learner([trees, shaken(dai.gru_learner(dls))])
    assert set(global_importance(both, "train")["feature"]) == {"score", "noise"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subject": "4a"}, "no subject '4a'"),
        ({"label": "zzz"}, "no label 'zzz'"),
        ({"method": "chefer"}, "choose from integrated-gradients, gradient-shap"),
        ({"at": "2020-01-01"}, "no time to choose by"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(dai.InputError, match=message):
        explain_prediction(learner("next-visit", "gru"), records()[0], **{"subject": "4"} | options)


@pytest.mark.parametrize("kind", ["retain", "ensemble"])
@pytest.mark.parametrize("mode", MODES)
def test_a_ranking_names_nothing_that_few_patients_have(mode, kind):
    learn = learner(mode, kind)
    ranked = global_importance(learn, learn.cohort["train"], most=30)
    assert "rare" in learn.cohort.task.layout.codes and "rare" not in set(ranked["feature"])
    assert {"a", "x", "age", "SEX//F"} <= set(ranked["feature"]) and ranked["importance"].is_monotonic_decreasing
    assert "30 records" in ranked.attrs["method"]
    assert global_importance(learn, learn.cohort["train"].take(np.arange(10))).empty


@given(st.lists(st.integers(1, 9), min_size=2, max_size=30), st.integers(0, 99))
def test_donors_are_a_permutation_that_moves_nearly_everyone(lengths, seed):
    donors = draw_donors(np.array(lengths), np.random.default_rng(seed))
    assert sorted(donors) == list(range(len(lengths))) and (donors == np.arange(len(lengths))).sum() <= 1


@pytest.mark.parametrize("part", ["codes", "values", "entities", "static", "ages", "gaps"])
def test_swapping_moves_one_feature_and_no_other(part):
    samples = loaders("binary").cohort["train"]
    samples = samples.take(np.flatnonzero(samples.lengths == 3))
    donors = draw_donors(samples.lengths, np.random.default_rng(0))

    def dense(of):
        array = (of.per_step | of.per_sample)[part]
        return (array.toarray() if hasattr(array, "nnz") else array).reshape(array.shape[0], -1)

    changed = dense(swapped(samples, part, 0, donors))
    np.testing.assert_array_equal(changed[:, 0], dense(samples.take(donors))[:, 0])
    np.testing.assert_array_equal(changed[:, 1:], dense(samples)[:, 1:])


@pytest.mark.parametrize("mode", MODES)
def test_dropout_spread_surrounds_the_prediction_and_changes_nothing(mode):
    learn, events, labels = learner(mode, "gru"), records()[0], labels_for(mode)
    before, state = learn.predict(events, labels, top=3), torch.get_rng_state()
    table = prediction_spread(learn, events, labels, top=3, draws=20)
    assert np.allclose(table["prediction"], before.filter(regex="probability|value").to_numpy().ravel(), atol=1e-6)
    assert list(table["subject_id"].unique()) == list(before["subject_id"].unique())
    assert (table["spread"] > 0).all() and table["prediction"].between(table["low"], table["high"]).mean() > 0.9
    assert torch.equal(state, torch.get_rng_state()) and before.equals(learn.predict(events, labels, top=3))
    assert table.equals(prediction_spread(learn, events, labels, top=3, draws=20))


def test_ensemble_spread_is_the_weighted_deviation_of_its_members():
    both, events, labels = learner("binary", "ensemble"), records()[0], labels_for("binary")
    a, b = (each.predict(events, labels)["probability"] for each in both.learners)
    table = prediction_spread(both, events, labels)
    assert np.allclose(table["spread"], np.sqrt(np.prod(both.weights)) * (a - b).abs(), atol=1e-6)
    assert np.allclose(table["low"], np.minimum(a, b)) and np.allclose(table["high"], np.maximum(a, b))


def test_a_model_with_nothing_to_vary_is_refused():
    rates = {f"{where}_dropout": 0 for where in ("code", "input", "hidden", "weight", "output")}
    for learn in (learner("next-visit", "trees"), dai.gru_learner(loaders("next-visit"), hidden_sizes=[8], **rates)):
        with pytest.raises(dai.InputError, match="no dropout"):
            prediction_spread(learn, records()[0], draws=2)


def test_plots_and_lines_show_hostile_names_as_text():
    learn, events = learner("next-visit", "transformer"), records()[0]
    table = explain_prediction(learn, events, "4")
    table["input"] = table["input"] + "$\\bad{$"
    assert plot_explanation(table, top=3)._repr_png_()
    table["input"] = table["input"] + "\x1b[2J\n"
    assert all(line.isprintable() for line in explanation_lines(table))
    shares = explain_prediction(learn, events, "4", method="chefer")
    assert len(plot_explanation(shares).axes[0].patches) == shares.attrs["steps"]
    assert "Shares of Chefer relevance" in explanation_lines(shares)[1]
    assert [axes.get_title() for axes in plot_attention(learn, events, "4").axes[:2]] == ["Layer 1", "Layer 2"]
    contributions = cohort_contributions(learn, "train", most=20)
    assert len(plot_contributions(contributions, top=99).axes[0].collections[0].get_offsets()) == len(contributions)
    with pytest.raises(dai.InputError, match="Only RETAIN and the Transformer"):
        plot_attention(learner("next-visit", "gru"), events, "4")


def test_the_command_explains_trees_without_torch(tmp_path, capsys):
    dai.save_model(learner("next-visit", "trees"), tmp_path / "model")
    records()[0].to_parquet(tmp_path / "events.parquet")
    arguments = ["explain", str(tmp_path / "model"), str(tmp_path / "events.parquet"), "--subject", "4", "--label", "a"]
    script = "import sys; from doctorai.cli import main; assert not main(sys.argv[1:]) and 'torch' not in sys.modules"
    printed = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert printed.stdout.startswith("Subject 4: a, risk") and "by TreeSHAP" in printed.stdout
    assert main([*arguments, "--plot", str(tmp_path / "why.svg")]) == 0 and (tmp_path / "why.svg").stat().st_size
    assert main([*arguments, "--plot", str(tmp_path / "why.doc")]) == 1 and ".png" in capsys.readouterr().err
