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

from benchmarks.common import SHARED, Figure, timed
from doctorai.data.extractor import ENTITY_TYPES, Extractor
from doctorai.sources.synthetic import synthetic_events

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
    return pd.read_csv(SHARED / "data/notes/MTS-Dialog-TrainingSet.csv", keep_default_na=False)["section_text"]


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


def run(quick: bool = False) -> Iterator[Figure]:
    yield from accuracy()
    yield from speed(quick)
