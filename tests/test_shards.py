"""A cohort that is built in shards is the one that is built in memory."""

import json
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import issparse

import doctorai as dai
from doctorai.data import layout, next_visit, vocabulary
from doctorai.data.events import shards
from doctorai.data.next_visit import next_visit_cohort
from doctorai.data.onset import truth
from doctorai.data.onset.task import onset_cohort
from doctorai.data.outcomes import outcome_cohort
from doctorai.data.splits import SplitRule
from doctorai.data.storage import fingerprint
from doctorai.sources import plain
from doctorai.sources.files import spill, typed
from doctorai.sources.synthetic.mimic import write_synthetic_mimic
from doctorai.sources.synthetic.onsets import synthetic_onsets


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


def assert_identical(ours, theirs, name=""):
    assert type(ours) is type(theirs), name
    if is_dataclass(ours):
        for part in (each.name for each in fields(ours) if each.init):
            assert_identical(getattr(ours, part), getattr(theirs, part), f"{name}.{part}")
    elif isinstance(ours, dict):
        assert list(ours) == list(theirs), name
        for key in ours:
            assert_identical(ours[key], theirs[key], f"{name}.{key}")
    elif issparse(ours):
        for part in ("data", "indices", "indptr", "shape"):
            assert_identical(getattr(ours, part), getattr(theirs, part), f"{name}.{part}")
    elif isinstance(ours, pd.DataFrame):
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True, obj=name)
    else:
        np.testing.assert_array_equal(ours, theirs, name, strict=True)


def assert_same(ours, theirs):
    assert json.dumps(asdict(ours.task)) == json.dumps(asdict(theirs.task))
    assert (ours.left_out, ours.accounts, ours.flow) == (theirs.left_out, theirs.accounts, theirs.flow)
    assert repr(ours) == repr(theirs)
    assert_identical(ours.splits, theirs.splits)
    assert_identical(ours.whole_records, theirs.whole_records)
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


def untidy_stays(seed):
    """Stays with charts and notes, in any order. Some patients have none, and all number their visits from 0."""
    rng, rows, hour = np.random.default_rng(seed), [], pd.Timedelta("1h")
    for subject in range(60):
        time = pd.Timestamp("2010") + rng.integers(30_000) * hour
        own = [(None, None, f"GENDER//{'FM'[subject % 2]}"), (None, None, "height", rng.normal(170, 9), "cm")]
        own += [(time - 400_000 * hour, None, "MEDS_BIRTH")] * (subject % 3 > 0)
        own += [(None, None, "discharge to home")] * (subject % 4 == 0)
        for visit in map(str, range(0 if 20 <= subject < 27 else rng.integers(1, 4))):
            time, hours = time + rng.integers(150, 1200) * hour, rng.integers(10, 130)
            own += [(time + hour, "2", "DIAGNOSIS//J18"), (time, visit, f"DIAGNOSIS//I5{rng.integers(3)}")]
            own += [(time, visit, "HOSPITAL_ADMISSION"), (None, visit, f"WARD//{subject % 3}")]
            if seed % 2 and rng.random() < 0.9:
                own += [(time + hour, visit, "ICU_ADMISSION"), (time + (hours - 1) * hour, visit, "ICU_DISCHARGE")]
            for at in time + rng.integers(hours, size=5) * hour:
                own += [
                    (at, visit, "temp", rng.normal(99), rng.choice(["°F", "°C"])),
                    (at, None, "MEDICATION//heparin"),
                ]
                own += [(at, None, "sofa", rng.integers(9), None)] * (subject > 30)
            note = rng.choice(["Heparin held.", "Lasix 20 mg IV.", "On aspirin.", f"Insulin {subject} units."])
            own += [(time + 3 * hour, visit, "NOTE//Nursing", None, None, note)] * (subject < 50)
            own += [(time, visit, "NOTE//Discharge summary", None, None, "Morphine.")] * (subject == 40)
            own += [(time + 9 * hour, visit, "SEPSIS_ONSET")] * (rng.random() < 0.3)
            if (end := rng.choice(["HOME", "DIED", "open"], p=[0.7, 0.25, 0.05])) != "open":
                own += [(time + hours * hour, visit, f"HOSPITAL_DISCHARGE//{end}")]
            if end != "HOME":
                break
        rows += [(rng.choice([f"{subject}", f"{subject}.0"]), *row, *[None] * (6 - len(row))) for row in own]
    columns = ["subject_id", "time", "visit_id", "code", "numeric_value", "unit", "text_value"]
    return pd.DataFrame(rows, columns=columns).sample(frac=1, random_state=seed)


def labels_for(events, seed, kind, hours):
    """Questions at some `hours` of each stay, under other spellings of the ids, and about patients with no events."""
    rng, stays = np.random.default_rng(seed), events[events["code"] == "HOSPITAL_ADMISSION"]
    table = pd.concat(
        stays[["subject_id"]].assign(prediction_time=stays["time"] + pd.Timedelta(hours=h)) for h in hours
    )
    ids = table["subject_id"].astype(float).astype(int)
    table["subject_id"] = ids.mask(ids % 11 == 5, ids + 300).map(lambda id_: f"{id_:03}" if id_ % 2 else str(id_))
    n = len(table)
    answers = {
        "boolean": {"boolean_value": rng.random(n) < 0.4},
        "classes": {"categorical_value": np.where(ids % 7 == 0, ids.astype(str), rng.choice(["a", "b"], n))},
        "integer": {"integer_value": rng.integers(40, size=n)},
        "duration": {"duration": rng.exponential(300, n) + 1, "event": rng.choice(["0", "relapse", "death"], n)},
    }
    table = table.assign(**answers[kind], bmi=rng.normal(25, 3, n).round(1), site=rng.choice(["x", "y"], n))
    return table.sample(frac=1, random_state=seed).reset_index(drop=True)


LATER = SplitRule(test_from="2012-09-01", calibration=0.2)
OUTCOMES = [
    ("mortality", {}),
    ("mortality", {"compare": "sofa", "split": LATER}),
    ("readmission", {}),
    ("los-3", {"window": "12h", "step": "3h"}),
    ("mortality", {"every": "6h", "horizon": "24h"}),
    ("sepsis", {"every": "2h", "window": "24h"}),
    ("los-3", {"every": "4h", "window": "30d", "step": "visit"}),
    (("boolean", [24]), {"window": "48h", "features": ["bmi", "site"], "subgroups": "site", "compare": "sofa"}),
    (("classes", [30]), {"compare": "bmi"}),
    (("duration", [8]), {"split": LATER, "notes": "table"}),
    (("integer", range(2, 20, 3)), {"features": "bmi", "notes": "table"}),
    (("classes", range(2, 20, 3)), {"window": "12h"}),
]


@pytest.mark.parametrize("seed", range(len(OUTCOMES)))
def test_shards_give_the_same_outcome_cohort(seed, tiny, tmp_path, monkeypatch):
    events, (labels, options) = untidy_stays(seed), OUTCOMES[seed]
    labels = labels if isinstance(labels, str) else labels_for(events, seed, *labels)
    if options.get("notes"):
        found = labels.assign(time=labels["prediction_time"], entity=labels["site"])
        options = options | {"notes": found[["subject_id", "time", "entity"]]}
    if seed in (3, 4):
        events = events.drop(columns="visit_id")
    events.to_parquet(file := tmp_path / "events.parquet", index=False)
    whole = outcome_cohort(dai.read_events(file), labels, **options)
    monkeypatch.setattr(shards, "SHARD_ROWS", 200)
    monkeypatch.setattr(layout, "VALUES_AT_ONCE", 50)
    assert_same(outcome_cohort(file, labels, **options), whole)
    assert len(tiny) == 1 and tiny[0] > 5


@pytest.mark.parametrize("seed", [0, 6, 10])
def test_shards_without_questions_or_dates_give_the_same_outcome_cohort(seed, tiny, tmp_path):
    events, column = untidy_stays(seed), "prediction_time"
    labels = labels_for(events, seed, "duration" if seed == 6 else "boolean", range(2, 20, 3) if seed else [24])
    labels = labels[~labels["subject_id"].astype(int).between(10, 40)]
    events["split"] = np.where(events["subject_id"].astype(float) % 5 == 0, "test", "train")
    if seed == 10:
        events = events.assign(visit_order=(events.pop("time") - pd.Timestamp("1900")) // pd.Timedelta("1h"))
        labels = labels.assign(visit_order=(labels.pop(column) - pd.Timestamp("1900")) // pd.Timedelta("1h"))
    events.to_parquet(file := tmp_path / "events.parquet", index=False)
    options = {"window": "9h"} if seed == 6 else {}
    assert_same(outcome_cohort(file, labels, **options), outcome_cohort(dai.read_events(file), labels, **options))
    assert len(tiny) == 1 and tiny[0] > 5


ONSETS = [
    {"codes": "I50,J18,K1*"},
    {"codes": "I50", "group": "icd3", "split": SplitRule(test_from="2012-01-01")},
    {"codes": "I50,E11", "index": "J18"},
    {"codes": "I5*", "min_age": 25, "split": SplitRule(test_from="2014-01-01")},
    {"codes": "I51,I52"},
    {"washout": "1y", "min_age": 40},
    {"split": SplitRule(calibration=0.2)},
]


@pytest.mark.parametrize("seed", range(len(ONSETS)))
def test_shards_give_the_same_onset_cohort(seed, tiny, tmp_path, monkeypatch):
    if seed < 5:
        events = untidy_stays(seed) if seed == 4 else untidy_export(seed).drop(columns=["split"] * (seed % 2))
        monkeypatch.setattr(shards, "SHARD_ROWS", 60 if seed == 2 else 300)  # Then some have nobody to ask
    else:
        events = synthetic_onsets(150, seed=seed).sample(frac=1, random_state=seed)
        ends = events.index[events["code"] == "OBSERVATION_END"][::4]
        events.loc[ends, "time"] = pd.Timestamp("2099-12-31")  # Known to be a stand-in only from all the patients
        monkeypatch.setattr(shards, "SHARD_ROWS", len(events) // 9)
        monkeypatch.setattr(truth, "MOST_ENTRIES", 100 if seed == 6 else truth.MOST_ENTRIES)
    events.to_parquet(file := tmp_path / "events.parquet", index=False)
    assert_same(onset_cohort(file, **ONSETS[seed]), onset_cohort(dai.read_events(file), **ONSETS[seed]))
    assert len(tiny) == 1 and tiny[0] > 5


def test_another_patients_admission_does_not_unhide_a_billing_code():
    task = outcome_cohort(untidy_stays(0), "mortality", notes=False).task
    start, rows = pd.Timestamp("2020"), [("ann", "0", "HOSPITAL_ADMISSION"), ("ann", "2", "DIAGNOSIS//I50")]
    events = pd.DataFrame([*rows, ("bob", "2", "HOSPITAL_ADMISSION")], columns=["subject_id", "visit_id", "code"])
    timeline = task.timeline(events.assign(time=start))
    asked = task.questions(timeline, task.label_table(timeline, None, False, Counter()))
    assert sorted(task.steps(timeline, asked, Counter()).rows) == [0, 2]


def test_train_with_labels_goes_by_shards(tiny, tmp_path):
    (events := untidy_stays(1)).to_csv(file := tmp_path / "events.csv", index=False)
    labels = labels_for(events, 1, "boolean", [24])
    for name, data in {"sharded": file, "whole": dai.read_events(file)}.items():
        dai.train(data, tmp_path / name, labels=labels, model="logistic", log=len)
    ours, theirs = (dai.load_model(tmp_path / name) for name in ("sharded", "whole"))
    assert len(tiny) == 1 and ours.task == theirs.task and repr(ours.profile) == repr(theirs.profile)
    pd.testing.assert_frame_equal(ours.predict(file, labels), theirs.predict(file, labels))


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


@pytest.mark.parametrize("n_items", [0, 7, 900])
def test_few_items_make_the_bags_that_many_do(n_items, monkeypatch):
    rng = np.random.default_rng(n_items)
    items = rng.integers(9, size=n_items), rng.integers(-1, 40, n_items), (11, 40)
    few = vocabulary.bags_of(*items)
    monkeypatch.setattr(vocabulary, "FEW_ITEMS", -1)
    assert_identical(few, vocabulary.bags_of(*items))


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
