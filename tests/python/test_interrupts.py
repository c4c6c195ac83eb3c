"""Ctrl-C and caught errors: a call happens wholly or not at all, and no wait ignores a signal."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import offloadd
import pytest
import torch
import torch.distributed as dist
from daemons import Daemon, wait_until
from forked import succeed
from interrupts import CALLS, Interrupt, sweep
from offloadd._library import autograd_signals
from torch import nn


@pytest.fixture(autouse=True)
def _plain_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
    logging.getLogger("offloadd").setLevel(logging.NOTSET)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_at_any_line_leaves_a_whole_step(call, streams, tmp_path):
    assert sweep(0, streams, call, [0], tmp_path, samples=25) >= 10


def sweep_all(rank, victims, folder):
    return sum(
        sweep(rank, streams, call, victims, folder, samples=3)
        for call in CALLS
        for streams in (False, True)
    )


@pytest.mark.parametrize("victims", [[0, 1], pytest.param([1], marks=pytest.mark.long)], ids=str)
def test_an_interrupt_at_any_line_leaves_two_ranks_at_a_whole_step(victims, tmp_path):
    assert succeed(2, sweep_all, victims, tmp_path)[1] >= 15


def counting_model(address, **options):
    """Step N leaves weights of -N."""
    model = nn.Linear(8, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model, offloadd.SGD(model.named_parameters(), lr=1, address=address, **options)


def train(model, optimizer, **options):
    optimizer.zero_grad()
    model(torch.ones(8)).backward()
    optimizer.step(**options)


@contextlib.contextmanager
def stopped(daemon):
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        wait_until(lambda: " T " in Path(f"/proc/{daemon.pid}/stat").read_text())
        yield
    finally:
        os.kill(daemon.pid, signal.SIGCONT)


def press_ctrl_c_soon(seconds=0.3):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()


def test_ctrl_c_ends_a_wait_and_the_step_still_happens_wholly(tmp_path):
    with Daemon() as daemon:
        model, optimizer = counting_model(daemon.address)
        train(model, optimizer, extra=b"1")
        with stopped(daemon):  # The interrupt must get through while it stays so.
            press_ctrl_c_soon()
            with pytest.raises(KeyboardInterrupt):
                train(model, optimizer, extra=b"2")
            wake = threading.Timer(0.2, os.kill, (daemon.pid, signal.SIGCONT))
            wake.start()
            model.zero_grad(set_to_none=False)  # Both of these wait for the step.
            assert model.weight[0, 0] == -2
            wake.join()
        assert type(model.weight) is nn.Parameter
        assert (optimizer.last_step.number, optimizer.last_step.extra) == (2, b"2")
        optimizer.close()


def test_a_signal_handler_runs_during_a_wait():
    with Daemon() as daemon:
        model, optimizer = counting_model(daemon.address)
        before = signal.signal(signal.SIGUSR1, lambda *_: os.kill(daemon.pid, signal.SIGCONT))
        with stopped(daemon):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            train(model, optimizer)
        signal.signal(signal.SIGUSR1, before)
        assert model.weight[0, 0] == -1
        optimizer.close()


def test_ctrl_c_reaches_a_hook_that_runs_on_autograds_own_thread():
    """A SIMULATION of a GPU's backward: the main thread waits where no handler can run."""
    caught, running = [], threading.Lock()

    def hook():
        try:
            train(model, optimizer)
        except KeyboardInterrupt as interrupt:
            caught.append(interrupt)
        running.release()

    def press_once_watched():
        wait_until(autograd_signals._watching.locked)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)

    def _engine_run_backward():
        running.acquire()
        threading.Thread(target=hook, daemon=True).start()
        running.acquire(timeout=30)

    with Daemon() as daemon:
        model, optimizer = counting_model(daemon.address)
        with stopped(daemon):
            threading.Thread(target=press_once_watched, daemon=True).start()
            _engine_run_backward()
        assert len(caught) == 1
        assert optimizer.last_step.number == 1
        optimizer.close()


STUCK = """
import os, signal, sys, threading, offloadd, torch
signal.signal(signal.SIGINT, signal.default_int_handler)
weight = torch.nn.Parameter(torch.zeros(8))
optimizer = offloadd.SGD([weight], lr=1, job="stuck", address=sys.argv[1])
weight.grad = torch.ones(8)
optimizer.step()
os.kill(int(sys.argv[2]), signal.SIGSTOP)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
while True:
    optimizer.step()
"""


def test_a_script_ends_on_ctrl_c_although_its_daemon_is_stuck():
    with Daemon() as daemon:
        command = [sys.executable, "-c", STUCK, daemon.address, str(daemon.pid)]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        finally:
            os.kill(daemon.pid, signal.SIGCONT)
        assert result.returncode == -signal.SIGINT, result.stderr
        weight = nn.Parameter(torch.zeros(8))
        optimizer = offloadd.SGD([weight], job="stuck", resume=True, address=daemon.address)
        assert weight[0] == -optimizer.last_step.number <= -1
        optimizer.close()


def save_on_ctrl_c(rank, folder, group, with_buffers, is_late):
    """Rank 0 is a pass ahead when the interrupt comes. If it `is_late`, rank 1 saves by then."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, optimizer = counting_model(None, **{group: dist.group.WORLD})
    if with_buffers:
        model.register_buffer("count", torch.zeros(1))
    wrapped = offloadd.DataParallel(model, optimizer)
    train(wrapped, optimizer)
    optimizer.synchronize()
    dist.barrier()
    if rank == 0:
        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            train(wrapped, optimizer)
        (folder / "interrupted").touch()
    wait_until(lambda: is_late or (folder / "interrupted").exists())
    optimizer.save(folder / "saved")
    train(wrapped, optimizer)
    optimizer.load(folder / "saved")
    return optimizer.last_step.number, model.weight[0, 0].item()


@pytest.mark.parametrize(
    ("group", "with_buffers", "is_late"),
    [
        ("process_group", False, False),
        ("process_group", True, False),
        ("process_group", False, True),
        ("model_parallel_group", False, False),
    ],
)
def test_ranks_that_are_interrupted_at_different_places_can_save(
    group, with_buffers, is_late, tmp_path
):
    assert succeed(2, save_on_ctrl_c, tmp_path, group, with_buffers, is_late) == [(1, -1)] * 2


class NoRoomToCopy(torch.Tensor):
    """A gradient whose contiguous copy does not fit on the device."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.contiguous, torch.Tensor.data_ptr):
            raise torch.OutOfMemoryError("out of memory")
        return super().__torch_function__(func, types, args, kwargs)


def test_gradients_of_a_step_that_ran_out_of_memory_stay_out_of_the_next():
    params = [nn.Parameter(torch.zeros(4)) for _ in range(3)]
    optimizer = offloadd.SGD(params, lr=1)
    for param in params:
        param.grad = torch.full((4,), 100.0)
    params[1].grad = params[1].grad.as_subclass(NoRoomToCopy)
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    optimizer.zero_grad()
    sum(param.sum() for param in params).backward()
    optimizer.step()
    assert [param[0].item() for param in params] == [-1, -1, -1]


def test_a_broken_pass_stays_out_of_the_next_even_if_that_goes_around_the_wrapper():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    for layer in model:
        nn.init.ones_(layer.weight)
    optimizer = offloadd.SGD(model.parameters(), lr=1)
    offloadd.DataParallel(model, optimizer)
    hidden = model[0](torch.full((1,), 100.0))
    hidden.register_hook(lambda _: time.sleep("no number"))
    with pytest.raises(TypeError):
        model[1](hidden).backward()
    model(torch.ones(1)).backward()
    optimizer.step()
    assert [layer.weight.item() for layer in model] == [0, 0]


@pytest.mark.parametrize("line", [0, 5, 20])
def test_an_interrupted_step_does_not_make_a_grad_scaler_unscale_twice(line):
    model, optimizer = counting_model(None)
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(model(torch.ones(8))).backward()
    with Interrupt(line) as interrupt:
        scaler.step(optimizer)
    assert interrupt.fired
    scaler.step(optimizer)
    assert model.weight[0, 0] == -optimizer.last_step.number
