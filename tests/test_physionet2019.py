"""The 2019 challenge's files, as published and as people save them."""

import io
import shutil
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import numpy as np
import pandas as pd
import pytest

from doctorai import InputError, download, read_events, write_example
from doctorai.sources.download import DOWNLOADS

START = pd.Timestamp("2000-01-01 00:30")


@pytest.fixture
def folder(tmp_path):
    return write_example("physionet2019", tmp_path)


@pytest.fixture
def septic(folder):
    return folder / "training_setA/p000001.psv"


def plain(data):
    return sorted(map(tuple, read_events(data).astype(str).fillna("").to_numpy()))


def rewrite(file, change, **options):
    change(pd.read_csv(file, sep="|")).to_csv(file, sep="|", index=False, **options)


def hours_of(events, code):
    return ((events.time[events.code == code] - START) / pd.Timedelta("1h")).tolist()


def test_a_stay_becomes_its_events(septic):
    events = read_events(septic)
    assert set(events.code[events.time.isna()]) == {"GENDER//F", "ICU_TYPE//medical", "HOSPITAL//A"}
    expected = {"ICU_ADMISSION": [0], "HOSPITAL_ADMISSION": [-30], "OBSERVATION_START": [1], "OBSERVATION_END": [4]}
    expected |= {"SEPSIS_ONSET": [9], "VITAL//HR": [2, 3, 4], "VITAL//Temp": [2], "LAB//Lactate": [3]}
    expected |= {"MEDS_BIRTH": [-71.5 * 8766], "ADMISSION//hours_before_icu": [0]}
    assert {code: hours_of(events, code) for code in events.code[events.time.notna()]} == expected
    assert events.numeric_value[events.code == "ADMISSION//hours_before_icu"].item() == 30


def test_every_age_gives_a_birth_that_is_no_stand_in(septic):
    for age in range(14, 101):
        pd.read_csv(septic, sep="|").assign(Age=age).to_csv(septic.with_stem(f"p{age:06}"), sep="|", index=False)
    events = read_events(septic.parent)
    assert sorted(hours_of(events, "MEDS_BIRTH"))[:12] == [-90 * 8766] * 11 + [-89 * 8766]
    assert plain(events.astype({"code": str})) == plain(septic.parent)


def test_real_stays_equal_a_plain_reading(shared_data, tmp_path):
    with tarfile.open(shared_data / "physionet2019/training_setA.tar.gz") as archive:
        files = {each.name[-11:-4]: archive.extractfile(each).read() for each in islice(archive, 60)}
    for stay, content in files.items():
        (tmp_path / f"{stay}.psv").write_bytes(content)
    everyone, impossible = read_events(tmp_path), 0
    for stay, events in everyone.groupby("subject_id"):
        rows = pd.read_csv(io.BytesIO(files.pop(stay)), sep="|").set_index("ICULOS")
        onset = min(hours_of(events, "SEPSIS_ONSET"), default=np.inf)
        assert (rows.index >= onset - 6).tolist() == rows.SepsisLabel.astype(bool).tolist()
        assert hours_of(events, "OBSERVATION_START") + hours_of(events, "OBSERVATION_END") == [*rows.index[[0, -1]]]
        impossible += (wrong := (rows.FiO2 < 0.2) | (rows.FiO2 > 1)).sum()
        for name, values in rows.assign(FiO2=rows.FiO2.mask(wrong)).iloc[:, :34].items():
            own = events[events.code.isin([f"VITAL//{name}", f"LAB//{name}"])]
            assert ((own.time - START) / pd.Timedelta("1h")).tolist() == values.dropna().index.tolist()
            np.testing.assert_allclose(own.numeric_value, values.dropna(), rtol=1e-6)
    assert not files and sum(everyone.attrs["remarks"].values()) == impossible > 0


@pytest.mark.parametrize("packing", ["zip", "gztar"])
def test_archives_read_as_their_folders(folder, tmp_path, packing):
    for name in ("training_setA", "training_setB"):
        (folder / name / "index.html").write_text("<html>")
        shutil.make_archive(tmp_path / "packed" / name, packing, folder, name)
    assert plain(tmp_path / "packed") == plain(folder) == plain(tmp_path)
    assert any("index.html" in name for name in read_events(tmp_path / "packed").attrs["unread"])


def test_a_file_as_people_save_it(folder, septic):
    expected = plain(folder)
    saved = {"encoding": "utf-8-sig", "lineterminator": "\r\n", "na_rep": "NA", "quoting": 2}
    rewrite(septic, lambda rows: rows.iloc[::-1, ::-1].assign(Bed="7a"), **saved)
    assert plain(folder) == expected and any("Bed" in name for name in read_events(folder).attrs["unread"])


def test_the_label_changes_only_reserved_events(folder, septic):
    labelled = set(plain(folder))
    rewrite(septic, lambda rows: rows.drop(columns="SepsisLabel"))
    changed = {event[2] for event in labelled ^ set(plain(folder))}
    assert changed == {"SEPSIS_ONSET", "OBSERVATION_END", "OBSERVATION_END//UNLABELLED"}
    assert hours_of(read_events(folder), "OBSERVATION_END") == [5]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: rows.assign(SepsisLabel=[0, 1, 0, 1]), "0 after a 1"),
        (lambda rows: rows.assign(SepsisLabel=2), "not 0 or 1"),
        (lambda rows: rows.assign(ICULOS=[1, 2, None, 4]), "whole number"),
        (lambda rows: rows.assign(HR="fast"), "fast"),
        (lambda rows: rows.drop(columns="Lactate"), "Lactate"),
    ],
)
def test_a_spoiled_file_is_named(folder, septic, change, words):
    rewrite(septic, change)
    with pytest.raises(InputError, match=f"p000001.psv .*{words}"):
        read_events(folder)


def test_a_file_cut_short_or_in_two_versions_is_refused(folder, septic):
    shutil.make_archive(folder / "training_setA", "gztar", folder, "training_setA")
    septic.write_text(septic.read_text()[:-20])
    for data, words in [(folder, "twice"), (septic, "cut off")]:
        with pytest.raises(InputError, match=f"p000001.psv .*{words}"):
            read_events(data)


def test_a_download_packs_the_listed_files(folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        wanted = replace(DOWNLOADS["physionet2019"], address=f"http://127.0.0.1:{server.server_port}/")
        try:
            monkeypatch.setitem(DOWNLOADS, "physionet2019", wanted)
            with pytest.raises(InputError, match="lists 1 of 20,336"):
                download("physionet2019", tmp_path / "cache")
            monkeypatch.setitem(DOWNLOADS, "physionet2019", replace(wanted, packed=dict.fromkeys(wanted.files, 1)))
            assert plain(download("physionet2019", tmp_path / "cache")) == plain(folder)
        finally:
            server.shutdown()
