"""fastai's calls on every kind of target."""

import gc
import inspect
import subprocess
import sys
from contextlib import nullcontext
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from fastai import metrics as fm
from fastai.callback import fp16
from fastai.callback.core import Callback, FetchPredsCallback
from fastai.callback.progress import CSVLogger, ShowGraphCallback
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.callback.training import GradientAccumulation, ShortEpochCallback
from fastai.data.core import DataLoaders
from fastai.interpret import ClassificationInterpretation, Interpretation
from fastai.learner import Learner, load_learner
from helpers import START, fit, fitted_trees, same_weights, ward
from sklearn.metrics import confusion_matrix
from torch import nn

import doctorai as dai
from doctorai.targets.registry import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning", "ignore:load_learner")
TINY = {"embedding_size": 8, "hidden_sizes": (8,), "lr": 0.03}
MODES = [*TARGETS, "every hour"]


@cache
def data_of(mode):
    """Events, any label table (shuffled), and the loaders."""
    events, tables = ward(120)
    events = events.assign(subject_id="secret-" + events["subject_id"])
    if mode == "next-visit":
        events = events.assign(visit_order=events.index % 4).drop(columns=["time", "numeric_value"])
        return events, None, dai.next_visit_dls(events, device="cpu")
    if mode == "every hour":
        hours = [tables["binary"][:60].assign(prediction_time=START + pd.Timedelta(hours=n)) for n in range(3, 8)]
        tables[mode] = pd.concat(hours)
    labels = tables[mode].assign(subject_id="secret-" + tables[mode]["subject_id"]).sample(frac=1, random_state=0)
    labels = labels.drop(columns="boolean_value_no", errors="ignore")
    return events, labels, dai.outcome_dls(events, labels, None if mode == "every hour" else "3h", "1h", device="cpu")


def learner(mode="binary", **options):
    learn = dai.gru_learner(data_of(mode)[2], **TINY | options)
    return learn.remove_cb(learn.progress)


@cache
def trained(mode):
    return fit(learner(mode), 2)


def close(one, other):
    np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_get_preds_is_in_the_order_of_predictions(mode, tmp_path):
    learn, (events, labels, dls) = trained(mode), data_of(mode)
    trees = fitted_trees(dls, rounds=2)
    for each in (learn, trees):
        for index, split in enumerate(("train", "valid", "test")):
            close(each.get_preds(index)[0], each.predictions(split).scores())
        close(each.get_preds(dl=dls.train)[0], each.predictions("train").scores())
    torch.testing.assert_close(learn.get_preds(0)[1], trees.get_preds(0)[1], check_dtype=False)
    inputs, scores, _, decoded, losses = learn.get_preds(0, with_input=True, with_decoded=True, with_loss=True)
    assert inputs.ids["subject_id"].tolist() == learn.predictions("train").ids["subject_id"].tolist()
    assert len(inputs) == len(scores) == len(decoded) == len(losses)
    close(losses.mean(), learn.validate(0)[0])
    raw = learn.get_preds(0, act=lambda x: x, save_preds=tmp_path)[0]
    close(learn.loss_func.activation(raw), scores)
    assert torch.equal(torch.load(tmp_path / "0"), raw)

    known = dls.test_dl(events, labels, with_labels=True)
    close(learn.get_preds(dl=known)[0], learn.predictions(known).scores())
    scores, truth = learn.get_preds(dl=(new := dls.test_dl(events, labels)))
    table = learn.predict(events, labels, top=1)
    said = table.filter(regex="^(probability|value|risk)").max(axis=1)
    said = said.groupby([table[name] for name in new.items.ids], sort=False).max()
    assert truth is None and new.items.ids["subject_id"].tolist() == said.index.get_level_values(0).tolist()
    close(scores.amax(1), said)


def test_fastais_accuracy_is_right_on_what_get_preds_gives_for_yes_or_no(tmp_path):
    for learn in (trained("binary"), fitted_trees(data_of("binary")[2])):
        scores, truth = learn.get_preds(0)
        is_right = (scores.numpy()[:, 0] > 0.5) == truth.numpy()
        assert scores.shape == (len(truth), 1) and is_right.mean() > 1 - truth.mean()
        close(fm.accuracy(scores, truth), is_right.mean())
        close(fm.error_rate(scores[truth == 1].cpu(), truth[truth == 1]), 1 - is_right[truth == 1].mean())
        close(fm.RocAucBinary()(scores, truth), dai.metrics(learn.predictions("train"))["auroc"])
        assert scores.argmax(0).item() == scores.argmax().item() == scores.numpy().argmax()
        torch.save(scores, tmp_path / "scores")
        assert torch.equal(torch.load(tmp_path / "scores"), scores)


def test_no_onset_risk_is_given_for_a_disease_that_the_patient_has():
    events = dai.synthetic_onsets(150)
    dls = dai.onset_dls(events, horizon="1y,5y", device="cpu")
    new = dls.test_dl(events)
    for learn in (fit(dai.gru_learner(dls, **TINY), 1), fitted_trees(dls, rounds=2)):
        with learn.no_bar() if hasattr(learn, "no_bar") else nullcontext():
            (scores, (_, onsets)), of_new = learn.get_preds(), learn.get_preds(dl=new)[0].numpy()
        assert torch.equal(scores.isnan(), (onsets < 0).repeat_interleave(2, 1)) and (onsets < 0).any()
        close(np.sort(of_new[~np.isnan(of_new)]), np.sort(learn.predict(events)["probability"].dropna()))
        shown = learn.show_results(max_n=50, shuffle=False, show=False)
        had = shown["truth"].str.extractall("not at risk of (.*)")[0].droplevel(1)
        assert len(had) and not any(disease in shown["predicted"][row] for row, disease in had.items())
        assert not shown["predicted"].str.contains("nan%").any()


@pytest.mark.parametrize("mode", MODES)
def test_what_is_shown_is_the_patient_and_their_own_prediction(mode, capsys):
    learn, dls = trained(mode), data_of(mode)[2]
    batch = dls.valid.show_batch(max_n=3, show=False)
    assert list(batch) == ["patient", "history", "truth"] and batch["history"].str.contains("drug|pulse").any()
    for each in (learn, fitted_trees(dls, rounds=2)):
        shown, predictions = each.show_results(max_n=3, shuffle=False, show=False), each.predictions()
        pd.testing.assert_frame_equal(shown.drop(columns="predicted"), batch)
        own = (predictions.ids["subject_id"] == shown["patient"][2].split()[0]).to_numpy()
        best = predictions.scores()[own][-1].max()
        assert f"{best:.1%}" in shown["predicted"][2] or f"{best:.4g}" in shown["predicted"][2]
        each.show_results()
        assert "Total" in each.summary()
    assert f"Total params: {sum(each.numel() for each in learn.model.parameters()):,}" in learn.summary()
    dls.show_batch()
    with pytest.raises(dai.InputError, match="not one of this loader's"):
        dls.show_batch(dls.valid.one_batch())

    interpretation = Interpretation.from_learner(learn, 0)
    _, worst = interpretation.top_losses(3)
    close(interpretation[worst][1], learn.get_preds(0)[0][worst])
    capsys.readouterr()
    interpretation.plot_top_losses(3)
    interpretation.show_results(worst)
    patients = [line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("patient")]
    assert patients == 2 * learn.predictions("train").ids["subject_id"][worst.numpy()].tolist()
    if not dls.task.target.decisions(dls.task.labels):
        with pytest.raises(dai.InputError, match="has no classes"):
            ClassificationInterpretation.from_learner(learn)
        return
    classes, (_, truth, decoded) = ClassificationInterpretation.from_learner(learn), learn.get_preds(with_decoded=True)
    expected = confusion_matrix(truth.ravel(), decoded.ravel().long(), labels=range(len(classes.vocab)))
    assert np.array_equal(classes.confusion_matrix(), expected)
    classes.print_classification_report()
    assert classes.vocab[0] in capsys.readouterr().out


def test_a_users_text_stays_text_when_it_is_shown():
    events = data_of("next-visit")[0].replace({"code": {"drug A": "<b>A</b>"}})
    page = dai.next_visit_dls(events).valid.items._repr_html_()
    assert "&lt;b&gt;A" in page and "<b>" not in page


SAME = {
    "binary": {
        "auroc": fm.RocAucBinary(),
        "accuracy": fm.accuracy,
        "f1": fm.F1Score(),
        "recall": fm.Recall(),
        "average_precision": fm.APScoreBinary(),
    },
    "multiclass": {"auroc": fm.RocAuc(), "accuracy": fm.accuracy, "macro_f1": fm.F1Score(average="macro")},
    "multilabel": {"auroc": fm.RocAucMulti(), "hamming": fm.HammingLossMulti()},
    "next-visit": {"micro_f1": fm.F1ScoreMulti(average="micro"), "hamming": fm.HammingLossMulti()},
    "regression": {"rmse": fm.rmse, "mae": fm.mae, "r2": fm.R2Score()},
}
SAME["every hour"] = SAME["binary"]


@pytest.mark.parametrize("mode", MODES)
def test_fastais_metrics_equal_ours_or_are_refused(mode):
    learn = fit(learner(mode), 3)
    if mode in SAME:
        learn.metrics = [*SAME[mode], *SAME[mode].values()]
        ours, theirs = np.reshape(learn.validate(0)[1:], (2, -1))
        close(theirs, ours)
    for measure in [] if "accuracy" in SAME.get(mode, ()) else [fm.accuracy] + [fm.mae] * (mode not in SAME):
        learn.metrics = measure
        with pytest.raises(dai.InputError, match=f"does not apply to a {mode} task"):
            learn.validate()


LOAD = """
import sys, pandas as pd
from fastai.learner import load_learner
for folder in sys.argv[1:]:
    learn, asked = load_learner(f"{folder}/export.pkl"), pd.read_pickle(f"{folder}/asked")
    pd.to_pickle([learn.predict(*asked), learn.get_preds(dl=learn.dls.test_dl(*asked))[0].numpy()], f"{folder}/said")
"""


def test_an_export_holds_no_patient_and_predicts_the_same_in_another_process(tmp_path):
    for mode in MODES:
        measures = list(SAME.get(mode, {}).values())[:1]
        learn = fit(learner(mode, path=tmp_path / mode, metrics=measures, cbs=FetchPredsCallback(with_input=True)), 1)
        learn.calibrate()
        learn.export()
        learn.export()
        content = (tmp_path / mode / "export.pkl").read_bytes()
        assert b"secret-" not in content and learn.dls.train_ds.offsets[:9].tobytes() not in content
        assert not any(getattr(each, "preds", []) for each in load_learner(tmp_path / mode / "export.pkl").metrics)
        pd.to_pickle(asked := data_of(mode)[:2], tmp_path / mode / "asked")
        pd.to_pickle([learn.predict(*asked), learn.get_preds(dl=learn.dls.test_dl(*asked))[0]], tmp_path / mode / "own")
    subprocess.run([sys.executable, "-W", "ignore", "-c", LOAD, *(tmp_path / mode for mode in MODES)], check=True)
    for mode in MODES:
        own, said = (pd.read_pickle(tmp_path / mode / name) for name in ("own", "said"))
        pd.testing.assert_frame_equal(own[0], said[0])
        close(own[1], said[1])


def test_an_export_refuses_what_a_saved_model_refuses_and_loses_no_file(tmp_path):
    learn, (events, labels, _) = trained("binary"), data_of("binary")
    learn.export(tmp_path / "export.pkl")
    loaded = load_learner(tmp_path / "export.pkl")
    for call in (loaded.predict, loaded.dls.test_dl, dai.load_model(dai.save_model(loaded, tmp_path / "m")).predict):
        with pytest.raises(dai.InputError, match="codes that the model does not know"):
            call(events.assign(code="x" + events["code"]), labels)
    death = pd.DataFrame({"subject_id": labels["subject_id"][:1], "time": events["time"].min(), "code": "MEDS_DEATH"})
    scores, _, decoded = loaded.get_preds(dl=loaded.dls.test_dl(pd.concat([events, death]), labels), with_decoded=True)
    has_reason = learn.predict(pd.concat([events, death]), labels)["reason"].notna().tolist()
    assert scores.isnan().ravel().tolist() == decoded.isnan().ravel().tolist() == has_reason and has_reason[0]
    for call in (loaded.get_preds, loaded.dls.show_batch, loaded.show_results, lambda: loaded.fit(1)):
        with pytest.raises(dai.InputError, match="no patients"):
            call()
    assert "Total params" in loaded.summary()
    (tmp_path / "mine.pkl").write_text("mine")
    with pytest.raises(dai.InputError, match="would be lost"):
        learn.export(tmp_path / "mine.pkl")


def test_your_own_module_takes_no_patient_into_an_export(tmp_path):
    events, _, dls = data_of("next-visit")

    def module(kept):
        class Own(nn.Linear):
            def forward(self, batch):
                return self.bias.expand(len(batch["rows"]), -1) + (kept is None)

        return Own(1, dls.c)

    dai.network_learner(dls, module(dls)).export(tmp_path / "export.pkl")
    assert b"secret-" not in (tmp_path / "export.pkl").read_bytes()
    for kept in (events, dls.cohort, dls.valid):
        with pytest.raises(dai.InputError, match="refers to patients' data"):
            dai.network_learner(dls, module(kept)).export(tmp_path / "other.pkl")
    assert not (tmp_path / "other.pkl").exists()


@pytest.mark.parametrize("starts_blind", [False, True])
def test_a_module_that_looks_ahead_is_refused(starts_blind):
    dls = dai.CohortLoaders(data_of("next-visit")[2].cohort, padded=True)

    class BothWays(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.out = nn.LSTM(len(dls.task.layout.codes), 4, bidirectional=True), nn.Linear(8, dls.c)
            self.out.weight.data *= not starts_blind

        def forward(self, batch):
            return self.out(dai.unpad(self.rnn(batch["x"])[0], batch))

    learn, state = dai.network_learner(dls, BothWays()), torch.get_rng_state()
    with pytest.raises(dai.InputError, match=r"^BothWays looks ahead"):
        fit(learn, 1)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("mode", MODES)
def test_half_precision_and_fastais_callbacks_train(mode, tmp_path):
    plain = fit(learner(mode), 1).history.records[0]["valid_loss"]
    for learn in (learner(mode).to_bf16(), learner(mode).to_bf16().to_fp16(init_scale=8)):
        mixed = fit(learn, 1).history.records[0]["valid_loss"]
        assert mixed == pytest.approx(plain, rel=0.05) and mixed != plain
        assert not hasattr(learn.to_fp32(), "mixed_precision")
    learn = learner(mode, path=tmp_path, cbs=[CSVLogger(), SaveModelCallback(), GradientAccumulation(40)])
    fit(learn, 2, cbs=[EarlyStoppingCallback(patience=5), fp16.MixedPrecision("bf16")])
    saved = (tmp_path / "models/model.pth").read_bytes()
    learn.validate(0), learn.get_preds()
    assert (tmp_path / "models/model.pth").read_bytes() == saved and not hasattr(learn, "mixed_precision")
    close(learn.csv_logger.read_log()["valid_loss"], learn.history.table()["valid_loss"])


def test_the_graph_has_both_losses(monkeypatch):
    drawn, learn = [], dai.gru_learner(data_of("binary")[2], **TINY)
    draw = Callback(before_epoch=lambda cb: setattr(cb.progress.mbar, "update_graph", lambda *each: drawn.append(each)))
    learn.fit(2, cbs=[draw, ShowGraphCallback()])
    close(drawn[-1][0][1][1], learn.history.table()["valid_loss"])


@pytest.mark.parametrize("by", ["monitor", "SaveModelCallback", "EarlyStoppingCallback"])
def test_the_epoch_with_the_least_error_is_kept(by, tmp_path):
    options = {
        "monitor": {"monitor": "mae"},
        "SaveModelCallback": {"cbs": SaveModelCallback("mae")},
        "EarlyStoppingCallback": {"monitor": "mae", "cbs": EarlyStoppingCallback("mae", min_delta=1e9)},
    }
    learn = fit(learner("regression", metrics=fm.mae, path=tmp_path, **options[by]), 4)
    errors = learn.history.table()["mae"]
    assert learn.validate()[1] == pytest.approx(errors.min()) and errors.min() < errors.max()


def test_save_model_callbacks_choice_stands(tmp_path):
    learn = fit(learner(path=tmp_path), 3, cbs=SaveModelCallback(comp=np.greater))
    losses = learn.history.table()["valid_loss"]
    assert learn.validate()[0] == pytest.approx(losses.max()) and losses.max() > losses.min()


def test_callbacks_that_cut_an_epoch_short_or_predict_within_it_mislabel_nothing():
    cut = fit(learner(monitor=None), 1, cbs=ShortEpochCallback(0.3, short_valid=False))
    assert cut.history.records[0]["valid_loss"] == pytest.approx(cut.validate()[0])
    fetching = fit(learner(), 2, cbs=FetchPredsCallback(ds_idx=0))
    assert fetching.history.records == trained("binary").history.records


def test_an_interrupted_epoch_leaves_nothing_switched_on():
    def interrupt(*_):
        raise KeyboardInterrupt

    learn, state = learner(cbs=dai.LayerStats()).to_bf16(), torch.get_rng_state()
    learn.model.head.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(learn)
    assert not torch.is_autocast_enabled("cpu") and torch.get_float32_matmul_precision() == "highest"
    assert torch.equal(torch.get_rng_state(), state) and not learn.model.embedding._forward_hooks
    assert same_weights(fit(learner()).model, trained("binary").model)


@pytest.mark.parametrize("event", ["before_epoch", "before_train", "after_batch", "after_train", "before_validate"])
def test_a_failed_fit_does_not_reseed_a_later_one_when_it_is_collected(event):
    def stop(_):
        raise KeyboardInterrupt

    failed, state = learner(), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        fit(failed, cbs=Callback(**{event: stop}))
    assert torch.equal(torch.get_rng_state(), state)
    del failed
    collect = Callback(after_batch=lambda cb: gc.collect() if cb.iter == 3 else None)
    assert same_weights(fit(learner(), cbs=collect).model, trained("binary").model)


def test_a_loader_of_another_task_or_without_answers_is_refused():
    learn, (events, labels, dls) = trained("binary"), data_of("binary")
    other = dai.outcome_dls(events[events["code"] != "drug A"], labels, "3h").valid
    for call in (learn.get_preds, learn.validate, learn.show_results):
        with pytest.raises(dai.InputError, match="numbers its codes"):
            call(dl=other)
    with pytest.raises(dai.InputError, match="with_labels=True"):
        learn.validate(dl=dls.test_dl(events, labels))
    with pytest.warns(UserWarning, match="1 repeated labels"):
        dls.test_dl(events, pd.concat([labels, labels[:1]]), with_labels=True)


def test_every_public_method_works_or_says_what_to_use(tmp_path):
    import fastai.callback.all
    import fastai.callback.channelslast  # noqa: F401

    (events, labels, dls), learn = data_of("binary"), fit(learner(path=tmp_path), 1)
    dls, cb = dai.CohortLoaders(dls.cohort), Callback()
    given = {
        **dict.fromkeys(["add_cb", "add_cbs", "added_cbs", "remove_cb", "remove_cbs", "removed_cbs"], (cb,)),
        **dict.fromkeys(["fit", "fit_flat_cos", "fit_one_cycle", "fine_tune", "freeze_to"], (1,)),
        **dict.fromkeys(["save", "load"], ("weights",)),
        **dict.fromkeys(["predict", "test_dl"], (events, labels)),
        "fit_sgdr": (1, 1),
        "lr_find": (1e-4, 1, 6, True, False, None),
        "one_batch": (0, dls.valid.one_batch()),
        "ordered_cbs": ("before_fit",),
        "to_detach": (torch.ones(1),),
        "to": ("cpu",),
    }
    learn.save("weights")
    refused = set()
    for owner, base in ((learn, Learner), (dls, DataLoaders)):
        for name in (name for name in dir(base) if name[0] != "_"):
            if name == "all_batches":  # A part of the loop, which fit and validate have run
                continue
            try:
                if inspect.ismethod(member := getattr(owner, name)):
                    with learn if name == "one_batch" else learn.no_logging():
                        result = member(*given.get(name, ()))
                    if hasattr(result, "__enter__") and result is not learn:
                        with result:
                            pass
            except dai.InputError as error:
                assert "\n" not in str(error) and "; " in str(error)
                refused.add(name)
    refused -= {"to_parallel", "parallel_ctx", "to_distributed", "distrib_ctx"}  # Only where fastai can import them
    assert refused == {"tta", "to_non_native_fp16", "add_tfms", "from_dblock", "from_dsets"}


@pytest.mark.parametrize("make", [dai.paper_learner, dai.logistic_learner])
def test_the_papers_learners_are_exported_and_measured_too(make, tmp_path):
    events, _, dls = data_of("next-visit")
    learn = fit(make(dls, metrics=["hamming", fm.HammingLossMulti()]), 1)
    close(*learn.validate()[1:])
    assert learn.get_preds(with_decoded=True)[2].dtype == torch.bool and "Total params" in learn.summary()
    learn.export(tmp_path / "export.pkl")
    pd.testing.assert_frame_equal(load_learner(tmp_path / "export.pkl").predict(events), learn.predict(events))
