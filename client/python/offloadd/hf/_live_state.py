"""Trainer's own position, which a named job keeps with each step."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from . import _generators


def capture(trainer: Any) -> dict[str, Any]:
    """As a checkpoint would have it after the step that is under way, less the log."""
    state = dataclasses.replace(trainer.state, log_history=[], stateful_callbacks=[])
    state.global_step += 1
    return {"state": dataclasses.asdict(state), "generators": _generators.capture(trainer.args)}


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
