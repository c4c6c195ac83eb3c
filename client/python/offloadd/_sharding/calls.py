"""Gathers a module's weights for its forward pass, and keeps the ranks together at a call's end."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .. import _internals
from .._errors import ConfigError
from . import graph, tensors
from .agreement import Kind
from .attributes import shard_behind
from .team import Team
from .tensors import ShardedParameter


class Reach(enum.Enum):
    """Which weights a module's call gathers."""

    OWN = enum.auto()
    ALL = enum.auto()  # Its submodules' too.


def _first_team(module: nn.Module) -> Team | None:
    first = next((p for p in module.parameters() if isinstance(p, ShardedParameter)), None)
    return None if first is None else shard_behind(first).team


def _is_whole(module: nn.Module) -> bool:
    sharded = (p for p in module.parameters() if isinstance(p, ShardedParameter))
    return all(shard_behind(param).open_blocks for param in sharded)


@contextlib.contextmanager
def _counted(team: Team, module: nn.Module) -> Iterator[None]:
    """After an outermost call this rank serves the others until their calls have ended too."""
    team.follow_autograd()
    is_outermost = not team.open_calls and not team.in_backward
    team.open_calls += 1
    try:
        yield
    finally:
        team.open_calls -= 1
        if is_outermost:
            team.release_kept()
    if is_outermost:
        _await_others(team, module, Kind.END_OF_CALL)


def _await_others(team: Team, module: nn.Module, kind: Kind) -> None:
    """Inside GatheredParameters of the whole module, one rank may call it alone."""
    if not (team.open_blocks and _is_whole(module)):
        team.agreement.end(kind, type(module).__name__)


@contextlib.contextmanager
def _swapped(slots: Sequence[tuple[dict[str, Any], str, torch.Tensor]]) -> Iterator[None]:
    """Modules get real tensors, which also suit fused kernels and compiled code."""
    params = {id(param): param for _, _, param in slots}
    stand_ins = {key: tensors.Gathered.of(param) for key, param in params.items()}
    trains = {key: stand_in.requires_grad for key, stand_in in stand_ins.items()}
    try:
        for table, name, param in slots:
            table[name] = stand_ins[id(param)]
        yield
        for key, stand_in in stand_ins.items():
            if stand_in.requires_grad != trains[key]:
                raise ConfigError(
                    f"{shard_behind(stand_in).name} was frozen or unfrozen in its own forward "
                    "pass, which stage 3 cannot follow: do that before the pass"
                )
    finally:
        for table, name, param in slots:
            if table.get(name) is stand_ins[id(param)]:
                table[name] = param


@graph.uncompiled
def _enter(module: nn.Module, reach: Reach) -> contextlib.ExitStack:
    slots = [
        (table, name, param)
        for part in (module.modules() if reach is Reach.ALL else [module])
        for table in [_internals.own_parameters(part)]
        for name, param in table.items()
        if isinstance(param, ShardedParameter)
    ]
    shards = [shard_behind(param) for _, _, param in slots]
    with contextlib.ExitStack() as stack:
        if team := shards[0].team if shards else _first_team(module):
            stack.enter_context(_counted(team, module))
        if shards:
            stack.enter_context(graph.holding(shards, by_unit=True))
            stack.enter_context(_swapped(slots))
            stack.enter_context(graph.saving_places())
        return stack.pop_all()


@graph.uncompiled
def _leave(stack: contextlib.ExitStack, error: BaseException | None) -> None:
    stack.__exit__(None if error is None else type(error), error, None)


def _method(module: nn.Module, name: str, own: Any) -> Any:
    """`own` is what the instance had under that name, if anything."""
    return own or functools.partial(getattr(type(module), name), module)


def _forward(module: nn.Module, own: Any, reach: Reach, /, *args: Any, **kwargs: Any) -> Any:
    stack = _enter(module, reach)
    try:
        output = _method(module, "forward", own)(*args, **kwargs)
    except BaseException as error:
        _leave(stack, error)
        raise
    _leave(stack, None)
    return output


def _forward_in_block(module: nn.Module, own: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its block has usually gathered its weights."""
    for param in _internals.own_parameters(module).values():
        if isinstance(param, ShardedParameter):
            return _forward(module, own, Reach.OWN, *args, **kwargs)
    return _method(module, "forward", own)(*args, **kwargs)


def _loop(module: nn.Module, own: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A method in which the ranks may use the weights different numbers of times."""
    given = kwargs.get("state_dict")
    if given is None and kwargs.get("is_main_process") is False:
        kwargs["state_dict"] = {}  # It writes nothing, and the first rank may have whole weights.
    output = _method(module, name, own)(*args, **kwargs)
    if given is not None and not any(isinstance(t, tensors.Absent) for t in given.values()):
        return output
    team = _first_team(module)
    if team and not team.open_calls and not team.in_backward:
        _await_others(team, module, Kind.END_OF_LOOP)
    return output


def _wrap(module: nn.Module, name: str, function: Callable[..., Any], *settings: object) -> None:
    """The wrapper is a partial, so a deep copy of the module gets one that calls the copy."""
    own = vars(module).get(name)
    if isinstance(own, functools.partial) and own.func in (_forward, _forward_in_block, _loop):
        wrapped, own = vars(own)["__wrapped__"], own.args[1]
    else:
        wrapped = getattr(module, name)
    wrapper = functools.partial(function, module, own, *settings)
    vars(wrapper).update(__wrapped__=wrapped, __name__=name, __doc__=wrapped.__doc__)
    vars(module)[name] = wrapper


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def install(model: nn.Module, blocks: list[nn.Module]) -> None:
    """Wraps methods of the instances. Their classes stay, and so do their hooks."""
    chosen = set(blocks)
    inside = {part for block in blocks for part in block.modules()}
    for module in model.modules():
        has_own = next(module.parameters(recurse=False), None) is not None
        if not is_callable(module) or next(module.parameters(), None) is None:
            continue
        if module in chosen:
            _wrap(module, "forward", _forward, Reach.ALL)
        elif module not in inside:
            _wrap(module, "forward", _forward, Reach.OWN)
        elif has_own:
            _wrap(module, "forward", _forward_in_block)
        for name in ("generate", "save_pretrained"):
            if callable(getattr(type(module), name, None)):
                _wrap(module, name, _loop, name)
