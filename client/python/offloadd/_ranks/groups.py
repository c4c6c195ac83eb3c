"""Lends a torch.distributed process group to the library, as callbacks."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .. import _internals
from .._errors import ConfigError
from .._library import capi
from . import second_connection
from .second_connection import SecondConnection
from .weight_requests import WeightRequests

_DTYPE_OF = {number: dtype for dtype, number in capi.DTYPES.items()}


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
        _internals.broadcast_coalesced(group, tensors, 32 << 20)


def backend_for(group: dist.ProcessGroup, device: torch.device) -> tuple[Any, torch.device]:
    """Also returns where that backend needs its tensors."""
    kinds = _internals.device_types(group)
    if device.type in kinds:
        return _internals.backend_of(group, device), device
    if device.type != "cpu" or "cuda" not in kinds:
        raise ConfigError(f"the process group has no backend for {device.type}")
    # Such as shards that FSDP2 keeps on the host, in a group that has only NCCL.
    backend = _internals.backend_of(group, torch.device("cuda"))
    if second_connection.is_gloo(backend):
        return backend, device
    return backend, torch.device("cuda", torch.cuda.current_device())


class Ranks:
    """With `deferring`, the collectives run on a second connection, if the backend allows one."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, deferring: bool) -> None:
        backend, carrier = backend_for(group, device)
        timeout = _internals.timeout_of(backend)
        self.timeout_seconds: float = min(timeout.total_seconds(), 1e6) if timeout else 0
        self.error: BaseException | None = None  # From the last callback that failed.
        self.requests: WeightRequests | None = None  # Only with a second connection.
        self._device, self._rank, self._size = device, group.rank(), group.size()
        self._detour = None if carrier == device else carrier  # Host data goes by way of this GPU.
        self._group = group if device.type in _internals.device_types(group) else None
        self._second: SecondConnection | None = None
        if deferring and second_connection.is_possible(backend):
            patience = timeout or dist.default_pg_timeout
            self._second = SecondConnection(group, backend, patience, carrier)
            self.requests = WeightRequests(self._second.store, [group], self._second.is_nccl)
        self._first: Any = backend
        chosen = self._second.backend if self._second else backend
        self._reduce = _internals.reduce_scatter_of(chosen)
        self._gather = _internals.all_gather_of(chosen)
        self.collective = capi.Collective(
            rank=self._rank,
            size=self._size,
            reduce_scatter=capi.ReduceScatter(self._reduce_scatter),
            all_gather=capi.AllGather(self._all_gather),
        )

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        broadcast(self._group, tensors)
        for tensor in [] if self._group else tensors:
            with self._carried(tensor.detach()) as carried:
                self._first.broadcast([carried]).wait()

    def close(self, healthy: bool) -> None:
        if self._second:
            self._second.close(healthy)
        self._group = self._second = self._first = self._reduce = self._gather = None
        self.requests = None

    @contextlib.contextmanager
    def _carried(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        if self._detour is None:
            yield tensor
            return
        copy = tensor.to(self._detour, copy=True, memory_format=torch.contiguous_format)
        yield copy
        tensor.copy_(copy)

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
                whole = stack.enter_context(self._carried(whole))
                if self.requests:
                    self.requests.count_collective()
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
