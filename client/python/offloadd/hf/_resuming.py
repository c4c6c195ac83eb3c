"""Finds and loads a checkpoint of this Trainer, of DeepSpeed's, or of the stock one. Collective."""

import logging
from pathlib import Path
from typing import Any

from .._engine import checkpoint, checkpoint_folder, pickles
from .._engine.collectives import gather, together
from .._errors import ConfigError
from . import _checkpoints
from ._engine_setup import EngineSetup
from ._saving import is_peft

_log = logging.getLogger("offloadd")


def check(folder: Any) -> None:
    together(lambda: None if folder is None else _checkpoints.check_own_share(Path(folder)))


def last_checkpoint(output: str, quiet: bool) -> str | None:
    """The last whole one in `output`, once its files are checked."""
    folder = gather(lambda: _checkpoints.last_in(Path(output), quiet))[0]
    check(folder)
    return folder


def load_weights(setup: EngineSetup, folder: str) -> None:
    placement = setup.place()
    if checkpoint_folder.find(folder) and setup.engine:
        setup.engine.load_checkpoint(folder, load_module_only=True)
        return
    source = together(lambda: placement.source_for(folder))
    needed = [name for name, tensor in placement.tensors().items() if tensor.requires_grad]
    placement.fill(source, placement.match(source, repr(folder), needed))


def load_training_state(trainer: Any, setup: EngineSetup, folder: str | None) -> None:
    if folder is None or setup.engine is None:
        return
    if setup.has_resumed:
        pass
    elif checkpoint_folder.find(folder):
        setup.engine.load_checkpoint(folder, load_module_strict=not is_peft(trainer.model))
    elif (stock := Path(folder, "optimizer.pt")).exists():
        state = pickles.load(stock)[0]
        if setup.config.optimizer and len(state["param_groups"]) > len(
            trainer.optimizer.param_groups
        ):
            raise ConfigError(
                f"{folder!r} was trained with Trainer's own optimizer, which groups the "
                'parameters in another way: remove the "optimizer" section from the config'
            )
        load_weights(setup, folder)
        trainer.optimizer.load_state_dict(state)
    else:
        load_weights(setup, folder)
        _log.warning("offloadd: %r has no optimizer state, so the moments start at zero", folder)
    if (path := Path(folder, "scheduler.pt")).exists():
        state = checkpoint.with_empty_groups(pickles.load(path)[0], trainer.lr_scheduler)
        trainer.lr_scheduler.load_state_dict(state)
    setup.engine.global_steps = trainer.state.global_step
