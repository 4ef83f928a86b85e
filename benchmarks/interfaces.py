"""Every command through Python (libraries already imported) and through the CLI (a whole process), small and large.

The small inputs are made up, and the large ones are the open data sets. `--quick` leaves out the large, and
`--only PATTERN` keeps the rows whose names have that regular expression, as in --only 'large.*predict'.
"""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import cache, partial
from importlib import import_module
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

import doctorai as dai
from benchmarks._data import MissingData, data
from benchmarks.common import ONLY, SCRATCH, Figure, run_cli, timed
from doctorai.cli import build_parser
from doctorai.training.registry import MODELS

SMALL = 300  # Patients
TASKS = {  # The input, and the options of `train`
    "next visit": ("visits", ""),
    "mortality": ("stays", "--task mortality"),
    "icu-mortality": ("units", "--task icu-mortality"),
    "los-3": ("units", "--task los-3"),
    "los-7": ("units", "--task los-7"),
    "readmission": ("admissions", "--task readmission"),
    "sepsis": ("hours", "--task sepsis"),
    "mortality --every": ("units", "--task mortality --every 6h --horizon 24h"),
    "onset": ("onsets", "--task onset"),
    "--outcome": ("table", "--outcome death --ignore futime,chapter"),
    "--outcome --duration": ("table", "--outcome death --duration futime --ignore chapter"),
    "--outcome --cv": ("table", "--outcome death --ignore futime,chapter --cv 5"),
}
USED = ("next visit", "mortality", "sepsis", "onset", "--outcome")  # Their models predict, are evaluated and explain
LARGE = {
    "download": "mimic3-demo",
    "visits": "uci-diabetes-130",
    "stays": "physionet2012",
    "new site": "physionet2012-bc",
    "units": "eicu-demo",
    "admissions": "uci-diabetes-130",
    "hours": "physionet2019",
    "onsets": "prepared/nafld.csv.gz",
    "table": "survival/flchain.csv.gz",
}
_numbers = count()


def scratch(suffix: str = "") -> Path:
    return SCRATCH / f"interfaces-{next(_numbers)}{suffix}"


def made_up_table() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(SMALL, 8))).add_prefix("x").assign(id=range(1, SMALL + 1), chapter="none")
    days = rng.exponential(2000 * np.exp(-table["x0"])).round() + 1
    return table.assign(death=days < 1500, futime=np.minimum(days, 1500))


@cache
def input_of(size: str, name: str) -> Path:
    if size == "large":
        return data(LARGE[name])
    if name == "download":
        return dai.write_synthetic_mimic(scratch(), SMALL)
    makers = {
        "visits": partial(dai.synthetic_events, SMALL),
        "new site": partial(dai.synthetic_events, SMALL, seed=1, icu=True),
        "hours": partial(dai.synthetic_sepsis, SMALL),
        "onsets": partial(dai.synthetic_onsets, SMALL),
        "table": made_up_table,
    }
    makers.get(name, partial(dai.synthetic_events, SMALL, icu=True))().to_parquet(path := scratch(".parquet"))
    return path


def in_python(arguments: list) -> float:
    """The seconds of the function that a command calls."""
    options = vars(build_parser().parse_args([str(each) for each in arguments]))
    module, _, name = options.pop("function").rpartition(".")
    with redirect_stdout(io.StringIO()):
        return timed(partial(getattr(import_module(f"doctorai.{module}"), name), **options))


_trained: dict[tuple[str, str], Path] = {}


def train(size: str, task: str, *more: str) -> list:
    name, options = TASKS[task]
    arguments = ["train", input_of(size, name), *options.split(), *more, "--out", scratch()]
    if not more:
        _trained[size, task] = arguments[-1]
    return arguments


def use(command: str, size: str, task: str, *more: object) -> list:
    """A command for the task's default model, which is trained first if its row was left out."""
    if (size, task) not in _trained:
        in_python(train(size, task))
    return [command, _trained[size, task], input_of(size, TASKS[task][0]), *more]


@cache
def someone(size: str, task: str) -> str:
    """A subject whom the model answers for."""
    in_python(use("predict", size, task, "--out", out := scratch(".parquet")))
    return pd.read_parquet(out).dropna(subset="probability")["subject_id"].iloc[0]


def recalibrate(size: str) -> list:
    return [*use("recalibrate", size, "mortality")[:2], input_of(size, "new site"), "--out", scratch()]


def commands(size: str) -> Iterator[tuple[str, Callable[[], list]]]:
    """Each row's name, and what makes its arguments, with a new place for the output each time."""
    yield "prepare", lambda: ["prepare", input_of(size, "download"), "--kinds", "all", "--out", scratch(".parquet")]
    for task in TASKS:
        yield f"train {task}", partial(train, size, task)
    for task, target in {"next visit": "next-visit", "mortality": "binary"}.items():
        for model in (model for model, kind in MODELS.items() if target in (kind.only or [target])):
            yield f"train {task} --model {model}", partial(train, size, task, "--model", model)
    for task in USED:
        yield f"predict {task}", lambda task=task: use("predict", size, task, "--out", scratch(".csv"))
        whom = ["--split", "all"] if task == "--outcome" else []  # A small table has no test patients
        yield f"evaluate {task}", lambda task=task, whom=whom: use("evaluate", size, task, *whom, "--out", scratch())
        yield f"explain {task}", lambda task=task: use("explain", size, task, "--subject", someone(size, task))
    yield "predict sepsis --latest", lambda: use("predict", size, "sepsis", "--latest", "--out", scratch(".csv"))
    yield "recalibrate mortality", partial(recalibrate, size)


def run(quick: bool = False) -> Iterator[Figure]:
    is_wanted = re.compile(os.environ.get(ONLY, "")).search
    for name in dai.__all__:
        getattr(dai, name)
    if is_wanted("--help"):
        yield Figure("--help", timed(partial(run_cli, "--help"), 5), "s", "through the CLI")
    rows = {"demo": lambda: ["demo", "--out", scratch()]}
    for size in ["small"] if quick else ["small", "large"]:
        rows |= {f"{size}: {name}": arguments for name, arguments in commands(size)}
    for name in filter(is_wanted, rows):
        try:
            seconds, whole = in_python(rows[name]()), run_cli(*rows[name]())
        except MissingData as error:
            print(f"{name}: skipped: {error}", flush=True)
            continue
        yield Figure(name, whole.seconds, "s", f"through the CLI, {whole.peak_gb:.2f} GB; {seconds:.3g} s in Python")
