"""Runs each of an optimizer's calls to its end, whatever interrupts the caller.

Python raises KeyboardInterrupt, and runs signal handlers, only on the main thread and only between
bytecodes. There a call into the library would ignore Ctrl-C for as long as it waits, a ctypes
callback would swallow it, and it could land between a commit and the Python state that follows from
it. So such work runs on a thread of its own while the caller only waits. Handing a call over is its
commit point: from then on it happens, or is refused, as a whole.
"""

import contextlib
import ctypes
import logging
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from .. import _internals
from .._tensors import pending
from . import autograd_signals

T = TypeVar("T")

_TICK_SECONDS = 0.2  # A signal that the kernel gives to another thread does not end a sleep.
_GRACE_SECONDS = 0.75  # An interrupted caller waits this long, in which most calls end.
_LEAVE_SECONDS = 2.0  # A cancelled call that takes longer is stuck in torch's collective.
_YIELDING = 2  # A bit of CallThread.abandoned, beside the 1 of an interrupt.
_caller = threading.local()
_log = logging.getLogger("offloadd")


def in_backward() -> bool:
    """Whether this thread, or the caller that it works for, is inside a backward pass."""
    return getattr(_caller, "in_backward", False) or _internals.backward_id() >= 0


def _current_streams() -> list[Any]:
    """The current device's comes last. Choosing a device that is not in use would cost memory."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    current = torch.cuda.current_device()
    devices = sorted(range(torch.cuda.device_count()), key=lambda index: index == current)
    return [torch.cuda.current_stream(i) for i in devices if _internals.has_cuda_context(i)]


class _Call:
    """A function, the thread-local modes of torch that its caller had, and its outcome."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function: Callable[[], Any] | None = function
        self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._streams, self._in_backward = _current_streams(), in_backward()
        self._outcome: list[Any] = []
        self._running = threading.Lock()
        self._running.acquire()
        self.failed = self.over = self.abandoned = False

    def perform(self) -> None:
        _caller.in_backward = self._in_backward
        try:
            for stream in self._streams:
                torch.cuda.set_stream(stream)
            with torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad):
                self._outcome.append(self._function and self._function())
        except BaseException as error:
            self._outcome.append(error)
            self.failed = True
            if self.abandoned:
                _log.warning("offloadd: the call that was interrupted has failed: %s", error)
        # Before the caller goes on, so that dropping an optimizer frees its job there and then.
        self._function = None
        self.over = True
        self._running.release()

    def wait(self, seconds: float) -> bool:
        return self.over or self._running.acquire(timeout=seconds)

    def result(self) -> Any:
        if self.failed:
            raise self._outcome.pop()
        return self._outcome.pop()


def _serve(calls: "queue.SimpleQueue[_Call | None]", abandoned: ctypes.c_int) -> None:
    pending.exempt_this_thread()
    while call := calls.get():
        abandoned.value = 0
        if call.abandoned:
            abandoned.value = 1
        call.perform()
        del call


class CallThread:
    """Calls run one at a time. A caller has at most one waiting, so the queue is short."""

    def __init__(self) -> None:
        # The library reads these two flags.
        self.cancelled, self.abandoned = ctypes.c_int(), ctypes.c_int()
        # The tensors that a call may write. If one outlasts its caller, their use waits for it.
        self.written: Callable[[], Iterable[torch.Tensor]] = tuple
        self.unsettled = False  # A call may be running that nobody waits for.
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._held: list[torch.Tensor] = []
        self._owner: int | None = os.getpid()
        self._thread = threading.Thread(
            target=_serve, args=(self._calls, self.abandoned), name="offloadd-calls", daemon=True
        )
        self._thread.start()

    def _runs_here(self) -> bool:
        """On the thread itself, once it has stopped, and in a forked child, which lacks it."""
        return threading.get_ident() == self._thread.ident or os.getpid() != self._owner

    def run(self, function: Callable[[], T]) -> T:
        if self._runs_here():
            return function()
        self.settle()
        return self._hand_over(_Call(function))  # type: ignore[no-any-return]

    def settle(self) -> None:
        """Waits for a call whose caller was interrupted."""
        if self.unsettled and not self._runs_here():
            self._hand_over(_Call(lambda: None))

    def _hand_over(self, call: _Call) -> Any:
        self.unsettled = True
        try:
            self._calls.put(call)
            if not call.wait(_TICK_SECONDS):
                with autograd_signals.watch() as check:
                    while not call.wait(_TICK_SECONDS):
                        check()
        except BaseException:
            self._abandon(call)
            raise
        self._release()
        return call.result()

    def _abandon(self, call: _Call) -> None:
        call.abandoned = True
        self.abandoned.value = 1
        # The call may never have reached the queue, and this one follows it if it has.
        self._calls.put(marker := _Call(lambda: None))
        try:
            marker.wait(_GRACE_SECONDS)
        finally:
            if marker.over:
                self._release()
            else:
                self._held = [*self.written()]
                pending.hold(self._held, self.settle)

    def _release(self) -> None:
        if self._held:
            pending.release(self._held)
            self._held = []
        self.unsettled = False

    @contextlib.contextmanager
    def yielding(self) -> Iterator[None]:
        """For a part of the running call that should give way as an interrupted call does."""
        self.abandoned.value |= _YIELDING
        try:
            yield
        finally:
            self.abandoned.value &= ~_YIELDING

    def cancel(self) -> None:
        """Ends the library's waits for good. A named job stays in the daemon at a whole step."""
        self.cancelled.value = 1

    def finish(self, last: Callable[[], None], wait: bool = True) -> None:
        """Runs a last call and stops the thread. An interrupt cancels what is running."""
        if self._runs_here():
            self._stop()
            last()
            return
        call = _Call(last)
        try:
            self._calls.put(call)
            while wait and not self.cancelled and not call.wait(_TICK_SECONDS):
                pass
        except BaseException:
            self.cancel()
            raise
        finally:
            call.wait(_LEAVE_SECONDS if wait else 0)
            self._stop()
        if call.over:
            self._thread.join(_LEAVE_SECONDS)  # Or its frame would keep torch alive at exit.
            call.result()

    def _stop(self) -> None:
        """Later calls run on their caller's thread, and find the job closed."""
        self._owner = None
        self._calls.put(None)
        self._release()
