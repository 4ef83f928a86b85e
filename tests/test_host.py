"""Importing doctorai, loading a model and predicting leave the host process as it was."""

import subprocess
import sys
from pathlib import Path

HOST = """
import ctypes, logging, os, pathlib, random, signal, sys, warnings
import matplotlib, numpy as np, pandas as pd, scipy.optimize, scipy.sparse, scipy.special, scipy.stats, torch, xgboost

looked_up = []
sys.addaudithook(lambda event, details: looked_up.append(details[1]) if event == "ctypes.dlsym" else None)

def state():
    return {
        "warnings": list(warnings.filters),
        "pandas": (repr(pd._config.config._global_config), dict(vars(pd.DataFrame)), dict(vars(pd.Series))),
        "matplotlib": (repr(dict(dict.items(matplotlib.rcParams))), "matplotlib.pyplot" in sys.modules),
        "torch": (torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.is_grad_enabled()),
        "patches": (dir(torch.Tensor), dir(pathlib.Path)),
        "seeds": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "numpy": (np.geterr(), np.get_printoptions()),
        "xgboost": xgboost.get_config(),
        "process": (dict(os.environ), os.getcwd(), signal.getsignal(signal.SIGINT), list(logging.root.handlers)),
        "malloc": "mallopt" in looked_up,
    }

before, saved = state(), pathlib.Path(sys.argv[1])
import doctorai as dai
for name in ("gru", "transformer", "xgboost", "ensemble"):
    dai.load_model(saved / name).predict(saved / "events.csv")
changed = [name for name, value in state().items() if value != before[name]]
assert not changed, changed

learn = dai.gru_learner(dai.next_visit_dls(dai.synthetic_events(30)), embedding_size=4, hidden_sizes=4)
assert not [each for each in warnings.filters if "jit.script" in str(each) or "nonzero" in str(each)]
with learn.no_bar(), learn.no_logging():
    learn.fit(1)
assert state()["malloc"] or sys.platform != "linux"  # So the check above can tell
"""


def test_the_host_process_is_left_as_it_was():
    saved = Path(__file__).parent / "saved" / "format-1"
    done = subprocess.run([sys.executable, "-c", HOST, saved], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "jit" not in done.stderr
