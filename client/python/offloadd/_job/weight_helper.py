"""A thread that does this rank's part of the all-gathers of weights when another rank waits for it.

Without it, a rank that saves the model alone would wait for ever on ranks in a barrier.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from .._errors import Error
from .._ranks.weight_requests import WeightRequests

# How long the script must have asked for no weights before the thread looks at the store, and how
# often it looks while another rank is reading alone.
_IDLE_SECONDS = {"cpu": 0.01, "cuda": 0.1}
_BUSY_SECONDS = 0.001
THREAD_NAME = "offloadd-weights"


class WeightHelper:
    def __init__(
        self, requests: WeightRequests, device: torch.device, wait: Callable[[int, Any], None]
    ) -> None:
        """`wait` takes a tensor's index and a stream."""
        self._requests, self._device, self._wait = requests, device, wait
        self._tensors = 0  # Of the step whose weights are coming back. Zero between such times.
        self._stepped, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def begin(self, tensors: int) -> None:
        self._tensors = tensors
        self._stepped.set()

    def end(self) -> None:
        self._tensors = 0

    def _run(self) -> None:
        stream: Any = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None  # type: ignore[no-untyped-call]
        # The library keeps a failure, and the script's next call reports it.
        with contextlib.suppress(Error):
            while self._stepped.wait() and not self._closing.is_set():
                self._stepped.clear()
                self._watch(None if stream is None else stream.cuda_stream)

    def _watch(self, stream: int | None) -> None:
        idle = pause = _IDLE_SECONDS[self._device.type]
        seen, index = self._requests.begun, 0
        while index < self._tensors and not self._closing.wait(pause):
            if self._stepped.is_set():
                return
            before, seen = seen, self._requests.begun
            if seen != before and pause == idle:
                continue
            wanted, news = self._requests.update()
            while self._requests.begun < wanted and index < self._tensors:
                if self._stepped.is_set():
                    return
                self._wait(index, stream)
                index += 1
            pause = _BUSY_SECONDS if news else min(2 * pause, idle)

    def close(self) -> None:
        self._closing.set()
        self._stepped.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
