"""A cell of a user's table has one meaning, whatever the file, its chunks or the other patients."""

import json
from dataclasses import asdict
from datetime import date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from doctorai.errors import InputError
from doctorai.sources import plain
from doctorai.sources.account import Account
from doctorai.sources.cells.conventions import Conventions
from doctorai.sources.files import typed
from doctorai.sources.labels import numbers_of, read_labels
from doctorai.sources.read import read_events
from doctorai.workflows.prepare import prepare

DAY, HOUR, TICK = pd.Timestamp("2020-01-10"), pd.Timedelta(hours=1), pd.Timedelta(microseconds=1)
END = DAY + 24 * HOUR - TICK
WORDS = ["NA", "NULL", ".", "\\N", "-", "?", "N/A", "nan", "<NA>", "#N/A", "(null)"]
SEEDS = range(4)


@pytest.fixture
def csv(tmp_path):
    def save(text, name="table.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text if isinstance(text, str) else text.to_csv(index=False))
        return tmp_path / name

    return save


def table(*rows, columns="subject_id time code"):
    return pd.DataFrame(list(rows), columns=columns.split())


def cells(events):
    return events.astype(object).where(events.notna(), None).to_numpy().tolist()


def adds_up(frame):
    account = Account.from_json(frame.attrs)
    return account.rows_read, account.rows_used, account.left_out.total()


# Words for a missing value


@pytest.mark.parametrize("word", WORDS)
def test_missing_words_are_empty_cells_and_are_counted(csv, word):
    text = (
        "subject_id,time,code,visit_id,unit,text_value\n1,2020-01-10,A,@,@,@\n@,2020-01-10,A,v,%,\n2,2020-01-10,@,v,,\n"
    )
    text += "3,@,SEX//F,v,%,None\n"
    empty, worded = (read_events(csv(text.replace("@", each))) for each in ("", word))
    assert_frame_equal(worded, empty)
    assert cells(worded[["unit", "text_value"]]) == [[None, None], ["%", "None"]]
    assert worded.attrs["left_out"] == {"no code": 1, "no subject id": 1}
    assert sum(worded.attrs["remarks"].values()) == 3


def test_padding_is_no_code_even_beside_a_value(csv):
    file = csv(
        "subject_id,time,dx1,dx2,numeric_value\n1,2020-01-10,I10,NA,3\n1,2020-01-10,-,None,.A\n1,2020-01-10,A,B,.z\n"
    )
    events = read_events(file, columns={"code": "dx*"})
    assert list(events.code) == ["I10", "A", "B"] and adds_up(events) == (3, 2, 1)


def test_na_is_sodium_where_it_has_values():
    def codes(*values, **options):
        rows = [(1, DAY, "NA", value) for value in values] + [(1, DAY, "Na", None)]
        return read_events(table(*rows, columns="subject_id time code numeric_value"), **options)

    assert list(codes(140, 138, None).code) == ["NA", "NA", "NA", "Na"]
    assert list(codes(140, None, None).code) == ["NA", "Na"]
    assert list(codes(None, conventions=Conventions.of(codes(140))).code) == ["NA", "Na"]


def test_classes():
    def classes(*words):
        return list(read_labels(pd.DataFrame({"subject_id": [1, 2], "categorical_value": words})).categorical_value)

    assert classes("none", "None") == ["none", "None"] and classes("-", "+") == ["-", "+"]
    for word in WORDS:
        with pytest.raises(InputError, match="is empty"):
            classes("mild", word)


# Midnights


def ward():
    "Dated diagnoses with a stray time, a code from two feeds, and vitals that are really taken at midnight."
    rows = [(p, DAY, "SEPSIS", END) for p in range(40)] + [(0, DAY + 9 * HOUR, "SEPSIS", DAY + 9 * HOUR)]
    rows += [(p, DAY, "MERGED", END) for p in range(20)]
    rows += [(p % 40, DAY + h * HOUR, "MERGED", DAY + h * HOUR) for p, h in enumerate([*range(1, 24)] * 2)]
    rows += [(p, DAY + h * HOUR, "PULSE", DAY + h * HOUR) for p in range(3) for h in range(24)]
    rows += [(p, DAY + h * HOUR, "WEIGHT", DAY + h * HOUR) for p in range(10) for h in (0, 12)]
    rows += [(40, DAY, "PULSE", DAY), (1, DAY, "MEDS_BIRTH", DAY), (2, DAY, "MEDS_DEATH", END)]
    given = table(*rows, columns="subject_id time code expected")
    return given.drop(columns="expected"), list(given.expected)


def test_midnights_are_judged_by_code_in_every_format(tmp_path, csv):
    given, expected = ward()
    given.to_parquet(tmp_path / "t.parquet")
    given.to_excel(tmp_path / "t.xlsx", index=False)
    for data in (given, csv(given), tmp_path / "t.parquet", tmp_path / "t.xlsx"):
        assert list(read_events(data).time) == expected


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize("out", ["out.parquet", "out.csv"])
def test_streaming_and_reading_again_change_nothing(tmp_path, monkeypatch, zone, out):
    monkeypatch.setattr(typed, "CHUNK_ROWS", 32)
    monkeypatch.setattr(plain, "HELD_CHUNKS", 2)
    given, expected = ward()
    given.assign(time=given.time.dt.tz_localize(zone)).to_parquet(tmp_path / "t.parquet")
    prepare(tmp_path / "t.parquet", tmp_path / out)
    events = read_events(tmp_path / out)
    assert list(events.time + HOUR * int(bool(zone))) == expected and events.attrs["zoned"] is bool(zone)
    assert events.attrs == read_events(tmp_path / "t.parquet").attrs
    for again in (events[events.subject_id == "40"], pd.concat([events[:9], events[9:]]), events.astype({"code": str})):
        assert list(read_events(again).time) == list(again.time)


def test_read_tables_that_are_joined_keep_their_times():
    given, expected = ward()
    other = read_events(table((99, DAY, "PULSE")))
    assert list(read_events(pd.concat([read_events(given), other])).time) == [*expected, END]


def test_a_read_table_that_is_cut_to_dates_holds_dates():
    events = read_events(ward()[0])
    again = read_events(events.assign(time=events.time.dt.normalize()))
    assert set(again.time[again.code != "MEDS_BIRTH"]) == {END}


@pytest.mark.parametrize(
    "zone, day", [("Europe/Berlin", "2020-10-25"), ("America/New_York", "2020-01-10"), ("+05:30", "2020-01-10")]
)
def test_a_date_ends_with_the_day_of_its_zone(zone, day):
    start = pd.Timestamp(day, tz=zone)
    end = (start + pd.DateOffset(days=1)).tz_convert(None) - TICK
    assert list(read_events(table((1, start, "A"))).time) == [end]


def test_dates_among_zoned_times_end_in_that_zone(csv):
    text = "subject_id,time,code\n1,2020-01-10,A\n1,2020-01-10T00:00:00-05:00,B\n2,2020-01-10 08:00-05:00,C\n"
    events = read_events(csv(text))
    assert list(events.time - 5 * HOUR) == [END, END, DAY + 8 * HOUR]
    alone = read_events(table((1, "2020-01-10", "A")), conventions=Conventions.of(events))
    assert list(alone.time) == [END + 5 * HOUR] and alone.attrs["zoned"]
    assert_frame_equal(
        read_events(csv(text.replace("T00", " 00").replace(":00:00", ":00")), date_format="%Y-%m-%d %H:%M%z"), events
    )


def test_stays_that_all_begin_at_one_midnight_count_from_it():
    rows = [(p, DAY + h * HOUR, code) for p in range(40) for h, code in [(0, "ICU_ADMISSION"), (3, "PULSE")]]
    events = read_events(table(*rows))
    assert events.time[0] == read_events(table(*rows), conventions=Conventions.of(events)).time[0] == DAY
    assert read_events(table(*rows, (40, DAY + 24 * HOUR, "ICU_ADMISSION"))).time[0] == END


def test_date_objects_beside_times():
    given = table((1, date(2020, 1, 10), "DX"), (1, datetime(2020, 1, 10, 14), "LAB"))
    assert list(read_events(given).time) == list(read_events(given[::-1]).time)[::-1] == [END, DAY + 14 * HOUR]


def test_conventions_decide_midnights():
    given, _ = ward()
    saved = Conventions.of(read_events(given))
    assert Conventions(**json.loads(json.dumps(asdict(saved)))) == saved and saved.keeping(["WEIGHT"]).timed == (
        "WEIGHT",
    )
    new = table(
        (1, DAY, "PULSE"), (1, DAY, "SEPSIS"), (1, DAY + 9 * HOUR, "SEPSIS"), (1, DAY, "NEW"), (1, DAY + HOUR, "NEW")
    )
    for data in (new, read_events(new)):
        assert list(read_events(data, conventions=saved).time) == [DAY, END, DAY + 9 * HOUR, END, DAY + HOUR]
    cut = given.assign(time=DAY)
    for data in (cut, read_events(cut)):
        with pytest.raises(InputError, match="'PULSE' had times of day"):
            read_events(data, conventions=saved)


def test_conventions_settle_what_one_row_leaves_open(csv):
    header, columns = "MRN;time;code;numeric_value\n", {"subject_id": "MRN"}
    events = read_events(csv(header + "1;25/04/2024;A;37,5\n1;;SEX//F;\n"), columns=columns)
    labels = read_labels(csv("subject_id;prediction_time;boolean_value;dose\n1;04/25/2024;1;2,5\n"))
    saved = Conventions.of(events, labels)
    new = read_events(csv(header + "2;03/04/2024;A;1.234\n2;;A;\n2;;SEX//F;\n"), conventions=saved)
    assert list(new.code) == ["A", "SEX//F"] and new.time[0].month == 4 and new.numeric_value[0] == 1234
    assert read_events(csv(header + "2;03/04/2024;A;\n2;03/25/2024;A;\n"), conventions=saved).time[0].month == 3
    asked = read_labels(
        csv("subject_id;prediction_time;dose\n2;03/04/2024;1.234\n"), needs_value=False, conventions=saved
    )
    assert asked.prediction_time[0].month == 3 and numbers_of(read_labels(asked, needs_value=False), "dose") == [1234]
    typed = read_labels(pd.DataFrame({"subject_id": [2], "dose": [1.125]}), needs_value=False, conventions=saved)
    assert numbers_of(typed, "dose") == [1.125]
    short = Conventions.of(read_events(table((1, "03/04/24", "A")), date_format="%d/%m/%y"))
    for spelling in ("10/01/20", "2020-01-10"):
        assert read_events(table((1, spelling, "A")), conventions=short).time[0] == END


# Zones


def test_a_mix_of_zones_is_refused(tmp_path, csv, monkeypatch):
    monkeypatch.setattr(typed, "CHUNK_ROWS", 1)
    zoned = (1, "2020-01-10 08:00Z", "A")
    for other in ("2020-01-10 08:00", "2020-01-10"):
        csv(table(zoned), "a.csv"), csv(table((2, other, "A")), "b.csv")
        with pytest.raises(InputError, match=r"a\.csv has times with a zone, and .*b\.csv"):
            read_events(tmp_path / "*.csv")
        with pytest.raises(InputError, match="zone"):
            read_labels(table(zoned, (2, other, "A"), columns="subject_id prediction_time categorical_value"))
    table(zoned, (2, "2020-01-10 08:00", "A")).to_parquet(tmp_path / "chunks.parquet")
    with pytest.raises(InputError, match=r"row 2.*no time zone"):
        read_events(tmp_path / "chunks.parquet")


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_labels_know_their_zone(zone):
    given = table((1, (DAY + 8 * HOUR).tz_localize(zone), "A"), (1, None, None))
    for frame in (given[:1], read_events(given)):
        labels = read_labels(frame.rename(columns={"time": "prediction_time", "code": "categorical_value"}))
        assert labels.attrs["zoned"] is read_labels(labels).attrs["zoned"] is bool(zone)
        assert adds_up(labels) == (1, 1, 0)


# Stand-in dates

STAND_INS = ["9999-12-31", "9999-12-31 23:59:59", "1900-01-01", "01/01/1900", "1899-12-30", "1899-12-31", "0001-01-01"]
STAND_INS += ["0000-00-00", "0000-00-00 00:00:00", "1753-01-01", "1800-01-01", "1801-01-01", "2999-12-31", "4712-12-31"]
STAND_INS += ["infinity", "-infinity", "99991231", "00000000", "1970-01-01", "01JAN1960"]


@pytest.mark.parametrize("word", STAND_INS)
def test_a_stand_in_is_left_out_and_is_never_a_fact(csv, word):
    rows = [(1, word, code) for code in ("ONLY_HERE", "HOSPITAL_DISCHARGE", "MEDS_DEATH")]
    events = read_events(csv(table((1, "2020-01-10", "A"), *rows, (1, "", "A"))))
    assert list(events.code) == ["A"] and sorted(events.attrs["left_out"].values()) == [1, 3]


def test_real_dates_stay():
    days = [
        "1850-03-01",
        "1960-01-01",
        "1968-05-05",
        "1970-01-01",
        "2000-01-01",
        "2099-12-31",
        "2100-01-01",
        "2210-08-24",
    ]
    assert len(read_events(table(*[(1, day, "A") for day in days]))) == len(days)
    assert len(read_events(table((1, "1970-01-01", "MEDS_BIRTH"), (1, "2020-01-10", "A")))) == 2


def test_stand_ins_in_typed_columns(tmp_path):
    times = pa.array([datetime(2020, 1, 10, 5), datetime(9999, 12, 31)], pa.timestamp("us"))
    infinite = pa.array([18_271, 2**31 - 1], pa.date32())
    for column, int96 in [(times, True), (times.cast(pa.timestamp("us", "Asia/Tokyo")), False), (infinite, False)]:
        given = pa.table({"subject_id": [1, 1], "code": ["A", "B"], "time": column})
        pq.write_table(given, tmp_path / "t.parquet", use_deprecated_int96_timestamps=int96, store_schema=not int96)
        assert list(read_events(tmp_path / "t.parquet").code) == ["A"]


def test_a_stand_in_prediction_time_is_refused():
    with pytest.raises(InputError, match="'9999-12-31' is a stand-in"):
        read_labels(table((1, "9999-12-31", 1), columns="subject_id prediction_time boolean_value"))


# Files, sheets and columns


def test_partitions_and_folders_of_splits_are_read_with_their_splits(tmp_path, csv):
    given = table((1, "25/04/2024", "A", "train"), (2, "03/04/2024", "A", "test"), columns="subject_id time code split")
    given.to_parquet(tmp_path / "hive", partition_cols=["split"])
    (tmp_path / "hive" / "notes.md").write_text("Exported in May")
    (tmp_path / "own").mkdir()
    for split, part in given.groupby("split"):
        csv(part.drop(columns="split"), f"own/{split}/events.csv")
    for folder in ("hive", "own"):
        events = read_events(tmp_path / folder)
        assert cells(events[["subject_id", "split"]]) == [["2", "test"], ["1", "train"]] and events.time[0].month == 4
    assert list(read_events(tmp_path / "hive").attrs["unread"]) == ["notes.md"]
    given.set_axis(["subject_id", "prediction_time", "categorical_value", "split"], axis=1).to_parquet(
        tmp_path / "labels", partition_cols=["split"]
    )
    assert list(read_labels(tmp_path / "labels").split) == ["test", "train"]


def test_meds_shards_keep_their_splits(tmp_path):
    for subject, split in enumerate(["train", "tuning", "held_out"]):
        (tmp_path / split).mkdir()
        table((subject, DAY, "DIAGNOSIS//A")).to_parquet(tmp_path / split / "0.parquet")
    events = read_events(tmp_path).sort_values("subject_id")
    assert events.attrs["source"].startswith("MEDS") and list(events.split) == ["train", "valid", "test"]


def test_sheets_and_columns_are_read_or_listed(tmp_path):
    dx = table((1, DAY, "I10")).assign(ward="B")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        dx.to_excel(book, sheet_name="Diagnoses", index=False)
        dx.assign(code="HBA1C", Result=6.5).to_excel(book, sheet_name="Labs", index=False)
        pd.DataFrame({"About": ["Ward B"]}).to_excel(book, sheet_name="Cover", index=False)
    unread = read_events(tmp_path / "t.xlsx").attrs["unread"]
    assert set(unread) == {"sheet 'Cover' of t.xlsx", "column 'ward'", "column 'Result'"}
    assert "--column numeric_value=Result" in unread["column 'Result'"]
    events = read_events(tmp_path / "t.xlsx", columns={"numeric_value": "Result"})
    assert cells(events[["code", "numeric_value"]]) == [["I10", None], ["HBA1C", 6.5]]


def test_a_label_table_on_two_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for subject in (1, 2):
            table((subject, 1), columns="SUBJECT_ID BOOLEAN_VALUE").to_excel(book, sheet_name=f"Site {subject}")
    labels = read_labels(tmp_path / "t.xlsx")
    assert cells(labels) == [["1", True], ["2", True]] and list(labels.attrs["unread"]) == ["column 1"]
    with pytest.raises(InputError, match="the label itself"):
        numbers_of(labels, "BOOLEAN_VALUE")


def test_odd_columns_of_a_label_table_do_no_harm():
    given = pd.DataFrame({"subject_id": [1, 2], "integer_value": [1, 0], "age": [30, 70], "photo": [b"\xff", b"\xfe"]})
    labels = read_labels(given.assign(band=pd.cut(given.age, [0, 50, 99]), wait=pd.to_timedelta([1, 2], "D")))
    assert list(labels.integer_value) == [1, 0] and list(numbers_of(labels, "age")) == [30, 70]
    assert "column 'photo'" in labels.attrs["unread"]


def test_visit_order_stays_beside_time():
    events = read_events(table((1, DAY, "B", 2), (1, DAY, "A", 1), columns="subject_id time code visit_order"))
    assert cells(read_events(events)[["time", "visit_order"]]) == [[END, 2], [END, 1]]


def test_spellings_of_ids():
    assert list(read_events(table(("1e+05", DAY, "A"), ("1.2e+07", DAY, "A"))).subject_id) == ["1e+05", "1.2e+07"]
    for row in [("-1.23457E+18", DAY, "A"), ("1.23456789012346e+18", DAY, "A"), (1, DAY, "1.08031E+16")]:
        with pytest.raises(InputError, match="rounded"):
            read_events(table(row))
    twice = table(("7", DAY, "A", "train"), ("7.0", DAY, "A", "test"), columns="subject_id time code split")
    with pytest.raises(InputError, match="in both train and test"):
        read_events(twice)
    with pytest.raises(InputError, match="in both train and test"):
        read_labels(twice.rename(columns={"time": "prediction_time", "code": "categorical_value"}))


# Properties


def export(seed):
    "A random export, and how many of its rows are fit to use."
    rng, rows = np.random.default_rng(seed), []
    for subject in range(12):
        rows.append((subject, None, f"SEX//{subject % 2}", None, None))
        for _ in range(rng.integers(1, 8)):
            day = pd.Timestamp("2020-01-01") + pd.Timedelta(days=int(rng.integers(28)))
            rows.append((subject, day, f"DX//{rng.integers(2)}", None, f"v{day.day}"))
            rows.append((subject, day + 6 * int(rng.integers(4)) * HOUR, "PULSE", rng.integers(5000) / 8, None))
    bad = [(None, DAY, "DX//0", None, None), (1, DAY, None, None, None), (2, None, "DX//1", None, None)]
    bad += [(3, pd.Timestamp("1900-01-01"), "DX//9", None, None), (4, None, "PULSE", 60.5, None)]
    everything = rows + [bad[choice] for choice in rng.integers(len(bad), size=15)]
    frame = table(*everything, columns="subject_id time code numeric_value visit_id").astype({"subject_id": "Int64"})
    return frame.sample(frac=1, random_state=seed), len(rows)


@pytest.mark.parametrize("seed", SEEDS)
def test_rows_in_are_rows_used_and_rows_left_out(tmp_path, csv, seed):
    given, fit = export(seed)
    file = csv(given[:50].to_csv(index=False) + "\n" + given[50:].to_csv(index=False))
    events = read_events(file)
    assert len(events) == fit and adds_up(events) == (len(given) + 1, fit, 16)
    prepare(file, tmp_path / "out.parquet")
    for again in (events, events.astype({"code": str}), tmp_path / "out.parquet"):
        assert adds_up(read_events(again)) == adds_up(events)
    wide = read_events(given.assign(code2=given.code + "b"), columns={"code": "code*"})
    assert len(wide) == 2 * fit and adds_up(read_events(wide.astype({"code": str}))) == (len(given), fit, 15)
    labels = table(*[(n, n % 2) for n in range(seed + 1)], columns="subject_id boolean_value").to_csv(index=False)
    assert adds_up(read_labels(csv(labels * 3))) == (3 * seed + 5, 3 * seed + 3, 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_respelling_changes_nothing(csv, seed):
    given, _ = export(seed)
    expected, rng = read_events(given), np.random.default_rng(seed)
    for spelling in ["%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d%b%Y:%H:%M:%S", "%F %T+09:00"]:
        mark = str(rng.choice([".", ","]))
        text = given.to_csv(index=False, sep=";", na_rep=rng.choice(WORDS[1:]), date_format=spelling, decimal=mark)
        events = read_events(csv(text))
        assert events.attrs["left_out"] == expected.attrs["left_out"]
        assert_frame_equal(events.assign(time=events.time + 9 * HOUR * int(events.attrs["zoned"])), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_patient_reads_alone_as_in_any_batch(csv, seed):
    def saved(frame):
        return csv(frame.to_csv(index=False, sep=";", date_format="%d/%m/%Y %H:%M", decimal=","))

    conventions = Conventions.of(read_events(saved(export(seed)[0])))
    given, _ = export(seed + 100)
    batch = read_events(saved(given), conventions=conventions)
    for subject in range(12):
        own, expected = given[given.subject_id == subject], cells(batch[batch.subject_id == str(subject)])
        for data in (saved(own), read_events(own), batch[batch.subject_id == str(subject)]):
            assert cells(read_events(data, conventions=conventions)) == expected


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Europe/London", "America/Chicago", "Asia/Kolkata"])
def test_local_midnights_written_in_utc_are_dates(zone):
    days = pd.date_range("2021-01-01", periods=60, freq="5D", tz=zone)
    hours = pd.date_range("2021-01-01", periods=240, freq="h", tz="UTC")
    codes = ["RARE", *["SEPSIS"] * 59, *["PULSE"] * 240]
    table = pd.DataFrame({"subject_id": "1", "time": days.tz_convert("UTC").append(hours), "code": codes})
    events = read_events(table)
    ends = days.tz_convert(None) + pd.Timedelta(days=1) - pd.Timedelta(1, "us")
    assert list(events.time) == [*ends, *hours.tz_convert(None)]
    for few in (table[30:32], read_events(table[30:32])):
        assert list(read_events(few, conventions=Conventions.of(events)).time) == list(ends[30:32])


def test_a_shifted_birth_is_no_stand_in():
    times = ["1740-05-06", "1753-01-01", "1800-01-01", "1700-01-01"]
    events = read_events(pd.DataFrame({"subject_id": list("abcd"), "time": times, "code": "MEDS_BIRTH"}))
    assert list(events.subject_id) == ["a"]
