"""Passes small messages between the hosts of a process group, without involving a GPU."""

import contextlib
import datetime
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _internals
from .._errors import Error

_TICK = datetime.timedelta(seconds=0.5)
_WARN_SECONDS = 120.0


class PeerElsewhereError(Exception):
    """Another rank has entered a collective of the script's, so it will not answer."""


def _collectives_begun(group: dist.ProcessGroup) -> int:
    count = 0
    for kind in _internals.device_types(group):
        with contextlib.suppress(RuntimeError):  # This backend does not count.
            count += _internals.collectives_begun(_internals.backend_of(group, torch.device(kind)))
    return count


class _Beacon:
    """Tells the others when this rank has begun a collective of the script's since its last round.

    A rank that waits for this one, and has not begun that collective, would wait for ever.
    """

    def __init__(self, group: dist.ProcessGroup, store: Any) -> None:
        self.rounds = 0  # That this rank has joined.
        self._group, self._store = group, store
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="offloadd-beacon", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        seen = told = None
        with contextlib.suppress(RuntimeError):  # The group or its store has gone.
            while not self._stopped.wait(_TICK.total_seconds()):
                now = self.rounds, _collectives_begun(self._group)
                if now == seen and now != told and now[0] == self.rounds:
                    self._store.set(f"before/{now[0]}", str(now[1]))
                    told = now
                seen = now

    def sees_peer_ahead(self) -> bool:
        key = f"before/{self.rounds - 1}"
        begun = _collectives_begun(self._group)
        return bool(self._store.check([key])) and int(self._store.get(key)) > begun

    def stop(self) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_TICK.total_seconds())


class Exchange:
    """All-gathers on a gloo connection of its own. Making one is collective. Not thread-safe.

    A round that its caller left, by an error or an interrupt, stays open and must be finished
    before the next begins.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._size = group.size()
        store = _internals.c10d.PrefixStore("offloadd/stage3", _internals.store_of(group))
        backend = _internals.backend_of(group, torch.device(_internals.device_types(group)[0]))
        timeout = _internals.timeout_of(backend) or dist.default_pg_timeout
        self._gloo: Any = dist.ProcessGroupGloo(store, group.rank(), self._size, timeout)
        self._beacon = _Beacon(group, store)
        weakref.finalize(self, self._beacon.stop)
        self._open: tuple[Any, list[torch.Tensor]] | None = None

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def begin(self, numbers: Sequence[int]) -> None:
        """All ranks must give equally many."""
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors.
            mine = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            everyone = [torch.empty_like(mine) for _ in range(self._size)]
        self._beacon.rounds += 1
        self._open = self._gloo.allgather([everyone], [mine]), everyone

    def finish(self, doing: Callable[[], str]) -> list[list[int]]:
        """Returns each rank's numbers. It waits no longer than the group's timeout."""
        assert self._open is not None
        (work, everyone), warn_at = self._open, time.monotonic() + _WARN_SECONDS
        while not _has_ended(work):
            if self._beacon.sees_peer_ahead() and not work.is_completed():
                raise PeerElsewhereError
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                told = "offloadd: rank %d still waits for the other ranks, and %s"
                logging.getLogger("offloadd").warning(told, dist.get_rank(), doing())
        self._open = None
        try:
            work.wait()
        except RuntimeError as error:
            raise Error(
                f"another rank did not answer, while this one {doing()}: {error}"
            ) from error
        return [numbers.tolist() for numbers in everyone]

    def run(self, numbers: Sequence[int]) -> list[list[int]]:
        """For a round that all ranks are known to be about to join."""
        self.begin(numbers)
        return self.finish(lambda: "compares its calls with theirs")


def _has_ended(work: Any) -> bool:
    with contextlib.suppress(RuntimeError):  # The tick is over, or the round has failed.
        work.wait(_TICK)
    return bool(work.is_completed())
