"""Joins whole weights to autograd, so that a graph holds none of them.

A gathered weight enters the graph as a function of the user's parameter. So the parameter's own
hooks run, and see its whole gradient. Where autograd saves a view of a gathered weight, only its
place is kept, and the weight is gathered again when backward asks for it, unless it was retained.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .. import _internals
from .._errors import ConfigError
from .._tensors.shards import rows_of
from .retained import Retained
from .shard import Shard

uncompiled: Callable[..., Any] = torch.compiler.disable
Geometry = tuple[torch.Size, tuple[int, ...], int]

# The parameter of each weight in use, by the address of its memory.
_owners: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def address_of(tensor: torch.Tensor) -> int:
    """Of a plain tensor's memory, and 0 for any other."""
    plain = type(tensor) is torch.Tensor or isinstance(tensor, torch.nn.Parameter)
    if not plain or not _internals.has_memory(tensor) or tensor.is_neg():
        return 0
    return tensor.untyped_storage().data_ptr()


def is_view_of(tensor: torch.Tensor, whole: torch.Tensor | None) -> bool:
    if whole is None or whole.storage_offset() or whole.dtype != tensor.dtype:
        return False
    return address_of(tensor) == address_of(whole) != 0


def _release(shards: list[Shard]) -> None:
    while shards:
        shards.pop().release()


@contextlib.contextmanager
def holding(shards: Iterable[Shard], by_unit: bool, keeps: bool = False) -> Iterator[None]:
    """Inside the block each shard has its `whole`.

    Args:
        by_unit: gathers each one's unit in one collective.
        keeps: during a call, what is gathered stays for a while. In backward it always does.
    """
    held: list[Shard] = []
    wanted = list(shards)
    if _internals.in_torch_func():
        raise ConfigError("torch.func, as in vmap, cannot use sharded weights: use stage 2")
    try:
        for shard in wanted:
            shard.check_not_released()
            shard.team.follow_autograd()
            if shard.whole is not None:  # Before another gather can push it out.
                shard.hold()
                held.append(shard)
        for shard in wanted:
            if shard.whole is None:
                _gather(shard, by_unit, keeps, held)
        yield
    finally:
        _release(held)


def _gather(shard: Shard, by_unit: bool, keeps: bool, held: list[Shard]) -> None:
    team = shard.team
    target: Any = shard.unit if by_unit and shard.unit else shard
    members: list[Shard] = [shard] if target is shard else list(target.shards)
    for member, whole in zip(members, team.agreement.gather(target), strict=True):
        member.hold(whole)
        held.append(member)
    if team.in_backward or (keeps and team.open_calls):
        for member in members:
            member.hold()
        team.keep(target, functools.partial(_release, members))


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _param: torch.Tensor, whole: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return whole[0].detach()

    @staticmethod
    def backward(_ctx: Any, *gradients: Any) -> Any:
        return gradients[0], None


def linked(param: torch.Tensor, shard: Shard) -> torch.Tensor:
    """The held weight, as a new tensor whose gradient goes to `param`."""
    assert shard.whole is not None
    _owners[address_of(shard.whole)] = param
    shard.trains = param.requires_grad
    if not shard.trains or torch.is_inference_mode_enabled():
        return shard.whole.detach()
    return in_place_of(param, shard.whole)


def in_place_of(source: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A new tensor over the memory of `values`, whose gradient goes to `source`."""
    with torch.enable_grad():  # The caller may turn it on later.
        return _Link.apply(source, [values])  # type: ignore[no-any-return]


class _Saved(NamedTuple):
    tensor: torch.Tensor  # With `place`, the parameter of which a view was saved.
    version: int
    place: Geometry | None
    retained: Retained | None = None


@uncompiled
def _pack(tensor: torch.Tensor) -> _Saved:
    if rows_of(tensor):
        return _Saved(tensor, _internals.version(tensor), geometry_of(tensor))
    param = _owners.get(address_of(tensor))
    shard: Any = None if param is None else rows_of(param)
    if param is not None and shard and is_view_of(tensor, shard.whole):
        most = shard.unit.settings.retained_elements if shard.unit and not shard.is_exposed else 0
        retained = shard.team.retainer.retain(shard.number, shard.whole, most)
        return _Saved(param, _internals.version(param), geometry_of(tensor), retained)
    # Detached, since a saved output would otherwise keep its own node alive.
    return _Saved(tensor.detach(), _internals.version(tensor), None)


@uncompiled
def _unpack(saved: _Saved) -> torch.Tensor:
    """Autograd leaves the check for changes to whoever installs hooks."""
    tensor, version, place, retained = saved
    changed = _internals.version(tensor) != version
    if place is None:
        if changed:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {tensor.dtype} tensor of shape {list(tensor.shape)}"
            )
        return tensor
    shard: Any = rows_of(tensor)
    if changed or shard is None:
        name = shard.name if shard else "a weight"
        raise ConfigError(f"{name} was changed between a forward pass and its backward pass")
    if retained and retained.whole is not None and shard.whole is None:
        shard.team.follow_autograd()
        return retained.whole.as_strided(*place)
    with holding([shard], by_unit=True):
        return shard.whole.as_strided(*place)  # type: ignore[no-any-return]


def saving_places() -> contextlib.AbstractContextManager[Any]:
    """Hooks that are in force already, such as activation checkpointing's, keep their say."""
    if not torch.is_grad_enabled() or not _internals.saved_tensor_hooks_are_free():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def catch_gradients(param: torch.Tensor, shard: Shard) -> None:
    """From now on each whole gradient leaves `.grad`, once the user's hooks have run."""
    if not param.is_floating_point() or shard.gradient_hook:
        return
    owner, trains = weakref.ref(param), param.requires_grad
    param.requires_grad_(True)  # It may be unfrozen later.
    shard.gradient_hook = param.register_post_accumulate_grad_hook(_take_gradient)  # type: ignore[no-untyped-call]
    param.requires_grad_(trains)
    shard.on_average = lambda average: _add_gradient(owner(), average)


def _add_gradient(param: torch.Tensor | None, average: torch.Tensor) -> None:
    if param is not None:
        is_real = type(param.grad) is torch.Tensor
        param.grad = average.add_(param.grad) if is_real and param.grad is not None else average


def _take_gradient(param: torch.Tensor) -> None:
    shard: Any = rows_of(param)
    if shard is None or (gradient := param.grad) is None:
        return
    param.grad = None
    unit = shard.unit if shard.receiver else None

    def store() -> bool:
        shard.gradient = gradient if shard.gradient is None else shard.gradient + gradient
        shard.team.at_pass_end(id(shard), functools.partial(setattr, shard, "gradient", None))
        return unit is None or unit.has_all_gradients()

    shard.team.take_gradient(unit or shard, store)
