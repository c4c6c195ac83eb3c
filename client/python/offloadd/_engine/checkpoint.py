"""An engine's checkpoints. docs/checkpoints.md gives the layout."""

import contextlib
import dataclasses
import json
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .._errors import ConfigError, StorageError
from . import pickles, weights
from .collectives import gather, together
from .deepspeed_files import DeepSpeedCheckpoint
from .progress import Progress

if TYPE_CHECKING:
    from .engine import Engine

FORMAT_VERSION = 1
POINTER = "offloadd-engine.json"
_DATA = re.compile(r"engine-[0-9a-f]{16}")
_log = logging.getLogger("offloadd")


def _replace(path: Path, write: Callable[[Path], object]) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        write(partial)
        weights.sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    weights.sync(path.parent)


def find(folder: Any, tag: object) -> Path | None:
    """The tag's folder, or with no tag the latest one's, if there is any."""
    if tag is not None:
        return Path(folder, str(tag))
    latest = Path(folder, "latest")
    return Path(folder, latest.read_text("utf-8-sig").strip()) if latest.exists() else None


def data_folder(tagged: Path) -> Path | None:
    """None if offloadd has not written this checkpoint."""
    if not (path := tagged / POINTER).exists():
        return None
    try:
        pointer = json.loads(path.read_bytes())
        if pointer["version"] > FORMAT_VERSION:
            raise StorageError(f"{str(path)!r} has format {pointer['version']}: upgrade offloadd")
        if not _DATA.fullmatch(pointer["folder"]):
            raise ValueError("it names a folder that no save makes")
    except (ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{str(path)!r} is damaged: {error!r}") from error
    return tagged / str(pointer["folder"])


def _names(engine: "Engine", exclude_frozen: bool) -> list[str]:
    return [
        name
        for name, tensor in engine._placement.tensors().items()
        if tensor.requires_grad or not exclude_frozen or not isinstance(tensor, torch.nn.Parameter)
    ]


def _write_own_part(engine: "Engine", data: Path, state: dict[str, Any], names: list[str]) -> None:
    seat = engine._placement.seat
    tensors = engine._placement.whole(names)
    try:
        path = data / f"state-{seat.stage}-{seat.data.rank()}.pt"
        _replace(path, lambda partial: partial.write_bytes(pickles.dumps(state)))
        if unknown := pickles.load(path)[1]:
            _log.warning(
                "offloadd: the checkpoint has objects of %s. Loading gives only their data, unless "
                "torch.serialization.add_safe_globals allows them",
                ", ".join(unknown),
            )
        if seat.data.rank() == 0:
            weights.write(data / f"model-{seat.stage}", tensors)
    finally:
        for _ in tensors:  # The other ranks wait in these gathers.
            pass


def _commit(root: Path, tag: str, data: Path, latest: bool) -> None:
    for folder in (data, data.parent, root, root.parent):
        weights.sync(folder)
    pointer = json.dumps({"version": FORMAT_VERSION, "folder": data.name})
    _replace(data.parent / POINTER, lambda partial: partial.write_text(pointer))
    if latest:
        _replace(root / "latest", lambda partial: partial.write_text(tag))
    for other in data.parent.iterdir():
        if other != data and _DATA.fullmatch(other.name):
            shutil.rmtree(other, ignore_errors=True)


def save(
    engine: "Engine",
    save_dir: Any,
    tag: object = None,
    client_state: Mapping[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Replaces a checkpoint of the same tag only once the new one is whole. Collective."""
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    everyone = gather((tag, f"engine-{secrets.token_hex(8)}"))
    if other := next((theirs for theirs, _ in everyone if theirs != everyone[0][0]), None):
        raise ConfigError(f"the ranks' tags differ: {everyone[0][0]!r} and {other!r}")
    data, leads = Path(save_dir, *everyone[0]), engine.global_rank == 0
    state = {
        "progress": dataclasses.asdict(engine._progress),
        "scheduler": None if engine.lr_scheduler is None else engine.lr_scheduler.state_dict(),
        "client_state": dict(client_state or {}),
        "ranks": engine._placement.seat.data.size(),
        "extra_state": engine._placement.extra_state(),
        "has_frozen": not exclude_frozen_parameters,
    }
    names = _names(engine, exclude_frozen_parameters)
    together(lambda: data.mkdir(parents=True) if leads else None)
    try:
        if engine.optimizer:
            # A step's extra is of the moment before it, and this checkpoint says more.
            engine.optimizer._last = dataclasses.replace(engine.optimizer._last, extra=None)
            engine.optimizer.save(data)
        together(lambda: _write_own_part(engine, data, state, names))
    except Exception:
        shutil.rmtree(data, ignore_errors=True)
        raise
    together(lambda: _commit(Path(save_dir), tag, data, save_latest) if leads else None)
    return True


class OwnCheckpoint:
    def __init__(self, data: Path, engine: "Engine") -> None:
        seat = engine._placement.seat
        self._data = data
        state = pickles.load(data / f"state-{seat.stage}-0.pt")[0]
        if rank := seat.data.rank() % state["ranks"]:
            state = pickles.load(data / f"state-{seat.stage}-{rank}.pt")[0]
        self.progress, self.scheduler = Progress.of(state["progress"]), state["scheduler"]
        self.client_state = {**state["progress"], **state["client_state"]}
        self.extra_state: dict[str, Any] = state.get("extra_state", {})
        self.has_frozen: bool = state["has_frozen"]
        self.weights: weights.Source = weights.Folder(data / f"model-{seat.stage}")

    def load_optimizer(self, engine: "Engine", _keys: dict[str, str]) -> None:
        engine._trainer().load(self._data)


def load(
    engine: "Engine",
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
    if custom_load_fn is not None:
        raise ConfigError("custom_load_fn is not supported")
    tagged = gather(together(lambda: find(load_dir, tag)))[0]
    if tagged is None:
        _log.warning("offloadd: nothing was loaded, as %r has no file 'latest'", str(load_dir))
        return None, None
    placement = engine._placement
    whole = engine.optimizer is not None and load_optimizer_states and not load_module_only

    def open_and_check() -> tuple[Any, dict[str, str]]:
        data = data_folder(tagged)
        saved = OwnCheckpoint(data, engine) if data else DeepSpeedCheckpoint(tagged, placement.seat)
        needed = _names(engine, not saved.has_frozen) if load_module_strict else []
        return saved, placement.match(saved.weights, repr(str(tagged)), needed)

    saved, keys = together(open_and_check)
    scheduler = engine.lr_scheduler if load_lr_scheduler_states and not load_module_only else None
    with _scheduled(scheduler, saved.scheduler):
        if whole and not _has_optimizer:
            placement.rest()
            saved.load_optimizer(engine, keys)
    if whole:  # The optimizer has set its own, from the master.
        job = engine._trainer()._link.job
        tensors = placement.tensors()
        keys = {n: key for n, key in keys.items() if not job or id(tensors[n]) not in job.bindings}
    placement.fill(saved.weights, keys)
    placement.set_extra_state(saved.extra_state)
    if not load_module_only:
        engine._progress = saved.progress
    if whole:
        engine._taken = 0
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
    if scheduler is None or state is None:
        yield
        return
    before = scheduler.state_dict()
    if ("last_batch_iteration" in before) != ("last_batch_iteration" in state):
        raise ConfigError(
            f"the saved scheduler is not a {type(scheduler).__name__}: load with "
            "load_lr_scheduler_states=False"
        )
    scheduler.load_state_dict(with_empty_groups(state, scheduler))
    try:
        yield
    except Exception:
        scheduler.load_state_dict(before)
        raise


def save_weights(
    engine: "Engine",
    save_dir: Any,
    save_filename: str = "pytorch_model.bin",
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Writes the model's whole state dict with torch.save, from the first rank. Collective."""
    if engine._placement.seat.model:
        raise ConfigError("each model-parallel rank has other weights: use save_checkpoint")
    state = engine._placement.state_dict(_names(engine, exclude_frozen_parameters))

    def write() -> None:
        if engine.global_rank == 0:
            os.makedirs(save_dir, exist_ok=True)
            _replace(Path(save_dir, save_filename), lambda partial: torch.save(state, partial))

    together(write)
    return True
