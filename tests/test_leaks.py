"""Neither the future, nor the answer, nor a training patient gets where it should not."""

import numpy as np
import pandas as pd
import pytest
from helpers import START, fitted_trees, visits_table

import doctorai as dai
from doctorai.data import vocabulary
from doctorai.data.next_visit import next_visit_cohort
from doctorai.data.outcomes import outcome_cohort

COLUMNS = ["subject_id", "time", "code", "visit_id"]
DAY = pd.Timedelta(days=1)


def stays(billed, visit=str, when=START):
    rows = []
    for p in range(60):
        rows += [(p, START, "HOSPITAL_ADMISSION", f"{p + 9}"), (p, START + DAY / 24, "intubated", f"{p + 9}")]
        rows += [(p, START + 5 * DAY, "HOSPITAL_DISCHARGE" + "//DIED" * (p % 2), f"{p + 9}")]
        rows += [(p, START - 90 * DAY, "I10", "1"), (p, START, "MEDICATION//heparin", f"{p + 9}")]
        rows += [(p, when, billed, visit(p + 9))] * (p % 2)
    return pd.DataFrame(rows, columns=COLUMNS)


INPUTS = {"HOSPITAL_ADMISSION", "intubated", "I10", "MEDICATION//heparin"}


@pytest.mark.parametrize(
    "billed", ["I46.9", "i469", "4275", "ICD10CM//I46.9", "dx:I469", "diagnosis//x", "Cardiac arrest"]
)
@pytest.mark.parametrize("visit", [str, "{}.0".format, "00{}".format, "claim {}".format, lambda visit: "NULL"])
def test_a_stays_own_billing_code_is_not_input_however_it_is_spelt(billed, visit):
    assert set(outcome_cohort(stays(billed, visit), "mortality").task.layout.codes) == INPUTS


def test_nor_is_it_with_a_label_table():
    labels = pd.DataFrame({"subject_id": range(60), "prediction_time": START + DAY, "boolean_value": [0, 1] * 30})
    events = stays("I46.9")
    assert set(outcome_cohort(events, labels).task.layout.codes) == INPUTS
    model = fitted_trees(outcome_cohort(events, "mortality")).as_model()
    assert model.predict(stays("I10"), labels).equals(model.predict(stays("I10", when=START + 4 * DAY), labels))
    later = labels.assign(prediction_time=START + 9 * DAY)
    alive = events.assign(code=events["code"].str.removesuffix("//DIED"))
    assert "I46.9" in outcome_cohort(alive, later).task.layout.codes


@pytest.mark.parametrize("name", ["BOOLEAN_VALUE", "Boolean Value", "Subject_ID"])
def test_the_label_and_the_id_are_no_features_in_any_spelling(name):
    table = pd.DataFrame({"SUBJECT_ID": range(60), "BOOLEAN_VALUE": [0, 1] * 30})
    with pytest.raises(dai.InputError, match="cannot be a feature"):
        outcome_cohort(None, table, features=[name])


@pytest.mark.parametrize("zoned", ["events", "labels"])
def test_a_zone_on_one_side_only_is_refused(zoned):
    tables = {
        "events": pd.DataFrame({"subject_id": range(60), "time": "2020-01-10 06:00", "code": "a"}),
        "labels": pd.DataFrame(
            {"subject_id": range(60), "prediction_time": "2020-01-10 08:00", "boolean_value": [0, 1] * 30}
        ),
    }
    model = fitted_trees(outcome_cohort(*tables.values())).as_model()
    tables[zoned].iloc[:, 1] += "-05:00"
    for use in (outcome_cohort, model.predict):
        with pytest.raises(dai.InputError, match=f"The {zoned} have times with a zone"):
            use(*tables.values())


def test_a_split_by_date_tests_every_later_prediction_of_a_patient_who_did_not_train():
    events = pd.DataFrame({"subject_id": range(90), "time": "2010-01-01", "code": "a"})
    asked = [(p, f"{year}-06-01") for p in range(90) for year in [(2015,), (2015, 2019), (2019, 2020)][p % 3]]
    labels = pd.DataFrame(asked, columns=["subject_id", "prediction_time"]).assign(boolean_value=[0, 1] * 75)
    for date in ("2018-01-01", pd.Timestamp("2018-01-01"), 2018):
        cohort = outcome_cohort(events, labels, split=dai.SplitRule(test_from=date))
        assert list(cohort["test"].about["subject_id"].astype(int)) == list(np.arange(2, 90, 3).repeat(2))
        assert cohort.left_out["labels of earlier patients from the test date on"] == 30
    model = fitted_trees(cohort).as_model()
    assert dai.evaluate(model, events, labels=labels, log=len).predictions == 60


def test_a_timestamp_as_the_test_date_is_saved(tmp_path):
    events = pd.DataFrame([(p, f"{2015 + p % 5}-0{v}-15", "a") for p in range(50) for v in (1, 2)], columns=COLUMNS[:3])
    cohort = next_visit_cohort(events, split=dai.SplitRule(test_from=pd.Timestamp("2019-01-01")))
    assert dai.load_model(dai.save_model(fitted_trees(cohort), tmp_path)).task.split_rule == cohort.task.split_rule


def test_shifted_dates_are_split_by_their_real_years_or_not_at_all(shared_data):
    rule = dai.SplitRule(test_from="2014-01-01")
    patients = pd.read_csv(next((shared_data / "mimic4-demo").rglob("patients.csv*")), dtype=str)
    years = patients.set_index("subject_id")["anchor_year_group"]
    cohort = next_visit_cohort(shared_data / "mimic4-demo", split=rule)
    assert set(years[cohort["test"].about["subject_id"]]) == {"2014 - 2016"}
    assert set(years[cohort["train"].about["subject_id"]]) == {"2011 - 2013"}
    for folder in ("mimic3-demo", "mimic4-demo-omop"):
        with pytest.raises(dai.InputError, match="shifted"):
            next_visit_cohort(shared_data / folder, split=dai.SplitRule(test_from="2150-01-01"))


def test_mimics_newborns_are_left_out_and_a_users_own_stay():
    births = pd.DataFrame(
        {"subject_id": range(60), "code": "MEDS_BIRTH", "time": [START] * 10 + [START - 20_000 * DAY] * 50}
    )
    events = dai.read_events(pd.concat([stays("a"), births]))
    assert outcome_cohort(events, "mortality").table()["patients"].sum() == 60
    events.attrs["shifted"] = True
    cohort = outcome_cohort(events, "mortality")
    assert cohort.table()["patients"].sum() == 50 and cohort.left_out["stays of newborns"] == 10


def test_one_open_stay_changes_no_other_label():
    events = pd.concat(
        [
            stays("a").assign(time=lambda rows, k=k: rows["time"] + k * rows["subject_id"] * DAY, visit_id=None)
            for k in (0, 1)
        ]
    )
    events = events.assign(code=events["code"].str.removesuffix("//DIED"), time=events["time"].astype(str))
    open_stay = [(99, "2020-01-09 08:00", "HOSPITAL_ADMISSION"), (99, "9999-12-31", "HOSPITAL_DISCHARGE")]
    more = pd.concat([events, pd.DataFrame(open_stay, columns=COLUMNS[:3])])
    assert outcome_cohort(more, "readmission").table().equals(outcome_cohort(events, "readmission").table())


@pytest.mark.parametrize(("patients", "stored"), [(999, True), (1000, False)])
def test_a_code_of_one_patient_is_not_stored_in_a_large_cohort(patients, stored, tmp_path):
    events = visits_table({p: ["a", ["b", *["only hers"] * (p == 7)]] for p in range(patients)}, split="train")
    saved = dai.save_model(fitted_trees(next_visit_cohort(events)), tmp_path)
    assert ("only hers" in (saved / "model.json").read_text()) == stored


def test_past_the_limit_the_most_widespread_codes_are_kept_and_the_rest_counted(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_VOCABULARY", 3)
    events = visits_table({p: ["abcde"[: 1 + p % 5], "a"] for p in range(20)}, split="train")
    cohort = next_visit_cohort(events)
    assert cohort.task.layout.codes == ["a", "b", "c"] and cohort.events_account.left_out.total() == 8 + 4
    with pytest.raises(dai.InputError, match="not ids or free text"):
        next_visit_cohort(visits_table({p: [[f"x{p}"], "a"] for p in range(20)}, split="train"))


def ward_of(spelling):
    events = pd.DataFrame({"subject_id": map(spelling.format, range(1, 201)), "time": START, "code": "a"})
    return events, events[["subject_id"]].assign(prediction_time=START + DAY, boolean_value=[0, 1] * 100)


@pytest.mark.parametrize("spelling", ["{:06d}", "{:.1f}"])
def test_spellings_of_one_id_share_a_split_and_are_joined(spelling):
    (events, labels), (respelt, respelt_labels) = ward_of("{}"), ward_of(spelling)
    plain = outcome_cohort(events, labels)
    for cohort in (outcome_cohort(respelt, respelt_labels), outcome_cohort(events, respelt_labels)):
        assert list(cohort["test"].about["row"]) == list(plain["test"].about["row"]) and cohort.left_out == {}


def test_a_saved_rule_keeps_going_by_the_id_as_typed():
    ids, times = np.array([f"{i:04d}" for i in range(100)], object), np.zeros(100)
    older = dai.SplitRule(version=1).assign(ids, times)
    assert "".join(split[1] for split in older[:30]) == "arrarrerrrrrrrerrrrerrrerrrrrr"
    assert list(older) != list(dai.SplitRule().assign(ids, times))


def test_within_a_table_floats_are_joined_and_padded_ids_refused():
    events = visits_table({"7": ["a"], "7.0": [[], "b"]}, split="train")
    assert list(next_visit_cohort(events)["train"].about["subject_id"]) == ["7"]
    with pytest.raises(dai.InputError, match="'7' and '007' may be one patient or two"):
        next_visit_cohort(events.replace("7.0", "007"))


def test_a_fact_with_a_visit_is_a_fact_and_an_undated_diagnosis_is_not():
    rows = []
    for p, v in np.ndindex(40, 3):
        timeless = ["GENDER//" + "FM"[p % 2], f"DIAGNOSIS//d{(p + v) % 5}", *["smoker"] * (p % 3 == 0)]
        rows += [(p, START + 30 * v * DAY, "seen", f"{p}-{v}"), *((p, None, code, f"{p}-{v}") for code in timeless)]
    events = pd.DataFrame(rows, columns=COLUMNS)
    labels = pd.DataFrame({"subject_id": range(40), "prediction_time": START + DAY, "boolean_value": [0, 1] * 20})
    outcome, visits = outcome_cohort(events, labels), next_visit_cohort(events)
    assert set(outcome.task.layout.flags) == set(visits.task.layout.flags) == {"GENDER//F", "GENDER//M", "smoker"}
    assert outcome.task.layout.codes == ["seen"] and len(visits.task.labels) == 5
    assert outcome.events_account.left_out == {
        "rows in a visit that have no time": 120,
        "rows after the patient's last prediction": 80,
    }


@pytest.mark.parametrize(
    "columns",
    [
        {"visit_id": ["9", "10"]},
        {"visit_id": ["V9", "V10"]},
        {"visit_id": ["b", "a"], "visit_order": [1, 2]},
        {"visit_order": [1, 2]},
    ],
)
def test_visits_on_one_date_follow_their_order_and_then_their_number(columns):
    events = pd.DataFrame(
        {"subject_id": 1, "time": "2020-01-15", "code": ["first", "second"], "split": "train"} | columns
    )
    cohort = next_visit_cohort(events)
    assert [cohort.task.labels[i] for i in cohort["train"].targets["labels"].indices] == ["second"]


@pytest.mark.parametrize(("distinct", "mode"), [(3, "multiclass"), (30, "regression")])
def test_few_integers_are_classes(distinct, mode):
    table = pd.DataFrame({"subject_id": range(120), "x": range(120), "integer_value": np.arange(120) % distinct})
    cohort = outcome_cohort(None, table, features=["x"])
    assert cohort.task.mode == mode and "an integer, which is read as" in repr(cohort)
    assert dai.evaluate(fitted_trees(cohort).as_model(), None, labels=table, log=len).mode == mode


@pytest.mark.parametrize("row", [{"time": None}, {"time": START - DAY / 12}, {"numeric_value": 1.0}])
def test_a_billing_code_is_hidden_without_a_time_before_the_admission_or_with_a_rank(row):
    events = stays("R57.0", lambda visit: None)
    for name, value in row.items():
        events.loc[events["code"] == "R57.0", name] = value
    assert set(outcome_cohort(events, "mortality").task.layout.known_codes) == INPUTS


def test_a_fact_that_tells_of_the_end_is_not_input():
    facts = ["CAUSE_OF_DEATH//sepsis", "discharge disposition: SNF", "FAMILY_HISTORY//sudden death", "smoker"]
    events = pd.DataFrame({"subject_id": range(60)}).merge(pd.DataFrame({"code": facts, "time": None}), "cross")
    labels = pd.DataFrame({"subject_id": range(60), "boolean_value": [0, 1] * 30})
    cohort = outcome_cohort(events, labels)
    assert cohort.task.layout.flags == facts[2:] and cohort.events_account.left_out.total() == 120


@pytest.mark.parametrize("said", ["Expired - Medical Facility", "Died in hospital", "DEAD/EXPIRED"])
def test_a_death_in_hospital_has_many_names(said):
    events = stays("a")
    respelt = events.assign(code=events["code"].str.replace("DIED", said))
    assert outcome_cohort(respelt, "mortality").table()["cases"].sum() == 30


def test_a_discharge_known_by_its_date_is_at_noon_for_the_length_of_stay():
    rows = [(p, f"2020-01-01 {[8, 16][p % 2]:02}:00", "HOSPITAL_ADMISSION") for p in range(60)]
    rows += [(p, "2020-01-04", "HOSPITAL_DISCHARGE") for p in range(60)]
    assert outcome_cohort(pd.DataFrame(rows, columns=COLUMNS[:3]), "los-3").table()["cases"].sum() == 30
