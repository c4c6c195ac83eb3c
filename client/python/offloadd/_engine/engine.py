"""The public methods of DeepSpeed's engine. docs/deepspeed.md lists the differences.

state.py holds what it trains, stepper.py makes its steps, and checkpoint.py saves and loads it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from .. import _internals
from .._config import rules
from .._config.keys import ZERO
from .._errors import ConfigError
from .._library import capi
from . import checkpoint
from .collectives import to_the_end
from .launch import local_rank
from .progress import Progress
from .state import EngineState
from .stepper import Stepper, exit_after_saving

_COUNTERS = tuple(field.name for field in dataclasses.fields(Progress))
_P = ParamSpec("_P")
_T = TypeVar("_T")


def _whole(
    function: Callable[Concatenate[EngineState, _P], _T], intent: int
) -> Callable[Concatenate["Engine", _P], _T]:
    """Makes a method of a collective function, which no interrupt can then cut short."""

    @functools.wraps(function)
    def method(self: "Engine", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        self._state.calls.settle()
        loads = intent == capi.LOAD
        self._state.placement.meet("load_checkpoint()" if loads else "a save", writes=loads)
        action = functools.partial(function, self._state, *args, **kwargs)
        return to_the_end(action, self._state.calls, self._state.optimizer, intent)

    return method


class Engine(torch.nn.Module):
    """Without an optimizer it only runs the model. Other attributes are the model's."""

    def __init__(self, state: EngineState, stepper: Stepper) -> None:
        super().__init__()
        self._state, self._stepper = state, stepper
        self.module = state.placement.model
        self.optimizer, self.lr_scheduler = state.optimizer, state.lr_scheduler
        self.config = state.config.given
        self.device = state.placement.device
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.local_rank = local_rank()
        self.monitor = stepper.reporter.monitor

    def __getattr__(self, name: str) -> Any:
        if name in _COUNTERS:
            self._state.catch_up()
            return getattr(self._state.progress, name)
        modules = _internals.own_modules(self)
        if name in modules or "module" not in modules or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(modules["module"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A script may replace these, and the parts that use them must follow.
        if name in ("optimizer", "lr_scheduler"):
            setattr(self._state, name, value)
        elif name == "monitor":
            self._stepper.reporter.monitor = value
        (self._state.progress if name in _COUNTERS else super()).__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ConfigError("an engine cannot be copied or pickled: copy its .module")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        config = self._state.config
        if not torch.compiler.is_compiling():
            self._state.catch_up()
        self._state.check_loaded()
        if config["fp16.auto_cast"] and self.fp16_enabled():
            args, kwargs = _internals.tree_map_only(
                torch.Tensor, lambda t: t.half() if t.is_floating_point() else t, (args, kwargs)
            )
        if not config["torch_autocast.enabled"]:
            return self._stepper.run_model(*args, **kwargs)
        with torch.autocast(self.device.type, getattr(torch, config["torch_autocast.dtype"])):
            return self._stepper.run_model(*args, **kwargs)

    def scale(self, loss: torch.Tensor, scale_wrt_gas: bool = True) -> torch.Tensor:
        """The loss to call backward() on: times the loss scale, over the passes of a step."""
        return self._stepper.scale(loss, scale_wrt_gas)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """If the pass raises, the step's gradients are dropped and its accumulation starts anew."""
        return self._stepper.backward(loss, retain_graph, scale_wrt_gas)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call after every micro-batch. It updates at the end of each accumulation."""
        if self._stepper.step(lr_kwargs or {}) and self._stepper.sigterm:
            folder = rules.sigterm_folder(self._state.config)
            self.save_checkpoint(folder)
            self._stepper.sigterm.close()
            exit_after_saving(self.global_steps, folder)

    def zero_grad(self, set_to_none: bool = True) -> None:
        (self._state.optimizer or self.module).zero_grad(set_to_none)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._stepper.is_syncing = self._stepper.is_syncing, False
        try:
            yield
        finally:
            self._stepper.is_syncing = before

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._stepper.is_at_boundary()

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._stepper.forced_boundary = is_boundary

    def was_step_applied(self) -> bool:
        self._state.calls.settle()
        return self._stepper.was_applied

    def get_global_grad_norm(self) -> float | None:
        """Of the last step that was applied, before clipping."""
        self._state.calls.settle()
        return self._stepper.grad_norm

    def get_lr(self) -> list[float]:
        self._state.calls.settle()
        return [float(group["lr"]) for group in self._state.need_optimizer().param_groups]

    def get_mom(self) -> list[Any]:
        groups = self._state.need_optimizer().param_groups
        return [group.get("betas", group.get("momentum", 0.0)) for group in groups]

    def train_batch_size(self) -> int:
        return self._state.accumulation.samples

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._state.accumulation.micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._state.accumulation.passes

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the number of passes."""
        self._state.accumulation.set_samples(train_batch_size)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._state.accumulation.micro_batch = micro_batch_size

    def gradient_clipping(self) -> float:
        return self._state.need_optimizer().max_grad_norm or 0.0

    def zero_optimization_stage(self) -> int:
        return int(self._state.config[ZERO + "stage"])

    def fp16_enabled(self) -> bool:
        return bool(self._state.config["fp16.enabled"])

    def bfloat16_enabled(self) -> bool:
        return bool(self._state.config["bf16.enabled"])

    save_checkpoint = _whole(checkpoint.save, capi.SAVE)
    load_checkpoint = _whole(checkpoint.load, capi.LOAD)
    save_16bit_model = save_fp16_model = _whole(checkpoint.save_weights, capi.SAVE)
    # Accelerate, Trainer and others call DeepSpeed's private names.
    _consolidated_16bit_state_dict = _whole(checkpoint.gather_weights, capi.SAVE)
    _zero3_consolidated_16bit_state_dict = _consolidated_16bit_state_dict

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def empty_partition_cache(self) -> None:
        self._state.placement.rest()

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        """Frees the device memory of the weights, of offloadd's buffers, or by default of both."""
        self._state.offload_states(*args, **kwargs)

    def reload_states(self, *args: Any, **kwargs: Any) -> None:
        self._state.reload_states(*args, **kwargs)

    def compile(
        self, backend: Any = "inductor", compile_kwargs: Any = None, **options: Any
    ) -> None:
        self.module.compile(backend=backend, **(compile_kwargs or {}), **options)

    def destroy(self) -> None:
        """Frees the daemon's state. The model keeps its weights."""
        self.monitor.close()
        if self._state.optimizer:
            self._state.optimizer.close()
        if self._stepper.sigterm:
            self._stepper.sigterm.close()
