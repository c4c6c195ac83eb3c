"""The daemon's update of the same elements, as two ranks hold them in different ways."""

import argparse
import os
import time

import numpy
import offloadd
import torch
import torch.distributed as dist
from daemons import Daemon
from forked import succeed
from peers import figure, ms, table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

TENSORS, SIDE = 16, 2048
PLAIN = "Whole, under plain data parallelism"
PLACEMENTS = {
    PLAIN: None,
    "`Shard(0)`": Shard(0),
    "`Shard(1)`": Shard(1),
    "Strided, in dimension 0": _StridedShard(0, split_factor=2),
    "`Replicate()`": Replicate(),
}


def make(mesh, placement, state_format):
    def placed(whole):
        if placement is None:
            return whole
        local = whole if placement.is_replicate() else whole.chunk(2, placement.dim)[0]
        return DTensor.from_local(local.contiguous(), mesh, [placement])

    torch.manual_seed(0)
    values = torch.randn(SIDE, SIDE).bfloat16()
    model = torch.nn.ParameterList(placed(values / 50) for _ in range(TENSORS))
    optimizer = offloadd.AdamW(
        model.parameters(), state_format=state_format, process_group=dist.group.WORLD
    )
    return offloadd.DataParallel(model, optimizer), optimizer, placed(values)


def update_seconds(model, optimizer, gradient):
    """The ranks leave the cores to the daemon until it has finished."""
    for param in model.parameters():
        param.grad = gradient
    optimizer.step()
    time.sleep(0.15)
    optimizer.synchronize()
    seconds = torch.tensor(optimizer.last_step.seconds["update"])
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def measure(_rank, state_format, rounds):
    mesh = init_device_mesh("cpu", (2,))
    jobs = {name: make(mesh, placement, state_format) for name, placement in PLACEMENTS.items()}
    turns = [{name: update_seconds(*job) for name, job in jobs.items()} for _ in range(1 + rounds)]
    return {name: numpy.array([turn[name] for turn in turns[1:]]) for name in jobs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds, rows = parser.parse_args().rounds, [[name] for name in PLACEMENTS]
    for state_format in ("fp32", "compact"):
        with Daemon() as daemon:
            os.environ["OFFLOADD_ADDRESS"] = daemon.address
            seconds = succeed(2, measure, state_format, rounds)[0]
        for row in rows:
            row += [ms(seconds[row[0]]), figure(seconds[row[0]] / seconds[PLAIN], ".2f")]
    print(table(["The tensors", "fp32, ms", "Over plain", "Compact, ms", "Over plain"], rows))


if __name__ == "__main__":
    main()
