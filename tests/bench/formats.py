"""The memory, speed and error of the state formats, beside fp32 in the same run."""

import os
import tempfile

import offloadd
import torch
from daemons import Daemon
from peers import EVEN, figure, listed, ms, table
from workers import interleave, native

FORMATS = ("fp32", "bf16", "compact")
RAM_ROUNDS, NVME_ROUNDS, STEPS = 101, 15, 1000


def sizes(daemon, storage):
    """For each format, its bytes for each parameter, in RAM or on NVMe."""
    found = {}
    for name in FORMATS:
        params = [torch.nn.Parameter(torch.zeros(size, dtype=torch.bfloat16)) for size in EVEN]
        optimizer = offloadd.AdamW(params, state_format=name, storage=storage)
        (shard,) = daemon.ask("jobs")["jobs"][0]["shards"]
        found[name] = int(shard["memory_bytes" if storage == "ram" else "nvme_bytes"]) / sum(EVEN)
        optimizer.close()
    return found


def update_times(rounds, **options):
    workers = {
        n: native("update", tensors=listed(EVEN), limit=0, format=i, **options)
        for i, n in enumerate(FORMATS)
    }
    return {name: each["update"] for name, each in interleave(rounds, **workers).items()}


def errors():
    """Of the weights' change, against torch's AdamW in fp32.

    The rows' gradients span seven decades. A fifth of the rows is used in one step of 50, and one
    element in 1,000 is a hundred times as large. A tenth of each gradient is a steady drift.
    """
    draw = torch.Generator().manual_seed(0)
    start = (0.02 * torch.randn(280, 256, generator=draw)).bfloat16()
    decades, drift = (
        torch.logspace(-7, 0, 280)[:, None],
        0.1 * torch.randn(start.shape, generator=draw),
    )
    reference = torch.nn.Parameter(start.float())
    params = {name: torch.nn.Parameter(start.clone()) for name in FORMATS}
    theirs = torch.optim.AdamW([reference], lr=2e-5)
    ours = {name: offloadd.AdamW([p], lr=2e-5, state_format=name) for name, p in params.items()}
    for _ in range(STEPS):
        gradient = (torch.randn(start.shape, generator=draw) + drift) * decades
        gradient[torch.rand(start.shape, generator=draw) < 1e-3] *= 100
        gradient[::5] *= torch.rand(56, 1, generator=draw) < 0.02
        reference.grad = gradient.bfloat16().float()
        theirs.step()
        for name, optimizer in ours.items():
            params[name].grad = gradient.bfloat16()
            optimizer.step()
    change = (reference.detach() - start).norm()
    return {
        n: float((ours[n].read(p, "master") - reference.detach()).norm() / change)
        for n, p in params.items()
    }


def main():
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        Daemon("--nvme-dir", folder) as daemon,
    ):
        os.environ["OFFLOADD_ADDRESS"] = daemon.address
        spaces, error = [sizes(daemon, storage) for storage in ("ram", "nvme")], errors()
        speeds = [update_times(RAM_ROUNDS), update_times(NVME_ROUNDS, nvme=folder)]
    rows = [[f'`"{name}"`'] for name in FORMATS]
    for row, name in zip(rows, FORMATS, strict=True):
        for space, seconds in zip(spaces, speeds, strict=True):
            row += [
                f"{space[name]:.2f}",
                ms(seconds[name]),
                figure(seconds[name] / seconds["fp32"], ".2f"),
            ]
        row.append(f"{error[name]:.2g}")
    times = ["Update, ms", "Over fp32's"]
    print(table(["Format", "Bytes in RAM", *times, "Bytes on NVMe", *times, "Error"], rows))


if __name__ == "__main__":
    main()
