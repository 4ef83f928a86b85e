"""A user's own event table, label table and group map, saved in everyday ways."""

import bz2
import gzip
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from doctorai.data.layout import MAX_STEPS
from doctorai.data.next_visit import next_visit_cohort
from doctorai.errors import InputError
from doctorai.sources import stream, tables
from doctorai.sources.groups import CodeGroups
from doctorai.sources.labels import numbers_of, read_labels
from doctorai.sources.read import read_events

CLEAN = """subject_id,time,code,numeric_value
007,2024-03-04,0389,
007,2024-03-25,Température,37.5
#12,2023-11-13,'tis,
#12,2024-01-02,250.10,1234.5
"""
EXPECTED = [
    ("007", "2024-03-04 23:59:59.999999", "0389", -1),
    ("007", "2024-03-25 23:59:59.999999", "Température", 37.5),
    ("#12", "2023-11-13 23:59:59.999999", "'tis", -1),
    ("#12", "2024-01-02 23:59:59.999999", "250.10", 1234.5),
]


def saved(folder, content, name="events.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def rows_of(events):
    return list(
        zip(events.subject_id, events.time.astype(str), events.code, events.numeric_value.fillna(-1), strict=True)
    )


def with_dates(spelling, text=CLEAN):
    for day in ("2024-03-04", "2024-03-25", "2023-11-13", "2024-01-02"):
        text = text.replace(day, pd.Timestamp(day).strftime(spelling))
    return text


def refusal(read, *arguments, **options):
    with pytest.raises(InputError) as raised:
        read(*arguments, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


SAVINGS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace("37.5", "37,5").replace("1234.5", "1.234,5"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "title": "Ward 7, March\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n#12", "\n\n,,,\n#12") + "\n\n",
    "header case": CLEAN.replace("subject_id,time,code", "Subject ID,TIME,Code"),
    "spaces": CLEAN.replace(",", " , "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "joined files": CLEAN.replace("#12,2023", "subject_id,time,code,numeric_value\n#12,2023"),
    **{form: with_dates(form) for form in ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y%m%d", "%d %b %Y", "%F 00:00:00"]},
}


@pytest.mark.parametrize("name", SAVINGS)
def test_everyday_savings_read_alike(tmp_path, name):
    assert rows_of(read_events(saved(tmp_path, SAVINGS[name]))) == EXPECTED


def test_every_container_reads_alike(tmp_path):
    frame = pd.read_csv(saved(tmp_path, CLEAN, "x[1] 'a'.csv"), dtype=str)
    frame.to_parquet(tmp_path / "events.parquet")
    frame.to_excel(tmp_path / "events.xlsx", index=False, startrow=2)
    frame[:2].to_csv(tmp_path / "part1.csv", index=False)
    frame[2:].iloc[:, ::-1].to_csv(tmp_path / "part2.csv", index=False)
    saved(tmp_path, gzip.compress(CLEAN.encode()), "events.csv.gz")
    saved(tmp_path, bz2.compress(CLEAN.encode()), "events.csv.bz2")
    with zipfile.ZipFile(tmp_path / "events.zip", "w") as archive:
        archive.writestr("events.csv", CLEAN)
    for data in [frame, tmp_path / "part*.csv", tmp_path / "x[1] 'a'.csv", *tmp_path.glob("events.*")]:
        assert rows_of(read_events(data)) == EXPECTED, data


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


LONG = gzip.compress((CLEAN + "".join(f"{n},2024-01-02,{n % 97},\n" for n in range(20_000))).encode())
REFUSALS = {
    "empty": ("", "is empty"),
    "header alone": (CLEAN.splitlines()[0], "a header but no rows"),
    "extra comma": (CLEAN + "9,2024-01-02,42,1,5\n", "line 6"),
    "total": (CLEAN + "Total,,4,1272\n", "line of totals"),
    "rounded id": (CLEAN.replace("007", "1.23457E+18"), "rounded"),
    "open quote": (CLEAN.replace("37.5", '"37.5'), "quote"),
    "either order": (with_dates("%d/%m/%Y").replace("25/", "05/").replace("13/", "03/"), "--date-format"),
    "both orders": (with_dates("%d/%m/%Y").replace("13/11", "11/13"), "'11/13/2023'"),
    "short year": (with_dates("%d/%m/%y"), "four-digit year"),
    "day count": (CLEAN.replace("2024-03-04", "45355"), "count of days"),
    "either comma": (CLEAN.replace("37.5", "37").replace("1234.5", '"1,234"'), "decimal comma or a thousands comma"),
    "not a number": (CLEAN.replace("37.5", "high"), "line 3, column 'numeric_value': 'high'"),
    "cp1252": (CLEAN.encode("cp1252"), "--encoding"),
    "utf-16": (CLEAN.encode("utf-16-le"), "--encoding"),
    "other names": (CLEAN.replace("subject_id", "MRN"), "--column subject_id=MRN"),
    "long line": (CLEAN + "9,2024-01-02," + "x" * (2 * tables.MAX_LINE_BYTES) + ",\n", "line over 8 MB"),
    "two splits": ("subject_id,visit_order,code,split\nann,1,a,train\nann,2,a,test\n", "'ann' is in both"),
    "cut off.gz": (LONG[:-500], "cut off"),
    "flipped bit.gz": (flipped(LONG, len(LONG) - 6), "damaged"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_name_the_file_and_the_cause(tmp_path, name):
    content, cause = REFUSALS[name]
    message = refusal(read_events, saved(tmp_path, content, "events.csv" + ".gz" * name.endswith(".gz")))
    assert cause in message and "events.csv" in message


def test_the_remedies_work(tmp_path):
    assert rows_of(read_events(saved(tmp_path, CLEAN.encode("cp1252")), encoding="cp1252")) == EXPECTED
    assert rows_of(read_events(saved(tmp_path, CLEAN.encode("utf-16")), encoding="utf-16")) == EXPECTED
    assert rows_of(read_events(saved(tmp_path, with_dates("%d/%m/%y")), date_format="%d/%m/%y")) == EXPECTED
    renamed = saved(tmp_path, CLEAN.replace("subject_id", '"M""RN"'))
    assert rows_of(read_events(renamed, columns={"subject_id": 'M"RN'})) == EXPECTED


def test_a_late_line_settles_the_whole_column(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_LINE_BYTES", 256)
    text = "subject_id;time;code;numeric_value\n" + "a;03/04/2024;x;1,234\n" * 100 + "a;25/04/2024;x;37,5\n"
    events = read_events(saved(tmp_path, text))
    assert (events.time.dt.month == 4).all() and events.numeric_value[0] == np.float32(1.234)
    assert "line 103" in refusal(read_events, saved(tmp_path, text + "a;25/04/2024;x;high\n"))


def test_a_note_with_a_line_like_a_row_is_read(tmp_path):
    note = "Night shift\nalert,calm,eating,walking\nNo pain.\nPlan: home."
    text = f'subject_id,time,code,text_value\nann,2024-03-04,NOTE,"{note}"\n'
    assert list(read_events(saved(tmp_path, text)).text_value) == [note]


def test_too_many_codes_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "MAX_CODES", 3)
    assert "different codes" in refusal(read_events, saved(tmp_path, CLEAN))


def test_too_many_visits_are_refused():
    events = pd.DataFrame({"subject_id": "ann", "visit_order": range(MAX_STEPS + 2), "code": "x", "split": "train"})
    assert "the limit is 10,000" in refusal(next_visit_cohort, events)


def test_a_users_table_may_have_a_sources_file_name(tmp_path):
    text = "subject_id,time,code,encounter\nann,2024-03-04,4280,1\n"
    assert list(read_events(saved(tmp_path, text, "conditions.csv")).code) == ["4280"]


WORDS = st.sampled_from(
    ["0042", "042", "42", "250.10", "250.1", "Na", "none", "=1+1", "<script>", "-9223372036854775807"]
)
WORDS |= st.text("ab1é\"',;#. |", min_size=1, max_size=6).map(str.strip).filter(lambda word: word not in ("", "."))


@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_ids_and_codes_stay_as_typed(tmp_path_factory, pairs, separator):
    file = tmp_path_factory.mktemp("typed") / "events.csv"
    pd.DataFrame(pairs, columns=["subject_id", "code"]).assign(visit_order=1).to_csv(file, sep=separator, index=False)
    events = read_events(file)
    assert list(zip(events.subject_id, events.code, strict=True)) == pairs


LABELS = """subject_id,prediction_time,boolean_value,split,Frailty
012,2024-03-25 08:30,yes,tuning,0.25
007,2024-01-02,0,train,
"""


def test_labels_keep_their_order_and_their_times(tmp_path):
    labels = read_labels(saved(tmp_path, LABELS))
    assert list(labels.subject_id) == ["012", "007"] and list(labels.split) == ["valid", "train"]
    assert list(labels.prediction_time) == [pd.Timestamp("2024-03-25 08:30"), pd.Timestamp("2024-01-02")]
    assert labels.boolean_value.dtype == bool and list(labels.boolean_value) == [True, False]
    np.testing.assert_array_equal(numbers_of(labels, "frailty"), [0.25, np.nan])
    pd.testing.assert_frame_equal(read_labels(labels), labels)


@pytest.mark.parametrize(
    "given_values, read",
    [
        ({"integer_value": [3, 4], "boolean_value": [None, None]}, {"integer_value": [3.0, 4.0]}),
        ({"categorical_value": ["01", "None"], "float_value": [np.nan] * 2}, {"categorical_value": ["01", "None"]}),
        (
            {"Boolean Value Sepsis": [1.0, 0.0], "boolean_value_aki": [False, True]},
            {"boolean_value_Sepsis": [True, False], "boolean_value_aki": [False, True]},
        ),
    ],
)
def test_each_kind_of_label(tmp_path, given_values, read):
    pd.DataFrame({"subject_id": [2**62 + 1, 5], "visit_order": [1, 2], **given_values}).to_parquet(
        tmp_path / "0.parquet"
    )
    pd.read_parquet(tmp_path / "0.parquet")[:0].to_parquet(tmp_path / "1.parquet")
    labels = read_labels(tmp_path)
    assert labels.to_dict("list") == {"subject_id": [str(2**62 + 1), "5"], "visit_order": [1, 2], **read}
    assert list(read_labels(labels, needs_value=False)) == ["subject_id", "visit_order"]
    pd.testing.assert_frame_equal(read_labels(labels), labels)


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("yes", "maybe", "line 2, column 'boolean_value': 'maybe'"),
        ("yes", "2", "not a yes or a no"),
        ("yes", "", "is empty"),
        ("2024-01-02", "", "line 3, column 'prediction_time'"),
        ("boolean_value", "died", "no filled column"),
        ("Frailty", "float_value", "labels in both"),
        ("007", "012", "'012' is in both"),
    ],
)
def test_label_refusals(tmp_path, old, new, cause):
    assert cause in refusal(read_labels, saved(tmp_path, LABELS.replace(old, new)))


def test_a_users_map_keeps_unmapped_codes(tmp_path):
    groups = CodeGroups.load(saved(tmp_path, "My groups\nCode;Group\n0389;sepsis\n250.10;diabetes\n", "map.csv"))
    groups = CodeGroups.from_json(json.loads(json.dumps(groups.to_json())))
    codes = ["0389", "389", "DIAGNOSIS//ICD//9//25010"]
    assert groups.apply(codes) == ["sepsis", "389", "diabetes"] and groups.unmapped(codes) == ["389"]
    assert "'1' is in the groups" in refusal(CodeGroups.load, saved(tmp_path, "code,group\n1,a\n1,b\n", "map.csv"))


def test_one_string_in_two_icd_versions_has_two_groups():
    groups = CodeGroups.load("ccs").apply(["DIAGNOSIS//ICD//9//E8809", "DIAGNOSIS//ICD//10//E8809"])
    assert groups == ["DIAGNOSIS//CCS//2603", "DIAGNOSIS//CCS//58"]


def test_codes_that_are_not_diagnoses_stay_themselves():
    ccs = CodeGroups.load("ccs")
    assert ccs.unmapped(["HOSPITAL_ADMISSION", "MEDS_BIRTH", "4280"]) == ["HOSPITAL_ADMISSION", "MEDS_BIRTH"]
    assert ccs.unmapped(["ED_OUT", "Weight", "DIAGNOSIS//ICD//9//4280"]) == ["ED_OUT", "Weight"]
    assert "not ICD diagnoses" in refusal(ccs.apply, ["88805009", "59621000"])


def test_ahrqs_files_agree_with_the_built_in_groups(shared_data):
    codes = read_events(shared_data / "mimic4-demo").code.cat.categories
    codes = list(codes[codes.str.startswith("DIAGNOSIS")])
    downloaded = CodeGroups.load(shared_data / "ccs")
    assert downloaded.apply(codes) == CodeGroups.load("ccs").apply(codes)
    assert len(downloaded.unmapped(codes)) < 0.03 * len(codes)
    assert downloaded.apply(["PROCEDURE//ICD//9//3995"]) == ["PROCEDURE//CCS//58"]
