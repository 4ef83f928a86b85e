"""Small cohorts and quiet training, shared by the tests."""

import numpy as np
import pandas as pd

import doctorai as dai

SMALL = {"embedding_size": 16, "hidden_sizes": (16, 16)}
START = pd.Timestamp("2020-01-01 08:00")


def fit(learn, epochs=2, **options):
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs, **options)
    return learn


def small_gru(dls, epochs=2, **options):
    return fit(dai.gru_learner(dls, **SMALL | options), epochs)


def fitted_trees(dls, **options):
    trees = dai.xgb_learner(dls, **{"rounds": 15, "learning_rate": 0.3} | options)
    trees.fit()
    return trees


def visits_table(patients, **columns):
    """Events from {subject: [the codes of each visit]}."""
    rows = [(id_, n, code) for id_, visits in patients.items() for n, codes in enumerate(visits) for code in codes]
    return pd.DataFrame(rows, columns=["subject_id", "visit_order", "code"]).assign(**columns)


def ward(n=240, seed=0):
    """Events of `n` patients over 8 hours, and a label table for each mode, predicted at hour 6."""
    rng = np.random.default_rng(seed)
    risk, subject = rng.normal(size=n), rng.integers(n, size=12 * n)
    code = rng.choice(["pulse", "sodium", "drug A", "drug B"], len(subject))
    values = np.select([code == "pulse", code == "sodium"], [risk[subject] + rng.normal(0, 0.3, len(code)), 0], np.nan)
    times = START + pd.to_timedelta(rng.integers(8 * 60, size=len(code)), "min")
    ids = np.array([f"p{i}" for i in range(n)])
    events = pd.DataFrame({"subject_id": ids[subject], "time": times, "code": code, "numeric_value": values})
    asked = pd.DataFrame({"subject_id": ids, "prediction_time": START + pd.Timedelta("6h")})
    return events, {
        "binary": asked.assign(boolean_value=risk > 0.5),
        "multiclass": asked.assign(categorical_value=np.select([risk > 0.5, risk < -0.5], ["high", "low"], "middle")),
        "multilabel": asked.assign(boolean_value_half=risk > 0, boolean_value_rare=risk > 1.5, boolean_value_no=False),
        "regression": asked.assign(float_value=1000 + 50 * risk),
        "time-to-event": asked.assign(
            duration=np.exp(3 - risk), event=np.select([np.arange(n) % 3 == 0, risk > 0], ["", "relapse"], "death")
        ),
    }


def inputs_of(samples):
    batch, _ = samples.batch(np.arange(len(samples)))
    return batch


def assert_same_batches(one, other):
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_array_equal(one[name], other[name], err_msg=name)


def same_weights(one, other):
    weights = other.state_dict()
    return all(tensor.equal(weights[name]) for name, tensor in one.state_dict().items())
