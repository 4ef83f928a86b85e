"""A new site gets right risks for every kind of target, judged on patients who did not fit them."""

import numpy as np
import pandas as pd
import pytest

import doctorai as dai

pytestmark = pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning")


def site(mode, seed, shift, n=900):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    risk, days = rng.logistic(x + shift), rng.exponential(300 * np.exp(-x / 2 - shift))
    values = {
        "binary": {"boolean_value": risk > 0},
        "multilabel": {"boolean_value_a": risk > 0, "boolean_value_b": risk > -1},
        "multiclass": {"categorical_value": np.array([*"abc"])[np.digitize(risk, [-1, 1])]},
        "regression": {"float_value": risk / 5},
        "time-to-event": {"duration": days.clip(0.1, 400), "event": (days < 400) * 1},
    }
    return pd.DataFrame({"subject_id": [f"{seed}-{i}" for i in range(n)], "x": x, **values[mode]})


def trained(mode, **options):
    return dai.logistic_learner(dai.outcome_dls(None, site(mode, 0, 0).assign(**options), features=["x"]))


@pytest.mark.parametrize("mode", ["binary", "multilabel", "multiclass", "regression", "time-to-event"])
def test_risks_come_right(mode, tmp_path):
    learner, later = trained(mode), site(mode, 2, -1.2, 3000)
    dai.recalibrate(learner, None, tmp_path, site(mode, 1, -1.2), log=len)

    def error(model):
        scored = model.predictions(dai.outcome_dls(None, later.assign(split="train"), features=["x"]).cohort["train"])
        if scored.horizons:
            return abs(dai.metric(scored, "observed") - dai.metric(scored, "expected"))
        return abs((scored.scores() - scored.target.ideal_scores(scored.truth, len(scored.labels))).mean(0)).max()

    assert error(dai.load_model(tmp_path)) < 0.05 and error(learner.as_model()) > 0.15


def test_next_visits_keep_their_order(tmp_path):
    dai.train(dai.synthetic_events(80), tmp_path / "a", model="xgboost", set={"rounds": 2}, log=len)
    comparison = dai.recalibrate(tmp_path / "a", dai.synthetic_events(120, seed=1), tmp_path / "b", log=len).comparison
    assert comparison.loc["xgboost", "value"].tolist() == pytest.approx(comparison.loc["before recalibration", "value"])


def test_a_table_without_ids_from_the_command_line(tmp_path):
    for name, seed in {"home": 0, "there": 1}.items():
        site("binary", seed, -seed, 300).set_axis(["id", "x", "died"], axis=1).iloc[:, 1:].to_csv(
            tmp_path / f"{name}.csv", index=False
        )
    dai.train(tmp_path / "home.csv", tmp_path / "a", outcome="died", model="logistic", cv=2, log=len)
    for name, status in {"home": 1, "there": 0}.items():
        assert dai.main(["recalibrate", f"{tmp_path}/a", f"{tmp_path}/{name}.csv", "--out", f"{tmp_path}/b"]) == status
    before, after = (dai.load_model(tmp_path / name).predict(tmp_path / "there.csv")["probability"] for name in "ab")
    assert after.mean() < before.mean() - 0.1


def test_guards(tmp_path):
    first, new = dai.save_model(trained("binary", split="train"), tmp_path / "first"), site("binary", 1, -1)
    dai.recalibrate(first, None, second := tmp_path / "second", new, threshold=0.3, log=len)
    assert dai.load_model(second).threshold == 0.3
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "report.html").write_text("mine")
    refused = {
        "holds the model itself": (first, new, True),
        "already holds a model": (second, new, False),
        "report.html": (tmp_path / "notes", new, True),
        "too few": (tmp_path / "third", new[:30], False),
        "who made the model": (tmp_path / "third", site("binary", 0, 0).assign(split="train"), False),
    }
    for why, (out, labels, overwrite) in refused.items():
        with pytest.raises(dai.InputError, match=why):
            dai.recalibrate(first, None, out, labels, overwrite=overwrite, log=len)
    assert (tmp_path / "notes" / "report.html").read_text() == "mine"
    with pytest.raises(dai.InputError, match="All of these patients made the model"):
        dai.evaluate(second, None, labels=new, log=len)
