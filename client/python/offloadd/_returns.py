"""Hands a step's new weights to their parameters: at once, or at the first use of each."""

import collections
import contextlib
import functools
import threading
from typing import TYPE_CHECKING, Any

import torch

from . import _pending
from ._binding import Binding
from ._errors import Error

if TYPE_CHECKING:
    from ._job import Job

# How long a rank may leave returning weights untouched before a thread takes them in. NCCL wants
# its collectives in the trainer's order wherever that is possible, so a GPU is given longer.
_IDLE_SECONDS = {"cpu": 0.01, "cuda": 0.1}


class Returns:
    def __init__(self, job: "Job") -> None:
        self._job = job
        self._returning = False  # Weights of the last step may not be in place.
        self._activity = 0
        self._deferred: dict[int, Binding] = {}  # By index.
        self._guarded: list[torch.nn.Module] = []
        self._stepped, self._closing = threading.Event(), threading.Event()
        self._helper: threading.Thread | None = None

    def start_helper(self) -> None:
        self._helper = threading.Thread(target=self._help, name="offloadd", daemon=True)
        self._helper.start()

    def begin(self, model: torch.nn.Module | None) -> None:
        """Call after a commit. With a model, the weights are deferred."""
        self._activity += 1
        self._returning = True
        if model is None:
            self.synchronize()
            for binding in self._job.bindings.values():
                binding.copy_out()
            return
        # A view made earlier would be read without a wait, so its weights cannot be deferred.
        bindings = list(self._job.bindings.values())
        storages = [binding.param.untyped_storage() for binding in bindings]
        ours = collections.Counter[int]()
        for binding, storage in zip(bindings, storages, strict=True):
            ours[storage._cdata] += 1 if binding.copied else 2
        for binding, storage in zip(bindings, storages, strict=True):
            if torch._C._storage_Use_Count(storage._cdata) > ours[storage._cdata] + 1:
                self._wait(binding)
            else:
                self._deferred[binding.index] = binding
                _pending.mark(binding.param, functools.partial(self._wait, binding))
        self._guarded = list(model.modules())
        for module in self._guarded:
            _pending.guard(module)
        self._stepped.set()

    def _wait(self, binding: Binding) -> None:
        self._activity += 1
        self._job.call("wait", binding.index, self._job.stream())
        self._arrived(binding)

    def _arrived(self, binding: Binding) -> None:
        if self._deferred.pop(binding.index, None):
            _pending.unmark(binding.param)
        binding.copy_out()

    def synchronize(self) -> None:
        if self._returning:
            self._job.call("synchronize")
            self._release()

    def _release(self) -> None:
        self._returning = False
        for binding in list(self._deferred.values()):
            self._arrived(binding)
        while self._guarded:
            _pending.unguard(self._guarded.pop())

    def _help(self) -> None:
        """Does this rank's part of the all-gathers while its script is busy elsewhere.

        Otherwise a rank that saves the model alone would wait for ever on ranks in a barrier.
        """
        device = self._job.device
        stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        # The library keeps a failure, and the script's next call reports it.
        with contextlib.suppress(Error):
            while self._stepped.wait() and not self._closing.is_set():
                self._stepped.clear()
                self._take_in(
                    _IDLE_SECONDS[device.type], None if stream is None else stream.cuda_stream
                )

    def _take_in(self, idle_seconds: float, stream: int | None) -> None:
        seen, index = -1, 0
        while self._returning and index < len(self._job.bindings) and not self._closing.is_set():
            if seen == self._activity:
                self._job.call("wait", index, stream)
                index += 1
            else:
                seen = self._activity
                self._closing.wait(idle_seconds)

    def close(self) -> None:
        self._closing.set()
        self._stepped.set()
        if self._helper and self._helper is not threading.current_thread():
            self._helper.join()
        try:
            if self._job.healthy:
                self.synchronize()
        finally:
            self._release()
