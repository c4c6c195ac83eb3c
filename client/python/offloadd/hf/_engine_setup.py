"""Makes the engine, the optimizer and the scheduler that a Trainer trains with."""

import math
import weakref
from typing import Any, cast

import torch
from transformers.trainer import Trainer

from .. import _internals
from .._engine import launch, optimizers
from .._engine.collectives import together
from .._engine.engine import Engine
from .._engine.initialize import scheduler_of
from .._engine.placement import Placement
from .._engine.state import EngineState
from .._engine.stepper import Stepper
from .._optim.optimizer import core_of
from .._tensors import shards
from . import _live_state, _settings


class EngineSetup:
    """Owns the engine, and sets the Trainer's `optimizer` and `lr_scheduler`.

    It refers to its Trainer weakly. Its methods are collective.
    """

    def __init__(self, trainer: Any, args: Any) -> None:
        self.config = _settings.config_of(args, quiet=False)
        self.placement: Placement | None = None
        self.engine: Engine | None = None
        self.has_resumed = False  # In this run, by the config's `offloadd.resume`.
        self._trainer = cast(Any, weakref.proxy(trainer))
        self._owns_scheduler = False
        self._first_rates: list[float] = []

    def join_ranks(self) -> None:
        launch.init_distributed("nccl" if self._trainer.args.device.type == "cuda" else "gloo")

    @property
    def is_placed(self) -> bool:
        return self.placement is not None and self.placement.model is self._trainer.model

    def place(self) -> Placement:
        """Casts, shards and moves the Trainer's model, unless that is done."""
        if self.placement is None or not self.is_placed:
            self._destroy_engine()  # model_init has made another model.
            self.join_ranks()
            model, args = self._trainer.model, self._trainer.args
            device = args.device if args.device.type == "cuda" else torch.device("cpu")
            rank_groups = launch.RankGroups.of(None)
            self.placement = together(lambda: Placement(model, self.config, rank_groups, device))
            if args.torch_compile:
                model.compile(backend=args.torch_compile_backend, mode=args.torch_compile_mode)
        return self.placement

    def _destroy_engine(self) -> None:
        if self.engine:
            self.engine.destroy()
            self.engine = None

    def start(self, steps: int, folder: str | None) -> Any:
        """Returns what was kept with a live job's last step, if one was resumed."""
        trainer, args, old = self._trainer, self._trainer.args, self.engine
        self.config = config = _settings.config_of(args, quiet=True)  # A sweep changes them.
        if old and old.module is trainer.model and old.optimizer is trainer.optimizer:
            trainer.optimizer.max_grad_norm = max(config["gradient_clipping"], 0)
            self._schedule(steps)
            old.lr_scheduler = trainer.lr_scheduler
            return None
        self._destroy_engine()
        if old and trainer.optimizer is old.optimizer:
            trainer.optimizer = None
        _settings.tell_winners(config, args, self._has_own_optimizer(), self._has_own_scheduler())
        shards.reshard(trainer.model)
        spec = self._optimizer_spec()
        placement = self.place()
        optimizer = optimizers.build(spec, config, placement, args.gradient_accumulation_steps > 1)
        trainer.optimizer = optimizer
        self._first_rates = [group["lr"] for group in optimizer.param_groups]
        self._schedule(steps)
        state = EngineState(placement, config, optimizer, trainer.lr_scheduler)
        stepper = Stepper(state, lambda: _live_state.capture(trainer))
        self.engine = Engine(state, stepper)
        kept = stepper.start(folder)
        _follow_steps(optimizer, trainer, stepper)
        self.has_resumed = state.global_steps > 0
        return kept

    def _overrides(self, method: str) -> bool:
        stock = getattr(Trainer, method)
        return getattr(getattr(self._trainer, method), "__func__", None) is not stock

    def _has_own_optimizer(self) -> bool:
        trainer = self._trainer
        given = trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None
        return given or self._overrides("create_optimizer")

    def _has_own_scheduler(self) -> bool:
        given = self._trainer.lr_scheduler is not None and not self._owns_scheduler
        return given or self._overrides("create_scheduler")

    def _optimizer_spec(self) -> optimizers.OptimizerSpec:
        trainer = self._trainer
        if self.config.optimizer and not self._has_own_optimizer():
            trainable = [param for param in trainer.model.parameters() if param.requires_grad]
            return optimizers.from_config(self.config, [{"params": trainable}])
        if trainer.optimizer is None:
            trainer.create_optimizer()
        return optimizers.from_caller(trainer.optimizer)

    def _schedule(self, steps: int) -> None:
        trainer = self._trainer
        if trainer.lr_scheduler is None or self._owns_scheduler:
            trainer.lr_scheduler, self._owns_scheduler = None, True
            for group, rate in zip(trainer.optimizer.param_groups, self._first_rates, strict=False):
                group["lr"] = rate  # Schedules take their peak from it.
            if self.config.scheduler and not self._overrides("create_scheduler"):
                _settings.fill_schedule(self.config, trainer.args, steps)
                trainer.lr_scheduler = scheduler_of(self.config, trainer.optimizer)
            else:
                trainer.create_scheduler(steps, trainer.optimizer)
            _internals.keep_scheduler(trainer)
        elif hasattr(trainer.lr_scheduler, "optimizer"):
            trainer.lr_scheduler.optimizer = trainer.optimizer


def _follow_steps(optimizer: optimizers.Managed, trainer: Any, stepper: Stepper) -> None:
    """The stock loop asks for max_grad_norm by calling clip_grad_norm_, as a subclass may."""

    def before(*_: object) -> None:
        limit = trainer.accelerator.clipping.limit
        optimizer.max_grad_norm = limit if limit < math.inf else 0

    def after(*_: object) -> None:
        trainer.accelerator.clipping.finish(core_of(optimizer).record.last.grad_norm)
        stepper.reporter.report_step()

    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)
