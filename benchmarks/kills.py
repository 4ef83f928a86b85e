"""Kill `doctorai train` at random moments, resume it, and compare the weights with an uninterrupted run's."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import doctorai as dai
from benchmarks.common import SCRATCH, Figure


def start(events: Path, out: Path) -> subprocess.Popen:
    """A run that has ended an epoch, or has nothing left to do: a kill before that finds nothing to damage."""
    command = [sys.executable, "-u", "-m", "doctorai.cli", "train", events, "--out", out, "--resume"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    any(line.startswith(b"epoch") for line in process.stdout)
    return process


def finish(events: Path, out: Path) -> float:
    with start(events, out) as process:
        began = time.perf_counter()
        process.stdout.read()
    if process.returncode:
        raise RuntimeError(f"The run in {out} failed")
    return time.perf_counter() - began


def run(quick: bool = False) -> Iterator[Figure]:
    events, kills, same, resumed = SCRATCH / "kills.csv", 2 if quick else 20, 0, 0
    dai.synthetic_events(1200).to_csv(events, index=False)
    seconds = finish(events, SCRATCH / "whole")
    for i, moment in enumerate(np.random.default_rng(0).uniform(0, 0.8, kills) * seconds):
        out = SCRATCH / f"killed-{i}"
        with start(events, out) as process:
            time.sleep(moment)
            process.kill()
        resumed += any(out.glob("unfinished/*.checkpoint"))
        finish(events, out)
        same += (out / "model.json").read_bytes() == (SCRATCH / "whole/model.json").read_bytes()  # It holds their hash
    yield Figure(
        f"of {kills} killed runs, those that end with the same weights", same, beside=f"{resumed} from a checkpoint"
    )
