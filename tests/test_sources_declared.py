"""The built-in sources, on a few made-up rows and on the open data; preparing and downloading them."""

import gzip
import shutil
import tarfile
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest

from doctorai.errors import InputError
from doctorai.sources.download import DOWNLOADS, download
from doctorai.sources.examples import write_example
from doctorai.sources.ids import patient_keys
from doctorai.sources.read import SOURCES, available_kinds, read_events
from doctorai.sources.summary import describe_events, plot_timeline
from doctorai.workflows.prepare import prepare

END_OF_DAY = "23:59:59.999999"


def times_of(events, code):
    return sorted(str(time) for time in events.time[events.code == code])


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def in_order(events):
    return events.sort_values(list(events), ignore_index=True)


@pytest.mark.parametrize("source", SOURCES)
def test_a_source_is_recognised_however_it_is_stored(tmp_path, source):
    (tmp_path / "data").mkdir()  # The folders above a download mean nothing
    folder = write_example(source, tmp_path / "data")
    events = read_events(folder, kinds="all")
    assert events.attrs["source"].startswith(SOURCES[source].title)
    assert read_events(shutil.make_archive(tmp_path / "download", "zip", folder), kinds="all").equals(events)
    for file in list(folder.rglob("*.csv")):
        header, rows = file.read_text().split("\n", 1)
        file.with_suffix(".csv.gz").write_bytes(gzip.compress(f"{header.swapcase()}\r\n{rows}".encode()))
    assert read_events(folder, kinds="all").equals(events)
    for file in list(folder.rglob("*.csv")):
        file.unlink()
    assert read_events(folder, kinds="all").equals(events)


@pytest.mark.parametrize("name", ["events.parquet", "events.csv", "events.tsv.gz"])
@pytest.mark.parametrize("source", SOURCES)
def test_a_prepared_file_reads_back_the_same(tmp_path, source, name):
    folder = write_example(source, tmp_path)
    events, summary = read_events(folder, kinds="all"), prepare(folder, tmp_path / name, kinds="all")
    again = read_events(tmp_path / name)
    pd.testing.assert_frame_equal(again, events)
    assert again.attrs == events.attrs and str(summary).startswith(str(describe_events(events)))
    assert summary.patients == len(set(patient_keys(events.subject_id))) and summary.table().events.sum() == len(events)


def test_prepare_loses_nothing(tmp_path):
    export, out = tmp_path / "export.csv", tmp_path / "events.csv"
    export.write_text('subject_id,time,code,text_value\na,2024-03-04 08:00,NOTE,"He said ""no"",\nthen left"\n')
    prepare(export, out)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for data, target, cause in [
        (export, export, "would be lost"),
        (tmp_path / "*.csv", out, "would be lost"),
        (export, "a.xls", "--out"),
    ]:
        with pytest.raises(InputError, match=cause):
            prepare(data, target)
    with pytest.raises(InputError, match="not a date"):
        prepare(pd.DataFrame({"subject_id": ["a"], "time": "soon", "code": "x"}), out)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert list(read_events(out).text_value) == ['He said "no",\nthen left']


def test_the_timeline_of_every_source_can_be_drawn(tmp_path):
    for source in ("uci", "physionet2012", "desynpuf"):
        events = read_events(write_example(source, tmp_path))
        plot = plot_timeline(events, events.subject_id[0])
        assert plot._repr_png_() and len(plot.axes[0].get_yticklabels()) >= 2
    with pytest.raises(InputError, match="no subject 'nobody'"):
        plot_timeline(events, "nobody")


def test_mimic_events_carry_the_time_at_which_they_were_known(tmp_path):
    folder = write_example("mimic3", tmp_path)
    (folder / "PRESCRIPTIONS.csv").write_text("SUBJECT_ID,HADM_ID,STARTDATE,DRUG\n1,10,2150-01-02 00:00:00,Heparin\n")
    (folder / "NOTEEVENTS.csv").write_text(
        "SUBJECT_ID,HADM_ID,CHARTDATE,CHARTTIME,CATEGORY,ISERROR,TEXT\n1,10,2150-01-02,,Discharge summary,,Went home\n"
        "1,10,2150-01-02,,ECG,,Sinus\n1,10,2150-01-02,2150-01-02 09:00:00,Nursing,1,Wrong patient\n"
    )
    events = read_events(folder, kinds="diagnoses,medications,measurements,notes")
    assert times_of(events, "DIAGNOSIS//ICD//9//4280") == ["2150-01-05 12:00:00", "2153-06-02 03:00:00"]
    assert times_of(events, "NOTE//Discharge summary") == ["2150-01-05 12:00:00"]
    assert times_of(events, "MEDICATION//Heparin") == times_of(events, "NOTE//ECG") == [f"2150-01-02 {END_OF_DAY}"]
    assert times_of(events, "VITAL//temperature") == ["2150-01-01 11:20:00"]
    assert events.numeric_value[events.code == "VITAL//temperature"].item() == pytest.approx(37)
    assert events.attrs["left_out"] == {"noteevents: marked as an error": 1}


@pytest.mark.parametrize("spelling", ["1.0", "1E+00", "True", " yes"])
def test_a_death_is_read_however_its_flag_is_spelled(tmp_path, spelling):
    folder = write_example("mimic3", tmp_path)
    edit(folder / "ADMISSIONS.csv", "WHITE,1", f"WHITE,{spelling}")
    assert times_of(read_events(folder), "HOSPITAL_DISCHARGE//DIED") == ["2153-06-02 03:00:00"]


def test_only_the_tables_needed_are_read(tmp_path):
    folder = write_example("mimic3", tmp_path)
    (folder / "CHARTEVENTS.csv").write_bytes(b"\xff\0broken")
    assert read_events(folder).attrs["source"] == "MIMIC-III (diagnoses)"


@pytest.mark.parametrize(
    "source, file, cause",
    [
        ("mimic3", "ADMISSIONS.csv", "lacks the table admissions"),
        ("mimic4", "hosp/diagnoses_icd.csv", "lacks the table diagnoses_icd"),
        ("omop", "visit_occurrence.csv", "lacks the table visit_occurrence"),
        ("physionet2012", "set-a/100001.txt", "lacks the table records"),
    ],
)
def test_a_missing_table_is_named(tmp_path, source, file, cause):
    (write_example(source, tmp_path) / file).unlink()
    with pytest.raises(InputError, match=cause):
        read_events(tmp_path / source)


def test_physionet_outcomes_change_no_input(tmp_path):
    folder = write_example("physionet2012", tmp_path)
    died = read_events(folder)
    edit(folder / "Outcomes-a.txt", "20,9,5,5,1", "1,0,-1,-1,0")
    with tarfile.open(folder / "set-a.tar.gz", "w:gz") as archive:  # Beside what was unpacked from it
        archive.add(folder / "set-a", "set-a")
    lived = read_events(folder)
    inputs = [events[~events.code.str.startswith("HOSPITAL_DISCHARGE")].astype(str) for events in (died, lived)]
    assert inputs[0].equals(inputs[1])
    discharge = lived[lived.code == "HOSPITAL_DISCHARGE"]
    assert discharge.time.isna().all() and list(discharge.visit_id) == ["100001"]


def test_omop_stays_and_deaths(tmp_path):
    folder = write_example("omop", tmp_path)
    person, visit = "3589912774911670297", "-4406053801395356975"
    (folder / "death.csv").write_text(f"person_id,death_date\n{person},2020-01-05\n")
    (folder / "visit_detail.csv").write_text(
        "person_id,visit_occurrence_id,visit_detail_concept_id,visit_detail_start_date,visit_detail_end_date\n"
        f"{person},{visit},32037,2020-01-01,2020-01-02\n{person},{visit},32037,2020-01-02,2020-01-04\n"
    )
    events = read_events(folder)
    assert set(events.subject_id) == {person} and "DIAGNOSIS//OMOP//320128" in set(events.code)
    assert times_of(events, "HOSPITAL_DISCHARGE//DIED") == [f"2020-01-05 {END_OF_DAY}"]
    assert times_of(events, "DIAGNOSIS//ICD//10//I509") == [f"2020-01-05 {END_OF_DAY}"]
    assert times_of(events, "ICU_ADMISSION") == [f"2020-01-01 {END_OF_DAY}"]
    assert times_of(events, "ICU_DISCHARGE") == [f"2020-01-04 {END_OF_DAY}"]


def test_meds_measurements_and_splits(tmp_path):
    folder = write_example("meds", tmp_path)
    assert available_kinds(folder) == ["diagnoses", "labs", "measurements"]
    for kinds in ("measurements", "labs,measurements"):
        assert times_of(read_events(folder, kinds=kinds), "LAB//creatinine") == ["2150-01-01 10:10:00"]
    edit(folder / "metadata/subject_splits.csv", "2,held_out", "2,held_out\n2,train")
    with pytest.raises(InputError, match="'2' is in both"):
        read_events(folder)


def test_uci_never_reads_the_future(tmp_path):
    folder = write_example("uci", tmp_path)
    before = read_events(folder, kinds="all")
    edit(folder / "diabetic_data.csv", ">30", "NO")
    assert read_events(folder, kinds="all").equals(before)


OPEN_DATA = {  # Patients, diagnoses, hospital stays, deaths in hospital and ICU stays, where the publisher gives them
    "mimic3-demo": (100, 1761, 129, 40, 136),
    "mimic4-demo": (100, 4506, 275, 15, 140),
    "mimic4-demo-meds": (100, 4506, 275, 15, 140),
    "mimic4-demo-omop": (100, 16_441, None, None, None),
    "eicu-demo": (1841, None, 2174, 182, 2520),
    "physionet2012": (4000, 0, 4000, 554, 4000),
    "uci-diabetes-130": (71_518, None, 101_766, None, 0),
}


@pytest.mark.parametrize("name", OPEN_DATA)
def test_open_data_has_its_published_counts(shared_data, name):
    summary = describe_events(shared_data / name)
    kinds = summary.table().events
    found = [summary.patients, kinds.get("DIAGNOSIS", 0), kinds["HOSPITAL_ADMISSION"]]
    found += [summary.codes["HOSPITAL_DISCHARGE//DIED"], kinds.get("ICU_ADMISSION", 0)]
    assert all(expected in (None, count) for expected, count in zip(OPEN_DATA[name], found, strict=True)), found


@pytest.mark.parametrize("name, pattern", [("synthea-100", "conditions*"), ("desynpuf", "*/*Inpatient*")])
def test_open_data_agrees_with_pandas(shared_data, name, pattern):
    table = pd.concat(pd.read_csv(file, dtype=str) for file in (shared_data / name).glob(pattern))
    pairs = table.melt(["PATIENT" if "PATIENT" in table else "DESYNPUF_ID"], table.filter(regex="^CODE|ICD9_DGNS"))
    events = read_events(shared_data / name)
    events = events[events.code.str.startswith("DIAGNOSIS")]
    found = zip(events.subject_id, events.code.str.rpartition("//")[2], strict=True)
    assert sorted(found) == sorted(map(tuple, pairs.dropna().iloc[:, [0, 2]].to_numpy()))


def test_every_row_of_a_large_table_is_read_or_counted(shared_data):
    chart = read_events(shared_data / "mimic3-demo", kinds="chart")
    assert chart.code.str.startswith("CHART").sum() + sum(chart.attrs["left_out"].values()) == 758_355
    meds = read_events(shared_data / "mimic4-demo-meds", kinds="all")
    assert (~meds.code.str.startswith("RACE")).sum() == 916_166


def test_mimic4_and_its_meds_form_agree(shared_data):
    coded = []
    for name in ("mimic4-demo", "mimic4-demo-meds"):
        events = read_events(shared_data / name)
        events = events.loc[events.code.str.contains("//ICD//"), ["subject_id", "visit_id", "time", "code"]]
        coded.append(in_order(events.astype(str)))
    pd.testing.assert_frame_equal(*coded)


class Publisher(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.server.fault is None:
            return super().do_GET()
        status, body, length = self.server.fault
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        return self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / DOWNLOADS["uci"].files[0], "w") as archive:
        archive.write(write_example("uci", tmp_path) / "diabetic_data.csv", "diabetic_data.csv")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Publisher, directory=tmp_path)) as server:
        server.requests, server.fault = 0, None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setitem(
            DOWNLOADS, "uci", replace(DOWNLOADS["uci"], address=f"http://127.0.0.1:{server.server_port}/")
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield server
        server.shutdown()


def test_a_download_is_fetched_once(publisher, tmp_path, capsys):
    folder = download("uci")
    assert folder == tmp_path / "cache/doctorai/uci" == download("uci") and publisher.requests == 1
    assert read_events(folder).subject_id.nunique() == 2 and "Please cite" in capsys.readouterr().err


@pytest.mark.parametrize(
    "fault, cause", [((404, b"", 0), "404"), ((200, b"PK", 999), "stopped after 2"), ((200, b"<html>", 6), "proxy")]
)
def test_a_failed_download_leaves_nothing(publisher, tmp_path, fault, cause):
    publisher.fault = fault
    with pytest.raises(InputError, match=cause):
        download("uci", tmp_path / "kept")
    assert not list((tmp_path / "kept").iterdir())
    publisher.fault = None
    assert available_kinds(download("uci", tmp_path / "kept"))


def test_a_download_replaces_no_folder(publisher, tmp_path):
    with pytest.raises(InputError, match="exists"):
        download("uci", tmp_path)
    assert publisher.requests == 0 and (tmp_path / "uci/diabetic_data.csv").exists()
