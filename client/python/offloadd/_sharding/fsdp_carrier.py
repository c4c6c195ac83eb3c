"""Has FSDP2 gather some weights in one collective, and reduce their gradients in one."""

import functools
from typing import Any

import torch
from torch import nn

from .. import _internals
from .shard import Shard
from .team import Team


class FsdpCarrier:
    """A module of our own that FSDP2 shards, over the memory of shards of one dtype and place.

    FSDP2 replaces the parameters and the class of what it shards, so it never gets the user's
    modules. Here each weight is flat and padded, so its shape cannot matter.
    """

    def __init__(self, team: Team, shards: list[Shard], reduce_dtype: torch.dtype | None) -> None:
        from torch.distributed import fsdp

        self.shards, first = shards, shards[0]
        self._module: Any = nn.Module()
        for place, shard in enumerate(shards):
            stub = torch.empty(len(shard.padded) * team.size, dtype=shard.dtype, device="meta")
            self._module.register_parameter(f"w{place}", nn.Parameter(stub, _trainable(shard)))
        # FSDP2 must not pin. It would copy each shard, and before torch 2.13 it would also run our
        # hook on a gradient that is still on its way to the host.
        offload = fsdp.CPUOffloadPolicy(pin_memory=False) if first.on_host else fsdp.OffloadPolicy()
        precision = fsdp.MixedPrecisionPolicy(reduce_dtype=reduce_dtype)
        mesh = team.mesh(first.device)
        fsdp.fully_shard(self._module, mesh=mesh, mp_policy=precision, offload_policy=offload)
        for (name, stub), shard in zip([*self._module.named_parameters()], shards, strict=True):
            param = _internals.dtensor_parameter_over(shard.padded, stub)
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(functools.partial(self._deliver, shard))  # type: ignore[no-untyped-call]
            setattr(self._module, name, param)
        self._fsdp = _internals.FsdpGroup(self._module, team.fsdp_context)
        team.fsdp_context = self._fsdp.context
        self._gathering: Any = None
        self._has_gathered = False
        self._errors: list[Exception] = []

    def begin_gather(self) -> None:
        if self._gathering is None:
            for shard in self.shards:
                shard.await_rows()
            self._gathering = self._module.unshard(async_op=True)

    def end_gather(self) -> dict[int, torch.Tensor]:
        """The whole weights by their shards' numbers. FSDP2 keeps no hold on them."""
        self.begin_gather()
        gathering, self._gathering = self._gathering, None
        gathering.wait()
        flats = self._fsdp.take_gathered()
        self._module.reshard()
        self._has_gathered = True
        for shard in self.shards:
            shard.after_use()
        return {s.number: s.unflattened(flat) for s, flat in zip(self.shards, flats, strict=True)}

    def reduce(self, chosen: set[int]) -> None:
        if not self._has_gathered:  # FSDP2 makes the places for gradients in its first gather.
            self.end_gather()
        self._fsdp.reduce(_flat_gradient(s) if s.number in chosen else None for s in self.shards)

    def _deliver(self, shard: Shard, param: torch.Tensor) -> None:
        """Runs on FSDP2's stream. An error waits, so that FSDP2's own state stays whole."""
        gradient, param.grad = param.grad, None
        if shard.receiver and gradient is not None and not self._errors:
            try:
                shard.receiver(_internals.local_tensor(gradient)[: shard.part[1]])
            except Exception as error:
                self._errors.append(error)
        shard.after_use()

    def take_error(self) -> Exception | None:
        return self._errors.pop() if self._errors else None

    def end_pass(self) -> None:
        self._fsdp.await_reductions()


def _trainable(shard: Shard) -> bool:
    return shard.dtype.is_floating_point and shard.dtype.itemsize > 1


def _flat_gradient(shard: Shard) -> torch.Tensor:
    flat = shard.take_gradient().detach().view(-1)
    missing = len(shard.padded) * shard.team.size - len(flat)
    return nn.functional.pad(flat, (0, missing)) if missing else flat
