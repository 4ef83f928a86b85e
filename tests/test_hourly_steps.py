"""Many predictions from one record: each must be what that row alone gives, with the record cut there."""

import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import START, assert_same_batches, fit, fitted_trees, inputs_of

import doctorai as dai
from doctorai.data.batches.samples import Samples
from doctorai.data.batches.shared import SharedSamples
from doctorai.data.batches.views import Views
from doctorai.data.outcomes import outcome_cohort
from doctorai.data.storage import fingerprint, load_cohort, save_cohort
from doctorai.sources.examples import write_example
from doctorai.training.features import feature_table, features_of
from doctorai.training.trees.learner import thinned

HOUR = pd.Timedelta("1h")
TINY = {"embedding_size": 8, "hidden_sizes": (8,)}
CODES = ["pulse", "pulse", "sodium", "MEDICATION//a", "MEDICATION//b", "NOTE", "NOTE//discharge"]


def stays(seed=0, n=30):
    """Two stays a patient, with their own billing codes, notes, summaries, tied times and overlapping visits."""
    rng, rows = np.random.default_rng(seed), []
    for patient in (f"p{i}" for i in range(n)):
        rows += [
            (patient, None, None, f"SEX//{rng.choice(['F', 'M'])}"),
            (patient, START - 5e5 * HOUR, None, "MEDS_BIRTH"),
        ]
        for stay in (0, 1):
            start, visit, hours = START + 14 * stay * HOUR, f"{patient}-{stay}", rng.integers(4, 11)
            end = "HOSPITAL_DISCHARGE" + "//DIED" * (stay == 1 and rng.random() < 0.5)
            rows += [(patient, start, visit, code) for code in ("HOSPITAL_ADMISSION", f"DIAGNOSIS//{rng.integers(3)}")]
            rows += [(patient, start + (hours + 0.25) * HOUR, visit, end)]
            for _ in range(hours * 2):
                time, own = start + rng.integers(hours * 2) * HOUR / 2, rng.choice([visit, f"{patient}-clinic", None])
                rows.append((patient, time, own, rng.choice(CODES)))
    events = pd.DataFrame(rows, columns=["subject_id", "time", "visit_id", "code"])
    texts = [" ".join(rng.choice(["fever", "cough", "rash", "pain"], 2)) for _ in range(len(events))]
    return events.assign(
        numeric_value=np.where(events["code"].isin(["pulse", "sodium"]), rng.normal(size=len(events)).round(1), np.nan),
        text_value=pd.Series(texts).where(events["code"].str.startswith("NOTE")),
    )


def asked_of(events, seed=0):
    """Shuffled rows on the hour and between, one before any event, two at one time, and a subject with no events."""
    rng, ids = np.random.default_rng(seed), [*events["subject_id"].unique(), "nobody"]
    hours = [-1, 0, 1, 2, 2, 2.7, 3, 5, 9, 12, 13, 14, 15.5, 17]
    labels = pd.DataFrame(
        {"subject_id": np.repeat(ids, len(hours)), "prediction_time": START + np.tile(hours, len(ids)) * HOUR}
    )
    labels = labels.assign(sofa=rng.normal(size=len(labels)), boolean_value=rng.random(len(labels)) < 0.3)
    return labels.sample(frac=1, random_state=seed, ignore_index=True)


def alone(task, events, subject, time, **features):
    """One row's sample from its own copy of the record, cut at its time."""
    record = events[(events["subject_id"] == subject) & ~(events["time"] > time)]
    timeline = task.timeline(record if len(record) else events.head(3))
    asked = task.questions(timeline, pd.DataFrame([{"subject_id": subject, "prediction_time": time, **features}]))
    sample = task.encode(timeline, asked.table, task.steps(timeline, asked, Counter(), shared=False), Counter())
    assert type(sample) is Samples
    return sample


def predictors_of(dls):
    """Every encoder with random weights in every term, and trees."""
    learners = [
        dai.gru_learner(dls, **TINY, pooling=("last", "mean", "max"), summaries=True),
        dai.retain_learner(dls, **TINY, reach=5),
        dai.transformer_learner(dls, **TINY, reach=3, notes="mean"),
    ]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        for weight in (weight for learn in learners for weight in learn.model.parameters()):
            weight.normal_(0, 0.2)
    return [each.predictor() for each in [*learners, fitted_trees(dls, rounds=5, patience=None, min_child_weight=0)]]


CASES = {
    "visits": {},
    "times": {"without": "visit_id"},
    "hours": {"step": "1h"},
    "window": {"window": "4h"},
    "window of visits": {"window": "6h", "step": "visit"},
    "every hour": {"every": "1h"},
    "every hour, longer steps": {"every": "1h", "step": "2h", "horizon": "3h"},
    "every hour, window": {"every": "1h", "window": "3h"},
}


@pytest.mark.parametrize(("seed", "case"), list(enumerate(CASES)))
def test_every_row_equals_that_row_alone(seed, case):
    options = dict(CASES[case])
    events = stays(seed).drop(columns=options.pop("without", []))
    labels, features = ("mortality", []) if "every" in options else (asked_of(events, seed), ["sofa"])
    cohort = outcome_cohort(events, labels, features=features, notes=str.split, **options)
    task, samples = cohort.task, cohort["train"].in_order_given()
    assert isinstance(samples, SharedSamples) and task.layout.entities and task.layout.repeated
    predictors = predictors_of(dai.CohortLoaders(cohort))
    assert all(each.joins for each in predictors)
    together = [np.concatenate([*samples.outputs(each.scores, False, True)]) for each in predictors]
    is_chosen = samples.about["subject_id"].isin([samples.about["subject_id"].max()])
    for row in [*np.flatnonzero(is_chosen), *np.flatnonzero(samples.about["subject_id"] == "nobody")[:1]]:
        subject, time = samples.about.loc[row, ["subject_id", "prediction_time"]]
        own = {name: labels[name][samples.about["row"][row]] for name in features}
        batch = inputs_of(alone(task, events, subject, time, **own))
        assert_same_batches(batch, inputs_of(samples.take(np.array([row]))))
        for predictor, scores in zip(predictors, together, strict=True):
            np.testing.assert_allclose(next(predictor.scores(batch))[0], scores[row], atol=2e-6)


def test_rows_need_the_inputs_that_they_would_alone():
    events = stays()
    labels, models = asked_of(events), []
    task = outcome_cohort(events, labels, features=["sofa"], notes=False).task
    timeline = task.timeline(events)
    asked = task.questions(timeline, labels)
    for shared in (True, False):
        steps = task.steps(timeline, asked, Counter(), shared)
        models.append(dai.data.questions.needs.fit_gaps(task.layout, timeline, steps, np.ones(len(labels), bool)))
    assert models[0] == models[1] and len(models[0]) > 3


def test_steps_are_stored_once_and_read_in_one_pass():
    cohort = outcome_cohort(stays(), "mortality", every="1h", notes=False)
    train = cohort["train"]
    batches = [train.batch(index, True)[0] for index in train.in_shuffled_batches(np.random.default_rng(0), None, True)]
    n_stays = 2 * train.about["subject_id"].nunique()
    assert sorted(np.concatenate([batch["index"] for batch in batches])) == list(range(len(train)))
    assert sum(batch["lengths"].sum() for batch in batches) == train.sequences.offsets[-1] == len(train) + n_stays


@pytest.mark.parametrize("options", [{}, {"window": "8h"}])
def test_a_saved_cohort_is_the_same(options, tmp_path):
    cohort = outcome_cohort(stays(), "mortality", every="30min", notes=str.split, **options)
    assert isinstance(cohort["train"].sequences, Views if options else Samples)
    loaded = load_cohort(save_cohort(cohort, tmp_path / "cohort"))
    assert fingerprint(loaded) == fingerprint(cohort)
    assert_same_batches(*(inputs_of(each["test"].take(np.array([3, 1]))) for each in (loaded, cohort)))


def test_running_features_follow_their_definitions():
    cohort = outcome_cohort(stays(), "mortality", every="30min", notes=False)
    layout, samples = cohort.task.layout, cohort["valid"]
    found = features_of(samples.batch(np.arange(len(samples)), True)[0], layout).tocoo()
    table = pd.DataFrame(np.nan, range(len(samples)), feature_table(layout)["name"]).to_numpy(copy=True)
    table[found.row, found.col] = found.data
    table = pd.DataFrame(table, columns=feature_table(layout)["name"]).filter(like="pulse")
    for row in range(len(samples)):
        batch, pulse = samples.batch(np.array([row]))[0], layout.variables.index("pulse")
        steps = pd.Series(batch["values"][:, pulse]).where(batch["value_mask"][:, pulse])
        known, recent, expected = steps.dropna(), steps.tail(8).dropna(), {}
        if len(known):
            expected |= {"last": known.iloc[-1], "share measured": len(known) / len(steps)}
            expected |= {"steps since": len(steps) - 1 - known.index[-1], "measured": len(known)}
        if len(known) > 1:
            expected |= {"trend": known.iloc[-1] - known.mean()}
        if len(recent) > 1:
            expected |= {"recent lowest": recent.min(), "recent highest": recent.max(), "recent mean": recent.mean()}
            expected |= {"recent change": recent.iloc[-1] - recent.iloc[0]}
        expected |= {"measured recently": len(recent)} if len(recent) else {}
        expected = {f"pulse ({name})": value for name, value in expected.items()}
        assert table.iloc[row].dropna().to_dict() == pytest.approx(expected, abs=1e-5)


def test_thinning_keeps_the_cases_and_the_rate():
    train = outcome_cohort(stays(n=100), "mortality", every="10min", horizon="30min", notes=False)["train"]
    truth, kept = train.targets["outcome"], thinned(train, 2000, 0).targets
    assert kept["outcome"].sum() == truth.sum() and abs(len(kept["outcome"]) - 2000) < 150
    assert np.average(kept["outcome"], weights=kept["weight"]) == pytest.approx(truth.mean(), rel=0.08)


def hours_of(events, task, **options):
    cohort = outcome_cohort(events, task, notes=False, **options)
    tables = [each.ids.assign(label=each.targets["outcome"]) for each in cohort.splits.values()]
    return pd.concat(tables).sort_values(["subject_id", "prediction_time"], ignore_index=True)


def test_every_hour_of_a_stay_is_asked_and_labelled_by_its_horizon():
    events, expected = stays(), []
    starts, ends = (events[events["code"].str.contains(kind)].set_index("visit_id") for kind in ("ADMI", "L_DISCH"))
    for visit, end in ends.iterrows():
        for time in pd.date_range(starts["time"][visit] + HOUR, end["time"], freq="h"):
            ahead = (end["time"] - time) / HOUR if "DIED" in end["code"] else np.nan
            expected.append((end["subject_id"], time, (time - starts["time"][visit]) / HOUR, ahead, ahead <= 3))
    found = hours_of(events, "mortality", every="1h", horizon="3h")
    expected = pd.DataFrame(
        sorted(expected), columns=["subject_id", "prediction_time", "hours", "hours_to_event", "label"]
    )
    pd.testing.assert_frame_equal(found.astype({"label": bool})[expected.columns], expected, check_dtype=False)


def test_no_hour_is_asked_whose_answer_already_shows():
    ids, days = [f"p{i}" for i in range(40)], np.tile([2, 5], 20)
    admitted = pd.DataFrame({"subject_id": ids, "time": "2020-01-01 08:00", "code": "HOSPITAL_ADMISSION"})
    left = admitted.assign(
        time=[f"2020-01-0{1 + n}" for n in days],
        code=np.where(days > 2, "HOSPITAL_DISCHARGE//DIED", "HOSPITAL_DISCHARGE"),
    )
    events = pd.concat([admitted, left])
    assert set(hours_of(events, "mortality", every="6h").groupby("subject_id")["hours"].max()) == {36, 108}
    assert set(hours_of(events, "los-3", every="6h").groupby("subject_id")["hours"].max()) == {36, 66}


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("readmission", {"every": "1h"}, "at discharge"),
        ("mortality", {"horizon": "24h"}, "add --every"),
        ("mortality", {"every": "1h", "horizon": "1d,2d"}, "give one"),
        ("los-3", {"every": "1h", "horizon": "1d"}, "has its own"),
        ("sepsis", {}, "SEPSIS_ONSET"),
    ],
)
def test_refusals(task, options, message):
    with pytest.raises(dai.InputError, match=message):
        outcome_cohort(stays(), task, notes=False, **options)


@pytest.fixture(scope="module")
def hourly(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hourly") / "model"
    learn = fit(dai.gru_learner(dai.outcome_dls(stays(n=80), "mortality", every="1h", notes=False), **TINY), 1)
    learn.calibrate()
    return learn, dai.load_model(dai.save_model(learn, folder))


def test_latest_is_the_newest_risk_of_each_open_stay(hourly):
    model, events = hourly[1], stays(seed=1)
    so_far = events[~(events["time"] > START + 20 * HOUR)]
    ended = so_far["visit_id"][so_far["code"].str.startswith("HOSPITAL_DISCHARGE")]
    with warnings.catch_warnings(action="ignore", category=dai.DriftWarning):
        latest, whole, none = (
            model.predict(so_far, latest=True),
            model.predict(events),
            model.predict(events, latest=True),
        )
    assert set(latest["stay_id"]) == {f"p{i}-1" for i in range(30)} - set(ended) and 5 < len(latest) < 30
    last_event = so_far.groupby("subject_id")["time"].max().dt.ceil("h")
    assert latest["prediction_time"].tolist() == last_event[latest["subject_id"]].tolist()
    both = latest.merge(whole, on=["subject_id", "prediction_time"])
    np.testing.assert_allclose(both["probability_x"], both["probability_y"], atol=1e-6)
    assert len(both) == len(latest) and (latest["flag"] == (latest["probability"] >= model.threshold)).all()
    assert set(latest["model"]) == {model.identity} and len(model.identity) == 12
    assert none.empty and list(none.columns) == list(latest.columns)


def test_latest_of_a_label_table_and_its_order():
    events = stays()
    labels = asked_of(events)
    trees = fitted_trees(dai.outcome_dls(events, labels, features=["sofa"], notes=False), rounds=3)
    so_far = events[~(events["time"] > START + 17 * HOUR)]
    with warnings.catch_warnings(action="ignore", category=dai.DriftWarning):
        whole, latest = trees.predict(events, labels), trees.view().predict(so_far, labels, latest=True)
    assert whole["subject_id"].tolist() == labels["subject_id"].tolist()
    assert trees.predictions("test").ids["row"].is_monotonic_increasing
    both = latest.merge(whole, on=["subject_id", "prediction_time"])
    assert len(both) == 30 and set(both["hours_x"]) == {3} and both["probability_x"].equals(both["probability_y"])


def test_explanations_are_of_the_same_risk(hourly):
    (learn, model), events = hourly, stays(n=80)
    risks = model.predict(events[events["subject_id"] == "p3"])
    explanation = dai.explain_prediction(model, events, "p3", at=risks["prediction_time"][2])
    assert explanation.attrs["prediction"] == pytest.approx(risks["probability"][2], abs=1e-6)
    assert abs(explanation.attrs["residual"]) < 0.01
    assert len(dai.global_importance(learn, "train", most=20))
    assert len(dai.permutation_importance(learn, "train", ["pulse"], repeats=1)) == 1


def test_a_model_of_single_rows_answers_many_as_it_would_each():
    events = stays()
    labels = asked_of(events)
    learn = dai.gru_learner(dai.outcome_dls(events, labels.drop_duplicates("subject_id"), notes=False), **TINY)
    learn.cohort.task.gaps, own = {}, labels[labels["subject_id"] == "p1"]
    assert not learn.cohort.task.layout.repeated
    each = [learn.predict(events, own.iloc[[row]])["probability"][0] for row in range(4)]
    np.testing.assert_allclose(learn.predict(events, own)["probability"][:4], each, atol=1e-6)


def test_sepsis_is_labelled_as_the_challenge_does_and_its_inputs_show_neither_label_nor_length(tmp_path):
    write_example("physionet2019", tmp_path)
    (example,) = (tmp_path / "physionet2019").rglob("p000001.psv")
    rng, first_row = np.random.default_rng(0), pd.read_csv(example, sep="|").head(1)
    for stay in range(2, 30):
        hours = np.arange(n := rng.integers(5, 20)) + rng.integers(1, 4)
        record = first_row.iloc[[0] * n].assign(ICULOS=hours, SepsisLabel=(hours >= rng.integers(30)).astype(int))
        record["HR"] = np.where(rng.random(n) < 0.7, rng.integers(60, 120, n), np.nan)
        record.to_csv(example.with_name(f"p{stay:06}.psv"), sep="|", index=False, na_rep="NaN")
    files = sorted((tmp_path / "physionet2019").rglob("*.psv"))
    task = outcome_cohort(tmp_path / "physionet2019", "sepsis").task
    whole = task.labelled(task.timeline(tmp_path / "physionet2019"), None, Counter()).samples
    given = pd.concat([pd.read_csv(file, sep="|").assign(subject_id=file.stem) for file in files])
    found = whole.ids.assign(label=whole.targets["outcome"])[["subject_id", "hours", "label"]]
    assert given["SepsisLabel"].any()
    assert sorted(found.to_numpy().tolist()) == sorted(
        given[["subject_id", "ICULOS", "SepsisLabel"]].to_numpy().tolist()
    )
    for file in files:
        record = pd.read_csv(file, sep="|").head(4)
        record.assign(SepsisLabel=1 - record["SepsisLabel"].max()).to_csv(file, sep="|", index=False, na_rep="NaN")
    cut = task.labelled(task.timeline(tmp_path / "physionet2019"), None, Counter()).samples
    early = whole.take(np.flatnonzero(whole.about.groupby("subject_id").cumcount() < 4))
    assert_same_batches(inputs_of(early), inputs_of(cut))
