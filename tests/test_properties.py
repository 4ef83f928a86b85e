"""What holds for every source and task."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import fitted_trees, small_gru, ward
from hypothesis import given, settings
from hypothesis import strategies as st

import doctorai as dai
from doctorai.data.next_visit import next_visit_cohort
from doctorai.data.onset.task import onset_cohort
from doctorai.data.outcome_task import outcome_kinds
from doctorai.data.outcomes import outcome_cohort
from doctorai.data.questions.stays import READY_TASKS
from doctorai.data.storage import fingerprint
from doctorai.sources.read import kinds_among

pytestmark = pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning")

STAY_TASKS = [task for task in READY_TASKS if task != "sepsis"]  # The synthetic stays have no onset of it
FOLDERS = {
    "mimic3-demo": "mortality",
    "mimic4-demo": "los-3",
    "mimic4-demo-meds": "icu-mortality",
    "mimic4-demo-omop": "readmission",
    "physionet2012": "mortality",
    "physionet2019/training_setB.tar.gz": None,
    "synthea-100": "los-3",
    "desynpuf": "readmission",
    "uci-diabetes-130": None,
}
CASES = [("synthetic", task) for task in ("next-visit", "labels", *STAY_TASKS)]
CASES += [(name, task) for name, ready in FOLDERS.items() for task in ("next-visit", "labels", ready) if task]
CASES.remove(("physionet2012", "next-visit"))  # They have no diagnoses
CASES.remove(("physionet2019/training_setB.tar.gz", "next-visit"))
CASES += [(name, "onset") for name in ("synthetic", "mimic3-demo", "mimic4-demo-meds", "mimic4-demo-omop", "desynpuf")]


@cache
def read(folder):
    if folder is None:
        return dai.synthetic_events(150, icu=True)
    events = dai.read_events(folder, kinds=kinds_among(folder, outcome_kinds(False)))
    return events[events["subject_id"].cat.codes < 300]


def chance_labels(events, seed=0):
    """A coin toss for each patient, at the middle of their record."""
    clock = "time" if "time" in events else "visit_order"
    times = events[~events["code"].str.match("MEDS|ANCHOR")].groupby("subject_id", observed=True)[clock]
    labels = times.quantile(0.5, interpolation="lower").dropna().reset_index()
    labels["boolean_value"] = np.random.default_rng(seed).random(len(labels)) < 0.5
    labels.attrs = {"zoned": events.attrs.get("zoned")}
    return labels.rename(columns={"time": "prediction_time"})


@cache
def cohort_of(folder, task):
    events = read(folder)
    labels = chance_labels(events) if task == "labels" else None
    if task == "onset":
        return events, labels, onset_cohort(events, "hypertension+320128")
    if task == "next-visit":
        return events, labels, next_visit_cohort(events)
    return events, labels, outcome_cohort(events, task if labels is None else labels, notes=folder is None)


@pytest.fixture(params=CASES, ids="/".join)
def case(request):
    name, task = request.param
    return cohort_of(None if name == "synthetic" else request.getfixturevalue("shared_data") / name, task)


def test_rows_in_equal_rows_used_and_left_out(case):
    events, _, cohort = case
    reading, made = cohort.account, cohort.events_account
    assert reading.rows_read == reading.rows_used + reading.left_out.total()
    assert len(events) == made.rows_used + made.left_out.total() and made.rows_used > 0
    assert all(cohort.left_out[reason] >= count for reason, count in (made.left_out + reading.left_out).items())


def test_a_patient_scores_the_same_alone_and_in_any_batch(case):
    events, labels, cohort = case
    model, rng = (
        fitted_trees(cohort, rounds=3, min_cases=10**6 if len(cohort.task.labels) > 1 else 1).as_model(),
        np.random.default_rng(0),
    )

    def answers(ids):
        found = model.predict(
            *(None if each is None else each[each["subject_id"].isin(ids)] for each in (events, labels)), 3
        )
        return found[found["subject_id"] == ids[0]]["probability"].to_numpy()

    everyone = rng.permutation(cohort["train"].about["subject_id"].unique().tolist())
    for place in range(3):
        ids = np.roll(everyone, -place)
        together = answers(ids[:30])
        assert len(together)
        np.testing.assert_allclose(answers(ids[:1]), together, rtol=1e-5)


@pytest.mark.parametrize("name", ["synthetic", *FOLDERS])
def test_answers_planted_after_the_prediction_change_no_input(name, request):
    events, labels, cohort = cohort_of(
        None if name == "synthetic" else request.getfixturevalue("shared_data") / name, "labels"
    )
    cases = labels[labels["boolean_value"]].rename(columns={"prediction_time": "time"}).drop(columns="boolean_value")
    clock, soon = ("time", pd.Timedelta("1s")) if "time" in events else ("visit_order", 0.5)
    planted = cases.assign(code="DIAGNOSIS//the answer", **{clock: cases[clock] + soon})
    if "split" in events:
        planted = planted.merge(events[["subject_id", "split"]].drop_duplicates())
    both = pd.concat([events, planted], ignore_index=True)
    both.attrs = events.attrs
    assert fingerprint(outcome_cohort(both, labels, notes=name == "synthetic")) == fingerprint(cohort)


@pytest.mark.parametrize("task", ["labels", *STAY_TASKS])
def test_chance_stays_chance_whatever_is_planted(task):
    rng, n, rows = np.random.default_rng(1), 1500, []
    start = pd.Timestamp("2020-01-01 08:00") + pd.to_timedelta(rng.integers(300, size=n), "D")
    outcome, hour = rng.random(n) < 0.4, pd.Timedelta("1h")
    for p, (at, is_case) in enumerate(zip(start, outcome, strict=True)):
        end = at + hour * (200 if is_case and task.startswith("los") else 60)
        died = "//DIED" * int(is_case and "mortality" in task)
        rows += [
            (p, at, "HOSPITAL_ADMISSION"),
            (p, at, "ICU_ADMISSION"),
            (p, at + hour, f"MEDICATION//{rng.integers(9)}"),
        ]
        rows += [(p, end, "ICU_DISCHARGE"), (p, end, "HOSPITAL_DISCHARGE" + died)]
        if is_case:  # Billed afterwards; dated by its day alone; undated by a stand-in; and plainly later
            cut = end if task == "readmission" else at + 24 * hour
            rows += [
                (p, at, "I46.9"),
                (p, cut.normalize(), "MEDICATION//that day"),
                (p, pd.Timestamp("1900-01-01"), "lost"),
            ]
            rows += [(p, cut + hour, "later"), *[(p, end + 48 * hour, "HOSPITAL_ADMISSION")] * (task == "readmission")]
    labels = pd.DataFrame({"subject_id": range(n), "prediction_time": start + 24 * hour, "boolean_value": outcome})
    cohort = outcome_cohort(
        pd.DataFrame(rows, columns=["subject_id", "time", "code"]), labels if task == "labels" else task
    )
    assert dai.metric(fitted_trees(cohort).predictions("test"), "auroc") == pytest.approx(0.5, abs=0.12)


EVENTS, LABELS = ward(80)
EVENTS, LABELS = (each.assign(subject_id=each["subject_id"].str[1:].astype(int)) for each in (EVENTS, LABELS["binary"]))
IDS = [str, "{:05d}".format, "{:.1f}".format]
TIMES = ["%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M", "%d %b %Y %I:%M %p", "%d%b%Y:%H:%M:%S", "%Y/%m/%d %H:%M"]
spellings = st.tuples(st.sampled_from(IDS), st.sampled_from(TIMES), st.sampled_from(["", "NA", "NULL", ".", "\\N"]))


@cache
def network():
    learn = small_gru(dai.outcome_dls(EVENTS, LABELS, "6h"), 1)
    return learn.as_model(), learn.predict(EVENTS, LABELS)["probability"]


@settings(max_examples=10)
@given(spellings, spellings, st.sampled_from([(None, None), ("UTC", "Asia/Tokyo"), ("UTC", None), (None, "UTC")]))
def test_respelling_changes_nothing_or_is_refused(tmp_path_factory, of_events, of_labels, zones):
    folder, files = tmp_path_factory.mktemp("respelt"), []
    for table, (ids, times, missing), zone in zip(
        (EVENTS.assign(visit_id=None), LABELS), (of_events, of_labels), zones, strict=True
    ):
        clock = table.columns[1]
        written = table[clock].dt.tz_localize("UTC").dt.tz_convert(zone) if zone else table[clock].dt.strftime(times)
        files.append(folder / f"{clock}.csv")
        table.assign(subject_id=table["subject_id"].map(ids), **{clock: written}).to_csv(
            files[-1], index=False, na_rep=missing
        )
    model, expected = network()
    if zones.count(None) == 1:
        with pytest.raises(dai.InputError, match="zone"):
            model.predict(*files)
        return
    np.testing.assert_allclose(model.predict(*files)["probability"], expected, rtol=1e-5)
    assert list(outcome_cohort(*files, "6h")["test"].about["row"]) == list(
        outcome_cohort(EVENTS, LABELS)["test"].about["row"]
    )


def test_midnights_mean_the_same_alone_and_in_a_batch():
    day = pd.Timestamp("2020-01-10")
    rows = [(p, day - pd.Timedelta(hours=(p + k) % 24), "pulse", 60 + p % 24) for p in range(240) for k in (0, 24)]
    rows += [(p, day - pd.Timedelta(days=p % 2), "sepsis", None) for p in range(240)]
    events = pd.DataFrame(rows, columns=["subject_id", "time", "code", "numeric_value"])
    labels = pd.DataFrame({"subject_id": range(240), "prediction_time": day + pd.Timedelta("8h")})
    model = fitted_trees(outcome_cohort(events, labels.assign(boolean_value=labels.index % 24 < 9))).as_model()
    together = model.predict(events, labels)["probability"]
    for p in (0, 1):  # Patient 0 has only midnights, of which the pulses are times and the sepsis is a date
        own = events[events["subject_id"] == p]
        assert model.predict(own, labels[p : p + 1])["probability"][0] == together[p]
        assert model.predict(dai.read_events(own), labels[p : p + 1])["probability"][0] == together[p]
