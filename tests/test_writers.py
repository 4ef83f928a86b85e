"""One cohort, saved as each program writes it, gives one result."""

from datetime import datetime
from functools import partial

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from doctorai import read_events, read_labels

NOTE = 'Fell from a 5" step, says "no pain"'
EVENTS = [
    ("subject_id", "time", "code", "visit_id", "numeric_value", "unit", "text_value"),
    (100000, None, "GENDER//F", None, None, None, None),
    (100000, datetime(2020, 1, 5), "I10", 11, None, None, None),
    (100000, datetime(2020, 1, 5, 8, 30), "TEMP", 11, 37.5, "C", None),
    (100000, datetime(2020, 1, 25, 14, 5), "NOTE", 12, None, None, NOTE),
    (42, None, "GENDER//M", None, None, None, None),
    (42, datetime(2020, 2, 3), "E11.9", None, None, None, None),
    (42, datetime(2020, 2, 3, 23, 15), "PLATELETS", None, 1234.5, None, None),
    (42, datetime(2020, 2, 4), "TEMP", None, 36.0, "C", None),
    (42, datetime(2020, 2, 4), None, None, None, None, None),
]
LABELS = [
    ("subject_id", "prediction_time", "boolean_value"),
    (100000, datetime(2020, 1, 25, 12), True),
    (42, datetime(2020, 2, 4), False),
]
# A code that has only midnights holds dates, which are known at the end of their day.
KNOWN_AT = [None, "2020-01-05 23:59:59.999999", "2020-01-05 08:30", "2020-01-25 14:05"]
KNOWN_AT += [None, "2020-02-03 23:59:59.999999", "2020-02-03 23:15", "2020-02-04 00:00"]


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def quoted_if_needed(text):
    return quoted(text) if {",", '"'} & set(text) else text


def spelled(table, missing="", time=str, text=quoted_if_needed, number="{:g}".format, truths=("0", "1")):
    spell = {type(None): lambda _: missing, datetime: time, str: text, bool: truths.__getitem__}
    return [[spell.get(type(value), number)(value) for value in row] for row in table]


def save(path, rows, separator=",", end="\n", start="", trailer=""):
    text = start + "".join(separator.join(row) + end for row in rows) + trailer
    (file := path.with_suffix(".csv")).write_text(text, "utf-8", newline="")
    return file


def frame_of(table):
    return pd.DataFrame(table[1:], columns=table[0])


def r_number(value, mark=".", round_id="1e+05"):
    return round_id if value == 100000 else f"{value:g}".replace(".", mark)


def r_base(table, path, separator=",", mark="."):
    rows = spelled(table, "NA", str, quoted, partial(r_number, mark=mark), ("FALSE", "TRUE"))
    return save(path, [[quoted(str(name or "")), *row] for name, row in enumerate(rows)], separator)


def readr(table, path):
    return save(
        path,
        spelled(
            table,
            "NA",
            "{:%Y-%m-%dT%H:%M:%SZ}".format,
            number=partial(r_number, round_id="1e5"),
            truths=("FALSE", "TRUE"),
        ),
    )


def sas(table, path, missing=""):
    header, *rows = spelled(table, missing, lambda time: f"{time:%d%b%Y:%H:%M:%S}".upper())
    return save(path, [[name.upper() for name in header], *rows], end="\r\n")


def excel(table, path):
    frame_of(table).to_excel(file := path.with_suffix(".xlsx"), index=False)
    return file


def excel_csv(table, path):
    rows = spelled(table, time=lambda t: f"{t.month}/{t.day}/{t.year} {t.hour}:{t:%M}", truths=("FALSE", "TRUE"))
    return save(path, [*rows, [""] * len(rows[0])], end="\r\n", start="\ufeff")


def german_excel_csv(table, path):
    rows = spelled(table, time="{:%d.%m.%Y %H:%M}".format, number=lambda value: f"{value:g}".replace(".", ","))
    return save(path, rows, ";", "\r\n", "\ufeff")


def pandas_csv(table, path):
    frame_of(table).to_csv(file := path.with_suffix(".csv"))
    return file


def pandas_parquet(table, path):
    frame_of(table).to_parquet(file := path.with_suffix(".parquet"))
    return file


def spark_parts(table, path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for number, rows in enumerate([table[1:5], [], table[5:]]):
        name = f"part-{number:05}-3f2b8c1e-7a90-4d5e-b1c2-0e9d8f7a6b5c-c000"
        (path / f".{name}.crc").write_bytes(b"crc\0")
        yield path / name, [table[0], *rows]


def spark_csv(table, path):
    def text(cell):
        return '"' + cell.replace('"', '\\"') + '"' if {",", '"'} & set(cell) else cell

    for part, rows in spark_parts(table, path):
        save(part, spelled(rows, "", "{:%Y-%m-%dT%H:%M:%S.000Z}".format, text, str, ("false", "true")))
    return path


def spark_parquet(table, path):
    schema = pa.table(dict(zip(table[0], zip(*table[1:], strict=True), strict=True))).schema
    for part, (names, *rows) in spark_parts(table, path):
        cells = pa.Table.from_pylist([dict(zip(names, row, strict=True)) for row in rows], schema)
        pq.write_table(cells, f"{part}.snappy.parquet", flavor="spark", store_schema=False)
    return path


def psql_copy(table, path):
    return save(path, spelled(table, truths="ft"))


def psql_unaligned(table, path):
    return save(path, spelled(table, text=str, truths="ft"), "|", trailer=f"({len(table) - 1} rows)\n")


def padded(rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = [[f" {cell:<{width}} " for cell, width in zip(row, widths, strict=True)] for row in rows]
    return cells, "+".join("-" * (width + 2) for width in widths)


def psql_aligned(table, path):
    (header, *rows), rule = padded(spelled(table, text=str, truths="ft"))
    return save(path, [header, [rule], *rows], "|", trailer=f"({len(rows)} rows)\n\n")


def mysql_batch(table, path):
    return save(path, spelled(table, "NULL", text=str), "\t")


def mysql_outfile(table, path):
    return save(path, spelled(table, "\\N", text=str), "\t")


def mysql_table(table, path):
    cells, rule = padded(spelled(table, "NULL", text=str))
    (header, *rows), border = [["", *row, ""] for row in cells], [f"+{rule}+"]
    return save(path, [border, header, border, *rows, border], "|", trailer=f"{len(rows)} rows in set (0.00 sec)\n")


def sqlcmd(table, path):
    header, *rows = spelled(table, "NULL", "{}.000".format, str)
    dashes = ["-" * len(name) for name in header]
    return save(path, [header, dashes, *rows], "\t", "\r\n", trailer=f"\r\n({len(rows)} rows affected)\r\n")


def sql_server_studio(table, path):
    return save(path, spelled(table, "NULL", "{}.0000000".format), end="\r\n", start="\ufeff")


def sqlite(table, path):
    return save(path, spelled(table, "", lambda time: quoted(str(time)), number=str), end="\r\n")


WRITERS = {
    "write.csv": r_base,
    "write.csv2": partial(r_base, separator=";", mark=","),
    "sas with dots": partial(sas, missing="."),
    "a DataFrame": lambda table, path: frame_of(table),
}
WRITERS |= {
    writer.__name__: writer
    for writer in [readr, sas, excel, excel_csv, german_excel_csv, pandas_csv, pandas_parquet, spark_csv, spark_parquet,
                   psql_copy, psql_unaligned, psql_aligned, mysql_batch, mysql_outfile, mysql_table, sqlcmd,
                   sql_server_studio, sqlite]
}  # fmt: skip


def rows_of(frame, names):
    "Plain values, with ids, which stay as typed, as numbers."
    rows = frame[list(names)].astype(object).where(frame[list(names)].notna(), None).itertuples(index=False)
    return [
        tuple(float(cell) if cell and name.endswith("_id") else cell for name, cell in zip(names, row, strict=True))
        for row in rows
    ]


@pytest.mark.parametrize("writer", WRITERS)
def test_one_cohort_gives_one_result(tmp_path, writer):
    events = read_events(WRITERS[writer](EVENTS, tmp_path / "events"))
    expected = [
        (subject, time and pd.Timestamp(time), *rest)
        for (subject, _, *rest), time in zip(EVENTS[1:-1], KNOWN_AT, strict=True)
    ]
    assert rows_of(events, EVENTS[0]) == expected
    assert [events.attrs[count] for count in ("rows_read", "rows_used", "left_out")] == [9, 8, {"no code": 1}]
    labels = read_labels(WRITERS[writer](LABELS, tmp_path / "labels"))
    assert rows_of(labels, LABELS[0]) == LABELS[1:]
    assert labels.attrs["zoned"] == events.attrs["zoned"]
