"""Eight clients make, train, save, abandon and resume jobs, and the daemon is watched.

usage: soak.py [JOBS [STEPS_EACH]]
"""

import functools
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import offloadd
import torch.distributed as dist
from daemons import wait_until
from forked import succeed
from reference import parameters, randomize_grads
from supervisor import SupervisedDaemon

CLIENTS, WAVES = 8, 5


def client(rank, addresses, folder, jobs, steps):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for job in range(jobs):
        kind = rank + job
        params = parameters((140_000,), (7,))
        options = {
            "storage": "nvme" if kind % 3 == 0 else "ram",
            "address": addresses[kind % 5 == 0],
            "job": f"client {rank}" if kind % 2 else None,
            "process_group": alone(rank),
        }
        optimizer = offloadd.AdamW(params, **options)
        randomize_grads(params)
        for step in range(steps):
            optimizer.step(extra=bytes(step * 500))
        if kind % 4 == 0:
            optimizer.save(folder / str(rank), wait=False)
        if options["job"]:
            optimizer = offloadd.AdamW(params, resume=True, **options)
        assert optimizer.last_step.number == steps
        optimizer.close()


@functools.cache
def alone(rank):
    return [dist.new_group([r]) for r in range(CLIENTS)][rank]


def footprint(daemon):
    wait_until(lambda: daemon.ask("status")["memory_used_bytes"] == 0)
    wait_until(lambda: not daemon.store)
    time.sleep(1.5)  # Connections that have ended are cleared away once a second.
    maps = Path(f"/proc/{daemon.pid}/maps").read_text()
    return {
        "descriptors": len(daemon.descriptors()),
        "shared mappings": maps.count("memfd"),
        "mappings": maps.count("\n"),
        "resident MiB": daemon.status_bytes("VmRSS") >> 20,
    }


def soak(jobs, steps, waves=WAVES):
    with (
        tempfile.TemporaryDirectory() as folder,
        SupervisedDaemon("--nvme-dir", folder, "--listen", "127.0.0.1:0") as daemon,
    ):
        addresses = (daemon.address, "127.0.0.1:" + re.search(r"and port (\d+)", daemon.log)[1])
        for _ in range(waves):
            succeed(CLIENTS, client, addresses, Path(folder), jobs // CLIENTS // waves, steps)
            yield footprint(daemon)


if __name__ == "__main__":
    given = [int(argument) for argument in sys.argv[1:]]
    for wave in soak(*given, *[1000, 20][len(given) :]):
        print(wave, flush=True)
