"""DeepSpeed's way to have whole weights for a while."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from .. import _internals
from .._errors import ConfigError
from . import graph, tensors
from .attributes import shard_behind
from .shard import Shard, placeholder
from .team import Team


class GatheredParameters:
    """Inside the block the parameters are whole on every rank. All ranks must enter it.

    Args:
        params: a parameter or any iterable of them. Those that are not sharded are left alone.
        modifier_rank: the rank whose values all ranks take at the end. With None, a change is
            kept if all ranks have made it alike, and is an error otherwise.
        fwd_module: accepted for DeepSpeed's sake. Any module may use any weight here.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: torch.nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        del fwd_module
        listed = [params] if isinstance(params, torch.Tensor) or params is None else params
        kinds = (tensors.ShardedParameter, tensors.Gathered)
        found = {shard_behind(p): p for p in listed if enabled and isinstance(p, kinds)}
        self._params = dict(sorted(found.items(), key=lambda item: item[0].number))
        self._modifier = modifier_rank
        self._open: list[contextlib.ExitStack] = []
        teams = {shard.team for shard in found}
        if modifier_rank is not None and not all(
            modifier_rank in dist.get_process_group_ranks(team.group) for team in teams
        ):
            raise ConfigError(
                f"modifier_rank is {modifier_rank!r}, which has no part of the weights"
            )

    @graph.uncompiled
    def __enter__(self) -> None:
        shards = list(self._params)
        units = {s.unit for s in shards if s.unit}
        covered = {unit for unit in units if all(s in self._params for s in unit.shards)}
        with contextlib.ExitStack() as stack:
            stack.enter_context(graph.holding([s for s in shards if s.unit in covered], True))
            stack.enter_context(graph.holding([s for s in shards if s.unit not in covered], False))
            for shard, param in self._params.items():
                stack.enter_context(_exposing(shard, param, self._modifier is None))
            for team in dict.fromkeys(shard.team for shard in shards):
                if self._modifier is not None:
                    own = [shard for shard in shards if shard.team is team]
                    stack.enter_context(_writing(team, own, self._modifier))
            self._open.append(stack.pop_all())

    @graph.uncompiled
    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(*error)


@contextlib.contextmanager
def _exposing(shard: Shard, param: torch.Tensor, keeps_writes: bool) -> Iterator[None]:
    """Puts the values into the object itself, for code that gets past torch's functions."""
    is_users = isinstance(param, tensors.ShardedParameter)
    if is_users:
        _internals.set_data(param, shard.whole)
    shard.open_blocks += 1
    shard.team.open_blocks += 1
    try:
        yield
    finally:
        shard.open_blocks -= 1
        shard.team.open_blocks -= 1
        if keeps_writes:
            shard.keep_own_rows()
        if is_users and not shard.open_blocks and shard.whole is not None:
            _internals.set_data(
                param, placeholder(shard.whole.shape, shard.whole.dtype, shard.device)
            )


@contextlib.contextmanager
def _writing(team: Team, shards: list[Shard], rank: int) -> Iterator[None]:
    """The rank's changes to other weights count too: transformers initializes some in that way."""
    others: list[Shard] = []
    team.writing_blocks.append(others)
    try:
        yield
        forms = [(s.number, s.whole.shape, s.whole.dtype) for s in shards if s.whole is not None]
        team.agreement.meet(
            f"leaves GatheredParameters with modifier_rank={rank} for {shards[0].name} and "
            f"{len(shards) - 1} more, with the checksum {zlib.crc32(repr(forms).encode()):08x}"
        )
        for shard in shards + _changed_besides(team, others, rank):
            shard.broadcast(rank)
    except BaseException:
        for shard in shards + others:
            shard.forget_change()
        raise
    finally:
        team.writing_blocks.pop()
        while others:
            others.pop().release()


def _changed_besides(team: Team, others: list[Shard], rank: int) -> list[Shard]:
    """Those that the rank has changed. All ranks then hold them, and have them in `others`."""
    numbers: list[Any] = [[shard.number for shard in others]]
    if team.size > 1:
        dist.broadcast_object_list(numbers, rank, team.group)
    shards: list[Any] = [team.agreement.find(number) for number in numbers[0]]
    for shard in shards:
        if shard not in others:
            shard.hold(torch.empty(shard.shape, dtype=shard.dtype, device=shard.device))
            others.append(shard)
    return shards
