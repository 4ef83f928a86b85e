"""The default ensemble, its perceptron, and fits that run side by side."""

import json
import os
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fitted_trees, same_weights, ward
from joblib import cpu_count
from scipy.sparse import csr_matrix
from scipy.special import ndtri
from scipy.stats import rankdata

import doctorai as dai
from doctorai import cores
from doctorai.training.features import features_of
from doctorai.training.perceptron import knots_of, normal_scores
from doctorai.training.registry import Run
from doctorai.workflows.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning")
two_cores = pytest.mark.skipif(cpu_count() < 2, reason="needs two cores")
EVENTS, LABELS = ward(200)
QUICK = {"labels": LABELS["binary"], "window": "6h", "epochs": 2, "set": {"xgboost.rounds": 5}, "log": len}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    dai.train(EVENTS, out := tmp_path_factory.mktemp("ensemble"), **QUICK)
    return out


def test_outcomes_get_the_ensemble_from_events_or_a_saved_cohort(folder, tmp_path):
    kinds = [each.kind for each in dai.load_model(folder).predictor.members]
    assert kinds == ["network", "trees", "perceptron"]
    dai.save_cohort(dai.outcome_dls(EVENTS, LABELS["binary"], "6h"), tmp_path / "cohort")
    dai.train(tmp_path / "cohort", tmp_path / "model", epochs=2, set=QUICK["set"], log=len)
    assert dai.load_model(tmp_path / "model").predictor.state() == dai.load_model(folder).predictor.state()
    defaults = {None: "gru", "onset": "gru", "los-3": "ensemble", "sepsis": "xgboost"}
    assert {task: Settings(task=task).model for task in defaults} == defaults


def test_it_starts_from_another_ensemble(folder, tmp_path):
    dai.train(EVENTS, tmp_path, **QUICK | {"init": folder, "set": {"gru.lr": 0, "xgboost.rounds": 5}})
    first, second = (dai.load_model(each).predictor for each in (folder, tmp_path))
    assert same_weights(first.members[0].module, second.members[0].module)
    assert second.weights[0] > 0.75


def test_it_resumes_to_the_same_model(folder, tmp_path):
    def stop(line):
        if line.startswith("epoch 2"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dai.train(EVENTS, tmp_path, **QUICK | {"log": stop})
    lines = []
    dai.train(EVENTS, tmp_path, resume=True, **QUICK | {"log": lines.append})
    assert not any(line.startswith("epoch 1") for line in lines)
    assert dai.load_model(tmp_path).predictor.state() == dai.load_model(folder).predictor.state()


@pytest.mark.parametrize("method", [None, "integrated-gradients", "gradient-shap", "tree-shap"])
def test_it_is_explained_by_any_members_method(folder, method):
    subject = LABELS["binary"]["subject_id"].iloc[0]
    table = dai.explain_prediction(dai.load_model(folder), EVENTS, subject, LABELS["binary"], method=method)
    assert table["contribution"].sum() == pytest.approx(table.attrs["output"] - table.attrs["baseline"], abs=0.01)
    assert table.attrs["method"].startswith("the members'") and ("with" in table.attrs["method"]) == bool(method)


def test_normal_scores_are_those_of_the_ranks():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.lognormal(size=5000), rng.integers(1, 4, 5000), rng.integers(1, 9, 5000)]).astype("f4")
    z = normal_scores(csr_matrix(x), knots_of(csr_matrix(x), np.array([True, True, False]))).toarray()
    expected = ndtri((rankdata(x[:, :2], axis=0) - 0.5) / len(x))
    assert np.abs(z[:, :2] - expected)[np.abs(expected) < 1.8].max() < 0.08
    assert np.array_equal(z[:, 2], x[:, 2])


@pytest.mark.parametrize("mode", ["binary", "multiclass", "multilabel", "regression"])
def test_the_perceptron_learns_and_its_contributions_are_integrated_gradients(mode):
    cohort, state = dai.outcome_dls(EVENTS, LABELS[mode], "6h").cohort, torch.get_rng_state()
    learner = Run("perceptron", 0, Settings("perceptron")).fit(cohort)
    assert torch.equal(torch.get_rng_state(), state)
    assert dai.metric(learner.predictions("train"), "r2" if mode == "regression" else "auroc") > 0.7
    fitted, batch = learner.predictor(), cohort["test"].batch(np.arange(3))[0]
    x = fitted.terms.of(features_of(batch, cohort.task.layout))
    z = torch.tensor(normal_scores(x, fitted.knots).toarray(), dtype=torch.float64)
    first, second = (torch.tensor(each, dtype=torch.float64) for each in (fitted.first, fitted.second))
    path = ((torch.arange(400) + 0.5)[:, None, None] / 400 * z).requires_grad_()
    sums = torch.cat([path, path.abs()], 2) @ first[:-1] + first[-1]
    (torch.nn.functional.silu(sums[..., : len(second)]) @ second + sums[..., len(second) :])[..., 0].sum().backward()
    parts, start = fitted.parts(x, 0)
    np.testing.assert_allclose(parts, (path.grad.mean(0) * z)[x.tocoo().coords], atol=1e-4)
    np.testing.assert_allclose(np.bincount(x.tocoo().row, parts) + start, fitted.margins(x)[:, 0], atol=1e-4)


def test_the_perceptron_finds_nothing_in_chance():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(3000, 40))).add_prefix("x").assign(died=rng.random(3000) < 0.4)
    learner = Run("perceptron", 0, Settings("perceptron")).fit(dai.table_dls(table, "died").cohort)
    assert dai.metric(learner.predictions("test"), "auroc") == pytest.approx(0.5, abs=0.08)


@two_cores
def test_jobs_run_side_by_side_each_on_its_share(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    both = threading.Barrier(2, timeout=30)

    def job():
        both.wait()
        return cores.allowed_cores(), threading.current_thread() is threading.main_thread()

    assert cores.in_threads([job, job]) == [(1, True), (1, False)]
    assert cores.allowed_cores() == 2
    with pytest.raises(ZeroDivisionError):
        cores.in_threads([int, lambda: 1 / 0])


@two_cores
def test_side_by_side_gives_what_one_core_gives(folder, tmp_path, monkeypatch):
    dls = dai.next_visit_dls(dai.synthetic_events(200))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    alone = fitted_trees(dls).predictor()
    dai.train(EVENTS, tmp_path / "one", runs=2, **QUICK)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert len(alone.boosters) > 2 and fitted_trees(dls).predictor().state() == alone.state()
    dai.train(EVENTS, tmp_path / "members", **QUICK)
    dai.train(EVENTS, tmp_path / "two", runs=2, **QUICK)
    one, two = (json.loads((tmp_path / name / "metrics.json").read_text())["runs"] for name in ("one", "two"))
    for seed in "01":
        assert one[seed] == pytest.approx(two[seed], abs=1e-4)
    risks = [dai.load_model(each).predict(EVENTS, LABELS["binary"]) for each in (folder, *tmp_path.iterdir())]
    for each in risks[1:]:
        pd.testing.assert_frame_equal(each, risks[0], atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads GNU OpenMP's own account of its settings")
def test_the_threads_of_torch_sleep_early_and_the_environment_is_as_it_was():
    script = "import os, doctorai; doctorai.Checkpoint; assert 'GOMP_SPINCOUNT' not in os.environ"
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name} | {"OMP_DISPLAY_ENV": "VERBOSE"}
    said = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True).stderr
    counts = {line.split()[-1] for line in said.splitlines() if "GOMP_SPINCOUNT" in line}
    assert counts == {f"'{cores.BRIEF_WAITS['GOMP_SPINCOUNT']}'"}
