"""The open data sets, all in one folder: found there, downloaded into it, or derived from what it holds."""

import os
from pathlib import Path

from doctorai.errors import InputError
from doctorai.files import written_whole

VARIABLE = "DOCTORAI_DATA"  # Names the data folder, for the processes that a benchmark starts too
DOWNLOAD_NAMES = {"uci-diabetes-130": "uci", "fhir/mimic4-demo": "fhir-demo"}  # Where `doctorai download` has another
BY_HAND = {
    "survival": "R's table {stem}, by write.csv(survival::{stem}, gzfile('{name}'), row.names = FALSE),",
    "synthea-covid19-10k": "10k_synthea_covid19_csv.zip, from synthetichealth.github.io/synthea-sample-data,",
    "notes": "{name}, from github.com/abachaa/MTS-Dialog,",
    "maccrobat": "MACCROBAT2020's reports (.txt and .ann files), packed as reports.tar.gz,",
    "physionet2012-bc": "{name}, Raindrop's five splits (github.com/mims-harvard/Raindrop) as a column RecordID and "
    "columns split1 to split5 of train, valid or test,",
}


class MissingData(Exception):
    """A data set is not in the folder. The message says what to put where."""


def folder() -> Path:
    """The one that was named; else the one that the tests read, if it is there; else that of the downloads."""
    from doctorai.sources.download import cache_folder

    beside = Path(__file__).parents[2] / "shared" / "data"
    return Path(os.environ.get(VARIABLE) or (beside if beside.is_dir() else cache_folder())).expanduser().resolve()


def data(name: str) -> Path:
    """A data set, or a file in one, such as "physionet2012", "survival/mgus2.csv.gz" or "prepared/uci.csv.gz"."""
    from doctorai.sources.download import DOWNLOADS, download

    path, (top, _, rest) = folder() / name, name.partition("/")
    for found in (path, folder() / DOWNLOAD_NAMES.get(name, name), folder() / name.removesuffix(".gz")):
        if found.exists():
            return found
    if top == "prepared":
        return _derived(path)
    if (theirs := DOWNLOAD_NAMES.get(name, name)) in DOWNLOADS:
        try:
            return download(theirs, folder())
        except (InputError, OSError) as error:
            raise MissingData(f"{theirs} belongs in {folder() / theirs}. {error}") from None
    if rest and top in DOWNLOADS and (data(top) / rest).exists():
        return path
    what = BY_HAND.get(top, "{name}").format(name=path.name, stem=path.name.partition(".")[0])
    raise MissingData(f"put {what} in {path.parent if path.suffix or top not in BY_HAND else path}")


def _derived(path: Path) -> Path:
    from benchmarks._prepared import PREPARED

    table = PREPARED[path.name.partition(".")[0]]()
    try:
        with written_whole(path) as temporary:
            table.to_csv(temporary, index=False, date_format="%Y-%m-%d %H:%M")
    except (InputError, OSError) as error:
        raise MissingData(f"{path} cannot be written ({error}): name a data folder that can") from None
    return path
