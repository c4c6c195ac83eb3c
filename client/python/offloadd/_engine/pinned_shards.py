"""Shards of the weights in pinned host memory, for `offload_param` on the CPU."""

import itertools
import mmap
import os
import weakref
from typing import Any

import torch

from .._errors import CapacityError
from .._tensors import shards

_ALIGNMENT = 256


def helps(device: torch.device) -> bool:
    return device.type == "cuda"


def _unpin(runtime: Any, address: int, owner: int) -> None:
    if os.getpid() == owner:
        runtime.cudaHostUnregister(address)


def move(params: list[Any]) -> None:
    """Gives shards that have no values yet their places in one pinned mapping.

    torch's own allocator would round each of them up to a power of two.
    """
    params = [param for param in params if shards.local(param).numel()]
    sizes = [-(-shards.local(param).nbytes // _ALIGNMENT) * _ALIGNMENT for param in params]
    if not params:
        return
    # It is shared, since a fork would copy private pages that are pinned.
    memory = mmap.mmap(-1, sum(sizes))
    address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    if status := int(runtime.cudaHostRegister(address, len(memory), 0)):
        raise CapacityError(
            f"cannot pin {len(memory)} bytes for the weights (CUDA error {status}): set "
            "zero_optimization.offload_param.pin_memory to false"
        )
    weakref.finalize(memory, _unpin, runtime, address, os.getpid()).atexit = False  # type: ignore[misc]
    for param, offset in zip(params, itertools.accumulate(sizes, initial=0), strict=False):
        old = shards.local(param)
        flat = torch.frombuffer(memory, dtype=old.dtype, count=old.numel(), offset=offset)
        param._local_tensor = flat.view(old.shape)
