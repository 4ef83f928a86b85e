"""Work and memory that must not grow with the codes, or with one patient's visits. Nothing is timed."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import doctorai as dai
from doctorai.explain.gradients import differentiable, log_odds
from doctorai.training.neural.exactness import in_float32, repeatable


class Largest(TorchDispatchMode):
    """The most numbers in any tensor that is made."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max([self.size, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


def loaders(visits, codes):
    subject, order = np.arange(len(visits)).repeat(visits), np.concatenate([np.arange(n) for n in visits])
    code = np.random.default_rng(0).integers(codes, size=4 * len(subject)).astype(str)
    events = pd.DataFrame({"subject_id": subject.repeat(4), "visit_order": order.repeat(4), "code": code})
    return dai.next_visit_dls(events.assign(split="train"), device="cpu")


def test_explaining_holds_no_row_of_logits_for_each_point_of_a_path():
    dls = loaders([3] * 500, 5000)
    learn = dai.gru_learner(dls, **SMALL)
    with Largest() as largest:
        dai.global_importance(learn, "train", label=dls.task.labels[-1])
    assert largest.size < 100 * dls.c


@pytest.mark.parametrize("common", [None, 5])
def test_one_labels_log_odds_and_gradient_are_those_of_the_whole_row(common):
    dls = loaders([4] * 20, 12)
    model = dai.gru_learner(dls, **SMALL, common_labels=common, rare_size=3).model.eval()
    batch = dls.train.tensors(np.arange(20))[0]
    output, labels = model(batch | {"weights": batch["weights"].requires_grad_()}), np.arange(60) % dls.c
    both = log_odds(output, labels, dls.task), output.logits()[np.arange(60), labels]
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), batch["weights"], retain_graph=True) for each in both))


@pytest.mark.parametrize("learner", [dai.gru_learner, dai.retain_learner, dai.transformer_learner])
def test_a_very_long_patient_comes_in_parts_with_the_same_answers(learner, monkeypatch):
    dls = loaders([4] * 10 + [1100] + [4] * 10, 40)
    learn = learner(dls, **SMALL)
    learn.remove_cb(learn.progress)
    whole = learn.get_preds(0, with_loss=True)
    monkeypatch.setattr("doctorai.data.batches.samples.MOST_PAIRS", 10_000)
    for loader in (learn.dls.train, learn.dls.train.new(shuffle=False)):
        sizes = [len(batch["history_labels"]) for batch, *_ in loader]
        assert len(sizes) == len(loader) and max(sizes) < 11_000
    torch.testing.assert_close(learn.get_preds(0, with_loss=True), whole)
    np.testing.assert_allclose(learn.predictions("train").scores(), whole[0], atol=1e-6)
    batch, labels = learn.dls.train.tensors(np.array([10]))
    everything = dls.train.tensors(np.array([10]))[1]
    assert len(batch["rows"]) < 300 and torch.equal(labels, everything[batch["rows"]])
    assert len(learn.dls.train.show_batch((batch, labels), show=False)) == 1


def test_off_the_cpu_dropout_and_the_loss_read_no_number_back():
    """A tensor on the `meta` device has no values, so any step that would wait for a GPU fails."""
    dls = loaders([4] * 20, 12)
    head = dai.gru_learner(dls, **SMALL, common_labels=5).model.head.to("meta").train()
    batch, labels = dls.train.new(device="meta").tensors(np.arange(20))
    head(torch.zeros(60, 16, device="meta"), batch).cross_entropy(labels).backward()
    assert head.weight.grad.shape == head.weight.shape


def test_a_fit_and_a_prediction_run_under_the_settings_that_a_gpu_gets_and_put_them_back(monkeypatch):
    dls, gpu, seen = loaders([4] * 20, 12), torch.device("cuda"), set()
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr("doctorai.training.neural.callbacks.repeatable", lambda device: repeatable(gpu))
    for module in ("learner", "predictor"):
        monkeypatch.setattr(f"doctorai.training.neural.{module}.in_float32", lambda device: in_float32(gpu))

    def settings():
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.allow_tf32

    learn = dai.gru_learner(dls, **SMALL)
    learn.model.register_forward_hook(lambda model, *_: seen.add((model.training, *settings())))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        learn.validate(0)
    assert seen == {(True, True, True), (False, False, False)} and settings() == (False, True)


def test_explaining_leaves_tiny_numbers_as_they_were():
    with differentiable(dai.gru_learner(loaders([3] * 20, 12), **SMALL).predictor()):
        pass
    assert np.float32(1e-30) * np.float32(1e-10) > 0
