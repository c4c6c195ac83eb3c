"""Shards of the weights in pinned host memory, for `offload_param` on the CPU."""

import itertools
import mmap
import os
import weakref
from typing import Any

import torch

from .._errors import CapacityError

_ALIGNMENT = 256


def helps(device: torch.device) -> bool:
    return device.type == "cuda"


def _unpin(runtime: Any, address: int, owner: int) -> None:
    if os.getpid() == owner:
        runtime.cudaHostUnregister(address)


def memory_for(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A place for each flat tensor, in one pinned mapping.

    torch's own allocator would round each of them up to a power of two.
    """
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    if not tensors:
        return []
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
    return [
        torch.frombuffer(memory, dtype=tensor.dtype, count=len(tensor), offset=offset)
        for tensor, offset in zip(tensors, itertools.accumulate(sizes, initial=0), strict=False)
    ]
