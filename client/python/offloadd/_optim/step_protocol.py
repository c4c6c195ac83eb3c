"""What torch puts around an optimizer's step(): its hooks, and GradScaler's attributes."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .core import Core


class StepProtocol(torch.optim.Optimizer):
    # GradScaler then calls step() on an overflow too, and leaves the unscaling to it.
    _step_supports_amp_scaling = True
    _core: Core
    _step_is_answered = False  # The other ranks have heard from this one in this step().

    @property
    def grad_scale(self) -> Any:
        """GradScaler multiplies by what it finds here, and then sets `found_inf`. If that is set
        already, both are left from a step that raised, and must not count a second time."""
        if self._core.grad_scale is None or hasattr(self, "found_inf"):
            raise AttributeError("grad_scale")
        return self._core.grad_scale

    @grad_scale.setter
    def grad_scale(self, scale: Any) -> None:
        self._core.grad_scale = scale

    @grad_scale.deleter
    def grad_scale(self) -> None:
        self._core.grad_scale = None

    def _refuse_step(self, error: Exception) -> None:
        """Takes this rank's part in a step that cannot begin, so that the others get its error."""
        raise NotImplementedError

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps step() in this. It sees the errors of pre-hooks and of a closure too."""
        with_hooks = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: StepProtocol, *args: Any, **kwargs: Any) -> Any:
            self._step_is_answered = False
            try:
                return with_hooks(self, *args, **kwargs)
            except Exception as error:
                if not self._step_is_answered:
                    self._step_is_answered = True
                    self._refuse_step(error)
                raise

        return step
