"""What next visits read from a source, and pretraining on whole records."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from helpers import SMALL, fit, same_weights, visits_table

import doctorai as dai
from doctorai.data.loaders import CohortLoaders
from doctorai.data.next_visit import next_visit_cohort
from doctorai.data.storage import load_cohort, save_cohort
from doctorai.data.whole_records import in_random_order
from doctorai.sources.examples import write_example
from doctorai.training.neural import pretraining
from doctorai.training.neural.checkpoint import Checkpoint
from doctorai.training.neural.learner import build_learner

KINDS = 20  # Of patient, each with three diagnoses of their own


def records(returning=2400, once=600, spoil=False):
    """Each visit has two of its patient's three diagnoses. The first is also marked as such."""
    rng, rows = np.random.default_rng(0), []
    for patient in range(returning + once):
        split = {0: "valid", 1: "test"}.get(patient // KINDS % 10, "train")
        kind = (patient + (spoil and split != "train")) % KINDS
        for visit in range(4 if patient < returning else 1):
            first, second = (f"DIAGNOSIS//{kind}-{each}" for each in rng.permutation(3)[:2])
            rows += [(f"p{patient}", visit, code, split) for code in (first, second, f"PRIMARY_{first}")]
    return pd.DataFrame(rows, columns=["subject_id", "visit_order", "code", "split"])


@pytest.fixture(scope="module")
def cohort():
    return next_visit_cohort(records())


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(pretraining, "PASSES", 2)


def learner(cohort, encoder="gru", **options):
    return build_learner(CohortLoaders(cohort, device="cpu"), 0, encoder, metrics=[], **SMALL | options)


def test_only_training_patients_are_learnt_from(cohort):
    trained = records().query("split == 'train'").groupby("subject_id")["visit_order"].nunique()
    returned, once = pretraining.lessons_of(cohort)
    assert set(returned.about["subject_id"]) == set(trained.index[trained > 1]) and set(returned.lengths) == {4}
    assert set(once.about["subject_id"]) == set(trained.index[trained == 1])
    spoilt = next_visit_cohort(records(spoil=True))
    assert same_weights(*(fit(learner(each, monitor=None), 1).model for each in (cohort, spoilt)))


def test_no_code_gives_a_hidden_label_away(cohort):
    task, once = cohort.task, pretraining.lessons_of(cohort)[1]
    lesson = pretraining.half_hidden(once, pretraining.label_told_by(task), np.random.default_rng(0))
    codes, labels = np.array(task.layout.codes), np.array(task.labels)
    tables = once.per_step["codes"], lesson.per_step["codes"], lesson.targets["labels"]
    for whole, shown, hidden in zip(*(each.toarray().astype(bool) for each in tables), strict=True):
        gone = {prefix + label for label in labels[hidden] for prefix in ("", "PRIMARY_")}
        assert set(codes[shown]) == set(codes[whole]) - gone and set(labels[hidden]) <= set(codes[whole])
    assert 0.8 < lesson.targets["labels"].nnz / len(once) < 1.2


def test_a_shuffled_gap_is_the_time_between_its_two_visits():
    cohort = next_visit_cohort(dai.synthetic_events(1000))
    one = (returned := pretraining.lessons_of(cohort)[0]).take(np.flatnonzero(returned.lengths == 3)[:1])
    days, seen = (one.times - one.times[0]) / 86_400e6, set()
    for seed in range(20):
        first, gap = in_random_order(one, np.random.default_rng(seed)).per_step["gaps"]
        seen.add(int(np.argmin(errors := np.abs(gap - np.array([days[1], days[2], days[2] - days[1]])))))
        assert first == 0 and errors.min() < 0.01
    assert len(seen) == 3


@pytest.mark.parametrize("encoder", ["gru", "retain", "transformer"])
def test_it_teaches_before_the_first_epoch(cohort, encoder, monkeypatch):
    monkeypatch.setattr(pretraining, "PASSES", 8)
    options = {"lr": 1e-9, "hidden_sizes": (16,), "embedding_size": 16}
    plain, taught = (fit(learner(cohort, encoder, pretrain=each, **options), 1) for each in (False, True))
    assert taught.validate()[0] < 0.9 * plain.validate()[0]


def test_it_happens_once_and_only_to_random_weights(cohort, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(pretraining, "pretrain", lambda *given: calls.append(given))
    learn = learner(cohort, path=tmp_path)
    with learn.no_bar(), learn.no_logging():
        learn.lr_find(num_it=10, show_plot=False, suggest_funcs=None)
        learn.validate()
    assert not calls
    fit(fit(learn, 1), 1).save("trained")
    fit(learner(cohort, path=tmp_path).load("trained"), 1)
    fit(learner(cohort, init=learn), 1)
    assert len(calls) == 1


def test_a_resumed_run_on_a_saved_cohort_is_the_unbroken_one(cohort, tmp_path, monkeypatch):
    class Kill(Callback):
        def before_train(self):
            if self.epoch:
                raise KeyboardInterrupt

    state, whole = torch.get_rng_state(), fit(learner(cohort))
    assert torch.equal(state, torch.get_rng_state())
    saved = load_cohort(save_cohort(cohort, tmp_path / "cohort"))
    with pytest.raises(KeyboardInterrupt):
        fit(learner(saved), cbs=[Checkpoint(tmp_path / "state"), Kill()])
    monkeypatch.delattr(pretraining, "pretrain")
    assert same_weights(fit(learner(saved), cbs=[Checkpoint(tmp_path / "state")]).model, whole.model)


def test_records_are_kept_only_where_codes_recur_in_enough_visits():
    rng = np.random.default_rng(0)
    unrelated = dict(enumerate(rng.integers(40, size=(3000, 4, 2)).astype(str).tolist()))
    onsets = {patient: [[str(code)] for code in rng.permutation(40)[:4]] for patient in range(3000)}
    for events in (visits_table(unrelated), visits_table(onsets), records(200, 50)):
        assert next_visit_cohort(events).whole_records is None


@pytest.mark.parametrize("source", ["mimic3", "mimic4"])
def test_mimics_first_diagnosis_is_input_and_no_target(shared_data, source):
    folder = shared_data / f"{source}-demo"
    table = pd.read_csv(next(file for file in folder.rglob("*") if "diagnoses_icd" in file.name.lower()), dtype=str)
    first = table.rename(columns={"icd9_code": "icd_code"}).query("seq_num == '1'")
    events = dai.read_events(folder, kinds="primary")
    events = events[events["code"].str.startswith("PRIMARY_DIAGNOSIS//")]
    found = zip(events["visit_id"], events["code"].str.rpartition("//")[2], strict=True)
    assert sorted(found) == sorted(zip(first["hadm_id"], first["icd_code"].str.strip(), strict=True))
    task = next_visit_cohort(folder).task
    assert task.kinds == ["diagnoses", "primary", "procedures", "medications"]
    assert all(label.startswith("DIAGNOSIS//") for label in task.labels)


def test_without_seq_num_there_is_no_primary_diagnosis(tmp_path):
    folder = write_example("mimic3", tmp_path)
    assert "primary" not in dai.available_kinds(folder)
    with pytest.raises(dai.InputError, match="has no primary"):
        dai.read_events(folder, kinds="primary")


def test_uci_is_read_whole_but_for_the_future_and_the_baseline_is_as_strong(shared_data):
    folder = shared_data / "uci-diabetes-130"
    whole, bare = next_visit_cohort(folder), next_visit_cohort(dai.read_events(folder))
    layout = whole.task.layout
    assert {"PRIMARY_DIAGNOSIS", "MEDICATION", "AGE", "SPECIALTY"} <= set(layout.code_kinds) and layout.variables
    assert not any("READMITTED" in code.upper() for code in layout.known_codes)
    assert whole.task.labels == bare.task.labels and len(pretraining.lessons_of(whole)[1]) > 40_000
    (ours, truth), (theirs, same) = (each["valid"].batch(np.arange(len(each["valid"]))) for each in (whole, bare))
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours if name.startswith("history"))
    assert np.array_equal(truth[0], same[0])


def test_a_drug_dated_after_its_discharge_moves_no_visit():
    rows = [("a", 0, "DIAGNOSIS//A"), ("a", 3, "MEDICATION//IN"), ("a", 3, "HOSPITAL_DISCHARGE")]
    rows += [("a", 15, "MEDICATION//LATE"), ("b", 10, "DIAGNOSIS//B"), ("c", 20, "DIAGNOSIS//C")]
    rows += [("c", 25, "MEDICATION//OPEN"), ("d", 30, "DIAGNOSIS//D")]
    one = pd.DataFrame(rows, columns=["visit_id", "time", "code"])
    one["time"] = pd.Timestamp("2020-01-01 08:00") + pd.to_timedelta(one["time"], "D")
    cohort = next_visit_cohort(pd.concat(one.assign(subject_id=f"p{n}", split="train") for n in range(3)))
    first, codes = cohort["train"].take(np.arange(1)), np.array(cohort.task.layout.codes)
    read = [{code.partition("//")[2] for code in codes[step > 0]} for step in first.per_step["codes"].toarray()]
    assert read == [{"A", "IN"}, {"B"}, {"C", "LATE", "OPEN"}] and first.targets["gap"].tolist() == [7, 15, 5]
