"""Frees the memory of tensors for a while, and refuses every use of their values until then."""

import collections
import functools
import logging
from collections.abc import Collection, Iterable
from typing import Any, NoReturn

import torch

from .. import _internals
from .._errors import ConfigError
from . import pending, shards

_HARMLESS = {*pending.HARMLESS, torch.Tensor.untyped_storage, torch.Tensor.data_ptr}


def refuse_use() -> NoReturn:
    raise ConfigError(
        "the model's weights are released, so they cannot be used, trained or saved: do that "
        "after the released() block, or after reload_states()"
    )


def _intercept(
    _cls: type, func: Any, _: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
) -> Any:
    if func not in _HARMLESS:
        refuse_use()
    return _internals.plainly(func, *args, **(kwargs or {}))


@functools.cache
def _released_class(kind: type) -> type:
    members = {
        "__slots__": (),
        "is_released": True,
        "__torch_function__": classmethod(_intercept),
        "__repr__": lambda tensor, **_: f"<released tensor of shape {list(tensor.shape)}>",
        "__deepcopy__": lambda *_: refuse_use(),
        "__reduce_ex__": lambda *_: refuse_use(),
    }
    return type(kind.__name__, (kind,), members)


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None if freeing it would gain no device memory, or cannot be done."""
    held, rows = shards.local(tensor), shards.rows_of(tensor)
    if type(held) is not torch.Tensor or held.layout != torch.strided or (rows and rows.on_host):
        return None
    return held.untyped_storage() if held.untyped_storage().resizable() else None


class Released:
    """Tensors keep their storage objects, which shrink to nothing. So views of them stay views.

    Args:
        restored: the ids of the tensors whose values the caller will write again, and of which it
            holds one view each. The values of the others are parked on the host.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], restored: Collection[int]) -> None:
        sharers = collections.defaultdict(list)
        storages = {}
        # Another engine may have released a frozen base that the two share.
        unique = {id(t): t for t in tensors if not hasattr(type(t), "is_released")}.values()
        for tensor in unique:
            if (storage := _storage_of(tensor)) is not None:
                storages[_internals.storage_id(storage)] = storage
                sharers[_internals.storage_id(storage)].append(tensor)
        self._freed = [
            (storage, storage.nbytes(), _parked(storage, sharers[key], restored))
            for key, storage in storages.items()
            if not _has_other_users(storage, sharers[key], restored)
        ]
        self._classes = [(tensor, type(tensor)) for tensor in unique]

    def free(self) -> None:
        """Unlike making the object, this cannot fail."""
        for tensor, kind in self._classes:
            tensor.__class__ = _released_class(kind)
        for storage, _, _ in self._freed:
            storage.resize_(0)
        torch.cuda.empty_cache()  # Or only this process could use the memory.

    def allocate(self) -> None:
        """After running out of memory, it may be called again."""
        for storage, size, parked in self._freed:
            if storage.nbytes() != size:
                storage.resize_(size)
                if parked is not None:
                    storage.copy_(parked)
        for tensor, kind in self._classes:
            tensor.__class__ = kind


def _parked(
    storage: torch.UntypedStorage, sharers: list[torch.Tensor], restored: Collection[int]
) -> torch.UntypedStorage | None:
    first = sharers[0]
    is_all_of_it = shards.rows_of(first) or shards.local(first).nbytes == storage.nbytes()
    if id(first) in restored and is_all_of_it:
        return None
    return torch.UntypedStorage(storage.nbytes()).copy_(storage)  # type: ignore[no-untyped-call]


def _has_other_users(
    storage: torch.UntypedStorage, sharers: list[torch.Tensor], restored: Collection[int]
) -> bool:
    """Reading such a view of freed memory would crash the process."""
    ours = 1 + sum(1 + (id(tensor) in restored) for tensor in sharers)
    if shards.is_sharded(sharers[0]) or _internals.storage_users(storage) <= ours:
        return False
    _warn_of_views()
    return True


@functools.cache
def _warn_of_views() -> None:
    logging.getLogger("offloadd").warning(
        "offloadd: some weights are not released, because other tensors share their memory, as "
        "those of state_dict() do. Drop those first"
    )
