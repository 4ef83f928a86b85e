"""eICU: its clock, its leaks, its patients' splits, and models that pass between it and MIMIC."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import doctorai as dai
from doctorai.cli import main
from doctorai.data.folds import Folds
from doctorai.data.outcomes import outcome_cohort
from doctorai.errors import InputError
from doctorai.sources.formats.eicu.source import icd_codes
from doctorai.sources.ids import STAY

NOON = pd.Timestamp("2000-01-01 12:00")
KINDS = "diagnoses,medications,measurements,other"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def minutes_of(events, visit, code):
    times = events.time[(events.visit_id == visit) & (events.code == code)]
    return sorted((times - NOON) / pd.Timedelta("1min"))


def doctorai(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


@pytest.fixture
def folder(tmp_path):
    return dai.write_example("eicu", tmp_path)


def test_events_are_dated_on_one_clock_when_they_became_known(folder):
    events = dai.read_events(folder, kinds=KINDS)
    expected = {
        ("10", "HOSPITAL_ADMISSION"): [-60],
        ("10", "ICU_ADMISSION"): [0, 2880],
        ("10", "ICU_DISCHARGE"): [1500, 4320],
        ("10", "HOSPITAL_DISCHARGE"): [7200],
        ("10", "LAB//lactate"): [55],
        ("10", "LAB//white_cells"): [2950],
        ("10", "MEDICATION//VANCOMYCIN"): [40],
        ("10", "VITAL//temperature"): [25],
        ("10", "DIAGNOSIS//EICU//neurologic|post-neurosurgery|post craniotomy"): [2925],
        ("11", "MEDICATION//HICL//2810"): [120],
        ("11", "HOSPITAL_DISCHARGE//DIED"): [3100],
        ("20", "MEDICATION//WARFARIN"): [],
    }
    assert {key: minutes_of(events, *key) for key in expected} == expected
    assert list(events.time[events.code == "MEDS_DEATH"]) == [NOON + pd.Timedelta(minutes=3000)]
    ages = (NOON - events.time[events.code == "MEDS_BIRTH"]).dt.days / 365.25
    assert sorted(ages.round(1)) == [58, 89, 90]
    assert sorted(events.code[events.code.str.startswith("HOSPITAL//")]) == ["HOSPITAL//59", *["HOSPITAL//68"] * 2]


def test_each_code_of_a_cell_gets_its_system():
    codes = [code.split("//", 2)[2] for code in icd_codes("E980.2, 965.00, V08, e46, T39.1X, 965.00")]
    assert codes == ["9//E9802", "9//96500", "9//V08", "10//E46", "10//T391X"]
    assert icd_codes("31.1") == ["PROCEDURE//ICD//9//311"]


def test_what_cannot_be_trusted_is_counted(folder):
    edit(folder / "lab.csv", "3.1,mmol/L,55", "28,mg/dL,55\n999,1,sodium,140,,1\n104,1,FiO2,0.4,%,1\n104,1,FiO2,60,%,1")
    edit(folder / "patient.csv", "5000,Alive", "5000,")
    events = dai.read_events(folder, kinds="measurements")
    assert events.attrs["left_out"] == {
        "lab: a result in another unit than MIMIC's": 1,
        "lab: no subject id, or no such row in patient": 1,
    }
    assert sorted(events.numeric_value[events.code == "VITAL//inspired_oxygen"]) == [40, 60]
    assert minutes_of(events, "20", "HOSPITAL_DISCHARGE") == []  # An unknown outcome is no survival
    edit(folder / "patient.csv", "Male,58", "Male,old")
    with pytest.raises(InputError, match="line 5, column 'age': 'old' is not an age"):
        dai.read_events(folder)
    edit(folder / "patient.csv", "-2940", "-2.940")
    with pytest.raises(InputError, match="not a whole number of minutes"):
        dai.read_events(folder)
    (folder / "patient.csv").unlink()
    with pytest.raises(InputError, match="lacks the table patient"):
        dai.read_events(folder)


def invented(n=400, seed=0):
    """Stays, two to a patient, and their measurements. Those who die have a faster pulse and more lactate."""
    rng = np.random.default_rng(seed)
    stays = pd.DataFrame({"id": np.arange(n) + 1, "died": rng.random(n) < 0.3, "sex": rng.choice(["F", "M"], n)})
    stays["minutes"] = rng.integers(2500, 9000, n)
    values = stays.loc[stays.index.repeat(6), ["id", "died"]].assign(drawn=np.tile(np.arange(6) * 200 + 7, n))
    return stays, values.assign(
        pulse=rng.normal(80 + 14 * values.died, 10).round(),
        lactate=rng.lognormal(0.3 + 0.4 * values.died, 0.4).round(1),
        celsius=rng.integers(72, 78, len(values)) / 2,
    )


def save(folder, **tables):
    folder.mkdir()
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(folder / f"{name}.csv.gz", index=False)
    return folder


def as_eicu(folder, stays, values):
    status, unit = np.where(stays.died, "Expired", "Alive"), {"patientunitstayid": values.id}
    patient = {
        "patientunitstayid": stays.id,
        "patienthealthsystemstayid": stays.id,
        "age": 60,
        "ethnicity": "Caucasian",
    }
    patient |= {
        "uniquepid": "002-" + (stays.id // 2).astype(str),
        "gender": stays.sex.map({"F": "Female", "M": "Male"}),
    }
    patient |= {"hospitalid": stays.id % 60, "hospitaladmitoffset": -90, "hospitaldischargestatus": status}
    patient |= {"hospitaldischargeoffset": stays.minutes, "unitdischargeoffset": stays.minutes}
    lab = {"labresultoffset": values.drawn, "labresultrevisedoffset": values.drawn + 40, "labname": "lactate"}
    nurse = {"nursingchartoffset": values.drawn, "nursingchartentryoffset": values.drawn + 40}
    nurse |= {"nursingchartcelltypevallabel": "Temperature", "nursingchartcelltypevalname": "Temperature (C)"}
    return save(
        folder,
        patient=patient,
        lab=unit | lab | {"labresult": values.lactate, "labmeasurenamesystem": "mmol/L"},
        vitalPeriodic=unit | {"observationoffset": values.drawn + 40, "heartrate": values.pulse},
        nurseCharting=unit | nurse | {"nursingchartvalue": values.celsius},
    )


def as_mimic(folder, stays, values):
    def at(minutes):
        return pd.Timestamp("2150-01-01 03:00") + pd.to_timedelta(minutes, "min")

    ids, end = {"subject_id": stays.id, "hadm_id": stays.id}, at(stays.minutes)
    rows = pd.DataFrame({"subject_id": values.id, "hadm_id": values.id, "charttime": at(values.drawn)})
    rows["storetime"] = at(values.drawn + 40)
    pulse, fahrenheit = {"itemid": 220045, "valuenum": values.pulse}, values.celsius * 1.8 + 32
    return save(
        folder,
        patients={"subject_id": stays.id, "gender": stays.sex, "anchor_age": 60, "anchor_year": 2150},
        admissions=ids | {"admittime": at(-90), "dischtime": end, "hospital_expire_flag": stays.died, "race": "WHITE"},
        icustays=ids | {"intime": at(0), "outtime": end},
        labevents=rows.assign(itemid=50813, valuenum=values.lactate),
        chartevents=pd.concat([rows.assign(**pulse), rows.assign(itemid=223761, valuenum=fahrenheit)]),
    )


@pytest.fixture(scope="module")
def eicu(tmp_path_factory):
    return as_eicu(tmp_path_factory.mktemp("invented") / "eicu", *invented())


@pytest.mark.parametrize("trained, other", [(as_eicu, as_mimic), (as_mimic, as_eicu)])
def test_a_model_of_one_database_is_evaluated_on_the_other(tmp_path, trained, other):
    model, new = tmp_path / "model", invented(seed=1)
    data = trained(tmp_path / "data", *invented())
    doctorai("train", data, "--task", "mortality", "--model", "logistic", "--kinds", "measurements", "--out", model)
    doctorai("evaluate", model, other(tmp_path / "other", *new), "--split", "all", "--out", tmp_path / "judged")
    assert json.loads((tmp_path / "judged/metrics.json").read_text())["metrics"]["auroc"] > 0.9
    risks = []
    for data in (tmp_path / "other", trained(tmp_path / "same", *new)):
        table = dai.load_model(model).predict(data)
        risks.append(table.set_index(table.subject_id.str.split("//").str[-1]).probability.sort_index())
    assert len(risks[0]) == 400 and np.corrcoef(*risks)[0, 1] > 0.98  # Only eICU's have a hospital


def test_a_patients_stays_share_a_split_and_a_fold_and_nothing_else(eicu):
    cohort = outcome_cohort(eicu, "mortality", every="6h", split=dai.SplitRule(calibration=0.2))
    about = pd.concat(cohort[name].about.assign(split=name) for name in cohort.task.split_rule.names)
    patient = about.subject_id.astype(str).str.split(STAY).str[0].to_numpy()
    assert about.split.nunique() == 4 and about.groupby(patient).split.nunique().max() == 1
    stay = about.subject_id.astype(str).str.split(STAY).str[1].astype(int)
    assert list(about.hospital.astype(int)) == list(stay % 60)
    folds = Folds.deal(about.subject_id, np.zeros(len(about)), 5).of_rows(about.subject_id)
    assert pd.Series(folds).groupby(patient).nunique().max() == 1
    assert dai.read_events(eicu, kinds="measurements").groupby("subject_id").visit_id.nunique().max() == 1


def test_what_needs_an_order_or_a_date_is_refused(eicu, folder):
    with pytest.raises(InputError, match="order of a patient's hospital stays"):
        outcome_cohort(eicu, "readmission")
    with pytest.raises(InputError, match="shifted"):
        outcome_cohort(eicu, "mortality", split=dai.SplitRule(test_from="2000-01-02"))
    with pytest.raises(InputError, match="next-visit needs the order"):
        dai.next_visit_dls(folder)


def test_the_demos_labels_equal_those_taken_straight_from_it(shared_data):
    units = pd.read_csv(shared_data / "eicu-demo/patient.csv.gz")
    events = dai.read_events(shared_data / "eicu-demo", kinds="medications")
    fatal = events.subject_id[events.code == "HOSPITAL_DISCHARGE//DIED"]
    assert events.subject_id[events.code == "ICU_ADMISSION"].isin(fatal).sum() == 212
    first = units.sort_values(["hospitaladmitoffset", "unitdischargeoffset"], ascending=[False, True])
    first = first.drop_duplicates("patienthealthsystemstayid").set_index("patienthealthsystemstayid")
    minutes = np.minimum(first.unitdischargeoffset, first.hospitaldischargeoffset)
    first = first.assign(minutes=minutes)[minutes >= 30 * 60]
    known = first.dropna(subset="hospitaldischargestatus")
    for task, expected in {
        "mortality": known.hospitaldischargestatus == "Expired",
        "los-3": first.minutes > 4320,
    }.items():
        cohort = outcome_cohort(events, task)
        stays = pd.concat(cohort[name].about.subject_id.astype(str) for name in ("train", "valid", "test"))
        truth = np.concatenate([cohort[name].targets["outcome"].ravel() for name in ("train", "valid", "test")])
        assert dict(zip(stays.str.split(STAY).str[1].astype(int), truth == 1, strict=True)) == expected.to_dict()


def test_what_is_written_afterwards_changes_no_event(shared_data, tmp_path):
    folder, rng = tmp_path / "eicu", np.random.default_rng(0)
    shutil.copytree(shared_data / "eicu-demo", folder, ignore=shutil.ignore_patterns("vital*", "medic*", "past*"))
    before = dai.read_events(folder, kinds="all")
    later = {"patient": "apacheadm|weight$|location|discharge(year|time)", "apachePatientResult": "."}
    for name, pattern in (later | dict.fromkeys(["diagnosis", "treatment"], "upondischarge")).items():
        table = pd.read_csv(folder / f"{name}.csv.gz", dtype=str)
        for column in table.filter(regex=pattern).columns.difference(["admissionweight"]):
            table[column] = rng.permutation(table[column])
        (folder / f"{name}.csv.gz").unlink()
        table.to_csv(folder / f"{name}.csv", index=False)
    assert dai.read_events(folder, kinds="all").equals(before)


def test_the_demo_trains_beside_apache(shared_data, tmp_path, capsys):
    options = "--task mortality --model logistic --compare apache_iva_risk --subgroups hospital"
    doctorai("train", shared_data / "eicu-demo", *options.split(), "--out", tmp_path / "m")
    assert "apache_iva_risk" in capsys.readouterr().out.lower()
    assert not [code for code in dai.load_model(tmp_path / "m").task.layout.known_codes if "APACHE" in code]


def test_temperatures_are_read_in_either_scale(folder):
    unit = pd.read_csv(next(folder.glob("patient*"))).patientunitstayid[0]
    file = next(folder.glob("vital[pP]eriodic*"))
    rows = pd.DataFrame(
        {"patientunitstayid": unit, "observationoffset": [101, 102, 103], "temperature": [38, 104, 986]}
    )
    rows.reindex(columns=pd.read_csv(file).columns).to_csv(file, index=False)
    events = dai.read_events(folder, kinds="measurements")
    found = events[(events.code == "VITAL//temperature") & (events.time > NOON + pd.Timedelta("100min"))]
    assert sorted(found.numeric_value) == pytest.approx([38, 40])
    assert [n for why, n in events.attrs["left_out"].items() if "impossible value of VITAL//temperature" in why] == [1]
