"""The built-in extractor's accuracy and speed, and what note entities add to an outcome model.

A labelled and a found mention agree if they overlap and have the same type; each is used once.

- MACCROBAT (Caufield and others) has its own annotators' labels. In order of PubMed id, every other report from the
  second is held out. The rules were written with the rest.
- negation_labels.csv was model-labelled after the rules were fixed. It has the odd rows of MTS-Dialog's training set
  (Ben Abacha, Yim, Fan and Lin 2023, CC BY 4.0) that note_labels.csv lacks, in seven kinds of section, less two that
  repeat even rows. Each is read under its section's name.
- negation_written.txt was invented and labelled by a model that had not seen the rules. `[[-aspirin]]` is negated.
- note_labels.csv is model-labelled, with all seven types, in 144 other odd rows: all medication, plan and
  emergency-course sections, 60 histories of the present illness and 50 others.

The CSV files give a row number and character offsets; a row with no entity has one empty line. The rules were written
from even rows. A change made to the rules after reading any of these samples needs a new sample.
"""

import gc
import re
import tarfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd

import doctorai as dai
from benchmarks._data import data
from benchmarks.common import Figure
from doctorai.data.entities.first_rules import FirstRules
from doctorai.data.entities.grammar import ENTITY_TYPES, Mention
from doctorai.data.entities.spelling import likely_drug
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
    "one list of allergies": "allergies: aspirin, ",
    "open brackets": "aspirin ( held ",
}
Sample = list[tuple[str, list[Mention]]]  # Texts with their labels


def sections() -> pd.DataFrame:
    return pd.read_csv(data("notes/MTS-Dialog-TrainingSet.csv"), keep_default_na=False)


def labelled_sections(name: str, headed: bool = False) -> Sample:
    table, sample = sections(), []
    for row, labels in pd.read_csv(Path(__file__).with_name(name)).groupby("row"):
        head = f"{table.section_header[row]}: " * headed
        mentions = [
            Mention(kind.removeprefix("NO_"), "", int(start) + len(head), int(end) + len(head), kind.startswith("NO_"))
            for _, start, end, kind in labels.dropna().itertuples(index=False)
        ]
        sample.append((head + table.section_text[row], mentions))
    return sample


def unmarked(passage: str) -> tuple[str, list[Mention]]:
    """The text and the labels of a passage whose drugs are marked as in `[[+aspirin]]`."""
    text, *rest = re.split(r"\[\[([+-])(.*?)\]\]", passage)
    mentions = []
    for sign, name, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        mentions.append(Mention("DRUG", "", len(text), len(text + name), sign == "-"))
        text += name + after
    return text, mentions


def written_passages() -> Sample:
    return list(map(unmarked, Path(__file__).with_name("negation_written.txt").read_text("utf-8").split("\n---\n")))


def maccrobat(held_out: bool) -> Sample:
    with tarfile.open(data("maccrobat/reports.tar.gz")) as archive:
        files = {member.name: archive.extractfile(member).read().decode() for member in archive}
    sample = []
    for report in sorted({int(Path(name).stem) for name in files})[held_out::2]:
        brat = files[f"{report}.ann"]
        events = dict(re.findall(r"(?m)^(E\d+)\t\w+:(T\d+)", brat))
        negated = {events.get(each, each) for each in re.findall(r"\tPOLARITY (\w+) NEG\b", brat)}
        spans = re.findall(r"(?m)^(T\d+)\tMedication (\d+)[\d ;]* (\d+)\t", brat)
        labels = [Mention("DRUG", "", int(start), int(end), key in negated) for key, start, end in spans]
        sample.append((files[f"{report}.txt"], labels))
    return sample


def matched_mentions(sample: Sample, extract: Callable[[str], list[Mention]]) -> pd.DataFrame:
    """A row for each mention, labelled or found. The two are one row if they overlap and have the same type."""
    rows = []
    for text, labels in sample:
        found = extract(text)
        for kind, _, start, end, negated in labels:
            match = next((m for m in found if m.type == kind and m.start < end and start < m.end), None)
            exact = match is not None and (match.start, match.end) == (start, end)
            rows.append((kind, True, match is not None, exact, negated, bool(match and match.negated)))
            found = [m for m in found if m is not match]
        rows += [(m.type, False, True, False, False, m.negated) for m in found]
    return pd.DataFrame(rows, columns=["type", "labelled", "found", "exact", "labelled_negated", "found_negated"])


def f1(name: str, labelled: pd.Series, found: pd.Series, right: pd.Series | None = None) -> Figure:
    n, n_found, n_labelled = (labelled & found if right is None else right).sum(), found.sum(), labelled.sum()
    counts = f"precision {n} of {n_found}, recall {n} of {n_labelled}"
    return Figure(f"F1, {name}", 2 * n / max(n_found + n_labelled, 1), "", counts)


def accuracy() -> Iterator[Figure]:
    real, written = labelled_sections("negation_labels.csv", headed=True), written_passages()
    samples = {
        "MACCROBAT, held out": maccrobat(held_out=True),
        "MACCROBAT, development": maccrobat(held_out=False),
        "negation sample": real + written,
        "negation sample, real": real,
        "negation sample, written": written,
    }
    for rules, extract in {"": Extractor().mentions, ", first rules": FirstRules()}.items():
        for name, sample in samples.items():
            m = matched_mentions(sample, extract).query("type == 'DRUG'")
            yield f1(f"drugs, {name}{rules}", m.labelled, m.found)
            yield f1(f"negated drugs, {name}{rules}", m.labelled_negated, m.found_negated)
    every = matched_mentions(labelled_sections("note_labels.csv"), Extractor().mentions)
    for name, m in [("all types", every), *((kind, every[every.type == kind]) for kind in ENTITY_TYPES)]:
        yield f1(f"{name}, MTS-Dialog", m.labelled, m.found)
    yield f1("exact spans, MTS-Dialog", every.labelled, every.found, every.exact)
    yield f1("negated drugs, MTS-Dialog", every.labelled_negated, every.found_negated)


def cpu_seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def speed(quick: bool) -> Iterator[Figure]:
    extract, size = Extractor(), 20_000 if quick else 250_000
    extract("Builds the tables of spellings")
    corpora = {
        "MTS-Dialog": sections()["section_text"].tolist(),
        "MACCROBAT": [text for text, _ in maccrobat(held_out=False)],
        "synthetic notes": synthetic_events(50 if quick else 2000, icu=True)["text_value"].dropna().tolist(),
    }
    for name, texts in corpora.items():
        likely_drug.cache_clear()
        seconds = cpu_seconds(lambda texts=texts: list(map(extract, texts)))
        yield Figure(f"extractor speed, {name}, CPU time", len("".join(texts).encode()) / 1e6 / seconds, "MB/s")
    for name, piece in ODD_TEXTS.items():
        short, long = (cpu_seconds(partial(extract, piece * (n // len(piece)))) for n in (size, 4 * size))
        yield Figure(f"extractor time for 4x the text, {name}", long / short, "x", f"{4e-6 * size / long:.1f} MB/s")


def with_shuffled_notes(events: pd.DataFrame) -> pd.DataFrame:
    """The events, with the texts of the notes written during stays dealt out at random."""
    shuffled, is_note = events.copy(), events["code"].isin(["NOTE//Nursing", "NOTE//Physician"])
    shuffled.loc[is_note, "text_value"] = events["text_value"][is_note].sample(frac=1, random_state=0).array
    return shuffled


def aurocs(events, models, task="mortality", step="1h", epochs=None, seed=0, split="test", **options) -> dict:
    """The AUROC of each note model, or of "xgboost". The split that is scored is large, as small gaps are at stake."""
    dls, scores = dai.outcome_dls(events, task, step=step, split=dai.SplitRule(**{split: 0.4})), {}
    for model in models:
        if model == "xgboost":
            learn = dai.xgb_learner(dls, seed)
            learn.fit()
        else:
            learn = dai.gru_learner(dls, seed, notes=model, metrics=[], **options)
            with learn.no_bar(), learn.no_logging():
                learn.fit_one_cycle(epochs or default_epochs(dls.cohort))
        scores[model] = dai.metric(learn.predictions(split), "auroc")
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
