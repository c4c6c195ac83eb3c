"""Trainer's own position, which a named job keeps with each step."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sized
from typing import Any

import torch
import transformers

from .. import _internals
from .._engine import pickles
from .._errors import ConfigError
from . import _generators


def capture(trainer: Any) -> dict[str, Any]:
    """As a checkpoint would have it after the step that is under way, less the log."""
    state = dataclasses.replace(trainer.state, log_history=[], stateful_callbacks=[])
    state.global_step += 1
    return {
        "state": dataclasses.asdict(state),
        "generators": _generators.capture(trainer.args),
        "run": _identity(trainer),
    }


def _identity(trainer: Any) -> dict[str, object]:
    """What tells one training from the next in a sweep or a pipeline."""
    args, data = trainer.args, trainer.train_dataset
    return {
        "output_dir": os.path.realpath(args.output_dir),
        "learning_rate": args.learning_rate,
        "seed": args.seed,
        "the number of examples": len(data) if isinstance(data, Sized) else None,
    }


def check_is_own(trainer: Any, kept: dict[str, Any]) -> None:
    for what, ours in _identity(trainer).items():
        if (theirs := kept.get("run", {}).get(what, ours)) != ours:
            raise ConfigError(
                f"the live job is another training: {what} was {theirs!r}, and is now {ours!r}. "
                "Use another job name, or free the job with offloadctl drop"
            )


def finish_step(trainer: Any, folder: str, named: dict[str, Any]) -> None:
    """Makes the evaluation and the save that were due after the resumed step.

    The job was kept before them, and they may choose the best model or change the learning rate.
    `named` holds the arguments of the Trainer's method for an epoch.
    """
    args, state, control = trainer.args, trainer.state, trainer.control
    flow, each = transformers.DefaultFlowCallback(), named["num_update_steps_per_epoch"]
    state.epoch = state.global_step / each
    _generators.restore(pickles.load(path := _generators.file_in(folder, args))[0])
    ends_epoch = state.global_step % each == 0 or state.global_step >= state.max_steps
    for event in (flow.on_step_end, *[flow.on_epoch_end] * ends_epoch):
        event(args, state, control)
        control.should_log = False
        _internals.save_and_evaluate(trainer, named)
    torch.save(_generators.capture(args), path)


@contextlib.contextmanager
def as_checkpoint(trainer: Any, kept: dict[str, Any]) -> Iterator[str]:
    """Trainer takes its position only from a folder."""
    with tempfile.TemporaryDirectory(prefix="offloadd-live-") as folder:
        state = transformers.TrainerState(**kept["state"])
        state.stateful_callbacks = transformers.TrainerState(
            stateful_callbacks=[
                callback
                for callback in [*trainer.callback_handler.callbacks, trainer.control]
                if isinstance(callback, transformers.trainer_callback.ExportableState)
            ]
        ).stateful_callbacks
        state.save_to_json(os.path.join(folder, "trainer_state.json"))
        torch.save(kept["generators"], _generators.file_in(folder, trainer.args))
        yield folder
