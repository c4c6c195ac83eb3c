"""Lets torch.distributed.checkpoint pass state between these optimizers and torch's.

It loads a checkpoint into the optimizer's own state dict, and fails if that has a key which the
checkpoint lacks. And it takes the names of the states from `optimizer.state`, where offloadd has
no values. So two of its functions are wrapped, which changes nothing for other optimizers.
"""

import functools
import json
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .. import _internals
from .._job import algorithms

# What torch's optimizer of the same kind has in each group, and offloadd has no use for.
_IMPLEMENTATION = {"foreach": None, "differentiable": False, "fused": None}
LOSS_SCALE = "offloadd_loss_scale"  # In each group too, since it keeps no other top-level key.
_OPTIONAL_SETTINGS = {
    *_IMPLEMENTATION,
    LOSS_SCALE,
    "capturable",
    "decoupled_weight_decay",
    "param_names",
}
_OPTIONAL_STATES = ("master", "average")
# By their ids, tensors that a state dict has given out.
_optional: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()
_moments: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()
_state_names: "weakref.WeakKeyDictionary[Any, tuple[str, ...]]" = weakref.WeakKeyDictionary()


def adapt(packed: Mapping[str, Any], algorithm: algorithms.Algorithm) -> None:
    """Call with each state dict that an optimizer gives out."""
    extra: dict[str, Any] = _IMPLEMENTATION | (
        {"capturable": False} if algorithm is algorithms.ADAM else {}
    )
    if scale := packed["offloadd"].get("loss_scale"):
        extra[LOSS_SCALE] = json.dumps(scale)
    for group in packed["param_groups"]:
        group.update(extra | group)
    for entry in packed["state"].values():
        _optional.update((id(entry[key]), entry[key]) for key in _OPTIONAL_STATES if key in entry)
        _moments[id(entry[algorithm.states[1]])] = entry[algorithm.states[1]]
    wrap_if_imported()


def drop_leftovers(entry: Mapping[str, Any], algorithm: algorithms.Algorithm) -> dict[str, Any]:
    """Given a whole state dict, it fills what that lacks from the optimizer's own."""
    is_foreign = id(entry.get(algorithm.states[1])) not in _moments
    return {key: v for key, v in entry.items() if not (is_foreign and id(v) in _optional)}


def loss_scale_in(packed: Mapping[str, Any]) -> Any:
    noted = next(
        (group[LOSS_SCALE] for group in packed["param_groups"] if LOSS_SCALE in group), "null"
    )
    return packed.get("offloadd", {}).get("loss_scale") or json.loads(noted)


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
            functools.reduce(operator.getitem, path, planner.original_state_dict)[last] = None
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
            packed = unflatten(optimizer, flat, *args, **kwargs)
        finally:
            optimizer.state = state
        if names and (key := next((key for key in flat if key.endswith(LOSS_SCALE)), None)):
            packed["param_groups"][0][LOSS_SCALE] = flat[key]
        return packed

    return wrapped
