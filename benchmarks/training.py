"""A training epoch of the default model beside the yardsticks, taking turns."""

import json
from collections.abc import Iterator
from statistics import median

from benchmarks.common import Figure, cohort_csv, run_python, yardstick

HEADS = {"next_visit": "the default head", "full_head": "the yardsticks' head"}


def run(quick: bool = False) -> Iterator[Figure]:
    for shape in ("inpatient", "outpatient"):
        path, ours, theirs = cohort_csv(shape, 300 if quick else None), {kind: [] for kind in HEADS}, []
        for _ in range(1 if quick else 3):
            theirs.append(yardstick(path))
            for kind, runs in ours.items():
                runs.append(run_python("-m", "benchmarks._epoch", path, 3, kind))
        dense, tuned, floor = (median(each[name] for each in theirs) for name in ("dense", "tuned", "floor"))
        yield Figure(f"{shape}: the tuned yardstick", tuned, "s", f"dense {dense:.2f} s, floor {floor:.2f} s")
        for kind, head in HEADS.items():
            seconds = median(epoch for each in ours[kind] for epoch in json.loads(each.output))
            ratios = (
                f"{tuned / seconds:.2f}x tuned, {dense / seconds:.2f}x dense, {seconds / floor:.2f} times the floor"
            )
            yield Figure(f"{shape}: an epoch of fit_one_cycle, with {head}", seconds, "s", ratios)
        yield Figure(
            f"{shape}: peak memory, from CSV to three validated epochs",
            max(run.peak_gb for run in ours["next_visit"]),
            "GB",
        )
