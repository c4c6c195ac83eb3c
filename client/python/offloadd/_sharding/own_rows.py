"""Changes in place that need no gather, since each rank can make them to its own rows."""

import zlib
from typing import Any

import torch

from .attributes import SHARD, is_all_of_shard, shard_behind
from .shard import Shard

_ARITHMETIC = ("add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp", "copy", "zero")
# These change each element by itself.
_ELEMENTWISE = {
    *(f"{name}_" for name in (*_ARITHMETIC, "fill", "clamp", "clamp_min", "clamp_max", "neg")),
    *("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"),
}
_FOREACH = {f"_foreach_{name}_" for name in _ARITHMETIC}


def _has_shard(value: object) -> bool:
    return isinstance(value, torch.Tensor) and SHARD in vars(value)


def _is_number(value: object) -> bool:
    is_scalar = isinstance(value, torch.Tensor) and not _has_shard(value) and not value.dim()
    return is_scalar or isinstance(value, (int, float))


def change(name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns False, with nothing changed, if some rank's rows would not be enough."""
    if name not in _ELEMENTWISE and name not in _FOREACH:
        return False
    if not args or any(isinstance(value, torch.Tensor) for value in kwargs.values()):
        return False
    calls = [args]
    if name in _FOREACH:
        count = len(args[0])
        columns = [arg if isinstance(arg, (list, tuple)) else [arg] * count for arg in args]
        calls = list(zip(*columns, strict=True))
        func = getattr(torch.Tensor, name.removeprefix("_foreach_"))
    if name in ("_foreach_addcmul_", "_foreach_addcdiv_") and len(args) > 3:
        calls_named = [(call[:3], {"value": call[3]}) for call in calls]
    else:
        calls_named = [(call, kwargs) for call in calls]
    if not all(_suffices_by_rows(call) for call in calls):
        return False
    for team in dict.fromkeys(shard_behind(call[0]).team for call in calls):
        team.await_readers()
    for call, named in calls_named:
        shard = shard_behind(call[0])
        with torch.no_grad():
            func(*(_own_rows(shard, value) for value in call), **named)
        numbers = [float(value) for value in (*call, *named.values()) if _is_number(value)]
        shard.note_write(zlib.crc32(repr((name, numbers)).encode()))
        torch.autograd.graph.increment_version(call[0])
    return True


def _suffices_by_rows(call: tuple[Any, ...]) -> bool:
    if not _has_shard(call[0]) or (target := shard_behind(call[0])).team.writing_blocks:
        return False
    if call[0].requires_grad and torch.is_grad_enabled():
        return False
    for value in call:
        if _has_shard(value):
            shard = shard_behind(value)
            shard.check_not_released()
            is_alike = (shard.team, shard.shape) == (target.team, target.shape)
            if not is_alike or shard.whole is not None or not is_all_of_shard(value):
                return False
        elif not _is_number(value):  # Each rank may have drawn its own random values.
            return False
    return True


def _own_rows(target: Shard, value: Any) -> Any:
    if _has_shard(value):
        return shard_behind(value).local.to(target.local.device)
    if isinstance(value, torch.Tensor):
        return value.to(target.local.device)
    return value
