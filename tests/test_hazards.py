"""Learning a time to event: the loss and the risks against references, and every model against known risks."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, same_weights, small_gru
from scipy.linalg import expm
from scipy.sparse import csr_array, csr_matrix
from scipy.special import logit
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

import doctorai as dai
from doctorai.models import hazards
from doctorai.models.hazards import HazardLoss, Hazards
from doctorai.targets.hazards import Question, base_rates, exposure
from doctorai.training.hazards.linear import fit_weights
from doctorai.training.hazards.proportional import AtRisk, weighted
from doctorai.training.registry import METHODS, MODELS
from doctorai.workflows.settings import Settings
from doctorai.workflows.train import fit_model

pytestmark = pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning")
EDGES, YEAR = [10.0, 40.0, 100.0], 365.25
DISEASES = "4019,25000,4280"
ABLE = [name for name, kind in MODELS.items() if not kind.only or "time-to-event" in kind.only]


def random_truth(rng, rows, outcomes):
    follow_up = rng.choice([5.0, 10.0, 33.0, 100.0, 150.0], rows)
    days = follow_up[:, None] * rng.choice([0, 0, 0.3, 1, -1], (rows, outcomes))
    return follow_up, days


def by_cell(follow_up, days):
    """Each interval that a row spent at risk of an outcome: the three positions, the days, and whether it ended so."""
    for (row, outcome), day in np.ndenumerate(days):
        for i, (start, end) in enumerate(zip([0, *EDGES], EDGES, strict=False)):
            if (spent := min(day or follow_up[row], end) - start) > 0:
                yield row, outcome, i, spent, start < day <= end


@pytest.mark.parametrize("cells", [1 << 22, 12])
def test_the_factored_loss_and_its_gradients_equal_the_likelihood_written_out(cells, monkeypatch):
    monkeypatch.setattr(hazards, "LOSS_CELLS", cells)
    rng = np.random.default_rng(0)
    follow_up, days = random_truth(rng, 11, 4)
    shapes = (11, 5), (4, 5), (4, 3), (11, 3)
    hidden, weight, rates, pace = leaves = [
        torch.tensor(rng.normal(0, 0.5, each), requires_grad=True) for each in shapes
    ]
    expected = 0
    for row, outcome, i, spent, happened in by_cell(follow_up, days):
        log_rate = hidden[row] @ weight[outcome] + rates[outcome, i] - 4 + pace[row, i]
        expected = expected + (log_rate.exp() * spent - log_rate * happened) / days.size
    output = Hazards(hidden, weight, rates - 4, pace, Question(EDGES, [3], range(4), [100]))
    outcomes = torch.tensor(np.where(days != 0, np.arange(4), -1))
    loss = HazardLoss()(output, torch.tensor(follow_up), outcomes, torch.tensor(days))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), torch.autograd.grad(expected, leaves))


def test_base_rates_are_events_over_exposure():
    follow_up, days = random_truth(np.random.default_rng(0), 3000, 2)
    sums = pd.DataFrame(by_cell(follow_up, days)).groupby([1, 2]).sum()
    np.testing.assert_allclose(base_rates(follow_up, csr_array(days), EDGES).ravel(), sums[4] / sums[3], rtol=0.01)


@pytest.mark.parametrize("competing", [[], [2], [0, 1, 2]])
def test_risks_equal_those_of_a_markov_chain(competing):
    rng, horizons, asked = np.random.default_rng(0), [100, 3, 40, 55.5], [2, 0]
    scores, rates, pace = rng.normal(size=(1, 3)), rng.uniform(0.001, 0.02, (3, 3)), rng.uniform(0.5, 2, (1, 3))
    expected = []
    for outcome in asked:
        for horizon in horizons:
            state = np.eye(4)[0]
            for i, days in enumerate(exposure(np.array([horizon]), np.array(EDGES))[0]):
                flow = np.zeros((4, 4))
                flow[0, 1:] = np.exp(scores[0]) * rates[:, i] * pace[0, i] * np.isin(range(3), [outcome, *competing])
                state = state @ expm((flow - np.diag(flow.sum(1))) * days)
            expected.append(state[1 + outcome])
    question = Question(EDGES, competing, asked, horizons)
    factors = scores[:, question.needed], rates[question.needed], pace
    np.testing.assert_allclose(question.risks(*factors)[0], expected)
    np.testing.assert_allclose(question.risks(*map(torch.tensor, factors), torch)[0], expected)


def test_extreme_scores_give_probabilities():
    question = Question(EDGES, [1], [0, 1], [100])
    scores = np.float32([[1e4, -1e4], [-1e4, 1e4], [-1e4, -1e4]])[:, question.needed]
    risks = question.risks(scores, np.full((3, 3), 1e-9, np.float32))
    np.testing.assert_allclose(risks, [[1, 0], [0, 1], [0, 0]], atol=1e-6)


def test_linear_hazards_find_the_coefficients_of_a_cox_model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 3))
    day, lost = rng.weibull(1.5, 1500) * np.exp(-x @ [0.5, -0.3, 0]), rng.exponential(2, 1500)
    days, happened = np.minimum(day, lost), day < lost
    edges = np.quantile(days, np.linspace(0, 1, 101)[1:])
    at_risk = AtRisk(
        np.arange(1500), np.ones(1500), np.where(happened, edges.searchsorted(days), -1), exposure(days, edges)
    )
    cox = CoxPHSurvivalAnalysis(alpha=1.0).fit(x, Surv.from_arrays(happened, days))
    np.testing.assert_allclose(fit_weights(csr_matrix(x), at_risk, np.ones(3)), cox.coef_, atol=0.01)


@cache
def small():
    events = dai.synthetic_onsets(250)
    return events, dai.onset_dls(events, codes=DISEASES, horizon="1y,5y")


@cache
def learner_of(name):
    settings = Settings(name, epochs=1 if "epochs" in MODELS[name].options else None)
    return fit_model(small()[1].cohort, settings, 0, log=len)[name]


def test_every_model_recovers_the_true_risks_with_half_the_patients_censored():
    events, new = dai.synthetic_onsets(3000, dropout=0.75), dai.synthetic_onsets(500, seed=1)
    cohort = dai.onset_dls(events).cohort
    train, death = cohort["train"].targets, cohort.task.competing
    assert np.mean((train["follow_up"] < 5 * YEAR) & (train["onsets"][:, death].toarray()[:, 0] == 0)) > 0.5
    truth = dai.true_risks(new, 5 * YEAR)
    asked = truth[["subject_id", "prediction_time"]].drop_duplicates()
    spread = (truth["probability"] - truth.groupby("outcome")["probability"].transform("mean")).abs().mean()
    for name, learner in fit_model(cohort, Settings("ensemble", epochs=3), 0, log=len).items():
        both = truth.merge(learner.view().predict(new, asked, horizon="5y"), on=["subject_id", "outcome"])
        true, said = both["probability_x"], both["probability_y"]
        assert len(both) == len(truth) and said.mean() == pytest.approx(true.mean(), rel=0.1), name
        assert (said - true).abs().mean() < 0.4 * spread, name


def test_a_prediction_is_kept_and_weighted_whatever_comes_after_it():
    samples = small()[1].cohort["train"]
    rank = samples.about.groupby("subject_id").cumcount().to_numpy() + 1
    np.testing.assert_allclose(weighted(samples, None, 0).targets["weight"], 1 / rank)
    assert len(weighted(samples, 200, 0)) == pytest.approx(200, rel=0.2)
    learn = dai.gru_learner(small()[1])
    batch = learn.dls.train.one_batch()[0]
    np.testing.assert_allclose(learn.model(batch).shares, 1 / rank[batch["index"]], rtol=1e-6)


def test_an_untrained_network_gives_the_base_rates():
    learn = dai.gru_learner(small()[1])
    np.testing.assert_allclose(learn.predictions().scores(), learn.baselines()["base rate"].scores(), rtol=0.2)


@pytest.mark.parametrize("name", ABLE)
def test_any_horizon_and_outcome_may_be_asked_of_a_saved_model(name, tmp_path):
    learner = learner_of(name)
    model, samples = dai.load_model(dai.save_model(learner, tmp_path)), learner.cohort["test"]
    batch = samples.batch(np.arange(len(samples)))[0]
    usual = learner.predictions("test").scores().reshape(len(samples), -1, 2)
    other = np.vstack([*model.at([5 * YEAR, 1000, YEAR], [3, 1]).scores(batch)]).reshape(len(samples), 2, 3)
    np.testing.assert_allclose(other[..., [2, 0]], usual[:, [3, 1]], rtol=1e-4)
    assert (np.diff(other) < 0).all()
    with pytest.raises(dai.InputError, match="follow-up ends at day"):
        model.at([1e5])


@pytest.mark.parametrize(("name", "method"), [(name, each) for name in ABLE for each in MODELS[name].explainers])
def test_an_explanation_is_of_one_disease_at_one_horizon(name, method):
    events, model = small()[0], replace(learner_of(name).view(), calibrator=dai.gru_learner(small()[1]).calibrator)
    row = model.predict(events, horizon="2y", codes="4280").iloc[0]
    table = dai.explain_prediction(model, events, row["subject_id"], label="4280", horizon="2y", method=method)
    about = table.attrs
    assert (about["label"], about["horizon_days"]) == (row["outcome"], 2 * YEAR)
    assert about["prediction"] == pytest.approx(row["probability"], rel=1e-4)
    assert about["output"] == pytest.approx(logit(row["probability"]), abs=1e-3)
    if METHODS[method].baseline:
        assert table["contribution"].sum() == pytest.approx(about["output"] - about["baseline"], abs=0.005)


def test_a_disease_that_the_patient_has_is_not_explained():
    events, learner = small()[0], learner_of("logistic")
    disease, answers = learner.cohort.task.labels[0], learner.view().predict(events).dropna(subset="probability")
    subject = min(set(answers["subject_id"]) - set(answers.loc[answers["outcome"] == disease, "subject_id"]))
    with pytest.raises(dai.InputError, match="already"):
        dai.explain_prediction(learner, events, subject, label=disease)
    own = answers[(answers["subject_id"] == subject) & (answers["horizon_days"] == 5 * YEAR)]
    assert (
        dai.explain_prediction(learner, events, subject).attrs["label"]
        == own.loc[own["probability"].idxmax(), "outcome"]
    )
    explained = dai.cohort_contributions(learner, label=disease)["sample"].unique()
    assert (learner.cohort["valid"].targets["onsets"][explained][:, [0]].toarray() >= 0).all()
    with pytest.raises(dai.InputError, match="give one"):
        dai.explain_prediction(learner, events, subject, horizon="1y,2y")


def test_a_saved_model_is_evaluated_beside_the_baselines_of_its_training(tmp_path):
    learner = learner_of("xgboost")
    model = dai.load_model(dai.save_model(learner, tmp_path))
    found = dai.evaluate(model, small()[0], log=len)
    assert found.baselines == ["base rate", "age and sex", "linear hazards"]
    expected = dai.assess({"model": learner.predictions("test")}, learner.baselines("test"))
    assert found.to_json()["metrics"] == expected.to_json()["metrics"]
    plain = dai.global_importance(replace(model, predictor=model.baselines["age and sex"]), learner.cohort["train"])
    assert set(plain["feature"].str.partition("//")[0]) == {"age", "GENDER"}


def test_an_onset_model_starts_from_another_or_from_next_visits():
    events, dls = small()
    first = small_gru(dls, 1)
    assert same_weights(first.model, dai.gru_learner(dls, 1, init=first).model)
    fewer = dai.gru_learner(dai.onset_dls(events, codes="4280", horizon="2y", like=first), init=first)
    heart = [next(i for i, label in enumerate(each.dls.task.labels) if "4280" in label) for each in (first, fewer)]
    assert first.model.head.weight[heart[0]].equal(fewer.model.head.weight[heart[1]])
    assert not fewer.model.head.timing.any()  # Its intervals differ
    visits = small_gru(dai.next_visit_dls(events), 1)
    tuned = dai.gru_learner(dls, init=visits)
    assert same_weights(visits.model.encoder, tuned.model.encoder)
    assert tuned.model.head.start.equal(dai.gru_learner(dls).model.head.start)
    assert np.isfinite(fit(tuned, 1).predictions().scores()).all()


def test_an_interrupted_run_resumes_to_the_same_model(tmp_path):
    def interrupt(line):
        if line.startswith("epoch 2"):
            raise KeyboardInterrupt

    events, options = small()[0], {"task": "onset", "codes": DISEASES, "horizon": "1y,5y", "epochs": 2}
    with pytest.raises(KeyboardInterrupt):
        dai.train(events, tmp_path / "resumed", log=interrupt, **options)
    dai.train(events, tmp_path / "resumed", resume=True, log=len, **options)
    whole = fit_model(small()[1].cohort, Settings(epochs=2), 0, log=len)["gru"]
    assert same_weights(whole.model, dai.load_model(tmp_path / "resumed").predictor.module)
