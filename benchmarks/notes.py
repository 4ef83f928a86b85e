"""The built-in extractor's accuracy and speed, and what note entities add to an outcome model.

note_labels.csv is model-labelled. It marks entities in 144 sections of MTS-Dialog's training set (Ben Abacha, Yim, Fan
and Lin 2023, CC BY 4.0) by row number and character offsets; a row with no entity has one empty line. They are odd
rows, and the rules were written from even ones: all medication, plan and emergency-course sections, 60 histories of the
present illness and 50 others. A change made to the rules after reading these rows needs a new sample.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

import doctorai as dai
from benchmarks._data import data
from benchmarks.common import Figure, timed
from doctorai.data.entities.grammar import ENTITY_TYPES
from doctorai.data.extractor import Extractor
from doctorai.sources.synthetic.patients import synthetic_events
from doctorai.training.neural.learner import default_epochs

ODD_TEXTS = {
    "one long word": "a",
    "digits": "1",
    "numbers": "1-2 ",
    "dots": "p.o.",
    "spaces": " ",
    "one sentence of drugs": "no aspirin and ",
    "unfinished names": "potassium every for the ",
}


def sections() -> pd.Series:
    return pd.read_csv(data("notes/MTS-Dialog-TrainingSet.csv"), keep_default_na=False)["section_text"]


def matched_mentions() -> pd.DataFrame:
    """A row for each mention, labelled or found. The two are one row if they overlap and have the same type."""
    labels, texts, extract = pd.read_csv(Path(__file__).with_name("note_labels.csv")), sections(), Extractor()
    rows = []
    for row, its_labels in labels.groupby("row"):
        found = extract.mentions(texts[row])
        for _, start, end, label in its_labels.dropna().itertuples(index=False):
            kind = label.removeprefix("NO_")
            match = next((m for m in found if m.type == kind and m.start < end and start < m.end), None)
            exact = match is not None and (match.start, match.end) == (start, end)
            rows.append((kind, True, match is not None, exact, label != kind, bool(match and match.negated)))
            found = [m for m in found if m is not match]
        rows += [(m.type, False, True, False, False, m.negated) for m in found]
    return pd.DataFrame(rows, columns=["type", "labelled", "found", "exact", "labelled_negated", "found_negated"])


def _precision_and_recall(name: str, right: int, found: int, labelled: int) -> Iterator[Figure]:
    for measure, total in ("precision", found), ("recall", labelled):
        yield Figure(
            f"extractor {measure}, {name}", right / total if total else float("nan"), "", f"{right} of {total}"
        )


def accuracy() -> Iterator[Figure]:
    mentions = matched_mentions()
    for name, m in [("all types", mentions), *((kind, mentions[mentions.type == kind]) for kind in ENTITY_TYPES)]:
        yield from _precision_and_recall(name, (m.labelled & m.found).sum(), m.found.sum(), m.labelled.sum())
    m = mentions
    yield from _precision_and_recall("exact spans", m.exact.sum(), m.found.sum(), m.labelled.sum())
    right = (m.labelled_negated & m.found_negated).sum()
    yield from _precision_and_recall("negated drugs", right, m.found_negated.sum(), m.labelled_negated.sum())


def speed(quick: bool) -> Iterator[Figure]:
    extract, size = Extractor(), 20_000 if quick else 1_000_000
    synthetic = synthetic_events(50 if quick else 2000, icu=True)["text_value"].dropna()
    for name, texts in ("MTS-Dialog", sections().tolist()), ("synthetic notes", synthetic.tolist()):
        seconds = timed(lambda texts=texts: list(map(extract, texts)), repeats=1 if quick else 3)
        yield Figure(f"extractor speed, {name}, one core", len("".join(texts).encode()) / 1e6 / seconds, "MB/s")
    for name, piece in ODD_TEXTS.items():
        short, long = (timed(partial(extract, piece * (n // len(piece)))) for n in (size, 4 * size))
        yield Figure(f"extractor time for 4x the text, {name}", long / short, "x", f"{4e-6 * size / long:.1f} MB/s")


def with_shuffled_notes(events: pd.DataFrame) -> pd.DataFrame:
    """The events, with the texts of the notes written during stays dealt out at random."""
    shuffled, is_note = events.copy(), events["code"].isin(["NOTE//Nursing", "NOTE//Physician"])
    shuffled.loc[is_note, "text_value"] = events["text_value"][is_note].sample(frac=1, random_state=0).array
    return shuffled


def aurocs(events, models, task="mortality", step="1h", epochs=None, seed=0, **options) -> dict[str, float]:
    """The test AUROC of each note model, or of "xgboost". The test split is large, as small gaps are at stake."""
    dls, scores = dai.outcome_dls(events, task, step=step, split=dai.SplitRule(test=0.4)), {}
    for model in models:
        if model == "xgboost":
            learn = dai.xgb_learner(dls, seed)
            learn.fit()
        else:
            learn = dai.gru_learner(dls, seed, notes=model, metrics=[], **options)
            with learn.no_bar(), learn.no_logging():
                learn.fit_one_cycle(epochs or default_epochs(dls.cohort))
        scores[model] = dai.metric(learn.predictions("test"), "auroc")
    return scores


def gain_from_notes(quick: bool) -> Iterator[Figure]:
    events, models = synthetic_events(200 if quick else 5000, icu=True), ["none", "mean", "doc2vec", "conv", "xgboost"]
    for name, its_events in ("notes", events), ("shuffled notes", with_shuffled_notes(events)):
        seeds = range(1 if quick else 3)
        runs = pd.DataFrame([aurocs(its_events, models, epochs=1 if quick else None, seed=seed) for seed in seeds])
        for model, scores in runs.items():
            spread = f"± {scores.std():.3f} over {len(scores)} seeds"
            yield Figure(f"synthetic hospital death, AUROC, {name}, {model}", scores.mean(), "", spread)


def run(quick: bool = False) -> Iterator[Figure]:
    yield from accuracy()
    yield from speed(quick)
    yield from gain_from_notes(quick)
