"""Notices a run that takes up a finished job although it began from other weights."""

import ctypes
import logging
import shlex
import zlib
from collections.abc import Iterable, Mapping

import torch

from .._job.job import Job
from .._tensors import shards

_SAMPLE_ELEMENTS = 1024  # Of each tensor.


def _fingerprint(params: Iterable[torch.Tensor]) -> int:
    """Of evenly spaced weights on this rank. It does not depend on the order of the tensors."""
    total = 0
    for param in params:
        if isinstance(param, torch.nn.UninitializedParameter):
            continue
        values = shards.local(param).data
        if type(values) is torch.Tensor and values.layout == torch.strided and not values.is_meta:
            sample = values.reshape(-1)[:: max(1, values.numel() // _SAMPLE_ELEMENTS)]
            packed = sample.to("cpu", copy=True).contiguous()
            total += zlib.crc32(ctypes.string_at(packed.data_ptr(), packed.nbytes))
    return total


class StartingWeights:
    """A named job keeps fingerprints of the weights that it began with.

    The optimizer's own are known when the job opens, and the rest, such as the base under an
    adapter, when the model is wrapped.
    """

    def __init__(self) -> None:
        self._ours: dict[str, int] = {}
        self._theirs: Mapping[str, int] = {}
        self._finished: tuple[str, int] | None = None  # The job's name and step.

    @property
    def fingerprints(self) -> dict[str, int]:
        return {**self._ours, **self._theirs}

    def note(self, part: str, params: Iterable[torch.Tensor]) -> None:
        if part not in self._ours:
            self._ours[part] = _fingerprint(params)
            self._compare()

    def take_up(self, job: Job, theirs: Mapping[str, int], step: int) -> None:
        self._theirs, group = theirs, job.settings.data_group
        counts = job.sharded or group is None or group.rank() == 0  # The others take its weights.
        if counts and job.state.left_cleanly():
            self._finished = str(job.settings.name), step
            self._compare()

    def _compare(self) -> None:
        if self._finished is None or self._ours.items() <= self.fingerprints.items():
            return
        (name, step), self._finished = self._finished, None
        logging.getLogger("offloadd").warning(
            "offloadd: job %r was left at step %d by a script that exited normally, and this run "
            "goes on from its trained weights, although this run began with other weights than "
            "that one. If you meant to train afresh, use another job name, or free the job first: "
            "offloadctl drop %s",
            name,
            step,
            shlex.quote(name) if name.isprintable() and not name.startswith("-") else "NAME",
        )
