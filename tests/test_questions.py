"""A model knows its inputs and its moment, and answers no other question."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import START, fitted_trees

import doctorai as dai
from doctorai.cli import main
from doctorai.data.next_visit import next_visit_cohort
from doctorai.data.outcomes import outcome_cohort
from doctorai.training.model import DriftWarning

COLUMNS = ["subject_id", "time", "code", "numeric_value", "unit", "text_value"]


@cache
def clinic(without_birth=0):
    rng, rows, risks = np.random.default_rng(0), [], []
    for p in range(200):
        id_, age, lactate, failure, drug = f"{p:05d}", rng.uniform(20, 90), rng.normal(2), p % 3 == 0, p % 4 == 0
        rows += [(id_, START - pd.Timedelta(days=365.25 * age), "MEDS_BIRTH")] * (p >= without_birth)
        rows += [(id_, START, "I50.9" if failure else "J18.9"), (id_, START, "LACTATE", lactate, "mmol/L")]
        rows += [(id_, START, "NOTE", None, None, f"Started {'norepinephrine' if drug else 'aspirin'}.")]
        risks.append(age / 30 + lactate + 2 * failure + 2 * drug)
    events = pd.DataFrame(rows, columns=COLUMNS)
    labels = pd.DataFrame({"subject_id": events["subject_id"].unique(), "prediction_time": START + pd.Timedelta("2h")})
    labels["boolean_value"] = np.array(risks) > np.median(risks)
    return events, labels, fitted_trees(outcome_cohort(events, labels)).as_model()


GAPS = {
    "date of birth": lambda events: events[events["code"] != "MEDS_BIRTH"],
    "notes": lambda events: events.assign(text_value=None),
    "unit": lambda events: events.assign(unit=None),
    "measurements": lambda events: events[events["code"] != "LACTATE"],
}


@pytest.mark.parametrize("name", GAPS)
def test_a_missing_input_is_refused_for_one_patient_or_many_and_unanswered_among_others(name):
    events, labels, model = clinic()
    is_first = events["subject_id"] == "00000"
    for some_events, some_labels in [(events, labels), (events[is_first], labels[:1])]:
        with pytest.raises(dai.InputError, match=f"no {name}"):
            model.predict(GAPS[name](some_events), some_labels)
    answers = model.predict(pd.concat([GAPS[name](events[is_first]), events[~is_first]]), labels)
    assert np.isnan(answers["probability"][0]) and name in answers["reason"][0]
    assert answers["probability"][1:].equals(model.predict(events, labels)["probability"][1:])


def test_a_gap_that_training_patients_had_is_fine():
    events, labels, model = clinic(without_birth=20)
    alone = model.predict(events[events["subject_id"] == "00000"], labels[:1])
    assert alone["probability"][0] == model.predict(events, labels)["probability"][0]
    with pytest.raises(dai.InputError, match="date of birth"):
        model.predict(GAPS["date of birth"](events), labels)


def test_no_events_and_no_times_are_refused(tmp_path, capsys):
    events, labels, model = clinic()
    for given, message in [(None, "give DATA"), (events.assign(time=None), "no events|dates|time")]:
        with pytest.raises(dai.InputError, match=message):
            model.predict(given, labels[:1])
    with pytest.raises(dai.InputError, match="no events before"):
        model.predict(events, labels[:1].assign(subject_id="a stranger"))
    labels.to_csv(file := tmp_path / "labels.csv", index=False)
    folder = str(dai.save_model(model, tmp_path / "model"))
    assert main(["predict", folder, "--labels", str(file), "--out", str(tmp_path / "out.csv")]) == 1
    assert main(["evaluate", folder, "--labels", str(file)]) == 1
    assert capsys.readouterr().err.count("give DATA") == 2


@pytest.mark.parametrize("respell", [lambda codes: codes.str.replace(".", ""), lambda codes: codes.str.lower()])
def test_icd_codes_are_the_same_with_or_without_dots_in_any_case(respell):
    events, labels, model = clinic()
    expected = model.predict(events, labels)
    assert model.predict(events.assign(code=respell(events["code"])), labels).equals(expected)
    is_respelt = events["code"].str.contains(".", regex=False) & (events.index % 3 == 0)
    mixed = events.assign(code=events["code"].mask(is_respelt, respell(events["code"])))
    assert outcome_cohort(mixed, labels).task.layout == model.task.layout


@cache
def table_model():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"subject_id": range(400), "creatinine": rng.normal(1.1, 0.3, 400), "age": rng.normal(60, 9, 400)}
    )
    table["boolean_value"] = table["creatinine"] > 1.4
    return table, fitted_trees(outcome_cohort(None, table, features=["creatinine", "age"])).as_model()


@pytest.mark.parametrize("rows", [1, 400])
def test_a_feature_that_is_empty_or_in_another_unit_is_refused(rows):
    table, model = table_model()
    for values, message in [(None, "no value in column 'creatinine'"), (table["creatinine"] * 88.4, "unit")]:
        with pytest.raises(dai.InputError, match=message):
            model.predict(None, table.assign(creatinine=values)[:rows])
    assert model.predict(None, table.assign(creatinine=5.0)[:1])["probability"][0] > 0.5


def test_a_model_of_features_is_checked_for_drift():
    table, model = table_model()
    with warnings.catch_warnings(action="error", category=DriftWarning):
        model.predict(None, table)
    with pytest.warns(DriftWarning, match="creatinine"):
        model.predict(None, table.assign(creatinine=table["creatinine"] + 0.4))


def stays(admissions=True):
    rng, rows = np.random.default_rng(0), []
    for p in range(80):
        rows += [
            (p, START + pd.Timedelta(hours=hour), "pulse", rng.normal(80 + 9 * (p % 2))) for hour in range(0, 60, 4)
        ]
        ends = [
            (p, START, "HOSPITAL_ADMISSION"),
            (p, START + pd.Timedelta("5D"), "HOSPITAL_DISCHARGE" + "//DIED" * (p % 2)),
        ]
        rows += ends * admissions
    return pd.DataFrame(rows, columns=COLUMNS[:4])


@pytest.mark.parametrize("kind", ["ready", "labels", "labels without admissions"])
def test_a_48_hour_model_does_not_answer_at_hour_6(kind):
    events = stays("without" not in kind)
    labels = pd.DataFrame({"subject_id": range(80), "prediction_time": START + pd.Timedelta("48h")})
    labels["boolean_value"] = labels["subject_id"] % 2
    model = fitted_trees(outcome_cohort(events, "mortality" if kind == "ready" else labels, "48h", "4h")).as_model()
    asked = pd.DataFrame({"subject_id": 2, "prediction_time": START + pd.to_timedelta([6, 48], "h")})
    answers = model.predict(events, asked)
    assert list(answers["probability"].isna()) == [True, False] and "hours" in answers["reason"][0]
    with pytest.raises(dai.InputError, match="hours"):
        dai.evaluate(model, events, labels=labels.assign(prediction_time=START + pd.Timedelta("6h")), split="all")
    with pytest.raises(dai.InputError, match="hours"):
        dai.explain_prediction(model, events, 2, asked[:1])


def test_the_dead_get_no_answer():
    visits = pd.DataFrame(
        [(p, f"2020-0{v}-01", f"C{(p + v) % 4}") for p in range(40) for v in (1, 2)], columns=COLUMNS[:3]
    )
    model = fitted_trees(next_visit_cohort(visits)).as_model()
    deaths = pd.DataFrame([(1, "2020-03-01", "MEDS_DEATH"), (2, None, "HOSPITAL_DISCHARGE//DIED")], columns=COLUMNS[:3])
    answers = model.predict(pd.concat([visits[:8], deaths]), top=2)
    assert list(answers["subject_id"]) == ["0", "0", "1", "2", "3", "3"]
    assert list(answers["reason"] == "the patient has died") == list(answers["code"].isna()) == [0, 0, 1, 1, 0, 0]
    events, labels, model = clinic()
    events = pd.concat(
        [events, pd.DataFrame([("00001", START + pd.Timedelta("1h"), "MEDS_DEATH")], columns=COLUMNS[:3])]
    )
    assert list(model.predict(events, labels[:3])["probability"].isna()) == [False, True, False]
    assert outcome_cohort(events, labels).left_out["labels, as the patient has died"] == 1


@pytest.mark.parametrize("split", ["train", "valid", "test"])
def test_predictions_follow_the_label_file_and_name_their_rows(split):
    table = table_model()[0].sample(frac=1, random_state=0).reset_index(drop=True)
    found = fitted_trees(outcome_cohort(None, table, features=["creatinine", "age"])).predictions(split)
    assert found.ids["row"].is_monotonic_increasing and len(found) > 20
    own = table.iloc[found.ids["row"]]
    assert list(own["subject_id"].astype(str)) == list(found.ids["subject_id"])
    np.testing.assert_array_equal(own["boolean_value"], found.truth)
    np.testing.assert_allclose(found.scores()[:, 0], table_model()[1].predict(None, own)["probability"], rtol=1e-5)


def test_a_group_is_not_new_to_a_patient_who_has_an_unknown_code_of_it():
    rows = [(p, f"2020-0{v}-15", ["I50.9", "E11.9", "I10"][(p + v) % 3]) for p in range(40) for v in (1, 2, 3)]
    cohort = next_visit_cohort(pd.DataFrame(rows, columns=COLUMNS[:3]), group="icd3")
    assert cohort.left_out == {}  # I10 is its own category, not one that the map lacks
    new = pd.DataFrame({"subject_id": 1, "time": "2020-01-15", "code": ["I50.23", "I10"]})
    is_new = fitted_trees(cohort).predict(new).set_index("code")["is_new"]
    assert is_new.rename(lambda code: code[-3:]).to_dict() == {"I50": False, "I10": False, "E11": True}


def test_one_patients_export_may_have_an_empty_table_but_not_lack_it(tmp_path):
    dai.write_synthetic_mimic(whole := tmp_path / "whole", 120)
    tables = {file.name: pd.read_csv(file, dtype=str) for file in whole.glob("*.csv*")}
    name = next(name for name in tables if name.upper().startswith("PRESCRIPTIONS"))
    drugs, subject = tables[name], tables[name].columns[tables[name].columns.str.lower() == "subject_id"][0]
    drugs[drugs[subject].str[-1] != "1"].to_csv(whole / name, index=False)
    model = fitted_trees(outcome_cohort(whole, "los-3")).as_model()
    together = model.predict(whole).dropna(subset="probability")
    id_ = next(id_ for id_ in together["subject_id"] if id_.endswith("1"))
    (own := tmp_path / "own").mkdir()
    for file in tables:
        table = pd.read_csv(whole / file, dtype=str)
        (table[table[subject] == id_] if subject in table else table).to_csv(own / file, index=False)
    alone = model.predict(own).dropna(subset="probability")
    assert list(alone["probability"]) == list(together["probability"][together["subject_id"] == id_])
    (own / name).unlink()
    with pytest.raises(dai.InputError, match="medications"):
        model.predict(own)


def test_a_subject_with_no_record_gets_the_training_average():
    events, labels, model = clinic()
    answers = model.predict(events, labels[:2].replace("00001", "a stranger"))
    assert answers["probability"][1] == pytest.approx(model.task.base_rates[0])


def test_a_unit_may_be_respelt_and_a_few_patients_in_another_get_a_warning():
    events, labels, model = clinic()
    expected = model.predict(events, labels[:3])
    assert model.predict(events.replace("mmol/L", "mmol / l"), labels[:3]).equals(expected)
    with pytest.warns(DriftWarning, match="LACTATE.*Check its unit"):
        model.predict(events.assign(numeric_value=events["numeric_value"] * 88), labels[:3])


def test_visit_ids_that_grouped_the_training_rows_and_the_spelling_of_a_fact_are_needed():
    rows = [(p, START + pd.Timedelta(days=30 * v, hours=h), f"C{h}", f"{p}-{v}") for p, v, h in np.ndindex(80, 2, 3)]
    events = pd.DataFrame(
        rows + [(p, None, "SEX//" + "FM"[p % 2], None) for p in range(80)], columns=[*COLUMNS[:3], "visit_id"]
    )
    model = fitted_trees(next_visit_cohort(events)).as_model()
    with pytest.raises(dai.InputError, match="no column visit_id"):
        model.predict(events.drop(columns="visit_id"))
    with pytest.raises(dai.InputError, match="no fact such as 'SEX//"):
        model.predict(events.replace({"SEX//F": "SEX//Female", "SEX//M": "SEX//Male"}))


def test_a_new_hospital_is_answered():
    events, labels, _ = clinic()
    sites = pd.DataFrame({"subject_id": labels["subject_id"], "code": "HOSPITAL//A"})
    model = fitted_trees(outcome_cohort(pd.concat([events, sites]), labels)).as_model()
    assert model.predict(pd.concat([events, sites.assign(code="HOSPITAL//B")]), labels)["probability"].notna().all()
