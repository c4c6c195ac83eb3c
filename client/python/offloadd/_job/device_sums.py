"""Gradients that are summed on their own device, so that only a step's last pass sends them."""

import torch

from .binding import Binding


class DeviceSums:
    """Each sum has the dtype in which its gradient would be sent."""

    def __init__(self) -> None:
        self._sums: dict[int, tuple[Binding, torch.Tensor]] = {}  # By the binding's index.

    def add(self, binding: Binding, grad: torch.Tensor) -> None:
        if binding.index in self._sums:
            self._sums[binding.index][1].add_(grad.detach().view(-1))
        else:
            own = grad.detach().to(binding.spec.grad_dtype, copy=True)
            self._sums[binding.index] = binding, own.view(-1)

    def total_with(self, binding: Binding, grad: torch.Tensor) -> torch.Tensor:
        """The sum stays until drop(), so that a refused send loses nothing."""
        held = self._sums.get(binding.index)
        return grad if held is None else held[1] + grad.detach().view(-1)

    def last_first(self) -> list[tuple[Binding, torch.Tensor]]:
        return [self._sums[index] for index in sorted(self._sums, reverse=True)]

    def drop(self, binding: Binding) -> None:
        self._sums.pop(binding.index, None)

    def clear(self) -> None:
        self._sums = {}
