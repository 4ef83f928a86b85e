"""Two processes learn what one does."""

import json
import os
import shutil
import subprocess
import sys

import among_ranks
import pytest
import torch

import doctorai as dai


def in_own_network(*command):
    """Launchers and XGBoost's workers listen on every interface, so they get a network that has only loopback."""
    return ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]


@pytest.fixture(autouse=True)
def needs_a_namespace():
    if not shutil.which("unshare") or subprocess.run(in_own_network("true"), capture_output=True).returncode:
        pytest.skip("needs Linux's unshare and ip, to make a network namespace")


LISTENING = """
import json, os, pathlib, doctorai as dai
from doctorai.data.next_visit import next_visit_cohort
from doctorai.training.distributed import from_every_rank
from doctorai.training.trees.learner import tree_workers
trees = dai.xgb_learner(next_visit_cohort(dai.synthetic_events(60)), rounds=3, min_cases=20)
trees.fit()
one, other = from_every_rank(trees.predictor().state()[1])
assert one == other
with tree_workers():
    rows = [line.split() for file in pathlib.Path("/proc/net").glob("tcp*") for line in file.read_text().splitlines()]
    print(json.dumps([row[1].partition(":")[0] for row in rows if row[3] == "0A"]))
    from_every_rank("seen")
"""


@pytest.mark.parametrize("machines", [1, 2])
def test_ranks_of_one_machine_listen_on_loopback_alone_and_those_of_two_grow_the_same_trees(machines):
    job = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": str(2 // machines),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
    }
    job |= {"CUDA_VISIBLE_DEVICES": ""} | ({"GLOO_SOCKET_IFNAME": "lo"} if machines == 2 else {})
    both = 'RANK=1 timeout 100 "$0" -c "$1" >/dev/null & RANK=0 timeout 100 "$0" -c "$1" && wait $!'
    command = in_own_network("sh", "-c", both, sys.executable, LISTENING)
    run = subprocess.run(command, env=os.environ | job, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    addresses = set(json.loads(next(line for line in run.stdout.splitlines() if line.startswith('["'))))
    assert (addresses == {"0100007F"}) == (machines == 1)  # 127.0.0.1, as the kernel spells it


@pytest.mark.filterwarnings("ignore:Your generator is empty")
def test_two_ranks_learn_what_one_does(tmp_path):
    alone, together = tmp_path / "alone", tmp_path / "together"
    among_ranks.learn_all(alone)
    together.mkdir()
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = in_own_network(*launch, among_ranks.__file__, together)
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("Saved the model") == run.stdout.count("epoch 1/1") == 1
    assert dai.load_model(together / "model").predictor.kind == "ensemble"

    one, first, second = (
        torch.load(path, weights_only=False) for path in (alone / "0.pt", together / "0.pt", together / "1.pt")
    )
    for name, expected in one.items():
        assert torch.equal(first[name]["gradients"], second[name]["gradients"])
        torch.testing.assert_close(first[name]["gradients"], expected["gradients"], atol=1e-5, rtol=1e-3)
        assert first[name]["history"] == second[name]["history"]
        assert first[name]["history"] == [pytest.approx(record, rel=1e-3) for record in expected["history"]]
        shares = [each[name]["validated"] for each in (first, second)]
        if name == "fastai's metric":
            assert shares == [expected["validated"]] * 2
        else:
            assert sum(shares) == expected["validated"] and max(shares) <= 0.75 * sum(shares)
        if alone := first[name]["best epoch, on one rank alone"]:  # The same weights, so only rounding may differ
            best = min(first[name]["history"], key=lambda record: record["valid_loss"])
            assert list(best.values())[1:] == pytest.approx(alone, rel=1e-5)
        assert first[name]["trees"] == second[name]["trees"]
        assert first[name]["trees' accuracy"] == pytest.approx(expected["trees' accuracy"], abs=0.02)
