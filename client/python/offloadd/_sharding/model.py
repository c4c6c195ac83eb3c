"""Joins a model's sharded parameters into units, and what an engine asks of them between passes."""

import torch
from torch import nn

from .._errors import ConfigError
from . import calls
from .blocks import blocks_of
from .parameters import check_apart, shard_of
from .team import Team
from .unit import Unit, UnitSettings


def check(model: nn.Module, device: torch.device) -> None:
    """Refuses what stage 3 cannot do, before the model is changed."""
    if device.type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        raise ConfigError(
            f"in torch {torch.__version__}, FSDP2 runs only on GPUs: use stage 2, or a later torch"
        )
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and [*module.parameters()]:
            raise ConfigError(f"{name!r} is a TorchScript module with weights: use stage 2")
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ConfigError(f"{name!r} is lazy: call the model once before initialize()")
    check_apart(model.named_parameters())


class ShardedModel:
    """Making one gives every sharded parameter a unit, and has the modules gather them."""

    def __init__(self, model: nn.Module, team: Team, settings: UnitSettings) -> None:
        self._team = team
        blocks = blocks_of(model)
        chosen, done = set(blocks), set()
        for name, param in model.named_parameters():
            if shard := shard_of(param):
                shard.name = repr(name)
        for prefix, module in model.named_modules():
            params = module.parameters(recurse=module in chosen)
            shards = [shard for p in params if (shard := shard_of(p)) and shard not in done]
            if shards:
                kind = type(module).__name__
                unit = Unit(team, f"{prefix!r} ({kind})" if prefix else kind, settings)
                for shard in shards:
                    unit.add(shard)
                done.update(shards)
        calls.install(model, blocks)

    def begin_pass(self) -> None:
        """Called in backward, so that a rank whose loss used no weight still serves the others."""
        self._team.follow_autograd()

    def rest(self) -> None:
        """Frees what an earlier call or a broken backward pass has left gathered."""
        self._team.follow_autograd()
        self._team.release_kept()

    def meet(self, doing: str) -> None:
        """Serves the other ranks until all are here. It comes before the rows are read or set."""
        self.rest()
        self._team.agreement.meet(doing)

    def check_not_gathered(self, model: nn.Module, what: str) -> None:
        for param in model.parameters() if self._team.open_blocks else ():
            if (shard := shard_of(param)) and shard.open_blocks:
                raise ConfigError(
                    f"{what} cannot change {shard.name} inside GatheredParameters: call it after"
                )
