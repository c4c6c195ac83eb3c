"""Gathers and reduces large weights of a model that computes on the CPU.

FSDP2 copies a unit into and out of one buffer, and gloo copies that buffer again. On a GPU such
copies cost little, but on a CPU they take longer than the exchange itself. So here each weight is
exchanged by itself, in its own memory.
"""

import ctypes
import mmap
from typing import Any

import torch
import torch.distributed as dist

from .shard import Shard, begin_gather_into, bytes_of
from .team import Team

_ALWAYS_MAPPED_BYTES = 32 << 20  # malloc takes new pages for each request of this size.


class HostCarrier:
    """It has the methods of FsdpCarrier."""

    least_bytes = 1 << 20  # Smaller weights gain more from sharing a collective.

    @classmethod
    def suits(cls, shard: Shard) -> bool:
        is_large = shard.shape.numel() * shard.dtype.itemsize >= cls.least_bytes
        return is_large and shard.device.type == "cpu" and not shard.dtype.is_complex

    def __init__(self, team: Team, shards: list[Shard], reduce_dtype: torch.dtype | None) -> None:
        self.shards, self._team, self._reduce_dtype = shards, team, reduce_dtype
        self._flats: list[torch.Tensor] = []
        self._works: list[Any] = []
        self._errors: list[Exception] = []

    def begin_gather(self) -> None:
        for shard in self.shards[len(self._flats) :]:
            flat = _empty(len(shard.padded) * self._team.size, shard.dtype)
            self._flats.append(flat)
            self._works += begin_gather_into(bytes_of(flat), bytes_of(shard.padded), shard.group)
            shard.after_use()

    def end_gather(self) -> dict[int, torch.Tensor]:
        self.begin_gather()
        flats, works, self._flats, self._works = self._flats, self._works, [], []
        for work in works:
            work.wait()
        return {s.number: s.unflattened(flat) for s, flat in zip(self.shards, flats, strict=True)}

    def reduce(self, chosen: set[int]) -> None:
        """A receiver's error waits, so that this rank still makes all the collectives."""
        for shard in self.shards:
            if shard.number not in chosen:
                continue
            average = self._average(shard)
            if shard.receiver and not self._errors:
                try:
                    shard.receiver(average)
                except Exception as error:
                    self._errors.append(error)

    def _average(self, shard: Shard) -> torch.Tensor:
        """In each round, every rank sends to one other the part that belongs to that other."""
        rank, size, each = self._team.rank, self._team.size, len(shard.padded)
        flat = shard.take_gradient().detach().view(-1)
        parts = [flat[each * owner : each * (owner + 1)] for owner in range(size)]
        sent_dtype = self._reduce_dtype or shard.dtype
        total = None
        for shift in range(1, size):
            to, source = (rank + shift) % size, (rank - shift) % size
            sent, received = parts[to].to(sent_dtype), _empty(len(parts[rank]), sent_dtype)
            counts = (
                [len(received) * (other == source) for other in range(size)],
                [len(sent) * (other == to) for other in range(size)],
            )
            dist.all_to_all_single(received, sent, *counts, group=shard.group)
            wide = torch.promote_types(sent_dtype, torch.float32)
            total = received.to(wide) if total is None else total.add_(received)
        if total is None:
            return flat
        return total.add_(parts[rank].to(sent_dtype)).div_(size).to(shard.dtype)

    def take_error(self) -> Exception | None:
        return self._errors.pop() if self._errors else None

    def end_pass(self) -> None:
        """Each reduction is over when reduce() returns."""


def _empty(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Asks for huge pages, since touching new small ones takes longer than filling them."""
    tensor = torch.empty(count, dtype=dtype, device="cpu")
    if tensor.nbytes >= _ALWAYS_MAPPED_BYTES:
        start = ctypes.c_void_p(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor
