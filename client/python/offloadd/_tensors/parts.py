"""Which elements of a whole tensor a rank holds."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from .. import _internals
from .._errors import ConfigError

Ranges = tuple[tuple[int, int], ...]  # Each has a begin and an end, and they ascend.


@dataclass(frozen=True)
class Part:
    """The elements whose index in each dimension lies in one of that dimension's ranges."""

    shape: torch.Size  # The whole tensor's.
    ranges: tuple[Ranges, ...]

    @classmethod
    def whole(cls, shape: torch.Size) -> "Part":
        return cls(shape, tuple(((0, size),) for size in shape))

    @classmethod
    def of_rows(cls, shape: torch.Size, first: int, count: int) -> "Part":
        return cls(shape, (((first, first + count),), *cls.whole(shape[1:]).ranges))

    @property
    def local_shape(self) -> torch.Size:
        return torch.Size(sum(end - begin for begin, end in each) for each in self.ranges)

    @property
    def size(self) -> int:
        return self.local_shape.numel()

    @property
    def _cut(self) -> list[int]:
        return [d for d, size in enumerate(self.local_shape) if size != self.shape[d]]

    @property
    def first(self) -> int | None:
        """Where it begins in the flattened tensor, or None if it is not one stretch of that."""
        if not self.size or not self._cut:
            return 0
        last = self._cut[-1]
        if len(self.ranges[last]) > 1 or self.local_shape[:last].numel() > 1:
            return None
        return sum(r[0][0] * math.prod(self.shape[d + 1 :]) for d, r in enumerate(self.ranges))

    def triples(self) -> list[int]:
        """As offload_tensor.part_ranges takes them."""
        return [n for d in self._cut for each in self.ranges[d] for n in (d, *each)]

    def _indices(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        lists = [torch.cat([torch.arange(*r, device=device) for r in each]) for each in self.ranges]
        return torch.meshgrid(lists, indexing="ij")

    def taken_from(self, whole: torch.Tensor) -> torch.Tensor:
        """Its elements, flat."""
        if (first := self.first) is not None:
            return whole.reshape(-1).narrow(0, first, self.size)
        return whole[self._indices(whole.device)].view(-1)

    def put_into(self, whole: torch.Tensor, values: torch.Tensor) -> None:
        """`whole` is contiguous."""
        if self.first is not None:
            self.taken_from(whole).copy_(values.view(-1))
        else:
            whole[self._indices(whole.device)] = values.view(self.local_shape)


def _ranges_of(indices: torch.Tensor) -> Ranges:
    breaks = (indices.diff() != 1).nonzero().view(-1) + 1
    return tuple((int(r[0]), int(r[-1]) + 1) for r in indices.tensor_split(breaks) if len(r))


def check_placements(dtensor: Any, name: str) -> None:
    if dtensor.device_mesh.get_coordinate() is None:
        raise ConfigError(f"{name!r} is a DTensor on a mesh that this rank is not in: leave it out")
    for placement in dtensor.placements:
        if not placement.is_replicate() and not _internals.is_shard(placement):
            raise ConfigError(
                f"{name!r} is a DTensor placed as {dtensor.placements}, and offloadd takes only "
                "Shard, strided shards and Replicate: redistribute it before it becomes a parameter"
            )


def part_of_dtensor(dtensor: Any, name: str) -> Part:
    """Each placement cuts what the ones before it have left.

    FSDP2, though, always cuts last. The placements that it declares say so in most cases, but not
    over a strided shard. There they describe other elements than the model computes with.
    """
    check_placements(dtensor, name)
    mesh = dtensor.device_mesh
    cuts = [
        (placement.dim, getattr(placement, "split_factor", 1), mesh.size(d), mesh.get_local_rank(d))
        for d, placement in enumerate(dtensor.placements)
        if not placement.is_replicate()
    ]
    is_in_doubt = any(dim == cuts[0][0] and factor > 1 for dim, factor, _, _ in cuts[1:])
    if is_in_doubt and _internals.is_cut_by_fsdp(dtensor):
        cuts = [*cuts[1:], (cuts[0][0], 1, *cuts[0][2:])]
    indices = [torch.arange(size, device="cpu") for size in dtensor.shape]
    for dim, factor, ranks, rank in cuts:
        groups = [_chunk(indices[dim], factor, number) for number in range(factor)]
        indices[dim] = torch.cat([_chunk(group, ranks, rank) for group in groups])
    part = Part(dtensor.shape, tuple(map(_ranges_of, indices)))
    held = _internals.local_tensor(dtensor)
    if held.shape != part.local_shape and (held.numel() or part.size):
        raise ConfigError(
            f"{name!r} has the local shape {list(held.shape)}, but its placements "
            f"{dtensor.placements} give this rank {list(part.local_shape)}"
        )
    return part


def _chunk(indices: torch.Tensor, count: int, number: int) -> torch.Tensor:
    each = -(-len(indices) // count)
    return indices[each * number : each * (number + 1)]
