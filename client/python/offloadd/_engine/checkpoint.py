"""An engine's checkpoints. docs/checkpoints.md gives the layout."""

import contextlib
import dataclasses
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .._errors import ConfigError, DataLossError
from .._optim.optimizer import core_of
from . import checked_files, checkpoint_folder, pickles, weights
from .checked_files import Digest
from .checkpoint_folder import Data
from .collectives import gather, together
from .deepspeed_files import DeepSpeedCheckpoint
from .progress import Progress
from .state import EngineState

_log = logging.getLogger("offloadd")


def _names(engine: EngineState, exclude_frozen: bool) -> list[str]:
    return [
        name
        for name, tensor in engine.placement.tensors().items()
        if tensor.requires_grad or not exclude_frozen or not isinstance(tensor, torch.nn.Parameter)
    ]


def _write_own_part(
    engine: EngineState, data: Path, state: bytes, names: list[str]
) -> dict[str, Digest]:
    rank_groups = engine.placement.groups
    tensors = engine.placement.whole(names)
    try:
        name = f"state-{rank_groups.stage}-{rank_groups.data.rank()}.pt"
        files = {name: checked_files.write(data / name, [state])}
        if unknown := pickles.load(data / name)[1]:
            _log.warning(
                "offloadd: the checkpoint has objects of %s. Loading gives only their data, unless "
                "torch.serialization.add_safe_globals allows them",
                ", ".join(unknown),
            )
        if rank_groups.data.rank() == 0:
            model = f"model-{rank_groups.stage}"
            files |= {f"{model}/{n}": d for n, d in weights.write(data / model, tensors).items()}
        return files
    finally:
        for _ in tensors:  # The other ranks wait in these gathers.
            pass


def _state_of(
    engine: EngineState, client_state: Mapping[str, Any] | None, has_frozen: bool
) -> bytes:
    engine.check_loaded()
    engine.catch_up()
    return pickles.dumps(
        {
            "progress": dataclasses.asdict(engine.progress),
            "scheduler": None if engine.lr_scheduler is None else engine.lr_scheduler.state_dict(),
            "client_state": dict(client_state or {}),
            "ranks": engine.placement.groups.data.size(),
            "extra_state": engine.placement.extra_state(),
            "has_frozen": has_frozen,
        }
    )


def _agree_on_folder(engine: EngineState, save_dir: Any, tag: object) -> tuple[Path, str, Path]:
    """The root, the tag and the new data folder."""
    tag = f"global_step{engine.global_steps}" if tag is None else tag
    everyone = gather(lambda: (str(tag), checkpoint_folder.new_name()))
    if other := next((theirs for theirs, _ in everyone if theirs != everyone[0][0]), None):
        raise ConfigError(f"the ranks' tags differ: {everyone[0][0]!r} and {other!r}")
    root = together(lambda: Path(save_dir))
    return root, everyone[0][0], root.joinpath(*everyone[0])


def save(
    engine: EngineState,
    save_dir: Any,
    tag: object = None,
    client_state: Mapping[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Replaces a checkpoint of the same tag only once the new one is whole. Collective."""
    root, name, data = _agree_on_folder(engine, save_dir, tag)
    leads = dist.get_rank() == 0
    state = together(lambda: _state_of(engine, client_state, not exclude_frozen_parameters))
    names = _names(engine, exclude_frozen_parameters)
    earlier = together(lambda: checkpoint_folder.begin(data) if leads else [])
    try:
        if engine.optimizer:
            # A step's extra is of the moment before it, and this checkpoint says more.
            core_of(engine.optimizer).record.forget_extra()
            engine.optimizer.save(data)
        parts = gather(lambda: _write_own_part(engine, data, state, names))
    except Exception:
        shutil.rmtree(data, ignore_errors=True)
        raise

    def commit() -> None:
        files = {file: digest for part in parts for file, digest in part.items()}
        checkpoint_folder.commit(root, Data(data, files), earlier)
        if save_latest:
            checkpoint_folder.set_latest(root, name)

    together(lambda: commit() if leads else None)
    return True


def open_own(tagged: Path, engine: EngineState) -> "OwnCheckpoint | None":
    """Checks all its files but the optimizer's. For use inside `together`."""
    data = together(lambda: Data.of(tagged))
    together(lambda: data.check_own_share() if data else None)
    return OwnCheckpoint(data.path, engine) if data else None


class OwnCheckpoint:
    def __init__(self, data: Path, engine: EngineState) -> None:
        rank_groups = engine.placement.groups
        self._data = data
        state = pickles.load(data / f"state-{rank_groups.stage}-0.pt")[0]
        if rank := rank_groups.data.rank() % state["ranks"]:
            state = pickles.load(data / f"state-{rank_groups.stage}-{rank}.pt")[0]
        self.progress, self.scheduler = Progress.of(state["progress"]), state["scheduler"]
        self.client_state = {**state["progress"], **state["client_state"]}
        self.extra_state: dict[str, Any] = state.get("extra_state", {})
        self.has_frozen: bool = state["has_frozen"]
        self.weights: weights.Source = weights.Folder(data / f"model-{rank_groups.stage}")

    def load_optimizer(self, engine: EngineState, _keys: dict[str, str]) -> None:
        engine.need_optimizer().load(self._data)


def load(
    engine: EngineState,
    load_dir: Any,
    tag: object = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    custom_load_fn: object = None,
    *,
    _has_optimizer: bool = False,
) -> tuple[str | None, dict[str, Any] | None]:
    """Takes offloadd's checkpoints and DeepSpeed's, at any number of ranks. Collective."""

    def find() -> Path | None:
        if custom_load_fn is not None:
            raise ConfigError("custom_load_fn is not supported")
        if engine.optimizer:
            core_of(engine.optimizer).check_not_averaged("load_checkpoint()")
        return checkpoint_folder.find(load_dir, tag)

    tagged = gather(find)[0]
    if tagged is None:
        _log.warning("offloadd: nothing was loaded, as %r has no file 'latest'", str(load_dir))
        return None, None
    placement = engine.placement
    whole = engine.optimizer is not None and load_optimizer_states and not load_module_only

    def open_and_check() -> tuple[Any, dict[str, str]]:
        saved = open_own(tagged, engine) or DeepSpeedCheckpoint(tagged, placement.groups)
        needed = _names(engine, not saved.has_frozen) if load_module_strict else []
        return saved, placement.match(saved.weights, repr(str(tagged)), needed)

    saved, keys = together(open_and_check)
    scheduler = engine.lr_scheduler if load_lr_scheduler_states and not load_module_only else None
    was_half_loaded, engine.is_half_loaded = engine.is_half_loaded, False
    try:
        with _scheduled(scheduler, saved.scheduler):
            if whole and not _has_optimizer:
                placement.rest()
                saved.load_optimizer(engine, keys)
        engine.is_half_loaded = True
        if not load_module_only:
            engine.progress = saved.progress
        if whole:  # The optimizer has set its own weights, from the master.
            engine.accumulation.restart()
            job, tensors = core_of(engine.need_optimizer()).link.job, placement.tensors()
            keys = {n: k for n, k in keys.items() if not job or id(tensors[n]) not in job.bindings}
        placement.fill(saved.weights, keys)
        together(lambda: placement.set_extra_state(saved.extra_state))
    except Exception as error:
        if not engine.is_half_loaded:
            engine.is_half_loaded = was_half_loaded
            raise
        raise DataLossError(
            f"{str(tagged)!r} is half loaded, and the engine refuses to go on until a "
            f"load_checkpoint succeeds: {error}"
        ) from error
    engine.is_half_loaded = False
    return str(tagged), saved.client_state


def with_empty_groups(state: Any, scheduler: Any) -> Any:
    """DeepSpeed drops an optimizer's empty groups, so its schedulers' lists lack them."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
    used = [number for number, group in enumerate(groups) if group["params"]]
    if not 0 < len(used) < len(groups) or not isinstance(state, dict):
        return state
    own, state = scheduler.state_dict(), dict(state)
    for key, saved in state.items():
        lists = isinstance(saved, list) and isinstance(own.get(key), list)
        if lists and (len(saved), len(own[key])) == (len(used), len(groups)):
            state[key] = [saved[used.index(n) if n in used else 0] for n in range(len(groups))]
    return state


@contextlib.contextmanager
def _scheduled(scheduler: Any, state: Any) -> Iterator[None]:
    """Loads the scheduler first, since it may refuse, and puts it back if the rest fails."""
    before = None

    def load() -> None:
        nonlocal before
        if scheduler is None or state is None:
            return
        before = scheduler.state_dict()
        if ("last_batch_iteration" in before) != ("last_batch_iteration" in state):
            raise ConfigError(
                f"the saved scheduler is not a {type(scheduler).__name__}: load with "
                "load_lr_scheduler_states=False"
            )
        scheduler.load_state_dict(with_empty_groups(state, scheduler))

    try:
        together(load)
        yield
    except Exception:
        if before is not None:
            scheduler.load_state_dict(before)
        raise


def gather_weights(
    engine: EngineState, exclude_frozen_parameters: bool = False
) -> dict[str, Any] | None:
    """The model's whole state dict, on the first data-parallel rank alone. Collective."""
    engine.check_loaded()
    state = engine.placement.state_dict(_names(engine, exclude_frozen_parameters))
    return state if engine.placement.groups.data.rank() == 0 else None


def save_weights(
    engine: EngineState,
    save_dir: Any,
    save_filename: str = "pytorch_model.bin",
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Writes the model's whole state dict with torch.save, from the first rank. Collective."""
    if engine.placement.groups.model:
        raise ConfigError("each model-parallel rank has other weights: use save_checkpoint")
    state = gather_weights(engine, exclude_frozen_parameters)

    def write() -> None:
        if dist.get_rank() == 0:
            os.makedirs(save_dir, exist_ok=True)
            checked_files.replace(
                Path(save_dir, save_filename), lambda partial: torch.save(state, partial)
            )

    together(write)
    return True
