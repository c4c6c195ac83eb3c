"""A second connection between the ranks of a process group.

Weights that come back after step() has returned need one. Their all-gathers then cannot be confused
with the script's own collectives, and survive destroy_process_group().
"""

import collections
import datetime
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _internals
from .._internals import c10d

# The first is the only one up to torch 2.13. The others came in 2.14, and take a device from 2.15.
_NCCL_CLASSES = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
_SHUTDOWN_SECONDS = 5.0
_made: collections.Counter[tuple[str, tuple[int, ...]]] = collections.Counter()


def is_gloo(backend: Any) -> bool:
    return isinstance(backend, c10d.ProcessGroupGloo)


def is_possible(backend: Any) -> bool:
    return is_gloo(backend) or type(backend).__name__ in _NCCL_CLASSES


def nccl_arguments(kind: Any, timeout: datetime.timedelta, device: torch.device) -> list[Any]:
    """Those after the store, the rank and the size."""
    options = c10d.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    _internals.set_timeout(options, timeout)
    takes_device = kind.__name__ != "ProcessGroupNCCL" and torch.__version__ >= "2.15.0.dev"
    return [options, device] if takes_device else [options]


class SecondConnection:
    """Making one is collective."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        first: Any,
        timeout: datetime.timedelta,
        device: torch.device,
        members: Sequence[int] | None = None,
    ) -> None:
        """With `members`, it joins only those ranks of the group."""
        members = tuple(range(group.size()) if members is None else members)
        _made[group.group_name, members] += 1
        self.store = c10d.PrefixStore(
            f"offloadd/{hash(members)}/{_made[group.group_name, members]}",
            _internals.store_of(group),
        )
        self.is_nccl = not is_gloo(first)
        arguments = nccl_arguments(type(first), timeout, device) if self.is_nccl else [timeout]
        self.backend = type(first)(
            self.store, members.index(group.rank()), len(members), *arguments
        )
        self._closing, self._healthy = threading.Event(), True
        # Started now, since Python starts no thread once the script has ended.
        self._closer = threading.Thread(target=self._end, name="offloadd-close", daemon=True)
        if self.is_nccl:
            self._closer.start()

    def _end(self) -> None:
        self._closing.wait()
        if self._healthy:  # An abort could cut off what the others have yet to receive.
            _internals.shut_down(self.backend)
        else:
            self.backend.abort()

    def close(self, healthy: bool) -> None:
        """NCCL's shutdown waits for the other ranks, which a rank that fails alone must not."""
        self._healthy = healthy
        self._closing.set()
        if self.is_nccl:
            self._closer.join(_SHUTDOWN_SECONDS)
