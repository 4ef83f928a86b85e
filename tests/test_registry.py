"""Every registered model works with every registered target, and takes the options that it names."""

import inspect
import subprocess
import sys
from dataclasses import asdict
from functools import cache

import numpy as np
import pandas as pd
import pytest
from fastcore.docments import docments
from helpers import SMALL, fitted_trees, same_weights, ward
from torch import nn

import doctorai as dai
from doctorai.data.storage import task_from_json
from doctorai.data.tasks import TASK_KINDS
from doctorai.models.network import Encoder
from doctorai.targets.registry import TARGETS, target_of
from doctorai.training import registry
from doctorai.training.neural.learner import build_learner
from doctorai.training.neural.options import Start
from doctorai.training.neural.predictor import default_architecture
from doctorai.training.registry import MODELS, ModelKind, explainers_of
from doctorai.workflows.settings import Settings
from doctorai.workflows.train import cohort_for, fit_model

pytestmark = pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning")


@cache
def data_of(mode):
    """Events, any label table, and the cohort."""
    events, tables = ward(60)
    if mode == "next-visit":
        events = events.assign(visit_order=events.index % 3).drop(columns="time")
    labels, window = (None, None) if mode == "next-visit" else (tables[mode], "3h")
    cohort = cohort_for(events, labels, Settings(labels=labels, window=window))
    assert cohort.task.mode == mode
    return events, labels, cohort


def loaders(mode):
    return dai.CohortLoaders(data_of(mode)[2])


@pytest.mark.parametrize("mode", TARGETS)
@pytest.mark.parametrize("name", MODELS)
def test_every_model_on_every_target(name, mode, tmp_path):
    (events, labels, cohort), kind = data_of(mode), MODELS[name]
    settings = Settings(name, labels=labels, epochs=1 if "epochs" in kind.options else None)
    if kind.only and mode not in kind.only:
        with pytest.raises(dai.InputError, match=f"^The model '{name}' is for .* only, not {mode}; choose from .*$"):
            fit_model(cohort, settings, 0)
        return
    learner = fit_model(cohort, settings, 0, log=len)[name]
    model = dai.load_model(dai.save_model(learner, tmp_path))
    assert model.predictor.kind == kind.saved_as and explainers_of(model.predictor) == kind.explainers

    samples, scored = cohort["test"], learner.predictions("test")
    np.testing.assert_allclose(model.predictions(samples).scores(), scored.scores(), rtol=1e-5)
    backwards = samples.take(np.arange(len(samples))[::-1])
    subject = samples.about["subject_id"].iloc[0]
    own, own_backwards = (
        each.scores()[(each.ids["subject_id"] == subject).to_numpy()] for each in (scored, model.predictions(backwards))
    )
    np.testing.assert_allclose(own, own_backwards, rtol=1e-4)
    if model.task.horizons:  # A row for each outcome and horizon
        table = model.predict(events, asked := labels.iloc[::-1])
        assert table["subject_id"].tolist() == asked["subject_id"].repeat(own.size).tolist()
        np.testing.assert_allclose(table.loc[table["subject_id"] == subject, "probability"], own[0], rtol=1e-4)
    elif labels is not None:
        table = model.predict(events, asked := labels.iloc[::-1])
        assert table["subject_id"].tolist() == asked["subject_id"].tolist()
        answer = table.loc[table["subject_id"] == subject, target_of(mode).output_columns(model.task.labels)]
        np.testing.assert_allclose(answer, own, rtol=1e-4)
    else:
        assert set(model.predict(events, top=1)["subject_id"]) == set(events["subject_id"])

    for method in kind.explainers:
        contributions = dai.explain_prediction(model, events, subject, labels, method=method)["contribution"]
        assert len(contributions) and np.isfinite(contributions).all()

    dai.write_report(tmp_path / "report.html", dai.assess({name: scored}, learner.baselines("test")))
    assert kind.description in (tmp_path / "report.html").read_text("utf-8")


def test_an_unknown_target_is_refused():
    with pytest.raises(dai.InputError, match="Unknown mode 'survival': choose from binary"):
        target_of("survival")


@pytest.mark.parametrize("mode", [mode for mode, target in TARGETS.items() if target.truth == "outcome"])
def test_a_target_reads_its_label_table_as_the_cohort_has_it(mode):
    target, (_, table, cohort) = target_of(mode), data_of(mode)
    assert [each for each in TARGETS.values() if each.label_columns(table)] == [target]
    train = table.set_index("subject_id").loc[cohort["train"].about["subject_id"]]
    labels, rates, scale = target.fit(train[target.label_columns(train)])
    assert (labels, rates, scale) == (
        cohort.task.labels,
        pytest.approx(cohort.task.base_rates),
        pytest.approx(cohort.task.spread),
    )
    truth, rows = target.encode(train[target.needed_columns(labels)], labels)
    ideal = target.ideal_scores(truth, len(labels))
    np.testing.assert_array_equal(ideal, target.ideal_scores(cohort["train"].targets[target.truth], len(labels)))
    np.testing.assert_allclose(ideal[rows].mean(0), rates, rtol=1e-5)


class Stepwise(Encoder):
    """An encoder that looks at each step alone."""

    def __init__(self, input_size, hidden_sizes, gain=2.0):
        super().__init__()
        self.linear, self.gain, self.output_size = nn.Linear(input_size, hidden_sizes[-1]), gain, hidden_sizes[-1]

    def forward(self, x, lengths, rows=None, kept=None):
        return self.gain * self.linear(x)


def test_an_encoder_needs_only_its_class_and_a_line_of_the_registry(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "Stepwise", Stepwise, raising=False)
    monkeypatch.setitem(MODELS, "stepwise", ModelKind("a toy", "training.registry:Stepwise"))
    learn = build_learner(loaders("binary"), encoder="stepwise", gain=3.0, **SMALL)
    again = build_learner(loaders("binary"), 1, "stepwise", init=dai.save_model(learn, tmp_path))
    assert again.model.encoder.gain == 3 and same_weights(learn.model, again.model)


@pytest.mark.parametrize("name", ["gru", "retain", "transformer", "paper"])
def test_a_learner_names_every_option_of_its_network(name):
    function, modes = getattr(dai, f"{name}_learner"), MODELS[name].only or TARGETS
    own = {option for mode in modes for option in default_architecture(data_of(mode)[2].task, name)} - {"encoder"}
    named = set(inspect.signature(function).parameters) - {"dls", "seed", "tradeoff", "l2_softmax", "l2_time"}
    assert named == own | set(Start.__annotations__)
    assert all(docments(function)[option] for option in named)


@pytest.mark.parametrize(
    ("learner", "mode", "option", "message"),
    [
        ("gru", "next-visit", "hidden_size", "gru_learner has no option 'hidden_size'; did you mean 'hidden_sizes'?"),
        ("gru", "next-visit", "heads", "gru_learner has no option 'heads'; choose from "),
        ("gru", "next-visit", "pooling", "On a next-visit task, the model 'gru' has no option 'pooling'"),
        ("retain", "binary", "rare_size", "On a binary task, the model 'retain' has no option 'rare_size'"),
        ("transformer", "binary", "weight_dropout", "has no option 'weight_dropout'"),
        ("paper", "next-visit", "trade_off", "did you mean 'tradeoff'?"),
        ("logistic", "next-visit", "patients", "did you mean 'patience'?"),
        ("mlp", "next-visit", "hidden_sizes", "did you mean 'hidden_size'?"),
        ("xgb", "binary", "maxdepth", "did you mean 'max_depth'?"),
        ("xgb", "multiclass", "round", "did you mean 'rounds'?"),
    ],
)
def test_a_wrong_option_gets_one_line(learner, mode, option, message):
    with pytest.raises(dai.InputError) as error:
        getattr(dai, f"{learner}_learner")(loaders(mode), **{option: 8})
    assert message in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize(
    "options",
    [
        {"nthread": 1, "min_split_loss": 1, "eta": 0.1, "tree_method": "hist", "verbosity": 0, "eval_metric": "mae"},
        {"objective": "reg:pseudohubererror", "huber_slope": 2.0, "base_score": 1000},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.5},
    ],
)
def test_xgboosts_own_options_are_taken(options):
    trees = dai.xgb_learner(loaders("regression"), rounds=1, **options)
    trees.fit()
    assert trees.predictor().boosters


def test_starting_from_a_model_leaves_the_shared_task_alone(tmp_path):
    events = data_of("next-visit")[0]
    dai.save_model(dai.gru_learner(loaders("next-visit"), **SMALL), tmp_path)
    dls = dai.next_visit_dls(events, split=dai.SplitRule(test=0.4))
    tuned, trees = dai.gru_learner(dls, init=tmp_path, new_patients=True), fitted_trees(dls, rounds=1)
    assert not dls.task.split_rule.inherited and not trees.as_model().task.split_rule.inherited
    assert tuned.as_model().task.split_rule.inherited
    assert dai.ensemble_learner([trees, tuned]).as_model().task.split_rule.inherited


def test_the_targets_import_no_learning_library():
    code = "import sys, doctorai.targets.registry; sys.exit(bool({'torch', 'xgboost'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("mode", TARGETS)
def test_a_task_is_found_by_its_saved_name(mode):
    task = data_of(mode)[2].task
    saved = asdict(task)
    assert type(task_from_json(saved)) is type(task) is TASK_KINDS[saved.pop("name")].load()
    assert type(task_from_json(saved)) is type(task)
    with pytest.raises(dai.InputError, match="no task of the kind 'later'; upgrade"):
        task_from_json(saved | {"name": "later"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 1}, "train has no option 'epoch'; did you mean 'epochs'?"),
        ({"modle": "gru"}, "did you mean 'model'?"),
        ({"notes": "conv"}, "--notes is for outcomes; add --task or --labels."),
        ({"task": "mortality", "group": "ccs"}, "--group is for next visits; leave it out."),
        ({"task": "mortality", "model": "xgboost", "notes": "mean"}, "--notes is for networks"),
    ],
)
def test_train_refuses_a_wrong_option_before_it_reads_or_writes(options, message, tmp_path):
    with pytest.raises(dai.InputError) as error:
        dai.train("absent.csv", tmp_path / "model", **options)
    assert message in str(error.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("typed", "meant"), [("--epoch", "--epochs"), ("--modle=gru", "--model"), ("--ou", "--out")])
def test_the_command_line_names_the_nearest_option(typed, meant, capsys):
    with pytest.raises(SystemExit, match="2"):
        dai.main(["train", "absent.csv", typed, "1"])
    assert capsys.readouterr().err == f"doctorai train has no option {typed.split('=')[0]!r}; did you mean {meant!r}?\n"


def test_a_question_that_predict_declines_gets_no_figure():
    events = dai.synthetic_events(60)
    learn, dead = dai.retain_learner(dai.next_visit_dls(events), embedding_size=8), events["subject_id"].iloc[0]
    death = pd.DataFrame({"subject_id": [dead], "time": events["time"].max(), "code": "MEDS_DEATH"})
    events = pd.concat([events, death], ignore_index=True)
    declined = learn.predict(events).dropna(subset="reason")[["subject_id", "reason"]].to_numpy().tolist()
    assert [subject for subject, _ in declined] == [dead]
    for table in (dai.prediction_spread(learn, events, top=2, draws=3), dai.attention_weights(learn, events)):
        is_declined, figures = table["subject_id"] == dead, table.drop(columns=["subject_id", "reason"])
        assert table.loc[is_declined, ["subject_id", "reason"]].to_numpy().tolist() == declined
        assert figures[is_declined].isna().all(axis=None) and figures[~is_declined].notna().all(axis=None)
    is_empty = dai.patient_embeddings(learn, events).isna().all(axis=1)
    assert is_empty.index[is_empty].tolist() == [dead]
