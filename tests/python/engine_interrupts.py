"""What interrupts.py does to the optimizer, for the engine: its counters, schedule, frozen weights
and buffers must be at the same whole step as its optimizer.

usage: engine_interrupts.py
"""

import itertools
import logging
import os
import tempfile
from pathlib import Path

import offloadd
import torch
import torch.distributed as dist
from daemons import Daemon
from forked import succeed
from interrupts import Interrupt
from reference import same_bits, snapshot
from torch import nn

CALLS = ("pass", "accumulate", "update", "save", "load")
STEPS = 4
CONFIG = {
    "train_micro_batch_size_per_gpu": 3,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 8, "warmup_max_lr": 0.1}},
}


class Run:
    def __init__(self, rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
        model.register_buffer("mark", torch.zeros(1))
        self.rank, self.engine = rank, offloadd.initialize(model=model, config=CONFIG)[0]

    def one_pass(self):
        seed = torch.Generator().manual_seed(10 * self.engine.micro_steps + self.rank)
        batch = torch.randn(3, 8, generator=seed).to(self.engine.device)
        self.engine.backward(self.engine(batch).square().sum())

    def train_to(self, micro_steps):
        while self.engine.micro_steps < micro_steps:
            self.one_pass()
            self.engine.step()

    def view(self):
        engine = self.engine
        counts = [engine.global_steps, engine.global_samples, engine.optimizer.last_step.number]
        schedule = [engine.lr_scheduler.last_batch_iteration, *engine.get_lr()]
        weights = [param.detach().clone() for param in engine.parameters()]
        return [torch.tensor(counts + schedule), *weights]

    def finish(self):
        self.train_to(2 * STEPS)
        state = self.view() + snapshot(self.engine.optimizer, self.engine.parameters())
        self.engine.destroy()
        return state


def undisturbed(rank, folder):
    run, views = Run(rank), {}
    for step in range(1, STEPS + 1):
        run.train_to(2 * step)
        views[step] = run.view()
        if step == 1:
            run.engine.mark.fill_(1)
            run.engine.save_checkpoint(folder / "first")
    return views, run.finish()


def trial(rank, call, line, folder, expected):
    """Returns how many lines the call ran, and whether it was interrupted."""
    (views, state), run = expected, Run(rank)
    engine, where = run.engine, f"{call}, line {line}, rank {rank}"
    run.train_to(start := 5 if call in ("pass", "update") else 4)
    if call in ("accumulate", "update"):
        run.one_pass()
    action = {
        "pass": run.one_pass,
        "save": lambda: engine.save_checkpoint(folder / "saved"),
        "load": lambda: engine.load_checkpoint(folder / "first"),
    }.get(call, engine.step)
    with Interrupt(line) as interrupt:
        action()
    assert same_bits(run.view(), views[engine.global_steps]), where
    assert engine.micro_steps // 2 == engine.global_steps, where
    assert engine.mark.item() == (engine.global_steps == 1), where
    is_due = engine.micro_steps == start and call in ("accumulate", "update")
    if is_due or (call == "pass" and not interrupt.fired):
        engine.step()
    run.train_to(2 * STEPS)
    if call == "save":  # The folder has step 2, from this save or from one before it.
        engine.load_checkpoint(folder / "saved")
        assert same_bits(run.view(), views[2]), where
    assert same_bits(run.finish(), state), where
    return interrupt.lines, interrupt.fired


def sweep(rank, call, folder, samples=None, seed=0):
    """Interrupts every rank at the same line. Returns how often this one was."""
    logging.getLogger("offloadd").setLevel(logging.ERROR)
    expected = undisturbed(rank, folder)
    count = [trial(rank, call, None, folder, expected)[0]]
    dist.broadcast_object_list(count, 0)
    lines = torch.randperm(count[0], generator=torch.Generator().manual_seed(seed))[:samples]
    return sum(trial(rank, call, line, folder, expected)[1] for line in lines.tolist())


if __name__ == "__main__":
    total = 0
    with Daemon() as daemon:
        os.environ["OFFLOADD_ADDRESS"] = daemon.address
        for size, call in itertools.product((1, 2), CALLS):
            with tempfile.TemporaryDirectory() as folder:
                total += (count := max(succeed(size, sweep, call, Path(folder))))
            print(f"{count:5} in {call}, on {size} ranks", flush=True)
    print(f"After each of {total} interrupts the engine trained on to the same bits.")
