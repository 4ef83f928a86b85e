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


def test_explaining_leaves_tiny_numbers_as_they_were():
    with differentiable(dai.gru_learner(loaders([3] * 20, 12), **SMALL).predictor()):
        pass
    assert np.float32(1e-30) * np.float32(1e-10) > 0
