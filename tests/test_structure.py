"""Each package imports only from those above it, stays small, and leaves the kind of target to `targets`."""

import ast
import inspect
import re
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import doctorai
from doctorai.targets.registry import TARGETS

ORDER = ["cores", "errors", "files", "style", "sources", "targets", "data", "models", "evaluation", "training"]
ORDER += ["explain", "report", "workflows", "paper", "cli"]
BARRED = {
    "sources": {"torch", "fastai", "xgboost"},
    "targets": {"torch", "fastai", "xgboost"},
    "models": {"fastai", "fastcore", "xgboost"},
    "evaluation": {"torch", "fastai", "xgboost", "doctorai.models"},
}
ROOT = Path(doctorai.__file__).parent


def imports_of(path):
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield resolve_name("." * node.level + (node.module or ""), package)


def test_imports_keep_their_order():
    for path in ROOT.rglob("[!_]*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        barred = BARRED.get(own, set()) | {f"doctorai.{name}" for name in ORDER[ORDER.index(own) + 1 :]}
        for name in imports_of(path):
            assert not any(f"{name}.".startswith(f"{each}.") for each in barred), f"{path} imports {name}"


def test_every_public_name_exists():
    assert all(callable(getattr(doctorai, name)) for name in doctorai.__all__)
    with pytest.raises(AttributeError):
        doctorai.nothing  # noqa: B018


def test_every_public_function_names_its_options():
    for name in set(doctorai.__all__) - {"InputError", "DriftWarning", "xgb_learner"}:  # It checks XGBoost's own itself
        kinds = [each.kind for each in inspect.signature(getattr(doctorai, name)).parameters.values()]
        assert inspect.Parameter.VAR_KEYWORD not in kinds, name


def test_no_folder_has_over_17_modules():
    assert max(Counter(path.parent for path in ROOT.rglob("[!_]*.py")).values()) <= 17


MODE = "[\"'](?:" + "|".join(TARGETS) + ")[\"']"
BRANCH = re.compile(
    rf"(?:[=!]=|\bin) [(\[{{]?{MODE}|{MODE} (?:if|in|not in|[=!]=) "  # A kind's name, compared or chosen
    r"|\bmode\b.* (?:not )?in [(\[{]|\.unit [=!]=|\"unit\"\] [=!]="
    r"|isinstance\(.*Task\b|is_next_visit"
    r"|\.(?:predicts_codes|has_sets|competes|boosts_each_label|analyses)\b"  # A flag that stands for some kinds
    r"|\bif\b.*(?:target|self|predictor)\.is_probability"
)


def test_few_lines_branch_on_the_kind_of_target():
    """Not counted: values and methods that a target or task supplies, and checks of an array's or an output's type."""
    paths = [path for path in ROOT.rglob("[!_]*.py") if path.parent.name != "targets"]
    lines = [f"{path.relative_to(ROOT)}: {line}" for path in paths for line in path.read_text("utf-8").splitlines()]
    branches = [line for line in lines if BRANCH.search(line)]
    assert len(branches) <= 30, "\n".join(branches)
