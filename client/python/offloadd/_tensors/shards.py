"""DTensors, of which each rank holds some rows, as FSDP2 makes them. Other tensors are whole."""

import collections
import gc
import math
import sys
from typing import Any

import torch
import torch.distributed as dist

from .. import _internals
from .._errors import ConfigError


def is_sharded(tensor: torch.Tensor) -> bool:
    # Importing it takes a second, and there is no DTensor until someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """What this rank holds: the memory itself."""
    return (_internals.local_tensor(tensor) if is_sharded(tensor) else tensor).detach()


def whole(tensor: Any) -> torch.Tensor:
    """Collective for a DTensor, whose result is on its mesh's device."""
    tensor = tensor.detach()
    if is_sharded(tensor):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor  # type: ignore[no-any-return]


def group_of(tensor: Any) -> dist.ProcessGroup:
    return tensor.device_mesh.get_group()  # type: ignore[no-any-return]


def part_of(tensor: Any, name: str = "a tensor") -> tuple[int, int]:
    """The first of this rank's elements in the flattened tensor, and how many they are."""
    if not is_sharded(tensor):
        return 0, tensor.numel()
    mesh, placement = tensor.device_mesh, tensor.placements[0]
    if mesh.ndim != 1 or type(placement).__name__ != "Shard" or placement.dim != 0:
        raise ConfigError(
            f"{name!r} is a DTensor placed as {tensor.placements}; offloadd takes Shard(0) on a "
            "mesh of one dimension, which is fully_shard's default"
        )
    each = -(-tensor.shape[0] // mesh.size()) * math.prod(tensor.shape[1:])
    return min(each * mesh.get_local_rank(), tensor.numel()), _internals.local_tensor(
        tensor
    ).numel()


def _looks_replaced(params: list[torch.Tensor]) -> bool:
    """Older torch leaves no mark on a parameter that it has replaced. But shards of the same shapes
    exist, and no module has the parameter under their names."""
    names = collections.defaultdict(set)
    for shape, name in _internals.fsdp_shard_names():
        names[shape].add(name)
    if not params or any(is_sharded(param) or param.shape not in names for param in params):
        return False
    first = params[0]
    holders = [holder for holder in gc.get_referrers(first) if isinstance(holder, dict)]
    return not any(dict.get(h, name) is first for h in holders for name in names[first.shape])


def check_not_replaced(params: list[torch.Tensor]) -> None:
    """For a step that has no gradients."""
    marks = torch.__version__ >= "2.16.0.dev"
    if any(map(_internals.is_marked_as_replaced, params)) or (
        not marks and _looks_replaced(params)
    ):
        raise ConfigError(
            "fully_shard has replaced this optimizer's parameters, so they get no gradients: make "
            "the optimizer after sharding the model"
        )


def reshard(model: torch.nn.Module) -> list[Any]:
    """Puts FSDP2's shards back in the place of gathered copies. Returns its modules."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    units = [part for part in model.modules() if fsdp and isinstance(part, fsdp.FSDPModule)]
    for unit in units:
        unit.reshard()
    return units
