"""Two trainings at once beside one alone, and five folds on all the cores beside one core."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import doctorai as dai
from benchmarks._data import data
from benchmarks.common import SCRATCH, Figure, run_cli

_folders = (SCRATCH / f"shared-{n}" for n in count())


def trained(arguments: list, at_once: int = 1) -> tuple[float, list[dict]]:
    """The seconds of the slowest, and the digests of each model's files."""
    folders = [next(_folders) for _ in range(at_once)]
    with ThreadPoolExecutor(at_once) as pool:
        runs = list(pool.map(lambda out: run_cli("train", *arguments, "--out", out), folders))
    return max(each.seconds for each in runs), [
        json.loads((out / "model.json").read_text())["files"] for out in folders
    ]


def run(quick: bool = False) -> Iterator[Figure]:
    if quick:
        dai.synthetic_events(500).to_parquet(visits := SCRATCH / "visits.parquet")
        dai.synthetic_events(500, icu=True).to_parquet(stays := SCRATCH / "stays.parquet")
    else:
        visits, stays = data("prepared/synthea.csv.gz"), data("physionet2012")
    jobs = {"GRU": [visits], "trees": [visits, "--model", "xgboost"], "ensemble": [stays, "--task", "mortality"]}
    for name, arguments in jobs.items():
        (alone, [model]), (together, models) = trained(arguments), trained(arguments, 2)
        same = "the same model" if models == [model, model] else "ANOTHER MODEL"
        yield Figure(f"{name}: two trainings at once", together, "s", f"{together / alone:.2f}x {alone:.1f} s; {same}")

    cores, folds = os.sched_getaffinity(0), [*jobs["ensemble"], "--cv", 5]
    on_all, [model] = trained(folds)
    os.sched_setaffinity(0, {min(cores)})
    try:
        on_one, [other] = trained(folds)
    finally:
        os.sched_setaffinity(0, cores)
    same = "the same model" if model == other else "ANOTHER MODEL"
    yield Figure(f"Five folds on {len(cores)} cores", on_all, "s", f"{on_one / on_all:.2f}x one core's speed; {same}")
