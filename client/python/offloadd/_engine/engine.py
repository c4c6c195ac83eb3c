"""DeepSpeed's engine: the calls of a training loop. docs/deepspeed.md lists the differences."""

import contextlib
import dataclasses
import functools
import logging
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from .. import _internals
from .._config import rules
from .._config.config import Config
from .._config.keys import ZERO
from .._errors import CapacityError, ConfigError, DataLossError
from .._library import capi
from .._library.call_thread import CallThread
from .._parallel.data_parallel import DataParallel
from .._parallel.sigterm import EXIT_STATUS, SigtermWatch
from .._parallel.streaming import Streamer
from . import checkpoint, resume
from .collectives import meet, to_the_end, together
from .launch import local_rank
from .monitor import Monitor
from .optimizers import Managed
from .placement import Placement
from .progress import Progress

_COUNTERS = tuple(field.name for field in dataclasses.fields(Progress))
_P = ParamSpec("_P")
_T = TypeVar("_T")


def _whole(
    method: Callable[Concatenate["Engine", _P], _T], intent: int
) -> Callable[Concatenate["Engine", _P], _T]:
    @functools.wraps(method)
    def call(engine: "Engine", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        action = functools.partial(method, engine, *args, **kwargs)
        return to_the_end(action, engine._calls, engine.optimizer, intent)

    return call


def _calls_for(engine: "Engine") -> CallThread:
    """The optimizer's if there is one. A call that outlasts its caller may write any tensor."""
    if engine.optimizer:
        calls = engine.optimizer._link.calls
    else:
        calls = CallThread()
        weakref.finalize(engine, lambda: calls.finish(lambda: None, wait=not calls.unsettled))
    trained, model = calls.written, weakref.ref(engine.module)

    def written() -> list[torch.Tensor]:
        module = model()
        return [*trained(), *(() if module is None else (*module.parameters(), *module.buffers()))]

    calls.written = written
    return calls


class Engine(torch.nn.Module):
    """Without an optimizer it only runs the model. Other attributes are the model's."""

    def __init__(
        self, placement: Placement, config: Config, optimizer: Managed | None, scheduler: Any
    ) -> None:
        super().__init__()
        self.module = placement.model
        self.optimizer, self.lr_scheduler = optimizer, scheduler
        self.config = config.given
        self.device = placement.device
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.local_rank = local_rank()
        self.monitor = together(lambda: Monitor(config, self.global_rank == 0))
        self._placement, self._config = placement, config
        self._micro, self._passes = rules.batch_sizes(config, placement.groups.data.size())
        self._progress = Progress()
        self._taken = 0  # Micro-batches since the last update.
        self._taken_are_held = False  # The optimizer had their gradients, when last seen.
        self._drop_is_due = self._is_half_loaded = False
        self._calls = _calls_for(self)
        self._boundary: bool | None = None
        self._applied, self._syncing = False, True
        self._norm: float | None = None
        self._loss: torch.Tensor | float = 0.0  # Of this step, for the monitors.
        # Of the last step, and the samples before it.
        self._step_loss: tuple[torch.Tensor | float, int] = 0.0, 0
        self._host_state: Callable[[], object] = lambda: None  # Kept with a named job's steps.
        self._told_of_buffers = False
        self._sigterm: SigtermWatch | None = None
        self._run: Callable[..., Any] = placement.model.__call__

    def _start(self, folder: Any = None) -> object:
        """Opens the job. If that resumes live state, returns what `_host_state` gave with it."""
        optimizer = self.optimizer
        if optimizer is None:
            self._placement.broadcast()
            return None
        found = resume.arrange(self, folder)
        bucket = rules.bucket_size(self._config)
        meet()
        self._run = DataParallel(self.module, optimizer, bucket, broadcast_buffers=False).__call__
        optimizer._on_commit = self._count_step
        optimizer.register_step_pre_hook(self._before_update)
        optimizer.register_step_post_hook(self._after_update)
        self._placement.rest()
        return resume.finish(self, found)

    def __getattr__(self, name: str) -> Any:
        if name in _COUNTERS:
            self._catch_up()
            return getattr(self._progress, name)
        modules = vars(self).get("_modules", {})
        if name in modules or "module" not in modules or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(modules["module"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        (self._progress if name in _COUNTERS else super()).__setattr__(name, value)

    def _catch_up(self) -> None:
        """Waits for an interrupted call, and follows the optimizer if it has dropped gradients."""
        self._calls.settle()
        streamer = self.optimizer._streamer if self.optimizer else None
        if streamer is None:
            return
        may_be_dropped = streamer._in_pass or not streamer._sealed
        if self._drop_is_due or (self._taken_are_held and may_be_dropped):
            self._calls.run(lambda: self._follow(streamer))

    def _follow(self, streamer: Streamer) -> None:
        streamer.drop_broken_pass()
        if self._drop_is_due:
            streamer.discard()
        if not streamer._sealed:
            self._progress.micro_steps -= self._taken
            self._begin_accumulation()

    def _begin_accumulation(self) -> None:
        self._taken, self._loss = 0, 0.0
        self._taken_are_held = self._drop_is_due = False

    def _check_loaded(self) -> None:
        if self._is_half_loaded:
            raise DataLossError("a checkpoint is half loaded: call load_checkpoint again")

    def _trainer(self) -> Managed:
        if self.optimizer is None:
            raise ConfigError("there is no optimizer: give one to initialize(), or in the config")
        return self.optimizer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._catch_up()
        self._check_loaded()
        if self._config["fp16.auto_cast"] and self.fp16_enabled():
            args, kwargs = _internals.tree_map_only(
                torch.Tensor, lambda t: t.half() if t.is_floating_point() else t, (args, kwargs)
            )
        if not self._config["torch_autocast.enabled"]:
            return self._run(*args, **kwargs)
        with torch.autocast(self.device.type, getattr(torch, self._config["torch_autocast.dtype"])):
            return self._run(*args, **kwargs)

    def scale(self, loss: torch.Tensor, scale_wrt_gas: bool = True) -> torch.Tensor:
        """The loss to call backward() on: times the loss scale, over the passes of a step."""
        optimizer = self._trainer()
        self._catch_up()
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ConfigError("the loss must be a tensor of one element")
        share = loss.float() / self._passes if scale_wrt_gas else loss.float()
        if self.monitor.enabled:
            self._loss = self._loss + share.detach()
        scaled = optimizer.scale(share).clone()
        scaled.register_hook(self._begin_pass)  # type: ignore[no-untyped-call]
        return scaled

    def _begin_pass(self, _: object) -> None:
        Streamer.announced = _internals.backward_id(), self._trainer().loss_scale
        if streamer := self._trainer()._streamer:
            streamer.begin_pass()  # The forward pass may have gone around the engine.

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """If the pass raises, the step's gradients are dropped and its accumulation starts anew."""
        scaled = self.scale(loss, scale_wrt_gas)
        try:
            scaled.backward(retain_graph=retain_graph)  # type: ignore[no-untyped-call]
            return loss / self._passes if scale_wrt_gas else loss
        except CapacityError:  # This pass was refused, and the earlier ones stay.
            raise
        except BaseException:
            self._drop_is_due = True  # The script cannot tell how far the pass has come.
            raise

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call after every micro-batch. It updates at the end of each accumulation."""
        optimizer = self._trainer()
        stops = self._calls.run(lambda: self._step(optimizer, lr_kwargs or {}))
        if stops and self._sigterm:
            self._save_and_exit(self._sigterm)

    def _step(self, optimizer: Managed, lr_kwargs: dict[str, Any]) -> bool:
        """Runs on the call thread. Returns whether a rank has had SIGTERM."""
        updates = self.is_gradient_accumulation_boundary()
        if not self._syncing:
            error = ConfigError("step() cannot be called inside no_sync()")
            if updates:
                optimizer._refuse_step(error)
            raise error
        if updates:
            self._update(optimizer, lr_kwargs)
            return bool(self._sigterm and self._sigterm.arrived())
        if streamer := optimizer._streamer:
            streamer.seal()
            self._taken_are_held = streamer._sealed
        self._applied = False
        self._taken += 1
        self._progress.micro_steps += 1
        return False

    def _update(self, optimizer: Managed, lr_kwargs: dict[str, Any]) -> None:
        before = self._progress.global_steps
        self._applied = False
        self._progress.micro_steps += 1  # A named job keeps it with the step.
        try:
            optimizer.step()
        finally:
            if self._progress.global_steps == before:
                self._progress.micro_steps -= 1
            elif self._applied and self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs)
        self._report()

    def _watch_for_sigterm(self) -> None:
        if self.optimizer and rules.sigterm_folder(self._config):
            self._sigterm = SigtermWatch()
            weakref.finalize(self, self._sigterm.close).atexit = False  # type: ignore[misc]

    def _save_and_exit(self, watch: SigtermWatch) -> None:
        folder = rules.sigterm_folder(self._config)
        self.save_checkpoint(folder)
        watch.close()
        self._exit_after_saving(folder)

    def _exit_after_saving(self, folder: object) -> None:
        if self.global_rank == 0:
            told = "offloadd: stopping on SIGTERM, with step %d saved in %r"
            logging.getLogger("offloadd").warning(told, self.global_steps, folder)
        raise SystemExit(EXIT_STATUS)

    def _divisor(self, optimizer: Managed) -> float:
        """For what scale() has not divided by."""
        scales = optimizer._streamer.scales if optimizer._streamer else set()
        bare = None in scales
        if bare and optimizer.loss_scale != 1:
            raise ConfigError("with a loss scale, call engine.backward(loss), not loss.backward()")
        if bare and len(scales) > 1 and self._passes > 1:
            raise ConfigError("one step has both engine.backward(loss) and loss.backward()")
        if scales - {None, optimizer.loss_scale}:
            raise ConfigError(
                "another engine's backward pass, with another loss scale, has reached this model: "
                "call zero_grad() after it, or freeze this model during it"
            )
        summed = self._config["gradient_allreduce_op"] == "sum"
        ranks = self._placement.groups.data.size() if summed else 1
        return (self._passes if bare else 1) / ranks

    def _before_update(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._catch_up()
        self._check_loaded()
        optimizer.grad_scale = self._divisor(optimizer)
        self._placement.rest()
        if self._config["wall_clock_breakdown"]:
            self._seconds = optimizer.last_step.seconds  # Only now are the last step's whole.
        if self._config["offloadd.job"]:
            kwargs = {**kwargs, "extra": resume.extra_of(self)}
        return args, kwargs

    def _count_step(self) -> None:
        optimizer = self._trainer()
        self._step_loss = self._loss, self._progress.global_samples
        self._begin_accumulation()
        self._applied = not optimizer.overflow
        if self._applied:
            self._norm = optimizer._last.grad_norm
        self._progress.count_step(self.train_batch_size(), optimizer.overflow)

    def _after_update(self, *_: object) -> None:
        self._placement.rest()
        if self.monitor.enabled:
            loss, samples = self._step_loss
            self.monitor.write_events([("Train/Samples/train_loss", float(loss), samples)])

    def _report(self) -> None:
        every = self._config["steps_per_print"]
        prints = every and self.global_steps % every == 0 and self.global_rank == 0
        if not prints and not self.monitor.enabled:
            return
        values = {"lr": self.get_lr()[0], "grad_norm": self._trainer()._last.grad_norm}
        if self.fp16_enabled():
            values["loss_scale"] = self._trainer().loss_scale
        if self._config["wall_clock_breakdown"]:
            values |= {f"elapsed_time_ms_{k}": 1000 * v for k, v in self._seconds.items()}
        samples = self.global_samples
        self.monitor.write_events([(f"Train/Samples/{k}", v, samples) for k, v in values.items()])
        if prints:
            figures = ", ".join(f"{name}={value:.4g}" for name, value in values.items())
            steps = f"step={self.global_steps}, skipped={self.skipped_steps}"
            print(f"offloadd: {steps}, {figures}", file=sys.stderr)

    def zero_grad(self, set_to_none: bool = True) -> None:
        (self.optimizer or self.module).zero_grad(set_to_none)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def is_gradient_accumulation_boundary(self) -> bool:
        self._catch_up()
        if self._boundary is not None:
            return self._boundary
        return self._taken + 1 >= self._passes or not self._config["managed_gradient_accumulation"]

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    def was_step_applied(self) -> bool:
        self._calls.settle()
        return self._applied

    def get_global_grad_norm(self) -> float | None:
        """Of the last step that was applied, before clipping."""
        self._calls.settle()
        return self._norm

    def get_lr(self) -> list[float]:
        self._calls.settle()
        return [float(group["lr"]) for group in self._trainer().param_groups]

    def get_mom(self) -> list[Any]:
        return [g.get("betas", g.get("momentum", 0.0)) for g in self._trainer().param_groups]

    def train_batch_size(self) -> int:
        return self._micro * self._passes * self._placement.groups.data.size()

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro

    def gradient_accumulation_steps(self) -> int:
        return self._passes

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the number of passes."""
        each = self._micro * self._placement.groups.data.size()
        if train_batch_size < each or train_batch_size % each:
            raise ConfigError(f"{train_batch_size} is not a multiple of one pass's {each} samples")
        self._passes = train_batch_size // each

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._micro = micro_batch_size

    def gradient_clipping(self) -> float:
        return self._trainer().max_grad_norm or 0.0

    def zero_optimization_stage(self) -> int:
        return int(self._config[ZERO + "stage"])

    def fp16_enabled(self) -> bool:
        return bool(self._config["fp16.enabled"])

    def bfloat16_enabled(self) -> bool:
        return bool(self._config["bf16.enabled"])

    save_checkpoint = _whole(checkpoint.save, capi.SAVE)
    load_checkpoint = _whole(checkpoint.load, capi.LOAD)
    save_16bit_model = save_fp16_model = _whole(checkpoint.save_weights, capi.SAVE)

    def empty_partition_cache(self) -> None:
        self._placement.rest()

    def offload_states(self, *_: object, **__: object) -> None:
        """The optimizer's state is off the device already. The weights stay where they are."""
        self._placement.rest()

    def reload_states(self, *_: object, **__: object) -> None:
        """There is nothing to undo."""

    def destroy(self) -> None:
        """Frees the daemon's state. The model keeps its weights."""
        self.monitor.close()
        if self.optimizer:
            self.optimizer.close()
        if self._sigterm:
            self._sigterm.close()
