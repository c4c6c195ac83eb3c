"""An optimizer's released(), and the engine's offload_states(). Both run on the call thread."""

import contextlib
from collections.abc import Iterable

import torch

from .._errors import ConfigError
from .._job.job import Job
from .._library import capi
from .._tensors.released import Released, refuse_use


class DeviceMemory:
    def __init__(self) -> None:
        self._weights: Released | None = None
        self._job: Job | None = None  # If the library has freed its buffers.

    @property
    def weights_are_released(self) -> bool:
        return self._weights is not None

    def release_buffers(self, job: Job | None) -> None:
        """They come back by themselves when they are needed."""
        if job:
            job.synchronize()
            job.handle.call("release", False, job.handle.stream())
            self._job = job

    def need(self) -> None:
        """Comes before every use of the job."""
        if self._weights:
            refuse_use()
        if job := self._job:
            job.handle.call("reacquire", job.handle.stream())
            self._job = None

    def release_weights(self, job: Job | None, tensors: Iterable[torch.Tensor]) -> None:
        """Collective. If it fails, nothing is released."""
        with _agreeing(job):
            if job and job.sent:
                raise ConfigError("the weights cannot be released while gradients wait for a step")
            if job:
                job.follow_moves()
            bindings = job.bindings.items() if job else ()
            weights = Released(tensors, {key for key, each in bindings if not each.copied})
        if job:
            job.handle.call("release", True, job.handle.stream())
        weights.free()
        self._weights, self._job = weights, job

    def reacquire_weights(self) -> None:
        """Collective. After running out of memory, it may be called again."""
        if self._weights is None:
            return
        job = self._job
        with _agreeing(job):
            self._weights.allocate()
        if job:
            job.reacquire()
        self._weights = self._job = None


def _agreeing(job: Job | None) -> contextlib.AbstractContextManager[None]:
    return job.handle.agreeing(capi.RELEASE, True) if job else contextlib.nullcontext()
