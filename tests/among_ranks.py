"""One script that test_ranks.py runs alone and under torchrun. Each rank stores what it learnt."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.metrics import accuracy
from helpers import SMALL, START, fitted_trees, ward

import doctorai as dai
from doctorai.training.distributed import rank

NO_DROPOUT = dict.fromkeys(["code_dropout", "input_dropout", "hidden_dropout", "weight_dropout", "output_dropout"], 0.0)


class Gradients(Callback):
    def __init__(self):
        self.seen = []

    def after_backward(self):
        self.seen.append(torch.cat([each.grad.ravel() for each in self.model.parameters() if each.grad is not None]))


class Validated(Callback):
    """Counts the predictions that this rank's network makes outside training, for the loss and for the metrics."""

    rows = 0

    def before_fit(self):
        self.model.register_forward_hook(self.count)

    def count(self, model, inputs, output):
        self.rows += 0 if model.training else len(inputs[0]["rows"])


def learn_all(folder):
    events, labels = ward(400)
    # With three patients a batch the shares are unequal, and the last batch leaves one rank with no one.
    visits = dai.synthetic_events(16).assign(split="train")
    hours = pd.concat(labels["binary"].assign(prediction_time=START + pd.Timedelta(hours=n)) for n in range(2, 8))
    options = {
        "visits": {"metrics": ["recall@35", "recall@10", "precision@5", "micro_f1"]},
        "fastai's metric": {"metrics": [accuracy, "auroc"]},
    }
    results = {}
    for name, dls in {
        "visits": dai.next_visit_dls(dai.synthetic_events(120), device="cpu"),
        "uneven": dai.next_visit_dls(visits, bs=3, device="cpu"),
        "outcome": dai.outcome_dls(events, labels["binary"], "6h", device="cpu"),
        "fastai's metric": dai.outcome_dls(events, labels["multiclass"], "6h", device="cpu"),
        "hourly": dai.outcome_dls(dai.synthetic_sepsis(100), "sepsis", device="cpu"),
        "shuffled hours": dai.outcome_dls(events, hours.sample(frac=1, random_state=0), step="1h", device="cpu"),
        "onset": dai.onset_dls(dai.synthetic_onsets(120), device="cpu"),
    }.items():
        gradients, validated = Gradients(), Validated()
        learn = dai.gru_learner(dls, **SMALL, **NO_DROPOUT, cbs=gradients, patience=1, **options.get(name, {}))
        assert learn.dls.valid.joined == (name in ("hourly", "shuffled hours", "onset"))
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(2, cbs=validated)
            rows = validated.rows
            alone = learn.validate() if learn.has_split("valid") and not rank() else None
            scores = learn.get_preds(dl=learn.dls.train.new(bs=40))[0].numpy()
        known = ~np.isnan(scores)
        np.testing.assert_allclose(scores[known], learn.predictions("train").scores()[known], atol=1e-5)
        trees = fitted_trees(dls, subsample=1.0)
        results[name] = {
            "gradients": torch.stack(gradients.seen[:8]),
            "history": learn.history.table().drop(columns="train_loss").astype(float).fillna(0).to_dict("records"),
            "validated": rows,
            "best epoch, on one rank alone": alone and list(alone),
            "trees": trees.predictor().state()[1],
            "trees' accuracy": next(iter(trees.validate("train").values())),
        }
    logistic = dai.logistic_learner(dai.next_visit_dls(visits, device="cpu"))  # Every weight must get a gradient
    with logistic.no_bar(), logistic.no_logging():
        logistic.fit(1)
    dai.train(dai.synthetic_events(60), folder / "model", model="ensemble", epochs=1)
    torch.save(results, folder / f"{rank()}.pt")


if __name__ == "__main__":
    learn_all(Path(sys.argv[1]))
