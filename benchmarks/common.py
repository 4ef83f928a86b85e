"""What all benchmarks share: figures, clocks and the timing cohorts."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

ONLY = "DOCTORAI_BENCH_ONLY"  # Holds the pattern of --only
_scratch = TemporaryDirectory(prefix="doctorai-bench-")
SCRATCH = Path(_scratch.name)


class Figure(NamedTuple):
    name: str
    value: float
    unit: str = ""
    beside: str = ""  # The yardstick's or the peer's figure, or the spread

    def __str__(self) -> str:
        return f"{self.name:<72} {self.value:>10.4g} {self.unit:<4} {self.beside}".rstrip()


class Run(NamedTuple):
    seconds: float
    peak_gb: float
    output: str


def timed(work: Callable[[], object], repeats: int = 1) -> float:
    """The median wall-clock seconds of `work`."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return sorted(seconds)[repeats // 2]


def run_python(*arguments: object, python: str = sys.executable) -> Run:
    """Run Python in a process of its own, so that start-up and peak memory count."""
    start = time.perf_counter()
    with subprocess.Popen([python, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed:\n{output}")
    return Run(time.perf_counter() - start, usage.ru_maxrss / 1e6, output)


def run_cli(*arguments: object) -> Run:
    return run_python("-m", "doctorai.cli", *arguments)


def yardstick(events: Path, *names: str) -> dict[str, float]:
    """Seconds for an epoch of the "dense", "tuned" and "floor" yardsticks, or of those named."""
    return json.loads(run_python("-m", "benchmarks._yardstick", events, *names).output)


@cache
def cohort_csv(shape: str, patients: int | None = None, seed: int = 0) -> Path:
    """A timing cohort, "inpatient" or "outpatient"."""
    path = SCRATCH / f"{shape}-{patients}-{seed}.csv"
    size = ["--patients", patients] if patients else []
    run_python("-m", "benchmarks._cohorts", shape, path, "--seed", seed, *size)
    return path
