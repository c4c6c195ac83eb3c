"""Finds the weights that a script can read by way of another tensor than their parameter."""

import collections
import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import torch

from .. import _internals
from .._tensors import shards
from .binding import Binding


def _is_handed_out(param: torch.Tensor) -> bool:
    """to_local() may have given the script the very tensor that a DTensor holds."""
    holder = SimpleNamespace(only=torch.empty(0))
    return sys.getrefcount(_internals.local_tensor(param)) > sys.getrefcount(holder.only)


def find_viewed(bindings: Sequence[Binding], known: Mapping[int, torch.Tensor]) -> set[int]:
    """Returns indices. `known` has views that are safe, by their parameters' ids."""
    ours = collections.defaultdict[int, set[int]](set)
    storages, viewed = [], set()
    for binding in bindings:
        held = binding.param
        if shards.is_dtensor(held):
            if _is_handed_out(held):
                viewed.add(binding.index)
            held = _internals.local_tensor(held)
        storages.append(held.untyped_storage())
        users = [
            held,
            known.get(id(binding.param), held),
            held if binding.copied else binding.weights,
        ]
        ours[_internals.storage_id(storages[-1])] |= _internals.implementations_of(users)
    for binding, storage in zip(bindings, storages, strict=True):
        if _internals.storage_users(storage) > len(ours[_internals.storage_id(storage)]) + 1:
            viewed.add(binding.index)
    return viewed
