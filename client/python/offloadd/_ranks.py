"""Lends a torch.distributed process group to the library, as callbacks."""

import collections
import contextlib
import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch._C._distributed_c10d as c10d
import torch.distributed as dist

from . import _capi
from ._errors import ConfigError

_DTYPE_OF = {number: dtype for dtype, number in _capi.DTYPES.items()}
_NCCL_BACKENDS = ("ProcessGroupNCCL", "ProcessGroupNCCL2")
_twins_made: collections.Counter[str] = collections.Counter()


def size_of(group: dist.ProcessGroup | None) -> int:
    return 1 if group is None else group.size()


def same_ranks(first: dist.ProcessGroup, second: dist.ProcessGroup | None) -> bool:
    ranks_of = dist.get_process_group_ranks
    return second is not None and (first is second or ranks_of(first) == ranks_of(second))


def default_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def check_group(name: str, group: object) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ConfigError(f"{name} must be a process group that this rank is in, not {group!r}")


def broadcast(group: dist.ProcessGroup | None, tensors: list[torch.Tensor]) -> None:
    """Gives every rank the first rank's values."""
    tensors = [tensor.detach() for tensor in tensors if tensor.numel()]
    if group is not None and group.size() > 1 and tensors:
        c10d._broadcast_coalesced(group, tensors, 32 << 20, 0)


def _method(backend: Any, name: str, older_name: str) -> Any:
    return getattr(backend, name, None) or getattr(backend, older_name)


class Ranks:
    """With `twin`, the collectives run on a second connection between the group's ranks.

    Weights that come back after step() has returned need one. Their all-gathers then cannot be
    confused with the script's own collectives, and survive destroy_process_group().
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, twin: bool) -> None:
        kinds = [served.type for served in group._device_types]
        if device.type not in kinds and (device.type != "cpu" or not kinds):
            raise ConfigError(f"the process group has no backend for {device.type}")
        # Shards that FSDP2 keeps on the host vote over gloo, even if the group has only NCCL.
        foreign = device.type not in kinds
        backend: Any = group._get_backend(torch.device(kinds[0]) if foreign else device)
        kind = c10d.ProcessGroupGloo if foreign else type(backend)
        timeout = getattr(getattr(backend, "options", None), "_timeout", None)
        self.timeout_seconds: float = min(timeout.total_seconds(), 1e6) if timeout else 0
        self.error: BaseException | None = None  # From the last callback that failed.
        self._device, self._rank, self._size = device, group.rank(), group.size()
        self._group = None if foreign else group
        self._twin: Any = self._make_twin(group, kind, timeout) if twin or foreign else None
        chosen = self._twin or backend
        self._reduce = _method(chosen, "reduce_scatter_single", "_reduce_scatter_base")
        self._gather = _method(chosen, "all_gather_single", "_allgather_base")
        self.collective = _capi.Collective(
            rank=self._rank,
            size=self._size,
            reduce_scatter=_capi.ReduceScatter(self._reduce_scatter),
            all_gather=_capi.AllGather(self._all_gather),
        )

    @property
    def has_twin(self) -> bool:
        return self._twin is not None

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        broadcast(self._group, tensors)
        for tensor in [] if self._group else tensors:
            self._twin.broadcast([tensor.detach()]).wait()

    def close(self, healthy: bool) -> None:
        if type(self._twin).__name__ in _NCCL_BACKENDS:
            (_method(self._twin, "shutdown", "_shutdown") if healthy else self._twin.abort)()
        self._group = self._twin = self._reduce = self._gather = None

    def _make_twin(self, group: dist.ProcessGroup, kind: Any, timeout: Any) -> Any:
        _twins_made[group.group_name] += 1
        store = c10d.PrefixStore(
            f"offloadd/{_twins_made[group.group_name]}",
            dist.distributed_c10d._get_process_group_store(group),
        )
        if kind.__name__ == "ProcessGroupGloo":
            return kind(store, self._rank, self._size, timeout or dist.default_pg_timeout)
        if kind.__name__ not in _NCCL_BACKENDS:
            return None
        options = kind.Options(is_high_priority_stream=True)
        options._timeout = timeout
        device = () if kind.__name__ == "ProcessGroupNCCL" else (self._device,)
        return kind(store, self._rank, self._size, options, *device)

    def _bytes_at(self, pointer: int, count: int) -> torch.Tensor:
        if self._device.type == "cpu":
            return torch.frombuffer(
                (ctypes.c_char * count).from_address(pointer), dtype=torch.uint8
            )
        layout = {"shape": (count,), "typestr": "|u1", "data": (pointer, False), "version": 2}
        return torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=layout), device=self._device
        )

    def _run(
        self,
        start: Callable[[torch.Tensor, torch.Tensor], Any],
        pointer: int,
        part_bytes: int,
        dtype: torch.dtype,
        stream: int | None,
    ) -> int:
        try:
            with contextlib.ExitStack() as stack:
                if stream is not None:
                    external = torch.cuda.ExternalStream(stream, self._device)  # type: ignore[no-untyped-call]
                    stack.enter_context(torch.cuda.device(self._device))
                    stack.enter_context(torch.cuda.stream(external))
                # Tensors made in inference mode cannot be written by gloo's own threads.
                stack.enter_context(torch.inference_mode(False))
                whole = self._bytes_at(pointer, part_bytes * self._size).view(dtype)
                start(whole, whole.view(self._size, -1)[self._rank]).wait()
        except BaseException as error:  # It cannot cross the library.
            self.error = error
            return 1
        return 0

    def _reduce_scatter(
        self, _: int, pointer: int, count: int, dtype: int, stream: int | None
    ) -> int:
        kind = _DTYPE_OF[dtype]
        return self._run(
            lambda whole, mine: self._reduce(mine, whole),
            pointer,
            count * kind.itemsize,
            kind,
            stream,
        )

    def _all_gather(self, _: int, pointer: int, part_bytes: int, stream: int | None) -> int:
        return self._run(self._gather, pointer, part_bytes, torch.uint8, stream)
