"""Outcome samples never see the future, and ready tasks label what they say."""

from collections import Counter
from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import START, assert_same_batches, fitted_trees, inputs_of, small_gru, ward
from hypothesis import given, settings
from hypothesis import strategies as st

import doctorai as dai
from doctorai.data.events.timeline import DAY, Timeline
from doctorai.data.outcomes import outcome_cohort
from doctorai.data.questions.stays import READY_TASKS, starts_in_icu, stays_to_predict, with_outcomes
from doctorai.data.storage import fingerprint

EVENTS, LABELS = ward()


ONCE_A_STAY = [task for task in READY_TASKS if task != "sepsis"]


def asked(task, events, labels=None):
    return task.unlabelled(Timeline(dai.read_events(events)), labels, Counter()).samples


@pytest.mark.parametrize("mode", LABELS)
@pytest.mark.parametrize("fit", [lambda dls: small_gru(dls, 8, lr=2e-2, wd=0.1), fitted_trees], ids=["gru", "trees"])
def test_every_mode_learns_and_predicts_in_order(mode, fit, tmp_path):
    learn = fit(dai.outcome_dls(EVENTS, LABELS[mode], "6h"))
    assert dai.metric(learn.predictions("test"), "r2" if mode == "regression" else "auroc") > 0.6
    questions = LABELS[mode][["subject_id", "prediction_time"]].iloc[[9, 3, 3, 5]].replace("p5", "no events")
    answers = learn.predict(EVENTS, questions)
    rows = 4 if mode == "time-to-event" else 1  # two outcomes, by two horizons
    assert answers["subject_id"].tolist() == np.repeat(["p9", "p3", "p3", "no events"], rows).tolist()
    assert np.isfinite(answers.iloc[:, 2:].drop(columns="outcome", errors="ignore")).all(axis=None)
    pd.testing.assert_frame_equal(learn.predict(EVENTS, questions[:1]), answers[:rows], atol=1e-3)
    pd.testing.assert_frame_equal(dai.load_model(dai.save_model(learn, tmp_path)).predict(EVENTS, questions), answers)
    np.testing.assert_allclose(learn.get_preds()[0], learn.predictions().scores(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("window", "step"), [("6h", "1h"), ("150min", "1h"), ("3h", "visit"), (None, None)])
def test_labels_and_later_events_change_no_input(window, step):
    labels = LABELS["binary"]
    cohort, past = outcome_cohort(EVENTS, labels, window, step), EVENTS["time"] <= labels["prediction_time"][0]
    later = EVENTS.assign(time=labels["prediction_time"][0] + pd.Timedelta("1us"), code="the answer")
    flipped = labels.assign(boolean_value=~labels["boolean_value"])
    other = outcome_cohort(pd.concat([later, EVENTS[past]]), flipped.sample(frac=1), window, step)
    assert cohort.task.layout == other.task.layout
    for split, samples in cohort.splits.items():
        same_order = pd.Index(other[split].about["subject_id"]).get_indexer(samples.about["subject_id"])
        assert_same_batches(inputs_of(samples), inputs_of(other[split].take(same_order)))
    assert_same_batches(inputs_of(cohort["train"]), inputs_of(other["train"]))


def test_buckets_hold_the_means_that_pandas_gives():
    cohort = outcome_cohort(EVENTS, LABELS["binary"], "4h", "2h")
    batch, column = inputs_of(cohort["train"]), cohort.task.layout.variables.index("pulse")
    pulse = EVENTS[EVENTS["code"] == "pulse"]
    hours = pd.cut((pulse["time"] - START) / pd.Timedelta("1h"), [2, 4, 6], include_lowest=True)
    expected = pulse.groupby(["subject_id", hours])["numeric_value"].mean().unstack()
    found = np.where(batch["value_mask"], batch["values"], np.nan)[:, column].reshape(-1, 2)
    np.testing.assert_allclose(found, expected.reindex(cohort["train"].about["subject_id"]), atol=1e-6)


def test_a_date_alone_on_the_day_of_the_prediction_is_not_input():
    events = pd.DataFrame({"subject_id": LABELS["binary"]["subject_id"]}).merge(
        pd.DataFrame({"time": ["2019-12-31", "2020-01-01"], "code": ["the day before", "that day"]}), "cross"
    )
    assert outcome_cohort(events, LABELS["binary"]).task.layout.codes == ["the day before"]


def test_fahrenheit_and_celsius_share_one_scale():
    events = pd.DataFrame({"subject_id": LABELS["binary"]["subject_id"], "time": START, "code": "temperature"})
    events = events.assign(numeric_value=[98.6, 37] * 120, unit=["°F", "°C"] * 120)
    values = inputs_of(outcome_cohort(events, LABELS["binary"])["train"])["values"]
    assert values.shape[1] == 1 and np.allclose(values, 37)


def test_engineered_features_may_be_the_only_input():
    labels = LABELS["binary"].assign(score=LABELS["regression"]["float_value"]).drop(columns="prediction_time")
    dls = dai.outcome_dls(None, labels, features=["score"])
    for learn in (fitted_trees(dls), small_gru(dls, 6, lr=2e-2)):
        assert dai.metric(learn.predictions("test"), "auroc") > 0.9
        low, high = learn.predict(None, pd.DataFrame({"subject_id": ["a", "b"], "score": [900, 1100]}))["probability"]
        assert low < high


def test_test_patients_touch_nothing():
    cohort = outcome_cohort(EVENTS, LABELS["regression"], "6h")
    test = set(cohort["test"].about["subject_id"])
    without = outcome_cohort(*(each[~each["subject_id"].isin(test)] for each in (EVENTS, LABELS["regression"])), "6h")
    assert without.task == cohort.task and fingerprint(without) == fingerprint(cohort)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (LABELS["binary"].drop(columns="prediction_time"), {}, "no column 'prediction_time'"),
        (LABELS["binary"].assign(boolean_value=True), {}, "same outcome"),
        (LABELS["binary"].assign(subject_id=range(240)), {}, "spell them alike"),
        (pd.concat([LABELS["binary"], LABELS["binary"].assign(boolean_value=True)]), {}, "two different labels"),
        (LABELS["binary"], {"features": ["boolean_value"]}, "is the label"),
        (LABELS["binary"], {"window": "24"}, "not a length of time"),
        (LABELS["binary"], {"window": "9y", "step": "1min"}, "limit"),
        ("mortality", {}, "HOSPITAL_ADMISSION"),
    ],
)
def test_mistakes_are_named(labels, options, message):
    with pytest.raises(dai.InputError, match=message):
        outcome_cohort(EVENTS, labels, **options)


@cache
def icu(task):
    events = dai.synthetic_events(120, icu=True)
    return events, outcome_cohort(events, task)


@pytest.mark.parametrize("task", ONCE_A_STAY)
@settings(max_examples=5)
@given(st.integers(0, 10_000))
def test_nothing_after_a_ready_tasks_prediction_time_changes_its_input(task, seed):
    events, cohort = icu(task)
    rng = np.random.default_rng(seed)
    subject, cut = cohort["train"].about[["subject_id", "prediction_time"]].iloc[rng.integers(len(cohort["train"]))]
    own = events[events["subject_id"] == subject].astype({"code": str})
    is_mark = own["code"].str.contains("ADMISSION|DISCHARGE")
    later = own[(own["time"] > cut) & ~is_mark]
    future = later.assign(code=rng.permutation(later["code"].tolist()), numeric_value=later["numeric_value"] * 3)
    future["time"] = cut + pd.to_timedelta(rng.integers(1, 10**11, len(future)), "us")
    changed = pd.concat([own.drop(later.index), future[~future["code"].str.startswith("MEDS")].sample(frac=0.7)])
    changed["code"] = changed["code"].replace("HOSPITAL_DISCHARGE", "HOSPITAL_DISCHARGE//DIED")
    before, after = (asked(cohort.task, each) for each in (own, changed))
    row = np.flatnonzero(before.about["prediction_time"] == cut)
    assert len(row) == 1
    assert_same_batches(before.batch(row)[0], after.batch(row)[0])


@pytest.mark.parametrize("task", ONCE_A_STAY)
def test_a_stays_own_diagnoses_are_hidden_whatever_their_time(task):
    events, cohort = icu(task)
    start = events[events["code"] == "ICU_ADMISSION"].drop_duplicates("subject_id", keep="last")
    last = events.sort_values("time").query("code == 'HOSPITAL_ADMISSION'").drop_duplicates("subject_id", keep="last")
    early = start[start["visit_id"].isin(last["visit_id"])].assign(code="DIAGNOSIS//the answer")
    assert len(early) > 20
    assert outcome_cohort(pd.concat([events, early]), task).task.layout.codes == cohort.task.layout.codes


def outcomes_of(timeline, task):
    stays = stays_to_predict(timeline, task, starts_in_icu(timeline, task), DAY, Counter())
    stays = with_outcomes(timeline, stays, task, Counter())
    return dict(
        zip(
            np.sort(timeline.events["visit_id"].dropna().unique().astype(str))[stays["visit"]],
            stays["outcome"],
            strict=True,
        )
    )


def test_ready_labels_equal_those_taken_straight_from_mimic(shared_data):
    def table(name, *times):
        return pd.read_csv(next(folder.rglob(f"{name}.csv*")), parse_dates=list(times), dtype={"hadm_id": str})

    folder = shared_data / "mimic3-demo"
    timeline = Timeline(dai.read_events(folder))
    stays = table("ADMISSIONS", "admittime", "dischtime", "deathtime").set_index("hadm_id")
    first = table("ICUSTAYS", "intime", "outtime").sort_values("intime").groupby("hadm_id").first()
    first = first.join(stays.drop(columns=["row_id", "subject_id"]))
    hours = (first[["outtime", "dischtime", "deathtime"]].min(axis=1) - first["intime"]) / pd.Timedelta("1h")
    first, hours = first[hours >= 30], hours[hours >= 30]
    assert outcomes_of(timeline, "mortality") == first["hospital_expire_flag"].eq(1).to_dict()
    assert (
        outcomes_of(timeline, "icu-mortality")
        == (first["deathtime"].notna() & (first[["deathtime", "dischtime"]].min(axis=1) <= first["outtime"])).to_dict()
    )
    assert outcomes_of(timeline, "los-3") == (hours > 72).to_dict()
    assert outcomes_of(timeline, "los-7") == (hours > 168).to_dict()
    stays = stays.sort_values("admittime")
    wait = stays.groupby("subject_id")["admittime"].shift(-1) - stays["dischtime"]
    alive = stays["hospital_expire_flag"] == 0
    assert outcomes_of(timeline, "readmission") == (wait <= pd.Timedelta(days=30))[alive].to_dict()


def test_a_ready_task_answers_for_every_subject():
    events, cohort = icu("mortality")
    newcomer = pd.DataFrame({"subject_id": ["no stay"], "code": ["GENDER//F"]})
    answers = fitted_trees(cohort).predict(pd.concat([newcomer, events]))
    assert answers["subject_id"].unique().tolist() == ["no stay", *events["subject_id"].unique()]
    assert answers.iloc[0, 1:3].isna().all() and "no stay" in answers["reason"][0]
    assert answers.attrs["left_out"]["patients with no stay"] >= 1


def stays_table(extra, visit_ids=False):
    """Forty stays of five days. `extra` gives the further (days since admission, code) of patient `i`."""
    rows = [
        (i, START + pd.Timedelta(days=day), code)
        for i in range(40)
        for day, code in [(0, "HOSPITAL_ADMISSION"), (5, "HOSPITAL_DISCHARGE"), *extra(i)]
    ]
    events = pd.DataFrame(rows, columns=["subject_id", "time", "code"]).assign(split="train")
    return events.assign(visit_id=events["code"].str.startswith("HOSP").map({True: "stay"})) if visit_ids else events


@pytest.mark.parametrize("visit_ids", [False, True])
def test_own_diagnoses_with_no_visit_id_are_hidden_too(visit_ids):
    events = stays_table(
        lambda i: [(-9, "DIAGNOSIS//earlier"), *[(0, "DIAGNOSIS//arrest"), (5, "MEDS_DEATH")] * (i % 2)], visit_ids
    )
    assert set(outcome_cohort(events, "mortality").task.layout.codes) == {"DIAGNOSIS//earlier", "HOSPITAL_ADMISSION"}


def test_a_death_counts_however_it_is_recorded():
    events = stays_table(lambda i: [(5, "MEDS_DEATH")] * (i < 12) + [(6, "MEDS_DEATH")] * (i == 30))
    events["time"] = (
        events["time"].astype(str).where(events["code"] != "MEDS_DEATH", events["time"].dt.date.astype(str))
    )
    assert outcome_cohort(events, "mortality").table().loc["train", "cases"] == 12
    is_discharge = events["code"] == "HOSPITAL_DISCHARGE"
    home = events.assign(
        code=events["code"].mask(is_discharge & (events["subject_id"] < 5), "HOSPITAL_DISCHARGE//HOME")
    )
    assert outcome_cohort(home, "mortality").table().loc["train", "cases"] == 7  # They went home, and died that day
    events.loc[is_discharge & events["subject_id"].isin([0, 39]), "code"] += "//Expired"
    assert outcome_cohort(events, "mortality").table().loc["train", "cases"] == 2  # The table marks its deaths


def test_stays_and_labels_that_are_not_read_are_counted():
    events = stays_table(lambda i: [(0, "ICU_ADMISSION"), (2 + i % 3, "ICU_DISCHARGE")] * (i < 15))
    assert outcome_cohort(events, "los-3").left_out == {"hospital stays with no ICU stay": 25}
    cohort = outcome_cohort(EVENTS[EVENTS["subject_id"] != "p0"], LABELS["binary"])
    assert [count for reason, count in cohort.left_out.items() if "not found" in reason] == [1]
    with pytest.raises(dai.InputError, match="spell them alike"):
        asked(cohort.task, EVENTS.assign(subject_id="0" + EVENTS["subject_id"]), LABELS["binary"])


def test_a_stay_that_has_just_begun_is_not_predicted_or_scored():
    begun = pd.DataFrame({"subject_id": "new", "time": START, "code": ["HOSPITAL_ADMISSION", "ICU_ADMISSION"]})
    death, readmission = icu("mortality")[1].task, icu("readmission")[1].task
    for task, make in [
        (death, death.labelled),
        (readmission, readmission.labelled),
        (readmission, readmission.unlabelled),
    ]:
        with pytest.raises(dai.InputError, match="No stay here can be predicted"):
            make(task.timeline(begun), None, Counter())
    answer = fitted_trees(icu("mortality")[1]).predict(begun)
    assert answer["probability"].isna().all() and list(answer["reason"]) == [
        "the record stops before the window is over"
    ]


def test_a_model_reads_the_kinds_that_it_learnt_from(tmp_path):
    folder = tmp_path / "mimic"
    dai.write_synthetic_mimic(folder, 80)
    model = dai.load_model(dai.save_model(fitted_trees(outcome_cohort(folder, "los-3")), tmp_path / "model"))
    assert model.task.layout.variables
    assert model.predict(folder).equals(model.predict(dai.read_events(folder, kinds=model.task.kinds)))
    dai.prepare(folder, tmp_path / "diagnoses.parquet")
    with pytest.raises(dai.InputError, match="were read without them"):
        model.predict(tmp_path / "diagnoses.parquet")
    with pytest.raises(dai.InputError, match="Only diagnoses were read"):
        outcome_cohort(tmp_path / "diagnoses.parquet", "los-3")
