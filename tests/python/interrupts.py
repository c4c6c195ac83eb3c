"""Raises KeyboardInterrupt at each line in turn of the Python that a call runs on the script's
thread. After each, the job must be at a whole step, and train on to the bits of an undisturbed run.

usage: interrupts.py
"""

import contextlib
import itertools
import logging
import os
import sys
import tempfile
from pathlib import Path

import offloadd
import torch
import torch.distributed as dist
from daemons import Daemon
from forked import succeed
from reference import same_bits, snapshot
from torch import nn

PACKAGE = str(Path(offloadd.__file__).parent)
CALLS = ("passes", "step", "save", "load")
STEPS = 4


class Interrupt:
    """Raises at the line of that number among those that offloadd runs in the block."""

    def __init__(self, line):
        self.line, self.lines, self.fired, self.place = line, 0, False, ""

    def _trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        self.lines += event == "line"
        if event == "line" and self.lines - 1 == self.line:
            self.fired, self.place = True, f"{frame.f_code.co_filename}:{frame.f_lineno}"
            raise KeyboardInterrupt
        return self._trace

    def __enter__(self):
        sys.settrace(self._trace)
        return self

    def __exit__(self, kind, *_):
        sys.settrace(None)
        assert self.fired <= (kind is KeyboardInterrupt), (
            f"line {self.line} swallowed the interrupt"
        )
        return kind is KeyboardInterrupt


class Run:
    """Two passes a step, clipping, a schedule, a loss scale, and a weight with gaps."""

    def __init__(self, rank, streams):
        torch.manual_seed(0)
        self.rank, self.model = rank, nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
        self.model[2].weight = nn.Parameter(torch.randn(8, 2).t())
        self.optimizer = offloadd.AdamW(
            self.model.named_parameters(),
            max_grad_norm=0.1,
            loss_scale={"initial": 4, "window": 1},
            process_group=dist.group.WORLD if dist.is_initialized() else None,
        )
        self.forward = self.model
        if streams:
            self.forward = offloadd.DataParallel(self.model, self.optimizer, bucket_size=64)

    def passes(self):
        self.number = self.optimizer.last_step.number
        for turn in range(2):
            seed = torch.Generator().manual_seed(100 * self.number + 10 * turn + self.rank)
            loss = self.forward(torch.randn(3, 8, generator=seed)).square().sum()
            self.optimizer.scale(loss).backward()

    def step(self):
        self.optimizer.param_groups[0]["lr"] = 0.1 / (self.number + 1)
        self.optimizer.step(extra=b"%d" % (self.number + 1))

    def train_to(self, steps):
        """As a loop that catches errors would: a rank that was not interrupted gets one."""
        refusals = 0
        while self.optimizer.last_step.number < steps:
            try:
                self.model.zero_grad()
                self.passes()
                self.step()
            except offloadd.ConfigError:
                refusals += 1
                assert dist.is_initialized()
                assert refusals < 3

    def view(self):
        """All that a script sees of its step without a collective."""
        last = self.optimizer.last_step
        weights = [param.detach().clone() for param in self.model.parameters()]
        return weights, (last.number, last.grad_norm, last.loss_scale, last.extra)


def undisturbed(rank, streams, folder):
    run, views = Run(rank, streams), {}
    for step in range(1, STEPS + 1):
        run.train_to(step)
        views[step] = run.view()
        if step == 1:
            run.optimizer.save(folder / "first")
    with contextlib.closing(run.optimizer):
        return views, snapshot(run.optimizer, run.model.parameters())


def trial(rank, streams, call, line, folder, expected):
    """Returns how many lines the call ran, and whether it was interrupted."""
    views, state = expected
    run = Run(rank, streams)
    run.train_to(2)
    run.model.zero_grad()
    if call == "step":
        run.passes()
    action = {
        "passes": run.passes,
        "step": run.step,
        "save": lambda: run.optimizer.save(folder / "saved"),
        "load": lambda: run.optimizer.load(folder / "first"),
    }[call]
    with contextlib.suppress(offloadd.ConfigError), Interrupt(line) as interrupt:
        action()
    weights, figures = run.view()
    where = f"{call}, line {line} at {interrupt.place}, rank {rank}"
    assert same_bits(weights, views[figures[0]][0]), where
    assert repr(figures[2:]) == repr(views[figures[0]][1][2:]), where
    if call == "load":
        assert run.optimizer.param_groups[0]["lr"] == 0.1 / figures[0], where
    run.train_to(STEPS)
    assert same_bits(snapshot(run.optimizer, run.model.parameters()), state), where
    if call == "save":  # The folder has step 2, from this save or from one before it.
        run.optimizer.load(folder / "saved")
        assert same_bits(run.view()[0], views[2][0]), where
        assert run.optimizer.last_step.extra == b"2", where
    run.optimizer.close()
    return interrupt.lines, interrupt.fired


def sweep(rank, streams, call, victims, folder, samples=None, seed=0):
    """Interrupts the ranks in `victims`. Returns how often this one was."""
    logging.getLogger("offloadd").setLevel(logging.ERROR)
    expected = undisturbed(rank, streams, folder)
    count = [trial(rank, streams, call, None, folder, expected)[0]]
    if dist.is_initialized():
        dist.broadcast_object_list(count, victims[0])
    lines = torch.randperm(count[0], generator=torch.Generator().manual_seed(seed))[:samples]
    return sum(
        trial(rank, streams, call, line if rank in victims else None, folder, expected)[1]
        for line in lines.tolist()
    )


if __name__ == "__main__":
    total = 0
    with Daemon() as daemon:
        os.environ["OFFLOADD_ADDRESS"] = daemon.address
        settings = ((1, [0]), (2, [0, 1]), (2, [1]))
        for (size, victims), streams, call in itertools.product(settings, (False, True), CALLS):
            with tempfile.TemporaryDirectory() as folder:
                count = max(succeed(size, sweep, streams, call, victims, Path(folder)))
            total += count
            kind = "DataParallel" if streams else "the optimizer alone"
            print(f"{count:5} in {call}, with {kind}, on ranks {victims} of {size}", flush=True)
    print(f"After each of {total} interrupts the job trained on to the same bits.")
