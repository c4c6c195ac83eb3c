"""Lets Ctrl-C end a wait in a backward hook on a GPU.

There autograd runs hooks on a thread of its own. The main thread sleeps inside torch meanwhile,
where Python cannot raise KeyboardInterrupt. So the hook takes the signal in its place and raises
it, and autograd passes it on to the main thread.
"""

import contextlib
import faulthandler
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from .. import _internals

_watching = threading.Lock()


def _main_thread_waits_for_this_hook() -> bool:
    main = threading.main_thread()
    frame = sys._current_frames().get(main.ident or 0)  # noqa: SLF001 - It is documented.
    in_backward = frame is not None and frame.f_code.co_name == _internals.BACKWARD_FUNCTION
    return in_backward and threading.current_thread() is not main


@contextlib.contextmanager
def watch() -> Iterator[Callable[[], None]]:
    """Yields a function that raises KeyboardInterrupt if Ctrl-C has been pressed since."""
    is_plain = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not (is_plain and _main_thread_waits_for_this_hook() and _watching.acquire(blocking=False)):
        yield lambda: None
        return
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    pressed = select.poll()
    pressed.register(readable, select.POLLIN)

    def check() -> None:
        if pressed.poll(0):
            raise KeyboardInterrupt

    # The one handler that any thread may install. That it writes a traceback is all that matters.
    faulthandler.register(signal.SIGINT, writable)
    try:
        try:
            yield check
        finally:
            faulthandler.unregister(signal.SIGINT)
        check()
    finally:
        os.close(readable)
        os.close(writable)
        _watching.release()
