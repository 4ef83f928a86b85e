"""One set of checks for every encoder, and RETAIN and the Transformer against plain references."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import doctorai as dai
from doctorai.models import retain as retain_module
from doctorai.models.retain import Retain
from doctorai.models.transformer import CausalTransformer
from doctorai.training.internals import attention_weights, patient_embeddings
from doctorai.training.neural.learner import build_learner

SMALL = {"embedding_size": 16, "hidden_sizes": [16], "metrics": []}
CASES = [(encoder, task) for encoder in ("retain", "transformer") for task in ("next-visit", "outcome")]
LENGTHS = st.lists(st.integers(1, 9), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def data():
    visits, stays = dai.synthetic_events(300), dai.synthetic_events(300, icu=True)
    outcome = dai.outcome_dls(stays, "los-3", step="4h", notes=False)
    return {"next-visit": (visits, dai.next_visit_dls(visits)), "outcome": (stays, outcome)}


@pytest.fixture(scope="module", params=[*CASES, ("paper", "next-visit")], ids="-".join)
def trained(request, data):
    encoder, task = request.param
    events, dls = data[task]
    learn = build_learner(dls, encoder=encoder, **SMALL)
    with learn.no_bar(), learn.no_logging():
        learn.fit(3)
    return learn, events


def logits(output):
    return output if isinstance(output, torch.Tensor) else output.logits()


def test_it_learns_and_every_weight_has_a_gradient(trained):
    learn, _ = trained
    losses = learn.history.table()["train_loss"]
    assert losses.iloc[-1] < losses.iloc[0]
    batch, *targets = learn.dls.one_batch()
    gradients = torch.autograd.grad(learn.loss_func(learn.model.train()(batch), *targets), [*learn.model.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_the_batch_size_changes_no_prediction(trained):
    learn, _ = trained
    with learn.no_bar():
        alone, together = (learn.get_preds(dl=learn.dls.valid.new(bs=size))[0] for size in (1, 100))
    assert torch.allclose(alone, together, atol=1e-5)


def test_no_step_sees_a_later_one_or_another_patient(trained):
    learn, _ = trained
    batch = learn.dls.valid.tensors(np.arange(6))[0]
    batch["rows"], batch["weights"] = torch.arange(int(batch["lengths"].sum())), batch["weights"].requires_grad_()
    start, length = int(batch["lengths"].cumsum(0)[batch["lengths"].argmax()]), int(batch["lengths"].max())
    start -= length
    (gradient,) = torch.autograd.grad(learn.model.eval().states(batch)[start + 1].square().sum(), batch["weights"])
    seen = torch.repeat_interleave(batch["offsets"].diff())[gradient != 0].unique().tolist()
    assert length > 2 and set(seen) <= {start, start + 1}
    assert len(seen) == 2 or learn.dls.task.mode != "next-visit"


def test_a_saved_model_predicts_and_embeds_alike(trained, tmp_path):
    learn, events = trained
    dai.save_model(learn, tmp_path)
    pd.testing.assert_frame_equal(dai.load_model(tmp_path).predict(events), learn.predict(events))
    embeddings = patient_embeddings(learn, events)
    pd.testing.assert_frame_equal(patient_embeddings(tmp_path, events), embeddings)
    assert embeddings.shape[1] == 16 and embeddings.index.is_unique
    answered = learn.predict(events).dropna(subset="probability")[embeddings.index.names].drop_duplicates()
    is_finite = np.isfinite(embeddings).all(axis=1)
    assert set(embeddings[is_finite].index) == set(answered.set_index(embeddings.index.names).index)


@pytest.mark.parametrize(("encoder", "task"), CASES)
def test_attention_sums_to_one_and_changes_no_output(data, encoder, task):
    events, dls = data[task]
    learn, batch = build_learner(dls, encoder=encoder, **SMALL), dls.one_batch()[0]
    table = attention_weights(learn, events)
    table = table[table.pop("reason").isna()] if "reason" in table else table
    assert np.allclose(table.groupby([*table.columns[:-2]])["attention"].sum(), 1, atol=1e-5)
    assert torch.allclose(logits(learn.model(batch, [])), logits(learn.model(batch)), atol=1e-6)


@pytest.mark.parametrize("task", ["next-visit", "outcome"])
def test_retains_output_is_its_linear_head_over_the_attended_embeddings(data, task):
    dls, kept = data[task][1], []
    network, batch = build_learner(dls, encoder="retain").model.eval(), dls.one_batch()[0]
    output, (attention,) = logits(network(batch, kept)), kept
    terms = attention.alpha[:, None] * attention.beta * network.embedding(batch)[attention.step]
    head = getattr(network.head, "linear", network.head)
    summed = torch.zeros_like(output).index_add(0, attention.prediction, terms @ head.weight.T)
    assert torch.allclose(output, summed + head.bias, atol=1e-5)


@given(LENGTHS, st.integers(1, 10))
def test_retain_is_two_grus_run_back_from_each_step(lengths, reach):
    torch.manual_seed(0)
    retain, x, expected = Retain(6, [8], reach).eval(), torch.randn(sum(lengths), 6), []
    for patient in x.split(lengths):
        for t in range(len(patient)):
            v = patient[: t + 1].flip(0)[:reach]
            alpha = retain.alpha(retain.alpha_gru.layers[0](v)[0]).softmax(0)
            expected.append((alpha * retain.beta(retain.beta_gru.layers[0](v)[0]).tanh() * v).sum(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retain_module, "MAX_PAIRS", 20)
        assert torch.allclose(retain(x, torch.tensor(lengths), torch.arange(len(x))), torch.stack(expected), atol=1e-5)


@given(LENGTHS, st.integers(1, 10))
def test_the_transformer_is_torchs_own_layer_under_a_causal_mask(lengths, reach):
    torch.manual_seed(0)
    ours, x, maps = CausalTransformer(8, (12,), 2, reach), torch.randn(sum(lengths), 8), []
    stock, layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, norm_first=True), ours.layers[0]
    stock.self_attn.in_proj_weight, stock.self_attn.in_proj_bias = layer.project.weight, layer.project.bias
    stock.self_attn.out_proj, stock.linear1, stock.linear2 = layer.mix, layer.feed[1], layer.feed[3]
    states = ours(x, torch.tensor(lengths), kept=maps)
    for patient, own, band in zip(x.split(lengths), states.split(lengths), maps[0].split(lengths, 1), strict=True):
        ago = torch.arange(len(patient))[:, None] - torch.arange(len(patient))
        mask = (-torch.tensor([1, 1 / 8])[:, None, None] * ago).masked_fill((ago < 0) | (ago >= reach), -torch.inf)
        assert torch.allclose(own, stock(patient, mask), atol=1e-5)
        dense = stock.self_attn(*[stock.norm1(patient)] * 3, attn_mask=mask, average_attn_weights=False)[1]
        assert torch.allclose(band[:, -1, : len(patient)], dense[:, -1].flip(1)[:, :reach], atol=1e-5)
    assert torch.autograd.grad(states.square().sum(), maps)[0].any()


@pytest.mark.parametrize("encoder", ["retain", "transformer"])
def test_memory_grows_only_with_the_length_of_a_history(encoder):
    def saved_for_backward(steps):
        x, lengths, sizes = torch.randn(steps, 8), torch.tensor([steps]), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            if encoder == "retain":
                assert Retain(8, [4])(x, lengths, torch.arange(steps)).isfinite().all()
            else:
                assert CausalTransformer(8, (8,))(x, lengths).isfinite().all()
        return sum(sizes)

    assert saved_for_backward(10_000) < 10.5 * saved_for_backward(1000)


@pytest.mark.parametrize(("encoder", "task"), [*CASES, ("paper", "next-visit")])
def test_it_trains_in_mixed_precision(data, encoder, task):
    dls = data[task][1]
    learn, (batch, *targets) = build_learner(dls, encoder=encoder, **SMALL), dls.one_batch()
    with torch.autocast("cpu", torch.bfloat16):
        output = learn.model.eval()(batch)
    loss = learn.loss_func(output, *targets)
    loss.backward()
    assert loss.item() == pytest.approx(learn.loss_func(learn.model(batch), *targets).item(), rel=0.01)


def test_a_gru_has_no_attention_to_give(data):
    events, dls = data["next-visit"]
    with pytest.raises(dai.InputError, match="no attention"):
        attention_weights(build_learner(dls, **SMALL), events)
