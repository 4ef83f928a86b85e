"""Each package imports only from those above it."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import doctorai

ORDER = ["errors", "files", "style", "sources", "targets", "data", "models", "evaluation", "training"]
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
