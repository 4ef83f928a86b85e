"""The benchmarks' data folder, and the downloads that fill it. A folder on disk stands in for each publisher."""

import gzip
import hashlib
import shutil
import zipfile
from dataclasses import replace

import pandas as pd
import pytest

from benchmarks._data import VARIABLE, MissingData, data
from doctorai.sources.download import DOWNLOADS
from doctorai.sources.examples import write_example
from doctorai.sources.read import read_events


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    (site := tmp_path / "publisher").mkdir()
    for name, each in DOWNLOADS.items():
        monkeypatch.setitem(DOWNLOADS, name, replace(each, address=f"{site.as_uri()}/"))
    monkeypatch.setenv(VARIABLE, str(tmp_path / "data"))
    return site


def test_a_table_is_derived_from_a_download(publisher, tmp_path):
    with pytest.raises(MissingData, match=r"uci belongs in .*data/uci\. .* could not be fetched"):
        data("prepared/uci.csv.gz")
    with zipfile.ZipFile(publisher / DOWNLOADS["uci"].files[0], "w") as archive:
        archive.write(write_example("uci", tmp_path) / "diabetic_data.csv", "diabetic_data.csv")
    events = pd.read_csv(data("prepared/uci.csv.gz"), dtype=str)
    assert list(events.visit_order + ":" + events.code) == ["1:250.83", "1:428", "2:38", "2:428", "2:V58"]
    assert data("uci-diabetes-130") == tmp_path / "data/uci"


def test_what_cannot_be_downloaded_is_asked_for(publisher, tmp_path):
    with pytest.raises(MissingData, match=r"write.csv\(survival::nafld1, .* in .*data/survival$"):
        data("prepared/nafld.csv.gz")
    with pytest.raises(MissingData, match=r"10k_synthea_covid19_csv.zip, .* in .*data/synthea-covid19-10k$"):
        data("prepared/synthea.csv.gz")


@pytest.mark.parametrize("name, copy", [("eicu-demo", "eicu-demo"), ("fhir-demo", "fhir/mimic4-demo")])
def test_a_demo_downloads_and_reads(publisher, shared_data, monkeypatch, name, copy):
    there = {file.name: file for file in (shared_data / copy).iterdir()}
    files = {file: there[own] for file in DOWNLOADS[name].files if (own := file.rpartition("/")[2]) in there}
    assert len(files) == len(there)  # Each of the copy's files is asked for by its very name
    files = {file: own for file, own in files.items() if own.stat().st_size < 500_000}
    (publisher / "fhir").mkdir()
    for file, own in files.items():
        shutil.copy(own, publisher / file)
    sums = [f"{hashlib.sha256(own.read_bytes()).hexdigest()} {file}\n" for file, own in files.items()]
    (publisher / "SHA256SUMS.txt").write_text("".join(sums))
    monkeypatch.setitem(DOWNLOADS, name, replace(DOWNLOADS[name], files=tuple(files)))
    assert read_events(data(copy)).code.value_counts().equals(read_events(shared_data / copy).code.value_counts())


def test_sets_b_and_c_download_and_read(publisher, tmp_path, monkeypatch):
    example, wanted = write_example("physionet2012", tmp_path), DOWNLOADS["physionet2012-bc"]
    record = next((example / "set-a").iterdir())
    for number, name in enumerate("bc", 1):
        (tmp_path / f"set-{name}").mkdir()
        (tmp_path / f"set-{name}/{number}.txt").write_text(record.read_text().replace(record.stem, str(number)))
        shutil.make_archive(publisher / f"set-{name}", "gztar", tmp_path, f"set-{name}")
        (publisher / f"Outcomes-{name}.txt").write_text(f"RecordID,Length_of_stay,In-hospital_death\n{number},5,1\n")
    with pytest.raises(MissingData, match="does not match its checksum"):
        data("physionet2012-bc")
    sums = {file: hashlib.sha256((publisher / file).read_bytes()).hexdigest() for file in wanted.files}
    monkeypatch.setitem(DOWNLOADS, "physionet2012-bc", replace(wanted, sums=sums))
    with pytest.raises(MissingData, match=r"put raindrop_splits\.csv"):
        data("physionet2012-bc/raindrop_splits.csv")
    assert (read_events(data("physionet2012-bc")).code == "HOSPITAL_DISCHARGE//DIED").sum() == 2


@pytest.mark.parametrize("name", ["uci", "synthea", "nafld"])
def test_derived_tables_equal_the_prepared_ones(publisher, shared_data, tmp_path, name):
    (tmp_path / "data").mkdir()
    for raw in ("uci-diabetes-130", "synthea-covid19-10k", "survival"):
        (tmp_path / "data" / raw).symlink_to(shared_data / raw)
    file = f"prepared/{name}.csv.gz"
    ours, theirs = (gzip.decompress(each.read_bytes()).splitlines() for each in (data(file), shared_data / file))
    assert len(ours) == len(theirs) and not [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]][:3]
