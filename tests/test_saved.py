"""What an earlier release stored still opens, and still gives the same answers."""

import json
from pathlib import Path

import pandas as pd
import pytest

import doctorai as dai

SAVED = Path(__file__).with_name("saved")


@pytest.mark.parametrize("folder", sorted(SAVED.glob("*/*/expected.json")), ids=lambda path: path.parent.name)
def test_a_saved_model_gives_its_old_predictions(folder):
    folder, expected = folder.parent, pd.DataFrame(json.loads(folder.read_text()))
    model = dai.load_model(folder)
    labels = folder.parent / "labels.csv" if model.task.name == "outcome" and not model.task.ready else None
    found = model.predict(folder.parent / ("table.csv" if model.task.name == "table" else "events.csv"), labels, top=3)
    pd.testing.assert_frame_equal(found[expected.columns], expected, check_dtype=False, rtol=1e-3)


@pytest.mark.parametrize("folder", sorted(SAVED.glob("*/cohort")), ids=lambda path: path.parent.name)
def test_a_saved_cohort_gives_its_models_old_score(folder):
    cohort, model = dai.load_cohort(folder), dai.load_model(folder.with_name("gru"))
    scores = model.predictions(cohort["train"]).scores()
    assert cohort.task == model.task
    assert scores.sum() == pytest.approx(json.loads(folder.with_name("cohort-score.json").read_text()), rel=1e-4)
