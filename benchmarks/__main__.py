"""Print every figure in the docs: python -m benchmarks [--data FOLDER] [--quick] [--only PATTERN] [TOPIC ...]"""

import argparse
import os
from importlib import import_module
from pkgutil import iter_modules

import benchmarks
from benchmarks._data import VARIABLE, MissingData
from benchmarks.common import ONLY

topics = [module.name for module in iter_modules(benchmarks.__path__) if module.name != "common"]
topics = [name for name in topics if not name.startswith("_")]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("topics", nargs="*", help=f"any of {', '.join(topics)}; all by default")
parser.add_argument("--data", metavar="FOLDER", help="holds the open data sets, and gets those that are missing")
parser.add_argument("--only", metavar="PATTERN", default="", help="for interfaces: the rows whose names match")
parser.add_argument("--quick", action="store_true", help="small inputs and single runs")
arguments = parser.parse_args()
if unknown := set(arguments.topics) - set(topics):
    parser.error(f"there is no topic {min(unknown)!r}")
if arguments.data:
    os.environ[VARIABLE] = arguments.data
os.environ[ONLY] = arguments.only
for topic in arguments.topics or topics:
    print(f"\n# {topic}", flush=True)
    try:
        for figure in import_module(f"benchmarks.{topic}").run(arguments.quick):
            print(figure, flush=True)
    except MissingData as error:
        print(f"The rest of {topic} is skipped: {error}", flush=True)
