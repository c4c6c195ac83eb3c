"""Refuses two ways in which Accelerate would silently change what an optimizer does."""

import os
import sys
from pathlib import Path

from .._errors import ConfigError


def check_not_replaced() -> None:
    """Its DeepSpeed plugin swaps the optimizer for one of DeepSpeed's, even of another kind."""
    uses_plugin = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    if uses_plugin and not any("_stand_in" in Path(each).parts for each in sys.path):
        raise ConfigError(
            "Accelerate's DeepSpeed plugin would replace this optimizer with DeepSpeed's: put "
            "`python -m offloadd run` before the command, or turn the plugin off"
        )


def check_not_accumulating() -> None:
    """accumulate() holds back only the steps of optimizers that prepare() has wrapped."""
    module = sys.modules.get("accelerate.state")
    if module is None or not (state := vars(module.GradientState())):
        return
    if not state.get("sync_gradients", True) and module.GradientState().num_steps > 1:
        raise ConfigError(
            "step() was called while Accelerate accumulates gradients, so every batch would be a "
            "step: call step() and zero_grad() only if accelerator.sync_gradients is true"
        )
