"""What notes must not put into a model or its shared results, and what a report says of its run."""

import json

import numpy as np
import pandas as pd
import pytest

import doctorai as dai
from doctorai.data.entities.identifiers import identifies
from doctorai.data.notes import IDENTIFYING_ENTITIES

IDS = [f"p{i}" for i in range(200)]
LABELS = pd.DataFrame(
    {"subject_id": IDS, "prediction_time": "2023-01-02 09:13", "boolean_value": np.arange(200) % 2 == 0}
)


def rows(ids, code, text=None, time=None):
    return pd.DataFrame({"subject_id": ids, "time": time, "code": code, "text_value": text})


def notes(ids, text):
    return rows(ids, "NOTE//nursing", text, "2023-01-01 09:13")


@pytest.mark.parametrize("reads_notes", [True, False])
def test_an_undated_note_is_no_input(reads_notes):
    facts = [rows(IDS[:90], "GENDER//F", "Female"), rows(IDS[:80], "SMOKER"), rows(IDS[80:85], "SMOKER", "A pipe")]
    undated = [rows(IDS[::2], "NOTE//addendum", "Bled."), rows(IDS[::2], "LETTER", "Bled."), rows(IDS[::2], "NOTE//x")]
    events = pd.concat([notes(IDS, "On heparin."), *facts, *undated])
    layout = dai.outcome_dls(events, LABELS, notes=reads_notes).task.layout
    assert sorted(layout.flags) == ["GENDER//F", "SMOKER"] and layout.codes == ["NOTE//nursing"]


def test_which_entities_identify():
    kinds = "PER NO_PER PERSON PATIENT DOCTOR STAFF HCW FIRSTNAME last_name ID IDNUM MEDICALRECORD PHONE PHONE_NUMBER"
    kinds += " TELEPHONENUM STREET_ADDRESS ZIPCODE EMAIL DATE DATE_OF_BIRTH"
    words = ["a@b.org", "617-555-0100", "3/4/2021", "2021-03-04", "4 march 2021", "12 elm st", "dr. lee"]
    assert all(map(identifies, [f"{kind}//x" for kind in kinds.split()] + [f"MISC//{each}" for each in words]))
    kept = ["DRUG_NAME//x", "CONCEPT_ID//22298006", "C0012345", "LOC//kenya", "DOSAGE//5/10/20", "FREQUENCY//per day"]
    assert not any(map(identifies, [*kept, "SIGN_SYMPTOM//fever", "DURATION//for 7 days", "PERSONAL_BACKGROUND//x"]))


def test_nobody_is_named_in_a_model_or_its_results(tmp_path):
    def tag(text):
        return [("PER", "John Smith")] * 20 + [("PROBLEM", text)]

    events = pd.concat([notes(IDS, "fever"), notes(IDS[:10], "kuru")])
    dls = dai.outcome_dls(events, LABELS, notes=tag)
    assert dls.task.layout.entities == ["PROBLEM//fever", "PROBLEM//kuru"]
    assert dls.cohort.left_out[IDENTIFYING_ENTITIES] == 20 * 210
    dai.train(dai.save_cohort(dls.cohort, tmp_path / "cohort"), tmp_path / "model", model="logistic", log=len)
    texts = {path.name: path.read_bytes() for path in (tmp_path / "model").rglob("*.*")}
    assert not any(b"john smith" in text for text in texts.values())
    assert [name for name, text in texts.items() if b"kuru" in text] == ["model.json"]
    assert b"fever" in texts["metrics.json"] and b"fever" in texts["report.html"]


def test_a_report_names_no_file_and_claims_no_validation(tmp_path):
    LABELS.assign(split=["train"] * 140 + ["test"] * 60).to_csv(labels := tmp_path / "st_marys.csv", index=False)
    events, out = pd.concat([notes(IDS, "On heparin."), notes(IDS[::3], "On aspirin.")]), tmp_path / "model"
    said = dai.train(events, out, labels=labels, model="logistic", log=len).text()
    page = (out / "report.html").read_text("utf-8")
    assert not any(b"st_marys" in path.read_bytes() for path in [out / "report.html", *out.glob("report-files/*")])
    assert json.loads((out / "metrics.json").read_text())["settings"]["labels"] == "st_marys.csv"
    assert "no validation patients" in said and page.count("no validation patients") == 2
    assert "Validation patients decided" not in page and "chosen for the best" not in page
