"""Takes a stock Trainer, under `python -m offloadd run`, to the step from which its job resumes.

That Trainer learns its position only from a checkpoint that the script names, and has done so by
the time it calls initialize(). So this replaces one method of that one Trainer, until its first
epoch has begun. Without a named job or `resume`, it changes nothing.
"""

import contextlib
import inspect
import logging
import weakref
from pathlib import Path
from typing import Any

import transformers

from .. import _internals
from .._config.config import Config
from .._engine import pickles
from .._engine.engine import Engine
from .._engine.initialize import Owner
from .._errors import ConfigError
from . import _callers, _live_state, _resuming

_POSITION = ("global_step", "epoch", "num_input_tokens_seen", "total_flos")
_EPOCH_ARGUMENTS = {
    *("epoch", "epochs_trained", "num_update_steps_per_epoch", "resume_from_checkpoint"),
    "steps_trained_in_current_epoch",
}
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")


def calling() -> Owner | None:
    for frame in _callers.trainer_frames():
        if frame.f_code.co_name == _internals.TRAINING_LOOP_METHOD:
            return _StockTrainer(frame.f_locals["self"], frame.f_locals["resume_from_checkpoint"])
    return None


class _StockTrainer(Owner):
    def __init__(self, trainer: Any, scripts_folder: str | None) -> None:
        self._trainer: Any = weakref.proxy(trainer)
        self._scripts_folder = self._folder = scripts_folder
        self._has_own_scheduler = False

    def checkpoint(self, config: Config) -> str | None:
        if config["offloadd.save_on_sigterm"]:
            raise ConfigError(
                "offloadd.save_on_sigterm cannot save the stock Trainer's position: name the job "
                "and resume it, or import Trainer from offloadd.hf"
            )
        setting = config["offloadd.resume"]
        method = getattr(transformers.trainer.Trainer, _internals.EPOCH_METHOD, lambda: None)
        if setting and not inspect.signature(method).parameters.keys() >= _EPOCH_ARGUMENTS:
            raise ConfigError(
                f"the Trainer of transformers {transformers.__version__} cannot be taken to a "
                "job's step: leave out resume, and use resume_from_checkpoint"
            )
        if self._folder is None and isinstance(setting, str):
            self._folder = _resuming.last_checkpoint(setting, self._trainer.args.process_index > 0)
        return self._folder

    def capture(self) -> dict[str, Any]:
        own = self._trainer.lr_scheduler.state_dict() if self._has_own_scheduler else None
        return _live_state.capture(self._trainer) | {"own_scheduler": own}

    def take_up(self, engine: Engine, kept: Any) -> None:
        self._has_own_scheduler = engine.lr_scheduler is None
        if not engine.global_steps or (kept is None and self._scripts_folder):
            return
        stack = contextlib.ExitStack()
        if kept is not None and "own_scheduler" in kept:
            _live_state.check_is_own(self._trainer, kept)
            folder = stack.enter_context(_live_state.as_checkpoint(self._trainer, kept))
            schedule = kept["own_scheduler"]
            if self._scripts_folder:  # The Trainer is about to go back to that older step.
                _answer_once(engine, "load_checkpoint", (self._scripts_folder, {}))
        elif kept is None and self._folder:
            folder, path = self._folder, Path(self._folder, "scheduler.pt")
            schedule = pickles.load(path)[0] if self._has_own_scheduler else None
        else:
            raise ConfigError("the live job is not this Trainer's: use another job name")
        state = transformers.TrainerState.load_from_json(Path(folder, "trainer_state.json"))
        for name in (*_POSITION, *_BEST, *["log_history"] * bool(state.log_history)):
            setattr(self._trainer.state, name, getattr(state, name))
        advances = kept is not None and not engine.optimizer.overflow  # type: ignore[union-attr]
        _begin_at(
            self._trainer, folder, _Schedule(engine, schedule, advances), kept is not None, stack
        )


def _answer_once(thing: object, method: str, answer: object) -> None:
    def once(*_: object, **__: object) -> object:
        del vars(thing)[method]
        return answer

    vars(thing)[method] = once


class _Schedule:
    """The Trainer makes its scheduler only after initialize(), which resets the learning rates."""

    def __init__(self, engine: Any, state: Any, advances: bool) -> None:
        self._state, self._advances = state, advances
        self._rates = [(group, group["lr"]) for group in engine.optimizer.param_groups]

    def restore(self, scheduler: Any) -> None:
        if self._state is None:
            return
        scheduler.load_state_dict(self._state)
        for group, rate in self._rates:
            group["lr"] = rate
        if self._advances and not hasattr(scheduler, "patience"):  # That kind needs a metric.
            scheduler.step()


def _begin_at(
    trainer: Any, folder: str, schedule: _Schedule, is_live: bool, stack: contextlib.ExitStack
) -> None:
    def run_epoch(**named: Any) -> None:
        args, state = trainer.args, trainer.state
        epochs, steps = divmod(state.global_step, named["num_update_steps_per_epoch"])
        is_over = state.global_step >= state.max_steps
        if named["epoch"] < epochs and not is_over:
            return
        delattr(trainer, _internals.EPOCH_METHOD)
        schedule.restore(trainer.lr_scheduler)
        batches = 0 if args.ignore_data_skip else steps * args.gradient_accumulation_steps
        position = {"epochs_trained": epochs, "steps_trained_in_current_epoch": batches}
        with stack:
            if is_live:
                _live_state.finish_step(trainer, folder, named)
            if is_over:
                trainer.control.should_training_stop = True
                told = "offloadd: the job had reached its last step, so nothing more is trained"
                logging.getLogger("offloadd").warning(told)
            elif not trainer.control.should_training_stop:
                stock = getattr(trainer, _internals.EPOCH_METHOD)
                stock(**named | position | {"resume_from_checkpoint": folder})

    setattr(trainer, _internals.EPOCH_METHOD, run_epoch)
