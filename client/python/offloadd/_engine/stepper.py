"""Takes an engine through its passes and steps."""

import logging
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .. import _internals
from .._config import rules
from .._errors import CapacityError, ConfigError
from .._optim.optimizer import core_of
from .._parallel.data_parallel import DataParallel
from .._parallel.sigterm import EXIT_STATUS, SigtermWatch
from .._parallel.streaming import Streamer
from . import resume
from .collectives import meet
from .optimizers import Managed
from .reporter import Reporter
from .state import EngineState


def exit_after_saving(step: int, folder: object) -> NoReturn:
    if dist.get_rank() == 0:
        told = "offloadd: stopping on SIGTERM, with step %d saved in %r"
        logging.getLogger("offloadd").warning(told, step, folder)
    raise SystemExit(EXIT_STATUS)


class Stepper:
    """Making one is collective.

    A script may call the optimizer's step() itself, as Trainer does, so the work around an update
    hangs on the optimizer's hooks. They keep this object alive for as long as the optimizer is.
    """

    def __init__(
        self, engine: EngineState, host_state: Callable[[], object] = lambda: None
    ) -> None:
        """`host_state` gives what a named job keeps with each step for the engine's owner."""
        self.reporter = Reporter(engine)
        self.run_model: Callable[..., Any] = engine.placement.model.__call__
        self.forced_boundary: bool | None = None
        self.is_syncing = True  # False inside no_sync().
        self.was_applied = False
        self.grad_norm: float | None = None  # Of the last step that was applied.
        self.sigterm: SigtermWatch | None = None
        self._engine = engine
        self._live_record = resume.LiveRecord(engine, host_state)

    def start(self, folder: Any = None) -> object:
        """Opens the job. If that resumes live state, returns what `host_state` gave with it."""
        engine, optimizer = self._engine, self._engine.optimizer
        if optimizer is None:
            engine.placement.broadcast()
            return None
        found = resume.arrange(engine, folder)
        bucket = rules.bucket_size(engine.config)
        meet()
        model, early = engine.placement.model, rules.early_update(engine.config)
        wrapped = DataParallel(
            model, optimizer, bucket, broadcast_buffers=False, early_update=early
        )
        if engine.streamer and engine.config["offloadd.accumulate_on_device"]:
            engine.streamer.keeps_sum = lambda: not self._is_at_boundary()
        self.run_model = wrapped.__call__
        core_of(optimizer).on_commit = self._count_step
        optimizer.register_step_pre_hook(self._before_update)
        optimizer.register_step_post_hook(self._after_update)
        engine.placement.rest()
        return resume.finish(engine, found)

    def watch_for_sigterm(self) -> None:
        if self._engine.optimizer and rules.sigterm_folder(self._engine.config):
            self.sigterm = SigtermWatch()
            weakref.finalize(self, self.sigterm.close).atexit = False  # type: ignore[misc]

    def scale(self, loss: torch.Tensor, scale_wrt_gas: bool) -> torch.Tensor:
        optimizer, accumulation = self._engine.need_optimizer(), self._engine.accumulation
        self._engine.catch_up()
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ConfigError("the loss must be a tensor of one element")
        share = loss.float() / accumulation.passes if scale_wrt_gas else loss.float()
        if self.reporter.monitor.enabled:
            accumulation.loss = accumulation.loss + share.detach()
        scaled = optimizer.scale(share).clone()
        scaled.register_hook(self._begin_pass)  # type: ignore[no-untyped-call]
        return scaled

    def _begin_pass(self, _: object) -> None:
        Streamer.announced = _internals.backward_id(), self._engine.need_optimizer().loss_scale
        if streamer := self._engine.streamer:
            streamer.begin_pass()  # The forward pass may have gone around the engine.
        self._engine.placement.begin_pass()

    def backward(self, loss: torch.Tensor, retain_graph: bool, scale_wrt_gas: bool) -> torch.Tensor:
        accumulation = self._engine.accumulation
        scaled = self.scale(loss, scale_wrt_gas)
        try:
            scaled.backward(retain_graph=retain_graph)  # type: ignore[no-untyped-call]
            if self.forced_boundary is False:  # Accelerate calls no step() after such a pass.
                self._seal()
            return loss / accumulation.passes if scale_wrt_gas else loss
        except CapacityError:  # This pass was refused, and the earlier ones stay.
            raise
        except BaseException:
            accumulation.must_be_dropped = True  # The script cannot tell how far the pass has come.
            raise

    def is_at_boundary(self) -> bool:
        """Whether the coming step() updates the weights."""
        self._engine.catch_up()
        return self._is_at_boundary()

    def _is_at_boundary(self) -> bool:
        if self.forced_boundary is not None:
            return self.forced_boundary
        accumulates = self._engine.config["managed_gradient_accumulation"]
        return self._engine.accumulation.is_at_last_pass or not accumulates

    def step(self, lr_kwargs: dict[str, Any]) -> bool:
        """Ends a micro-batch. Returns whether a rank has had SIGTERM."""
        optimizer = self._engine.need_optimizer()
        return self._engine.calls.run(lambda: self._step(optimizer, lr_kwargs))

    def _step(self, optimizer: Managed, lr_kwargs: dict[str, Any]) -> bool:
        engine, updates = self._engine, self.is_at_boundary()
        if not self.is_syncing:
            error = ConfigError("step() cannot be called inside no_sync()")
            if updates:
                core_of(optimizer).refuse_step(error)
            raise error
        if updates:
            self._update(optimizer, lr_kwargs)
            return bool(self.sigterm and self.sigterm.arrived())
        self._seal()
        self.was_applied = False
        engine.accumulation.taken += 1
        engine.progress.micro_steps += 1
        return False

    def _seal(self) -> None:
        if streamer := self._engine.streamer:
            streamer.seal()
            self._engine.accumulation.are_held = streamer.holds_sealed_passes

    def _update(self, optimizer: Managed, lr_kwargs: dict[str, Any]) -> None:
        engine = self._engine
        before = engine.progress.global_steps
        self.was_applied = False
        engine.progress.micro_steps += 1  # A named job keeps it with the step.
        try:
            optimizer.step()
        finally:
            if engine.progress.global_steps == before:
                engine.progress.micro_steps -= 1
            elif self.was_applied and engine.lr_scheduler is not None:
                engine.lr_scheduler.step(**lr_kwargs)
        self.reporter.report_step()

    def _divisor(self, optimizer: Managed) -> float:
        """For what scale() has not divided by."""
        engine, passes = self._engine, self._engine.accumulation.passes
        scales = engine.streamer.scales if engine.streamer else set()
        bare = None in scales
        if bare and optimizer.loss_scale != 1:
            raise ConfigError("with a loss scale, call engine.backward(loss), not loss.backward()")
        if bare and len(scales) > 1 and passes > 1:
            raise ConfigError("one step has both engine.backward(loss) and loss.backward()")
        if scales - {None, optimizer.loss_scale}:
            raise ConfigError(
                "another engine's backward pass, with another loss scale, has reached this model: "
                "call zero_grad() after it, or freeze this model during it"
            )
        summed = engine.config["gradient_allreduce_op"] == "sum"
        ranks = engine.placement.groups.data.size() if summed else 1
        return (passes if bare else 1) / ranks

    def _before_update(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._engine.placement.meet("step()", writes=True)
        self._engine.catch_up()
        self._engine.check_loaded()
        optimizer.grad_scale = self._divisor(optimizer)
        self._engine.placement.rest()
        self.reporter.note_times()
        if self._engine.config["offloadd.job"]:
            kwargs = {**kwargs, "extra": self._live_record.extra()}
        return args, kwargs

    def _count_step(self) -> None:
        engine = self._engine
        last = core_of(engine.need_optimizer()).record.last
        self.reporter.note_loss()
        engine.accumulation.restart()
        self.was_applied = not last.skipped
        if self.was_applied:
            self.grad_norm = last.grad_norm
        engine.progress.count_step(engine.accumulation.samples, last.skipped)

    def _after_update(self, *_: object) -> None:
        self._engine.placement.rest()
        self.reporter.write_loss()
