"""Makes all ranks run the same gathers and reductions, whatever paths they take.

Before each collective the hosts tell each other what they want. If they want different things, they
take turns, and each rank lends its rows to the others' gathers and zeros to their reductions. A
rank that has ended a call waits, and goes on serving, until all have. What cannot be reconciled
in that way is an error on every rank, raised before any collective is out of step.
"""

import enum
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from .._errors import ConfigError, Error
from .exchange import Exchange, PeerElsewhereError

_TEXT_BYTES = 256
_RANKS_NAMED = 4
_ALONE = (
    "At stage 3 each rank holds a part of every weight, so all ranks must take part in using one. "
    "To use weights on one rank, have all ranks enter offloadd.zero.GatheredParameters first; to "
    "save them, have all ranks call save_16bit_model() or save_pretrained()"
)


class Target(Protocol):
    """Weights that are gathered, and whose gradients are reduced, in one collective."""

    number: int
    name: str

    def gather(self, in_backward: bool) -> list[torch.Tensor]: ...

    def has_gradients(self) -> list[bool]:
        """For each weight, whether this rank has one that awaits its reduction."""

    def reduce(self, chosen: Sequence[bool]) -> None: ...


class Kind(enum.IntEnum):
    GATHER = 0
    REDUCE = 1
    END_OF_CALL = 2  # Of a module. It waits until no rank wants a collective.
    END_OF_LOOP = 3  # Such as generate(). It also waits for the others' further calls.
    MEETING = 4  # It waits until all ranks are at the same one.


class _Wish(NamedTuple):
    kind: int
    target: int
    detail: int  # A checksum of the gradients at hand, or of the meeting's description.
    in_backward: int
    in_pass: int  # The backward pass accumulates gradients, unlike torch.autograd.grad().
    passes: int
    changes: int

    def rank_of_turn(self) -> tuple[int, int, int]:
        """The earliest in the usual order goes first, so that ranks that are apart join again."""
        return self.in_backward, -self.target if self.in_backward else self.target, self.kind


class Agreement:
    """One for each process group. Making it is collective. Not thread-safe.

    After an error that it raises on all ranks, they are in step again.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        pass_state: Callable[[], tuple[bool, bool]],
        on_pause: Callable[[], None],
    ) -> None:
        """`on_pause` runs, on all ranks alike, when none of them wants a collective."""
        self._rank = group.rank()
        self._exchange = Exchange(group) if group.size() > 1 else None
        self._pass_state, self._on_pause = pass_state, on_pause
        self._targets: weakref.WeakValueDictionary[int, Target] = weakref.WeakValueDictionary()
        self._next_number = self._passes = self._changes = 0
        self._last_change = self._doing = ""
        self._sent: _Wish | None = None
        self.meetings = 0

    def enrol(self, target: Target) -> int:
        """Returns the number by which all ranks know it."""
        self._next_number += 1
        self._targets[self._next_number] = target
        return self._next_number

    def find(self, number: int) -> Target | None:
        return self._targets.get(number)

    def note_change(self, target: Target, what: str, fingerprint: int = 0) -> None:
        """All ranks must make the same changes, in any order, before their next collective."""
        self._changes += zlib.crc32(f"{target.number} {what} {fingerprint}".encode())
        self._last_change = f"{what} {target.name}"

    def count_pass(self) -> None:
        self._passes += 1

    def gather(self, target: Target) -> list[torch.Tensor]:
        if self._exchange is None:
            return target.gather(self._pass_state()[0])
        return self._await(Kind.GATHER, target, f"uses {target.name}")

    def reduce(self, target: Target) -> None:
        if self._exchange is None:
            target.reduce(target.has_gradients())
        else:
            self._await(Kind.REDUCE, target, f"has the gradients of {target.name}")

    def end(self, kind: Kind, name: str) -> None:
        try:
            self._await(kind, None, f"has ended its call of {name}")
        except Error as error:  # A rank that has gone elsewhere, or ended, needs no help.
            if not isinstance(error.__cause__, (PeerElsewhereError, RuntimeError)):
                raise

    def meet(self, doing: str) -> None:
        """Returns once all ranks are here with the same text, which follows the words "rank 0"."""
        self.meetings += 1
        self._await(Kind.MEETING, None, doing)

    def _await(self, kind: Kind, target: Target | None, doing: str) -> list[torch.Tensor]:
        if (exchange := self._exchange) is None:
            self._on_pause()
            return []
        try:
            # A round that was left open counts for this call if it asked for the same.
            if exchange.is_open and self._sent != self._wish(kind, target, doing):
                self._decide(exchange, exchange.finish(lambda: doing), is_awaited=False)
            self._doing = doing
            while True:
                if not exchange.is_open:
                    self._sent = self._wish(kind, target, doing)
                    exchange.begin(self._sent)
                result = self._decide(exchange, exchange.finish(lambda: doing), is_awaited=True)
                if result is not None:
                    return result
        except PeerElsewhereError as cause:
            raise ConfigError(
                f"the ranks differ in their calls: this rank {doing}, while another waits in a "
                f"collective of the script's, such as a barrier. {_ALONE}"
            ) from cause

    def _wish(self, kind: Kind, target: Target | None, doing: str) -> _Wish:
        detail = zlib.crc32(doing.encode()) if kind == Kind.MEETING else 0
        if target and kind == Kind.REDUCE:
            detail = zlib.crc32(bytes(target.has_gradients()))
        number = target.number if target else 0
        return _Wish(kind, number, detail, *self._pass_state(), self._passes, self._changes)

    def _decide(
        self, exchange: Exchange, rows: list[list[int]], is_awaited: bool
    ) -> list[torch.Tensor] | None:
        """Acts on one round, as all ranks do. Returns None if this rank's turn has not come."""
        wishes = [_Wish(*row) for row in rows]
        mine = wishes[self._rank]
        passed = max(wish.passes - wish.in_pass for wish in wishes)
        if any(wish.in_pass and wish.passes <= passed for wish in wishes):
            self._on_pause()
            if is_awaited and mine.in_pass and mine.passes <= passed:
                raise ConfigError(
                    "another rank's backward pass was cut short by an error, so this one is dropped"
                )
            return None
        most = Kind.REDUCE if all(wish.in_pass for wish in wishes) else Kind.GATHER
        if requests := [wish for wish in wishes if wish.kind <= most]:
            chosen = min(requests, key=_Wish.rank_of_turn)
            result = self._perform(exchange, chosen, wishes)
            return result if mine[:2] == chosen[:2] else None
        self._on_pause()
        ends = [wish.kind for wish in wishes if Kind.REDUCE < wish.kind < Kind.MEETING]
        if ends:
            return [] if mine.kind == min(ends) else None
        if any(wish[:3] != mine[:3] for wish in wishes):
            raise ConfigError(
                f"the ranks differ in their calls: {self._compare(exchange, self._doing)}. At "
                "stage 3 all ranks must make the same backward passes, steps, saves and changes. "
                "One rank can change weights inside GatheredParameters, as its modifier_rank"
            )
        self._check_changes(exchange, wishes)
        return []

    def _perform(
        self, exchange: Exchange, chosen: _Wish, wishes: list[_Wish]
    ) -> list[torch.Tensor]:
        self._check_changes(exchange, wishes)
        target = self._targets.get(chosen.target)
        is_unanimous = all(wish[:3] == chosen[:3] for wish in wishes)
        if (not is_unanimous and [0] in exchange.run([target is not None])) or target is None:
            raise ConfigError(
                "the ranks differ in their calls, and one has dropped the weights that another "
                f"needs: {self._compare(exchange, self._doing)}. {_ALONE}"
            )
        if chosen.kind == Kind.GATHER:
            return target.gather(bool(chosen.in_backward))
        at_hand = target.has_gradients()
        if not is_unanimous:
            at_hand = [any(each) for each in zip(*exchange.run(at_hand), strict=True)]
        target.reduce(at_hand)
        return []

    def _check_changes(self, exchange: Exchange, wishes: list[_Wish]) -> None:
        if any(wish.changes != wishes[0].changes for wish in wishes):
            last = f"last {self._last_change}" if self._last_change else "changed nothing"
            raise ConfigError(
                "the ranks have changed or copied weights differently, so their parts no longer "
                f"fit together: {self._compare(exchange, last)}. Make the same change on all "
                "ranks, or make it on one inside offloadd.zero.GatheredParameters(params, "
                "modifier_rank=RANK). A forward pass that changes weights by its own batch, as "
                "Embedding(max_norm=...) does, needs stage 2"
            )

    def _compare(self, exchange: Exchange, text: str) -> str:
        """Sets each rank's text side by side, and puts the ranks in step again. Collective."""
        padded = text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES)
        rows = exchange.run([self._next_number, *padded])
        self._next_number = max(row[0] for row in rows)
        self._passes, self._changes, self._last_change = 0, 0, ""
        self._on_pause()
        texts = [bytes(row[1:]).decode(errors="replace").rstrip() for row in rows]
        distinct = list(dict.fromkeys(texts))[:_RANKS_NAMED]
        if len(distinct) == 1:
            return f"each rank {distinct[0]}"
        return "; ".join(f"rank {texts.index(each)} {each}" for each in distinct)
