"""Cells as hospital exports spell them."""

import json

import pandas as pd
import pytest

from doctorai import InputError, read_events, read_labels
from doctorai.sources.cells.conventions import Conventions
from doctorai.sources.examples import write_example


def table(**columns):
    return pd.DataFrame({"subject_id": "1", "time": "2020-01-01 08:00", "code": "A"} | columns)


@pytest.mark.parametrize("time", ["1970-01-01 01:00", "1969-12-31 19:00", "1970-01-01 05:30", "1901-01-01"])
def test_an_epoch_in_any_zone_is_a_stand_in_unless_a_birth(time):
    events = read_events(table(time=["2020-01-01 08:00", time, time], code=["A", "VENT", "MEDS_BIRTH"]))
    assert list(events.code) == ["A", "MEDS_BIRTH"]


def test_omops_date_wins_over_a_stand_in_time(tmp_path):
    folder = write_example("omop", tmp_path)
    drugs = pd.DataFrame({"person_id": 1, "drug_concept_id": [5, 6]})
    drugs["drug_exposure_start_date"] = ["2020-01-04", "1970-01-01"]
    drugs.assign(drug_exposure_start_datetime="1970-01-01 01:00").to_csv(folder / "drug_exposure.csv", index=False)
    events = read_events(folder, kinds="medications").query("subject_id == '1'")
    assert list(events.time.dt.strftime("%F %H")) == ["2020-01-04 23", "1970-01-01 01"]


def test_a_list_of_icd_codes_is_several_events():
    others = ["Diabetes, type 2", "250,10", "I10; other"]
    events = read_events(table(subject_id=list("abcde"), code=["I10; E11.9;N18.3", "4280|V58.61", *others]))
    assert list(events.code) == ["I10", "E11.9", "N18.3", "4280", "V58.61", *others]
    assert "".join(events.subject_id) == "aaabbcde" and events.attrs["rows_used"] == 5
    wide = table(dx1=["I10", "J18,I50"], dx2=["E11|E78", ""], subject_id=["a", "b"]).drop(columns="code")
    events = read_events(wide, columns={"code": "dx*"})
    assert list(events.code) == ["I10", "E11", "E78", "J18", "I50"] and "".join(events.subject_id) == "aaabb"


def test_a_value_past_an_assays_limit_is_that_limit_but_no_label():
    events = read_events(table(numeric_value=["<0.25", ">= 500", "≤-2", "1.5"]))
    assert list(events.numeric_value) == [0.25, 500, -2, 1.5] and list(events.attrs["remarks"].values()) == [3]
    with pytest.raises(InputError, match="not a number"):
        read_labels(pd.DataFrame({"subject_id": ["1"], "float_value": [">30"]}))


def test_oracles_timestamps_read():
    events = read_events(table(time=["28-FEB-1991 12.05.00.000000 AM", "01-MAR-1991 02.30.15.500000000 PM"]))
    assert list(events.time) == [pd.Timestamp("1991-02-28 00:05"), pd.Timestamp("1991-03-01 14:30:15.5")]


def test_a_model_is_told_of_subjects_with_no_row_left(tmp_path):
    given = table(subject_id=["7", "07", "b", "c"], time=["2020-01-01"] * 3 + ["1900-01-01"], code=["A", "", "", "A"])
    assert "subjects_left_out" not in read_events(given).attrs
    assert json.loads(read_events(given, conventions=Conventions()).attrs["subjects_left_out"]) == ["b", "c"]
    folder = write_example("mimic3", tmp_path)
    with (folder / "DIAGNOSES_ICD.csv").open("a") as file:
        file.write("3,30,486\n")
    assert json.loads(read_events(folder, conventions=Conventions()).attrs["subjects_left_out"]) == ["3"]
