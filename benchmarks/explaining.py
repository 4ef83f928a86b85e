"""Whether explanations add up, find a planted cause and are faithful, and what they cost."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit

import doctorai as dai
from benchmarks._data import data
from benchmarks.common import Figure, timed
from doctorai.data.batches.samples import batches_of
from doctorai.explain.importance import global_importance, permutation_importance
from doctorai.explain.methods import attribute
from doctorai.explain.prediction import explain_prediction
from doctorai.training.neural.learner import build_learner
from doctorai.training.registry import explainers_of

CAUSE, VISITS = "cause", 8


def planted(patients: int, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Visits of three random codes and two variables. One code, in any one visit, adds 5 to the log odds."""
    rng = np.random.default_rng(seed)
    grid = pd.MultiIndex.from_product([range(patients), range(VISITS)], names=["subject_id", "visit_order"])
    grid = grid.to_frame(index=False)
    noise = [grid.assign(code=np.char.add("c", rng.integers(40, size=len(grid)).astype(str))) for _ in range(3)]
    values = [grid.assign(code=name, numeric_value=rng.normal(size=len(grid))) for name in ("x", "y")]
    has_cause = rng.random(patients) < 0.3
    when = rng.integers(VISITS, size=has_cause.sum())
    cause = pd.DataFrame({"subject_id": np.flatnonzero(has_cause), "visit_order": when, "code": CAUSE})
    labels = pd.DataFrame({"subject_id": range(patients), "visit_order": VISITS})
    labels["boolean_value"] = rng.random(patients) < expit(5 * has_cause - 3)
    return dai.read_events(pd.concat([*noise, *values, cause])), labels


def fit_all(dls, epochs: int | None = None, **sizes) -> dict:
    """A learner of each kind."""
    learners = {}
    for encoder in ("gru", "retain", "transformer"):
        learners[encoder] = learn = build_learner(dls, encoder=encoder, **sizes)
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(epochs or 8)
    learners["trees"] = dai.xgb_learner(dls, rounds=epochs and 20 * epochs)
    learners["trees"].fit()
    return learners | {"ensemble": dai.ensemble_learner([learners["gru"], learners["trees"]])}


def fit_small(dls) -> dict:
    return fit_all(dls, 5, embedding_size=16, hidden_sizes=(16,), lr=0.03, wd=0.1)


def exposed(learn, most: int):
    """Test patients who have the cause, and the step of each that has it."""
    samples = learn.cohort["test"]
    has_cause = samples.per_step["codes"].toarray()[:, learn.cohort.task.layout.codes.index(CAUSE)].reshape(-1, VISITS)
    index = np.flatnonzero(has_cause.any(1))[:most]
    return samples.take(index), has_cause[index].argmax(1)


def risk_without(learn, samples, removed: pd.DataFrame) -> float:
    """The mean risk once these codes, or all the codes of these steps, are deleted from the records."""
    codes, names = samples.per_step["codes"].toarray(), learn.cohort.task.layout.codes
    for row in removed.itertuples():
        codes[row.sample * VISITS + row.step, slice(None) if row.kind == "step" else names.index(row.feature)] = False
    changed = replace(samples, per_step=samples.per_step | {"codes": type(samples.per_step["codes"])(codes)})
    return float(np.concatenate([x for batch in batches_of(changed) for x in learn.predictor().scores(batch)]).mean())


def judge(learn, method: str, most: int = 100) -> dict[str, float]:
    """How a method does on patients who have the cause."""
    samples, cause_step = exposed(learn, most)
    table, baseline, output = attribute(learn.predictor(), samples, np.zeros(len(samples), int), method)
    table["rank"] = table["contribution"].abs().groupby(table["sample"]).rank(ascending=False, method="max")
    is_cause = (table["step"] == cause_step[table["sample"]]) & ((table.kind == "step") | (table.feature == CAUSE))
    removable = table[table["kind"].isin(["code", "step"]) & (table["step"] >= 0)]
    best = removable.loc[removable.groupby("sample")["contribution"].idxmax()]
    random = [removable.groupby("sample").sample(random_state=seed) for seed in range(5)]
    intact = risk_without(learn, samples, removable[:0])
    return {
        "error": np.abs(np.bincount(table["sample"], table["contribution"]) - (output - baseline)).max(),
        "first": (table["rank"][is_cause] == 1).mean(),
        "top three": (table["rank"][is_cause] <= 3).mean(),
        "candidates": len(table[table["step"] >= 0]) / len(samples),
        "drop": intact - risk_without(learn, samples, best),
        "random drop": intact - np.mean([risk_without(learn, samples, each) for each in random]),
    }


def run(quick: bool = False) -> Iterator[Figure]:
    dls = dai.outcome_dls(*planted(700 if quick else 3000))
    for name, learn in (fit_small(dls) if quick else fit_all(dls)).items():
        for method in explainers_of(learn.predictor()):
            patients = 3 if quick else 20 if method == "gradient-shap" else 100
            found, title = judge(learn, method, patients), f"{name}, {method} ({patients} patients)"
            beside = f"top three {found['top three']:.0%}; of {found['candidates']:.0f} candidates"
            yield Figure(f"{title}: planted cause ranked first", 100 * found["first"], "%", beside)
            beside = f"a random one: {found['random drop']:.3f}"
            yield Figure(f"{title}: fall in risk without the top input", found["drop"], "", beside)
            if np.isfinite(found["error"]):
                yield Figure(f"{title}: largest error of the sum, in log odds", found["error"])
        everything = [CAUSE, "c1", "x"] if quick else [*learn.cohort.task.layout.codes, "x", "y"]
        ranked = list(permutation_importance(learn, "test", everything, repeats=1)["feature"])
        yield Figure(f"{name}, permutation: rank of the cause", ranked.index(CAUSE) + 1, "", f"of {len(ranked)}")
    if not quick:
        yield from costs()


def costs() -> Iterator[Figure]:
    for title, path in {"uci": "prepared/uci.csv.gz", "PhysioNet 2012": "physionet2012"}.items():
        events = dai.read_events(data(path))
        dls = dai.next_visit_dls(events) if title == "uci" else dai.outcome_dls(events, "mortality", window="48h")
        learn, trees = dai.gru_learner(dls), dai.xgb_learner(dls)
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(8)
        trees.fit()
        subject = dls.cohort["test"].about["subject_id"][0]
        for name, model in {"gru": learn, "trees": trees}.items():
            seconds = timed(lambda m=model, e=events, s=subject: explain_prediction(m, e, s), 3)
            yield Figure(f"{title}, {name}: explain one prediction", seconds, "s")
            yield Figure(f"{title}, {name}: global importance", timed(lambda m=model: global_importance(m), 3), "s")
