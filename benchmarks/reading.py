"""From files to DataLoaders: at the paper's scale, past memory, and beside PyHealth.

Every run is a process of its own, so imports and peak memory count. PyHealth 2.1 needs an environment of its own:
set PYHEALTH_PYTHON to that Python, or the comparison is left out.
"""

import gzip
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import SCRATCH, Figure, cohort_csv, run_python
from doctorai.sources.codes import descriptions
from doctorai.sources.formats.measurements import MIMIC_ITEMS

PAPER_PATIENTS, MIMIC_PATIENTS = 263_706, 46_520
CHART_BLOCK, CAP_GB = 1_000_000, 4

TO_LOADERS = """
import sys, time
from doctorai import next_visit_dls
start = time.perf_counter()
dls = next_visit_dls(sys.argv[1])
dls.one_batch()
print(time.perf_counter() - start, dls.cohort.table()["predictions"].sum())
"""

CAPPED = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2_500_000_000,) * 2)"

PREPARE = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, ({CAP_GB} * 10**9,) * 2)
from doctorai import prepare
print(prepare(sys.argv[1], sys.argv[2], kinds=sys.argv[3]).table().loc["CHART", "events"])
"""

# The same predictions as ours: each admission's diagnoses from those of the admissions before it.
PYHEALTH = """
import os, sys, time
os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # It would wait for the network
from pyhealth.datasets import MIMIC3Dataset, get_dataloader, split_by_patient
from pyhealth.tasks import BaseTask

class NextVisit(BaseTask):
    task_name = "next_visit"
    input_schema = {"history": "nested_sequence"}
    output_schema = {"label": "multilabel"}

    def __call__(self, patient):
        stays = {}
        for event in patient.get_events(event_type="diagnoses_icd"):
            stays.setdefault(event.hadm_id, []).append(event.icd9_code)
        visits = list(stays.values())
        return [
            {"patient_id": patient.patient_id, "history": visits[:place], "label": visits[place]}
            for place in range(1, len(visits))
        ]

if __name__ == "__main__":
    start = time.perf_counter()
    tables = MIMIC3Dataset(sys.argv[1], ["diagnoses_icd"], cache_dir=sys.argv[2])
    samples = tables.set_task(NextVisit())
    train, _, _ = split_by_patient(samples, [0.75, 0.1, 0.15])
    next(iter(get_dataloader(train, batch_size=100)))
    print()
    print(time.perf_counter() - start, len(samples))
"""


def write_mimic(folder: Path, patients: int) -> pd.DataFrame:
    """Write MIMIC-III's tables of stays and diagnoses, with its sizes for each patient, and return the stays."""
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(patients), rng.geometric(0.79, patients)) + 10_000
    days = pd.Series(rng.integers(30, 700, len(subject))).groupby(subject).cumsum().to_numpy()
    start = pd.Timestamp("2150") + pd.to_timedelta(days * 1440 + rng.integers(0, 1440, len(days)), "min")
    end = start + pd.to_timedelta(rng.integers(1440, 20_000, len(days)), "min")
    stays = pd.DataFrame({"SUBJECT_ID": subject, "HADM_ID": 100_000 + np.arange(len(subject))})
    codes = rng.permutation(list(descriptions("DIAGNOSIS//ICD//9")))[:6984]
    zipf = 1 / np.arange(1, len(codes) + 1)
    diagnoses = stays.loc[stays.index.repeat(1 + rng.poisson(10, len(stays)))]
    described = "ADMISSION_TYPE ADMISSION_LOCATION DISCHARGE_LOCATION INSURANCE LANGUAGE RELIGION MARITAL_STATUS"
    tables = {
        "PATIENTS": pd.DataFrame({"SUBJECT_ID": np.unique(subject)}).assign(
            GENDER=rng.choice(["F", "M"], patients),
            DOB="2090-01-01 00:00:00",
            DOD="",
            DOD_HOSP="",
            DOD_SSN="",
            EXPIRE_FLAG=0,
        ),
        "ADMISSIONS": stays.assign(ADMITTIME=start, DISCHTIME=end, HOSPITAL_EXPIRE_FLAG=0).assign(
            **dict.fromkeys([*described.split(), "ETHNICITY", "DIAGNOSIS"], "NOT SPECIFIED"),
            **dict.fromkeys(["DEATHTIME", "EDREGTIME", "EDOUTTIME"], ""),
        ),
        "ICUSTAYS": stays.assign(ICUSTAY_ID=stays.HADM_ID + 100_000, INTIME=start, OUTTIME=end).assign(
            DBSOURCE="carevue", FIRST_CAREUNIT="MICU", LAST_CAREUNIT="MICU"
        ),
        "DIAGNOSES_ICD": diagnoses.assign(
            SEQ_NUM=diagnoses.groupby("HADM_ID").cumcount() + 1,
            ICD9_CODE=rng.choice(codes, len(diagnoses), p=zipf / zipf.sum()),
        ),
    }
    folder.mkdir()
    for name, table in tables.items():
        table.reset_index(drop=True).to_csv(folder / f"{name}.csv.gz", index_label="ROW_ID")
    return tables["ICUSTAYS"]


def write_chart(folder: Path, stays: pd.DataFrame, blocks: int) -> None:
    """Write a gzipped CHARTEVENTS with all of its columns: one block of rows, over and over."""
    rng = np.random.default_rng(0)
    rows = stays.iloc[np.sort(rng.integers(0, len(stays) // 10, CHART_BLOCK))].reset_index(drop=True)
    charted = rows.INTIME + pd.to_timedelta(rng.integers(0, 24, CHART_BLOCK), "h")
    items = np.append(MIMIC_ITEMS.index[MIMIC_ITEMS.code.str.startswith("VITAL")].astype(int), np.arange(9000, 9400))
    values = rng.normal(80, 15, CHART_BLOCK).round(1)
    chart = rows[["SUBJECT_ID", "HADM_ID", "ICUSTAY_ID"]].assign(
        ITEMID=rng.choice(items, CHART_BLOCK), CHARTTIME=charted, STORETIME=charted + pd.Timedelta("20min"), CGID=14077
    )
    chart = chart.assign(
        VALUE=values, VALUENUM=values, VALUEUOM="mmHg", WARNING=0, ERROR=0, RESULTSTATUS="", STOPPED=""
    )
    header, body = chart.to_csv(index_label="ROW_ID").encode().split(b"\n", 1)
    with (folder / "CHARTEVENTS.csv.gz").open("wb") as file:
        file.writelines([gzip.compress(header + b"\n"), *[gzip.compress(body, 4)] * blocks])


def timed_loaders(*arguments: object, **options: str) -> tuple[float, float, float, int]:
    """Seconds with and without imports, peak memory, and the number of predictions."""
    run = run_python(*arguments, **options)
    working, predictions = run.output.split()[-2:]
    return run.seconds, float(working), run.peak_gb, int(predictions)


def paper_scale(patients: int) -> Iterator[Figure]:
    tenth = timed_loaders("-c", TO_LOADERS, cohort_csv("outpatient", patients // 10))[1]
    seconds, working, peak, predictions = timed_loaders("-c", CAPPED + TO_LOADERS, cohort_csv("outpatient", patients))
    name = f"CSV to DataLoaders, {patients:,} patients, {predictions + patients:,} visits, capped at 2.5 GB"
    yield Figure(name, seconds, "s")
    yield Figure("  peak memory", peak, "GB")
    yield Figure("  ten times the rows, less imports", working / tenth, "x", f"{tenth:.1f} s to {working:.1f} s")


def beside_pyhealth(folder: Path, patients: int) -> Iterator[Figure]:
    seconds, working, _, predictions = timed_loaders("-c", TO_LOADERS, folder)
    yield Figure(
        f"MIMIC-III tables to DataLoaders, {patients:,} patients", seconds, "s", f"{working:.1f} s less imports"
    )
    if python := os.environ.get("PYHEALTH_PYTHON"):
        script = SCRATCH / "through_pyhealth.py"
        script.write_text(PYHEALTH)
        theirs = timed_loaders("-E", script, folder, SCRATCH / "pyhealth-cache", python=python)
        if theirs[3] != predictions:
            raise RuntimeError(f"PyHealth made {theirs[3]} samples and doctorai {predictions}")
        yield Figure("  PyHealth 2.1, with its defaults", theirs[0], "s", f"{theirs[1]:.1f} s less imports")
        yield Figure("  faster than PyHealth", theirs[0] / seconds, "x", f"{theirs[1] / working:.0f}x less imports")


def past_memory(folder: Path, stays: pd.DataFrame, blocks: int) -> Iterator[Figure]:
    write_chart(folder, stays, blocks)
    run = run_python("-c", PREPARE, folder, SCRATCH / "chart.parquet", "chart")
    yield Figure(f"prepare {int(run.output):,} chart rows, gzipped, under a {CAP_GB} GB cap", run.seconds, "s")
    yield Figure("  peak memory", run.peak_gb, "GB")


def run(quick: bool = False) -> Iterator[Figure]:
    folder, patients = SCRATCH / "mimic-shaped", MIMIC_PATIENTS // (20 if quick else 1)
    yield from paper_scale(PAPER_PATIENTS // (50 if quick else 1))
    stays = write_mimic(folder, patients)
    yield from beside_pyhealth(folder, patients)
    yield from past_memory(folder, stays, 2 if quick else 100)
