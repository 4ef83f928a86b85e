"""From an export of health records to a trained, honestly evaluated model."""

__version__ = "0.2.0"

from importlib import import_module
from typing import Any

# Imported on first use, so that `doctorai --help` and reading data never wait for torch.
_NAMES = {
    "errors": "InputError",
    "sources.read": "read_events available_kinds",
    "sources.labels": "read_labels",
    "sources.synthetic.patients": "synthetic_events",
    "sources.synthetic.onsets": "synthetic_onsets true_risks",
    "sources.synthetic.mimic": "write_synthetic_mimic",
    "sources.synthetic.sepsis": "synthetic_sepsis",
    "sources.download": "download",
    "sources.summary": "describe_events plot_timeline",
    "data.splits": "SplitRule",
    "data.loaders": "next_visit_dls outcome_dls CohortLoaders",
    "data.onset.loaders": "onset_dls",
    "data.table.loaders": "table_dls",
    "data.storage": "save_cohort load_cohort",
    "data.notes": "use_notes",
    "data.extractor": "Extractor",
    "data.entities.entity_model": "EntityModel",
    "data.batches.padding": "pad_batch unpad",
    "evaluation.predictions": "Predictions",
    "evaluation.metrics.figures": "metric metrics",
    "evaluation.metrics.intervals": "intervals",
    "evaluation.metrics.compare": "compare",
    "evaluation.metrics.classes": "per_class confusion_matrix one_label",
    "evaluation.metrics.curves": "threshold_curve net_benefit",
    "evaluation.metrics.breakdown": "recall_breakdown",
    "evaluation.calibration.reliability": "calibration_curve calibration_error calibration_summary",
    "evaluation.calibration.calibrators": "fit_calibrator choose_threshold",
    "evaluation.calibration.conformal": "fit_conformal",
    "evaluation.survival.arrays": "duration_predictions onset_predictions",
    "evaluation.survival.risks": "at_horizon",
    "evaluation.survival.figures": "per_outcome",
    "evaluation.survival.curves": "incidence_curves plot_incidence",
    "evaluation.over_time.courses": "hourly_predictions",
    "evaluation.over_time.alerts": "caught_cases warning_curve",
    "evaluation.over_time.hours": "by_hour",
    "evaluation.over_time.plots": "plot_by_hour plot_warnings",
    "evaluation.fairness": "fairness",
    "evaluation.drift.checks": "Profile check_drift",
    "evaluation.assessment": "assess",
    "evaluation.plots": "plot_calibration plot_roc plot_precision_recall plot_net_benefit plot_confusion plot_recall "
    "plot_subgroups",
    "explain.prediction": "explain_prediction",
    "explain.rise": "risk_over_time explain_rise",
    "explain.rise_plots": "plot_risk plot_rise",
    "explain.importance": "global_importance cohort_contributions permutation_importance",
    "explain.plots": "plot_explanation plot_attention plot_contributions",
    "training.uncertainty": "prediction_spread",
    "report.page": "write_report",
    "training.neural.learner": "gru_learner retain_learner transformer_learner network_learner",
    "paper.learners": "paper_learner logistic_learner mlp_learner paper_protocol",
    "training.internals": "patient_embeddings attention_weights",
    "training.neural.checkpoint": "Checkpoint",
    "training.neural.callbacks": "LayerStats",
    "training.trees.learner": "xgb_learner",
    "training.linear.learner": "odds_ratios",
    "training.ensemble": "ensemble_learner",
    "training.saving": "save_model load_model",
    "paper.icu_protocol": "icu_protocol",
    "training.model": "DriftWarning",
    "training.features": "feature_table",
    "training.starting": "code_weights",
    "models.scores": "multi_hot",
    "models.embedding": "TanhEmbedding",
    "models.gru": "WeightDropGRU",
    "models.heads": "NextCodesHead",
    "models.losses": "NextVisitLoss",
    "sources.examples": "write_example",
    "cli": "main",
    "workflows.prepare": "prepare",
    "workflows.train": "train",
    "workflows.evaluate": "evaluate",
    "workflows.cross_validation": "cross_validate",
    "workflows.recalibrate": "recalibrate",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'doctorai' has no attribute {name!r}")
    with import_module("doctorai.cores").loading_frugally():
        return getattr(import_module(f"doctorai.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
