"""Every row, file and column of a known source is used or listed, however the download is stored or spoiled."""

import csv
import gzip
import json
import random
import shutil

import pandas as pd
import pytest

from doctorai.errors import InputError
from doctorai.sources.cells.conventions import Conventions
from doctorai.sources.examples import write_example
from doctorai.sources.ids import STAY
from doctorai.sources.read import SOURCES, available_kinds, kinds_among, read_events

SUBJECTS = {"subject_id", "person_id", "patient", "patient_nbr", "desynpuf_id", "recordid", "uniquepid"}
VISITS = {"hadm_id", "visit_occurrence_id", "encounter", "encounter_id", "clm_id"}
VISITS |= {"patientunitstayid", "patienthealthsystemstayid"}
OF_TABLES = [source for source in SOURCES if source != "fhir"]
WITH_IDS = [source for source in OF_TABLES if source != "physionet2019"]  # Its files have no column of ids
TABULAR = [source for source in WITH_IDS if source != "physionet2012"]


def tables_in(folder):
    return sorted(file for file in folder.rglob("*") if file.suffix in (".csv", ".txt", ".psv") and file.is_file())


def load(file):
    header, *rows = csv.reader(file.read_text().splitlines(), delimiter="|" if file.suffix == ".psv" else ",")
    return header, rows


def save(file, header, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="") as stream:
        writer = csv.writer(stream, delimiter="|" if file.suffix == ".psv" else ",", lineterminator="\n")
        writer.writerows([header, *rows])


def id_columns(file, header, names):
    own = {"patients": SUBJECTS, "encounters": VISITS}.get(file.stem, set()) & names
    return [place for place, name in enumerate(header) if name.lower() in names or (name == "Id" and own)]


def generated(source, folder, copies=4):
    "The source's example, with its patients repeated under new ids."
    folder = write_example(source, folder)
    numbers = {}
    for file in tables_in(folder):
        header, rows = load(file)
        places = id_columns(file, header, SUBJECTS | VISITS)
        if file.parent.name == "set-a":
            file.unlink()
            for copy in range(copies):
                save(file.with_stem(str(1000 * copy + 1000)), header, rows)
        elif places:
            renamed = [
                [
                    str(1000 * copy + 1000 + numbers.setdefault(cell, len(numbers))) if place in places else cell
                    for place, cell in enumerate(row)
                ]
                for copy in range(copies)
                for row in rows
            ]
            save(file, header, renamed)
    return folder


def listed(events):
    return {name.rpartition("/")[2] for name in events.attrs["unread"]}


def assert_conserved(folder, events):
    read = [file for file in tables_in(folder) if file.name not in listed(events)]
    assert events.attrs["rows_read"] == sum(any(row) for file in read for row in load(file)[1])
    assert events.attrs["rows_read"] == events.attrs["rows_used"] + sum(events.attrs["left_out"].values())


def plain(events):
    "Events as sorted text, with ids as numbers."
    events = events.astype(str).fillna("")
    for name in ("subject_id", "visit_id"):
        events[name] = events[name].map(
            lambda id_: str(int(float(id_))) if id_[:1].isdigit() and STAY not in id_ else id_
        )
    return sorted(map(tuple, events.to_numpy()))


def write(folder, **tables):
    for name, rows in tables.items():
        file = folder / f"{name.replace('__', '/')}.csv"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(line.strip() for line in rows.strip().splitlines()) + "\n")
    return folder


def times_of(events, code):
    return [str(time)[:16] for time in events.time[events.code == code]]


@pytest.mark.parametrize("source", OF_TABLES)
def test_rows_add_up_whatever_is_spoiled(tmp_path, source):
    clean, chance, read = generated(source, tmp_path), random.Random(source), 0
    for kinds in [None, "all", *available_kinds(clean)]:
        assert_conserved(clean, read_events(clean, kinds=kinds))
    for trial in range(6):
        folder = shutil.copytree(clean, tmp_path / str(trial))
        for file in tables_in(folder):
            header, rows = load(file)
            for row in chance.sample(rows, min(2, len(rows))) if file.stem != "subject_splits" else []:
                place = chance.randrange(header[0] == "Time", len(row))
                far = ["9999-12-31"] * ("-" in row[place][4:5])
                row[place] = chance.choice(["", "NA", "NULL", chance.choice(rows)[place], *far])
            save(file, header, rows + rows[:1])
        if trial % 2:
            chance.choice(tables_in(folder)).unlink()
        (folder / "wards.csv").write_text("ward,beds\nA,3\n")
        try:
            events = read_events(folder, source=source, kinds="all")
        except InputError:
            continue
        assert_conserved(folder, events)
        assert "wards.csv" in listed(events)
        read += 1
    assert read >= 3


@pytest.mark.parametrize("seed", range(12))
def test_fhir_resources_add_up_whatever_is_spoiled(tmp_path, seed):
    folder, chance, given = write_example("fhir", tmp_path), random.Random(seed), 0
    for file in sorted(folder.iterdir()):
        resources = [json.loads(line) for line in file.read_text().splitlines()]
        for resource in resources[1:]:
            emptied = {chance.choice(sorted(resource.keys() - {"resourceType", "id"})): None}
            resource |= chance.choice([emptied, emptied, {"status": "entered-in-error"}, {"resourceType": "Claim"}])
        resources += [resources[0], {"count": 3}]
        file.write_text("\n\n".join(map(json.dumps, resources)))
        given += len(resources)
    (folder / "wards.csv").write_text("ward,beds\nA,3\n")
    (folder / "manifest.json").write_text('{"output": [{"type": "Patient"}]}')
    for kinds in [None, "all", *available_kinds(folder)]:
        events = read_events(folder, kinds=kinds)
        assert given == events.attrs["rows_read"] == events.attrs["rows_used"] + sum(events.attrs["left_out"].values())
        assert {"wards.csv", "manifest.json"} <= listed(events) and events.attrs["rows_used"] <= len(events)


@pytest.mark.parametrize("source", WITH_IDS)
def test_respelt_ids_and_missing_values_change_nothing(tmp_path, source):
    folder, chance = generated(source, tmp_path), random.Random(source)
    expected = plain(read_events(folder, kinds="all"))
    for file in tables_in(folder):
        header, rows = load(file)
        for row in rows:
            for place in id_columns(file, header, SUBJECTS | VISITS):
                short = f"{row[place][0]}e+03" if row[place].endswith("000") else row[place]
                row[place] = chance.choice([f"00{row[place]}", f"{row[place]}.0", short])
            row[:] = [cell or chance.choice(["NA", "NULL", "\\N", "."]) for cell in row]
        save(file, header, rows)
    assert plain(read_events(folder, kinds="all")) == expected


@pytest.mark.parametrize("source", OF_TABLES)
def test_a_patient_reads_alone_as_among_others(tmp_path, source):
    folder = generated(source, tmp_path)
    events = read_events(folder, kinds="all")
    subject = events.subject_id.value_counts().index[0].partition(STAY)[0]
    for file in tables_in(folder):
        header, rows = load(file)
        if (file.parent.name == "set-a" or file.suffix == ".psv") and file.stem != subject:
            file.unlink()
        for place in id_columns(file, header, SUBJECTS):
            save(file, header, [row for row in rows if row[place] == subject])
    alone = read_events(folder, kinds="all", conventions=Conventions.of(events))
    assert plain(alone) == plain(events[events.subject_id.str.split(STAY).str[0] == subject])


@pytest.mark.parametrize("source", TABULAR)
def test_an_id_that_a_spreadsheet_rounded_is_refused(tmp_path, source):
    folder = generated(source, tmp_path)
    for file in tables_in(folder):
        header, rows = load(file)
        for place in id_columns(file, header, SUBJECTS):
            rows[0][place] = "3.58991E+18"
        save(file, header, rows)
    with pytest.raises(InputError, match="rounded"):
        read_events(folder)


SHARDS = [
    "{t}_{n}",
    "{t}/data_{n}",
    "{t}/part.{n}",
    "{t}/year=201{n}/part-0",
    "{t}_00000000000{n}",
    "{t}.csv/part-0{n}-ab",
]


@pytest.mark.parametrize("spelling", SHARDS)
@pytest.mark.parametrize("source", ["mimic4", "omop", "desynpuf"])
def test_shards_read_as_the_whole_table(tmp_path, source, spelling):
    folder = generated(source, tmp_path)
    whole = read_events(folder, kinds="all")
    for file in tables_in(folder):
        header, rows = load(file)
        file.unlink()
        for n in range(2):
            save(file.parent / f"{spelling.format(t=file.stem, n=n)}.csv", header, rows[n::2])
    sharded = read_events(folder, kinds="all")
    assert plain(sharded) == plain(whole) and sharded.attrs["rows_read"] == whole.attrs["rows_read"]


def test_what_is_not_read_is_listed(tmp_path):
    folder = write_example("mimic4", tmp_path)
    (folder / "hosp/patients.csv.gz").write_bytes(gzip.compress((folder / "hosp/patients.csv").read_bytes()))
    write(folder, hosp__services="subject_id\n1", hosp__icustays="subject_id,hadm_id,intime,outtime,los\n1,10,,,2")
    attrs = read_events(folder).attrs
    assert attrs["unread"] == {
        "patients.csv.gz": "named like a file that is read in its place",
        "services.csv": "not among the tables that are taken from MIMIC-IV",
        "labevents.csv": "holds labs or measurements, which --kinds did not choose",
        "icustays [los]": "columns that give none of the events chosen",
    }
    assert (attrs["rows_read"], attrs["rows_used"], attrs["left_out"]) == (9, 8, {"icustays: no time": 1})
    unread = read_events(write_example("uci", tmp_path)).attrs["unread"]
    assert any("insulin" in name and "diag_1" not in name for name in unread)
    unread = read_events(write_example("physionet2012", tmp_path)).attrs["unread"]
    assert unread == {"outcomes [SAPS-I, SOFA, Survival]": "known to leak the future"}


def test_a_table_beside_a_numbered_one_is_refused(tmp_path):
    folder = write_example("omop", tmp_path)
    shutil.copy(folder / "condition_occurrence.csv", folder / "condition_occurrence_2.csv")
    with pytest.raises(InputError, match="parts of one table"):
        read_events(folder)


def test_every_sheet_of_a_table_is_read(tmp_path):
    folder = write_example("mimic4", tmp_path)
    expected, file = plain(read_events(folder)), folder / "hosp/diagnoses_icd.csv"
    table = pd.read_csv(file, dtype=str)
    with pd.ExcelWriter(file.with_suffix(".xlsx")) as workbook:
        table[:1].to_excel(workbook, sheet_name="one", index=False)
        table[1:].to_excel(workbook, sheet_name="two", index=False)
    file.unlink()
    assert plain(read_events(folder)) == expected


def test_a_table_that_lacks_its_join_never_vanishes(tmp_path):
    folder = write_example("mimic3", tmp_path)
    (folder / "ADMISSIONS.csv").unlink()
    rows = "1,10,2150-01-02,Discharge summary,a\n1,10,2150-01-02,ECG,b"
    write(folder, NOTEEVENTS=f"subject_id,hadm_id,chartdate,category,text\n{rows}")
    with pytest.raises(InputError, match="lacks the table admissions"):
        read_events(folder, kinds=kinds_among(folder, ["diagnoses", "measurements"]))
    notes = read_events(folder, kinds="notes")
    assert list(notes.text_value.dropna()) == ["b"] and sum(notes.attrs["left_out"].values()) == 1


def test_an_open_stay_has_no_discharge_and_no_billing_codes(tmp_path):
    folder = write_example("mimic4", tmp_path)
    file = folder / "hosp/admissions.csv"
    file.write_text(file.read_text().replace("2153-06-04 13:00:00", "9999-12-31 00:00:00"))
    events = read_events(folder)
    assert list(events.code[events.visit_id == "11"]) == ["HOSPITAL_ADMISSION"]
    assert sum(events.attrs["left_out"].values()) == 1 and "stand-in" in "".join(events.attrs["remarks"])


def test_zones_are_on_all_tables_or_none(tmp_path):
    folder = write_example("mimic4", tmp_path)
    assert read_events(folder).attrs["zoned"] is False
    file = folder / "hosp/admissions.csv"
    file.write_text(file.read_text().replace(":00,", ":00-05:00,"))
    assert read_events(folder).attrs["zoned"] is True
    with pytest.raises(InputError, match="zone"):
        read_events(folder, kinds="labs")
    assert read_events(write_example("synthea", tmp_path)).attrs.get("zoned") is None


def test_mimic_is_shifted_and_gives_its_real_years_and_labels(tmp_path):
    folder = write(write_example("mimic4", tmp_path), hosp__d_labitems="itemid,label\n50912,Creatinine\n1,Other")
    events = read_events(folder, kinds="labs")
    assert events.attrs["shifted"] and events.attrs["descriptions"] == {"LAB//50912//mg/dL": "Creatinine"}
    assert times_of(events, "ANCHOR_YEAR_GROUP//2008 - 2010") == ["2150-01-01 00:00"]
    assert read_events(write_example("mimic3", tmp_path)).attrs["shifted"]


def test_omop_visit_0_is_no_visit(tmp_path):
    folder = write_example("omop", tmp_path)
    file = folder / "condition_occurrence.csv"
    file.write_text(file.read_text().replace(",7,", ",0,"))
    events = read_events(folder)
    assert events.visit_id[events.code == "DIAGNOSIS//OMOP//320128"].isna().tolist() == [True]


def test_synthea_systems_descriptions_and_answers(tmp_path):
    folder = write(
        write_example("synthea", tmp_path),
        conditions="""START,PATIENT,ENCOUNTER,SYSTEM,CODE,DESCRIPTION
            2020-01-01,a1,e1,ICD10,K02.9,Caries
            2020-01-01,a1,e1,http://snomed.info/sct,88805009,Heart failure""",
        procedures="START,PATIENT,ENCOUNTER,SYSTEM,CODE\n2020-01-01,a1,e1,http://www.ada.org/cdt,D1110",
        observations="""DATE,PATIENT,ENCOUNTER,CODE,VALUE,TYPE
            2020-03-09T09:00:00Z,a1,e2,72166-2,Never smoked,text
            2020-03-09T09:00:00Z,a1,e2,69453-9,Stroke,text""",
    )
    events = read_events(folder, kinds="all")
    assert set(events.code[events.code.str.match("DIAG|PROC|OBS")]) == {
        "DIAGNOSIS//ICD//10//K029",
        "DIAGNOSIS//SNOMED//88805009",
        "PROCEDURE//CDT//D1110",
        "OBSERVATION//LOINC//72166-2//Never smoked",
    }
    assert events.attrs["descriptions"] == {"DIAGNOSIS//SNOMED//88805009": "Heart failure"}
    assert events.attrs["left_out"] == {"encounters: not a hospital stay": 1, "observations: a cause of death": 1}


def test_physionet_counts_blank_parameters(tmp_path):
    file = write_example("physionet2012", tmp_path) / "set-a/100001.txt"
    file.write_text(file.read_text().replace("Age,60", "Age,-1") + "26:00,,1.9\n")
    assert read_events(tmp_path / "physionet2012").attrs["left_out"] == {
        "records: a value of -1, for unknown": 2,
        "records: a blank parameter": 1,
    }


@pytest.mark.parametrize("kinds", [None, "diagnoses,measurements", "diagnoses,measurements,other", "all"])
def test_meds_made_from_omop(tmp_path, kinds):
    write(
        tmp_path,
        metadata__codes="code,description\nSNOMED/111,Asthma\nSNOMED/999,Unused",
        data__0="""subject_id,time,code,numeric_value,visit_id,end
            1,1950-03-01 00:00,SNOMED/184099003,,,
            1,1950-03-01 00:00,Gender/F,,,
            1,1950-03-01 00:00,Race/5,,,
            1,2020-01-01 08:00,Visit/IP,,5,2020-01-04 11:00
            1,2020-01-01 08:00,SNOMED/111,,5,
            1,2020-01-01 08:00,ICD10CM/I50.9,,5,
            1,2020-01-01 09:00,LOINC/1-1,7,5,
            1,2020-02-01 08:00,Visit/IP,,6,9999-12-31
            1,2020-02-01 08:00,SNOMED/222,,6,
            1,1900-01-01 00:00,Device/7,,,
            1,2020-03-01 00:00,SNOMED/419620001,,,""",
    )
    events = read_events(tmp_path, kinds=kinds)
    assert {code: times_of(events, code) for code in events.code} == {
        "MEDS_BIRTH": ["1950-03-01 00:00"],
        "GENDER//F": ["NaT"],
        "RACE//WHITE": ["NaT"],
        "Visit/IP": ["2020-01-01 08:00", "2020-02-01 08:00"],
        "HOSPITAL_ADMISSION": ["2020-01-01 08:00", "2020-02-01 08:00"],
        "HOSPITAL_DISCHARGE": ["2020-01-04 11:00"],
        "SNOMED/111": ["2020-01-04 11:00"],
        "ICD10CM/I50.9": ["2020-01-04 11:00"],
        "MEDS_DEATH": ["2020-03-01 23:59"],
    } | ({"LOINC/1-1": ["2020-01-01 09:00"]} if kinds else {})
    assert events.attrs["rows_used"] == len(events) - 3 and events.attrs["descriptions"] == {"SNOMED/111": "Asthma"}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("lab", ["LAB//50912//mg/dL", "LAB//RESULT//50912//mg/dL"])
def test_one_patient_of_mimics_meds(tmp_path, lab, named):
    write(
        tmp_path,
        metadata__subject_splits="subject_id,split\n1,train",
        data__0=f"""subject_id,time,code,numeric_value,hadm_id
            1,2150-01-01 08:00,DRG//HCFA//871,,10
            1,2150-01-01 08:00,RACE//WHITE,,10
            1,2150-01-01 09:00,LAB//SPECIMEN_COLLECTED//50912//STAT,,10
            1,2150-01-02 00:00,{lab},1.4,10
            1,2150-01-02 07:00,INFUSION_START//221906,0.1,10
            1,2150-01-05 09:00,TRANSFER_TO//discharge//UNK,,10
            1,2150-01-05 12:00,HOSPITAL_DISCHARGE//HOME,,10""",
    )
    if named:
        (tmp_path / "metadata/dataset.json").write_text(json.dumps({"dataset_name": "MIMIC-IV"}))
    events = read_events(tmp_path, kinds="measurements,other")
    assert dict(zip(events.code, events.time.astype(str).str[:16].fillna(""), strict=True)) == {
        "RACE//WHITE": "",
        "LAB//creatinine": "2150-01-02 00:00",
        "INFUSION_START//221906": "2150-01-02 07:00",
        **dict.fromkeys(
            ["DRG//HCFA//871", "TRANSFER_TO//discharge//UNK", "HOSPITAL_DISCHARGE//HOME"], "2150-01-05 12:00"
        ),
    }
    assert len(events) == 6 and events.attrs["shifted"]


def test_a_patient_of_meds_may_lack_a_kind_that_a_model_reads(tmp_path):
    folder = write_example("meds", tmp_path)
    with pytest.raises(InputError, match="has no medications"):
        read_events(folder, kinds="diagnoses,medications")
    events = read_events(folder, kinds="diagnoses,medications", conventions=Conventions.of(read_events(folder)))
    assert plain(events) == plain(read_events(folder)) and events.attrs["kinds"] == ["diagnoses", "medications"]


def test_meds_shards_take_their_splits_from_their_folders(tmp_path):
    row = "subject_id,time,code,numeric_value\n{},2021-03-01 08:00,HR,70"
    write(tmp_path, train__0=row.format(1), tuning__0=row.format(2), held_out__0=row.format(3))
    events = read_events(tmp_path, source="meds")
    assert dict(zip(events.subject_id, events.split, strict=True)) == {"1": "train", "2": "valid", "3": "test"}
    with pytest.raises(InputError, match="'1' is in both"):
        read_events(write(tmp_path, held_out__1=row.format(1)), source="meds")
    with pytest.raises(InputError, match="lacks the table data"):
        read_events(write(tmp_path / "other", metadata__codes="code\nHR"))


def test_mimics_own_units_stay(tmp_path):
    rows = "".join(f"1,10,5,2150-01-01 09:00,,{unit}\n" for unit in ("N/A", ".", "NA"))
    folder = write_example("mimic4", tmp_path)
    write(folder, hosp__labevents=f"subject_id,hadm_id,itemid,charttime,valuenum,valueuom\n{rows}")
    assert {"LAB//5//N/A", "LAB//5//.", "LAB//5//UNK"} <= set(read_events(folder, kinds="labs").code)


@pytest.mark.parametrize("name", ["mimic3-demo", "mimic4-demo", "mimic4-demo-omop", "synthea-100", "eicu-demo"])
def test_the_open_data_adds_up(shared_data, name):
    events = read_events(shared_data / name)
    files = [file for file in (shared_data / name).rglob("*.csv*") if file.name not in listed(events)]
    assert events.attrs["rows_read"] == sum(len(pd.read_csv(file, dtype=str)) for file in files)
    assert events.attrs["rows_read"] == events.attrs["rows_used"] + sum(events.attrs["left_out"].values())


def meds_folder(folder, rows, columns):
    for name in ("data", "metadata"):
        (folder / name).mkdir()
    pd.DataFrame(rows, columns=columns.split()).to_parquet(folder / "data/0.parquet")
    (folder / "metadata/dataset.json").write_text("{}")
    return folder


def test_meds_is_known_by_its_dataset_json(tmp_path):
    rows = [(1, "2020-01-01 08:00", "DIAGNOSIS//ICD//9//4280", 7), (1, "2020-01-05 12:00", "HOSPITAL_DISCHARGE", 7)]
    folder = meds_folder(tmp_path, rows, "subject_id time code hadm_id")
    assert available_kinds(folder) == ["diagnoses"]
    assert set(read_events(folder).time) == {pd.Timestamp("2020-01-05 12:00")}


def test_inpatient_visits_in_meds_are_stays(tmp_path):
    rows = [
        (1, "2020-01-01 08:00", "Visit/IP", 7, "2020-01-05 12:00", "visit"),
        (1, "2020-01-02 08:00", "Visit/IP", 7, "2020-01-03 12:00", "visit_detail"),
        (1, "2020-01-01 09:00", "ICD10CM/I50.9", 7, None, "condition"),
        (1, "2020-02-01 08:00", "Visit/OP", 8, "2020-02-01 09:00", "visit"),
        (1, "2020-03-01 08:00", "Visit/ERIP", 9, "2020-03-02 03:00", "visit"),
        (1, "2020-03-02 00:00", "SNOMED/419620001", None, None, "death"),
        (2, "2020-04-01 08:00", "Visit/IP", 10, None, "visit"),
    ]
    events = read_events(meds_folder(tmp_path, rows, "subject_id time code visit_id end table"))
    stays = events[events.code.str.startswith("HOSPITAL")].sort_values("time")
    assert list(zip(stays.code, stays.time.dt.strftime("%m-%d %H"), strict=True)) == [
        ("HOSPITAL_ADMISSION", "01-01 08"),
        ("HOSPITAL_DISCHARGE", "01-05 12"),
        ("HOSPITAL_ADMISSION", "03-01 08"),
        ("HOSPITAL_DISCHARGE//DIED", "03-02 03"),
        ("HOSPITAL_ADMISSION", "04-01 08"),
    ]


def test_billing_codes_stamped_at_an_admission_wait_for_the_next_visit(tmp_path):
    rows = [
        (1, "2020-01-01 08:00", "Visit/IP"),
        (1, "2020-01-01 08:00", "ICD10CM/I50.9"),
        (1, "2020-02-01 09:00", "Visit/OP"),
        (1, "2020-02-01 09:00", "ICD10CM/I10"),
        (1, "2020-03-01 08:00", "Visit/IP"),
        (1, "2020-03-01 08:00", "ICD10CM/A41.9"),
    ]
    events = read_events(meds_folder(tmp_path, rows, "subject_id time code"))
    assert times_of(events, "ICD10CM/I50.9") == ["2020-02-01 08:59"]
    assert times_of(events, "ICD10CM/I10") == ["2020-02-01 09:00"]
    assert times_of(events, "ICD10CM/A41.9") == [] and sum(events.attrs["left_out"].values()) == 1


def test_meds_keeps_an_end_of_observation_that_has_not_come(tmp_path):
    rows = [(1, "2020-01-01 08:00", "DIAGNOSIS//ICD//9//4280")]
    rows += [(1, None, "OBSERVATION_END"), (2, "9999-12-31", "OBSERVATION_END")]
    events = read_events(meds_folder(tmp_path, rows, "subject_id time code"))
    assert events["time"][events["code"] == "OBSERVATION_END"].isna().tolist() == [True, True]
