"""Notices a run that takes up a finished job although it began from other weights."""

import ctypes
import logging
import shlex
import zlib
from collections.abc import Iterable

import torch

from . import _shards

_SAMPLE_ELEMENTS = 1024  # Of each tensor.


def fingerprint(params: Iterable[torch.Tensor]) -> int:
    """Of evenly spaced weights on this rank. It does not depend on the order of the tensors."""
    total = 0
    for param in params:
        values = _shards.local(param).reshape(-1)
        sample = values[:: max(1, len(values) // _SAMPLE_ELEMENTS)].to("cpu", torch.float32)
        packed = sample.contiguous()
        total += zlib.crc32(ctypes.string_at(packed.data_ptr(), packed.nbytes))
    return total


def warn_of_finished_job(name: str, step: int) -> None:
    logging.getLogger("offloadd").warning(
        "offloadd: job %r ran to its end at step %d, and this run has taken it up. Its weights "
        "have replaced this run's starting weights, which differ from those that the job began "
        "with. To train afresh, use another job name, or free the job first: offloadctl drop %s",
        name,
        step,
        shlex.quote(name) if name.isprintable() and not name.startswith("-") else "NAME",
    )
