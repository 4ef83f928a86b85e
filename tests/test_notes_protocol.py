"""What notes add, and the paper's protocol."""

from collections import Counter

import pandas as pd
import pytest

import doctorai as dai
from benchmarks.notes import aurocs, labelled_sections, matched_mentions, with_shuffled_notes
from doctorai.data.events.timeline import Timeline
from doctorai.errors import InputError
from doctorai.paper.icu_protocol import TASKS, icu_protocol, paper_stays
from doctorai.sources.synthetic.mimic import write_synthetic_mimic


def test_entity_models_beat_the_gru_alone_unless_notes_are_shuffled():
    events, small = dai.synthetic_events(1500, icu=True), {"embedding_size": 16, "hidden_sizes": (16,)}
    options = {"task": "los-3", "step": "24h", "epochs": 5, **small}
    real = aurocs(events, ["none", "mean", "doc2vec", "conv"], **options)
    shuffled = aurocs(with_shuffled_notes(events), ["mean", "conv"], **options)
    alone = real.pop("none")
    assert min(real.values()) > alone + 0.04 and max(shuffled.values()) < alone + 0.02


def test_the_extractor_finds_most_labelled_entities(shared_data):
    mentions = matched_mentions(labelled_sections("note_labels.csv"), dai.Extractor().mentions)
    assert mentions.found[mentions.labelled].mean() > 0.85 and mentions.labelled[mentions.found].mean() > 0.9


def test_the_papers_cohort():
    start, rows = pd.Timestamp("2020-01-01 08:00"), []

    def stay(subject, day, hours=None, age=50):
        admitted, visit = start + pd.Timedelta(days=day), f"{subject}{day}"
        rows.append((subject, start - pd.Timedelta(days=365.25 * age), None, "MEDS_BIRTH"))
        times = {"HOSPITAL_ADMISSION": 0, "HOSPITAL_DISCHARGE": 400}
        times |= {"ICU_ADMISSION": 1, "ICU_DISCHARGE": 1 + hours} if hours else {}
        rows.extend((subject, admitted + pd.Timedelta(hours=hour), visit, code) for code, hour in times.items())

    for hours in (29.9, 30, 240, 240.1):
        stay(f"{hours} hours", 0, hours)
    for age in (14, 15, 280):
        stay(f"aged {age}", 0, 50, age)
    for subject, first in {"twice": 50, "short first": 10, "ward first": None}.items():
        stay(subject, 0, first)
        stay(subject, 100, 50)
    timeline = Timeline(dai.read_events(pd.DataFrame(rows, columns=["subject_id", "time", "visit_id", "code"])))
    stays = paper_stays(timeline, left_out := Counter())
    assert sorted(timeline.subject_ids[stays.subject]) == ["240 hours", "30 hours", "aged 15", "aged 280", "twice"]
    assert left_out.total() == 7


def test_the_protocol_runs_on_a_synthetic_folder(tmp_path):
    folder = write_synthetic_mimic(tmp_path / "mimic", 80)
    result = icu_protocol(folder, "los-3", ["gru", "mean"], ["word2vec", None], seeds=2, epochs=1)
    assert result.table().loc["los-3"].index.tolist() == ["gru", "mean, word2vec", "mean"]
    assert (result.table()["AUROC", "std"] > 0).all() and "±" in repr(result)
    assert "synthetic: no real patients" in repr(result)


def test_the_protocol_runs_without_notes_on_the_mimic_demo(shared_data):
    result = icu_protocol(shared_data / "mimic3-demo", seeds=1, epochs=1)
    assert result.table().index.tolist() == [(task, "gru") for task in TASKS]
    assert "only the GRU ran" in repr(result)


def test_the_protocol_refuses_what_it_cannot_run():
    with pytest.raises(InputError, match="choose from mortality"):
        icu_protocol(None, tasks="readmission")
    with pytest.raises(InputError, match="ICU_ADMISSION"):
        icu_protocol(dai.synthetic_events(10))
    events = dai.synthetic_events(10, icu=True)
    with pytest.raises(InputError, match="10 patients under 15 or of unknown age"):
        icu_protocol(events[events.code != "MEDS_BIRTH"])
