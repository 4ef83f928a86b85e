"""What all benchmarks share: figures, clocks and the timing cohorts."""

import json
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


# A process inherits the peak memory of the one that starts it, so a small one stands between.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:])
print(f"\\n{time.perf_counter() - start} {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}", end="")
sys.exit(status)
"""


def run_python(*arguments: object, python: str = sys.executable) -> Run:
    """Run Python in a process of its own, so that start-up and peak memory count."""
    command = [sys.executable, "-c", _LAUNCHER, python, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    output, _, measures = done.stdout.rpartition("\n")
    if done.returncode:
        raise RuntimeError(f"{arguments} failed:\n{output}")
    seconds, kilobytes = map(float, measures.split())
    return Run(seconds, kilobytes / 1e6, output)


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
