"""Puts a model where it trains: casts it, shards it for stage 3, moves it, and fills it."""

import collections
import gc
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._config import rules
from .._config.config import Config
from .._config.keys import WEIGHTS, ZERO
from .._errors import ConfigError
from .._ranks import groups
from .._tensors import shards
from . import pinned_shards, pretrained, weights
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


def _dtype_of(config: Config) -> torch.dtype | None:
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
        self.dtype = _dtype_of(config)
        self._units = shards.reshard(model)
        self._file: WeightFile | None = None
        self._replaced: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Old and new, by id.
        self._scalars: set[str] = set()  # FSDP2 shards none, so they become one row.
        params = dict(model.named_parameters())
        to_shard = config[ZERO + "stage"] == 3 and not any(map(shards.is_sharded, params.values()))
        nvme = together(lambda: nvme_folder(config, WEIGHTS))
        source, keys = together(lambda: self._find_source(folder or config["offloadd.weights"]))
        self._check_alike(to_shard)
        self.sharded = to_shard or any(map(shards.is_sharded, params.values()))
        self._place_buffers(getattr(torch, config["data_types.buffer_dtype"] or "", None), keys)
        if to_shard:
            self._shard(config, nvme)
        meet()
        for name, old in params.items():
            self._place(name, old, to_shard)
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

    def _cast_of(self, tensor: torch.Tensor) -> torch.dtype:
        castable = tensor.is_floating_point() and tensor.element_size() > 1
        return self.dtype if self.dtype and castable else tensor.dtype

    def _replace(self, old: torch.Tensor, new: torch.Tensor) -> None:
        if not self._replaced:
            self._owners = collections.defaultdict(list)
            for module in self.model.modules():
                for attribute, param in module._parameters.items():
                    self._owners[id(param)].append((module._parameters, attribute))
        for parameters, attribute in self._owners[id(old)]:
            parameters[attribute] = new  # type: ignore[assignment]
        vars(new).update({k: v for k, v in vars(old).items() if k not in vars(new)})
        self._replaced[id(old)] = (old, new)

    def _shard(self, config: Config, nvme: str | None) -> None:
        """Leaves each parameter as a shard without values."""
        from torch.distributed import fsdp

        from . import sharding

        sharding.check_device(self.device)
        olds = dict(self.model.named_parameters())
        self._scalars = {name for name, old in olds.items() if old.dim() == 0}
        for old in olds.values():
            stub = torch.empty(old.shape or (1,), dtype=self._cast_of(old), device="meta")
            self._replace(old, nn.Parameter(stub, old.requires_grad))
        away = config[WEIGHTS + "device"] != "none"
        # FSDP2 must not pin. It would copy each shard, and before torch 2.13 it would also run our
        # hook on a gradient that is still on its way to the host.
        offload = fsdp.CPUOffloadPolicy(pin_memory=False) if away else fsdp.OffloadPolicy()
        wide = torch.float32 if config["communication_data_type"] == "float32" else None
        self._units = sharding.shard(self.model, self.groups.data, self.device, wide, offload)
        for name, stub in dict(self.model.named_parameters()).items():
            held = torch.empty_like(stub, device="cpu" if away else self.device)
            self._replace(olds[name], nn.Parameter(held, stub.requires_grad))
        if nvme:
            together(lambda: self._move_to_file(nvme, config[WEIGHTS + "max_in_cpu"]))
        elif away and config[WEIGHTS + "pin_memory"] and pinned_shards.helps(self.device):
            full = [p for p in self.model.parameters() if not self._is_short(p)]
            together(lambda: pinned_shards.move(full))

    def _is_short(self, param: torch.Tensor) -> bool:
        """FSDP2 pads such a shard into memory of its own."""
        return len(shards.local(param)) * self.groups.data.size() < len(param)

    def _move_to_file(self, folder: str, room: int) -> None:
        filed: list[Any] = []
        is_short = {p: self._is_short(p) for p in self.model.parameters()}
        for param in sorted(is_short, key=lambda p: (not is_short[p], p.numel())):
            room -= shards.local(param).numel()
            if room < 0 and not is_short[param] and param.numel():
                filed.append(param)
        if not filed:
            return
        file = self._file = WeightFile(folder, filed, [shards.local(p).nbytes for p in filed])
        for param in filed:
            param._local_tensor = file.memory_of(param).view(param._local_tensor.shape)
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(lambda p: file.release([p]))
        for unit in self._units[:-1]:
            own = list(unit.parameters())
            unit.register_forward_hook(lambda *_, own=own: file.release(own))

    def _place(self, name: str, old: torch.Tensor, sharded: bool) -> None:
        if getattr(old, "model_parallel", False) is True:  # Megatron's older name.
            self.rebound(old).tensor_model_parallel = True  # type: ignore[attr-defined]
        if sharded and not old.is_meta:
            values = old.detach().to(self.device, self._cast_of(old)).contiguous()
            groups.broadcast(self.groups.data, [values])
            self._copy(weights.InMemory({name: values}), {name: name})
            old.data = old.new_empty(0)  # The caller's optimizer still refers to it.
        elif not sharded and old.is_meta:
            held = torch.empty_like(old, dtype=self._cast_of(old), device=self.device)
            self._replace(old, nn.Parameter(held, old.requires_grad))
        elif not sharded and not shards.is_sharded(old):
            old.grad, old.data = None, old.data.to(self.device, self._cast_of(old))

    def _place_buffers(self, dtype: torch.dtype | None, keys: dict[str, str]) -> None:
        for prefix, module in self.model.named_modules():
            # Batch norm takes its statistics only in the dtype of its weights.
            wanted = self.dtype if isinstance(module, nn.modules.batchnorm._NormBase) else dtype
            blank = {}
            for name, buffer in module.named_buffers(prefix, recurse=False):
                if buffer.is_meta:
                    buffer = torch.empty_like(buffer, device=self.device).fill_(_blank(buffer))
                    blank.update({} if name in keys else {name: buffer})
                kind = wanted if wanted and buffer.is_floating_point() else buffer.dtype
                module._buffers[name.rpartition(".")[2]] = buffer.to(self.device, kind)
            if blank:
                self._compute_buffers(module, list(blank))

    def _compute_buffers(self, module: nn.Module, names: list[str]) -> None:
        """Those that no file has, such as a rotary embedding's."""
        for model in reversed([m for m in self.model.modules() if hasattr(m, "_init_weights")]):
            if any(part is module for part in model.modules()):
                model._init_weights(module)  # type: ignore[operator]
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
        empty = [name for name, tensor in self.tensors().items() if tensor.is_meta]
        if folder is None and empty and os.path.isdir(getattr(self.model, "name_or_path", "")):
            folder = self.model.name_or_path
        if folder is None:
            if empty:
                raise ConfigError(
                    f"{mention(empty)} are on the meta device: name a folder of safetensors files "
                    "with weights=, or with offloadd.weights in the config"
                )
            return None, {}
        source = pretrained.source_for(self.model, folder, self.aliases())
        if empty:
            pretrained.take_generation_config(self.model, folder)
        pretrained.start_adapters(self.model, source)
        empty = [name for name, tensor in self.tensors().items() if tensor.is_meta]
        return source, self.match(source, repr(os.fspath(folder)), empty)

    def saved_buffers(self) -> dict[str, torch.Tensor]:
        return {
            name: buffer
            for prefix, module in self.model.named_modules()
            for name, buffer in module.named_buffers(prefix, recurse=False)
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set
        }

    def tensors(self) -> dict[str, torch.Tensor]:
        """A parameter with several names is under its first."""
        for unit in self._units:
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
                first = shards.part_of(tensor, name)[0] // math.prod(tensor.shape[1:])
                rows = source.rows(key, first, first + (len(held) if held.dim() else 1))
                held.copy_(rows.reshape(held.shape))
            if self._file:
                self._file.release([tensor])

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
            values = shards.whole(tensors[name])
            yield name, values.reshape(()) if name in self._scalars else values
            if self._file:
                self._file.release([tensors[name]])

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

    def rebound(self, param: torch.Tensor) -> torch.Tensor:
        """What has taken a parameter's place."""
        return self._replaced.get(id(param), (param, param))[1]

    def rest(self) -> None:
        """Frees gathered weights, which FSDP2 keeps after a forward pass and would not refresh."""
        for unit in self._units:
            unit.reshard()
        if self._file:
            self._file.release()


def _blank(buffer: torch.Tensor) -> float:
    """A value that shows that nothing has set a buffer."""
    if buffer.dtype == torch.bool:
        return False
    return math.nan if buffer.is_floating_point() else torch.iinfo(buffer.dtype).max
