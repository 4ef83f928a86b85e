"""UCI, DE-SynPUF, and the checksums of downloads."""

import hashlib
from dataclasses import replace

import pandas as pd
import pytest

from doctorai import InputError, read_events
from doctorai.sources.download import DOWNLOADS, Download, download
from doctorai.sources.examples import write_example

STAY = {"encounter_id": 1, "patient_nbr": 1, "diag_1": "428", "diag_2": "?", "diag_3": "?", "readmitted": "<30"}
STAY |= {"age": "[70-80)", "weight": "[75-100)", "payer_code": "MC", "medical_specialty": "Cardiology"}
STAY |= {"admission_type_id": 1, "admission_source_id": 99, "discharge_disposition_id": 3, "insulin": "Up"}
STAY |= {"change": "Ch", "diabetesMed": "Yes"}


def uci(folder, kinds="all", **changes):
    pd.DataFrame([STAY | changes]).to_csv(folder / "diabetic_data.csv", index=False)
    return read_events(folder, kinds=kinds)


def test_uci_reads_all_that_is_known_of_a_stay(tmp_path):
    usual = {"HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE"}
    assert set(uci(tmp_path, None).code) == usual | {"DIAGNOSIS//ICD//9//428"}
    assert set(uci(tmp_path, "other").code) - usual == {
        *("AGE//[70-80)", "WEIGHT//[75-100)", "PAYER//MC", "SPECIALTY//Cardiology", "DOSE//insulin//UP"),
        *("ADMISSION_TYPE//EMERGENCY", "ADMITTED_FROM//99", "DISCHARGED_TO//SKILLED NURSING FACILITY"),
        *("DIABETES_DRUGS_CHANGED//Ch", "DIABETES_DRUGS_PRESCRIBED//Yes"),
    }


def test_uci_lists_what_leaks(tmp_path):
    assert uci(tmp_path).attrs["unread"] == {"diabetic_data [readmitted]": "known to leak the future"}


@pytest.mark.parametrize("expired", [11, 19, 20, 21])
def test_uci_gives_a_death_the_inputs_of_a_discharge_home(tmp_path, expired):
    home, died = (set(uci(tmp_path, discharge_disposition_id=each).code) for each in (1, expired))
    assert home ^ died <= {"HOSPITAL_DISCHARGE", "HOSPITAL_DISCHARGE//DIED"}


def test_desynpuf_reads_every_column_of_codes(tmp_path):
    claim = {"DESYNPUF_ID": "A", "CLM_THRU_DT": "20090418", "ICD9_DGNS_CD_1": "4280"}
    for number, (name, codes) in enumerate(
        {
            "Inpatient": {"ADMTNG_ICD9_DGNS_CD": "7866", "ICD9_PRCDR_CD_6": "0066", "CLM_ADMSN_DT": "20090412"},
            "Outpatient": {"ADMTNG_ICD9_DGNS_CD": "V5883", "HCPCS_CD_45": "00100"},
            "Carrier": {"LINE_ICD9_DGNS_CD_13": "0389", "HCPCS_CD_13": "G0008"},
        }.items()
    ):
        file = tmp_path / f"DE1_0_2008_to_2010_{name}_Claims_Sample_1.csv"
        pd.DataFrame([claim | codes | {"CLM_ID": number + 1}]).to_csv(file, index=False)
    events = read_events(tmp_path, kinds="all")
    events = events[~events.code.str.startswith("HOSPITAL")]
    assert set(events.code) == {
        *(f"DIAGNOSIS//ICD//9//{code}" for code in ("4280", "7866", "V5883", "0389")),
        *("PROCEDURE//ICD//9//0066", "PROCEDURE//HCPCS//00100", "PROCEDURE//HCPCS//G0008"),
    }
    assert set(events.time.dt.strftime("%F")) == {"2009-04-18"}


def test_desynpuf_reads_as_many_drugs_as_a_sample_has(tmp_path):
    write_example("desynpuf", tmp_path)
    drugs = {"DESYNPUF_ID": "000A", "SRVC_DT": "20090418", "PROD_SRVC_ID": [f"{n:011}" for n in range(270_000)]}
    pd.DataFrame(drugs).to_csv(tmp_path / "DE1_0_2008_to_2010_Prescription_Drug_Events_Sample_1.csv", index=False)
    codes = read_events(tmp_path, kinds="medications").code.cat.categories
    assert codes.str.fullmatch(r"MEDICATION//NDC//\d{11}").sum() == 270_000


@pytest.mark.parametrize("published", [True, False])
def test_a_download_must_match_its_checksum(tmp_path, monkeypatch, published):
    file = write_example("uci", tmp_path) / "diabetic_data.csv"
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    (file.parent / "SHA256SUMS.txt").write_text(f"{'0' * 64} other.csv\n{digest} {file.name}\n")
    sums = {"sums_file": "SHA256SUMS.txt"} if published else {"sums": {file.name: digest}}
    monkeypatch.setitem(DOWNLOADS, "uci", Download("uci", f"{file.parent.as_uri()}/", (file.name,), "", **sums))
    assert [each.name for each in download("uci", tmp_path / "whole").iterdir()] == [file.name]
    file.write_text(file.read_text().replace("428", "427"))
    with pytest.raises(InputError, match="does not match its checksum"):
        download("uci", tmp_path / "damaged")
    assert not list((tmp_path / "damaged").iterdir())


def test_a_page_in_place_of_the_checksums_is_refused(tmp_path, monkeypatch):
    folder = write_example("uci", tmp_path)
    (folder / "SHA256SUMS.txt").write_text("<html>")
    local = {"address": f"{folder.as_uri()}/", "files": ("diabetic_data.csv",), "sums_file": "SHA256SUMS.txt"}
    monkeypatch.setitem(DOWNLOADS, "uci", replace(DOWNLOADS["uci"], **local))
    with pytest.raises(InputError, match="lists none of the files"):
        download("uci", tmp_path / "kept")


def test_every_download_but_ucis_has_checksums():
    unchecked = [name for name, each in DOWNLOADS.items() if not each.sums_file and {*each.files} - {*each.sums}]
    assert unchecked == ["uci", "physionet2019"]
