"""Two processes learn what one does."""

import os
import shutil
import subprocess
import sys

import among_ranks
import pytest
import torch

import doctorai as dai


def in_own_network(*command):
    """XGBoost's workers listen on every interface, so they get a network that has only loopback."""
    return ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]


@pytest.mark.filterwarnings("ignore:Your generator is empty")
def test_two_ranks_learn_what_one_does(tmp_path):
    if not shutil.which("unshare") or subprocess.run(in_own_network("true"), capture_output=True).returncode:
        pytest.skip("needs Linux's unshare and ip, to make a network namespace")
    alone, together = tmp_path / "alone", tmp_path / "together"
    among_ranks.learn_all(alone)
    together.mkdir()
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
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
        assert first[name]["trees"] == second[name]["trees"]
        assert first[name]["trees' accuracy"] == pytest.approx(expected["trees' accuracy"], abs=0.02)
