"""Stays and follow-up that have not ended, as exports really write them."""

import numpy as np
import pandas as pd
import pytest
from helpers import fitted_trees

import doctorai as dai
from doctorai.data.onset.horizons import horizon_days
from doctorai.data.onset.task import onset_cohort
from doctorai.data.outcomes import outcome_cohort
from doctorai.sources.cohort_table import Roles, read_cohort_table
from doctorai.sources.labels import read_labels

pytestmark = pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning")

ZERO, HOUR, DAY = pd.Timestamp("2010-01-01"), pd.Timedelta("1h"), pd.Timedelta("1D")
COLUMNS = ["subject_id", "time", "code"]


def stays():
    rows = []
    for i in range(80):
        end = "HOSPITAL_DISCHARGE//" + ("HOME" if i % 3 else "DIED")
        codes = ["HOSPITAL_ADMISSION", "ICU_ADMISSION", "pulse", "pulse", "pulse", "ICU_DISCHARGE", end]
        rows += [(f"p{i}", ZERO + (8.25 + hour) * HOUR, code) for hour, code in enumerate(codes)]
    return pd.DataFrame(rows, columns=COLUMNS)


def test_latest_keeps_whoever_is_still_in_hospital():
    events = stays()
    learn = fitted_trees(dai.outcome_dls(events, "mortality", every="1h", notes=False), rounds=2)
    so_far = events[:5]
    expected = learn.predict(so_far, latest=True)
    assert expected["probability"].notna().tolist() == [True]
    ends = [(None, code) for code in ("HOSPITAL_DISCHARGE", "ICU_DISCHARGE", "MEDS_DEATH")]
    ends += [("2099-12-31", "HOSPITAL_DISCHARGE"), ("2099-12-31", "MEDS_DEATH"), (ZERO + 11 * HOUR, "ICU_DISCHARGE")]
    for time, code in ends:
        row = so_far[:1].assign(time=pd.Timestamp(time), code=code)
        pd.testing.assert_frame_equal(learn.predict(pd.concat([so_far, row]), latest=True), expected)
    none = learn.predict(events, latest=True)
    assert none.empty and "No stay is open" in none.attrs["account"][-1]


def test_words_for_censoring_are_no_cause():
    words = ["LTFU", "lost to FU", "Lost to follow-up", "Withdrew", "Moved away", "End of study", "Event-free"]
    words += ["administrative", "0", "stroke", "discharged alive", "alcohol withdrawal"]
    table = pd.DataFrame({"subject_id": range(120), "duration": np.arange(120) + 1, "event": words * 10})
    for read in read_labels(table), read_cohort_table(table, Roles(outcome="event", duration="duration")):
        assert read["event"].fillna("").tolist() == ([""] * 9 + words[9:]) * 10
    table["age"] = np.arange(120) % 7
    summary = repr(outcome_cohort(None, table, features=["age"]))
    assert "stroke 10" in summary and "Censored: 90." in summary
    table["event"] = ["stroke", "death"] * 60
    assert "Nobody is censored" in repr(outcome_cohort(None, table, features=["age"]))


def registered(open_end="2099-12-31"):
    """Diabetes on day 100; then heart failure for one in two, and death for one in three."""
    rows = []
    for i in range(120):
        days = {"OBSERVATION_START": 0, "I10": 30, "E11.9": 100} | ({} if i % 2 else {f"I50.{i % 4}": 200 + i})
        days |= {} if i % 3 else {"MEDS_DEATH": 400 + i}
        rows += [(f"p{i}", f"{ZERO + day * DAY:%Y-%m-%d}", code) for code, day in days.items()]
        rows += [(f"p{i}", open_end, "OBSERVATION_END")]
    return pd.DataFrame(rows, columns=COLUMNS)


@pytest.fixture(scope="module")
def indexed():
    return fitted_trees(dai.onset_dls(registered(), codes="I50", index="E11", horizon="200d"), rounds=2)


@pytest.mark.parametrize("end", [None, "9999-12-31"])
def test_an_open_end_of_observation_lasts_to_the_end_of_the_data(end):
    samples = onset_cohort(registered(end), codes="I50", index="E11")["train"]
    number = samples.about["subject_id"].str[1:].astype(int).to_numpy()
    np.testing.assert_allclose(samples.targets["follow_up"], np.where(number % 3, 417, 300 + number))


def test_an_index_model_answers_at_the_index(indexed):
    events = registered()[:6]
    assert "MEDS_DEATH" in set(events["code"])
    risks = indexed.predict(events)
    assert len(risks) == 2 and risks["probability"].notna().all()
    asked = pd.DataFrame({"subject_id": "p0", "prediction_time": [ZERO + day * DAY for day in (100, 98)]})
    assert indexed.predict(events, asked[:1])["probability"].tolist() == risks["probability"].tolist()
    assert indexed.predict(events, asked[1:])["probability"].isna().all()
    explained = dai.explain_prediction(indexed, events, "p0", label="I50", at="2010-04-11")
    assert explained.attrs["prediction_time"] == risks["prediction_time"][0]


def test_a_code_finds_its_outcome_though_it_was_never_input(indexed):
    assert set(indexed.predict(registered(), codes="I50.2")["outcome"]) == {"I50"}
    with pytest.raises(dai.InputError, match="names no code"):
        indexed.predict(registered(), codes="I51.2")


def test_results_show_no_risk_of_what_the_patient_has():
    learn = fitted_trees(dai.onset_dls(registered(), codes="I50", horizon="100d"), rounds=2)
    shown = learn.show_results(0, shuffle=False, show=False)
    has_it = shown["truth"].str.contains("not at risk of I50")
    assert has_it.any() and (shown["predicted"].str.contains("I50") == ~has_it).all()


def test_trees_point_to_save_model(indexed):
    with pytest.raises(dai.InputError, match="save_model"):
        indexed.export("trees.pkl")


def test_months():
    assert horizon_days("18 months") == horizon_days("18mo") == horizon_days("1.5y")
