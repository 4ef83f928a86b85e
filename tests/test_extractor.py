"""The built-in rules: what is a drug, what is negated, and which edition a model gets."""

import re
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import doctorai as dai
from benchmarks.notes import f1, maccrobat, matched_mentions, written_passages
from doctorai.data.entities.cues import DRUG_CUES
from doctorai.data.entities.first_rules import FirstRules
from doctorai.data.extractor import EDITION
from doctorai.data.notes import NoteReader
from doctorai.errors import InputError

HERE = Path(__file__).parent
SIGN = r"(?<![a-zA-Z])([+-])(?=[A-Za-z])"
CASES = (HERE / "negation_cases.txt").read_text("utf-8").splitlines()  # A sign marks each drug, and | a new line
TEXTS = [re.sub(SIGN, "", case).replace("|", "\n") for case in CASES]


@pytest.fixture(scope="module")
def extract():
    return dai.Extractor()


def drugs(extract, text):
    return [mention for mention in extract.mentions(text) if mention.type == "DRUG"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("β-blockers, an ACE-I and anti-epileptic drugs", "beta blocker, ace inhibitor, anticonvulsant"),
        ("a JAK inhibitor and anti-CD20 therapy", "jak inhibitor, anti cd20"),
        ("zorvatinib, belimozumab and micafungin", "zorvatinib, belimozumab, micafungin"),
        ("sulphasalazine, amoxycillin, vancomicyn, furosemdie", "sulfasalazine, amoxicillin, vancomycin, furosemide"),
        ("R-CHOP chemotherapy, then FOLFOX and the ICE regimen", "r chop, folfox, ice"),
        ("MTX, 5-FU and INH; albuterol inh", "methotrexate, fluorouracil, isoniazid, albuterol"),
        ("Tacrolimus (TAC) was begun. TAC was raised.", "tacrolimus, tacrolimus, tacrolimus"),
        ("piperacillin/tazobactam or Zosyn", "piperacillin tazobactam, piperacillin tazobactam"),
        ("warfarin sodium and amiodarone hydrochloride", "warfarin, amiodarone"),
        ("IV iron, calcium supplements and potassium 40 mEq", "iron, calcium, potassium"),
        ("Serum iron 40, calcium, 8.2 mg/dL, potassium 3.1, vitamin D deficiency, insulin level high", ""),
        ("Estrogen receptor positive; vancomycin-resistant; a lamb chop; MAP 65", ""),
        ("A constant pain on the surface, except by the reservoir; cholesterol; visual analog scale", ""),
    ],
)
def test_drugs(extract, text, expected):
    assert ", ".join(drug.name for drug in drugs(extract, text)) == expected


@pytest.mark.parametrize(
    ("written", "strength"),
    [("2,5 mg", "2.5 mg"), ("0,125mg", "0.125 mg"), ("2,5-7,5 mg", "2.5 - 7.5 mg"), ("1,000 mg", "1000 mg")],
)
def test_a_decimal_comma(extract, written, strength):
    assert extract(f"Warfarin {written}") == ["DRUG//warfarin", f"STRENGTH//{strength}"]


def test_a_prescribed_substance_is_a_drug_unless_it_is_measured():
    assert dai.Extractor(["Iron"])("Iron as before. Serum iron is low.") == ["DRUG//iron"]


def test_negation(extract):
    found = [["+-"[drug.negated] for drug in drugs(extract, text)] for text in TEXTS]
    assert [case for case, signs in zip(CASES, found, strict=True) if signs != re.findall(SIGN, case)] == []


@given(st.lists(st.sampled_from([*"():,.\n", "Aspirin", "iron", "anti", "inhibitor"]) | st.sampled_from([*DRUG_CUES])))
def test_any_run_of_cues_is_read(extract, words):
    text = " ".join(words)
    edges = [edge for mention in extract.mentions(text) for edge in (mention.start, mention.end)]
    assert [*edges, len(text)] == sorted([*edges, len(text)])


def test_published_labels_of_the_development_reports(extract, shared_data):
    mentions = matched_mentions(maccrobat(held_out=False), extract.mentions).query("type == 'DRUG'")
    assert f1("drugs", mentions.labelled, mentions.found).value > 0.85


def test_no_edition_of_the_rules_changes(extract):
    """Saved models depend on them. For new rules, add an edition, and leave these digests."""
    texts = [text for text, _ in written_passages()]
    found = [[list(map(tuple, rules(text))) for text in texts] for rules in (FirstRules(), extract.mentions)]
    assert [sha256(repr(each).encode()).hexdigest()[:12] for each in found] == ["846f66494f17", "5b89262b2890"]
    assert len(found) == EDITION


def test_a_model_of_the_first_edition_keeps_its_rules():
    folder = HERE / "saved" / "format-1"
    events, model = dai.read_events(folder / "events.csv"), dai.load_model(folder / "ready-task-with-notes")

    def risks(note):
        return model.predict(
            events.assign(text_value=events.text_value.mask(events.text_value.notna(), note))
        ).probability

    switched = "Norepinephrine was changed to vasopressin."  # Only the later rules negate the first
    assert dai.Extractor()(switched)[0] == "NO_DRUG//norepinephrine"
    expected = risks("Norepinephrine. Vasopressin.")
    assert risks(switched).equals(expected) and not risks("No norepinephrine. Vasopressin.").equals(expected)
    dai.use_notes(model, dai.Extractor())
    assert risks(switched).equals(expected)


def test_a_later_edition_is_refused():
    with pytest.raises(InputError, match="upgrade doctorai"):
        NoteReader(edition=EDITION + 1).use(dai.Extractor())
