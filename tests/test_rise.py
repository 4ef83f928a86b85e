"""A change in one patient's risk, shared out over their inputs."""

import numpy as np
import pandas as pd
import pytest
from helpers import fitted_trees, small_gru
from scipy.special import logit

import doctorai as dai

START = pd.Timestamp("2024-01-01 08:10")


@pytest.fixture(scope="module")
def fevers():
    """Twelve hours of two measurements. The label is whether the latest temperature is high."""
    rng, shape = np.random.default_rng(0), (160, 12)
    subject, hour = np.indices(shape).reshape(2, -1)
    values = {"temperature": rng.normal(37.5, 1, shape), "pulse": rng.normal(80, 10, shape)}
    values["temperature"][0, [5, 11]] = 36, 39.5
    rows = pd.DataFrame({"subject_id": subject, "time": START + pd.to_timedelta(hour, "h")})
    events = pd.concat(rows.assign(code=code, numeric_value=each.ravel()) for code, each in values.items())
    labels = rows.rename(columns={"time": "prediction_time"}).assign(boolean_value=values["temperature"].ravel() > 38)
    return dai.read_events(events), labels


@pytest.fixture(scope="module")
def learners(fevers):
    dls = dai.outcome_dls(*fevers)
    trees, network = fitted_trees(dls.cohort, rounds=30), small_gru(dls)
    with network.no_bar(), network.no_logging():
        network.fit_one_cycle(8, 0.03)
    return {"trees": trees, "network": network, "ensemble": dai.ensemble_learner([trees, network])}


@pytest.mark.parametrize("kind", ["trees", "network", "ensemble"])
def test_a_rise_adds_up_and_names_its_cause(fevers, learners, kind):
    (events, labels), learn = fevers, learners[kind]
    risks = learn.predict(events, labels[labels.subject_id == 0])["probability"].to_numpy()
    course = dai.risk_over_time(learn, events, 0, labels.iloc[::-1])
    np.testing.assert_allclose(course["prediction"], risks, rtol=1e-4)

    rise = dai.explain_rise(learn, events, 0, labels, since="6h")
    assert rise.attrs["since"] == START + pd.Timedelta("5h")
    assert [rise.attrs["before"], rise.attrs["prediction"]] == pytest.approx(risks[[5, 11]], rel=1e-4)
    assert rise["contribution"].sum() == pytest.approx(logit(risks[11]) - logit(risks[5]), abs=0.03)
    assert rise.loc[0, ["feature", "before", "after"]].tolist() == ["temperature", 36, 39.5]
    assert rise["contribution"][0] > 0.6 * rise["contribution"].sum() > 0


def test_later_events_change_no_rise(fevers, learners):
    (events, labels), times = fevers, {"since": "2024-01-01 10:10", "at": "2024-01-01 14:10"}
    cut = events[events.time <= times["at"]]
    whole, early = (dai.explain_rise(learners["trees"], each, 3, labels, **times) for each in (events, cut))
    pd.testing.assert_frame_equal(whole, early)


@pytest.mark.parametrize(
    ("times", "words"),
    [({"since": "2024-01-01 19:10"}, "earlier"), ({"since": "2h", "at": START}, "earlier"), ({"since": "x"}, "choose")],
)
def test_times_that_give_no_change_are_refused(fevers, learners, times, words):
    with pytest.raises(dai.InputError, match=words):
        dai.explain_rise(learners["trees"], fevers[0], 0, fevers[1], **times)


def test_the_command_explains_and_draws_a_rise(fevers, learners, tmp_path, capsys):
    dai.save_model(learners["trees"], tmp_path / "model")
    for name, table in zip(("events", "labels"), fevers, strict=True):
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    files = [tmp_path / "model", tmp_path / "events.csv", "--labels", tmp_path / "labels.csv"]
    dai.main(["explain", *map(str, files), "--subject", "0", "--since", "6h", "--plot", str(tmp_path / "rise.png")])
    assert "temperature: 36 to 39.5" in capsys.readouterr().out and (tmp_path / "rise.png").stat().st_size
