"""Puts a model where it trains: casts it, shards it for stage 3, moves it, and fills it."""

import collections
import functools
import gc
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import _internals, _sharding
from .._config import rules
from .._config.config import Config
from .._config.keys import LEAVES, WEIGHTS, ZERO
from .._errors import ConfigError
from .._ranks import groups
from .._tensors import shards
from . import building, pinned_shards, pretrained, weights
from .collectives import gather, meet, settle, together
from .launch import RankGroups
from .weight_file import WeightFile


def nvme_folder(config: Config, part: str) -> str | None:
    """Makes the section's `nvme_path`, if it is in use."""
    path: str | None = config[part + "nvme_path"]
    if config[part + "device"] != "nvme" or not path:
        return None
    path = os.path.abspath(os.path.expanduser(path))
    if rules.names_device(path):
        raise ConfigError(f"{part}nvme_path is {path!r}: mount the drive, and name a folder on it")
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"{part}nvme_path: cannot make {path!r}: {error.strerror}") from error
    return path


def dtype_of(config: Config) -> torch.dtype | None:
    chosen = "float16" if config["fp16.enabled"] else "bfloat16" * config["bf16.enabled"]
    return getattr(torch, config["data_types.param_dtype"] or chosen, None)


def mention(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more


class Placement:
    """Making one is collective, and is done inside `together`."""

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        rank_groups: RankGroups,
        device: torch.device,
        folder: Any = None,
    ) -> None:
        self.model, self.groups, self.device = model, rank_groups, device
        self.dtype = dtype_of(config)
        # Of a model that the script has given to FSDP2.
        self._callers_units = shards.reshard(model)
        self._file: WeightFile | None = None
        self._stage3: _sharding.ShardedModel | None = None
        by_caller = any(shards.is_sharded(p) and not shards.rows_of(p) for p in model.parameters())
        _check_meshes(model)
        to_shard = config[ZERO + "stage"] == 3 and not by_caller
        nvme = together(lambda: nvme_folder(config, WEIGHTS))
        building.hand_over(model)
        self._rows = building.Target(rank_groups.data, self.dtype, True) if to_shard else None
        source, keys = together(lambda: self._find_source(folder or config["offloadd.weights"]))
        self._check_alike(to_shard)
        if to_shard:
            together(lambda: _sharding.check(model, device))
        self.sharded = to_shard or by_caller
        self._place_buffers(getattr(torch, config["data_types.buffer_dtype"] or "", None), keys)
        meet()
        if to_shard:
            self._shard(config, nvme)
        for param in model.parameters():
            if not to_shard:
                _sharding.unshard_parameter(param)
            self._place(param)
        if source:
            together(lambda: self._copy(source, keys))
        self.rest()

    def _check_alike(self, to_shard: bool) -> None:
        """A broadcast between tensors that differ would hang, or mix up their bytes."""

        def outline() -> dict[str, str]:
            tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
            shapes = {
                f"the shape of {name!r}": str(list(tensor.shape))
                for name, tensor in tensors.items()
                if not nn.parameter.is_lazy(tensor)
            }
            return {"stage 3": "on" if to_shard else "off", "the dtype": str(self.dtype), **shapes}

        mine, ranks = together(outline), dist.get_process_group_ranks(self.groups.data)
        # Only the first rank's is sent, since all ranks' together would grow with their square.
        first = gather(lambda: mine if dist.get_rank() == ranks[0] else None)[ranks[0]] or {}

        def compare() -> None:
            for what in first | mine:
                if first.get(what) != mine.get(what):
                    raise ConfigError(
                        f"the ranks' models or configs differ: {what} is "
                        f"{first.get(what, 'missing')} on rank {ranks[0]}, and "
                        f"{mine.get(what, 'missing')} on rank {dist.get_rank()}"
                    )

        together(compare)

    def broadcast(self) -> None:
        """For a model without an optimizer, which would otherwise do this."""
        tensors = [*self.model.parameters(), *self.model.buffers()]
        # Megatron marks each rank's own experts with allreduce = False.
        shared = [t for t in tensors if not shards.is_sharded(t) and getattr(t, "allreduce", True)]
        meet()
        groups.broadcast(self.groups.data, shared)

    def _shard(self, config: Config, nvme: str | None) -> None:
        """The rows get their final memory before their values, so none is held twice for long."""
        on_host, group = config[WEIGHTS + "device"] != "none", self.groups.data
        team = _sharding.team_of(group)
        made, laid_out = [], []
        for param in filter(_sharding.can_shard, self.model.parameters()):
            if (shard := _sharding.shard_of(param)) and shard.team is not team:
                _sharding.unshard_parameter(param)
            if shard := _sharding.shard_of(param):
                shard.recast(_sharding.cast_of(param, self.dtype), self.device, on_host)
                _sharding.replace_values(param, shard.placeholder())
            else:
                shard = _sharding.lay_out(param, group, self.device, self.dtype, on_host)
                made.append((param, shard))
            laid_out.append(shard)
        if nvme:
            together(lambda: self._move_to_file(laid_out, nvme, config[WEIGHTS + "max_in_cpu"]))
        elif on_host and config[WEIGHTS + "pin_memory"] and pinned_shards.helps(self.device):
            places = together(lambda: pinned_shards.memory_for([s.padded for s in laid_out]))
            for shard, memory in zip(laid_out, places, strict=True):
                shard.move_to(memory)
        for param, shard in made:
            if not param.is_meta:
                _sharding.fill(shard, param.detach(), broadcast=True)
            _sharding.adopt(param, shard)
        lists = (config[LEAVES + name] for name in ("classes", "names", "name_suffixes"))
        _sharding.mark_leaves(self.model, *lists)
        wide = torch.float32 if config["communication_data_type"] == "float32" else None
        live = config[ZERO + "stage3_max_live_parameters"]
        # A weight's next use comes after all later ones have been used twice.
        retained = min(config[ZERO + "stage3_max_reuse_distance"] // 2, live)
        settings = _sharding.UnitSettings(wide, retained)
        self._stage3 = _sharding.ShardedModel(self.model, team, settings)

    def _move_to_file(self, laid_out: list[_sharding.Shard], folder: str, room: int) -> None:
        filed = []
        for shard in sorted(laid_out, key=lambda shard: len(shard.padded)):
            if (room := room - len(shard.padded)) < 0:
                filed.append(shard)
        if filed:
            file = self._file = WeightFile(folder, [shard.padded for shard in filed])
            for place, shard in enumerate(filed):
                shard.move_to(file.memory_at(place), functools.partial(file.release, place))

    def _place(self, param: torch.Tensor) -> None:
        if getattr(param, "model_parallel", False) is True:  # Megatron's older name.
            param.tensor_model_parallel = True  # type: ignore[attr-defined]
        if shards.is_sharded(param):
            return
        dtype = _sharding.cast_of(param, self.dtype)
        if param.is_meta:
            _sharding.replace_values(
                param, torch.empty_like(param, dtype=dtype, device=self.device)
            )
        elif not _sharding.is_quantized(param):
            param.grad, param.data = None, param.data.to(self.device, dtype)
        elif param.device != self.device:
            param.data = param.to(self.device).data  # Its own to() also moves its scales.

    def _place_buffers(self, dtype: torch.dtype | None, keys: dict[str, str]) -> None:
        for prefix, module in self.model.named_modules():
            # Batch norm takes its statistics only in the dtype of its weights.
            wanted = self.dtype if isinstance(module, _internals.NormWithStatistics) else dtype
            blank = {}
            for name, buffer in module.named_buffers(prefix, recurse=False):
                if buffer.is_meta:
                    buffer = torch.empty_like(buffer, device=self.device).fill_(_blank(buffer))
                    blank.update({} if name in keys else {name: buffer})
                kind = wanted if wanted and buffer.is_floating_point() else buffer.dtype
                _internals.own_buffers(module)[name.rpartition(".")[2]] = buffer.to(
                    self.device, kind
                )
            if blank:
                self._compute_buffers(module, list(blank))

    def _compute_buffers(self, module: nn.Module, names: list[str]) -> None:
        """Those that no file has, such as a rotary embedding's."""
        for model in reversed([m for m in self.model.modules() if hasattr(m, "_init_weights")]):
            if any(part is module for part in model.modules()):
                _internals.init_weights(model, module)
                break
        for name in names:
            buffer = self.model.get_buffer(name)
            if buffer.numel() and (buffer.isnan() | (buffer == _blank(buffer))).all():
                raise ConfigError(
                    f"the buffer {name!r} is on the meta device, and in no file. Build the model "
                    "under accelerate.init_empty_weights(), which leaves buffers real, and then "
                    "call its tie_weights()"
                )

    def _find_source(self, folder: Any) -> tuple[weights.Source | None, dict[str, str]]:
        """Checks all before the model is touched."""
        empty = [name for name, tensor in self.tensors().items() if is_blank(tensor)]
        if folder is None and empty and os.path.isdir(getattr(self.model, "name_or_path", "")):
            folder = self.model.name_or_path
        if folder is None:
            if empty:
                raise ConfigError(
                    f"{mention(empty)} are on the meta device: name a folder of safetensors files "
                    "with weights=, or with offloadd.weights in the config"
                )
            return None, {}
        source = self.source_for(folder, is_read_once=True)
        if empty:
            pretrained.take_generation_config(self.model, folder)
        pretrained.start_adapters(self.model, source)
        empty = [name for name, tensor in self.tensors().items() if is_blank(tensor)]
        return source, self.match(source, repr(os.fspath(folder)), empty)

    def source_for(self, folder: Any, is_read_once: bool = False) -> weights.Source:
        """The tensors in a folder, laid out as the model has them. Collective."""
        return pretrained.source_for(self.model, folder, self.aliases(), self._rows, is_read_once)

    def saved_buffers(self) -> dict[str, torch.Tensor]:
        return {
            name: buffer
            for prefix, module in self.model.named_modules()
            for name, buffer in module.named_buffers(prefix, recurse=False)
            if name.rpartition(".")[2] not in _internals.unsaved_buffers(module)
        }

    def tensors(self) -> dict[str, torch.Tensor]:
        """A parameter with several names is under its first."""
        for unit in self._callers_units:
            unit.reshard()
        return dict(self.model.named_parameters()) | self.saved_buffers()

    def aliases(self) -> dict[str, list[str]]:
        """All names of each parameter, by its first."""
        names = collections.defaultdict(list)
        for name, param in self.model.named_parameters(remove_duplicate=False):
            names[id(param)].append(name)
        return {each[0]: each for each in names.values()}

    def match(self, source: weights.Source, where: str, needed: Iterable[str]) -> dict[str, str]:
        """The source's name for each of the model's tensors that it has."""
        keys, aliases = {}, self.aliases()
        for name, tensor in self.tensors().items():
            if (key := pretrained.key_of(aliases.get(name, [name]), self.model, source)) is None:
                continue
            if (source.shapes[key] or (1,)) != (tuple(tensor.shape) or (1,)):
                shapes = f"{list(source.shapes[key])} in {where}, not {list(tensor.shape)}"
                raise ConfigError(f"{name!r} has shape {shapes}")
            keys[name] = key
        if missing := [name for name in needed if name not in keys]:
            tied = getattr(self.model, "_tied_weights_keys", None) or ()
            hint = ". If it is tied, call model.tie_weights()" if missing[0] in tied else ""
            raise ConfigError(f"{where} lacks {mention(missing)}{hint}")
        return keys

    def _copy(self, source: weights.Source, keys: dict[str, str]) -> None:
        for name, key in keys.items():
            prefix, _, attribute = name.rpartition(".")
            tensor = getattr(self.model.get_submodule(prefix), attribute)
            if (held := shards.local(tensor)).numel():
                first = (shards.part_of(tensor, name).first or 0) // math.prod(tensor.shape[1:])
                rows = source.rows(key, first, first + (len(held) if held.dim() else 1))
                held.copy_(rows.reshape(held.shape))
            if shard := _sharding.shard_of(tensor):
                shard.note_filled()

    def fill(self, source: weights.Source, keys: dict[str, str]) -> None:
        """Each rank reads its own rows. `keys` are from `match`."""

        def copy() -> None:
            try:
                self._copy(source, keys)
            except (MemoryError, RuntimeError):  # torch's word for a host that is out of memory.
                # Some weights have changed by now, so it is worth another try.
                gc.collect()
                torch.cuda.empty_cache()
                self._copy(source, keys)

        self.rest()
        together(copy)

    def whole(self, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Gathers tensors one at a time. Collective."""
        settle()
        tensors = self.tensors()
        for name in names:
            yield name, shards.whole(tensors[name])

    def state_dict(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Whole tensors, tied as in the model, on the first rank of the group alone. Collective."""
        found, aliases = {}, self.aliases()
        for name, values in self.whole(names):
            if self.groups.data.rank() == 0:
                keys = map(pretrained.unwrapped, aliases.get(name, [name]))
                found.update(dict.fromkeys(keys, values.cpu()))
        return found | self.extra_state()

    def extra_state(self) -> dict[str, Any]:
        """What modules add to a state dict, by its keys."""
        return {key: module.get_extra_state() for key, module in self._with_extra_state()}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        for key, module in self._with_extra_state():
            if key in state:
                module.set_extra_state(state[key])

    def _with_extra_state(self) -> Iterator[tuple[str, nn.Module]]:
        for prefix, module in self.model.named_modules():
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                yield pretrained.unwrapped(f"{prefix}._extra_state".lstrip(".")), module

    def begin_pass(self) -> None:
        """Called at the start of a backward pass."""
        if self._stage3:
            self._stage3.begin_pass()

    def meet(self, call: str, writes: bool) -> None:
        """At stage 3, serves other ranks' gathers until all have come to this call."""
        if self._stage3:
            self._stage3.meet(f"calls {call}")
            if writes:
                self._stage3.check_not_gathered(self.model, call)

    def rest(self) -> None:
        """Frees gathered weights, which would not follow a change of the shards."""
        for unit in self._callers_units:
            unit.reshard()
        if self._stage3:
            self._stage3.rest()
        if self._file:
            self._file.release()


def _check_meshes(model: torch.nn.Module) -> None:
    """An engine reads weights by rows, and counts each rank as one with a batch of its own."""
    for name, param in model.named_parameters():
        placed: Any = getattr(param, "placements", ()) if shards.is_dtensor(param) else None
        if placed is not None and (len(placed) > 1 or not placed[0].is_shard(0)):
            raise ConfigError(
                f"{name!r} is a DTensor placed as {placed}, but an engine takes only fully_shard's "
                "default. For other meshes, use offloadd.AdamW without initialize()"
            )


def is_blank(tensor: torch.Tensor) -> bool:
    """Whether it has no values yet."""
    shard = _sharding.shard_of(tensor)
    return shard.is_blank if shard else tensor.is_meta


def _blank(buffer: torch.Tensor) -> float:
    """A value that shows that nothing has set a buffer."""
    if buffer.dtype == torch.bool:
        return False
    return math.nan if buffer.is_floating_point() else torch.iinfo(buffer.dtype).max
