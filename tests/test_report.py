"""The assessment and the page, for every mode and for data too small to judge."""

import json
import re
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from benchmarks.evaluation import correlated
from doctorai.evaluation import plots
from doctorai.evaluation.assessment import assess
from doctorai.evaluation.drift.checks import Drift
from doctorai.evaluation.fairness import fairness
from doctorai.evaluation.predictions import Predictions
from doctorai.report.page import write_report
from doctorai.targets.registry import TARGETS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
HOSTILE = ["<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "{{ 7*7 }} $\\frac$ =1+1", "敗血症 &amp;"]


def cohort(mode, patients):
    """A model and its rival, with ids that are easy to search for and a group of three patients."""
    pair = correlated(np.random.default_rng(0), patients, "next-visit" if mode == "multilabel" else mode)
    for name, made in pair.items():
        ids = pd.DataFrame({"subject_id": [f"MRN{each:05}" for each in made.patient]})
        site = np.where(made.patient < 3, "tiny island", np.array(HOSTILE[:2])[made.patient % 2])
        made = replace(made, mode=mode, ids=ids, attributes=pd.DataFrame({"site": site}))
        if mode == "multiclass":
            made = replace(made, labels=HOSTILE)
        if mode == "multilabel":
            scores = made.scores()[:, :4]
            made = replace(made, labels=HOSTILE, truth=made.truth[:, :4], chunks=lambda scores=scores: iter([scores]))
        if mode == "next-visit":
            repeats, rates = csr_array(made.truth.multiply(np.arange(40) % 2)), np.geomspace(0.001, 0.3, 40)
            made = replace(made, ids=ids.assign(visits_seen=made.patient % 7 + 1), repeats=repeats, base_rates=rates)
        pair[name] = made
    return pair["model"], pair["rival"]


def page_of(assessment, folder, **extras):
    write_report(folder / "report.html", assessment, **extras)
    return (folder / "report.html").read_text("utf-8")


def words_of(page):
    return re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.S)


@pytest.mark.parametrize("patients", [1, 12, 300])
@pytest.mark.parametrize("mode", TARGETS)
def test_every_mode_and_size_has_a_report_without_patients(mode, patients, tmp_path):
    model, rival = cohort(mode, patients)
    gaps = cohort("regression", patients)[0] if mode == "next-visit" else None
    assessment = assess({"model": model}, {"rival": rival}, threshold=0.3, gaps=gaps)
    saved, page = json.dumps(assessment.to_json(), allow_nan=False), page_of(assessment, tmp_path)
    assert assessment.verdict.kind == ("better" if patients == 300 else "too few")
    assert ("mean little" in assessment.text()) == ("mean little" in page) == (patients < 300)
    for output in (saved, page, assessment.text()):
        assert "MRN" not in output and "tiny island" not in output
    assert not re.search(r"\b(nan|None|inf)\b", words_of(page) + assessment.text())
    assert ("<table" in page.split('id="cohort"')[1].split("<h2", 1)[1]) == (patients > 1)


@pytest.mark.parametrize("cases", [0, 3, 200])
def test_one_outcome_or_a_few_cases_give_no_verdict_and_no_count(cases, tmp_path):
    truth = np.arange(200) < cases
    model, rate = (Predictions.from_arrays(truth, risk) for risk in (np.linspace(0.9, 0.1, 200), np.full(200, 0.1)))
    assessment = assess({"model": model}, {"base rate": rate})
    counts = pd.DataFrame({"patients": [200], "cases": [cases]}, ["test"])
    words = words_of(page_of(assessment, tmp_path, cohort=counts, left_out={"patients under 18": 4}))
    assert assessment.verdict.kind == "too few" and "Sensitivity" not in words and "0.015" not in words
    assert "&lt;11 patients under 18" in words and not re.search(r"\s[34]\s", words)


@pytest.mark.parametrize("mode", TARGETS)
def test_the_verdict_follows_the_paired_difference(mode):
    model, rival = cohort(mode, 300)
    assert assess({"model": rival}, {"rival": model}).verdict.kind == "worse"
    assert assess({"model": model}, {"rival": rival, "twin": replace(model)}).verdict.kind == "unclear"


@pytest.mark.parametrize("mode", TARGETS)
def test_each_model_is_run_once(mode, tmp_path):
    passes = Counter()

    def counted(name, made):
        return replace(made, chunks=lambda: passes.update([name]) or made.chunks())

    model, rival = cohort(mode, 30)
    assess({"model": counted("model", model)}, {"rival": counted("rival", rival)}, threshold=0.3)
    assert passes == {"model": 1, "rival": 1}


def test_the_verdict_warns_of_seen_patients_wrong_risks_and_a_group_served_worse():
    generator = np.random.default_rng(0)
    risk, sex = generator.beta(1, 3, 2000), generator.choice(["female", "male"], 2000)
    truth = generator.random(2000) < risk
    honest = Predictions.from_arrays(truth, risk, attributes={"sex": sex}, split="test")
    assert assess({"model": honest}, threshold=0.3).verdict.cautions == []
    biased = Predictions.from_arrays(truth, risk / (1 + 2 * (sex == "female")), attributes={"sex": sex}, split="valid")
    cautions = " ".join(assess({"model": biased}, threshold=0.3).verdict.cautions)
    assert all(words in cautions for words in ("optimistic", "too low overall", "Sensitivity differs by sex"))
    site = np.where(np.arange(2000) < 150, "rural", "city")
    uneven = Predictions.from_arrays(truth, np.where(site == "rural", risk / 5, risk), attributes={"site": site})
    assert "For site 'rural', its probabilities are" in " ".join(assess({"model": uneven}).verdict.cautions)


@pytest.mark.parametrize("mode", ["binary", "multilabel", "next-visit"])
def test_scores_that_only_rank_and_constant_scores_have_a_report(mode, tmp_path):
    model, _ = cohort(mode, 60)
    ranking = assess({"model": replace(model, is_probability=False)})
    assert ranking.verdict.kind == "no baseline" and "Calibration" not in page_of(ranking, tmp_path)
    constant = assess({"model": replace(model, chunks=lambda: iter([0 * model.scores()]))})
    assert "face value" in page_of(constant, tmp_path)


def test_plots_draw_the_figures_of_their_tables():
    (model, _), (classes, _) = cohort("binary", 60), cohort("multiclass", 60)
    x, y = plots.plot_roc({"_$model$": model}).axes[0].lines[0].get_data()
    assert np.trapezoid(y, x) == pytest.approx(assess({"model": model}).metrics["auroc"])
    confusion = plots.plot_confusion(classes)
    assert sum(int(text.get_text()) for text in confusion.axes[0].texts) == len(classes)
    assert plots.plot_subgroups(fairness(model), "recall")._repr_png_().startswith(b"\x89PNG")


def test_chromium_shows_hostile_names_as_text_offline_at_both_widths(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    script, image, *_ = HOSTILE
    extras = {
        "title": script,
        "left_out": {image: 20},
        "history": pd.DataFrame({"epoch": [0, 1], "train_loss": [0.5, 0.4], "valid_loss": [0.5, 0.45]}),
        "importance": pd.DataFrame({"feature": HOSTILE, "description": HOSTILE[::-1], "importance": [4, 3, 1, -1]}),
        "drift": Drift(pd.DataFrame({"check": ["code"]}), [image]),
        "settings": {script: image * 5},
        "notes": HOSTILE,
    }
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=chromium, args=flags) as browser,
    ):
        page, events = browser.new_page(offline=True), []
        for kind in ("console", "pageerror", "dialog", "request"):
            page.on(kind, lambda event: events.append(getattr(event, "url", event)))
        for mode in ("binary", "multiclass", "next-visit"):
            model, rival = cohort(mode, 150)
            path = tmp_path / f"{mode}.html"
            write_report(path, assess({script: model}, {image: rival}), **extras)
            events.clear()
            page.goto(path.as_uri())
            assert all(name in page.inner_text("body") for name in HOSTILE) and page.title() == script
            assert page.locator("script, img:not([src^='data:'])").count() == 0
            assert page.evaluate("document.images.length > 1 && [...document.images].every(each => each.naturalWidth)")
            for width in (1280, 360):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert events == [path.as_uri()]


def test_rates_of_a_few_flags_are_not_shown(tmp_path):
    model = Predictions.from_arrays(np.arange(200) % 2, np.linspace(0, 1, 200))
    assessment = assess({"model": model}, threshold=0.97)
    words = words_of(page_of(assessment, tmp_path))
    assert assessment.metrics["flagged"] == 6 / 200 and "3.0%" not in words and "almost no one" in words
