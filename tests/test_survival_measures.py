"""The metrics of a time to event, against scikit-survival and against their definitions."""

import numpy as np
import pytest

from doctorai.evaluation.survival import measures
from doctorai.evaluation.survival.censoring import CASE, CENSORED, COMPETING, FollowUp

HORIZON = 12


def cohort(seed, n=80, competing=True, tied=True):
    generator = np.random.default_rng(seed)
    rate = np.exp(generator.normal(size=n)) / 20
    death = generator.exponential(30, n) if competing else np.full(n, np.inf)
    times = np.stack([generator.exponential(20, n), generator.exponential(1 / rate), death])
    risk = 1 - np.exp(-rate * HORIZON * np.exp(generator.normal(0, 0.3, n)))
    days = times.min(0)
    return FollowUp(np.ceil(days) if tied else days, times.argmin(0)), risk.round(1) if tied else risk


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_scikit_survivals(seed, tied):
    theirs = pytest.importorskip("sksurv.metrics")
    from sksurv.util import Surv

    follow_up, risk = cohort(seed, 300, competing=False, tied=tied)
    is_case = follow_up.ending == CASE
    # scikit-survival weighs a case as if that day's censoring came first. Half a day later, it comes after.
    days, horizon = follow_up.days + tied * 0.5 * ~is_case, HORIZON + tied * 0.25
    truth = Surv.from_arrays(is_case, days)
    references = {
        "harrell_c": theirs.concordance_index_censored(follow_up.is_case(HORIZON), follow_up.days, risk)[0],
        "uno_c": theirs.concordance_index_ipcw(truth, truth, risk, horizon)[0],
        "auroc": theirs.cumulative_dynamic_auc(truth, truth, risk, [horizon])[0][0],
        "brier": theirs.brier_score(truth, truth, 1 - risk, [horizon])[1][0],
    }
    for name, reference in references.items():
        assert measures.MEASURES[name](follow_up, risk, HORIZON).value == pytest.approx(reference, abs=1e-12), name


def test_incidence_and_harrells_c_with_competing_risks_equal_scikit_survivals():
    theirs = pytest.importorskip("sksurv.nonparametric")
    from sksurv.metrics import concordance_index_censored

    follow_up, risk = cohort(0, 300)
    days, incidence = theirs.cumulative_incidence_competing_risks(follow_up.ending, follow_up.days)
    assert follow_up.incidence(days) == pytest.approx(incidence[CASE])
    assert measures.observed(follow_up, risk, days[10]).value == pytest.approx(incidence[CASE, 10])
    reference = concordance_index_censored(follow_up.ending == CASE, follow_up.days, risk)[0]
    assert measures.harrell_c(follow_up, risk).value == pytest.approx(reference)


def by_definition(follow_up, risk, counts):
    "Each metric, pair by pair, with each row counted `counts` times and the censoring weights left as they are."
    rows = list(zip(follow_up.days, follow_up.ending, risk, counts, strict=True))

    def observed_until(day):
        chance = 1.0
        for time in {t for t, ending, *_ in rows if ending == CENSORED and t < day}:
            left = sum(t == time and ending == CENSORED for t, ending, *_ in rows)
            chance *= 1 - left / (left + sum(t > time for t, *_ in rows))
        return chance

    weight = [0 if e == CENSORED and t < HORIZON else 1 / observed_until(min(t, HORIZON)) for t, e, *_ in rows]
    case = [ending == CASE and t <= HORIZON for t, ending, *_ in rows]
    sums = {name: np.zeros(2) for name in measures.OF_RANKING}
    for i in np.flatnonzero(case):
        for j, (t, ending, score, count) in enumerate(rows):
            pair = np.array([(risk[i] > score) + (risk[i] == score) / 2, 1]) * counts[i] * count
            if t > rows[i][0] or (t == rows[i][0] and ending != CASE):
                sums["harrell_c"] += pair
                sums["uno_c"] += pair * weight[i] ** 2
            elif ending == COMPETING:
                sums["uno_c"] += pair * weight[i] * weight[j]
            if not case[j]:
                sums["auroc"] += pair * weight[i] * weight[j]
    observed, expected = np.average(case, weights=counts * weight), np.average(risk, weights=counts)
    return {name: top / bottom for name, (top, bottom) in sums.items()} | {
        "brier": np.average((case - risk) ** 2, weights=counts * weight),
        "observed": observed,
        "expected": expected,
        "observed_over_expected": observed / expected,
    }


@pytest.mark.parametrize("seed", range(6))
def test_values_and_influences_follow_the_definitions(seed):
    follow_up, risk = cohort(seed, 40 + 9 * seed)
    nudge = np.random.default_rng(seed).normal(size=len(risk)) * 1e-6
    plain, nudged = (by_definition(follow_up, risk, 1 + step) for step in (0 * nudge, nudge))
    for name, measure in measures.MEASURES.items():
        value, influence = measure(follow_up, risk, HORIZON)
        assert value == pytest.approx(plain[name]), name
        assert influence @ nudge == pytest.approx(nudged[name] - plain[name], rel=1e-3), name


def test_follow_up_that_ends_on_the_horizon_is_complete():
    follow_up = FollowUp(np.array([5.0, 30, 30, 30]), np.array([CASE, CASE, CENSORED, CENSORED]))
    risk = np.array([0.8, 0.3, 0.4, 0.1])
    assert follow_up.weights(30).tolist() == [1, 1, 1, 1]
    assert measures.auroc(follow_up, risk, 30).value == 0.75
    for name in ("auroc", "brier", "observed", "observed_over_expected"):
        assert np.isnan(measures.MEASURES[name](follow_up, risk, 31).value)


@pytest.mark.parametrize("n", [0, 3])
def test_no_case_gives_no_ranking(n):
    follow_up = FollowUp(np.full(n, 50.0), np.zeros(n, int))
    for measure in measures.OF_RANKING.values():
        assert np.isnan(measure(follow_up, np.full(n, 0.1), 30).value)
