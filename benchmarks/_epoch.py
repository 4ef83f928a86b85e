"""Train the default model on an event table; print the seconds of each epoch, validation excluded, as JSON."""

import json
import sys
import time

import doctorai as dai
from doctorai import CohortLoaders  # noqa: F401 (first, as in a user's script, so that doctorai loads torch)

# isort: split
from fastai.callback.core import Callback


class Clock(Callback):
    order = -100

    def before_fit(self) -> None:
        self.seconds: list[float] = []

    def before_train(self) -> None:
        self.start = time.perf_counter()

    def after_train(self) -> None:
        self.seconds.append(time.perf_counter() - self.start)


if __name__ == "__main__":
    kind = [*sys.argv, "next_visit"][3]
    loaders, options = ("next_visit", {"common_labels": None}) if kind == "full_head" else (kind, {})
    dls = getattr(dai, f"{loaders}_dls")(sys.argv[1], device="cpu")
    clock, learn = Clock(), dai.gru_learner(dls, **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(int(sys.argv[2]), cbs=clock)
    print(json.dumps(clock.seconds))
