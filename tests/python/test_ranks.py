"""Runs the cases in ranks/ under torchrun, as pytest on every rank."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from daemons import Daemon

CASES = Path(__file__).parent / "ranks"


def torchrun(ranks, *command, device, **variables):
    with Daemon("--listen", "127.0.0.1:0") as first, Daemon("--listen", "127.0.0.1:0") as second:
        env = {
            **os.environ,
            "OFFLOADD_ADDRESS": first.address,
            "TEST_DEVICE": device.type,
            "TEST_NODES": f"{first.address} {second.address}",
            "TEST_REMOTE_NODES": f"{first.tcp} {second.tcp}",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            **variables,
        }
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return subprocess.run(
            [*launcher, *meeting, *command],
            env=env,
            text=True,
            timeout=280,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )


@pytest.mark.parametrize(
    ("cases", "ranks"),
    [("data_parallel", 1), ("data_parallel", 2), ("data_parallel", 3), ("model_parallel", 4)],
)
def test_cases(device, cases, ranks):
    pytest_command = ["-m", "pytest", "-xq", "-p", "no:cacheprovider", CASES / f"{cases}.py"]
    result = torchrun(ranks, *pytest_command, device=device)
    print(result.stdout)
    assert result.returncode == 0
    assert result.stdout.count(" passed") == ranks


def test_the_first_rank_saves_alone_while_the_others_leave(device, tmp_path):
    result = torchrun(2, CASES / "save_and_leave.py", tmp_path / "model.pt", device=device)
    assert result.returncode == 0, result.stdout
    assert "saved the new weights" in result.stdout
