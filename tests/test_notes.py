"""Notes from the event table to a saved model."""

import numpy as np
import pandas as pd
import pytest
import torch

import doctorai as dai
from doctorai.data.extractor import Extractor
from doctorai.data.notes import MAX_ENTITIES, use_notes
from doctorai.data.outcomes import outcome_cohort
from doctorai.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning")
DAY = pd.Timestamp("2020-01-01 08:00")
HOUR = pd.Timedelta(hours=1)
COLUMNS = ["subject_id", "time", "visit_id", "code", "text_value"]


def ward(*rows):
    """Ten training patients who have every entity, and test patient `x`, who has `rows`. Times are in hours."""
    common = [(str(i), 1, "v", "NOTE", "Aspirin, heparin and morphine. No heparin.") for i in range(10)]
    events = pd.DataFrame([*common, ("x", 0, "v", "HOSPITAL_ADMISSION", None), *rows], columns=COLUMNS)
    return events.assign(time=DAY + events.time * HOUR)


LABELS = pd.DataFrame(
    {
        "subject_id": [*"0123456789x"],
        "prediction_time": DAY + 24 * HOUR,
        "boolean_value": [True, False] * 5 + [True],
        "split": ["train"] * 10 + ["test"],
    }
)


def seen(events, **options):
    cohort = outcome_cohort(events, LABELS, **options)
    return [cohort.task.layout.entities[i] for i in cohort["test"].per_sample["entities"].indices]


def test_entities_are_in_time_order_and_inside_the_window():
    notes = {24: "aspirin", 24.01: "morphine", -0.01: "morphine", 0: "no heparin", 5: "heparin, aspirin"}
    events = ward(*(("x", hour, "v", "NOTE", text) for hour, text in notes.items()))
    assert seen(events, window="24h") == ["NO_DRUG//heparin", "DRUG//heparin", "DRUG//aspirin", "DRUG//aspirin"]


def test_shuffled_and_repeated_rows_give_the_same_entities():
    events = ward(("x", 2, "v", "NOTE", "heparin"), ("x", 2, "v", "NOTE", "aspirin"))
    assert seen(events) == seen(events[::-1]) == seen(pd.concat([events, events])) == ["DRUG//aspirin", "DRUG//heparin"]


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("NOTE//Discharge summary", "morphine"),
        ("discharge_note", "morphine"),
        ("NOTE//DS", "morphine"),
        ("NOTE//D/C Summary", "morphine"),
        ("NOTE//DEATH_NOTE", "morphine"),
        ("NOTE//LOINC//11490-0", "morphine"),
        ("NOTE", "Death Summary\nmorphine"),
        ("NOTE", "St Mary Hospital\nName: X\nDischarge Summary\nmorphine"),
        ("NOTE", "St Mary Hospital\r\n\r\n** FINAL DISCHARGE SUMMARY **\r\nmorphine"),
        ("NOTE", "DISCHARGE SUMMARY\nmorphine"),
        ("NOTE", "Admission Date: 1 Jan   Discharge Date: 9 Jan\nmorphine"),
    ],
)
@pytest.mark.parametrize(("discharged", "is_read"), [(None, False), (100, False), (24, False), (23, True)])
def test_a_summary_is_read_only_once_its_stay_is_over(code, text, discharged, is_read):
    others_discharge = ("0", 2, "v", "HOSPITAL_DISCHARGE", None)
    ends = [("x", discharged, "v", "HOSPITAL_DISCHARGE", None)] if discharged else []
    assert seen(ward(("x", 2, "v", code, text), others_discharge, *ends)) == ["DRUG//morphine"] * is_read


def test_only_what_five_training_patients_have_is_kept():
    rows = [(subject, 2, "v", "NOTE", "warfarin " * 9 + "zorbex") for subject in "0123x"]
    rows += [(subject, 2, "v", "MEDICATION//Zorbex 5mg", None) for subject in "0123x"]
    task = outcome_cohort(ward(*rows), LABELS).task
    assert "DRUG//warfarin" not in task.layout.entities and task.notes.drugs == []
    rows += [("4", *row[1:]) for row in rows[::5]]
    assert set(seen(ward(*rows))) == {"DRUG//warfarin", "DRUG//zorbex"}


def test_only_the_latest_of_very_many_entities_are_kept():
    entities = seen(ward(("x", 1, "v", "NOTE", "heparin"), ("x", 2, "v", "NOTE", "aspirin, " * MAX_ENTITIES)))
    assert entities == ["DRUG//aspirin"] * MAX_ENTITIES


def test_a_callable_sees_each_text_in_a_window_once():
    texts = []
    events = ward(("x", 2, "v", "NOTE", "a"), ("x", 30, "v", "NOTE", "late"), ("x", 2, "v", "NOTE//DS", "died"))
    assert seen(events, notes=lambda text: texts.append(text) or [("Drug", "Any  Thing")]) == ["DRUG//any thing"]
    assert len(texts) == 2 and "a" in texts


def table_of(*rows):
    rows = [(str(i), 1, "nursing", entity) for i in range(10) for entity in "abc"] + list(rows)
    table = pd.DataFrame(rows, columns=["subject_id", "time", "category", "entity"])
    return table.assign(time=DAY + table.time * HOUR)


def test_a_table_is_cut_like_notes(tmp_path):
    rows = [("x", 3, "nursing", "a"), ("x", 2, "nursing", "c"), ("x", 2, "nursing", "b"), ("x", 25, "nursing", "a")]
    table_of(*rows, ("x", 4, "Discharge summary", "a")).to_csv(tmp_path / "entities.csv", index=False)
    assert seen(ward(), notes=tmp_path / "entities.csv") == ["c", "b", "a"]
    without_kinds = table_of(*rows, ("x", 4, "", "a")).drop(columns="category")
    assert seen(ward(("x", 4, "v", "NOTE//DS", "died")), notes=without_kinds) == ["c", "b", "a"]


@pytest.mark.parametrize(
    ("notes", "message"),
    [
        (3, "give True, False, a callable or a table"),
        ("conv", "give True, False, a callable or a table"),
        (str.lower, "returned a str"),
        (lambda text: None, "returned a NoneType"),
        (lambda text: [{"word": "a"}], "gave a dict"),
        (lambda text: [], "none is shared by 5 training patients"),
        (table_of().drop(columns="entity"), "no column 'entity'"),
        (table_of().drop(columns="time"), "time"),
        (table_of().assign(subject_id="other"), "check its ids"),
    ],
)
def test_unusable_notes_are_refused(notes, message):
    with pytest.raises(InputError, match=message):
        outcome_cohort(ward(), LABELS, notes=notes)


@pytest.fixture(scope="module")
def events():
    return dai.synthetic_events(150, icu=True)


def fitted(dls, epochs=1, **options):
    learn = dai.gru_learner(dls, embedding_size=16, hidden_sizes=(16,), metrics=[], **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs)
    return learn


def weights_equal(one, other):
    return all(map(torch.equal, one.model.state_dict().values(), other.model.state_dict().values()))


@pytest.mark.parametrize(("notes", "vectors"), [("conv", "both"), ("mean", None), ("doc2vec", None)])
def test_a_model_owes_nothing_to_test_patients_and_survives_saving(events, tmp_path, notes, vectors):
    dls = dai.outcome_dls(events, "mortality")
    learn = fitted(dls, notes=notes, vectors=vectors)
    assert notes in type(learn.model.head.notes).__name__.lower()
    others = events[~events.subject_id.isin(dls.cohort["test"].about.subject_id)]
    assert weights_equal(learn, fitted(dai.outcome_dls(others, "mortality"), notes=notes, vectors=vectors))
    model = dai.load_model(dai.save_model(learn, tmp_path))
    everyone = model.predict(events)
    pd.testing.assert_frame_equal(everyone, learn.predict(events))
    first = events[events.subject_id == "synthetic-000000"]
    np.testing.assert_allclose(model.predict(first).probability[0], everyone.probability[0], atol=1e-6)
    for silent in first.drop(columns="text_value"), first[first.text_value.isna()], first.assign(text_value="Calm."):
        assert model.predict(silent).probability.between(0, 1).all()


@pytest.mark.parametrize("task", ["mortality", "readmission"])
def test_a_summary_that_states_the_outcome_changes_nothing(events, task):
    events = events[events.visit_id.isna() | (events.visit_id.astype(float) <= 100_150)]  # First admissions
    is_summary = events.code == "NOTE//Discharge summary"
    admitted = events[events.code == "ICU_ADMISSION"].set_index("visit_id").time
    misdated = events.copy()
    misdated.loc[is_summary, "time"] = admitted[events.visit_id[is_summary]].to_numpy() + HOUR
    if task == "readmission":
        again = events[events.code == "HOSPITAL_DISCHARGE"][::2]
        again = again.assign(time=again.time + 48 * HOUR, code="HOSPITAL_ADMISSION", visit_id=None)
        events, misdated = pd.concat([events[~is_summary], again]), pd.concat([misdated, again])
    else:
        events = events[~is_summary]
    assert weights_equal(fitted(dai.outcome_dls(misdated, task)), fitted(dai.outcome_dls(events, task)))


def test_a_saved_model_asks_for_its_callable(events, tmp_path):
    learn = fitted(dai.outcome_dls(events, "mortality", notes=str.split))
    model = dai.load_model(dai.save_model(learn, tmp_path))
    with pytest.raises(InputError, match=r"your own callable.*use_notes"):
        model.predict(events)
    with pytest.raises(InputError, match="100% of the note entities are unknown"):
        use_notes(model, Extractor()).predict(events)
    pd.testing.assert_frame_equal(use_notes(model, str.split).predict(events), learn.predict(events))


def test_a_table_is_not_used_for_patients_that_it_did_not_come_with(events, tmp_path):
    notes = events.dropna(subset="text_value")
    table = notes[["subject_id", "time"]].assign(entity=notes.text_value.map(Extractor())).explode("entity")
    early = events[events.subject_id != "synthetic-000000"]
    learn = fitted(dai.outcome_dls(early, "mortality", notes=table))
    assert weights_equal(learn, fitted(dai.outcome_dls(early, "mortality")))
    over = {"the patient has died", "the stay ended before the window did"}  # Those that no model answers
    assert set(learn.predict(early).reason.dropna()) <= over
    for model in learn, dai.load_model(dai.save_model(learn, tmp_path)):
        with pytest.raises(InputError, match=r"your own table.*use_notes"):
            model.predict(events)
        assert set(use_notes(model, table).predict(events).reason.dropna()) <= over
    with pytest.raises(InputError, match="spell them alike"):
        use_notes(learn, table.assign(subject_id=table.subject_id.str[-3:])).predict(events)
    assert "synthetic-0" not in (tmp_path / "model.json").read_text()


def test_notes_can_be_turned_off(events):
    assert outcome_cohort(events, "mortality", notes=False).task.layout.entities == []
    assert dai.gru_learner(dai.outcome_dls(events, "mortality"), notes="none").model.head.notes is None


def test_trees_count_the_same_entities():
    from doctorai.training.features import feature_table, features_of

    cohort = outcome_cohort(ward(("x", 2, "v", "NOTE", "heparin, aspirin, heparin")), LABELS)
    row = features_of(cohort["test"].batch(np.array([0]))[0], cohort.task.layout).toarray()[0]
    counts = feature_table(cohort.task.layout).assign(value=row).query("group == 'entity' and value > 0")
    assert dict(zip(counts.input, counts.value, strict=True)) == {"DRUG//aspirin": 1, "DRUG//heparin": 2}
