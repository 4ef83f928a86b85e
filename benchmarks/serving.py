"""A loaded model's answers: for one patient, and for many beside the `tuned` yardstick's model."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import nn

import doctorai as dai
from benchmarks._yardstick import BATCH, WIDTH, collate
from benchmarks.common import SCRATCH, Figure, cohort_csv, timed


def tuned_model_seconds(events, n_codes: int) -> tuple[float, float]:
    """The yardstick giving each patient's top 30: building its sorted batches, and running its layers on them."""
    width, size = WIDTH, BATCH
    embed, gru, head = nn.EmbeddingBag(n_codes, width, mode="sum"), nn.GRU(width, width, 2), nn.Linear(width, n_codes)
    began = time.perf_counter()
    subject, code = (events[name].cat.codes.to_numpy(np.int64) for name in ("subject_id", "code"))
    visit_starts = np.flatnonzero(np.diff(subject, prepend=-1) | np.diff(events["time"].to_numpy(np.int64), prepend=0))
    visits = np.split(code % n_codes, visit_starts[1:])
    bounds = np.flatnonzero(np.diff(subject[visit_starts], prepend=-1, append=-1))
    patients = sorted((visits[start:stop] + visits[:1] for start, stop in pairwise(bounds)), key=len)
    ready = [collate(patients[i : i + size])[:3] for i in range(0, len(patients), size)]

    @torch.no_grad()
    def score() -> None:
        for mask, codes, offsets in ready:
            x = torch.zeros(*mask.shape, width).index_put((mask,), embed(codes, offsets).tanh())
            head(gru(x)[0][mask.sum(0) - 1, torch.arange(mask.shape[1])]).sigmoid().topk(30)

    return time.perf_counter() - began, timed(score)


def run(quick: bool = False) -> Iterator[Figure]:
    for shape, patients in {"inpatient": 100_000, "outpatient": 20_000}.items():
        patients //= 50 if quick else 1
        dai.train(cohort_csv(shape), SCRATCH / shape, epochs=1, overwrite=True, log=lambda line: None)
        model, events = dai.load_model(SCRATCH / shape), dai.read_events(cohort_csv(shape, patients, seed=1))
        read = [events[events["subject_id"] == str(number)] for number in range(50)]
        plain = [one.astype({"subject_id": str, "code": str}) for one in read]
        model.predict(read[0])
        for form, some in {"rows that read_events gave": read, "a plain DataFrame": plain}.items():
            seconds = np.median([timed(partial(model.predict, one), 3) for one in some])
            yield Figure(f"{shape}: one patient, from {form}", 1000 * seconds, "ms")
        ours = timed(partial(model.predict, events))
        batching, layers = tuned_model_seconds(events, len(model.task.labels))
        beside = f"tuned: {batching + layers:.3g} s, of which its layers {layers:.3g} s"
        yield Figure(f"{shape}: {patients:,} patients, from events to the table", ours, "s", beside)
