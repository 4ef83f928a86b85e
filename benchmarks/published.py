"""The default command on PhysioNet 2012, in the five splits that published results use."""

import json
from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks._data import data
from benchmarks.common import SCRATCH, Figure, run_cli

BEST_PUBLISHED = {"auroc": ".878 (KEDGN)", "average_precision": ".590 (TRIAGE)"}


def run(quick: bool = False) -> Iterator[Figure]:
    splits, folder = pd.read_csv(data("physionet2012-bc/raindrop_splits.csv")), SCRATCH / "physionet2012"
    folder.mkdir()
    for file in [*data("physionet2012").iterdir(), *data("physionet2012-bc").iterdir()]:
        if file.name.startswith(("set-", "Outcomes-")):
            (folder / file.name).symlink_to(file)
    outcomes = pd.concat(map(pd.read_csv, folder.glob("Outcomes-*.txt"))).merge(splits).sort_values("RecordID")
    labels = pd.DataFrame({"subject_id": outcomes["RecordID"], "boolean_value": outcomes["In-hospital_death"]})
    results = []
    for name in splits.columns[1 : 2 if quick else None]:
        table, out = SCRATCH / f"{name}.csv", SCRATCH / name
        labels.assign(prediction_time="2000-01-03 00:00:00", split=outcomes[name]).to_csv(table, index=False)
        trained = run_cli("train", folder, "--labels", table, "--window", "48h", "--out", out)
        results.append(json.loads((out / "metrics.json").read_text()))
        found = ", ".join(f"{metric} {results[-1]['metrics'][metric]:.4f}" for metric in BEST_PUBLISHED)
        yield Figure(f"{name}: doctorai train", trained.seconds, "s", f"{trained.peak_gb:.1f} GB; {found}")
    for metric, best in BEST_PUBLISHED.items():
        values = [each["metrics"][metric] for each in results]
        yield Figure(f"Mean {metric}", np.mean(values), beside=f"± {np.std(values):.3f}; best published {best}")
