import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from doctorai.errors import InputError
from doctorai.sources.codes import describe_codes
from doctorai.sources.read import read_events
from doctorai.sources.synthetic.mimic import write_synthetic_mimic
from doctorai.sources.synthetic.patients import synthetic_events


@pytest.fixture(scope="module")
def events():
    return synthetic_events(600, icu=True)


def rows(events):
    events = events.astype(dict.fromkeys(events.select_dtypes("category"), "str")).sort_index(axis=1)
    return events.sort_values(list(events.columns), ignore_index=True)


def times(events, kind):
    return events[events.code.str.startswith(kind)].set_index("visit_id").time


def test_a_seed_decides_the_cohort():
    assert synthetic_events(30, 1, icu=True).equals(synthetic_events(30, 1, icu=True))
    assert not synthetic_events(30, 1, icu=True).equals(synthetic_events(30, 2, icu=True))


def test_stays_are_added_to_the_same_patients(events):
    outside = events[events.visit_id.isna() & ~events.code.str.match("RACE|MEDS_DEATH")]
    pd.testing.assert_frame_equal(rows(outside[["subject_id", "time", "code"]]), rows(synthetic_events(600)))


def test_every_diagnosis_is_a_real_code(events):
    assert all(describe_codes(code for code in events.code.cat.categories if code.startswith("DIAGNOSIS")))


def test_stays_are_in_order_and_nothing_is_measured_after_death(events):
    kinds = ["HOSPITAL_ADMISSION", "ICU_ADMISSION", "ICU_DISCHARGE", "HOSPITAL_DISCHARGE"]
    stays = pd.concat([times(events, kind) for kind in kinds], axis=1)
    assert stays.notna().all(axis=None) and (np.diff(stays.to_numpy(), axis=1) >= np.timedelta64(0)).all()
    deaths = events[events.code == "MEDS_DEATH"].set_index("subject_id").time
    last = events[~events.code.str.startswith("MEDICATION")].groupby("subject_id").time.max()
    assert deaths.index.is_unique and (last[deaths.index] == deaths).all()


def test_series_and_notes_carry_separate_signals(events):
    died = events[events.code.str.startswith("HOSPITAL_DISCHARGE")].set_index("visit_id").code.str.endswith("DIED")
    lactate = events[events.code == "LAB//lactate"].groupby("visit_id").numeric_value.mean()
    notes = events[events.code.isin(["NOTE//Nursing", "NOTE//Physician"])]
    running = notes.text_value.str.count("Started|Remains").groupby(notes.visit_id).mean()
    stays = pd.concat({"died": died, "lactate": lactate, "running": running}, axis=1).dropna()
    assert min(roc_auc_score(stays.died.astype(bool), stays[name]) for name in ("lactate", "running")) > 0.65
    assert abs(stays.lactate.corr(stays.running)) < 0.1


@pytest.mark.parametrize("patients", [1, 60])
def test_the_mimic_folder_reads_back_as_the_same_events(tmp_path, patients):
    folder = write_synthetic_mimic(tmp_path / "mimic", patients, seed=3)
    read = read_events(folder, kinds="diagnoses,medications,measurements,notes")
    made = synthetic_events(patients, seed=3, icu=True)
    made = made[made.visit_id.notna() | ~made.code.str.startswith("DIAGNOSIS")]
    pd.testing.assert_frame_equal(rows(read), rows(made))
    assert read.attrs["left_out"] == {}


def test_a_folder_with_files_is_not_replaced(tmp_path):
    (tmp_path / "ADMISSIONS.csv").write_text("mine")
    with pytest.raises(InputError, match="cannot be written"):
        write_synthetic_mimic(tmp_path, 5)
    assert (tmp_path / "ADMISSIONS.csv").read_text() == "mine"
