"""Ranks of a mesh that hold the same part of a tensor, and split its state between them."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .._errors import Error
from .._ranks import groups
from .._ranks.peers import Peers, meshes_of
from .._ranks.weight_requests import WeightRequests
from .._tensors.parts import Part
from .binding import Binding, Share
from .handle import Handle

_MESSAGE_ELEMENTS = 1 << 23  # Of one all-gather, over all its ranks.


def _digest(part: Part) -> int:
    text = repr((tuple(part.shape), part.ranges)).encode()
    return int.from_bytes(hashlib.sha256(text).digest()[:7], "little") + 1 if part.size else 0


@dataclass(frozen=True)
class _Stretch:
    """The same columns of a flat tensor that is seen as a row for each replica."""

    flat: torch.Tensor
    each: int
    first: int
    count: int

    def of(self, rank: int) -> torch.Tensor:
        """The last rows may be short or empty."""
        begin = rank * self.each + self.first
        return self.flat[begin : begin + self.count]


def _messages(flats: Sequence[torch.Tensor], ranks: int) -> Iterator[list[_Stretch]]:
    most = _MESSAGE_ELEMENTS // ranks
    message: list[_Stretch] = []
    room = most
    for flat in flats:
        each = Share.each(len(flat), ranks)
        for first in range(0, each, most):
            stretch = _Stretch(flat, each, first, min(most, each - first))
            if stretch.count > room:
                yield message
                message, room = [], most
            message.append(stretch)
            room -= stretch.count
    yield message


def _exchange(peers: Peers, flats: Sequence[torch.Tensor]) -> None:
    """Each rank has its own share of these, which have one dtype. It gets the other shares."""
    for message in _messages(flats, peers.size):
        counts = [stretch.count for stretch in message]
        mine = flats[0].new_zeros(sum(counts))
        for stretch, room in zip(message, torch.split(mine, counts), strict=True):
            room[: len(stretch.of(peers.rank))] = stretch.of(peers.rank)
        for rank, row in enumerate(peers.gathered(mine)):
            for stretch, values in zip(message, row.split(counts), strict=True):
                stretch.of(rank).copy_(values[: len(stretch.of(rank))])


class Replicas:
    """Making one is collective, as are its methods. It is used on the call thread."""

    def __init__(self, group: dist.ProcessGroup, handle: Handle) -> None:
        self._group, self._handle = group, handle
        self._peers: dict[tuple[int, ...], Peers] = {}
        self.everyone = self.peers(tuple(range(groups.size_of(group))))
        self.is_copied: list[bool] = []  # By index: whether the tensor has replicas on any rank.
        self._lock = threading.Lock()

    def peers(self, members: tuple[int, ...]) -> Peers:
        if members not in self._peers:
            self._peers[members] = Peers(
                self._group, members, self._handle.device, self._handle.note_lost_rank
            )
        return self._peers[members]

    def requests(self, params: Iterable[torch.Tensor]) -> WeightRequests:
        used = [group for mesh in meshes_of(params) for group in mesh.get_all_groups()]
        connection = self.everyone.connection
        return WeightRequests(connection.store, [self._group, *used], connection.is_nccl)

    def divide(self, parts: Sequence[Part] | None, first_index: int) -> list[Share]:
        """With None, this rank has failed. The library then reports that, or that ranks differ."""
        count = torch.tensor([-1 if parts is None else len(parts)], device="cpu")
        if (self.everyone.gathered(count) != count).any() or not parts:
            return [Share(part) for part in parts or ()]
        digests = torch.tensor([_digest(part) for part in parts], device="cpu")
        shares, rank = [], self.everyone.rank
        del self.is_copied[first_index:]
        for part, theirs in zip(parts, self.everyone.gathered(digests).T, strict=True):
            members = tuple((theirs == theirs[rank]).nonzero().view(-1).tolist())
            if part.size and len(members) > 1:
                shares.append(Share(part, members, self.peers(members).rank))
            else:
                shares.append(Share(part))
            self.is_copied.append(len(theirs[theirs != 0].unique()) < int(theirs.count_nonzero()))
        return shares

    def complete(self, bindings: Sequence[Binding], flat_of: Callable[..., torch.Tensor]) -> None:
        """Fills in the other replicas' shares of a flat tensor for each binding. For any thread."""
        flats: dict[tuple[tuple[int, ...], torch.dtype], list[torch.Tensor]] = {}
        for binding in bindings:
            if binding.share and binding.share.replicas:
                flat = flat_of(binding)
                flats.setdefault((binding.share.replicas, flat.dtype), []).append(flat)
        with self._lock, torch.inference_mode(False), torch.no_grad():
            for (members, _), own in flats.items():  # All ranks take these in one order.
                _exchange(self._peers[members], own)

    def whole(self, share: Share, local: torch.Tensor) -> torch.Tensor:
        """Of fp32 values on the host. Only one replica adds its bits, so the sum is exact."""
        values = torch.zeros(share.part.shape, dtype=torch.float32, device="cpu")
        if share.replica == 0:
            share.part.put_into(values, local)
        return self.everyone.summed(values.view(torch.int32)).view(torch.float32)

    def close(self) -> None:
        while self._peers:
            self._peers.popitem()[1].connection.close(self._handle.healthy)


class WeightGather:
    """Gathers a step's new weights among their replicas, in rounds that all ranks share.

    Any thread may use it. `arrive` waits until this rank's own share of a tensor is in place.
    """

    def __init__(
        self,
        replicas: Replicas,
        bindings: Sequence[Binding],
        begin_round: Callable[[], None],
        end_round: Callable[[], None],
    ) -> None:
        self._replicas, self._begin_round, self._end_round = replicas, begin_round, end_round
        self._rounds: list[list[Binding]] = []
        self._lock = threading.Lock()
        self._failure: Error | None = None
        elements = _MESSAGE_ELEMENTS
        for binding in bindings:  # A round spans few weights, so that the first does not wait long.
            if replicas.is_copied[binding.index]:
                if elements >= _MESSAGE_ELEMENTS:
                    self._rounds.append([])
                    elements = 0
                self._rounds[-1].append(binding)
            elements += binding.spec.shape.numel() // replicas.everyone.size
        self._rounds.reverse()

    def is_due(self, index: int) -> bool:
        return any(first[0].index <= index for first in self._rounds[-1:])

    def through(self, index: int, arrive: Callable[[Binding], None]) -> None:
        with self._lock:
            while self.is_due(index):
                if self._failure:
                    raise self._failure
                for binding in self._rounds[-1]:
                    arrive(binding)
                self._begin_round()
                try:
                    self._replicas.complete(self._rounds[-1], Binding.flat_weights)
                except Error as error:
                    self._failure = error
                    raise
                self._end_round()
                self._rounds.pop()
