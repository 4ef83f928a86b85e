"""One script that test_ranks.py runs alone and under torchrun. Each rank stores what it learnt."""

import sys
from pathlib import Path

import torch
from fastai.callback.core import Callback
from helpers import SMALL, fitted_trees, ward

import doctorai as dai
from doctorai.training.distributed import rank

NO_DROPOUT = dict.fromkeys(["code_dropout", "input_dropout", "hidden_dropout", "weight_dropout", "output_dropout"], 0.0)


class Gradients(Callback):
    def __init__(self):
        self.seen = []

    def after_backward(self):
        self.seen.append(torch.cat([each.grad.ravel() for each in self.model.parameters() if each.grad is not None]))


def learn_all(folder):
    events, labels = ward(400)
    # With three patients a batch the shares are unequal, and the last batch leaves one rank with no one.
    visits = dai.synthetic_events(16).assign(split="train")
    results = {}
    for name, dls in {
        "visits": dai.next_visit_dls(dai.synthetic_events(120), device="cpu"),
        "uneven": dai.next_visit_dls(visits, bs=3, device="cpu"),
        "outcome": dai.outcome_dls(events, labels["binary"], "6h", device="cpu"),
        "onset": dai.onset_dls(dai.synthetic_onsets(120), device="cpu"),
    }.items():
        gradients = Gradients()
        learn = dai.gru_learner(dls, **SMALL, **NO_DROPOUT, cbs=gradients, patience=1)
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(2)
        trees = fitted_trees(dls, subsample=1.0)
        results[name] = {
            "gradients": torch.stack(gradients.seen[:8]),
            "history": learn.history.table().drop(columns="train_loss").astype(float).fillna(0).to_dict("records"),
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
