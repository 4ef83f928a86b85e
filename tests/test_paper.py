"""The paper's model and the 2016 program's commands."""

import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from sklearn.metrics import r2_score

import doctorai as dai
from doctorai.cli import main
from doctorai.paper.commands import batch_loss
from doctorai.paper.files import read_npz, read_patients, read_pickle, read_vectors, write_npz
from doctorai.paper.learners import logistic_learner, mlp_learner, paper_learner
from doctorai.paper.network import PaperArchitecture, PaperLoss, PaperNetwork

WIDTHS = {"codes": (30, 30), "timed": (40, 15)}


def paper(*arguments):
    return main(["paper", *map(str, arguments)])


@pytest.fixture(params=WIDTHS)
def original(request, shared_data):
    folder = shared_data / "original" / request.param
    return folder, json.loads((folder / "expected.json").read_text())


def test_losses_probabilities_and_gaps_are_the_2016_programs(original):
    folder, expected = original
    n_codes, n_labels = WIDTHS[folder.name]
    times = f"{folder}/times.test" * (folder.name == "timed")
    samples, _ = read_patients(f"{folder}/visits.test", n_codes, f"{folder}/labels.test", n_labels, times)
    network = read_npz(folder / "model.npz").requires_grad_(False)
    losses = [batch_loss(PaperLoss(network), samples, np.array([i])).item() for i in range(len(samples))]
    np.testing.assert_allclose(losses, [each["loss"] for each in expected], rtol=0, atol=1e-5)
    everyone = np.arange(len(samples))
    assert batch_loss(PaperLoss(network), samples, everyone).item() == pytest.approx(np.mean(losses), abs=1e-5)
    scores = network({name: torch.from_numpy(array) for name, array in samples.batch(everyone)[0].items()})
    wanted = np.concatenate([each["probabilities"] for each in expected])
    np.testing.assert_allclose(next(scores.probabilities()), wanted, rtol=0, atol=1e-5)
    if times:
        np.testing.assert_allclose(scores.gaps, np.concatenate([e["log_gap"] for e in expected]), rtol=0, atol=1e-5)


def test_a_converted_model_predicts_as_the_2016_program(original, tmp_path):
    folder, expected = original
    visits, is_timed = read_pickle(folder / "visits.test"), folder.name == "timed"
    gaps = read_pickle(folder / "times.test") if is_timed else [[1] * len(patient) for patient in visits]
    rows = [
        (f"{p}-{seen}", pd.Timestamp("2020-01-01") + pd.Timedelta(days=sum(gaps[p][: t + 1])), f"{p}-{seen}-{t}", code)
        for p, patient in enumerate(visits)
        for seen in range(1, len(patient))
        for t in range(seen)
        for code in patient[t]
    ]
    pd.DataFrame(rows, columns=["subject_id", "time", "visit_id", "code"]).to_csv(tmp_path / "e.csv", index=False)
    assert paper("convert", folder / "model.npz", "--out", tmp_path / "model") == 0
    assert main(["predict", f"{tmp_path}/model", f"{tmp_path}/e.csv", "--out", f"{tmp_path}/p.csv"]) == 0
    table = pd.read_csv(tmp_path / "p.csv")
    wide = table.pivot(index="subject_id", columns="code", values="probability").loc[table["subject_id"].unique()]
    np.testing.assert_allclose(wide, np.concatenate([each["probabilities"] for each in expected]), rtol=0, atol=1e-5)
    if is_timed:
        log_gaps = np.log(table.query("rank == 1")["days_to_visit"])
        np.testing.assert_allclose(log_gaps, np.concatenate([e["log_gap"] for e in expected]), rtol=0, atol=1e-5)
        assert table["is_new"].all(), "label 7 is not code 7"
    assert main(["evaluate", f"{tmp_path}/model", f"{tmp_path}/e.csv"]) == 1, "it cannot know who trained it"


def test_paper_test_prints_recall_and_r2_of_the_expected_outputs(original, capsys):
    folder, expected = original
    flags = ["[14,9]", "--time_file", folder / "times.test", "--predict_time", 1]
    files = [folder / name for name in ("model.npz", "visits.test", "labels.test")]
    assert paper("test", *files, *(flags if folder.name == "timed" else ["[12,12]"]), "--batch_size", 1) == 0
    printed = {name: float(value) for name, value in re.findall(r"(\S+):([-\d.]+)", capsys.readouterr().out)}
    truth = [set(visit) for patient in read_pickle(folder / "labels.test") for visit in patient[1:]]
    order = np.argsort(-np.concatenate([each["probabilities"] for each in expected]))
    for k in (10, 20, 30):
        recalls = [len(true & set(best[:k])) / len(true) for true, best in zip(truth, order, strict=True)]
        assert printed[f"recall@{k}"] == pytest.approx(np.mean(recalls), abs=1e-6)
    if folder.name == "timed":
        days = np.concatenate([patient[1:] for patient in read_pickle(folder / "times.test")])
        r2 = r2_score(np.log(days + 1e-8), np.concatenate([each["log_gap"] for each in expected]))
        assert printed["R2"] == pytest.approx(r2, abs=1e-5)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Patients whose next code is the last plus one. Some have one visit, and one visit is empty."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for split, n in {"train": 120, "valid": 20, "test": 20}.items():
        visits = [[[(first + t) % 12] for t in range(rng.integers(1, 6))] for first in rng.integers(0, 12, n).tolist()]
        visits[0] = [[1], [], [3]]
        Path(f"v.{split}").write_bytes(pickle.dumps(visits, 2))
        Path(f"t.{split}").write_bytes(pickle.dumps([[0] + [30] * (len(each) - 1) for each in visits], 2))
    return ["train", "v", 12, "v", 12, "out", "--hidden_dim_size", "[16]", "--embed_size", 8, "--batch_size", 10]


def test_paper_train_learns_and_writes_each_improvement(files, capsys):
    assert paper(*files, "--n_epochs", 4, "--time_file", "t", "--predict_time", 1, "--verbose") == 0
    out = capsys.readouterr().out
    losses = np.array(re.findall(r"Validation cross entropy:([\d.]+)", out), float)
    assert losses[-1] < losses[0] and "fewer than two visits" in out
    improved = np.flatnonzero(losses == np.minimum.accumulate(losses))
    assert sorted(map(str, Path().glob("out*"))) == [f"out.{epoch}.npz" for epoch in improved]
    assert paper("test", "out.0.npz", "v.test", "v.test", "[16]", "--time_file", "t.test", "--predict_time", 1) == 0
    assert paper("test", "out.0.npz", "v.test", "v.test", "[16]") == 1
    assert paper(*files) == 1
    assert "give --time_file" in (errors := capsys.readouterr().err) and "already holds a model" in errors


def test_frozen_vectors_stay_and_can_come_from_their_own_file(files, capsys):
    vectors = np.random.default_rng(0).normal(size=(12, 5)).astype("f4")
    Path("vectors").write_bytes(pickle.dumps(vectors))
    assert paper(*files, "--n_epochs", 1, "--embed_file", "vectors", "--embed_finetune", 0) == 0
    weights = dict(np.load("out.0.npz"))
    assert (weights.pop("W_emb") == vectors).all()
    np.savez("frozen.npz", **weights)
    assert paper("convert", "frozen.npz", "--out", "model") == 1 and "--embed_file" in capsys.readouterr().err
    assert paper("convert", "frozen.npz", "--out", "model", "--embed_file", "vectors") == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.valid", [[[1], [12]]], "has code 12"),
        ("v.valid", [[[1], [-1]]], "has code -1"),
        ("v.valid", [[[1], [1.5]]], "has code 1.5"),
        ("v.valid", [[["428"], ["1"]]], "has a str"),
        ("v.valid", [[1, 2]], "not a list of patients"),
        ("v.valid", {"a": 1}, "not a list of patients"),
        ("v.valid", [[[1]]], "has two visits"),
        ("t.valid", [[0, 3]], "has 1 patients"),
        ("t.valid", [[0]] * 20, "Patient 0 has 1 visits"),
        ("t.valid", [[0, -3]], "gap of -3"),
    ],
)
def test_a_wrong_file_is_named(files, capsys, name, content, message):
    Path(name).write_bytes(pickle.dumps(content))
    assert paper(*files, "--time_file", "t") == 1
    assert message in (error := capsys.readouterr().err) and name in error and error.count("\n") == 1


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_arrays_are_read_in_every_protocol(tmp_path, protocol):
    path, matrix = tmp_path / "data", np.arange(6.0).reshape(2, 3) + 200
    ragged = np.array([[[1], [2, 3]], [[np.int64(4)], np.array([], int), np.array([200], "u1")]], object)
    path.write_bytes(pickle.dumps(ragged, protocol))
    assert read_pickle(path) == [[[1], [2, 3]], [[4], [], [200]]]
    for form in (matrix, np.asfortranarray(matrix), matrix.astype(">f4"), matrix.tolist()):
        path.write_bytes(pickle.dumps(form, protocol))
        assert (read_vectors(path) == matrix).all()


def test_python_2_writes_an_arrays_bytes_as_a_string(tmp_path):
    array = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR(I1\n(I2\ntcnumpy\ndtype\n"
    state = b"(S'i2'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntbI00\nS'\\xc8\\x00\\x01\\x01'\ntb."
    (tmp_path / "data").write_bytes(array + state)
    assert read_pickle(tmp_path / "data") == [200, 257]


def test_a_pickle_that_names_anything_else_is_refused_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    hidden = np.array([MakesFolder()], object)
    for content in (*map(pickle.dumps, (MakesFolder(), hidden, np.load, np.array(["a"]))), b"", b"a,b\n1,2"):
        (tmp_path / "data").write_bytes(content)
        with pytest.raises(dai.InputError, match="cannot be read"):
            read_pickle(tmp_path / "data")
    np.savez(tmp_path / "model.npz", W_emb=hidden)
    for name in ("model.npz", "data"):
        with pytest.raises(dai.InputError, match="does not hold the weights"):
            read_npz(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_weights_mean_the_same_at_any_dropout_rate(tmp_path):
    torch.manual_seed(0)
    network, n = PaperNetwork(1, 2, PaperArchitecture(embedding_size=3, hidden_sizes=[4], dropout=0.2)), 20_000
    ones = torch.ones(n, dtype=torch.long)
    batch = {"codes": 0 * ones, "offsets": torch.arange(n + 1), "weights": ones.float(), "lengths": ones}
    write_npz(network, tmp_path / "model.npz")
    noisy = network.states(batch)
    assert (noisy == 0).float().mean() == pytest.approx(0.2, abs=0.01)
    assert torch.allclose(noisy.mean(0), read_npz(tmp_path / "model.npz").states(batch)[0], rtol=0.02, atol=0)


def test_help_needs_no_torch():
    code = "import sys; from doctorai.paper.arguments import build_parser as b; b().format_help(); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.fixture(scope="module")
def events():
    return dai.synthetic_events(400)


def test_the_papers_learner_trains_saves_and_loads(events, tmp_path):
    learn = paper_learner(dai.next_visit_dls(events), embedding_size=16, hidden_sizes=[16, 8], metrics=[])
    with learn.no_bar(), learn.no_logging():
        learn.fit(3)
        probabilities, _ = learn.get_preds()
    assert learn.history.table()["valid_loss"].is_monotonic_decreasing and learn.dls.train.size == 100
    assert isinstance(learn.opt.opt, torch.optim.Adadelta) and learn.opt.hypers[0]["lr"] == 1
    assert torch.allclose(probabilities.sum(1), torch.tensor(1.0))
    dai.save_model(learn, tmp_path)
    pd.testing.assert_frame_equal(dai.load_model(tmp_path).predict(events), learn.predict(events))
    with pytest.raises(dai.InputError, match="next-visit tasks only"):
        paper_learner(dai.outcome_dls(dai.synthetic_events(100, icu=True), "los-3", notes=False))


def test_the_papers_learner_resumes_from_a_checkpoint(events, tmp_path):
    def fitted(*callbacks):
        learn = paper_learner(dls, embedding_size=8, hidden_sizes=[8], metrics=[])
        with learn.no_bar(), learn.no_logging():
            learn.fit(2, cbs=list(callbacks))
        return learn.model.W_output

    class StopAfterOne(Callback):
        order = 99

        def after_epoch(self):
            raise CancelFitException

    dls = dai.next_visit_dls(events)
    assert not fitted(dai.Checkpoint(tmp_path / "state"), StopAfterOne()).equal(whole := fitted())
    assert fitted(dai.Checkpoint(tmp_path / "state")).equal(whole)


@pytest.mark.parametrize(("make", "options"), [(logistic_learner, {}), (mlp_learner, {"hidden_size": 200})])
def test_the_learnt_baselines_beat_the_most_common_codes(events, make, options):
    learn = make(dai.next_visit_dls(events), metrics=[], **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(4)
    assert dai.metric(learn.predictions(), "recall@10") > dai.metric(learn.baselines()["most common"], "recall@10")
