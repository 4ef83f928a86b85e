"""The fast layers against plain torch."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import SMALL, fit, ward
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import doctorai as dai
from doctorai.models import scores as scores_module
from doctorai.models.dropout import LockedDropout
from doctorai.models.embedding import Scaler, TanhEmbedding, fill_forward
from doctorai.models.gru import WeightDropGRU, fast_gru, packing_of, stock_gru
from doctorai.models.losses import NextVisitLoss
from doctorai.models.outcomes import DECAYS, summarise
from doctorai.models.scores import multi_hot
from doctorai.training.neural.hardware import MixedPrecision

all_lengths = st.lists(st.integers(1, 7), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def dls():
    return dai.next_visit_dls(dai.synthetic_events(120), device="cpu")


def assert_same_gradients(one, other, inputs):
    assert_close(one, other)
    direction = torch.randn_like(one)
    assert_close(*(torch.autograd.grad(output, inputs, direction, retain_graph=True) for output in (one, other)))


@given(all_lengths)
def test_the_gru_equals_torchs_in_values_and_gradients(lengths):
    torch.manual_seed(0)
    gru, x = WeightDropGRU(3, (5, 4)).double(), torch.randn(sum(lengths), 3).double().requires_grad_()
    one_by_one = torch.cat([gru.layers[1](gru.layers[0](patient)[0])[0] for patient in x.split(lengths)])
    assert_same_gradients(gru(x, torch.tensor(lengths)), one_by_one, [x, *gru.parameters()])


@given(all_lengths)
def test_the_path_that_cuda_takes_equals_the_fast_one(lengths):
    torch.manual_seed(0)
    layer, x = nn.GRU(3, 4).double(), torch.randn(sum(lengths), 3).double().requires_grad_()
    dropped, packing = F.dropout(layer.weight_hh_l0), packing_of(torch.tensor(lengths))
    outputs = [run(layer, dropped, x, packing) for run in (fast_gru, stock_gru)]
    assert_same_gradients(*outputs, [x, *layer.parameters()])


def test_the_gru_passes_gradcheck():
    gru, x = WeightDropGRU(2, (3,)).double(), torch.randn(6, 2).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x, *weights: gru(x, torch.tensor([2, 3, 1])), (x, *gru.parameters()))


@pytest.mark.parametrize("cells", [1, 1 << 20])
def test_the_chunked_loss_equals_torchs(dls, monkeypatch, cells):
    monkeypatch.setattr(scores_module, "CPU_CHUNK_CELLS", cells)
    network = fit(dai.gru_learner(dls, **SMALL), 1).model.eval().double()
    batch, labels, _ = dls.train.tensors(np.arange(len(dls.train.dataset)))
    scores = network({name: each.double() if each.is_floating_point() else each for name, each in batch.items()})
    truth = multi_hot(labels, len(dls.task.labels)).double()
    plain = F.binary_cross_entropy_with_logits(scores.logits(), truth, reduction="sum") / len(truth)
    assert len(truth) > 200
    weights = [each for name, each in network.named_parameters() if not name.startswith("gap_head")]
    assert_same_gradients(scores.cross_entropy(labels), plain, weights)
    assert_close(torch.cat(list(scores.probabilities())), scores.logits().sigmoid())
    assert_close(scores.top(5)[1], scores.logits().sigmoid().topk(5).values)


def test_the_embedding_is_the_tanh_of_a_multi_hot_product():
    embedding = TanhEmbedding(4, 3)
    x = torch.tensor([[1.0, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 1]])
    bags = embedding(torch.tensor([0, 2, 3]), torch.tensor([0, 2, 2, 3]))
    assert_close(bags, (x @ embedding.weight + embedding.bias).tanh())


def test_locked_dropout_keeps_one_mask_for_each_patient():
    torch.manual_seed(0)
    dropped = LockedDropout(0.25)(torch.ones(4, 4000), torch.tensor([0, 0, 1, 1]))
    assert dropped[0].equal(dropped[1]) and dropped[2].equal(dropped[3]) and not dropped[0].equal(dropped[2])
    assert dropped.mean().item() == pytest.approx(1, abs=0.03)
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)


def test_weight_dropout_reaches_every_layer_and_every_parameter_learns(dls):
    learn = dai.gru_learner(dls, **SMALL, weight_dropout=0.5)
    network, (batch, *targets) = deepcopy(learn.model).train(), dls.one_batch()
    learn.loss_func(network(batch), *targets).backward()
    assert all(each.grad is not None and each.grad.abs().sum() > 0 for each in network.parameters())
    for layer in network.encoder.layers:
        assert (layer.weight_hh_l0.grad == 0).float().mean().item() == pytest.approx(0.5, abs=0.1)


def test_l2_covers_matrices_and_no_bias():
    module, logits, labels = nn.Linear(3, 2), torch.zeros(1, 2), torch.tensor([[0]])
    added = NextVisitLoss(l2=0.1, model=module)(logits, labels) - NextVisitLoss()(logits, labels)
    assert_close(added, 0.1 * module.weight.square().sum())


def test_no_value_is_carried_over_from_another_stay():
    values, measured = torch.tensor([[5.0], [0.0], [0.0], [7.0]]), torch.tensor([[True], [False], [False], [True]])
    assert fill_forward(values, measured, torch.tensor([2, 2]))[0].ravel().tolist() == [5, 5, 0, 7]


def test_scaling_is_a_bounded_asinh():
    values = torch.tensor([[-1e30], [-3.0], [1.0], [9.0], [torch.nan]])
    expected = ((values - 1) / 2).nan_to_num(0).clamp(-27, 27).asinh()
    assert_close(Scaler([1.0], [2.0])(values), expected, atol=1e-3, rtol=0)


@given(all_lengths)
def test_summaries_are_weighted_means(lengths):
    torch.manual_seed(0)
    values, measured = torch.randn(sum(lengths), 1), torch.rand(sum(lengths), 1) < 0.6
    summaries = summarise(values, measured, torch.tensor(lengths))
    for row, own, known in zip(summaries, values.split(lengths), measured.split(lengths), strict=True):
        for mean, decay in zip(row, DECAYS, strict=False):
            weights = np.exp(-decay * np.arange(len(own))[::-1] / len(own)) * known.ravel().numpy()
            expected = np.average(own.ravel(), weights=weights) if known.any() else 0
            assert mean.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("make", ["gru_learner", "retain_learner", "transformer_learner"])
def test_mixed_precision_learns_as_float32_does(dls, make):
    events, labels = ward(80)
    for loaders in (dls, dai.outcome_dls(events, labels["binary"], "6h", device="cpu")):
        learners = [fit(getattr(dai, make)(loaders, **SMALL, cbs=cbs), 1) for cbs in ([], [MixedPrecision()])]
        plain, mixed = (learn.history.records[-1]["valid_loss"] for learn in learners)
        assert mixed == pytest.approx(plain, rel=0.02) and mixed != plain
    assert torch.get_float32_matmul_precision() == "highest" and not torch.is_autocast_enabled("cpu")
