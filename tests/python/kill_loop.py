"""Sends SIGKILL to the real daemon and to two trainers at random moments, and checks that each run
still ends with the bits of an undisturbed one.

usage: kill_loop.py [KILLS [SEED]]
"""

import collections
import contextlib
import os
import pickle
import random
import re
import select
import signal
import sys
import tempfile
import time
from pathlib import Path

import offloadd
import torch
from forked import Ranks, succeed
from reference import same_bits, snapshot
from supervisor import SupervisedDaemon
from torch import nn

SHAPES = [(3_000_001,), (7,), (300, 1001), (1025,), (2_500_000,)]
STEPS = 60


class Model(nn.Module):
    """Its gradients depend on its weights, and cost little beside the daemon's work."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape).bfloat16() for shape in SHAPES)

    def forward(self, step, turn, rank):
        used = [w for i, w in enumerate(self.weights) if i != 3 or step % 3 == rank]
        factor = (
            torch.inf
            if (step % 11, turn, rank) == (4, 1, 1)
            else 1e-3 * (1 + step % 5 + turn - 3 * rank)
        )
        return sum(Square.apply(w) for w in used) * factor


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weights):
        ctx.save_for_backward(weights)
        return weights.flatten()[0].float()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad.item()


def train(rank, address, storage, name, steps, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    beat = os.open(log.with_name("beat"), os.O_RDWR | os.O_NONBLOCK)
    torch.manual_seed(0)
    model = Model()
    optimizer = offloadd.AdamW(
        model.named_parameters(),
        lr=0.01,
        max_grad_norm=1.0,
        storage=storage,
        job=name,
        resume=True,
        address=address,
        loss_scale={"initial": 8, "window": 4, "hysteresis": 1},
    )
    wrapped = offloadd.DataParallel(model, optimizer, bucket_size=1_000_000)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    history = []
    if optimizer.last_step.extra:
        history, schedule = pickle.loads(optimizer.last_step.extra)
        scheduler.load_state_dict(schedule)
        optimizer.param_groups[0]["lr"] = scheduler.get_last_lr()[0]
        if not optimizer.last_step.skipped:
            scheduler.step()
    for step in range(len(history), steps):
        last = optimizer.last_step
        history.append(
            (last.number, last.grad_norm, last.loss_scale, optimizer.param_groups[0]["lr"])
        )
        for turn in range(2):
            optimizer.scale(wrapped(step, turn, rank)).backward()
        optimizer.step(extra=pickle.dumps((history, scheduler.state_dict())))
        with contextlib.suppress(BlockingIOError):
            os.write(beat, b".")
        if not optimizer.last_step.skipped:
            scheduler.step()
    return snapshot(optimizer, model.parameters()), repr(history)


def await_moment(dice, fifo):
    """Any moment; or, since the update is a small part of a step, any just after a commit."""
    if dice.random() < 0.4:
        time.sleep(dice.uniform(0, dice.choice([0.02, 0.3])))
        return
    with open(os.open(fifo, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as beat:
        beat.read()
        select.select([beat], [], [], 2)
    time.sleep(dice.uniform(0, dice.choice([0, 0.002, 0.02])))


def disturbed_run(daemon, arguments, dice, counts, most_kills):
    while True:
        ranks = Ranks(2, train, *arguments, timeout=30)
        killed_a_rank = False
        while counts["kills"] < most_kills and not killed_a_rank:
            await_moment(dice, arguments[-1].with_name("beat"))
            if not all(process.is_alive() for process in ranks.processes):
                break
            for victim in dice.choice([["daemon"]] * 8 + [[0], [1], [0, 1], ["daemon", 0]]):
                counts["kills"] += 1
                counts["of the daemon" if victim == "daemon" else "of a trainer"] += 1
                if victim == "daemon":
                    daemon.kill()
                else:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(ranks.processes[victim].pid, signal.SIGKILL)
                    killed_a_rank = True
        # As torchrun does, end the other rank too, but not always at once.
        results = ranks.results(dice.choice([0, 0.3]) if killed_a_rank else 120)
        assert not any(
            isinstance(r, (offloadd.DataLossError, offloadd.ConfigError)) for r in results
        ), results
        if not killed_a_rank:
            assert all(isinstance(result, tuple) for result in results), results
            return results


def kill_loop(kills, seed, steps=STEPS):
    dice, counts = random.Random(seed), collections.Counter()
    with tempfile.TemporaryDirectory() as folder, SupervisedDaemon("--nvme-dir", folder) as daemon:
        log = Path(folder) / "trainers.log"
        os.mkfifo(log.with_name("beat"))
        expected = succeed(2, train, daemon.address, "ram", "calm", steps, log)
        daemon.ask("drop", "calm", "--force")
        for share, storage in ((0.5, "ram"), (1, "nvme")):
            while counts["kills"] < share * kills:
                counts["runs"] += 1
                arguments = (daemon.address, storage, f"run {counts['runs']}", steps, log)
                results = disturbed_run(daemon, arguments, dice, counts, share * kills)
                for (state, history), (right_state, right_history) in zip(
                    results, expected, strict=True
                ):
                    assert history == right_history, f"seed {seed}, run {counts['runs']}"
                    assert same_bits(state, right_state), f"seed {seed}, run {counts['runs']}"
                daemon.restart()
                daemon.ask("drop", arguments[2], "--force")
            torn = sum("being finished" in start for start in re.split(r".* serves .*", daemon.log))
            counts[f"inside an update, {storage}"] = torn - counts["inside an update, ram"]
        counts["shards rolled forward"] = log.read_text().count("had voted on")
        daemon.restart()
        assert daemon.store == []
    return counts


if __name__ == "__main__":
    given = [int(argument) for argument in sys.argv[1:]]
    for name, count in kill_loop(*given, *[1000, 0][len(given) :]).items():
        print(f"{count:6} {name}")
    print("Every run ended with the bits of the undisturbed one.")
