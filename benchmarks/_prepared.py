"""The benchmarks' event tables, derived from the publishers' files with pandas alone."""

from pathlib import Path
from zipfile import ZipFile
from zlib import crc32

import numpy as np
import pandas as pd

from benchmarks._data import MissingData, data

INDEX = pd.Timestamp("2000-01-01 12:00")  # NAFLD gives only the days from each person's index date


def raw_table(folder: Path, name: str, **options: object) -> pd.DataFrame:
    """A CSV file that is somewhere in `folder`: as it is, compressed, or in a zip."""
    for file in sorted(folder.rglob(f"{name}*")):
        return pd.read_csv(file, **options)
    for file in sorted(folder.rglob("*.zip")):
        with ZipFile(file) as archive:
            for member in archive.namelist():
                if Path(member).name == name:
                    return pd.read_csv(archive.open(member), **options)
    raise MissingData(f"put {name} in {folder}")


def _returning(events: pd.DataFrame, clock: str) -> pd.DataFrame:
    """The patients with two visits or more, split 75/10/15 by the CRC-32 of their ids."""
    events = events.drop_duplicates().sort_values(["subject_id", clock], kind="stable")
    events = events[events.groupby("subject_id")[clock].transform("nunique") > 1]
    share = events["subject_id"].map(lambda subject: crc32(subject.encode()) % 100)
    return events.assign(split=np.select([share < 75, share < 85], ["train", "valid"], "test"))


def uci() -> pd.DataFrame:
    """Each admission's three diagnoses, as the file spells them. Admissions follow `encounter_id`."""
    table = raw_table(data("uci-diabetes-130"), "diabetic_data.csv", dtype=str, na_values="?", keep_default_na=False)
    table = table.sort_values("encounter_id", key=pd.to_numeric).rename(columns={"patient_nbr": "subject_id"})
    table["visit_order"] = table.groupby("subject_id").cumcount() + 1
    events = table.melt(["subject_id", "visit_order"], ["diag_1", "diag_2", "diag_3"], value_name="code")
    return _returning(events.drop(columns="variable").dropna(), "visit_order")


def synthea() -> pd.DataFrame:
    """Each condition, on the day that it began."""
    table = raw_table(data("synthea-covid19-10k"), "conditions.csv", dtype=str)
    return _returning(pd.DataFrame({"subject_id": table.PATIENT, "time": table.START, "code": table.CODE}), "time")


def nafld() -> pd.DataFrame:
    """People, their tests and their diagnoses. Each is born half a year before their age in whole years says."""
    people, tests, diagnoses = (pd.read_csv(data(f"survival/nafld{number}.csv.gz")) for number in (1, 2, 3))
    weighed, dead = people.dropna(subset="bmi"), people[people["status"] == 1]

    def events(table: pd.DataFrame, days: object, code: object, value: object = np.nan) -> pd.DataFrame:
        return pd.DataFrame({"subject_id": table["id"], "time": days, "code": code, "numeric_value": value})

    table = pd.concat(
        [
            events(people, np.nan, people["male"].map({0: "GENDER//F", 1: "GENDER//M"})),
            events(people, -((people["age"] + 0.5) * 365.25).round(), "MEDS_BIRTH"),
            events(people, 0, "OBSERVATION_START"),
            events(weighed, 0, "BMI", weighed["bmi"].round(1)),
            events(tests, tests["days"], "LAB//" + tests["test"], tests["value"].round(3)),
            events(diagnoses, diagnoses["days"], "DIAGNOSIS//" + diagnoses["event"]),
            events(dead, dead["futime"], "MEDS_DEATH"),
            events(people, people["futime"], "OBSERVATION_END"),
        ]
    )
    table = table[table["subject_id"].isin(people["id"])]  # A few diagnoses are of nobody in the study
    table = table.assign(time=INDEX + pd.to_timedelta(table["time"], "D"))
    return table.sort_values(["subject_id", "time"], na_position="first")


PREPARED = {"uci": uci, "synthea": synthea, "nafld": nafld}
