"""Shards one parameter, and makes it whole again."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn

from .._errors import ConfigError
from .._tensors import shards
from . import tensors
from .attributes import SHARD, shard_behind
from .shard import Shard, bytes_of
from .team import team_of
from .tensors import ShardedParameter


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, ShardedParameter)


def shard_of(tensor: object) -> Shard | None:
    return shard_behind(tensor) if isinstance(tensor, ShardedParameter) else None


def is_quantized(param: torch.Tensor) -> bool:
    """By bitsandbytes. Its packed bytes may have a floating dtype."""
    return hasattr(param, "quant_state") or hasattr(param, "SCB")


def can_shard(param: torch.Tensor) -> bool:
    """Quantized and other special weights cannot be cut into rows, so they stay whole."""
    if is_sharded(param):
        return True
    if nn.parameter.is_lazy(param) or not issubclass(type(param), nn.Parameter):
        return False
    is_plain = type(param).__torch_function__ is nn.Parameter.__torch_function__
    is_plain &= param.layout == torch.strided and not param.is_complex()
    return is_plain and not is_quantized(param)


def check_apart(named: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Sharding gives each parameter memory of its own, which would silently untie two of them."""
    whole = {id(p): (name, p) for name, p in named if not is_sharded(p) and can_shard(p)}.values()
    shards.check_apart((name, p.detach()) for name, p in whole if p.requires_grad and not p.is_meta)


def cast_of(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    castable = tensor.is_floating_point() and tensor.element_size() > 1
    return dtype if dtype and castable else tensor.dtype


def shard_parameter(
    param: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    on_host: bool = False,
    broadcast: bool = True,
) -> None:
    """Leaves the object with this rank's rows alone. All ranks must call it in the same order.

    Args:
        device: where the whole weight is used. By default the current GPU, if there is one.
        on_host: keeps the rows in host memory.
        broadcast: takes the first rank's values, and not this rank's own.
    """
    if is_sharded(param) or not can_shard(param):
        return
    values = param.detach()
    shard = lay_out(param, group, device, dtype, on_host)
    if not values.is_meta:
        fill(shard, values, broadcast)
    tensors.adopt(param, shard)


def lay_out(
    param: torch.Tensor,
    group: dist.ProcessGroup | None,
    device: torch.device | None,
    dtype: torch.dtype | None,
    on_host: bool,
) -> Shard:
    """A shard for the parameter, without values."""
    if (group := group or dist.group.WORLD) is None:
        raise ConfigError("sharding needs a process group: call offloadd.init_distributed() first")
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    like = torch.empty((), dtype=cast_of(param, dtype), device=device).expand(param.shape)
    shard = Shard(team_of(group), f"a weight of shape {list(param.shape)}", like, on_host)
    shard.team.agreement.note_change(shard, "sharded")
    return shard


def fill(shard: Shard, values: torch.Tensor, broadcast: bool) -> None:
    if broadcast and shard.team.size > 1 and values.numel():
        # Other ranks' own values may be shared, or a file that is mapped for reading.
        if shard.team.rank == 0:
            values = values.to(shard.device, shard.dtype).contiguous()
        else:
            values = torch.empty(shard.shape, dtype=shard.dtype, device=shard.device)
        dist.broadcast(bytes_of(values), dist.get_global_rank(shard.group, 0), shard.group)
    shard.local.copy_(shard.rows_of(values))
    shard.note_filled()


def unshard_parameter(param: torch.Tensor) -> None:
    """Makes the object an ordinary parameter with all its values. Collective."""
    if not isinstance(param, ShardedParameter):
        return
    shard = shard_behind(param)
    if shard.receiver:
        raise ConfigError(f"an engine at stage 3 still trains {shard.name}: call its destroy()")
    blank = shard.is_blank
    whole = torch.empty_like(param, device="meta") if blank else param.full_tensor().detach()
    if shard.unit:
        shard.unit.remove(shard)
    param.__class__ = param.plain_class
    del vars(param)[SHARD]
    tensors.replace_values(param, whole)
