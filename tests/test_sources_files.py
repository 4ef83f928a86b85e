"""Folders, sheets, partitions and quotes: nothing in a file is lost unseen."""

import csv
import random
import zipfile
from datetime import UTC, date, datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook

from doctorai import InputError, describe_events, read_events, read_labels
from doctorai.sources import tables
from doctorai.sources.tables import find_files, open_table

HEADER = "subject_id,time,code\n"
EVENTS = pd.DataFrame({"subject_id": ["1", "2", "3", "4"], "time": "2020-01-15", "code": list("ABCD")})


def write(folder, name, text=HEADER + "1,2020-01-15,A\n"):
    (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, newline="")
    return file


def cells_of(file, *names):
    table = open_table(file, names)
    chunks = table.chunks([table.find(name) for name in names])
    return [list(row) for cells, _ in chunks for row in zip(*(column.to_pylist() for column in cells), strict=True)]


def test_every_file_is_found_or_listed(tmp_path):
    quiet = ["_SUCCESS", ".part-0.csv.crc", "~$book.xlsx", "__MACOSX/._a.csv"]
    listed = ["labs.sas7bdat", "more/000001_0", "_temporary/0/part-9.csv"]
    files = [write(tmp_path / "export", name) for name in ["a.csv", *quiet, *listed]]
    files.append(write(tmp_path / "export", "part-1.csv", ""))
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        for file in files:
            archive.write(file, file.relative_to(tmp_path / "export"))
    for data in ["export", "export.zip", "export/*"]:
        found = find_files(tmp_path / data, unread := {})
        assert [file.name for file in found] == ["a.csv"] and set(unread) == {*listed, "part-1.csv"}
    write(tmp_path, "export/1/2/3/4/5/deep.csv")
    for n in range(60):
        write(tmp_path, f"export/scan{n}.dcm")
    find_files(tmp_path / "export", unread := {})
    assert "folders down" in unread["1/2/3/4/5"] and "12 more" in unread


def test_a_delta_table_is_refused(tmp_path):
    write(tmp_path, "part-0.csv")
    write(tmp_path, "_delta_log/0.json")
    with pytest.raises(InputError, match="Delta table"):
        read_events(tmp_path)


def test_every_sheet_is_read_or_listed(tmp_path):
    with pd.ExcelWriter(file := tmp_path / "export.xlsx") as book:
        pd.DataFrame({"code": ["A"], "unit": ["mg"]}).to_excel(book, sheet_name="Dictionary", index=False)
        EVENTS.to_excel(book, sheet_name="Diagnoses", index=False)
        EVENTS[:1].assign(code="HBA1C", numeric_value=6.5).to_excel(book, sheet_name="Labs", index=False, startrow=2)
        EVENTS.to_excel(book, sheet_name="Old", index=False)
        book.sheets["Old"].sheet_state = "hidden"
    events = read_events(file)
    assert list(events.code) == [*"ABCD", "HBA1C"] and events.numeric_value[4] == 6.5
    summary = repr(describe_events(file))
    assert "sheet 'Dictionary'" in summary and "sheet 'Old'" in summary and "5 read = 5 used" in summary


def workbook(file, rows):
    book = Workbook()
    book.active.append(["subject_id", "time", "code"])
    for line, row in enumerate(rows, 2):
        for column, (value, number_format) in enumerate(row, 1):
            book.active.cell(line, column, value).number_format = number_format
    book.save(file)
    return file


def test_a_workbook_reads_as_its_csv(tmp_path):
    rows = [
        [(7, "000"), (datetime(2020, 1, 15), "dd/mm/yyyy"), (250.1, "0.00")],
        [(123456789012345, "General"), (datetime(2020, 1, 16), "m/d/yy h:mm"), (389, "0000")],
        [(9.0, "General"), (datetime(2020, 1, 16, 14, 30), "m/d/yy h:mm"), (428.1, "General")],
    ]
    text = HEADER + "007,2020-01-15,250.10\n123456789012345,2020-01-16 00:00,0389\n9,2020-01-16 14:30,428.1\n"
    assert read_events(workbook(tmp_path / "e.xlsx", rows)).equals(read_events(write(tmp_path, "e.csv", text)))


@pytest.mark.parametrize("subject", [1234567890123456789, 1234567890123450, -1.23456789012345e18])
def test_an_id_too_long_for_a_number_cell_is_refused(tmp_path, subject):
    file = workbook(tmp_path / "e.xlsx", [[(subject, "0"), ("2020-01-15", "@"), ("A", "@")]])
    with pytest.raises(InputError, match=r"row 2.*rounded"):
        read_events(file)


@pytest.mark.parametrize("data", ["parts", "parts/*/*/*", "parts/**"])
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_partitions_are_columns(tmp_path, data, kind):
    import pyarrow.dataset

    events = EVENTS.assign(split=["train", "train", "test", "test"], code=["LAB//Na 1", "B", "B", None])
    options = {"partitioning": ["split", "code"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(pa.table(events), tmp_path / "parts", format=kind, **options)
    found = read_events(tmp_path / data).sort_values("subject_id")
    assert list(found.code) == ["LAB//Na 1", "B", "B"] and list(found.split) == ["train", "train", "test"]
    assert found.attrs["left_out"] == {"no code": 1}


def test_int96_times_do_not_wrap(tmp_path):
    times = [datetime(2020, 1, 1, 5), datetime(9999, 12, 31), datetime(1, 1, 1)]
    table = pa.table({"time": pa.array(times, pa.timestamp("us"))})
    pq.write_table(table, tmp_path / "e.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert cells_of(tmp_path / "e.parquet", "time") == [[time] for time in times]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("dtype", [object, "category"])
def test_dates_and_times_in_one_column_keep_their_meanings(step, dtype):
    times = pd.Series([date(2020, 1, 1), datetime(2020, 1, 2, 8)][::step], dtype=dtype)
    events = read_events(pd.DataFrame({"subject_id": "1", "code": "A", "time": times}))
    assert list(events.time[::step]) == [pd.Timestamp("2020-01-01 23:59:59.999999"), pd.Timestamp("2020-01-02 08:00")]


def test_objects_with_and_without_a_zone_are_refused():
    times = pd.Series([datetime(2020, 1, 1, 8, tzinfo=UTC), datetime(2020, 1, 2, 8)], dtype=object)
    with pytest.raises(InputError, match="zone"):
        read_events(pd.DataFrame({"subject_id": "1", "code": "A", "time": times}))


def test_odd_columns_are_no_error(tmp_path):
    odd = {
        "band": pd.cut([1, 2, 3, 4], 2),
        "span": pd.interval_range(0, 4),
        "month": pd.period_range("2020-01", periods=4, freq="M"),
        "list": [[1], [2, 3], [], None],
        "stay": pd.to_timedelta([1, 2, 3, 4], "D"),
    }
    unsaved = {"complex": 1j, "object": [object()] * 4, "sparse": pd.arrays.SparseArray([0, 0, 1, 0])}
    labels = pd.DataFrame({"subject_id": list("1234"), "prediction_time": "2020-02-01", "boolean_value": True})
    labels.assign(**{name: odd[name] for name in ("span", "month", "list", "stay")}).to_parquet(tmp_path / "l.parquet")
    assert read_events(EVENTS.assign(**odd, **unsaved)).equals(read_events(EVENTS))
    assert len(read_labels(labels.assign(**odd, **unsaved))) == len(read_labels(tmp_path / "l.parquet")) == 4


@pytest.mark.parametrize("between", [0, 1, 5])
@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("closing", ['5" wheel', '5"', '"wheel"'])
def test_an_open_quote_in_any_column_is_refused(tmp_path, between, place, closing):
    rows = [["subject_id", "time", "code"]] + [[str(n), f"2020-01-0{n}", "A"] for n in range(1, between + 4)]
    for row, remark in zip(rows, ["remark", "", '"lost', *[""] * between, closing], strict=True):
        row.insert(place, remark)
    with pytest.raises(InputError, match=r"line 3\b.*quote"):
        read_events(write(tmp_path, "e.csv", "".join(",".join(row) + "\n" for row in rows)))


@pytest.mark.parametrize("separator", ",;\t|")
def test_what_the_csv_module_writes_is_read(tmp_path, monkeypatch, separator):
    monkeypatch.setattr(tables, "MAX_LINE_BYTES", 512)
    lines = ["Seen today", "BP,HR,RR,Temp", "120,80,16,37", "fever, cough, pain, rash", '5" wheel', '"Fine"', ""]
    rng, names = random.Random(0), ["subject_id", "time", "code"]
    for place in [0, 1, 2, 3] * 5:
        rows = [[*names]] + [[str(n), "2020-01-15", "NOTE"] for n in range(60)]
        for n, row in enumerate(rows):
            note = "\n".join(rng.choices(lines, k=rng.randint(1, 3))).replace(",", separator)
            row.insert(place, "text_value" if n == 0 else note if n > 40 else rng.choice(lines[4:]))
        with (file := tmp_path / "e.csv").open("w", newline="") as stream:
            csv.writer(stream, delimiter=separator).writerows(rows)
        assert cells_of(file, *rows[0]) == rows[1:]


@pytest.mark.parametrize("separator", "\t|")
def test_a_dump_with_lone_quotes_is_read_whole(tmp_path, separator):
    rows = [["id", "name", "code"], ["1", '"Lost', "A"], ["2", '"Fresh" plasma', 'B"'], ["3", '5" wheel', '"C']]
    file = write(tmp_path, "e.tsv", "".join(separator.join(row) + "\n" for row in rows))
    assert cells_of(file, *rows[0]) == rows[1:]


@pytest.mark.parametrize(
    "trailer", ["(1 row)", "\n(1 rows affected)\n\nCompletion time: 2024-03-04T10:00", "1 row selected."]
)
def test_a_sql_clients_dashes_and_trailer_are_no_rows(tmp_path, trailer):
    events = read_events(write(tmp_path, "e.csv", f"{HEADER}----------,----,----\n1,2020-01-15,A\n{trailer}\n"))
    assert list(events.code) == ["A"] and events.attrs["rows_read"] == 1


HINTS = {
    "patient_id,claim_end_date,admit_source_code,diagnosis_code_1,diagnosis_code_2\n7,2020-01-15,01,4280,": (
        "subject_id=patient_id --column 'code=diagnosis_code_*' --column time=claim_end_date"
    ),
    "ID,ZIP_CODE_GROUP,DISCHARGE_STATUS,DX1,DX2,PATIENT_DAYS\n7,606,1,4280,,3\n7,606,1,4280,,2": (
        "subject_id=ID --column 'code=DX*' --column time=NAME"
    ),
    "subject_id,timestamp,discharge,code\n7,2020-01-15 08:00,home,A": "time=timestamp",
    "id,admitted,discharged,birth_date,event\n7,2020-01-15,2020-01-19,1950-01-01,1": (
        "subject_id=NAME --column code=NAME --column time=NAME"
    ),
    "subject_id,code,birth_date,seen,account\n7,A,1950-01-01,01/25/2020,20200115": "time=seen",
}


@pytest.mark.parametrize("text", HINTS)
def test_columns_are_suggested_only_where_plain(tmp_path, text):
    with pytest.raises(InputError) as refusal:
        read_events(write(tmp_path, "e.csv", text))
    assert f": --column {HINTS[text]} (or" in str(refusal.value)
