"""Keeps torch.compile from holding all gradients until the end of backward."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def is_compiled(module: torch.nn.Module) -> bool:
    return (
        isinstance(module, torch.jit.ScriptModule)
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


@contextlib.contextmanager
def in_parts(bucket_bytes: int) -> Iterator[None]:
    """What is compiled in the block becomes a chain of graphs, each with about a bucket of weights.

    One graph's backward returns all its gradients at once. Dynamo splits graphs in this way for
    DDP, and needs only the size from it. They are not graph breaks, so fullgraph=True still holds.
    """
    ddp: Any = DistributedDataParallel
    before = ddp._active_ddp_module
    try:
        ddp._active_ddp_module = SimpleNamespace(bucket_bytes_cap=max(bucket_bytes, 1 << 20))
        yield
    finally:
        ddp._active_ddp_module = before
