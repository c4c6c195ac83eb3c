"""Lets a training loop end at a whole step when a scheduler sends SIGTERM."""

import inspect
import os
import signal
import threading
import traceback
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .. import _internals
from .._errors import ConfigError
from .._library.call_thread import CallThread
from .._ranks import groups

EXIT_STATUS = 128 + signal.SIGTERM  # What a shell reports for a process that the signal ended.


@dataclass(eq=False)
class _Arrival:
    """What the signal handler tells one watch."""

    received: bool = False


_open: list[_Arrival] = []
_previous: Any = signal.SIG_DFL


def _restore() -> None:
    if signal.getsignal(signal.SIGTERM) is _handle:
        signal.signal(signal.SIGTERM, _previous)


def _handle(*_: object) -> None:
    for arrival in _open:
        arrival.received = True
    if not _open:  # The last one was closed on another thread.
        _restore()
        signal.raise_signal(signal.SIGTERM)


def _obey_only_the_parent() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


def _after_fork() -> None:
    """A scheduler signals every process of a job. A DataLoader's worker that died of it would end
    the step that is under way, so it obeys only its parent. Other children behave as ever."""
    if not _open:
        return
    _open.clear()
    _restore()
    forkers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    if "torch.utils.data.dataloader" in forkers:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey_only_the_parent, name="offloadd-sigterm", daemon=True).start()


os.register_at_fork(after_in_child=_after_fork)


class SigtermWatch:
    """Holds SIGTERM back until close(), so that all ranks can save at the same step.

    Args:
        process_group: the ranks that stop together; by default, all.
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        global _previous
        groups.check_group("process_group", process_group)
        if threading.current_thread() is not threading.main_thread():
            raise ConfigError("only the main thread can watch for SIGTERM")
        self._group, self._calls = process_group, CallThread()
        self._arrival, self._reported = _Arrival(), False
        _open.append(self._arrival)
        if (previous := signal.signal(signal.SIGTERM, _handle)) is not _handle:
            _previous = signal.SIG_DFL if previous is None else previous

    def arrived(self) -> bool:
        """Whether any rank has had the signal. Collective: call it right after each step()."""
        # No rank leaves this before all have entered it, so on all it precedes the return of the
        # step's weights, which need not be waited for.
        found, group = self._arrival.received, self._group or groups.default_group()
        if group is not None and group.size() > 1:
            on_host = "cpu" in _internals.device_types(group)
            votes = torch.tensor([found], dtype=torch.int32, device="cpu" if on_host else "cuda")

            def vote() -> bool:
                dist.all_reduce(votes, group=group)
                return bool(votes.item())

            found = self._calls.run(vote)  # So that Ctrl-C ends the wait.
        self._reported |= found
        return found

    def close(self) -> None:
        """Gives SIGTERM its earlier effect, at once if one came that arrived() did not report."""
        if self._arrival not in _open:
            return
        _open.remove(self._arrival)
        self._calls.finish(lambda: None, wait=not self._calls.unsettled)
        if not _open and threading.current_thread() is threading.main_thread():
            _restore()
        if self._arrival.received and not self._reported:
            os.kill(os.getpid(), signal.SIGTERM)

    def __enter__(self) -> "SigtermWatch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
