"""Runs the cases in ranks/, as pytest on every rank."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from daemons import Daemon
from forked import succeed

CASES = Path(__file__).parent / "ranks"


@pytest.fixture
def _two_nodes(device, monkeypatch):
    with Daemon("--listen", "127.0.0.1:0") as first, Daemon("--listen", "127.0.0.1:0") as second:
        monkeypatch.setenv("OFFLOADD_ADDRESS", first.address)
        monkeypatch.setenv("TEST_DEVICE", device.type)
        monkeypatch.setenv("TEST_NODES", f"{first.address} {second.address}")
        monkeypatch.setenv("TEST_REMOTE_NODES", f"{first.tcp} {second.tcp}")
        yield


def run_pytest(_rank, cases):
    return int(pytest.main(["-xq", "-p", "no:cacheprovider", str(CASES / f"{cases}.py")]))


@pytest.mark.usefixtures("_two_nodes")
@pytest.mark.parametrize(
    ("cases", "ranks"),
    [
        ("data_parallel", 1),
        ("data_parallel", 2),
        pytest.param("data_parallel", 3, marks=pytest.mark.long),
        ("model_parallel", 4),
    ],
)
def test_cases(cases, ranks):
    assert succeed(ranks, run_pytest, cases) == [pytest.ExitCode.OK] * ranks


@pytest.mark.usefixtures("_two_nodes")
def test_the_first_rank_saves_alone_while_the_others_leave(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    path = os.pathsep.join([str(CASES.parent), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [*launcher, *meeting, CASES / "save_and_leave.py", tmp_path / "model.pt"],
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path},
        text=True,
        timeout=280,
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr
    assert "saved the new weights" in result.stdout
