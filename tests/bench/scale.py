"""How time and the daemon's memory grow with the number of tensors and of parameters."""

import gc
import statistics
import time

import offloadd
import torch
from daemons import Daemon


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure(tensors, each):
    params = [torch.nn.Parameter(torch.ones(each, dtype=torch.bfloat16)) for _ in range(tensors)]
    gradient = params[0].detach().clone()
    for param in params:
        param.grad = gradient
    with Daemon() as daemon:
        idle, held = daemon.status_bytes("VmHWM"), []

        def start():
            held.append(offloadd.AdamW(params, job="j", resume=True, address=daemon.address))

        opening = seconds(start)
        step = statistics.median(seconds(held[0].step) for _ in range(3))
        memory = daemon.status_bytes("VmHWM") - idle
        held.clear()
        gc.collect()
        attaching = seconds(start)
        held[0].close()
    print(
        f"{tensors:8} {tensors * each:14,} {opening:8.2f} {step:8.3f} "
        f"{attaching:8.2f} {memory / 2**20:10.1f}",
        flush=True,
    )


if __name__ == "__main__":
    offloadd.AdamW([torch.nn.Parameter(torch.ones(1))]).close()  # The first optimizer imports much.
    print(" tensors     parameters   open s   step s attach s daemon MiB")
    for tensors in (1000, 10_000, 50_000, 500_000):
        measure(tensors, 64)
    for tensors in (30, 100, 300):
        measure(tensors, 4_000_000)
