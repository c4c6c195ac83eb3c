"""Reads a checkpoint that DeepSpeed wrote at stage 1, 2 or 3, with any number of ranks."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._errors import ConfigError, StorageError
from .._job.job import Job
from .._library import capi
from .._optim.loss_scale import LossScale
from .._optim.optimizer import core_of
from .._tensors import shards
from . import pickles
from .collectives import together
from .launch import RankGroups
from .progress import Progress
from .state import EngineState

# What a model file has beside the caller's client_state.
_OWN_KEYS = [
    "module",
    "buffer_names",
    "optimizer",
    "param_shapes",
    "frozen_param_shapes",
    "shared_params",
    "lr_scheduler",
    "frozen_param_fragments",
    "data_sampler",
    "random_ltd",
    "sparse_tensor_module_names",
    "csr_tensor_module_names",
    "dp_world_size",
    "mp_world_size",
    "ds_config",
    "ds_version",
]
_SETTINGS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "momentum", "bias_correction")


def _cut(parts: Sequence[torch.Tensor], begin: int, count: int) -> list[torch.Tensor]:
    """Views of some elements of flat tensors that lie end to end."""
    views = []
    for part in parts:
        if count > 0 and begin < len(part):
            views.append(part[begin : begin + count])
            count -= len(views[-1])
        begin = max(begin - len(part), 0)
    if count:
        raise ValueError("a tensor lies beyond the end of its partitions")
    return views


@dataclasses.dataclass
class _Entry:
    shape: tuple[int, ...]
    views: dict[str, list[torch.Tensor]]  # By state. End to end they are the tensor, then padding.
    steps: int = 0
    group: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def elements(self, state: str, begin: int, count: int) -> torch.Tensor:
        return torch.cat([torch.empty(0), *_cut(self.views[state], begin, count)])


class _Weights:
    def __init__(self, entries: Mapping[str, _Entry], plain: Mapping[str, torch.Tensor]) -> None:
        self._entries, self._plain = entries, plain
        self.shapes: Mapping[str, tuple[int, ...]] = {
            name: tuple(tensor.shape) for name, tensor in plain.items()
        } | {name: entry.shape for name, entry in entries.items()}

    def rows(self, name: str, begin: int, end: int) -> torch.Tensor:
        if name not in self._entries:
            return self._plain[name][begin:end] if self.shapes[name] else self._plain[name]
        row = math.prod(self.shapes[name][1:])
        return self._entries[name].elements("master", begin * row, (end - begin) * row)


def _numbered(folder: Path, pattern: str) -> list[Path]:
    found = {
        int(m[1]): path for path in folder.iterdir() if (m := re.fullmatch(pattern, path.name))
    }
    return [found[rank] for rank in sorted(found)]


def _flats(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {k: v for k, v in state.items() if isinstance(v, torch.Tensor) and k != "step"}


class DeepSpeedCheckpoint:
    def __init__(self, folder: Path, rank_groups: RankGroups) -> None:
        self._name = repr(str(folder))
        stage = f"mp_rank_{rank_groups.stage:02}"
        if not folder.is_dir():
            raise StorageError(f"there is no checkpoint in {self._name}: it is not a folder")
        models = _numbered(folder, rf"zero_pp_rank_(\d+)_{stage}_model_states\.pt")
        models = models or list(folder.glob(f"{stage}_model_states.pt"))
        shards = _numbered(folder, rf"(?:bf16_)?zero_pp_rank_(\d+)_{stage}_optim_states\.pt")
        if not models:
            raise StorageError(f"{self._name} has no checkpoint of offloadd's or DeepSpeed's")
        if any(folder.glob("*expert*")) or any(folder.glob("layer_*")):
            raise ConfigError(f"{self._name} is of DeepSpeed's MoE or pipeline, which is not read")
        self._folder = folder
        self._entries: dict[str, _Entry] = {}
        try:
            self._read(
                [pickles.load(p)[0] for p in models],
                [pickles.load(p)[0] for p in shards],
                rank_groups,
            )
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            if isinstance(error, ConfigError):
                raise
            raise StorageError(f"{self._name} is damaged, or laid out anew: {error!r}") from error

    def _read(self, models: list[Any], shards: list[Any], rank_groups: RankGroups) -> None:
        model = models[0]
        if (stages := model.get("mp_world_size", 1)) != (
            rank_groups.model.size() if rank_groups.model else 1
        ):
            raise ConfigError(f"{self._name} was saved by {stages} model-parallel ranks")
        self.progress, self.scheduler = Progress.of(model), model.get("lr_scheduler")
        mine = models[rank_groups.data.rank() % len(models)]
        self.client_state = {key: value for key, value in mine.items() if key not in _OWN_KEYS}
        self.extra_state = {k: v for k, v in model["module"].items() if k.endswith("_extra_state")}
        self.has_frozen = bool(model.get("frozen_param_shapes"))
        states = [shard["optimizer_state_dict"] for shard in shards]
        plain = {n: t for n, t in model["module"].items() if isinstance(t, torch.Tensor)}
        self._scaler = states[0].get("loss_scaler") if states else None
        if states:
            counts = states[0]["partition_count"]
            if (ranks := max(counts) if isinstance(counts, list) else counts) != len(states):
                raise StorageError(f"{self._name} has the files of {len(states)} of {ranks} ranks")
        if states and "fp32_flat_groups" in states[0]:
            self._read_stage_3(model["param_shapes"], states)
            for name, shape in (model.get("frozen_param_shapes") or {}).items():
                parts = [each["frozen_param_fragments"][name].flatten() for each in models]
                self._entries[name] = _Entry(tuple(shape), {"master": parts})
            plain = {name: plain[name] for name in model["buffer_names"] if name in plain}
        elif states:
            self._read_stage_2(model["param_shapes"], states)
        self.weights = _Weights(self._entries, plain)

    def _read_stage_2(self, groups: list[Any], states: list[Any]) -> None:
        """Each group is flat, and cut into equal parts."""
        bases = [state["base_optimizer_state"] for state in states]
        elastic = isinstance(bases[0], list)
        for j, shapes in enumerate(groups):
            kept = [base[j] if elastic else base["state"].get(j, {}) for base in bases]
            flats = {key: [_flats(each)[key] for each in kept] for key in _flats(kept[0])}
            flats["master"] = [state["single_partition_of_fp32_groups"][j] for state in states]
            steps = kept[0].get("step", states[0].get("base_optimizer_state_step", bool(kept[0])))
            settings = {} if elastic else bases[0]["param_groups"][j]
            at = 0
            for name, shape in shapes.items():
                views = {key: _cut(parts, at, shape.numel()) for key, parts in flats.items()}
                self._entries[name] = _Entry(tuple(shape), views, int(steps), settings)
                at += shape.numel()
            if sum(map(len, flats["master"])) - at >= 2 * len(states):
                raise ValueError("there is padding between its tensors")

    def _read_stage_3(self, groups: list[Any], states: list[Any]) -> None:
        """Each tensor is cut into equal parts, and a rank's parts lie in flat sub-groups."""
        bases = [state["optimizer_state_dict"] for state in states]
        masters = [state["fp32_flat_groups"] for state in states]
        if (self._folder / "offloaded_tensors").exists():
            raise ConfigError(
                f"{self._name} keeps its state in DeepSpeed's NVMe swap files, which are not read"
            )
        settings = {s: group for group in bases[0]["param_groups"] for s in group["params"]}
        sub, at = 0, 0
        for name, shape in (item for shapes in groups for item in shapes.items()):
            each = -(-shape.numel() // len(states))
            while each and at == len(masters[0][sub]):
                sub, at = sub + 1, 0
            kept = [base["state"].get(sub, {}) for base in bases]
            flats = [{**_flats(k), "master": m[sub]} for k, m in zip(kept, masters, strict=True)]
            views = {key: [v for f in flats for v in _cut([f[key]], at, each)] for key in flats[0]}
            steps = int(kept[0].get("step", bool(kept[0])))
            self._entries[name] = _Entry(tuple(shape), views, steps, settings[sub])
            at += each

    def _pair(self, job: Job | None, keys: dict[str, str], names: dict[int, str]) -> Any:
        """Each trainable parameter's entry, with its states under our names."""
        if job is None:
            return {}
        ours, found = job.settings.algorithm.states, {}
        for key in job.bindings:
            name = names.get(key, "a parameter outside the model")
            entry = self._entries.get(keys.get(name, ""))
            if entry is None:
                raise ConfigError(f"{self._name} has no optimizer state for {name!r}")
            if "sum" in ours and entry.views.keys() == {"master", "exp_avg_sq"}:
                entry.views["sum"] = entry.views.pop("exp_avg_sq")
            applied = self.progress.global_steps > self.progress.skipped_steps
            stateless = len(entry.views) == 1 and (not applied or "momentum_buffer" in ours)
            if entry.views.keys() != set(ours) and not stateless:
                raise ConfigError(
                    f"{self._name} has {', '.join(entry.views)} for {name!r}, and this optimizer "
                    f"needs {', '.join(ours)}: load with load_optimizer_states=False"
                )
            found[key] = entry
        return found

    def load_optimizer(self, engine: EngineState, keys: dict[str, str]) -> None:
        """Each rank holds at most one tensor's state at a time."""
        optimizer, placement = engine.need_optimizer(), engine.placement
        core = core_of(optimizer)
        job = core.calls.run(lambda: core_of(optimizer).job())
        tensors = placement.tensors()
        names = {id(tensor): name for name, tensor in tensors.items()}
        entries = together(lambda: self._pair(job, keys, names))
        if job is None or not core.is_streaming:
            return
        engine.is_half_loaded = True
        core.gradients.discard()
        placement.fill(self.weights, {names[key]: keys[names[key]] for key in entries})
        job.refresh()
        for key, entry in entries.items():
            binding = job.bindings[key]
            held = shards.part_of(binding.param)
            part = held.first or 0, held.size
            for state in core.algorithm.states:
                values = (
                    entry.elements(state, *part) if state in entry.views else torch.zeros(part[1])
                )
                job.state.write_own(binding, state, values)
            job.state.set_steps(binding.index, entry.steps)
        number = max(entry.steps for entry in entries.values())
        job.state.set_steps(capi.ALL, number)
        for group in optimizer.param_groups:
            saved: Any = next(
                (entries[id(p)].group for p in group["params"] if id(p) in entries), {}
            )
            group.update({key: saved[key] for key in _SETTINGS if key in saved})
        self._load_scale(core.record.scale)
        core.start_from(number, core.record.scale)

    def _load_scale(self, scale: LossScale) -> None:
        saved: dict[str, Any] = vars(self._scaler) if self._scaler else {}
        if scale.dynamic and "cur_iter" in saved:
            clean = saved["cur_iter"] - saved["last_overflow_iter"] - 1
            scale.scale = float(saved["cur_scale"])
            scale.clean_steps = (clean - 1) % int(scale.window) if clean > 0 else -1
            scale.overflows = max(saved["delayed_shift"] - saved["cur_hysteresis"], 0)
