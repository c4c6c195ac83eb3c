"""Tensors of which each rank holds a part: DTensors, stage 3's parameters and Megatron's.

Other tensors are whole.
"""

import collections
import gc
import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

import torch
import torch.distributed as dist

from .. import _internals
from .._errors import ConfigError
from . import parts, pending


class Removable(Protocol):
    def remove(self) -> None: ...


class Rows(Protocol):
    """What stage 3 keeps for a parameter."""

    part: tuple[int, int]
    on_host: bool
    open_blocks: int  # Of GatheredParameters.

    @property
    def local(self) -> torch.Tensor:
        """Waits for the last step's new values."""

    @property
    def local_device(self) -> torch.device: ...

    def expect_rows(self, arrival: Callable[[], None] | None) -> None:
        """From now on, whatever uses the rows first calls `arrival`."""

    @property
    def group(self) -> dist.ProcessGroup: ...

    def as_dtensor(self) -> torch.Tensor:
        """A DTensor on the meta device that is dealt out in the same way."""

    def subscribe(self, receiver: Callable[[torch.Tensor], None]) -> Removable:
        """Has `receiver` take this rank's elements of each averaged gradient."""

    def meet(self, doing: str) -> None:
        """Serves the other ranks' gathers until all are here with the same text."""


def rows_of(tensor: torch.Tensor) -> Rows | None:
    return getattr(tensor, "offloadd_rows", None)


def is_dtensor(tensor: object) -> bool:
    # Importing it takes a second, and there is no DTensor until someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def declared_part(tensor: torch.Tensor) -> parts.Part | None:
    """Of a plain tensor that a framework has split. Its replicas' gradients are equal."""
    return getattr(tensor, "offloadd_part", None)


def is_sharded(tensor: torch.Tensor) -> bool:
    return rows_of(tensor) is not None or is_dtensor(tensor) or declared_part(tensor) is not None


def is_averaged_in_step(param: Any, ranks: int) -> bool:
    """Whether no mesh or framework averages its gradient over all of the job's `ranks`."""
    return bool(param.device_mesh.size() < ranks) if is_dtensor(param) else not is_sharded(param)


def layout_of(tensor: Any) -> object:
    """It is quick to find, and equal for tensors that are split alike. None for a whole tensor."""
    if rows := rows_of(tensor):
        return rows.part
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else declared_part(tensor)


def shape_of(tensor: torch.Tensor) -> torch.Size:
    """The whole tensor's. At stage 3, a scalar counts as one row."""
    if part := declared_part(tensor):
        return part.shape
    return tensor.shape if tensor.dim() or not rows_of(tensor) else torch.Size([1])


def local(tensor: Any) -> torch.Tensor:
    """What this rank holds: the memory itself."""
    if rows := rows_of(tensor):
        return rows.local.detach()
    if is_dtensor(tensor):
        pending.resolve(tensor)
        return _internals.local_tensor(tensor).detach()
    return tensor.detach()  # type: ignore[no-any-return]


def local_as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    """For the code that brings new weights. Unlike local(), it does not wait for them."""
    if is_dtensor(tensor):
        return _internals.local_tensor(tensor).data
    return local(tensor if rows_of(tensor) else _internals.plainly(getattr, tensor, "data"))


def drop_gathered(params: Collection[torch.Tensor]) -> None:
    """FSDP2 may have kept whole copies, which would not follow a change of these shards."""
    if ours := {id(param) for param in params if is_dtensor(param)}:
        for holder in {group for group, p, _ in _internals.fsdp_shards() if id(p) in ours}:
            holder.reshard()


def local_device(tensor: torch.Tensor) -> torch.device:
    """That of local(), without a wait for new weights."""
    return rows.local_device if (rows := rows_of(tensor)) else tensor.device


def whole(tensor: Any) -> torch.Tensor:
    """Collective for a sharded tensor, whose result is on the device where it is used."""
    if rows_of(tensor):
        return tensor.full_tensor().detach()  # type: ignore[no-any-return]
    tensor = tensor.detach()
    if is_dtensor(tensor):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor  # type: ignore[no-any-return]


def empty_on_host(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """It is dealt out as the tensor is. At stage 3, it is a DTensor."""
    rows = rows_of(tensor)
    return torch.empty_like(rows.as_dtensor() if rows else tensor, dtype=dtype, device="cpu")


def part_of(tensor: torch.Tensor, name: str = "a tensor") -> parts.Part:
    if is_dtensor(tensor):
        return parts.part_of_dtensor(tensor, name)
    shape = shape_of(tensor)
    if (rows := rows_of(tensor)) and (width := math.prod(shape[1:])):
        return parts.Part.of_rows(shape, rows.part[0] // width, rows.part[1] // width)
    return declared_part(tensor) or parts.Part.whole(shape)


def check_apart(named: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Two parameters on the same memory would have two masters, and one would undo the other."""
    spans = []
    for name, tensor in named:
        param = local(tensor)
        reach = 1 + sum(
            (size - 1) * step for size, step in zip(param.shape, param.stride(), strict=True)
        )
        if reach == param.numel() > 0:  # Views with gaps may interleave.
            spans.append((param.data_ptr(), param.data_ptr() + param.nbytes, name))
    for (_, end, first), (start, _, second) in itertools.pairwise(sorted(spans)):
        if start < end:
            raise ConfigError(f"{first!r} and {second!r} share memory: tie them as one Parameter")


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
