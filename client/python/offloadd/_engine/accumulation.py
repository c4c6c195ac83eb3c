"""The micro-batches that make up one step."""

import torch

from .._errors import ConfigError


class Accumulation:
    def __init__(self, micro_batch: int, passes: int, ranks: int) -> None:
        self.micro_batch, self.passes, self._ranks = micro_batch, passes, ranks
        self.taken = 0  # Micro-batches since the last update.
        self.are_held = False  # The optimizer had their gradients, when last seen.
        self.must_be_dropped = False  # A backward pass has raised.
        self.loss: torch.Tensor | float = 0.0  # Their sum, for the monitors.

    @property
    def samples(self) -> int:
        """Of one step, on all ranks together."""
        return self.micro_batch * self.passes * self._ranks

    @property
    def is_at_last_pass(self) -> bool:
        return self.taken + 1 >= self.passes

    def set_samples(self, samples: int) -> None:
        """Changes the number of passes."""
        each = self.micro_batch * self._ranks
        if samples < each or samples % each:
            raise ConfigError(f"{samples} is not a multiple of one pass's {each} samples")
        self.passes = samples // each

    def restart(self) -> None:
        self.taken, self.loss = 0, 0.0
        self.are_held = self.must_be_dropped = False
