"""Joining the ranks that a launcher has started."""

import argparse
import datetime
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .. import _internals
from .._errors import ConfigError
from .._ranks import launcher


def own_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    rank = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return torch.device("cuda", max(rank, 0) % torch.cuda.device_count())


def local_rank() -> int:
    tasks = launcher.tasks()
    return tasks.local_rank if tasks else int(os.environ.get("LOCAL_RANK", 0))


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: datetime.timedelta = datetime.timedelta(minutes=30),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts torch.distributed, unless it runs: from the launcher's variables, or as one rank."""
    del verbose, dist_init_required, config
    if dist.is_initialized():
        return
    if init_method is None and world_size != 1:
        launcher.need_meeting_address()
    if auto_mpi_discovery and world_size != 1:
        launcher.set_torch_variables()
    elif world_size < 0 and "WORLD_SIZE" not in os.environ and (tasks := launcher.tasks()):
        raise ConfigError(
            f"{tasks.launcher} started {tasks.size} tasks, and with auto_mpi_discovery=False each "
            "would train alone: give rank and world_size"
        )
    device = own_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = dist_backend or ("nccl" if device.type == "cuda" else "gloo")
    if init_method is None and max(world_size, int(os.environ.get("WORLD_SIZE", 1))) == 1:
        dist.init_process_group(backend, store=_internals.c10d.HashStore(), rank=0, world_size=1)
        return
    if init_method is None and "MASTER_ADDR" not in os.environ:
        raise ConfigError("several ranks need MASTER_ADDR: set it, or launch with torchrun")
    os.environ.setdefault("MASTER_PORT", str(distributed_port))
    dist.init_process_group(backend, init_method, timeout, world_size, rank)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds DeepSpeed's two flags."""
    parser.add_argument("--deepspeed", action="store_true", help="has no effect")
    parser.add_argument("--deepspeed_config", help="the config file, for offloadd.initialize")
    return parser


@dataclass(frozen=True)
class RankGroups:
    """The data-parallel and model-parallel groups of this rank. Together they span all ranks."""

    data: dist.ProcessGroup
    model: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, mpu: Any) -> "RankGroups":
        if mpu is None:
            return cls(_internals.default_group())
        names = ("get_model_parallel_group", "get_tensor_model_parallel_group")
        getter = next((getattr(mpu, name) for name in names if hasattr(mpu, name)), None)
        if getter is None or not hasattr(mpu, "get_data_parallel_group"):
            raise ConfigError("mpu needs get_data_parallel_group and get_model_parallel_group")
        data, model = mpu.get_data_parallel_group(), getter()
        if data.size() * model.size() != dist.get_world_size():
            raise ConfigError(
                f"mpu has {data.size()} data-parallel and {model.size()} model-parallel ranks, "
                f"which do not make up the {dist.get_world_size()} that there are"
            )
        return cls(data, model if model.size() > 1 else None)

    @property
    def stage(self) -> int:
        return self.model.rank() if self.model else 0
