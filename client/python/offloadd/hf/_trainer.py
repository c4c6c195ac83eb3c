"""Trainer, with an engine in the place of its optimizer and of DDP.

Its methods all override the stock Trainer's, so that none can collide with a subclass's own.
"""

import contextlib
import copy
import functools
import os
import weakref
from typing import Any

import torch
import transformers

from .. import _internals
from .._config.config import Config
from .._engine import pickles
from .._engine.collectives import settle, together
from .._engine.stepper import exit_after_saving
from .._errors import ConfigError
from .._parallel.sigterm import SigtermWatch
from . import _arguments, _generators, _live_state, _loading, _resuming, _saving
from ._accelerator import Accelerator
from ._attributes import replacing
from ._clipping import Clipping
from ._engine_setup import EngineSetup

_STOCK = transformers.Trainer  # A script may put ours under that name.
# These only save the GPU's memory or time, which the daemon's AdamW does too.
_ADAMW = [
    "adamw_torch_fused",
    "adamw_apex_fused",
    "adamw_bnb_8bit",
    "adamw_8bit",
    "adamw_torch_4bit",
    "adamw_torch_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
]


def _watch_for_sigterm(config: Config, output: str, is_asked: bool) -> SigtermWatch | None:
    setting = config["offloadd.save_on_sigterm"]
    if isinstance(setting, str) and os.path.realpath(setting) != os.path.realpath(output):
        raise ConfigError(
            f"offloadd.save_on_sigterm is {setting!r}, but Trainer saves in its output_dir, "
            f"{output!r}: write true"
        )
    return SigtermWatch() if setting or is_asked else None


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """transformers.Trainer, with its arguments. See docs/deepspeed.md."""

    optimizer: Any
    lr_scheduler: Any
    _is_in_live_step = False  # A resumed job has yet to evaluate and save after its last step.
    _arguments_class: Any = _arguments.TrainingArguments

    def __init__(self, model: Any = None, args: Any = None, *others: Any, **named: Any) -> None:
        args = args or self._arguments_class("tmp_trainer")
        _loading.end(model)
        _arguments.adopt(args)
        self._engine_setup = EngineSetup(self, args)
        self._saved_step: int | None = None  # In this run.
        self._sigterm: SigtermWatch | None = None
        # Its own handler would save on each rank at another moment, even inside a step.
        self._saves_on_sigterm = bool(getattr(args, "enable_jit_checkpoint", False))
        with replacing(args, enable_jit_checkpoint=False):
            super().__init__(model, args, *others, **named)

    def call_model_init(self, trial: Any = None) -> Any:
        _loading.begin(self._engine_setup.config, self.args)
        try:
            model = super().call_model_init(trial)
        finally:
            _loading.stop()
        _loading.end(model)
        return model

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator
        self.accelerator.trainer = weakref.proxy(self)
        self.accelerator.setup = weakref.proxy(self._engine_setup)
        self.accelerator.clipping = Clipping()

    def _move_model_to_device(self, model: object, device: object) -> None:
        """The Trainer's own is cast and sharded first, when training or evaluation starts."""
        if model is not getattr(self, "model", model):
            super()._move_model_to_device(model, device)

    def evaluation_loop(self, *arguments: Any, **named: Any) -> Any:
        settle()
        if not self._engine_setup.is_placed:
            self._engine_setup.join_ranks()
            together(lambda: self._engine_setup.place().broadcast())
        return super().evaluation_loop(*arguments, **named)

    def _maybe_log_save_evaluate(self, *arguments: Any, **named: Any) -> None:
        control, stops = self.control, self._sigterm and self._sigterm.arrived()
        if stops:
            control.should_evaluate = False  # There may be only seconds left.
            control.should_save = self._saved_step != self.state.global_step
        if control.should_evaluate or control.should_save or control.should_training_stop:
            settle()  # Callbacks follow, which often use the model on one rank alone.
        super()._maybe_log_save_evaluate(*arguments, **named)
        if stops and (engine := self._engine_setup.engine):
            exit_after_saving(engine.global_steps, self.args.output_dir)

    def _prepare_input(self, data: Any) -> Any:
        data = super()._prepare_input(data)
        placement = self._engine_setup.placement
        dtype = placement.dtype if placement else None
        floating = isinstance(data, torch.Tensor) and data.is_floating_point()
        return data.to(dtype) if dtype and floating else data

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> Any:
        if args.optim.value in _ADAMW:
            args = copy.copy(args)
            args.optim = type(args.optim)("adamw_torch")
        return _STOCK.get_optimizer_cls_and_kwargs(args, model)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **named: Any) -> Any:
        folder = resume_from_checkpoint or None
        self._engine_setup.join_ranks()
        if folder is True:
            folder = _resuming.last_checkpoint(self.args.output_dir, self.args.process_index > 0)
            if folder is None:
                raise ConfigError(f"there is no whole checkpoint in {self.args.output_dir!r}")
        elif folder is not None:
            _resuming.check(folder)
        return super().train(folder, *arguments, **named)

    def _inner_training_loop(
        self,
        batch_size: Any = None,
        args: Any = None,
        resume_from_checkpoint: Any = None,
        **named: Any,
    ) -> Any:
        setup = self._engine_setup
        _internals.set_train_batch_size(self, batch_size)
        setup.has_resumed, self._saved_step = False, None
        self.accelerator.clipping = Clipping()
        folder, setting = resume_from_checkpoint, setup.config["offloadd.resume"]
        steps = together(
            lambda: self.set_initial_training_values(args, self.get_train_dataloader())
        )[-1]
        if folder is None and isinstance(setting, str):
            folder = _resuming.last_checkpoint(setting, self.args.process_index > 0)
        kept = together(lambda: setup.start(steps, folder))
        if kept and "own_scheduler" in kept:
            raise ConfigError("the live job is the stock Trainer's: resume it with that Trainer")
        if kept:
            _live_state.check_is_own(self, kept)
        self._is_in_live_step = bool(kept)
        source = _live_state.as_checkpoint(self, kept) if kept else contextlib.nullcontext(folder)
        # The stock loop calls these again, and a script's own may make new ones every time.
        made = {"create_optimizer": self.optimizer, "create_scheduler": self.lr_scheduler}
        creators = {name: lambda *_, it=it, **__: it for name, it in made.items()}
        self._sigterm = _watch_for_sigterm(
            setup.config, self.args.output_dir, self._saves_on_sigterm
        )
        with (
            self._sigterm or contextlib.nullcontext(),
            source as folder,
            replacing(self, **creators),
        ):
            output = super()._inner_training_loop(
                batch_size, args=args, resume_from_checkpoint=folder, **named
            )
        settle()
        return output

    def _run_epoch(self, **named: Any) -> None:
        if self._is_in_live_step:
            self._is_in_live_step = False
            _live_state.finish_step(self, named["resume_from_checkpoint"], named)
            if self.control.should_training_stop:
                return
        super()._run_epoch(**named)

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **named: Any) -> None:
        stock_save = functools.partial(super()._save_checkpoint, model, trial, *arguments, **named)
        self._engine_setup.join_ranks()
        _saving.save_checkpoint(self, trial, stock_save)
        self._saved_step = self.state.global_step

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if engine := self._engine_setup.engine:
            engine.save_checkpoint(
                output_dir, exclude_frozen_parameters=_saving.is_peft(self.model)
            )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes whole weights. With stage 3, all ranks must call it."""
        settle()
        placement = self._engine_setup.placement
        if placement is None or not placement.sharded:
            return super().save_model(output_dir, _internal_call)  # type: ignore[no-any-return]
        _saving.save_sharded_model(self, placement, output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: object = None) -> None:
        """The weights come with the optimizer's state, once the model is placed."""

    def _load_best_model(self) -> None:
        folder = self.state.best_model_checkpoint
        _resuming.check(folder)
        together(lambda: _resuming.load_weights(self._engine_setup, folder))

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        together(lambda: _resuming.load_training_state(self, self._engine_setup, folder))

    def _load_rng_state(self, folder: str | None) -> None:
        if folder is not None and (path := _generators.file_in(folder, self.args)).exists():
            _generators.restore(pickles.load(path)[0])
        else:
            super()._load_rng_state(folder)

    def _load_scaler(self, checkpoint: object) -> None:
        """The loss scale is the optimizer's."""


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """transformers.Seq2SeqTrainer, with its arguments."""

    _arguments_class = _arguments.Seq2SeqTrainingArguments
