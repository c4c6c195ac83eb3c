"""Runs ranks in forked processes, which start in milliseconds where torchrun's take seconds."""

import datetime
import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist

# Its server imports torch once and runs nothing, so its children inherit no threads.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["offloadd._data_parallel", "torch._dynamo", "pytest"])


def _main(function, rank, size, folder, timeout, environment, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=timeout)
    )
    try:
        result = function(rank, *arguments)
    except Exception as error:
        result = error
    torch.save(result, f"{folder}/{rank}.part")
    os.rename(f"{folder}/{rank}.part", f"{folder}/{rank}")
    os._exit(0)


class Ranks:
    """Calls `function(rank, *arguments)` on each."""

    def __init__(self, size, function, *arguments, timeout=60):
        self._folder = tempfile.TemporaryDirectory()
        self.processes = [
            CONTEXT.Process(
                target=_main,
                args=(
                    function,
                    rank,
                    size,
                    self._folder.name,
                    timeout,
                    dict(os.environ),
                    arguments,
                ),
            )
            for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    def results(self, seconds=120):
        """What each returned or raised, or None if it was killed. Any still running is killed."""
        for process in self.processes:
            process.join(seconds)
        for process in self.processes:
            process.kill()
            process.join()
        paths = [f"{self._folder.name}/{rank}" for rank in range(len(self.processes))]
        found = [torch.load(p, weights_only=False) if os.path.exists(p) else None for p in paths]
        self._folder.cleanup()
        return found


def succeed(size, function, *arguments):
    results = Ranks(size, function, *arguments).results()
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
