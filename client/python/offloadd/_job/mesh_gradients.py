"""Gradients on a mesh that other ranks must add to, or that only other ranks have."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._errors import ConfigError
from .._tensors import shards
from .binding import Binding
from .replicas import Replicas


def _is_placed_alike(grad: Any, param: Any) -> bool:
    return not shards.is_dtensor(grad) or grad.placements == param.placements


def _sum_of_bits(binding: Binding) -> int:
    pieces = torch.split(binding.flat_weights().view(torch.int16), 1 << 22)
    return int(sum(piece.sum() for piece in pieces))


class MeshGradients:
    """They wait for the step, where all ranks are sure to meet. Used on the call thread."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._waiting: dict[int, torch.Tensor] = {}  # By the binding's index.
        self._compared = 0  # How many bindings' replicas are known to have equal weights.
        self._passes = 0  # The backward passes whose gradients this rank has for the step.
        self._has_lost_passes = self._was_refused = False

    def note_pass(self) -> None:
        self._passes += 1

    def note_broken_pass(self) -> None:
        """The step's passes so far have been dropped, on this rank if on no other."""
        self._has_lost_passes, self._was_refused = True, False

    def note_step(self) -> None:
        self._passes, self._has_lost_passes, self._was_refused = 0, False, False

    def _needs_mean(self, binding: Binding) -> bool:
        return shards.is_averaged_in_step(binding.param, self._replicas.everyone.size)

    def keep_for_step(self, binding: Binding, grad: torch.Tensor) -> bool:
        """Returns whether it has done so. For any thread."""
        earlier = self._waiting.get(binding.index)
        is_ready = _is_placed_alike(grad, binding.param) and not self._needs_mean(binding)
        if is_ready and earlier is None:
            return False
        self._waiting[binding.index] = grad.detach() if earlier is None else earlier.float() + grad
        return True

    def drop(self, binding: Binding) -> None:
        self._waiting.pop(binding.index, None)

    def clear(self) -> None:
        self._waiting, self._passes = {}, 0
        self._has_lost_passes &= not self._was_refused

    def finish(
        self, bindings: Sequence[Binding], sent: set[int], send: Callable[..., None]
    ) -> None:
        """Sends them, and zeros where only other ranks have a gradient. Collective.

        `sent` has the ids of the parameters with a gradient on this rank.
        """
        self._compare_weights(bindings[self._compared :])
        self._compared = len(bindings)
        flags = [
            (id(b.param) in sent, not _is_placed_alike(self._waiting.get(b.index), b.param))
            for b in bindings
        ]
        everyone = self._replicas.everyone
        own = torch.tensor(
            [(self._has_lost_passes, self._passes), *flags], dtype=torch.int32, device="cpu"
        )
        rows = everyone.gathered(own.view(-1)).view(everyone.size, -1, 2)
        self._check_passes(*rows[:, 0].T.tolist())
        table = rows[:, 1:]
        counts = table.sum(0).tolist()
        if any(0 < having < everyone.size for having, _ in counts):
            self._check_copies(bindings, table[:, :, 0])
        for binding, (_, unlike) in zip(bindings, counts, strict=True):
            if 0 < unlike < everyone.size:
                raise ConfigError(
                    f"the gradient of {binding.spec.name!r} must still be reduced over its mesh, "
                    "but only some ranks have it so: use the parameter on all ranks"
                )
        due = {}  # A send may be refused on one rank alone, so all collectives come first.
        for binding, (having, _) in zip(bindings, counts, strict=True):
            is_there = id(binding.param) in sent and binding.index not in self._waiting
            if having and not is_there:
                due[binding] = self._reduced(binding)
        for binding, grad in reversed(due.items()):
            send(binding, grad)
            self.drop(binding)

    def _check_passes(self, has_lost: list[int], passes: list[int]) -> None:
        """Each has an entry for each rank. A rank that has lost passes may have run them again."""
        if any(has_lost) and len(set(passes)) > 1:
            self._was_refused = True
            raise ConfigError(
                f"a backward pass was cut short on rank {has_lost.index(1)}, which dropped the "
                f"step's gradients, so the ranks now have {min(passes)} to {max(passes)} passes: "
                "call zero_grad() on all ranks, and begin the step again"
            )

    def _reduced(self, binding: Binding) -> torch.Tensor:
        grad: Any = self._waiting.get(binding.index)
        if grad is None:
            grad = torch.zeros_like(binding.weights)
        elif not _is_placed_alike(grad, binding.param):
            grad = grad.redistribute(placements=binding.param.placements)  # type: ignore[attr-defined]
        local = shards.local(grad)
        if self._needs_mean(binding) and binding.share and binding.share.replicas:
            peers = self._replicas.peers(binding.share.replicas)
            local = peers.summed(local.float()).div_(peers.size)
        return local.to(binding.spec.grad_dtype)

    def _first_that_differs(self, bindings: Sequence[Binding], table: torch.Tensor) -> str | None:
        """Between any replicas. The table has a row for each rank. Collective."""
        everyone = self._replicas.everyone
        differs = [
            bool(b.share and (column[list(b.share.replicas)] != column[everyone.rank]).any())
            for b, column in zip(bindings, table.T, strict=True)
        ]
        counts = everyone.summed(torch.tensor(differs, dtype=torch.int32, device="cpu"))
        return bindings[int(counts.nonzero()[0])].spec.name if counts.any() else None

    def _check_copies(self, bindings: Sequence[Binding], has_gradient: torch.Tensor) -> None:
        trusted = [binding for binding in bindings if not self._needs_mean(binding)]
        if name := self._first_that_differs(trusted, has_gradient[:, [b.index for b in trusted]]):
            raise ConfigError(
                f"{name!r} is replicated, but only some of its copies have a gradient: use it on "
                "all ranks, or make it a plain tensor, whose gradients are averaged"
            )

    def _compare_weights(self, bindings: Sequence[Binding]) -> None:
        """Replicas that differ would end with a mixture of their weights."""
        copied = [binding for binding in bindings if self._replicas.is_copied[binding.index]]
        if not copied:
            return
        own = torch.tensor([_sum_of_bits(binding) for binding in copied], device="cpu")
        if name := self._first_that_differs(copied, self._replicas.everyone.gathered(own)):
            raise ConfigError(
                f"{name!r} has other values on other ranks, "
                "although it is not sharded over them. If those are copies, seed or broadcast "
                "them. If they are parts of one tensor, make that a DTensor"
            )
