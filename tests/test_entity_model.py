"""A Hugging Face model as the extractor."""

import json
import shutil
import socket
import sys

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import BertConfig, BertForTokenClassification, BertModel, BertTokenizer, pipeline

import doctorai as dai
from doctorai.data.entities.grammar import Mention
from doctorai.data.entities.tagging import spans, windows, with_negation
from doctorai.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning")
TAGS = ["O", "B-Drug", "I-Drug", "B-Problem", "I-Problem"]
WORDS = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##pressin"], "O")
WORDS |= dict.fromkeys(["heparin", "vaso", "norepinephrine", "potassium"], "B-Drug")
WORDS |= {"chloride": "I-Drug", "fever": "B-Problem", "chest": "B-Problem", "pain": "I-Problem"}


def tiny(folder, words=WORDS, tags=TAGS, kind=BertForTokenClassification):
    """A model with no layers and 16 positions, which gives each of `words` its tag."""
    sizes = {"hidden_size": 5, "num_hidden_layers": 0, "num_attention_heads": 1, "max_position_embeddings": 16}
    network = kind(BertConfig(vocab_size=len(words), id2label=dict(enumerate(tags)), **sizes))
    network.get_input_embeddings().weight.data = 10 * torch.eye(5)[[TAGS.index(tag) for tag in words.values()]]
    if hasattr(network, "classifier"):
        network.classifier.weight.data = torch.eye(5)
    network.save_pretrained(folder)
    BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def extract(tmp_path_factory):
    return dai.EntityModel(tiny(tmp_path_factory.mktemp("tagger")))


@given(st.integers(0, 300), st.integers(1, 64))
def test_windows_tag_each_token_once_with_context(n, size):
    tokens, tagged = list(range(n)), []
    for window in windows(n, size):
        read = tokens[window.read]
        tagged += (its := read[window.tagged])
        assert (
            len(read) <= size and read[0] <= max(its[0] - size // 8, 0) and read[-1] >= min(its[-1] + size // 8, n - 1)
        )
    assert tagged == tokens


def test_no_entity_is_lost_or_doubled_at_a_seam(extract):
    names = ["potassium chloride", "vasopressin", "chest pain", "heparin"] * 9
    texts = ["calm " * shift + " and ".join(names) for shift in range(14)] + ["", " \n", "[SEP] heparin"]
    found = extract.read(texts)
    assert [[text[m.start : m.end] for m in its] for text, its in zip(texts, found, strict=True)] == [
        *[names] * 14,
        *([], [], ["heparin"]),
    ]
    extract("Another note")
    assert [extract.mentions(text) for text in texts] == found  # Alone as in a batch


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X B-X O", "a b, c"),
        ("X X O X", "a b, d"),
        ("I-X I-Y I-Y B-Y", "a, b c, d"),
        ("B-X E-X I-X S-X", "a b, c, d"),
        ("U-X I-X L-X I-X", "a, b c, d"),
    ],
)
def test_tagging_schemes(tags, expected):
    pieces = [(tag, (max(2 * i - 1, 0), 2 * i + 1), i) for i, tag in enumerate(tags.split())]  # With their spaces
    assert ", ".join(mention.name for mention in spans("a b c d", pieces)) == expected


def test_a_word_whose_first_piece_is_its_space():
    pieces = [("O", (0, 2), 0), ("B-X", (2, 3), 1), ("O", (3, 6), 1), ("O", (6, 7), 1)]
    assert spans("on abc,", pieces) == [Mention("X", "abc", 3, 6)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Denies fever or chest pain, on heparin.", "NO_PROBLEM//fever, NO_PROBLEM//chest pain, DRUG//heparin"),
        ("Allergies: heparin (fever), vasopressin", "NO_DRUG//heparin, PROBLEM//fever, NO_DRUG//vasopressin"),
        ("Potassium  chloride 20 mEq held for chest pain", "NO_DRUG//potassium chloride, PROBLEM//chest pain"),
        ("No fever on heparin. Chest pain was ruled out", "NO_PROBLEM//fever, DRUG//heparin, NO_PROBLEM//chest pain"),
    ],
)
def test_its_entities_are_negated(extract, text, expected):
    assert ", ".join(extract(text)) == expected


@pytest.mark.parametrize(
    ("text", "is_denied"),
    [
        ("No travel to Kenya.", True),
        ("Denies recent foreign travel to Kenya", True),
        ("Has never lived in Kenya", True),
        ("Kenya: no", True),
        ("Recent travel to Kenya.", False),
        ("No fever in Kenya.", False),
        ("No fever after travel to Kenya.", False),
    ],
)
def test_a_denial_reaches_a_place(text, is_denied):
    start = text.index("Kenya")
    assert with_negation(text, [Mention("LOC", "kenya", start, start + 5)])[0].negated == is_denied


def test_a_dose_is_not_negated_and_does_not_end_a_list():
    mentions = [
        Mention("MEDICATION", "abc", 5, 8),
        Mention("DOSAGE", "low", 9, 12),
        Mention("MEDICATION", "de", 17, 19),
    ]
    assert [each.negated for each in with_negation("Hold abc low and de", mentions)] == [True, False, True]


def test_a_model_from_the_command_line_remembers_its_entity_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A connection was opened."))
    events, folder, out = tmp_path / "events.parquet", tiny(tmp_path / "tagger"), tmp_path / "model"
    dai.synthetic_events(120, icu=True).to_parquet(events)

    def run(*arguments):
        return dai.main([*map(str, arguments)])

    options = ["--task", "los-3", "--step", "24h", "--model", "ensemble", "--notes", "conv", "--epochs", 1]
    assert not run("train", events, *options, "--entity-model", folder, "--out", out)
    model = dai.load_model(out)
    assert {name.partition("//")[2] for name in model.task.layout.entities} == {
        "heparin",
        "norepinephrine",
        "vasopressin",
    }
    assert "NO_DRUG//vasopressin" in model.task.layout.entities
    assert not run("predict", out, events, "--out", tmp_path / "risks.csv")
    risks = pd.read_csv(tmp_path / "risks.csv")
    expected, subject = risks.probability, risks.subject_id[risks.probability.idxmax()]
    assert not run("evaluate", out, events)
    capsys.readouterr()
    assert not run("explain", out, events, "--subject", subject, "--top", 500)
    assert "DRUG " in capsys.readouterr().out

    moved = shutil.move(folder, tmp_path / "elsewhere" / "tagger")
    with pytest.raises(InputError, match=r"which is missing.* DOCTORAI_ENTITY_MODEL=FOLDER"):
        dai.load_model(out).predict(events)
    with monkeypatch.context() as patch:
        patch.setenv("DOCTORAI_ENTITY_MODEL", str(moved))
        assert not run("predict", out, events, "--out", tmp_path / "again.csv")
    assert pd.read_csv(tmp_path / "again.csv").equals(risks)
    found = dai.use_notes(model, dai.EntityModel(moved)).predict(events).probability
    assert found.tolist() == pytest.approx(expected.tolist(), abs=1e-4, nan_ok=True)

    other = tiny(folder, WORDS | {"heparin": "O"})
    for use in (lambda: dai.load_model(out).predict(events), lambda: dai.use_notes(model, dai.EntityModel(other))):
        with pytest.raises(InputError, match="not the one that this model was trained with"):
            use()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert dai.load_model(out).predict(events).probability.equals(found)


def test_what_is_no_entity_model_is_refused(tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    broken, coded = tiny(tmp_path / "broken"), tiny(tmp_path / "coded")
    (broken / "model.safetensors").write_bytes(b"cut short")
    (coded / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModelForTokenClassification": "own.Model"}
    (coded / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": own}))
    for folder, message in {
        tmp_path / "absent": "is not a folder",
        tmp_path / "empty": "has no weights",
        broken: "cannot be loaded",
        coded: "needs no code of its own",
        tiny(tmp_path / "encoder", kind=BertModel): "not trained for token classification",
        tiny(tmp_path / "grammar", tags=["NOUN", "VERB", "ADJ", "ADV", "DET"]): "has no tag 'O'",
    }.items():
        with pytest.raises(InputError, match=message):
            dai.EntityModel(folder)("Heparin")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="--notes none"):
        dai.train(None, tmp_path / "out", task="los-3", notes="none", entity_model=broken)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"doctorai\[transformers\]"):
        dai.EntityModel("dslim/bert-base-NER")


def test_a_public_model_finds_what_its_own_pipeline_finds():
    try:
        extract = dai.EntityModel("dslim/bert-base-NER")
    except InputError as error:
        pytest.skip(str(error))
    text = "Angela Merkel flew from New York to Addis Ababa with the World Health Organization."
    theirs = pipeline("ner", str(extract.folder), aggregation_strategy="first", device="cpu")(text)
    assert len(theirs) == 4
    assert [(m.type, m.start, m.end) for m in extract.mentions(text)] == [
        (each["entity_group"], each["start"], each["end"]) for each in theirs
    ]
    assert extract(" ".join(["She has lived in New York for some years."] * 60)) == ["LOC//new york"] * 60
    assert dai.EntityModel.remembered(extract.identity).identity == extract.identity
