"""From an export of health records to a trained, honestly evaluated model."""

__version__ = "0.1.0"

from importlib import import_module
from typing import Any

# Imported on first use, so that `doctorai --help` and reading data never wait for torch.
_NAMES = {
    "errors": "InputError",
    "sources.read": "read_events",
    "sources.labels": "read_labels",
    "sources.synthetic": "synthetic_events",
    "data.splits": "SplitRule",
    "data.loaders": "next_visit_dls outcome_dls",
    "data.padding": "pad_batch unpad",
    "evaluation.predictions": "Predictions",
    "evaluation.compare": "compare",
    "evaluation.metrics": "metric metrics",
    "training.networks": "gru_learner network_learner",
    "training.trees": "xgb_learner",
    "training.ensemble": "ensemble_learner",
    "training.saving": "save_model load_model",
    "workflows.train": "train",
    "workflows.evaluate": "evaluate",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'doctorai' has no attribute {name!r}")
    return getattr(import_module(f"doctorai.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
