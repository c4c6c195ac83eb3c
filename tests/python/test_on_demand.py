"""What the daemon that the library starts takes from its starter, and from a scheduler."""

import contextlib
import ctypes
import json
import os
import platform
import select
import signal
import tempfile
from pathlib import Path

import offloadd
import pytest
from daemons import run, wait_until
from reference import parameters, randomize_grads

SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}[platform.machine()]


@pytest.fixture
def folder(monkeypatch):
    if os.path.exists("/run/offloadd/offloadd.sock"):
        pytest.skip("the library would use the system's daemon")
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        monkeypatch.setenv("TMPDIR", name)
        monkeypatch.setenv("OFFLOADD_ADDRESS", "")
        yield Path(name)


def status():
    return json.loads(run("offloadctl", "status", "--json").stdout)


@contextlib.contextmanager
def bound_to_one_core_and_node():
    cpus, syscall = os.sched_getaffinity(0), ctypes.CDLL(None).syscall
    os.sched_setaffinity(0, {min(cpus)})
    syscall(SET_MEMPOLICY, 2, ctypes.byref(ctypes.c_ulong(1)), ctypes.c_ulong(64))  # MPOL_BIND
    try:
        yield
    finally:
        syscall(SET_MEMPOLICY, 0, None, ctypes.c_ulong(0))
        os.sched_setaffinity(0, cpus)


def test_it_does_not_inherit_its_starters_binding(folder):
    cpus = os.sched_getaffinity(0)
    if len(cpus) < 2:
        pytest.skip("there is one CPU")
    with bound_to_one_core_and_node():
        optimizer = offloadd.AdamW(parameters((5,)))
    process = Path(f"/proc/{status()['pid']}")
    for thread in (process / "task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            assert os.sched_getaffinity(int(thread.name)) >= cpus
    if (process / "numa_maps").exists():
        assert " bind:" not in (process / "numa_maps").read_text()
    optimizer.close()
    wait_until(lambda: not list(folder.glob("offloadd-*/*")))


def test_after_a_schedulers_signals_it_serves_until_its_trainers_have_left(folder, tmp_path):
    params = parameters((5,))
    optimizer = offloadd.AdamW(params, job="kept")
    with os.fdopen(os.pidfd_open(status()["pid"])) as daemon:
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGTERM):
            signal.pidfd_send_signal(daemon.fileno(), number)
        (log,) = folder.glob("offloadd-*/*.log")
        wait_until(lambda: "until the trainers have left" in log.read_text())
        randomize_grads(params)
        optimizer.step()
        optimizer.save(tmp_path)
        optimizer.close()
        assert select.select([daemon], [], [], 30)[0]
