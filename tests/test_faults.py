"""Kills, full disks and damaged files."""

import json
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from fastai.callback.core import Callback
from helpers import SMALL, fit, fitted_trees, same_weights, small_gru
from hypothesis import given, settings
from hypothesis import strategies as st

import doctorai as dai
from doctorai.training.neural.callbacks import EpochLines

EVENTS = dai.synthetic_events(60)
DLS = dai.next_visit_dls(EVENTS, device="cpu")


class Interrupt(Callback):
    def __init__(self, after):
        self.left = after

    def after_batch(self):
        self.left -= 1
        if self.left == 0:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def uninterrupted():
    return small_gru(DLS, 3)


@settings(max_examples=6)
@given(stops=st.lists(st.integers(1, 45), min_size=1, max_size=2))
def test_a_resumed_fit_ends_with_the_same_weights(uninterrupted, tmp_path_factory, stops):
    file = tmp_path_factory.mktemp("run") / "checkpoint"
    for stop in [*stops, -1]:
        learn = dai.gru_learner(DLS, **SMALL)
        try:
            fit(learn, 3, cbs=[dai.Checkpoint(file), Interrupt(stop)])
        except KeyboardInterrupt:
            continue
    assert same_weights(learn.model, uninterrupted.model)
    assert learn.history.records == uninterrupted.history.records


def test_a_checkpoint_of_another_run_or_a_damaged_one_is_refused(tmp_path):
    file = tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        fit(
            dai.gru_learner(DLS, **SMALL), 2, cbs=[dai.Checkpoint(file), Interrupt(len(DLS.train) + len(DLS.valid) + 1)]
        )
    with pytest.raises(dai.InputError, match="other data or settings"):
        fit(dai.gru_learner(dai.next_visit_dls(EVENTS[:-20]), **SMALL), 2, cbs=dai.Checkpoint(file))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(dai.InputError, match="damaged"):
        fit(dai.gru_learner(DLS, **SMALL), 1, cbs=dai.Checkpoint(file))


def test_train_resumes_refuses_and_finishes(tmp_path, monkeypatch):
    lines = []
    dai.train(EVENTS, tmp_path / "whole", epochs=2, resume=True, log=lines.append)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EpochLines, "after_batch", lambda self: self.epoch and Interrupt(1).after_batch())
        dai.train(EVENTS, tmp_path / "cut", epochs=2, log=lines.append)
    with pytest.raises(dai.InputError, match="unfinished run"):
        dai.train(EVENTS, tmp_path / "cut", epochs=2)
    with pytest.raises(dai.InputError, match="another --epochs"):
        dai.train(EVENTS, tmp_path / "cut", epochs=3, resume=True)
    lines.clear()
    dai.train(EVENTS, tmp_path / "cut", epochs=2, resume=True, log=lines.append)
    assert [line[:9] for line in lines if line.startswith("epoch")] == ["epoch 2/2"]
    for name in ("model.json", "metrics.json"):
        assert (tmp_path / "cut" / name).read_text() == (tmp_path / "whole" / name).read_text()
    assert dai.train("no data is read", tmp_path / "cut", epochs=2, resume=True, log=lines.append) is None


def test_predict_save_move_load_in_a_new_process(uninterrupted, tmp_path):
    learn = dai.ensemble_learner([uninterrupted, fitted_trees(DLS)])
    before = learn.predict(EVENTS)
    shutil.move(dai.save_model(learn, tmp_path / "here"), tmp_path / "there")
    code = "import doctorai as dai; dai.load_model('there').predict(dai.synthetic_events(60)).to_parquet('p.parquet')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert learn.predict(EVENTS).equals(before) and pd.read_parquet(tmp_path / "p.parquet").equals(before)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "there").iterdir())
    assert not any(json.dumps(id_).encode() in stored for id_ in EVENTS["subject_id"].unique())


@pytest.mark.parametrize("failing_write", [1, 2])
@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_fault_while_saving_leaves_the_earlier_model(uninterrupted, tmp_path, monkeypatch, fault, failing_write):
    writes = []

    def fsync(file):
        writes.append(file)
        if len(writes) == failing_write:
            raise fault

    dai.save_model(uninterrupted, tmp_path)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises((dai.InputError, KeyboardInterrupt)):
        dai.save_model(dai.gru_learner(DLS, **SMALL), tmp_path, overwrite=True)
    assert dai.load_model(tmp_path).predict(EVENTS).equals(uninterrupted.predict(EVENTS))


def test_overwriting_replaces_only_the_model(uninterrupted, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    dai.save_model(uninterrupted, tmp_path)
    with pytest.raises(dai.InputError, match="already holds a model"):
        dai.save_model(uninterrupted, tmp_path)
    dai.save_model(fitted_trees(DLS), tmp_path, overwrite=True)
    assert sorted(path.stem.split("-")[0] for path in tmp_path.iterdir()) == [
        "boosters",
        "model",
        "notes",
        "recurrence",
    ]


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("weights*", lambda content: content[:-1] + bytes([content[-1] ^ 1]), r"weights-.* is damaged"),
        ("model.json", lambda content: content[:-50], "model.json is damaged"),
        ("model.json", lambda content: content.replace(b"4019", b"4018"), "model.json is damaged"),
        ("model.json", lambda content: content.replace(b'"format": 2', b'"format": 99'), "format 99"),
    ],
)
def test_a_damaged_or_newer_model_is_refused_by_name(uninterrupted, tmp_path, pattern, change, message):
    path = next(dai.save_model(uninterrupted, tmp_path).glob(pattern))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(dai.InputError, match=message):
        dai.load_model(tmp_path)
