"""Groups and descriptions of codes."""

import json
from importlib.metadata import PackageNotFoundError

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from doctorai import InputError
from doctorai.sources import ccs
from doctorai.sources.codes import ICD9, ICD10, describe_codes
from doctorai.sources.groups import CodeGroups


def short(groups, *codes):
    return [group.rpartition("/")[2] for group in groups.apply(f"{ICD10}//{code}" for code in codes)]


def through_json(groups):
    return CodeGroups.from_json(json.loads(json.dumps(groups.to_json())))


def first_release(name):
    return CodeGroups.from_json({"name": name, "groups": {}, "descriptions": {}, "icd": True})


def loaded(tmp_path, text):
    (tmp_path / "map.csv").write_text(text)
    return CodeGroups.load(tmp_path / "map.csv")


def test_ccsr_gives_ahrqs_default():
    defaults = {"J159": "RSP002", "J156": "RSP002", "J129": "RSP002", "J189": "RSP002", "J1100": "RSP003"}
    defaults |= {"J205": "RSP005", "A0221": "NVS001", "A0224": "MUS002", "A0220": "INF003", "A021": "INF002"}
    defaults |= {"I110": "CIR019", "I119": "CIR008", "I129": "GEN003"}
    assert short(through_json(CodeGroups.load("ccsr")), *defaults) == list(defaults.values())


def test_a_saved_model_keeps_the_rules_that_it_was_trained_by():
    assert short(through_json(first_release("ccsr")), "J159", "I110") == ["INF003", "CIR008"]
    assert short(first_release("ccs"), "R051", "I509") == ["R051", "108"]
    assert first_release("icd3") == CodeGroups.load("icd3").settled(["4280"])


def test_ahrqs_ccsr_file_gives_its_default(tmp_path):
    groups = loaded(
        tmp_path,
        "'ICD-10-CM CODE','Default CCSR CATEGORY IP','Default CCSR CATEGORY DESCRIPTION IP',"
        "'Default CCSR CATEGORY OP','Default CCSR CATEGORY DESCRIPTION OP',"
        "'CCSR CATEGORY 1','CCSR CATEGORY 1 DESCRIPTION'\n"
        "'A001','AAA003',Inpatient,'AAA002',Outpatient,'AAA001',First\n"
        "'B001','XXX000',Unacceptable PDX,'AAA002',Outpatient,'AAA001',First\n"
        "'C001','XXX000',Unacceptable PDX,'XXX111',Unacceptable DX1,'AAA001',First\n",
    )
    assert short(groups, "A001", "B001", "C001") == ["AAA003", "AAA002", "AAA001"]
    assert groups.describe(groups.apply(["A00.1", "B00.1", "C00.1"])) == ["Inpatient", "Outpatient", "First"]


def test_ccs_gives_every_code_in_ahrqs_file_its_group(shared_data):
    table = pd.read_csv(shared_data / "ccs/ccs_dx_icd10cm_2019_1.csv.gz", usecols=[0, 1], encoding="latin-1")
    codes, groups = (table[column].str.strip("' ").tolist() for column in table)
    assert short(CodeGroups.load("ccs"), *codes) == groups


def test_a_newer_code_has_a_group_only_where_its_relatives_agree():
    groups = CodeGroups.load("ccs")
    assert short(groups, "R051", "N1831", "F03A0") == short(groups, "R05", "N183", "F0390") == ["133", "158", "653"]
    assert groups.unmapped([f"{ICD10}//U071", f"{ICD10}//I10"]) == [f"{ICD10}//U071"]
    lone = ccs.Hierarchy({f"{ICD10}//A010": "one", f"{ICD10}//B010": "one", f"{ICD10}//B011": "two"})
    assert lone.group(f"{ICD10}//A011") is None and lone.group(f"{ICD10}//B012") is None


def test_only_icd_10_needs_the_extra(monkeypatch):
    def absent(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(ccs, "distribution", absent)
    assert ccs.ccs_table.__wrapped__(ICD9)[0][f"{ICD9}//4280"] == "DIAGNOSIS//CCS//108"
    with pytest.raises(InputError, match=r"pip install \"\.\[ccs\]\""):
        ccs.ccs_table.__wrapped__(ICD10)


def test_a_category_is_not_described_by_one_of_its_codes():
    categories = [f"{ICD9}//250", f"{ICD9}//295", f"{ICD9}//403", f"{ICD10}//E11", "PROCEDURE//ICD//9//39"]
    assert describe_codes(categories) == [""] * 5
    assert describe_codes([f"{ICD10}//I10"]) == ["Essential (primary) hypertension"]


def test_a_category_is_its_own_group_and_a_word_has_none():
    codes = [f"{ICD10}//I10", "I10", f"{ICD9}//428", f"{ICD9}//OTHER"]
    assert CodeGroups.load("icd3").unmapped(codes) == [f"{ICD9}//OTHER"]


LATER = ["4280", "E8809", "V700", "I10", "38", "88805009", "nonsense", f"{ICD9}//E8809", f"{ICD10}//E8809"]


@pytest.mark.parametrize("scheme", ["ccs", "icd3", {"E8809": "a", "428.0": "b"}], ids=str)
@pytest.mark.parametrize("training", [["4280"], ["I10"], ["4280", "I10"], [f"{ICD9}//E8809", "pulse"]], ids=str)
@given(batch=st.lists(st.sampled_from(LATER)))
def test_a_code_has_one_group_in_any_batch(scheme, training, batch):
    groups = through_json(CodeGroups.load(scheme).settled(training))
    assert groups.apply(batch) == [groups.apply([code])[0] for code in batch]


def test_an_ambiguous_code_follows_the_training_codes():
    groups = CodeGroups.load("ccs")
    found = [groups.settled(training).apply(["E8809"])[0] for training in (["4280"], ["I10"], ["4280", "I10"])]
    assert found == ["DIAGNOSIS//CCS//2603", "DIAGNOSIS//CCS//58", "E8809"]
    with pytest.raises(InputError, match="may be ICD-9 or ICD-10"):
        groups.settled(["4280", "I10", "E8809"])


def test_a_users_map_fits_other_spellings_of_icd_codes(tmp_path):
    groups = loaded(tmp_path, "code,group\n428.0,DIAGNOSIS//CCS//108\nICD10CM/I50.9,DIAGNOSIS//CCS//108\n")
    assert groups.unmapped(["4280", "428.0", f"{ICD9}//4280", f"{ICD10}//I509", "42.80"]) == ["42.80"]


@pytest.mark.parametrize("row, cause", [(",b", "is no code"), ("2,", "has no group")])
def test_half_a_row_of_a_map_is_refused(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"line 3.*{cause}"):
        loaded(tmp_path, f"code,group\n1,a\n{row}\n")


@pytest.mark.parametrize("entries", [{"1": None}, {"1": float("nan")}, {"": "a"}, {"1": "a", " 1": "b"}], ids=str)
def test_a_faulty_dictionary_is_refused(entries):
    with pytest.raises(InputError, match="Your map"):
        CodeGroups.load(entries)


def test_every_sheet_of_a_map_is_read(tmp_path):
    with pd.ExcelWriter(tmp_path / "map.xlsx") as book:
        for name in ("a", "b"):
            pd.DataFrame({"code": [f"code {name}"], "group": [name]}).to_excel(book, sheet_name=name, index=False)
    assert CodeGroups.load(tmp_path / "map.xlsx").apply(["code a", "code b"]) == ["a", "b"]
