"""Gives all ranks the first rank's buffers before a forward pass, as DDP does."""

import torch
import torch.distributed as dist

from .._ranks import groups
from .._tensors import shards


def whole_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    return [buffer for buffer in module.buffers() if not shards.is_sharded(buffer)]


class BufferBroadcast:
    """Used on the call thread."""

    def __init__(self, module: torch.nn.Module, group: dist.ProcessGroup | None) -> None:
        self._module, self._group = module, group
        self._due, self._due_since_step = True, False

    def _run(self) -> None:
        self._due_since_step = False
        groups.broadcast(self._group, [buffer.data for buffer in whole_buffers(self._module)])

    def before_forward(self, syncing: bool) -> None:
        if self._due:
            self._run()
        self._due = syncing and torch.is_grad_enabled()

    def after_step(self) -> None:
        self._due_since_step = self._due

    def before_save(self) -> None:
        """After Ctrl-C, a rank that was ahead may be waiting in the next pass's broadcast."""
        if self._due_since_step:
            self._run()
            self._due = True
