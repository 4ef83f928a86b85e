"""fastai's verbs, and what must hold for every kind of learner."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.tracker import ReduceLROnPlateau
from helpers import SMALL, fit, fitted_trees, same_weights, small_gru, visits_table
from torch import nn

import doctorai as dai
from doctorai.data.events.timeline import Timeline
from doctorai.training.model import DriftWarning
from doctorai.training.neural.learner import FusedAdam

KINDS = {
    "gru": small_gru,
    "trees": fitted_trees,
    "ensemble": lambda dls: dai.ensemble_learner([small_gru(dls), fitted_trees(dls)]),
}


@pytest.fixture(scope="module")
def events():
    return dai.synthetic_events(200)


@pytest.fixture(scope="module")
def dls(events):
    return dai.next_visit_dls(events, device="cpu")


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def learn(kind, dls):
    return KINDS[kind](dls)


def test_deleting_the_test_patients_changes_no_saved_byte(kind, events, dls, tmp_path):
    ids = np.array(events["subject_id"].cat.categories, object)
    kept = events[events["subject_id"].isin(ids[dai.SplitRule().assign(ids, np.zeros(len(ids))) != "test"])]
    for name, loaders in {"all": dls, "kept": dai.next_visit_dls(kept, device="cpu")}.items():
        learn = KINDS[kind](loaders)
        learn.calibrate()
        dai.save_model(learn, tmp_path / name)
    assert len(kept) < len(events)
    assert (tmp_path / "all/model.json").read_text() == (tmp_path / "kept/model.json").read_text()


def test_a_later_visit_changes_no_earlier_prediction(learn, events):
    visits = events[events["code"].str.startswith("DIAGNOSIS")]
    last_two = visits.index[visits.groupby("subject_id")["time"].rank("dense", ascending=False) <= 2]
    changed = events.copy()
    changed.loc[last_two, "code"] = visits["code"].iloc[0]
    changed.loc[last_two, "time"] += pd.Timedelta(days=400)
    model = learn.as_model()
    before, after = (model.predictions(labelled(model, each)) for each in (events, changed))
    is_last = ~before.ids["subject_id"].duplicated(keep="last").to_numpy()
    np.testing.assert_allclose(before.scores()[~is_last], after.scores()[~is_last], atol=1e-6)
    assert not np.allclose(before.scores()[is_last], after.scores()[is_last], atol=1e-6)


def labelled(model, events):
    return model.task.labelled(Timeline(dai.read_events(events)), None, Counter()).samples


def test_every_patient_gets_their_own_answer_in_order(learn, events):
    ids = list(events["subject_id"].unique()[[7, 2, 11]])
    odd = pd.DataFrame({"subject_id": ["unknown only", "one visit"], "time": pd.Timestamp("2020-01-01 10:00")})
    odd["code"] = ["DIAGNOSIS//never seen", learn.cohort.task.labels[0]]
    parts = [events[events["subject_id"] == id_] for id_ in ids]
    facts = parts[0][parts[0]["time"].isna() | (parts[0]["code"] == "MEDS_BIRTH")]
    parts += [pd.concat([facts.assign(subject_id=id_), visit]) for id_, visit in odd.groupby("subject_id", sort=False)]
    together = learn.predict(pd.concat(parts), top=5)
    assert together["subject_id"].unique().tolist() == [*ids, "unknown only", "one visit"]
    assert together["probability"].between(0, 1).all()
    for part in parts[:3] + parts[4:]:
        alone, own = learn.predict(part, top=5), together[together["subject_id"] == part["subject_id"].iloc[0]]
        pd.testing.assert_frame_equal(alone, own.reset_index(drop=True), atol=1e-5)
        assert alone["is_new"].tolist() == [code not in set(part["code"]) for code in alone["code"]]


def test_codes_in_another_spelling_are_refused_with_both_spellings(learn, events):
    with pytest.raises(dai.InputError, match=r"'\d+'.*'DIAGNOSIS//ICD//9//"):
        learn.predict(events.assign(code=events["code"].str.removeprefix("DIAGNOSIS//ICD//9//")))


def test_predict_warns_of_drift_and_only_then(learn, recwarn):
    model, others = learn.as_model(), dai.synthetic_events(200, seed=5)
    model.predict(others)
    assert not [each for each in recwarn if each.category is DriftWarning]
    with pytest.warns(DriftWarning, match="4019"):
        model.predict(others[others["code"] != "DIAGNOSIS//ICD//9//4019"])


def test_compare_puts_it_beside_the_baselines(learn):
    table = dai.compare({"model": learn}, resamples=20)
    assert list(table.index.unique("model")) == ["model", "last visit", "own history", "most common"]


def test_baselines_rank_as_plain_python_does():
    patients = {"1": ["ab", "ac", "ad", "e"], "2": ["e", "e", "be"]}
    cohort = dai.next_visit_dls(visits_table(patients, split="train")).cohort
    ranked = {
        name: "".join(np.array(cohort.task.labels)[np.argsort(-each.scores()[2], kind="stable")])
        for name, each in dai.xgb_learner(cohort).baselines("train").items()
    }
    assert ranked == {"last visit": "adebc", "own history": "abcde", "most common": "eabcd"}


def test_the_seed_alone_decides_the_model(dls):
    torch.manual_seed(1)
    first = small_gru(dls).model
    torch.manual_seed(2)
    assert same_weights(first, small_gru(dls).model) and not same_weights(first, small_gru(dls, seed=1).model)


def test_fastais_verbs_keep_their_meaning(dls, tmp_path):
    learn = small_gru(dls, path=tmp_path, history_file=tmp_path / "history.csv")
    with learn.no_bar(), learn.no_logging():
        scores, truth = learn.get_preds()
        np.testing.assert_allclose(scores, learn.predictions().scores(), atol=1e-6)
        assert np.array_equal(truth, learn.predictions().truth.toarray())
        np.testing.assert_allclose(learn.get_preds(0)[0], learn.predictions("train").scores(), atol=1e-6)
        assert learn.validate()[1] == pytest.approx(dai.metric(learn.predictions(), "recall@10"))
        assert learn.lr_find(num_it=30, show_plot=False).valley > 0
        learn.save("early")
        assert torch.equal(learn.get_preds()[0], scores)
        learn.fit(1)
        assert not torch.equal(learn.get_preds()[0], scores)
        assert torch.equal(learn.load("early").get_preds()[0], scores)
    assert pd.read_csv(tmp_path / "history.csv")["epoch"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("options", [{"bs": 1}, {"bs": 100}, {"padded": True}])
def test_the_form_of_the_batches_changes_no_prediction(events, dls, options):
    learn, other = small_gru(dls, 1), dai.next_visit_dls(events, device="cpu", **options)
    with learn.no_bar():
        torch.testing.assert_close(learn.get_preds(dl=other.valid)[0], learn.get_preds()[0])
        assert list(learn.validate(dl=other.valid)) == pytest.approx(list(learn.validate()), rel=1e-5)
    if "padded" in options:
        assert same_weights(learn.model, small_gru(other, 1).model)


def test_your_own_module_trains_on_the_padded_form(events, tmp_path):
    class Own(nn.Module):
        def __init__(self, n_codes, n_labels):
            super().__init__()
            self.rnn, self.out = nn.GRU(n_codes, 16), nn.Linear(16, n_labels)

        def forward(self, batch):
            return self.out(dai.unpad(self.rnn(batch["x"])[0], batch))

    dls = dai.next_visit_dls(events, padded=True)
    learn = fit(dai.network_learner(dls, Own(len(dls.task.layout.codes), len(dls.task.labels))))
    assert learn.history.records[1]["valid_loss"] < learn.history.records[0]["valid_loss"]
    assert len(learn.predict(events, top=3)) == 3 * events["subject_id"].nunique()
    with pytest.raises(dai.InputError, match=r"learn\.save"):
        dai.save_model(learn, tmp_path / "model")


def test_early_stopping_restores_the_best_weights(dls):
    learn = dai.gru_learner(dls, **SMALL, patience=2, monitor="recall@5")
    with learn.no_bar(), learn.no_logging():
        learn.fit(30, 0.3)
    recalls = learn.history.table()["recall@5"]
    assert len(recalls) == recalls.idxmax() + 3 < 30
    assert dai.metric(learn.predictions(), "recall@5") == recalls.max()


def test_the_rate_falls_on_a_plateau(dls):
    learn = dai.gru_learner(dls, **SMALL)
    with learn.no_bar(), learn.no_logging():
        learn.fit(3, 1e-3, cbs=ReduceLROnPlateau(min_delta=1e9))
    assert learn.opt.hypers[-1]["lr"] == pytest.approx(1e-5)


def test_a_loss_that_turns_nan_stops_with_its_cause(dls):
    with pytest.raises(dai.InputError, match="diverged at a learning rate"):
        fit(dai.gru_learner(dls, **SMALL), lr_max=1e30)


def test_training_discards_a_calibration(dls):
    learn = small_gru(dls, 1)
    learn.calibrate("platt")
    assert learn.calibrator.method == "platt" and learn.threshold is not None
    assert fit(learn, 1).calibrator.method == "none" and learn.threshold is None


def test_the_optimiser_is_adamw_with_no_decay_of_biases():
    ours, theirs = nn.Linear(3, 2), nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    groups = [{"params": [theirs.weight], "weight_decay": 0.3}, {"params": [theirs.bias], "weight_decay": 0}]
    optimisers = FusedAdam(ours.parameters(), 0.1, wd=0.3), torch.optim.AdamW(groups, 0.1, (0.9, 0.99))
    for x in torch.randn(5, 3):
        for module, optimiser in zip((ours, theirs), optimisers, strict=True):
            module(x).square().sum().backward()
            optimiser.step()
            optimiser.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
