"""Figures over time equal plain readings of their definitions."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import doctorai as dai
from doctorai.evaluation.metrics.figures import statistic


def ward(seed, stays=120, septic=0.4):
    """Stays that start at any hour and may outlast their sepsis, with risks that climb towards it."""
    rng, parts = np.random.default_rng(seed), []
    for stay in range(stays):
        hours = rng.integers(1, 5) + np.arange(rng.integers(1, 60))
        label = (hours >= rng.choice(hours)) & (rng.random() < septic)
        to_event = hours[label][0] + 6.0 - hours if label.any() else np.full(len(hours), np.nan)
        risk = (rng.random() * 0.3 + rng.random(len(hours)) * 0.3 + 0.3 * (to_event < 10)).round(2)
        parts.append(pd.DataFrame({"stay": stay, "hour": hours, "label": label, "to_event": to_event, "risk": risk}))
    return pd.concat(parts, ignore_index=True)


def predictions(rows):
    rows = rows.sample(frac=1, random_state=0)
    return dai.hourly_predictions(rows.label, rows.risk, rows.stay, rows.hour, rows.to_event)


def plain_utility(rows, threshold):
    """From the labels alone, as the challenge's paper defines it."""
    observed = best = never = 0
    for _, stay in rows.groupby("stay"):
        labels = stay.label.tolist()
        for place, flag in enumerate(stay.risk >= threshold):
            if True not in labels:
                observed += -0.05 * flag
                continue
            t = place - (labels.index(True) + 6)
            with_flag = max(t / 6 + 2, -0.05) if t <= -6 else (3 - t) / 9 if t <= 3 else 0
            without = -2 * (t + 6) / 9 if -6 < t <= 3 else 0
            observed += with_flag if flag else without
            best += with_flag if -12 <= t <= 3 else without
            never += without
    return (observed - never) / (best - never)


def plain_alerts(rows, threshold):
    alerts, warnings = 0, []
    for _, stay in rows.groupby("stay"):
        since, warning = None, np.nan
        for row in stay.itertuples():
            alerts += row.risk >= threshold and since is None
            since = None if row.risk < threshold else row.to_event if since is None else since
            if since is not None and 0 < row.to_event <= 6 and np.isnan(warning):
                warning = since
        warnings += [warning] * bool(stay.label.any())
    return [alerts / (len(rows) / 24), np.isfinite(warnings).mean(), np.nanmedian(warnings)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("threshold", [0, 0.35, 0.6])
def test_utility_and_alerts_equal_their_definitions(seed, threshold):
    rows = ward(seed)
    found = dai.metrics(predictions(rows), threshold)
    assert found["utility"] == pytest.approx(plain_utility(rows, threshold), abs=1e-12)
    assert found[["alerts_per_day", "caught", "hours_early"]].tolist() == pytest.approx(plain_alerts(rows, threshold))


def test_the_threshold_has_the_best_utility_only_for_the_challenges_label():
    rows = ward(0, 60)
    made = predictions(rows)
    best = max(dai.metric(made, "utility", threshold) for threshold in rows.risk.unique())
    assert plain_utility(rows, dai.choose_threshold(made)) == pytest.approx(best)
    daily = rows.assign(label=rows.to_event <= 24)
    assert "utility" not in dai.metrics(predictions(daily))
    by_f1 = dai.choose_threshold(dai.Predictions.from_arrays(daily.label, daily.risk))
    assert dai.choose_threshold(predictions(daily)) == by_f1


def test_a_resample_repeats_whole_patients():
    rows = ward(1, 50)
    made = predictions(rows)
    weights = np.random.default_rng(0).integers(0, 4, (3, made.n_patients)).astype(float)
    stays = made.ids["subject_id"].unique().astype(int)
    for place, counts in enumerate(weights):
        drawn = np.repeat(stays, counts.astype(int))
        again = pd.concat(rows[rows.stay == stay].assign(stay=new) for new, stay in enumerate(drawn))
        expected = dict(zip(["alerts_per_day", "caught", "hours_early"], plain_alerts(again, 0.5), strict=True))
        expected |= {"utility": plain_utility(again, 0.5), "auroc": roc_auc_score(again.label, again.risk)}
        expected["average_precision"] = average_precision_score(again.label, again.risk)
        assert {name: statistic(made, name)(weights)[place] for name in expected} == pytest.approx(expected)


def test_each_stretch_has_its_own_rows():
    rows = ward(2, 200)
    table = dai.by_hour(predictions(rows), resamples=100)
    assert len(table) >= 4 and table["start"].iloc[1:].tolist() == table["end"].iloc[:-1].tolist()
    for line in table.itertuples():
        own = rows[rows.hour.between(line.start, line.end, "left")]
        expected = roc_auc_score(own.label, own.risk), own.risk.mean(), own.label.mean(), own.stay.nunique()
        assert (line.auroc, line.predicted, line.observed, line.patients) == pytest.approx(expected)
        assert line.auroc_low < line.auroc < line.auroc_high and own.stay[own.label].nunique() >= 11


def test_an_alert_does_not_run_on_into_the_next_stay():
    hours = np.tile([6.0, 12, 18, 24], 2)
    made = dai.hourly_predictions([0, 0, 0, 1, 1, 0, 0, 0], [1] * 8, ["ann"] * 8, hours)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours + np.repeat([0, 1000], 4), "h")
    made = replace(made, ids=made.ids.assign(prediction_time=times))
    assert dai.metric(made, "alerts_per_day") == 1 and len(dai.caught_cases(made)) == 2


def test_one_row_a_patient_has_no_figures_over_time():
    rows = ward(0).groupby("stay").tail(1)
    made = dai.hourly_predictions(rows.label, rows.risk, rows.stay, rows.hour)
    assert "caught" not in dai.metrics(made) and not dai.assess({"model": made}).extra


def test_the_verdict_and_report_hide_what_rests_on_few(tmp_path):
    rows = ward(3)
    shown = dai.assess({"model": predictions(rows)}, threshold=0.5)
    words = " ".join(shown.verdict.findings)
    assert f"{plain_utility(rows, 0.5):.3f}" in words and "patient-days" in words and "hours ahead" in words
    dai.write_report(tmp_path / "report.html", shown)
    assert all(title in (tmp_path / "report.html").read_text() for title in ("AUROC over time", "Hours of warning"))

    few = rows.stay.isin(rows.stay[rows.label].unique()[:5])
    hidden = dai.assess({"model": predictions(rows.assign(risk=rows.risk.where(few, rows.risk / 2)))}, threshold=0.5)
    saved = json.loads(json.dumps(hidden.to_json(), allow_nan=False))
    assert [saved["metrics"][name] for name in ("alerts_per_day", "caught", "hours_early")] == [None] * 3
    assert saved["warnings"] == [] and "ahead" not in " ".join(hidden.verdict.findings)
    dai.write_report(tmp_path / "hidden.html", hidden)
