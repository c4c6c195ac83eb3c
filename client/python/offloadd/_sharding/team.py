"""What all weights that are sharded over one process group share."""

import collections
import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist

from .. import _internals
from .agreement import Agreement, Kind, Target
from .retained import Retainer

_KEPT = 2  # Targets that stay gathered during a call or a backward pass, for their next use.


class Ahead(Protocol):
    """A target whose gather can be begun before it is asked for."""

    followers: dict[bool, Any]  # What was gathered next the last time, in forward and in backward.

    def begin_gather(self) -> None: ...

    def drop_gather(self) -> None: ...


class _PassEnd:
    """Autograd holds this until it has run it, or until its backward pass has raised."""

    def __init__(self, end: Callable[[], None]) -> None:
        self._end = end

    def __call__(self) -> None:
        self._end()


class Prefetcher:
    """Begins the gather that followed the present one last time.

    It learns only from collectives that have run, so all ranks make the same guesses.
    """

    def __init__(self) -> None:
        self._last: Ahead | None = None
        self._begun: Ahead | None = None

    def before(self, target: Ahead, in_backward: bool) -> None:
        if self._begun is not target:
            self.drop()
        if self._last and self._last is not target:
            self._last.followers[in_backward] = target
        self._last, self._begun = target, None

    def after(self, target: Ahead, in_backward: bool) -> None:
        self._begun = target.followers.pop(in_backward, None)
        if self._begun:
            self._begun.begin_gather()

    def drop(self) -> None:
        begun, self._begun = self._begun, None
        if begun:
            begun.drop_gather()

    def pause(self) -> None:
        self.drop()
        self._last = None


class Team:
    """The ranks of one group, and the state of their current call and backward pass.

    The script and autograd use it in turn, never at once.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.prefetcher, self.retainer = Prefetcher(), Retainer()
        self.agreement = Agreement(group, self._pass_state, self.prefetcher.pause)
        self.open_calls = 0  # Of modules.
        self.fsdp_context: object = None  # Its streams, which all units share.
        self._kept: collections.OrderedDict[int, Callable[[], None]] = collections.OrderedDict()
        self._pass_end: weakref.ref[_PassEnd] | None = None
        self.lent: list[torch.Tensor] = []  # Whole weights whose addresses have been asked for.
        # For each open GatheredParameters with a modifier_rank, the other shards changed in it.
        self.writing_blocks: list[list[Any]] = []
        self.open_blocks = 0  # Of GatheredParameters.
        self._meshes: dict[str, Any] = {}
        self._accumulates = False
        self._unreduced: Target | None = None
        self._at_pass_end: dict[int, Callable[[], None]] = {}

    def mesh(self, device: torch.device) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        if device.type not in self._meshes:
            self._meshes[device.type] = DeviceMesh.from_group(self.group, device.type)
        return self._meshes[device.type]

    def _pass_state(self) -> tuple[bool, bool]:
        running = self._pass_end is not None and self._pass_end() is not None
        return running, running and self._accumulates

    @property
    def in_backward(self) -> bool:
        return self._pass_state()[0]

    def follow_autograd(self) -> None:
        """Notices that a backward pass has begun, or that the last one has raised."""
        if self.in_backward:
            return
        if self._pass_end is not None:
            self._leave_pass()
        if _internals.backward_id() >= 0:
            end = _PassEnd(self._end_pass)
            _internals.after_backward(end)
            self._pass_end = weakref.ref(end)
            if _internals.backward_accumulates():
                self._begin_accumulating()

    def await_readers(self, doing: str = "changes or copies weights") -> None:
        """Comes before a rank changes or copies its own rows, which a slower one may yet gather."""
        self.follow_autograd()
        if not (self.open_calls or self.in_backward or self.open_blocks):
            self.agreement.meet(doing)

    def _begin_accumulating(self) -> None:
        if not self._accumulates:
            self._accumulates = True
            self.agreement.count_pass()

    def at_pass_end(self, key: int, action: Callable[[], None]) -> None:
        """`action` runs once, whether the pass ends or raises."""
        self._at_pass_end[key] = action

    def take_gradient(self, target: Target, store: Callable[[], bool]) -> None:
        """`store` gives the target a gradient, and returns whether it then has them all."""
        self.follow_autograd()
        self._begin_accumulating()
        if self._unreduced is not target:  # The gradients of one call arrive together.
            self._reduce()
        self._unreduced = target
        if store():
            self._reduce()

    def _reduce(self) -> None:
        target, self._unreduced = self._unreduced, None
        if target is None:
            return
        if release := self._kept.pop(target.number, None):
            release()
        if any(target.has_gradients()):
            self.agreement.reduce(target)

    def _end_pass(self) -> None:
        try:
            self._reduce()
            self.release_kept()
            if self._accumulates:
                self.agreement.meet("has ended its backward pass")
            else:
                self.agreement.end(Kind.END_OF_CALL, "torch.autograd.grad")
        finally:
            self._leave_pass()

    def _leave_pass(self) -> None:
        self._pass_end, self._accumulates, self._unreduced = None, False, None
        self.release_kept()
        while self._at_pass_end:
            self._at_pass_end.popitem()[1]()

    def keep(self, target: Target, release: Callable[[], None]) -> None:
        """Delays `release` until other targets have been used, or the call or pass has ended."""
        if earlier := self._kept.pop(target.number, None):
            earlier()
        self._kept[target.number] = release
        while len(self._kept) > _KEPT:
            self._kept.popitem(last=False)[1]()

    def release_kept(self) -> None:
        self.lent.clear()
        while self._kept:
            self._kept.popitem()[1]()


_teams: dict[dist.ProcessGroup, Team] = {}


def team_of(group: dist.ProcessGroup) -> Team:
    """The first call for a group is collective."""
    if group not in _teams:
        for old in list(_teams):
            if not _exists(old):
                del _teams[old]
        _teams[group] = Team(group)
    return _teams[group]


def _exists(group: dist.ProcessGroup) -> bool:
    with contextlib.suppress(ValueError, RuntimeError, KeyError):
        return bool(dist.get_backend(group))
    return False
