"""Runs ranks in forked processes, which start in milliseconds where torchrun's take seconds."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

# Its server imports torch once and runs nothing, so its children inherit no threads.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *("offloadd._engine.initialize", "torch.distributed.fsdp", "offloadd.hf", "peft"),
        *("torch._dynamo", "torch.utils.tensorboard", "pytest"),
    ]
)


def join(rank, size, device, timeout, store=None):
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < size:
            # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
            os.environ.update(NCCL_HOSTID=f"{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    backend = "nccl" if device == "cuda" else "gloo"
    patience = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)


def _main(function, rank, size, folder, timeout, environment, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ.update(RANK=f"{rank}", LOCAL_RANK=f"{rank}", WORLD_SIZE=f"{size}")
    os.environ.update(LOCAL_WORLD_SIZE=f"{size}", TEST_FOLDER=folder)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = os.environ.get("TEST_DEVICE", "cpu")
    join(rank, size, device, timeout, dist.FileStore(f"{folder}/store", size))
    try:
        result = function(rank, *arguments)
    except (Exception, pytest.fail.Exception) as error:
        traceback.print_exc()
        result = error if isinstance(error, Exception) else AssertionError(str(error))
    torch.save(result, f"{folder}/{rank}.part")
    os.rename(f"{folder}/{rank}.part", f"{folder}/{rank}")
    sys.stdout.flush()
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
    ranks = Ranks(size, function, *arguments)
    results = ranks.results(3600)
    for result in results:
        if isinstance(result, Exception):
            raise result
    assert [process.exitcode for process in ranks.processes] == [0] * size
    return results
