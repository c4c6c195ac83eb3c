"""Saving, loading and attaching, beside torch.save and torch.load of the same state.

usage: checkpoint.py [PARAMETERS / 2^20 [FOLDER]]
"""

import collections
import gc
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import offloadd
import torch
from daemons import Daemon

LAYERS, ROUNDS = 32, 7


def timed(times, name, function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    times[name].append(time.perf_counter() - start)
    return result


def sync(path, forget):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        if forget:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(times, folder, state, optimizer):
    theirs = folder / "torch.pt"
    theirs.unlink(missing_ok=True)
    timed(times, "torch.save", torch.save, state, theirs)
    timed(times, "an fsync after it", sync, theirs, False)
    timed(times, "torch.load, cached", torch.load, theirs)
    sync(theirs, True)
    timed(times, "torch.load, from disk", torch.load, theirs)
    timed(times, "step()", optimizer.step)
    future = timed(times, "save(wait=False)", optimizer.save, folder / "ours", wait=False)
    timed(times, "step() at once after it", optimizer.step)
    future.result()
    timed(times, "save(), durable", optimizer.save, folder / "ours")
    timed(times, "load(), from disk", optimizer.load, folder / "ours")


def main(mebi=128, parent="/var/tmp"):
    count = (int(mebi) << 20) // LAYERS
    params = [torch.nn.Parameter(torch.randn(count).bfloat16()) for _ in range(LAYERS)]
    for param in params:
        param.grad = param.detach().clone()
    times = collections.defaultdict(list)
    with Daemon() as daemon, tempfile.TemporaryDirectory(dir=parent) as folder:
        options = {"job": "bench", "resume": True, "address": daemon.address}
        optimizer = offloadd.AdamW(params, **options)
        optimizer.step()
        state = optimizer.state_dict()
        for _ in range(1 + ROUNDS):
            one_round(times, Path(folder), state, optimizer)
            del optimizer
            gc.collect()
            optimizer = timed(times, "attach", offloadd.AdamW, params, **options)
        optimizer.close()
    print(f"{count * LAYERS:,} bf16 parameters; medians (range) of {ROUNDS} rounds")
    for name, (_, *seconds) in times.items():
        ms = [1e3 * value for value in seconds]
        print(f"{name:26} {statistics.median(ms):8.1f} ms ({min(ms):.1f} to {max(ms):.1f})")
    for ours, theirs in (
        ("save(wait=False)", "torch.save"),
        ("attach", "torch.load, cached"),
        ("attach", "torch.load, from disk"),
    ):
        shares = [a / b for a, b in zip(times[ours][1:], times[theirs][1:], strict=True)]
        spread = f"{min(shares):.1%} to {max(shares):.1%}"
        print(f"{ours} / {theirs}: {statistics.median(shares):.1%} ({spread})")


if __name__ == "__main__":
    main(*sys.argv[1:])
