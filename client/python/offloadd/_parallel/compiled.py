"""Keeps torch.compile from holding all gradients until the end of backward."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from .. import _internals


def is_compiled(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or _internals.is_compiled(module)


@contextlib.contextmanager
def in_parts(bucket_bytes: int) -> Iterator[None]:
    """What is compiled in the block becomes a chain of graphs, each with about a bucket of weights.

    One graph's backward returns all its gradients at once. Dynamo splits graphs in this way for
    DDP, and needs only the size from it. They are not graph breaks, so fullgraph=True still holds.
    """
    before = _internals.active_ddp()
    try:
        _internals.set_active_ddp(SimpleNamespace(bucket_bytes_cap=max(bucket_bytes, 1 << 20)))
        yield
    finally:
        _internals.set_active_ddp(before)
