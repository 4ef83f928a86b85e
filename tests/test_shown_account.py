"""Wherever a user looks, they see what became of their rows."""

import json

import pandas as pd
from helpers import START, ward

import doctorai as dai
from doctorai.workflows.explain import explain_subject
from doctorai.workflows.predict import predict_to_file


def test_every_command_gives_the_account_and_the_report_hides_what_points_to_a_patient(tmp_path):
    (events, labels), data, model = ward(100), tmp_path / "data", tmp_path / "model"
    labels = labels["binary"]
    events.loc[:2, "code"] = None
    data.mkdir()
    events.assign(bed="by the window").to_csv(data / "events.csv", index=False)
    (data / "Ann Smith.pdf").write_text("a letter")
    shown = {name: [] for name in ("train", "predict", "explain")}
    dai.train(data, model, labels=labels, model="xgboost", log=shown["train"].append)
    predict_to_file(model, data, tmp_path / "p.csv", labels, log=shown["predict"].append)
    explain_subject(model, data, "p1", labels, log=shown["explain"].append)
    account = json.loads((model / "metrics.json").read_text())["account"]
    for lines in (*shown.values(), account["lines"]):
        text = "\n".join(lines)
        assert "1,200 read = 1,197 used + 3 left out" in text and "bed" in text and "Ann Smith.pdf" in text
    assert (account["reading"]["rows_read"], account["events"]["rows_read"]) == (1200, 1197)
    page = (model / "report.html").read_text("utf-8")
    assert "Left out &lt;11 rows" in page and "column &#39;bed" in page
    assert "1,197" not in page and "Smith" not in page


def test_only_the_patients_who_get_an_answer_are_counted(tmp_path):
    (events, labels), lines = ward(60), []
    dai.train(events, tmp_path / "m", labels=labels["binary"], model="xgboost", log=lines.append)
    death = pd.DataFrame({"subject_id": ["p1"], "time": START + pd.Timedelta("5h"), "code": "MEDS_DEATH"})
    predict_to_file(tmp_path / "m", pd.concat([events, death]), tmp_path / "p.csv", labels["binary"], log=lines.append)
    assert "for 59 patients" in lines[-2] and lines[-1] == "1 row has no answer; column 'reason' says why."
