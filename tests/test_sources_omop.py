"""OMOP's conventions for visits, stays and unknown values."""

import pytest

from doctorai import InputError, read_events

VISITS = (
    "visit_occurrence_id,person_id,visit_concept_id,visit_start_date,visit_end_date,visit_type_concept_id,"
    "visit_start_datetime,visit_end_datetime\n"
)
STAY = "1,7,9201,2021-06-01,2021-06-09,32817,,\n"
CONDITIONS = "person_id,condition_concept_id,condition_start_date,visit_occurrence_id\n"


def read(folder, kinds=None, **tables):
    tables = {"visit_occurrence": VISITS + STAY, "condition_occurrence": CONDITIONS + "7,1,2021-06-01,1\n"} | tables
    for name, text in tables.items():
        if text:
            (folder / f"{name}.csv").write_text(text)
    return read_events(folder, kinds=kinds)


def days(events):
    return dict(zip(events.code, events.time.dt.strftime("%Y-%m-%d"), strict=True))


def test_visit_zero_is_no_visit(tmp_path):
    rows = ["7,1,2011-01-05,0", "7,2,2021-06-01,0", "7,3,2021-06-10,", "8,4,2021-06-02,0", "7,5,2021-06-09,0.0"]
    events = read(tmp_path, condition_occurrence=CONDITIONS + "\n".join(rows))
    events = events[events.code.str.startswith("DIAGNOSIS")]
    assert events.visit_id.isna().all()
    assert list(days(events).values()) == ["2011-01-05", "2021-06-09", "2021-06-10", "2021-06-02", "2021-06-09"]


@pytest.mark.parametrize(
    "end, times, stays",
    [
        ("2021-03-02", ",", 0),
        ("2021-03-02", "2021-03-01 00:00,2021-03-02 00:00", 0),
        ("2021-03-02", "2021-03-01 23:30,", 0),
        ("2021-03-02", "2021-03-01 23:30,2021-03-02 00:30", 0),
        ("2021-03-02", "2021-03-01 08:00,2021-03-02 08:00", 1),
        ("2021-03-03", ",", 1),
    ],
)
def test_an_emergency_visit_is_a_stay_only_if_it_shows_24_hours(tmp_path, end, times, stays):
    events = read(tmp_path, visit_occurrence=VISITS + f"1,7,9203,2021-03-01,{end},32817,{times}\n")
    assert (events.code == "HOSPITAL_ADMISSION").sum() == (events.code == "HOSPITAL_DISCHARGE").sum() == stays


@pytest.mark.parametrize("left_icu, expected", [("2021-06-09", set()), ("2021-06-04", {"ICU_DISCHARGE"})])
def test_an_open_stay_has_no_discharge(tmp_path, left_icu, expected):
    detail = "person_id,visit_occurrence_id,visit_detail_concept_id,visit_detail_start_date,visit_detail_end_date\n"
    events = read(
        tmp_path,
        visit_occurrence=VISITS + STAY.replace("32817", "32220"),
        visit_detail=detail + f"7,1,32037,2021-06-02,{left_icu}\n",
    )
    assert set(events.code) == {"HOSPITAL_ADMISSION", "ICU_ADMISSION", "DIAGNOSIS//OMOP//1", *expected}
    assert any("still open" in remark for remark in events.attrs["remarks"])


def test_stand_in_births_are_unknown(tmp_path):
    births = ["1950,3,14", "1950,0,99", "1900,7,2", "2119,,", "1900,,", "1900,1,1", "0,,", "9999,,", "-1,,", "1800,,"]
    person = "person_id,gender_concept_id,year_of_birth,month_of_birth,day_of_birth\n"
    events = read(tmp_path, person=person + "".join(f"{n},8507,{birth}\n" for n, birth in enumerate(births)))
    born = events.time[events.code == "MEDS_BIRTH"].dt.strftime("%Y-%m-%d")
    assert sorted(born) == ["1900-07-02", "1950-01-01", "1950-03-14", "2119-01-01"]
    assert [count for remark, count in events.attrs["remarks"].items() if "birth" in remark] == [6]


def test_other_clinical_rows_are_input_once_they_are_known(tmp_path):
    columns = "person_id,visit_occurrence_id,{0}_concept_id,{0}_date,value_as_number,value_as_concept_id\n"
    events = read(
        tmp_path,
        "all",
        observation=columns.format("observation")
        + "7,1,10,2021-06-01,,\n7,,11,2020-01-01,20,\n7,,12,2020-01-01,,4188539\n7,1,13,2021-06-01,,4216643\n",
        measurement=columns.format("measurement")
        + "7,1,20,2021-06-02,1.4,\n7,1,21,2021-06-02,,9189\n7,1,22,2021-06-02,,0\n",
        device_exposure="person_id,visit_occurrence_id,device_concept_id,device_exposure_start_date\n7,1,30,2021-06-01\n",
        specimen="person_id,specimen_concept_id,specimen_date\n7,40,2021-06-03\n",
    )
    assert days(events[~events.code.str.match("HOSPITAL|DIAGNOSIS")]) == {
        "OBSERVATION//OMOP//10": "2021-06-09",
        "OBSERVATION//OMOP//11//UNK": "2020-01-01",
        "OBSERVATION//OMOP//12//VALUE//4188539": "2020-01-01",
        "LAB//OMOP//20//UNK": "2021-06-02",
        "LAB//OMOP//21//VALUE//9189": "2021-06-02",
        "LAB//OMOP//22": "2021-06-09",
        "DEVICE//OMOP//30": "2021-06-09",
        "SPECIMEN//OMOP//40": "2021-06-03",
    }
    assert events.attrs["left_out"] == {"observation: says that the patient died": 1}


@pytest.mark.parametrize(
    "table",
    [
        {},
        {"procedure_occurrence": "person_id,procedure_concept_id,procedure_date\n7,1,2021-06-01\n"},
        {"note": "person_id,note_date,note_text\n7,2021-06-01,Well\n"},
    ],
)
def test_no_table_vanishes_for_want_of_visits(tmp_path, table):
    others = {"condition_occurrence": None, "person": "person_id,gender_concept_id,year_of_birth\n7,8507,1950\n"}
    with pytest.raises(InputError, match="lacks the table visit_occurrence"):
        read(tmp_path, "all", visit_occurrence=None, **table, **(others if table else {}))


def test_athenas_vocabulary_is_read_whole(tmp_path):
    names = ['"Lost', "Heart failure", '5" wheel', '"Fresh" plasma']
    events = read(
        tmp_path,
        concept="concept_id\tconcept_name\tvocabulary_id\tconcept_code\n"
        + "".join(f"{n}\t{name}\tICD10CM\tI50.{n}\n" for n, name in enumerate(names, 1)),
        condition_occurrence=CONDITIONS.replace("\n", ",condition_source_concept_id\n")
        + "".join(f"7,9,2021-06-01,1,{n}\n" for n in range(1, 5)),
    )
    assert list(events.code[-4:]) == [f"DIAGNOSIS//ICD//10//I50{n}" for n in range(1, 5)]
