"""Next-visit samples, splits, batches and padding."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_batches, inputs_of, visits_table
from hypothesis import given
from hypothesis import strategies as st

import doctorai as dai
from doctorai.data.batches.sampler import ordered_batches, training_batches
from doctorai.data.layout import MAX_STEPS
from doctorai.data.next_visit import next_visit_cohort
from doctorai.data.storage import fingerprint
from doctorai.models.scores import multi_hot

histories = st.lists(
    st.lists(st.sets(st.sampled_from("abcdef"), min_size=1), min_size=2, max_size=6), min_size=1, max_size=6
)


@given(histories)
def test_batches_hold_what_plain_python_says(patients):
    cohort = next_visit_cohort(visits_table(dict(enumerate(patients)), split="train"))
    batch, (targets,) = cohort["train"].batch(np.arange(len(patients)))
    codes, labels = cohort.task.layout.codes, cohort.task.labels
    steps = [(visits[: t + 1], visits[t + 1]) for visits in patients for t in range(len(visits) - 1)]
    assert len(targets) == len(steps)
    for row, (past, following) in enumerate(steps):
        assert {codes[i] for i in batch["codes"][slice(*batch["offsets"][row : row + 2])]} == past[-1]
        assert {labels[i] for i in targets[row] if i >= 0} == following
        own = slice(*batch["history_offsets"][row : row + 2])
        had = [labels[i] for i in batch["history_labels"][own]]
        assert dict(zip(had, batch["history_counts"][own], strict=True)) == Counter(c for v in past for c in v)
        ago = [next(n for n, visit in enumerate(reversed(past)) if code in visit) for code in had]
        assert batch["history_ago"][own].tolist() == ago


@given(st.lists(st.integers(1, 700), min_size=1, max_size=300), st.integers(0, 9), st.sampled_from([None, 1, 7]))
def test_samplers_drop_no_one(lengths, seed, size):
    lengths, everyone = np.array(lengths), list(range(len(lengths)))
    shuffled = training_batches(lengths, np.random.default_rng(seed), size)
    assert sorted(np.concatenate(shuffled)) == everyone and all(map(len, shuffled))
    assert len(shuffled) == len(training_batches(lengths, np.random.default_rng(seed + 1), size))
    assert np.concatenate(ordered_batches(lengths, size)).tolist() == everyone


def test_padding_is_as_in_the_paper():
    dls = dai.next_visit_dls(visits_table({"short": ["a", "b"], "tall": ["a", "bc", "c"]}, split="train"), device="cpu")
    batch, labels = dls.train.tensors(np.arange(2))
    padded = dai.pad_batch(batch, 3, multi_hot(labels, 3))
    assert padded.lengths.tolist() == [2, 1] and padded.mask.tolist() == [[1, 1], [1, 0]]
    assert padded.x.tolist() == [[[1, 0, 0], [1, 0, 0]], [[0, 1, 1], [0, 0, 0]]]
    assert padded.y.tolist() == [[[0, 1, 1], [0, 1, 0]], [[0, 0, 1], [0, 0, 0]]]
    assert torch.equal(dai.unpad(padded.y, batch), multi_hot(labels, 3))


def test_lookalike_codes_and_long_ids_stay_distinct():
    codes, ids = ["0042", "042", "42", "250.10", "250.1"], ["9007199254740993", "9007199254740992"]
    cohort = next_visit_cohort(visits_table(dict.fromkeys(ids, (codes, codes)), split="train"))
    assert sorted(cohort.task.labels) == sorted(codes) and set(cohort["train"].about["subject_id"]) == set(ids)


def test_shuffled_and_repeated_rows_give_the_same_disjoint_splits():
    events = dai.synthetic_events(150)
    clean, messy = next_visit_cohort(events), next_visit_cohort(pd.concat([events, events[::3]]).sample(frac=1))
    assert clean.task == messy.task and fingerprint(clean) == fingerprint(messy)
    assert_same_batches(inputs_of(clean["test"]), inputs_of(messy["test"]))
    ids = [id_ for samples in clean.splits.values() for id_ in samples.about["subject_id"]]
    assert len(ids) == len(set(ids))


def test_the_hash_gives_the_stated_shares_and_never_changes():
    ids = np.array([str(i) for i in range(20_000)], object)
    splits = dai.SplitRule().assign(ids, np.zeros(len(ids)))
    assert pd.Series(splits).value_counts(normalize=True).tolist() == pytest.approx([0.75, 0.15, 0.1], abs=0.01)
    assert "".join(split[1] for split in splits[:30]) == "rrrrrarrrrrrrrrrrrearrerrrrrer"  # Saved models rely on it


def test_a_subject_in_two_splits_is_refused():
    with pytest.raises(dai.InputError, match="ann"):
        next_visit_cohort(visits_table({"ann": ["a", "b"]}, split=["train", "test"]))


def test_a_split_by_date_keeps_the_future_out_of_training():
    events = dai.synthetic_events(300)
    visits = events[events["code"].str.startswith("DIAGNOSIS")]
    cut = visits.groupby("subject_id")["time"].min().quantile(0.7).normalize()
    first = visits.groupby("subject_id")["time"].transform("min").reindex(events.index)
    rule, changed = dai.SplitRule(test_from=str(cut.date())), events.astype({"code": str})
    changed.loc[(events["time"] >= cut) & (first < cut), "code"] = "DIAGNOSIS//from the future"
    cohort = next_visit_cohort(events, split=rule)
    assert fingerprint(cohort) == fingerprint(next_visit_cohort(changed, split=rule))
    assert set(cohort["test"].about["subject_id"]) <= set(events["subject_id"][first >= cut])


def test_odd_times_give_finite_inputs_and_losses():
    rows = [("1850-01-01 00:00", "MEDS_BIRTH", None), ("2150-01-01 08:00", "a", "1"), ("2150-01-09 08:00", "b", "1")]
    rows += [("2150-01-05 08:00", "a", "2"), ("2150-01-09 08:00", "c", "3"), ("2150-01-08 08:00", "MEDS_DEATH", None)]
    events = pd.DataFrame(rows, columns=["time", "code", "visit_id"]).assign(subject_id="1", split="train")
    learn = dai.gru_learner(dai.next_visit_dls(events))
    batch, labels, days = learn.dls.one_batch()
    assert batch["ages"].tolist() == [90, 90] and days.tolist() == [4, 0]  # A visit's time is its last event's
    assert learn.loss_func(learn.model(batch), labels, days).isfinite()


def test_a_history_past_the_limit_is_refused():
    with pytest.raises(dai.InputError, match="limit is 10,000"):
        next_visit_cohort(visits_table({"1": ["a"] * (MAX_STEPS + 1)}, split="train"))


def test_a_saved_cohort_is_the_same_and_is_mapped(tmp_path):
    cohort = next_visit_cohort(dai.synthetic_events(80), group="icd3")
    mapped = dai.load_cohort(dai.save_cohort(cohort, tmp_path / "cohort"))
    assert mapped.task == cohort.task and mapped.left_out == cohort.left_out
    for name, samples in cohort.splits.items():
        assert_same_batches(inputs_of(samples), inputs_of(mapped[name]))
        pd.testing.assert_frame_equal(samples.about, mapped[name].about)
    assert not mapped["train"].targets["labels"].indices.flags.writeable
    next((tmp_path / "cohort").glob("*.npy")).write_bytes(b"")
    with pytest.raises(dai.InputError, match="not a whole saved cohort"):
        dai.load_cohort(tmp_path / "cohort")


def test_like_keeps_an_earlier_models_codes_and_labels():
    earlier = dai.xgb_learner(next_visit_cohort(visits_table({"1": ["x", "a"]}, split="train")))
    task = next_visit_cohort(visits_table({"2": ["a", "b"]}, split="train"), like=earlier).task
    assert task.labels == task.layout.codes == ["a", "b", "x"] and task.base_rates == [0, 1, 0]
