"""The module wrapper that takes the place of DistributedDataParallel."""

import contextlib
import dataclasses
import functools
import logging
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._errors import ConfigError
from .._optim.core import params_of
from .._optim.optimizer import Optimizer, core_of
from .._ranks import groups, launcher
from .._tensors import released, shards
from .buffer_broadcast import BufferBroadcast, whole_buffers
from .compiled import in_parts, is_compiled
from .streaming import Streamer

_DEFAULT_BUCKET_ELEMENTS = 1 << 23
_log = logging.getLogger("offloadd")


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors_in(getattr(value, field.name))


class DataParallel(torch.nn.Module):
    """Streams gradients to the daemon during backward, and frees them. Useful on one rank too.

    It runs over the optimizer's `process_group`; if the optimizer has neither group, over
    torch.distributed's default group. Like DDP it starts all ranks from the first rank's weights,
    and broadcasts that rank's buffers before each forward pass. Around a model on a device mesh,
    it leaves the gradients of DTensors to that mesh, and only sends and frees them.

    Args:
        bucket_size: elements in each of the four buckets on the device.
        overlap: step() returns once the update has started, and each weight's first use waits.
        early_update: the daemon works out new weights during the backward pass, which changes no
            result. "auto" does so where it helps and the memory is free; True requires the memory.
        accumulate_on_device: passes inside no_sync() are summed on the device, as under DDP, and
            sent with the next pass outside it.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: Optimizer,
        bucket_size: int | None = None,
        overlap: bool = True,
        *,
        broadcast_buffers: bool = True,
        early_update: bool | str = "auto",
        accumulate_on_device: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(optimizer, Optimizer):
            raise ConfigError(
                f"DataParallel needs an offloadd optimizer, not {type(optimizer).__name__}"
            )
        if core_of(optimizer).is_streaming:
            raise ConfigError(
                "this optimizer already has a DataParallel: wrap all its modules in one"
            )
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            raise ConfigError(
                "DataParallel takes the place of DistributedDataParallel: pass its .module"
            )
        if bucket_size is not None and not (
            isinstance(bucket_size, (int, float)) and 1 <= bucket_size <= 2**44
        ):
            raise ConfigError(
                f"bucket_size must be a positive number of elements, not {bucket_size!r}"
            )
        if not isinstance(early_update, bool) and early_update != "auto":
            raise ConfigError(f'early_update must be "auto", True or False, not {early_update!r}')
        if not isinstance(accumulate_on_device, bool):
            raise ConfigError(
                f"accumulate_on_device must be True or False, not {accumulate_on_device!r}"
            )
        if apart := launcher.training_apart():
            _log.warning("offloadd: %s", apart)
        self.module = module
        self._optimizer, self._core = optimizer, core_of(optimizer)
        self._syncing = True
        size = next((param.element_size() for param in params_of(optimizer)), 1)
        self._bucket_bytes = int(bucket_size or _DEFAULT_BUCKET_ELEMENTS) * size
        choices = int(bucket_size or 0), overlap, broadcast_buffers, early_update
        self._core.calls.run(lambda: self._start(*choices))
        if accumulate_on_device:
            own = weakref.ref(self)
            self._streamer.keeps_sum = lambda: not getattr(own(), "_syncing", True)

    def _start(
        self, bucket_size: int, overlap: bool, broadcast_buffers: bool, early_update: bool | str
    ) -> None:
        module, optimizer, link = self.module, self._optimizer, self._core.link
        self._group = link.settings.data_group
        if self._group is None:
            self._group = link.group_of_parts(params_of(optimizer))
        if self._group is None and link.settings.model_group is None:
            self._group = groups.default_group()
        link.refit(
            optimizer.param_groups,
            module,
            data_group=self._group if groups.size_of(self._group) > 1 else link.settings.data_group,
            bucket_size=bucket_size,
            early_update=early_update,
            overlapped=module if overlap else None,
        )
        self._core.job()
        listed = functools.partial(params_of, optimizer)
        self._streamer = self._core.gradients = Streamer(listed, self._core)
        self._core.job()
        self._align_ranks()
        if broadcast_buffers and groups.size_of(self._group) > 1:
            self._streamer.buffers = BufferBroadcast(module, self._group)

    def _align_ranks(self) -> None:
        job = self._core.link.job
        aligned = job.bindings if job else {}
        others = {
            name: param
            for name, param in self.module.named_parameters()
            if id(param) not in aligned and not shards.is_sharded(param)
        }
        groups.broadcast(self._group, [*others.values(), *whole_buffers(self.module)])
        strays = [name for name, param in others.items() if param.requires_grad]
        if strays and groups.size_of(self._group) > 1:
            _log.warning(
                "offloadd: %r and %d more are not in the optimizer, so ranks do not average them",
                strays[0],
                len(strays) - 1,
            )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._before_forward(torch.compiler.is_compiling()):
            with in_parts(self._bucket_bytes):
                return self._after_forward(self.module(*args, **kwargs))
        return self._after_forward(self.module(*args, **kwargs))

    @torch.compiler.disable  # type: ignore[misc]
    def _before_forward(self, compiling: bool) -> bool:
        """Returns whether compiled code will run, for a backward pass."""
        if self._core.link.closed:
            return False
        compiled = compiling or any(is_compiled(part) for part in self.module.modules())
        self._core.calls.run(lambda: self._prepare(compiled))
        return compiled and torch.is_grad_enabled()

    def _prepare(self, compiled: bool) -> None:
        if self._core.memory.weights_are_released:
            released.refuse_use()
        if torch.is_grad_enabled():
            self._streamer.drop_broken_pass()
            self._core.job()
        if compiled:  # Such code reads its weights without running Python.
            self._optimizer.synchronize()
        if self._streamer.buffers:
            self._streamer.buffers.before_forward(self._syncing)

    @torch.compiler.disable  # type: ignore[misc]
    def _after_forward(self, outputs: Any) -> Any:
        for output in _tensors_in(outputs):
            if output.grad_fn is not None:
                output.register_hook(self._streamer.begin_pass)  # type: ignore[no-untyped-call]
        return outputs

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """For loops written for DDP. Without accumulate_on_device, each pass is still sent."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before
