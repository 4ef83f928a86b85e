"""One epoch on as many outpatients as the Doctor AI paper had."""

import json
from collections.abc import Iterator

from benchmarks.common import Figure, cohort_csv, run_python


def run(quick: bool = False) -> Iterator[Figure]:
    patients = 3000 if quick else 263_706
    whole = run_python("-m", "benchmarks._epoch", cohort_csv("outpatient", patients), 1)
    beside = f"{whole.seconds:.0f} s with reading and validation"
    yield Figure(f"{patients:,} outpatients: one training epoch", json.loads(whole.output)[0], "s", beside)
    yield Figure(f"{patients:,} outpatients: peak memory", whole.peak_gb, "GB")
