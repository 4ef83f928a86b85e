"""Evaluation and the report ask the target, so a new one needs no edit in them."""

import sys
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest

import doctorai as dai
from doctorai.errors import InputError
from doctorai.report.page import write_report
from doctorai.report.tables import Cell, ReportTable, Section
from doctorai.targets.registry import TARGETS
from doctorai.targets.target import ANALYSES, Metric, Target, load


class Count(Target):
    name, is_probability, floor = "count", False, None
    metrics, evidence = "counts:of_counts", ("counts:add_totals",)
    findings, sections = ("counts:total",), ("counts:totals_section",)
    glossary: ClassVar = {"miss@": Metric("Missed by {} or more", True, "How often it is that far off.", True)}
    performance = "It missed {share} of the counts ({bounds})."

    def headline(self, n_labels, is_probability=True):
        return ["miss@2"]


def of_counts(predictions, sample, threshold):
    error = np.abs(predictions.held_scores[:, 0] - predictions.truth)
    return {"miss@2": lambda: sample.mean(error >= 2)}


def add_totals(assessment, models, baselines):
    assessment.extra["totals"] = pd.DataFrame({"admissions": [models[assessment.model].truth.sum()]})


def total(assessment):
    yield f"There were {assessment.extra['totals'].iloc[0, 0]:.0f} admissions."


def totals_section(assessment):
    totals = assessment.extra["totals"]
    return Section("Admissions in all", ReportTable(list(totals), [[Cell(str(total)) for total in totals.iloc[0]]]))


def test_a_new_target_brings_its_metrics_verdict_and_section(monkeypatch, tmp_path):
    monkeypatch.setitem(TARGETS, "count", Count())
    monkeypatch.setitem(sys.modules, "doctorai.counts", sys.modules[__name__])
    counts, sex = np.arange(100) % 10, {"sex": np.repeat(["female", "male"], 50)}
    model = dai.Predictions.from_arrays(counts, counts.clip(0, 7), mode="count", attributes=sex)
    assessment = dai.assess({"model": model}, {"five": dai.Predictions.from_arrays(counts, [5] * 100, mode="count")})
    saved = assessment.to_json()
    assert saved["metrics"] == {"miss@2": 0.1} and saved["totals"] == [{"admissions": 450}]
    assert assessment.verdict.kind == "better" and assessment.verdict.findings[0].startswith("It missed 10%")
    write_report(tmp_path / "report.html", assessment)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(words in page for words in ("Missed by 2 or more", "Admissions in all", "There were 450 admissions."))
    for analysis in (dai.per_class, dai.confusion_matrix, dai.net_benefit, dai.fit_conformal, dai.calibration_error):
        with pytest.raises(InputError, match="does not apply to count scores"):
            analysis(model)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_all_that_a_target_names_exists(target):
    single = (target.metrics, target.calibrator, target.conformal, target.leak_check, *target.warnings)
    assert all(callable(load(name)) for name in (*single, *target.evidence, *target.findings, *target.sections))
    assert all(callable(load(name)) for name in target.own_ways.values())
    assert {*target.analyses, *target.need_risks} <= set(ANALYSES)


def test_an_unknown_mode_is_refused():
    with pytest.raises(InputError, match="Unknown mode 'binery'"):
        replace(dai.Predictions.from_arrays([0, 1], [0.2, 0.7]), mode="binery")
