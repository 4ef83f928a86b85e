"""No output costs a user a file or a run."""

import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.training import GradientAccumulation
from helpers import SMALL, fit, fitted_trees, same_weights, ward

import doctorai as dai
from doctorai.cli import main
from doctorai.files import in_use, scratch_in, written_whole
from doctorai.models.losses import NextVisitLoss
from doctorai.workflows.demo import demo
from doctorai.workflows.explain import explain_subject
from doctorai.workflows.predict import predict_to_file

QUIET = {"log": lambda line: None}
EVENTS, LABELS = ward(80)
TREES = {"labels": LABELS["binary"], "model": "xgboost", **QUIET}
DLS = dai.next_visit_dls(dai.synthetic_events(40), device="cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return dai.save_model(fitted_trees(dai.outcome_dls(EVENTS, LABELS["binary"])), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def assessment(model):
    return dai.evaluate(model, EVENTS, labels=LABELS["binary"], **QUIET)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


WRITERS = {
    "p.csv": lambda model, _: predict_to_file(model, EVENTS, "p.csv", LABELS["binary"], **QUIET),
    "p.parquet": lambda model, _: predict_to_file(model, EVENTS, "p.parquet", LABELS["binary"], **QUIET),
    "e.parquet": lambda *_: dai.prepare(EVENTS, "e.parquet"),
    "e.csv.about.json": lambda *_: dai.prepare(EVENTS, "e.csv"),
    "t.svg": lambda model, _: explain_subject(model, EVENTS, "p1", LABELS["binary"], plot="t.svg", **QUIET),
    "h.csv": lambda *_: fit(dai.gru_learner(DLS, **SMALL, history_file="h.csv")),
    "r.html": lambda _, assessment: dai.write_report("r.html", assessment),
    "metrics.json": lambda model, _: dai.evaluate(model, EVENTS, ".", LABELS["binary"], **QUIET),
    "report.html": lambda *_: dai.train(EVENTS, ".", overwrite=True, **TREES),
}


@pytest.mark.parametrize("name", WRITERS)
def test_only_our_own_unchanged_output_is_replaced_and_it_keeps_its_permissions(name, model, assessment, here):
    file = here / name
    file.write_text('"subject_id","probability"\n1,0.5\n')
    with pytest.raises(dai.InputError, match="would be lost"):
        WRITERS[name](model, assessment)
    file.unlink()
    WRITERS[name](model, assessment)
    file.chmod(0o640)
    WRITERS[name](model, assessment)
    assert file.stat().st_mode & 0o777 == 0o640
    file.write_bytes(file.read_bytes() + b"my remark")
    before = contents(here)
    with pytest.raises(dai.InputError, match="has changed since"):
        WRITERS[name](model, assessment)
    assert contents(here) == before


@pytest.mark.parametrize("data", ["in/e.csv", "in", "in/*.csv", "link.csv", "linked"])
@pytest.mark.parametrize("out", ["in/e.csv", "link.csv"])
def test_our_own_output_is_not_replaced_while_it_is_an_input(here, data, out):
    dai.prepare(EVENTS, "in/e.csv")
    (here / "link.csv").symlink_to(here / "in/e.csv")
    (here / "linked").symlink_to(here / "in")
    with pytest.raises(dai.InputError, match="one of the files that are read"):
        dai.prepare(data, out)


def test_labels_other_kinds_and_other_programs_files_are_refused_before_any_work(model, here):
    predict_to_file(model, EVENTS, "p.csv", LABELS["binary"], **QUIET)
    (here / "model.json").write_text('{"layers": 3}')
    (here / "out.0.npz").write_text("mine")
    before = contents(here)
    for message, work in [
        ("one of the files that are read", lambda: predict_to_file("no model", EVENTS, "p.csv", "p.csv")),
        ("not known as an event table", lambda: dai.prepare(EVENTS, "p.csv")),
        ("not a model of doctorai's", lambda: dai.train("no data", ".", overwrite=True)),
        ("not a model of doctorai's", lambda: dai.save_model(dai.load_model(model), ".", overwrite=True)),
        ("is not a folder", lambda: dai.train("no data", "p.csv")),
        ("is not a folder", lambda: predict_to_file("no model", "no data", "p.csv/q.csv")),
        ("not an empty folder", lambda: dai.save_cohort(DLS, ".")),
    ]:
        with pytest.raises(dai.InputError, match=message):
            work()
    assert main(["paper", "train", "none", "3", "none", "3", "out", "--overwrite"]) == 1
    assert contents(here) == before


def test_a_replaced_model_keeps_its_permissions_and_needs_no_stamps(here):
    dai.train(EVENTS, ".", **TREES)
    for path in list(here.iterdir()):
        path.unlink() if path.name.startswith(".") else path.chmod(0o700 if path.is_dir() else 0o600)
    dai.train(EVENTS, ".", overwrite=True, seed=1, **TREES)
    assert {path.stat().st_mode & 0o777 for path in here.rglob("[!.]*.*")} == {0o600}


def test_a_second_run_into_one_folder_is_refused_at_once(model, here):
    refused = []

    def meanwhile(line):
        for second in (
            lambda: dai.train("no data", "m", overwrite=True),
            lambda: dai.evaluate(model, "no data", "m"),
            lambda: dai.save_model(dai.load_model(model), "m", overwrite=True),
        ):
            with pytest.raises(dai.InputError, match="Another run"):
                second()
            refused.append(line)

    dai.train(EVENTS, "m", **TREES | {"log": meanwhile})
    assert refused and dai.load_model("m") and not list(here.glob("m/.*lock"))
    with in_use("demo", "demo"), pytest.raises(dai.InputError, match="Another run"):
        demo("demo", overwrite=True)


WAITING = """
import sys, time, doctorai.cli, doctorai.files as files
def wait(argv):
    with files.in_use("."), files.written_whole("out.csv", "rows") as path:
        path.write_text("a patient's row")
        print(flush=True)
        time.sleep(60)
doctorai.cli._run = wait
sys.exit(doctorai.cli.main([]))
"""


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_rows_and_no_lock_and_a_live_one_is_left_alone(here, how):
    with subprocess.Popen([sys.executable, "-c", WAITING], stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        with scratch_in(here), pytest.raises(dai.InputError, match="Another run"), in_use(here):
            pass
        assert len(list(here.glob(".partial-*/out.csv"))) == 1
        run.send_signal(how)
    if how == signal.SIGTERM:
        assert run.returncode == 143 and not list(here.iterdir())
    with in_use(here), written_whole("out.csv", "rows") as path:
        path.write_text("whole")
    assert sorted(path.name for path in here.iterdir()) == [".out.csv.doctorai", "out.csv"]


class CutShort(Callback):
    order = 99

    def __init__(self, error=KeyboardInterrupt):
        self.error = error

    def after_epoch(self):
        raise self.error


def checkpointed(file, cbs=(), fitting=None, **options):
    learn = dai.gru_learner(DLS, **SMALL | options)
    return fit(learn, 2, cbs=[dai.Checkpoint(file), *cbs], **fitting or {})


@pytest.mark.parametrize(
    "change",
    [
        {"fitting": {"lr_max": 1e-5}},
        {"fitting": {"pct_start": 0.6}},
        {"fitting": {"moms": (0.8, 0.7, 0.8)}},
        {"wd": 0.123},
        {"weight_dropout": 0.123},
        {"hidden_sizes": (16,)},
        {"loss_func": NextVisitLoss(gap_weight=2)},
        {"clip": 5.0},
        {"patience": 1},
        {"seed": 1},
        {"cbs": [GradientAccumulation(64)]},
    ],
    ids=str,
)
def test_a_checkpoint_with_other_settings_is_refused_and_kept(tmp_path, change):
    with suppress(KeyboardInterrupt):
        checkpointed(tmp_path / "run", [CutShort()])
    before = contents(tmp_path)
    with pytest.raises(dai.InputError, match="other data or settings"):
        checkpointed(tmp_path / "run", **change)
    assert contents(tmp_path) == before


def test_a_checkpoint_resumes_its_own_learner_and_goes_only_when_the_fit_has_finished(tmp_path):
    file, learn = tmp_path / "run", dai.gru_learner(DLS, **SMALL)
    with suppress(KeyboardInterrupt):
        fit(learn, 2, cbs=[dai.Checkpoint(file), CutShort()])
    fit(learn, 2, cbs=dai.Checkpoint(file))
    assert not list(tmp_path.iterdir()) and same_weights(learn.model, checkpointed(file).model)
    checkpointed(file, [CutShort(CancelFitException)])
    assert file.exists()
    file.write_text("my notes")
    with pytest.raises(dai.InputError, match="no checkpoint"):
        checkpointed(file)
    assert file.read_text() == "my notes"


def test_resuming_several_seeds_repeats_no_epoch(tmp_path):
    def stop(line):
        if "Seed 1" in line:
            raise KeyboardInterrupt

    lines, run = [], {"labels": LABELS["binary"], "model": "ensemble", "epochs": 1, "runs": 2}
    with pytest.raises(KeyboardInterrupt):
        dai.train(EVENTS, tmp_path, log=stop, **run)
    dai.train(EVENTS, tmp_path, resume=True, log=lines.append, **run)
    assert sum(line.startswith("epoch") for line in lines) == 1 and not (tmp_path / "unfinished").exists()


def test_a_checkpoint_that_another_fit_has_written_is_not_replaced(tmp_path):
    class Rival(Callback):
        def before_train(self):
            with suppress(KeyboardInterrupt):
                checkpointed(tmp_path / "run", [CutShort()], seed=1)

    with pytest.raises(dai.InputError, match="Another run"):
        checkpointed(tmp_path / "run", [Rival()])
