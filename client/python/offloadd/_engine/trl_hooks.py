"""What TRL removes and installs again around generate() at stage 3.

DeepSpeed's hooks would free weights that GatheredParameters holds. offloadd has no such hooks, so
there is nothing here to remove.
"""

from typing import Any

from torch import nn


class _NoWeights(nn.Module):
    def ds_external_parameters(self) -> list[Any]:
        return []


class NoHooks:
    def __init__(self) -> None:
        self.module = _NoWeights()
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        """There is nothing to install."""
