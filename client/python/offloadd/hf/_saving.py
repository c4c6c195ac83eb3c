"""Writes Trainer's checkpoints and final model, so that an error on one rank reaches all."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.trainer_utils import rotate_checkpoints

from .. import _internals
from .._engine.collectives import together
from .._engine.placement import Placement
from . import _checkpoints
from ._attributes import replacing


def is_peft(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def save_checkpoint(trainer: Any, trial: Any, stock_save: Callable[[], object]) -> None:
    """Older checkpoints are removed, and this one is uploaded, only once it is whole."""
    args, output = trainer.args, _internals.output_dir_of(trainer, trial)
    folder = Path(output, f"checkpoint-{trainer.state.global_step}")
    leads, limit = args.process_index == 0, args.save_total_limit
    save_model = trainer.save_model

    def save_model_together(*arguments: Any, **named: Any) -> None:
        together(lambda: save_model(*arguments, **named))
        args.save_total_limit = None  # Only now, since that has saved the arguments too.

    def clear_up() -> None:
        if args.push_to_hub:
            getattr(trainer, _internals.UPLOAD_METHOD)(str(folder))
        if args.should_save:
            rotate_checkpoints(
                output_dir=output,
                save_total_limit=limit,
                best_model_checkpoint=trainer.state.best_model_checkpoint,
                use_mtime=True,
            )

    together(lambda: _checkpoints.begin(folder) if leads else None)
    no_upload = {_internals.UPLOAD_METHOD: lambda _: None}
    with (
        replacing(trainer, save_model=save_model_together, **no_upload),
        replacing(args, save_total_limit=limit),
    ):
        together(stock_save)
    together(lambda: _checkpoints.finish(folder) if leads else None)
    together(clear_up)


def save_sharded_model(trainer: Any, placement: Placement, folder: str | None) -> None:
    """Gathers the weights, which the first rank then writes. Collective."""
    tensors = placement.tensors()
    if is_peft(trainer.model):  # It saves only adapters, and embeddings that were resized.
        tensors = {
            name: tensor
            for name, tensor in tensors.items()
            if ".base_layer." not in name or "embed" in name or "lm_head" in name
        }
    state, leads = placement.state_dict(tensors), trainer.args.process_index == 0
    together(lambda: _internals.save_weights(trainer, folder, state) if leads else None)
