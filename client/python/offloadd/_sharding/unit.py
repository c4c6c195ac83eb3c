"""Weights that are gathered together, and whose gradients are reduced together."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .fsdp_carrier import FsdpCarrier
from .host_carrier import HostCarrier
from .shard import Shard
from .team import Team

_Carrier = FsdpCarrier | HostCarrier


class UnitSettings(NamedTuple):
    reduce_dtype: torch.dtype | None  # None stands for that of the weights.
    retained_elements: int  # The most that stay whole from a forward pass to its backward pass.


class Unit:
    """A target of the ranks' agreement, which alone calls gather() and reduce()."""

    def __init__(self, team: Team, name: str, settings: UnitSettings) -> None:
        self.team, self.name, self.settings = team, name, settings
        self.number = team.agreement.enrol(self)
        self.shards: list[Shard] = []
        self.followers: dict[bool, Any] = {}
        self._made: list[_Carrier] = []

    def add(self, shard: Shard) -> None:
        if shard.unit:
            shard.unit.remove(shard)
        self.forget_memory()
        self.shards.append(shard)
        shard.unit = self

    def remove(self, shard: Shard) -> None:
        self.forget_memory()
        self.shards.remove(shard)
        shard.unit = None

    def forget_memory(self) -> None:
        """For when a shard has moved."""
        self.team.prefetcher.drop()
        self._made = []

    def _carriers(self) -> list[_Carrier]:
        if not self._made:
            kinds = collections.defaultdict(list)
            for shard in self.shards:
                kind = HostCarrier if HostCarrier.suits(shard) else FsdpCarrier
                kinds[kind, shard.dtype, shard.device, shard.on_host].append(shard)
            dtype = self.settings.reduce_dtype
            self._made = [key[0](self.team, each, dtype) for key, each in kinds.items()]
        return self._made

    @torch.inference_mode(False)
    def begin_gather(self) -> None:
        for carrier in self._carriers():
            carrier.begin_gather()

    @torch.inference_mode(False)
    def _end_gather(self) -> list[torch.Tensor]:
        wholes = {k: v for carrier in self._carriers() for k, v in carrier.end_gather().items()}
        return [wholes[shard.number] for shard in self.shards]

    def drop_gather(self) -> None:
        self._end_gather()

    def gather(self, in_backward: bool) -> list[torch.Tensor]:
        self.team.prefetcher.before(self, in_backward)
        wholes = self._end_gather()
        self.team.prefetcher.after(self, in_backward)
        return wholes

    def has_gradients(self) -> list[bool]:
        return [shard.gradient is not None and bool(shard.receiver) for shard in self.shards]

    def has_all_gradients(self) -> bool:
        return all(s.gradient is not None for s in self.shards if s.trains and s.receiver)

    def reduce(self, chosen: Sequence[bool]) -> None:
        """A weight that no rank has used gets no gradient, as in PyTorch."""
        numbers = {s.number for s, wanted in zip(self.shards, chosen, strict=True) if wanted}
        carriers = [c for c in self._carriers() if any(s.number in numbers for s in c.shards)]
        for carrier in carriers:
            self.team.at_pass_end(id(carrier), carrier.end_pass)
            carrier.reduce(numbers)
        for error in [carrier.take_error() for carrier in carriers]:
            if error:
                raise error
