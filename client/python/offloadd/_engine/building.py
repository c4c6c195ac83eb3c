"""Shards parameters while a model is built or loaded, so that no rank ever holds all of them.

Both builders here listen to torch's hooks for the registration of parameters, and patch nothing.
They act only on the thread that started them.
"""

import itertools
import os
import threading
import weakref
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from .. import _internals, _sharding
from .._errors import ConfigError
from . import launch
from .collectives import settle

# Without it, transformers' threads read and cast the whole model ahead of the loop that places it.
_READ_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"

_running: list["Loading"] = []  # Only the innermost acts, and a Building before all others.


@dataclass(frozen=True)
class Target:
    """Where shards go, and what they are cast to."""

    group: dist.ProcessGroup | None = None
    dtype: torch.dtype | None = None
    on_host: bool = False

    def shard(self, param: nn.Parameter, broadcast: bool = True) -> None:
        _sharding.shard_parameter(
            param, self.group, dtype=self.dtype, on_host=self.on_host, broadcast=broadcast
        )


def _is_whole(param: Any) -> bool:
    """Whether it is an ordinary parameter with values, in host RAM or on this rank's device."""
    if param is None or _sharding.is_sharded(param) or not _sharding.can_shard(param):
        return False
    return bool(param.is_cpu or param.device == launch.own_device())


def _summary_of(param: nn.Parameter) -> str:
    flat = param.detach().reshape(-1)
    return f"{list(param.shape)} {flat[:: max(len(flat) // 7, 1)].float().tolist()}"


class Loaded(NamedTuple):
    param: nn.Parameter
    summary: str  # Its shape, and a few of its values.
    device: torch.device  # Where from_pretrained had put it.


class Loading:
    """Keeps only this rank's rows of each weight that from_pretrained reads.

    from_pretrained builds the model on the meta device, and replaces its parameters one by one.
    Every rank reads the same files, so each takes its own rows without waiting for the others.
    """

    _setting_before: str | None = None

    def __init__(self, target: Target) -> None:
        self._target = target
        self._thread = threading.get_ident()
        self._loaded: list[tuple[weakref.ref[nn.Module], str, str, torch.device]] = []
        self._hooks: list[RemovableHandle] = []

    def start(self) -> None:
        """Collective, so that the ranks are connected by the time that one of them loads."""
        _sharding.team_of(self._target.group or _internals.default_group())
        self._hooks = [nn.modules.module.register_module_parameter_registration_hook(self._notice)]
        if not _running:
            Loading._setting_before = os.environ.get(_READ_IN_TURN)
            os.environ[_READ_IN_TURN] = "1"
        _running.append(self)

    def stop(self) -> None:
        """A repeat does nothing."""
        if self not in _running:
            return
        for hook in self._hooks:
            hook.remove()
        _running.remove(self)
        if not _running:
            os.environ.pop(_READ_IN_TURN, None)
            if Loading._setting_before is not None:
                os.environ[_READ_IN_TURN] = Loading._setting_before

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def loaded(self) -> list[Loaded]:
        """The parameters that it has sharded and that their modules still have, in order."""
        found = {}
        for reference, name, summary, device in self._loaded:
            module = reference()
            param = None if module is None else _internals.own_parameters(module).get(name)
            if param is not None and _sharding.is_sharded(param):
                found[id(param)] = Loaded(param, summary, device)
        return list(found.values())

    def check_alike(self) -> None:
        """Refuses to join the rows of different models into one. Collective."""
        mine = zlib.crc32("".join(each.summary for each in self.loaded()).encode())
        everyone = [mine] * dist.get_world_size(self._target.group)
        if len(everyone) > 1:
            settle()
            dist.all_gather_object(everyone, mine, self._target.group)
        if others := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
            raise ConfigError(
                f"ranks 0 and {others[0]} have loaded different weights. At stage 3 each rank "
                "keeps a part of what from_pretrained reads, so all must load the same models, "
                "from the same files"
            )

    def hand_over(self, model: nn.Module) -> None:
        """Leaves that model's parameters to an engine."""
        parts = set(map(id, model.modules()))
        self._loaded = [each for each in self._loaded if id(each[0]()) not in parts]

    def _notice(self, module: nn.Module, name: str, param: nn.Parameter) -> None:
        acting = [each for each in _running if isinstance(each, Building)] or _running
        if acting[-1:] == [self] and threading.get_ident() == self._thread:
            self._register(module, name, param)

    def _register(self, module: nn.Module, name: str, param: nn.Parameter) -> None:
        if _replaces_meta(module, name) and _internals.is_loaded(param) and _is_whole(param):
            self._loaded.append((weakref.ref(module), name, _summary_of(param), param.device))
            self._target.shard(param, broadcast=False)


def _replaces_meta(module: nn.Module, name: str) -> bool:
    old = _internals.own_parameters(module).get(name)
    return old is not None and old.is_meta


@dataclass(eq=False)
class _Waiting:
    """A parameter that is still whole."""

    module: nn.Module
    name: str
    param: nn.Parameter
    replaces_meta: bool

    def is_in_use(self) -> bool:
        return _internals.own_parameters(self.module).get(self.name) is self.param

    def has_aliases(self) -> bool:
        """A write through another tensor on the same memory would be lost after sharding."""
        own = 2  # The parameter, and the storage object that is asked.
        return (
            _is_whole(self.param) and _internals.storage_users(self.param.untyped_storage()) > own
        )


class Building(Loading):
    """Also shards the parameters that constructors make, with the first rank's values. Collective.

    A module's parameters stay whole until the next module registers one, so that its constructor
    initializes ordinary tensors.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._waiting: list[_Waiting] = []
        self._numbers = itertools.count()
        self._order: Any = WeakIdKeyDictionary()
        self._with_buffers: Any = WeakIdKeyDictionary()

    def start(self) -> None:
        super().start()
        register = nn.modules.module.register_module_buffer_registration_hook
        self._hooks.append(register(lambda module, *_: self._with_buffers.setdefault(module)))

    def finish(self) -> None:
        """Shards what is left, and stops."""
        if self not in _running:
            return
        self.stop()
        self.check_alike()
        # transformers fills in missing weights in the order of a set, which differs between ranks.
        self._waiting.sort(key=lambda each: (self._order[each.module], each.name))
        self._shard(self._waiting)
        for module in list(self._with_buffers):
            _move_buffers(module)

    def hand_over(self, model: nn.Module) -> None:
        self.finish()

    def shard_now(self, params: Iterable[torch.Tensor]) -> None:
        wanted = set(map(id, params))
        self._shard([each for each in self._waiting if id(each.param) in wanted])

    def _register(self, module: nn.Module, name: str, param: nn.Parameter) -> None:
        super()._register(module, name, param)
        self._order.setdefault(module, next(self._numbers))
        if not _is_whole(param):
            return
        replaces_meta = _replaces_meta(module, name)
        if not replaces_meta:
            earlier = [e for e in self._waiting if e.module is not module and e.param is not param]
            self._shard([e for e in earlier if not e.replaces_meta and not e.has_aliases()])
        self._waiting.append(_Waiting(module, name, param, replaces_meta))

    def _shard(self, chosen: list[_Waiting]) -> None:
        self._waiting = [e for e in self._waiting if e not in chosen]
        used = [each for each in chosen if each.is_in_use()]
        _sharding.check_apart((f"{type(e.module).__name__}.{e.name}", e.param) for e in used)
        for each in chosen:
            if each.is_in_use() and _is_whole(each.param):
                self._target.shard(each.param)


def _move_buffers(module: nn.Module) -> None:
    """They follow the shards to this rank's GPU, so that the model can be called."""
    for name, buffer in list(module.named_buffers(recurse=False)):
        if buffer.is_cpu and (device := launch.own_device()).type != "cpu":
            setattr(module, name, buffer.to(device))


def shard_now(params: list[torch.Tensor]) -> None:
    """Shards those that a constructor inside zero.Init has only just made. Collective."""
    for builder in _running:
        if isinstance(builder, Building):
            builder.shard_now(params)


def hand_over(model: nn.Module) -> None:
    """Ends every zero.Init, since an engine makes modules and parameters of its own. Collective."""
    for builder in _running[::-1]:
        builder.hand_over(model)
