"""Print every figure in the docs: python -m benchmarks [--data FOLDER] [--quick] [TOPIC ...]"""

import argparse
import os
from importlib import import_module
from pkgutil import iter_modules

import benchmarks
from benchmarks._data import VARIABLE, MissingData

topics = [module.name for module in iter_modules(benchmarks.__path__) if module.name != "common"]
topics = [name for name in topics if not name.startswith("_")]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("topics", nargs="*", help=f"any of {', '.join(topics)}; all by default")
parser.add_argument("--data", metavar="FOLDER", help="where the open data sets are")
parser.add_argument("--quick", action="store_true", help="small inputs and single runs")
arguments = parser.parse_args()
if unknown := set(arguments.topics) - set(topics):
    parser.error(f"there is no topic {min(unknown)!r}")
if arguments.data:
    os.environ[VARIABLE] = arguments.data
for topic in arguments.topics or topics:
    print(f"\n# {topic}", flush=True)
    try:
        for figure in import_module(f"benchmarks.{topic}").run(arguments.quick):
            print(figure, flush=True)
    except MissingData as error:
        print(f"Skipped: {error}", flush=True)
