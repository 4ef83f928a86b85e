"""The onset task: who is at risk and what followed, against a plain reading of the events."""

from collections import Counter
from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_batches, fitted_trees, inputs_of, small_gru

import doctorai as dai
from doctorai.data.onset import truth as lazy
from doctorai.data.onset.task import onset_cohort
from doctorai.data.outcomes import outcome_cohort
from doctorai.data.storage import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning")

DAY, ZERO = pd.Timedelta("1D"), pd.Timestamp("2010-01-01 09:00")
DISEASES = [f"DIAGNOSIS//{name}" for name in ("asthma", "gout", "stroke")]
DEATH, START, END = "MEDS_DEATH", "OBSERVATION_START", "OBSERVATION_END"


def table(rows, columns=("subject_id", "time", "code")):
    events = pd.DataFrame(rows, columns=list(columns))
    return events.assign(time=ZERO + events["time"] * DAY)


def lives(n=150, seed=0):
    """Rows of (subject, day, code) on few days, so that ties, gaps and events after death are common."""
    rng, rows = np.random.default_rng(seed), []
    for subject in map("p{}".format, range(n)):
        entry = int(rng.integers(20)) * 10
        marks = entry + np.sort(rng.choice(40, 4, replace=False)) * 10
        known = [[], [0], [0, 3], [0, 1, 2, 3], [0, 1, 2]][rng.integers(5)]
        rows += [(subject, int(marks[i]), END if i % 2 else START) for i in known]
        rows += [(subject, entry - int(rng.integers(15, 25)) * 365, "MEDS_BIRTH")]
        rows += [(subject, entry + int(rng.integers(40)) * 10, rng.choice([*DISEASES, "drug"])) for _ in range(6)]
        rows += [(subject, entry + int(rng.integers(10, 45)) * 10, DEATH)] * int(rng.random() < 0.3)
    return rows


def plain_reading(rows, labels, min_age=0, washout=0, index=None, test_from=np.inf):
    """{(subject, day): (follow-up, {outcome: days, or -1 if had})}"""
    truth = {}
    for subject in {row[0] for row in rows}:
        own = sorted(row[1:] for row in rows if row[0] == subject)

        def days(*codes, own=own):
            return [day for day, code in own if code in codes]

        starts, ends, death = days(START) or [-np.inf], days(END), min(days(DEATH), default=np.inf)
        asked = []
        for day in sorted(set(days(START, "drug", *DISEASES))):
            begun = [i for i, start in enumerate(starts) if start <= day]
            end = [*ends, None, None][begun[-1]] if begun else -np.inf
            since = day - max(starts[begun[-1]] if begun else 0, -np.inf if days(START) else own[1][0])
            is_observed, age = end is None or day <= end, (day - own[0][0]) / 365.25
            is_index = index is None or days(index)[:1] == [day]
            if is_observed and day < death and is_index and age >= min_age and since >= washout:
                asked.append((day, end))
        limit = np.inf if asked and asked[0][0] >= test_from else test_from
        for day, end in asked:
            last = max((each for each, _ in own if each < limit), default=-np.inf)
            end = min(last if end is None else end, limit, death)
            seen = {code: days(code)[0] - day for code in labels if days(code) and days(code)[0] <= end}
            if end > day:
                truth[subject, day] = (end - day, {code: each if each > 0 else -1 for code, each in seen.items()})
    return truth


def truth_of(cohort):
    found = {}
    for samples in cohort.splits.values():
        days, onsets = (samples.about["prediction_time"] - ZERO) / DAY, samples.targets["onsets"].toarray()
        for key, follow_up, row in zip(
            zip(samples.about["subject_id"], days, strict=True), samples.targets["follow_up"], onsets, strict=True
        ):
            assert key not in found
            found[key] = (follow_up, {cohort.task.labels[i]: row[i] for i in np.flatnonzero(row)})
    return found


@pytest.mark.parametrize(
    "options, plain",
    [
        ({}, {}),
        ({"min_age": 20, "washout": "30d"}, {"min_age": 20, "washout": 30}),
        ({"index": "drug"}, {"index": "drug"}),
        ({"split": dai.SplitRule(test_from=ZERO + 255 * DAY)}, {"test_from": 255}),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_labels_equal_a_plain_reading(options, plain, seed):
    rows = lives(seed=seed)
    cohort = onset_cohort(table(rows), codes="asthma,gout,stroke", **options)
    assert sorted(cohort.task.labels) == [*DISEASES, DEATH] and cohort.task.competing == [3]
    assert truth_of(cohort) == plain_reading(rows, cohort.task.labels, **plain)

    patients, predictions = cohort.table()[["patients", "predictions"]].sum()
    assert cohort.flow[0][1] == 150 and cohort.flow[-1][1:] == [patients, predictions]
    lost = Counter()
    for reason, count in cohort.left_out.items():
        lost[reason.partition(", as ")[0]] += count
    assert (lost["patients"], lost["predictions"]) == (150 - patients, cohort.flow[0][2] - predictions)


def test_order_duplicates_and_the_test_period_change_no_training(tmp_path, monkeypatch):
    events, split = table(lives()), dai.SplitRule(test_from=ZERO + 255 * DAY)
    cohort = onset_cohort(events, split=split)
    monkeypatch.setattr("doctorai.data.onset.outcomes.ROWS_AT_ONCE", 50)
    assert fingerprint(
        onset_cohort(pd.concat([events, events]).sample(frac=1, random_state=0), split=split)
    ) == fingerprint(cohort)
    later = table([(subject, 300, DISEASES[0]) for subject in cohort["train"].about["subject_id"].unique()])
    assert fingerprint(onset_cohort(pd.concat([events, later]), split=split)) == fingerprint(cohort)
    saved = dai.load_cohort(dai.save_cohort(cohort, tmp_path / "cohort"))
    assert fingerprint(saved) == fingerprint(cohort) and saved.flow == cohort.flow and saved.task == cohort.task


def test_onsets_that_are_built_when_needed_give_the_same(tmp_path, monkeypatch):
    def figures(cohort):
        learn = small_gru(dai.CohortLoaders(cohort), 1)
        return dai.metrics(learn.predictions("test"))

    events = dai.synthetic_onsets(300)
    built, expected = figures(cohort := onset_cohort(events)), cohort["train"].targets["onsets"]
    monkeypatch.setattr(lazy, "MOST_ENTRIES", expected.nnz // 12)
    cohort = dai.load_cohort(dai.save_cohort(onset_cohort(events), tmp_path / "cohort"))
    onsets = cohort["train"].targets["onsets"]
    assert isinstance(cohort["test"].targets["onsets"], lazy.Onsets) and (onsets.tocsr() != expected).nnz == 0
    assert (onsets[3:40, [2, 0]] != expected[3:40, [2, 0]]).nnz == 0
    pd.testing.assert_series_equal(figures(cohort), built)


@pytest.mark.parametrize("options", [{"epochs": 1}, {"model": "xgboost"}, {"model": "logistic", "cv": 2}], ids=str)
def test_onsets_that_are_built_when_needed_give_the_same_report(options, tmp_path, monkeypatch):
    events, tables = dai.synthetic_onsets(300), []
    for most in (lazy.MOST_ENTRIES, 10):
        monkeypatch.setattr(lazy, "MOST_ENTRIES", most)
        dai.train(events, out := tmp_path / str(most), task="onset", log=len, **options)
        tables.append({file.name: file.read_text("utf-8") for file in (out / "report-files").glob("*.csv")})
        tables[-1]["evaluated"] = dai.evaluate(out, events, split="all", log=len).metrics.to_json()
    assert tables[0] == tables[1] and "characteristics.csv" in tables[0]


def overlapping_stays(n=80):
    rng, rows = np.random.default_rng(0), []
    for subject in range(n):
        rows += [(subject, 20.3, START, None, None), (subject, 400, END, None, None)]
        for visit in range(6):
            first = rng.integers(60)
            for day in first + rng.integers(100, size=3) / 8 * rng.choice([0.1, 1, 5]):
                code = rng.choice([*DISEASES, "pulse"])
                rows.append(
                    (subject, day + 0.01, code, rng.choice([None, visit, visit]), day if code == "pulse" else None)
                )
    return table(rows, ("subject_id", "time", "code", "visit_id", "numeric_value"))


@pytest.mark.parametrize("events", [table(lives(80)), overlapping_stays()], ids=["ties", "overlapping stays"])
def test_deleting_everything_after_a_prediction_changes_no_input(events):
    """So neither the end of observation nor being the last visit can be read, in training or in predicting."""
    cohort = onset_cohort(events, codes="asthma,gout,stroke")
    task, train = cohort.task, cohort["train"]
    asked = train.about[["subject_id", "prediction_time"]].rename_axis("copy").reset_index()
    past = asked.merge(events.astype({"subject_id": str})).query("time <= prediction_time")
    past = past.assign(subject_id=past.pop("copy")).drop(columns="prediction_time")
    cut = task.unlabelled(task.timeline(past), asked.assign(subject_id=asked.pop("copy")), Counter())
    whole = task.unlabelled(task.timeline(events), asked, Counter())
    for other in (cut, whole):
        assert_same_batches(inputs_of(train), inputs_of(other.samples))
        assert ((train.targets["onsets"] < 0) != (other.samples.targets["onsets"] < 0)).nnz == 0


def test_a_stay_is_asked_about_when_it_is_over_and_a_fatal_one_never():
    stay = [
        (0, "HOSPITAL_ADMISSION", 1),
        (2, "drug", None),
        (3, "drug", 1),
        (None, DISEASES[0], 1),
        (5, "HOSPITAL_DISCHARGE", 1),
    ]
    fatal = [(50, "HOSPITAL_ADMISSION", 2), (52, "drug", 2), (53, DEATH, None), (53.25, DISEASES[1], 2)]
    events = table([(p, *row) for p in range(30) for row in stay + fatal], ("subject_id", "time", "code", "visit_id"))
    truth = truth_of(onset_cohort(events, codes="gout"))
    assert truth == {(str(p), 5): (48, {DISEASES[1]: 48, DEATH: 48}) for p in range(30)}
    assert onset_cohort(events).task.layout.codes[0] == DISEASES[0]


def test_codes_stamped_at_the_admission_wait_for_the_discharge():
    stay = [(0, "HOSPITAL_ADMISSION"), (0, DISEASES[0]), (0, "MEDICATION//a"), (5, "HOSPITAL_DISCHARGE"), (90, END)]
    cohort = onset_cohort(table([(p, *row) for p in range(40) for row in stay]), index="HOSPITAL_ADMISSION")
    assert truth_of(cohort)["0", 0] == (90, {DISEASES[0]: 5}) and DISEASES[0] not in cohort.task.layout.codes


def test_an_unknown_end_is_said_and_a_far_one_means_ongoing():
    rows = [row for row in lives() if row[2] != END]
    assert "risks are too high" in repr(onset_cohort(table(rows)))
    cohort = onset_cohort(table(rows + [(f"p{p}", 20_000, END) for p in range(150)]))
    assert "risks are too high" not in repr(cohort) and cohort.task.edges[-1] < 700


def test_what_counts_as_a_disease(tmp_path):
    old, new = "DIAGNOSIS//ICD//9//", "DIAGNOSIS//ICD//10//"
    later = [old + "4280", new + "I5022", old + "25000", "PROCEDURE//ICD//9//4281", old + "40290"]
    rows = [(p, day, code) for p in range(100) for day, code in [(0, "drug"), (10, later[p % 5]), (20, new + "I509")]]
    events, file = table(rows), tmp_path / "failure.csv"
    file.write_text("code,term\n428,Heart failure\nI50.22,\nI50.9,\n")
    for codes, name in [
        ("I50*,428*", "I50*+428*"),
        ("heart failure",) * 2,
        (file, "failure"),
        ({"HF": "I50,428"}, "HF"),
    ]:
        truth = truth_of(onset_cohort(events, codes=codes))
        assert [truth[str(p), 0][1] for p in range(5)] == [{name: days} for days in (10, 10, 20, 20, 20)]
        assert ("0", 10) not in truth  # With nobody dying, they have nothing left to get
    assert "heart failure is any of: Heart failure, unspecified; " in repr(onset_cohort(events, codes="heart failure"))
    assert onset_cohort(events, codes="I50,250.00").task.labels == ["I50", old + "25000"]
    assert onset_cohort(events, codes="428,diabetes", group="icd3").task.labels in (
        [old + "428", old + "250"],
        [old + "250", old + "428"],
    )
    for options, message in [
        ({"codes": "4290"}, "names no code"),
        ({"codes": "drug"}, "No training patient gets"),
        ({"min_age": 18}, "dates of birth"),
        ({"horizon": "5y"}, "beyond the training follow-up"),
    ]:
        with pytest.raises(dai.InputError, match=message):
            onset_cohort(events, **options)


@cache
def trained():
    events = dai.synthetic_onsets(400)
    return events, small_gru(dai.onset_dls(events, min_age=40), 1)


def test_predict_gives_the_risks_that_were_scored():
    events, learn = trained()
    scored, task = learn.predictions("test"), learn.dls.task
    found = learn.predict(events, scored.ids.astype({"subject_id": str}))
    assert list(found) == ["subject_id", "prediction_time", "outcome", "horizon_days", "probability"]
    at_risk = (scored.truth.toarray() >= 0).repeat(len(task.horizons), 1)
    np.testing.assert_allclose(found["probability"], scored.scores()[at_risk], rtol=1e-4, atol=1e-7)


def test_predict_answers_the_living_at_their_last_event_about_what_they_have_not_had():
    events, learn = trained()
    model, events = learn.as_model(), events.astype({"subject_id": str, "code": str})
    found = model.predict(events, horizon="90d,3y")
    answered = found[found["reason"].isna()]
    assert set(found["subject_id"]) == set(events["subject_id"]) and set(answered["horizon_days"]) == {90, 1095.75}
    dead = set(events["subject_id"][events["code"] == DEATH])
    assert set(found["subject_id"][found["reason"] == "the patient has died"]) == dead
    assert answered.merge(events, left_on=["subject_id", "outcome"], right_on=["subject_id", "code"]).empty
    last = events[events["code"] != END].groupby("subject_id")["time"].max()
    assert (answered["prediction_time"].to_numpy() == last[answered["subject_id"]].to_numpy()).all()

    listed = model.predict(events, horizon="3y", codes="heart failure", new_only=True).dropna(subset="probability")
    expected = answered.query("outcome.str.endswith('4280') and horizon_days > 90").sort_values("probability")
    assert listed["probability"].is_monotonic_decreasing and set(listed["subject_id"]) == set(expected["subject_id"])
    np.testing.assert_allclose(listed["probability"][::-1], expected["probability"], rtol=1e-4)

    odd = pd.DataFrame(
        {"subject_id": ["nobody", min(dead), min(dead)], "prediction_time": ["2010-01-01", "1990-01-01", "2030-01-01"]}
    )
    assert [reason.split()[-1] for reason in model.predict(events, odd)["reason"]] == ["events", "observation", "died"]
    for options, message in [({"horizon": "30y"}, "beyond"), ({"codes": "gout"}, "names no code")]:
        with pytest.raises(dai.InputError, match=message):
            model.predict(events, **options)
    with pytest.raises(dai.InputError, match="SMOKER"):
        model.predict(events[~events["code"].str.startswith("SMOKER")])


def test_patients_by_their_risk_at_the_next_visit():
    events = dai.synthetic_events(150)
    model = small_gru(dai.next_visit_dls(events), 1).as_model()
    everything = model.predict(events, top=1000)
    expected = everything[everything["code"].str.endswith("//4019") & everything["is_new"]]
    listed = model.predict(events, codes="401", new_only=True)
    assert set(listed["subject_id"]) == set(expected["subject_id"]) and 0 < len(listed) < 150
    np.testing.assert_allclose(listed["probability"], np.sort(expected["probability"])[::-1], rtol=1e-4)
    assert len(model.predict(events, codes="essential hypertension")) == 150
    new = everything[everything["is_new"]].groupby("subject_id").head(3)
    assert model.predict(events, top=3, new_only=True)["code"].tolist() == new["code"].tolist()


def durations(n=200):
    rng = np.random.default_rng(0)
    columns = {"duration": rng.integers(900, size=n), "event": rng.choice(["", "relapse", "death"], n)}
    return pd.DataFrame(
        {
            "subject_id": range(n),
            "prediction_time": ZERO + rng.integers(900, size=n) * DAY,
            "age": rng.normal(60, 9, n),
            **columns,
        }
    )


def duration_cohort(labels, **options):
    return outcome_cohort(None, labels, features=["age"], **options)


def test_durations_causes_and_the_test_date():
    labels = durations()
    labels.loc[:9, "duration"], cut_off = 0, ZERO + 600.5 * DAY
    labels.loc[labels["prediction_time"].idxmax(), "event"] = "transplant"
    cohort = duration_cohort(labels, split=dai.SplitRule(test_from=cut_off), horizon="90d")
    assert (cohort.task.labels, cohort.task.competing, cohort.task.horizons) == (["death", "relapse"], [0, 1], [90])
    expected = {}
    for row in labels.itertuples():
        left = (cut_off - row.prediction_time) / DAY if row.prediction_time < cut_off else np.inf
        days = np.float32(max(min(row.duration, left), 1e-3))
        seen = {row.event: days} if row.event in ("death", "relapse") and row.duration < left else {}
        expected[str(row.subject_id), (row.prediction_time - ZERO) / DAY] = (days, seen)
    assert truth_of(cohort) == expected and "1 events of a cause that no training patient has" in repr(cohort)
    found = (trees := fitted_trees(cohort, rounds=2)).predict(None, labels[:2], horizon=[30, 60])
    assert trees.predict(None, labels, codes="death", new_only=True)["probability"].is_monotonic_decreasing
    assert found[["outcome", "horizon_days"]].to_numpy().tolist() == 2 * [
        [a, b] for a in ("death", "relapse") for b in (30, 60)
    ]


@pytest.mark.parametrize("words", [("0", "1"), ("0.0", "1.0"), ("FALSE", "TRUE"), ("NA", "1"), ("Censored", "yes")])
def test_an_event_flag_as_people_write_it(words, tmp_path):
    labels = durations().assign(event=lambda each: each["event"] == "death")
    labels.assign(event=np.array(words)[labels["event"].astype(int)]).rename(columns=str.title).to_csv(
        tmp_path / "labels.csv"
    )
    assert truth_of(duration_cohort(tmp_path / "labels.csv")) == truth_of(duration_cohort(labels))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda t: t.assign(duration=t["duration"] - 50), "negative"),
        (lambda t: t.assign(duration=t["duration"].where(t.index > 0)), "empty"),
        (lambda t: t.assign(event=0), "censored"),
        (lambda t: t.assign(event=1 + t.index % 2), "only 1 and 2"),
        (lambda t: t.rename(columns={"duration": "float_value"}), "censored time"),
        (lambda t: t.rename(columns={"duration": "integer_value", "event": "Status"}), "censored time"),
        (lambda t: t.rename(columns={"duration": "float_value", "event": "is_censored"}), "censored time"),
    ],
)
def test_doubtful_durations_are_refused(change, message):
    with pytest.raises(dai.InputError, match=message):
        duration_cohort(change(durations()))


def test_observation_comes_from_sources_and_changes_no_other_task(tmp_path):
    folder = dai.write_example("omop", tmp_path)
    header = "person_id,observation_period_start_date,observation_period_end_date\n"
    (folder / "observation_period.csv").write_text(header + "1,2019-01-01,2019-06-30\n1,2020-01-01,2020-12-31\n")
    folder = dai.write_example("desynpuf", tmp_path)
    for year, months, death in [(2008, 3, ""), (2009, 12, ""), (2010, 2, "20100401")]:
        text = f"DESYNPUF_ID,BENE_BIRTH_DT,BENE_DEATH_DT,BENE_HI_CVRAGE_TOT_MONS\n000A,19380301,{death},{months}\n"
        (folder / f"DE1_0_{year}_Beneficiary_Summary_File_Sample_1.csv").write_text(text)
    for source, expected in {
        "omop": "2019-01-01 2019-06-30 2020-01-01 2020-12-31",
        "desynpuf": "2008-10-01 2008-12-31 2009-01-01 2009-12-31 2010-01-01 2010-04-30",
    }.items():
        marks = dai.read_events(tmp_path / source).query("code in [@START, @END]").sort_values("time")
        assert marks["time"].dt.strftime("%F").tolist() == expected.split() and set(marks["code"][::2]) == {START}

    events, split = dai.synthetic_events(100, icu=True), dai.SplitRule(test_from="2011-01-01")
    marks = table(
        [(id_, day, code) for id_ in events["subject_id"].unique() for day, code in [(-9000, START), (9000, END)]]
    )
    for make in (
        lambda data: dai.next_visit_dls(data, split=split),
        lambda data: dai.outcome_dls(data, "los-3", notes=False),
    ):
        assert fingerprint(make(pd.concat([events, marks])).cohort) == fingerprint(make(events).cohort)


def test_the_true_risks_are_what_happens():
    events = dai.synthetic_onsets(6000, dropout=0)
    risks = dai.true_risks(events, 2000)
    first = events.astype({"subject_id": str, "code": str}).groupby(["subject_id", "code"])["time"].min()
    came = first.reindex(pd.MultiIndex.from_frame(risks[["subject_id", "outcome"]])).to_numpy()
    risks["came"] = came <= risks["prediction_time"] + 2000 * DAY
    for _, group in risks.groupby(
        ["outcome", risks["probability"] > risks.groupby("outcome")["probability"].transform("median")]
    ):
        spread = (group["probability"] * (1 - group["probability"])).sum() ** 0.5
        assert abs(group["came"].sum() - group["probability"].sum()) < 3.5 * spread


def test_the_commands(tmp_path):
    data, model, out = tmp_path / "events.parquet", str(tmp_path / "model"), tmp_path / "risks.csv"
    dai.synthetic_onsets(300).to_parquet(data)
    options = ["--codes", "401,heart failure", "--horizon", "2y", "--index", START, "--min-age", "40", "--epochs", "1"]
    assert dai.main(["train", str(data), "--task", "onset", "--out", model, *options]) == 0
    assert dai.main(["predict", model, str(data), "--out", str(out), "--codes", "428", "--new-only"]) == 0
    assert set(pd.read_csv(out).dropna(subset="probability")["horizon_days"]) == {730.5}
    assert dai.main(["evaluate", model, str(data)]) == 0
    assert dai.main(["train", str(data), "--min-age", "18", "--out", str(tmp_path / "other")]) == 1
