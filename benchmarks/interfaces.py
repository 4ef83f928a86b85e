"""Every feature through Python (libraries already imported) and through the CLI (a whole process), small and large."""

from collections.abc import Iterator
from functools import partial

import doctorai as dai
from benchmarks._data import data
from benchmarks.common import SCRATCH, Figure, run_cli, timed
from doctorai.training.registry import MODELS
from doctorai.workflows.explain import explain_subject
from doctorai.workflows.predict import predict_to_file

QUIET = {"log": lambda line: None}


def both(name: str, in_python, *arguments: object) -> Figure:
    return Figure(name, run_cli(*arguments).seconds, "s", f"through the CLI; {timed(in_python):.3g} s in Python")


def features(size: str, data, models) -> Iterator[Figure]:
    table, model = SCRATCH / f"{size}.parquet", SCRATCH / f"{size}-gru"
    yield Figure(f"{size}: read_events", timed(partial(dai.read_events, data)), "s", "in Python")
    yield both(f"{size}: prepare", partial(dai.prepare, data, table), "prepare", data, "--out", table)
    for name in models:
        out = SCRATCH / f"{size}-{name}"
        train = partial(dai.train, data, out, model=name, overwrite=True, **QUIET)
        yield both(f"{size}: train {name}, with its report", train, "train", data, "--out", out, "--model", name)
    out, subject = SCRATCH / "predictions.csv", dai.read_events(data)["subject_id"].iloc[0]
    yield both(
        f"{size}: predict", partial(predict_to_file, model, data, out, **QUIET), "predict", model, data, "--out", out
    )
    evaluate = partial(dai.evaluate, model, data, SCRATCH / "evaluated", **QUIET)
    yield both(f"{size}: evaluate, with its report", evaluate, "evaluate", model, data, "--out", SCRATCH / "evaluated")
    explain = partial(explain_subject, folder=model, data=data, subject=subject, **QUIET)
    yield both(f"{size}: explain", explain, "explain", model, data, "--subject", subject)


def run(quick: bool = False) -> Iterator[Figure]:
    for name in dai.__all__:
        getattr(dai, name)
    yield Figure("doctorai --help", timed(partial(run_cli, "--help"), 5), "s")
    yield Figure("doctorai demo", run_cli("demo", "--out", SCRATCH / "demo").seconds, "s")
    yield from features("MIMIC-III demo", data("mimic3-demo"), ["gru"] if quick else list(MODELS))
    if not quick:
        yield from features("uci", data("prepared/uci.csv.gz"), list(MODELS))
