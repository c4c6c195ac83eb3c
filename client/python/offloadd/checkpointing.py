"""Activation checkpointing under DeepSpeed's names. torch.utils.checkpoint does the work."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]

_is_configured = False


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function without keeping its activations, and again in the backward pass.

    A result of one element comes back bare, even if it was a tuple.
    """
    # The re-entrant kind would give the function's weights no gradient if no input needs one.
    is_reentrant = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
    call = functools.partial(function, **kwargs)
    return _bare(torch.utils.checkpoint.checkpoint(call, *args, use_reentrant=is_reentrant))


def non_reentrant_checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The same, but it also works inside torch.autograd.grad()."""
    call = functools.partial(function, **kwargs)
    return _bare(torch.utils.checkpoint.checkpoint(call, *args, use_reentrant=False))


def _bare(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) and len(result) == 1 else result


def configure(
    mpu_: Any = None,
    deepspeed_config: Any = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Changes no result. A checkpoint's inputs always stay whole, and on their device."""
    global _is_configured
    del mpu_, deepspeed_config, contiguous_checkpointing, num_checkpoints, synchronize, profile
    _is_configured = True
    if partition_activations or checkpoint_in_cpu:
        logging.getLogger("offloadd").warning(
            "offloadd: partition_activations and checkpoint_in_cpu have no effect, so the inputs "
            "of checkpoints take more GPU memory than under DeepSpeed"
        )


def is_configured() -> bool:
    return _is_configured


def reset() -> None:
    """There are no buffers to reset."""
