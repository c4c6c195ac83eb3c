"""Turns calls of clip_grad_norm_ into the clipping that the optimizer's step does."""

import math
from typing import Any

import torch

from .._errors import ConfigError


class _LaterNorm(torch.Tensor):
    """Has no value until the step has found the norm, and is a plain tensor from then on."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise ConfigError(
            "the gradient norm is known only after the optimizer's step: read clip_grad_norm_'s "
            "result in a callback's on_optimizer_step or later. A step whose norm is not finite "
            "is skipped without your help"
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return "<gradient norm, known after the step>"


class Clipping:
    """The calls of one step. Clipping twice is clipping to the lower limit."""

    def __init__(self) -> None:
        self.limit = math.inf
        self._results: list[tuple[torch.Tensor, float]] = []  # With the limit before each.

    def add(self, max_norm: float) -> torch.Tensor:
        result = torch.tensor(math.nan, dtype=torch.float64, device="cpu")
        result.__class__ = _LaterNorm
        self._results.append((result, self.limit))
        self.limit = min(self.limit, max_norm)
        return result

    def finish(self, norm: float) -> None:
        for result, limit in self._results:
            result.__class__ = torch.Tensor
            result.fill_(min(norm, limit) if math.isfinite(norm) else norm)
        self.limit, self._results = math.inf, []
