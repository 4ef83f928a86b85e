"""Where the benchmarks find the open data sets."""

import os
from pathlib import Path

VARIABLE = "DOCTORAI_DATA"  # Names the data folder, for the processes that a benchmark starts too


class MissingData(Exception):
    """A data set is not in the folder. The message says what to put where."""


def folder() -> Path:
    beside = Path(__file__).parents[2] / "shared" / "data"
    return Path(os.environ.get(VARIABLE) or (beside if beside.is_dir() else "data")).resolve()


def data(name: str) -> Path:
    """A data set, or a file in one, such as "physionet2012" or "survival/mgus2.csv.gz"."""
    if not (path := folder() / name).exists():
        raise MissingData(f"{path} is missing")
    return path
