"""A SIMULATION of how busy a GPU is at stages 2 and 3, on two real ranks whose layers only sleep.

The exchanges between the ranks are real, and take the CPU's time as they would not on a GPU. Set
OFFLOADD_TRACE to a folder to get each run's trace.
"""

import argparse
import itertools
import os
import statistics
import time

import numpy
import offloadd
import torch
from daemons import Daemon
from forked import succeed
from offloadd._sharding.host_carrier import HostCarrier
from peers import figure, ms, table
from torch import nn

LAYERS, LAYER_ELEMENTS = 24, 1 << 21
WAYS = {
    "Stage 2": (2, False),
    "Stage 3, through FSDP2": (3, True),
    "Stage 3, as on a CPU": (3, False),
}


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, seconds):
        ctx.save_for_backward(weight)
        ctx.seconds = seconds
        time.sleep(seconds)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        end = time.perf_counter() + 2 * ctx.seconds
        of_weight = ctx.saved_tensors[0].clone()
        time.sleep(max(end - time.perf_counter(), 0))
        return gradient, of_weight, None


class Layer(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.weight, self.seconds = nn.Parameter(torch.randn(LAYER_ELEMENTS) / 20), seconds

    def forward(self, x):
        return Sleep.apply(x, self.weight, self.seconds)


def measure(_rank, stage, only_fsdp, forward_seconds, steps):
    """Returns busy, the seconds in step(), and the share of early weights."""
    if only_fsdp:
        HostCarrier.least_bytes = 1 << 62
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": LAYER_ELEMENTS,
            "stage3_max_reuse_distance": 1e9,
        },
        "offloadd": {"early_update": True},
    }
    model = nn.Sequential(*(Layer(forward_seconds / LAYERS) for _ in range(LAYERS)))
    engine, optimizer, _, _ = offloadd.initialize(model=model, config=config)
    starts, in_step, early = [], [], []
    for _ in range(3 + steps):
        starts.append(time.perf_counter())
        engine.backward(engine(torch.ones(1, requires_grad=True)).sum())
        before = time.perf_counter()
        engine.step()
        in_step.append(time.perf_counter() - before)
        early.append(optimizer.last_step.early)
    engine.destroy()
    step = statistics.median(b - a for a, b in itertools.pairwise(starts[3:]))
    return 3 * forward_seconds / step, statistics.median(in_step[3:]), statistics.mean(early[3:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forward", type=float, default=0.3, help="a forward pass, in seconds")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    found, rows = {name: [] for name in WAYS}, []
    with Daemon() as daemon:
        os.environ["OFFLOADD_ADDRESS"] = daemon.address
        for _, (name, way) in itertools.product(range(arguments.rounds), WAYS.items()):
            found[name].append(succeed(2, measure, *way, arguments.forward, arguments.steps)[0])
    for name, rounds in found.items():
        busy, in_step, early = numpy.array(rounds).T
        rows.append([name, figure(busy, ".2f"), ms(in_step), f"{early.mean():.2f}"])
    print(table(["Simulated", "Busy", "Time in step(), ms", "Share early"], rows))


if __name__ == "__main__":
    main()
