"""Lets torch.distributed.checkpoint pass state between these optimizers and torch's.

It loads a checkpoint into the optimizer's own state dict, and fails if that has a key which the
checkpoint lacks. And it takes the names of the states from `optimizer.state`, where offloadd has
no values. So two of its functions are wrapped, which changes nothing for other optimizers.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .. import _internals
from .._job import algorithms

# What torch's optimizer of the same kind has in each group, and offloadd has no use for.
_IMPLEMENTATION = {"foreach": None, "differentiable": False, "fused": None}
_OPTIONAL_SETTINGS = {*_IMPLEMENTATION, "capturable", "decoupled_weight_decay", "param_names"}
_optional: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()
_state_names: "weakref.WeakKeyDictionary[Any, tuple[str, ...]]" = weakref.WeakKeyDictionary()


def adapt(packed: Mapping[str, Any], algorithm: algorithms.Algorithm) -> None:
    """Call with each state dict that an optimizer gives out."""
    extra = _IMPLEMENTATION | ({"capturable": False} if algorithm is algorithms.ADAM else {})
    for group in packed["param_groups"]:
        group.update(extra | group)
    for entry in packed["state"].values():
        _optional.update(
            (id(entry[key]), entry[key]) for key in ("master", "average") if key in entry
        )
    wrap_if_imported()


def note_states(optimizer: object, names: Iterable[str]) -> None:
    _state_names[optimizer] = ("step", *names)
    wrap_if_imported()


def wrap_if_imported() -> None:
    if "torch.distributed.checkpoint.state_dict" in sys.modules:
        _wrap()


@functools.cache
def _wrap() -> None:
    planner: Any = sys.modules["torch.distributed.checkpoint"].DefaultLoadPlanner
    set_up = planner.set_up_planner

    @functools.wraps(set_up)
    def set_up_planner(self: Any, *args: Any, **kwargs: Any) -> None:
        set_up(self, *args, **kwargs)
        if self.metadata and self.flatten_state_dict:
            _drop_what_is_not_saved(self)

    planner.set_up_planner = set_up_planner
    _internals.wrap_unflatten_optimizer_state(_with_state_names)


def _drop_what_is_not_saved(planner: Any) -> None:
    ours = {key for key, value in planner.state_dict.items() if id(value) in _optional}
    for key in set(planner.state_dict) - set(planner.metadata.state_dict_metadata) if ours else ():
        is_setting = "param_groups." in key and key.rpartition(".")[2] in _OPTIONAL_SETTINGS
        if key in ours:
            *path, last = planner.mappings[key]
            del functools.reduce(lambda at, step: at[step], path, planner.original_state_dict)[last]
        if key in ours or is_setting:
            del planner.state_dict[key]


def _with_state_names(unflatten: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(unflatten)
    def wrapped(optimizer: Any, flat: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        state = optimizer.state
        if names := _state_names.get(optimizer):
            saved = {key.rpartition(".")[2] for key in flat}
            entry = dict.fromkeys(name for name in names if name in saved)
            optimizer.state = {p: entry for g in optimizer.param_groups for p in g["params"]}
        try:
            return unflatten(optimizer, flat, *args, **kwargs)
        finally:
            optimizer.state = state

    return wrapped
