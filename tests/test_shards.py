"""A cohort that is built in shards is the one that is built in memory."""

import json
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import issparse

import doctorai as dai
from doctorai.data import next_visit
from doctorai.data.events import shards
from doctorai.data.next_visit import next_visit_cohort
from doctorai.data.splits import SplitRule
from doctorai.data.storage import fingerprint
from doctorai.sources import plain
from doctorai.sources.files import spill, typed
from doctorai.sources.synthetic.mimic import write_synthetic_mimic


@pytest.fixture
def tiny(monkeypatch):
    """Makes every file large, and lists the sharded timelines that are made."""
    made, make = [], shards.Shards.__init__

    def counted(self, *arguments):
        make(self, *arguments)
        made.append(len(list(self.shards())))

    monkeypatch.setattr(shards.Shards, "__init__", counted)
    monkeypatch.setattr(shards, "MOST_ROWS_IN_MEMORY", 0)
    monkeypatch.setattr(shards, "SHARD_ROWS", 150)
    monkeypatch.setattr(typed, "CHUNK_ROWS", 300)
    monkeypatch.setattr(plain, "HELD_CHUNKS", 2)
    monkeypatch.setattr(next_visit, "FEWEST_PREDICTIONS", 0)
    monkeypatch.setattr(next_visit, "LEAST_RECURRENCE", 0)
    return made


def untidy_export(seed):
    """Rows in any order, in which much depends on other patients' rows."""
    rng, rows = np.random.default_rng(seed), []
    shifted = seed % 4 == 3
    for subject in range(70):
        split, start = rng.choice(["train", "train", "valid", "test"]), pd.Timestamp(f"{2150 if shifted else 2010}")
        ward, own = f"WARD//{rng.integers(3)}", [(None, None, f"RACE//{'AB'[subject % 2] if subject else 'rare'}")]
        own += [(start - pd.Timedelta(days=9000), None, "MEDS_BIRTH")] * (subject % 3 > 0)
        own += [(None, None, "height", rng.normal(170, 9), "cm"), (None, None, f"PAYER//{subject % 2}")]
        own += [(start, None, f"ANCHOR_YEAR_GROUP//{2008 + subject % 9} - {2010 + subject % 9}")] * shifted
        day = rng.integers(1500)
        for visit in range(rng.integers(0, 7)):
            day += rng.integers(1, 200)
            time, id_ = start + pd.Timedelta(days=day, hours=rng.integers(3)), f"{subject}{visit + 8}"
            codes = rng.choice(["I50.9", "I509", "E11.9", "J18", f"K{rng.integers(10, 40)}"], rng.integers(0, 4))
            own += [(time, id_, "DIAGNOSIS//" * (seed % 3 > 0) + code) for code in codes]
            own += [(time - pd.Timedelta("5h"), id_, "temp", rng.normal(99), rng.choice(["°F", "°C", "K"]))]
            own += [(None, id_, ward), (None, id_, f"GENDER//{'FM'[subject % 2]}"), (time, None, "MEDICATION//x")]
            own += [(None, f"{id_}b", "SCAN//x")] * (subject == 66) + [(None, None, "MEDICATION//x")] * (subject == 9)
            own += [(time, id_, "PAYER//new")] * (subject == 41) + [(time, id_, "NOTE", None, None, "well")]
        for row in own:
            rows.append((rng.choice([f"{subject}", f"{subject}.0"]), split, *row, *[None] * (6 - len(row))))
    columns = ["subject_id", "split", "time", "visit_id", "code", "numeric_value", "unit", "text_value"]
    events = pd.DataFrame(rows, columns=columns)
    return events.sample(frac=1, random_state=seed) if seed % 5 else events


def assert_same_arrays(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        for part in ("data", "indices", "indptr") if issparse(array) else (None,):
            one, other = (getattr(each, part) if part else each for each in (array, theirs[name]))
            np.testing.assert_array_equal(one, other, name, strict=True)
        assert array.shape == theirs[name].shape


def assert_same(ours, theirs):
    assert json.dumps(asdict(ours.task)) == json.dumps(asdict(theirs.task))
    assert (ours.left_out, ours.accounts, ours.flow) == (theirs.left_out, theirs.accounts, theirs.flow)
    assert repr(ours) == repr(theirs)
    for one, other in zip(*([*each.splits.values(), each.whole_records] for each in (ours, theirs)), strict=True):
        pd.testing.assert_frame_equal(one.about, other.about, check_exact=True)
        np.testing.assert_equal((one.offsets, one.times), (other.offsets, other.times))
        for field in ("per_step", "per_sample", "targets"):
            assert_same_arrays(getattr(one, field), getattr(other, field))
    assert fingerprint(ours) == fingerprint(theirs)
    profiled = (each.training_events for each in (ours, theirs))
    by_patient = (each.sort_values("subject_id", kind="stable", ignore_index=True) for each in profiled)
    pd.testing.assert_frame_equal(*by_patient, check_exact=True)


@pytest.mark.parametrize("seed", range(12))
def test_shards_give_the_same_cohort(seed, tiny, tmp_path, monkeypatch):
    events, options = untidy_export(seed), [{}, {"group": "icd3"}, {"time": False}][seed // 4]
    if seed % 2:
        events, options["split"] = events.drop(columns="split"), SplitRule(test_from="2013-01-01", calibration=0.2)
    if seed in (2, 5):
        events = events.drop(columns=["visit_id", "unit"])
    if seed == 6:
        events = events.assign(visit_order=events["time"].rank(method="dense")).drop(columns="time")
    if seed == 4:  # Many shards have no patient who came twice, or no training patient
        monkeypatch.setattr(shards, "SHARD_ROWS", 25)
    events.to_parquet(file := tmp_path / "events.parquet", index=False)
    assert_same(next_visit_cohort(file, **options), next_visit_cohort(dai.read_events(file), **options))
    assert len(tiny) == 1 and tiny[0] > 5


def test_a_source_gives_the_same_cohort_in_shards(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_ROWS", 500)
    write_synthetic_mimic(folder := tmp_path / "mimic", 80)
    sharded = next_visit_cohort(folder)
    monkeypatch.setattr(shards, "MOST_ROWS_IN_MEMORY", 10**9)
    assert_same(sharded, next_visit_cohort(folder))
    assert len(tiny) == 1 and tiny[0] > 1


def test_train_goes_by_shards_and_saves_the_same_model(tiny, tmp_path):
    untidy_export(1).rename(columns={"subject_id": "MRN"}).to_csv(file := tmp_path / "events.csv", index=False)
    events = dai.read_events(file, columns=(columns := {"subject_id": "MRN"}))
    dai.train(file, tmp_path / "sharded", columns=columns, epochs=1, log=len)
    dai.train(events, tmp_path / "whole", epochs=1, log=len)
    ours, theirs = (dai.load_model(tmp_path / name) for name in ("sharded", "whole"))
    assert len(tiny) == 1 and ours.task == theirs.task and repr(ours.profile) == repr(theirs.profile)
    pd.testing.assert_frame_equal(ours.predict(events), theirs.predict(events))
    table = pd.read_csv(file, dtype=str).rename(columns={"MRN": "subject_id"})
    together = ours.predict(table, new_only=True, top=3).dropna(subset="probability")
    assert together["subject_id"].nunique() > 30
    for subject in together["subject_id"].unique()[:5]:
        alone = ours.predict(table[table["subject_id"].astype(float) == float(subject)], new_only=True, top=3)
        expected = together[together["subject_id"] == subject]
        assert list(alone["code"]) == list(expected["code"]) and alone["is_new"].all()
        np.testing.assert_allclose(alone["probability"], expected["probability"].astype(float), rtol=1e-3)


def test_one_chunk_reads_as_many_do(tmp_path, monkeypatch):
    untidy_export(1).to_parquet(file := tmp_path / "events.parquet", index=False)
    whole = dai.read_events(file)
    monkeypatch.setattr(typed, "CHUNK_ROWS", 300)
    pd.testing.assert_frame_equal(joined := dai.read_events(file), whole, check_exact=True)
    assert joined.attrs == whole.attrs


def test_one_patient_spelt_two_ways_is_refused_across_shards(tiny, tmp_path):
    events = untidy_export(0)
    events.loc[events.index[events["subject_id"] == "69"][0], "subject_id"] = "069"
    events.to_parquet(tmp_path / "events.parquet")
    with pytest.raises(dai.InputError, match="'69' and '069' may be one patient or two"):
        next_visit_cohort(tmp_path / "events.parquet")


def test_a_small_file_writes_nothing(tmp_path, monkeypatch):
    untidy_export(0).to_csv(tmp_path / "events.csv", index=False)
    monkeypatch.setattr(spill, "TemporaryFile", None)
    assert len(next_visit_cohort(tmp_path / "events.csv")["train"])


def open_files_in(folder):
    return [link for link in Path("/proc/self/fd").iterdir() if link.resolve().parent == folder.resolve()]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs a list of open files")
def test_only_the_samples_stay_on_disk_and_only_with_their_cohort(tiny, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    untidy_export(0).to_parquet(tmp_path / "events.parquet")
    cohort = next_visit_cohort(tmp_path / "events.parquet")
    saved = dai.save_cohort(cohort, tmp_path / "cohort")
    kept, whole = (sum(file.stat().st_size for file in files) for files in (open_files_in(scratch), saved.iterdir()))
    assert kept < whole and not list(scratch.iterdir())
    del cohort
    assert not open_files_in(scratch) and str(scratch) not in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGKILL")
def test_a_kill_leaves_no_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = "import os; from doctorai.sources.files.spill import Spill; rows = Spill(['ann']); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a disk that is always full")
def test_a_full_disk_is_named(monkeypatch):
    monkeypatch.setattr(spill, "TemporaryFile", lambda **_: Path("/dev/full").open("w+b"))  # noqa: SIM115
    with pytest.raises(dai.InputError, match="set TMPDIR"):
        spill.Spill([np.zeros(100_000)])
