"""Collectives of offloadd's own between some ranks of a group, and the group of a mesh."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _internals
from .._errors import ConfigError, Error
from .._tensors import shards
from . import groups, second_connection
from .second_connection import SecondConnection


def meshes_of(params: Iterable[torch.Tensor]) -> list[Any]:
    return list(dict.fromkeys(p.device_mesh for p in params if shards.is_dtensor(p)))  # type: ignore[attr-defined]


def ranks_of(mesh: Any) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


@functools.cache
def _new_group(ranks: frozenset[int], _world: object) -> dist.ProcessGroup:
    return dist.new_group(sorted(ranks), use_local_synchronization=True)  # type: ignore[return-value]


def group_of(params: Sequence[torch.Tensor]) -> dist.ProcessGroup | None:
    """The ranks that have the parts of these parameters, or None if each is whole. Collective."""
    if rows := next(filter(None, map(shards.rows_of, params)), None):
        return rows.group
    if not (meshes := [m for m in meshes_of(params) if m.get_coordinate() is not None]):
        return None
    largest = max(meshes, key=lambda mesh: mesh.size())
    ranks = ranks_of(largest)
    if not all(ranks_of(mesh) <= ranks for mesh in meshes):
        return groups.default_group()
    if own := [group for group in largest.get_all_groups() if group.size() == len(ranks)]:
        return own[0]  # type: ignore[no-any-return]
    world = groups.default_group()
    return world if len(ranks) == groups.size_of(world) else _new_group(ranks, world)


class Peers:
    """They run on a connection of their own. Making one is collective among its members.

    When a rank dies, a collective can end without an error and bring nothing. So each has a
    witness that shows whether the others have taken part.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        members: Sequence[int],
        device: torch.device,
        on_failure: Callable[[], None],
    ):
        """`members` are ranks of the group, and ascend."""
        self._on_failure = on_failure
        first, carrier = groups.backend_for(group, device)
        if not second_connection.is_possible(first):
            raise ConfigError(f"a mesh needs gloo or NCCL, not {type(first).__name__}")
        timeout = _internals.timeout_of(first) or dist.default_pg_timeout
        self.rank, self.size = members.index(group.rank()), len(members)
        self.connection = SecondConnection(group, first, timeout, carrier, members)
        self._carrier = carrier if self.connection.is_nccl else None

    def gathered(self, mine: torch.Tensor) -> torch.Tensor:
        """A row for each member, on the device of `mine`, which is flat and equally long on all."""
        place = self._carrier or mine.device
        rows = torch.empty(self.size, len(mine) + 1, dtype=mine.dtype, device=place)
        rows[:, -1] = 0
        rows[self.rank, :-1], rows[self.rank, -1] = mine, 1
        gather, as_bytes = _internals.all_gather_of(self.connection.backend), rows.view(torch.uint8)
        self._finish(lambda: gather(as_bytes.view(-1), as_bytes[self.rank]), rows[:, -1])
        return rows[:, :-1].to(mine.device)

    def summed(self, mine: torch.Tensor) -> torch.Tensor:
        flat = torch.cat([mine.reshape(-1), mine.new_ones(1)]).to(self._carrier or mine.device)
        self._finish(lambda: self.connection.backend.allreduce([flat]), flat[-1:])
        return flat[:-1].to(mine.device).view(mine.shape)

    def _finish(self, start: Any, witness: torch.Tensor) -> None:
        try:
            start().wait()
        except RuntimeError as error:
            self._on_failure()
            raise Error(f"a collective failed, so another rank may have died: {error}") from error
        if witness.count_nonzero() != len(witness) or witness.float().sum() != self.size:
            self._on_failure()
            raise Error("a collective brought nothing, so another rank may have died")
