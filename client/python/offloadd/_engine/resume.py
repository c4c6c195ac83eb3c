"""The config's `offloadd.resume`: going on from the daemon's live state, or from a checkpoint."""

import contextlib
import dataclasses
import logging
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .. import _internals
from .._errors import ConfigError
from .._library import capi
from .._optim.optimizer import core_of
from . import checkpoint, checkpoint_folder, pickles, weights
from .collectives import gather, together
from .placement import mention
from .progress import Progress
from .state import EngineState

FORMAT_VERSION = 2
_MOST_BYTES = 8 << 20  # Of buffers and extra state, which are copied at every step.
_EXTRA_STATE = "the modules' extra state"
_log = logging.getLogger("offloadd")


def _model_state(engine: EngineState) -> tuple[dict[str, torch.Tensor], bytes | None, list[str]]:
    """The smallest buffers and the extra state, as far as they fit, and the names of the rest."""
    kept, lost, room = {}, [], _MOST_BYTES
    buffers = engine.placement.saved_buffers()
    for name in sorted(buffers, key=lambda name: buffers[name].nbytes):
        buffer = buffers[name]
        if buffer.nbytes > room:
            lost.append(name)
            continue
        room -= buffer.nbytes
        # Pickling a view would take all that it is a view of.
        kept[name] = buffer.clone() if buffer.untyped_storage().nbytes() > buffer.nbytes else buffer
    extra_state = None
    if state := engine.placement.extra_state():
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            extra_state = pickles.dumps(state)
        if extra_state is None or len(extra_state) > room:
            extra_state = None
            lost.append(_EXTRA_STATE)
    return kept, extra_state, lost


class LiveRecord:
    """Makes what a named job keeps with each step. `host_state` gives Trainer's part of it."""

    def __init__(self, engine: EngineState, host_state: Callable[[], object]) -> None:
        self._engine, self._host_state = engine, host_state
        self._has_warned = False

    def extra(self) -> bytes:
        """From before the step is counted and the schedule advances."""
        scheduler = self._engine.lr_scheduler
        buffers, extra_state, lost = _model_state(self._engine)
        if lost and not self._has_warned and dist.get_rank() == 0:
            self._has_warned = True
            _log.warning(
                "offloadd: a live job keeps only %d MiB of buffers, so resuming it would not bring "
                "back %s. A checkpoint does. Register a constant buffer with persistent=False",
                _MOST_BYTES >> 20,
                mention(lost),
            )
        return pickles.dumps(
            {
                "engine": FORMAT_VERSION,
                "progress": dataclasses.asdict(self._engine.progress),
                "scheduler": None if scheduler is None else scheduler.state_dict(),
                "buffers": buffers,
                "extra_state": extra_state,
                "host": self._host_state(),
            }
        )


def _restore_model(engine: EngineState, kept: dict[str, Any], found: Path | None) -> None:
    """What was not kept with the step comes from the latest checkpoint, if there is one."""
    placement = engine.placement
    buffers = weights.InMemory(kept["buffers"])
    placement.fill(buffers, placement.match(buffers, "the live job", ()))
    lost = [name for name in placement.saved_buffers() if name not in kept["buffers"]]
    extra_state, unknown = (
        pickles.load(kept["extra_state"]) if kept.get("extra_state") else ({}, [])
    )
    if extra_state and not unknown:
        placement.set_extra_state(extra_state)
    elif placement.extra_state():
        lost.append(_EXTRA_STATE)
    if not any(gather(lambda: lost)):
        return
    origin = "as the script has made them"
    if saved := checkpoint.open_own(found, engine) if found else None:
        keys = placement.match(saved.weights, repr(str(found)), ())
        placement.fill(saved.weights, {name: keys[name] for name in lost if name in keys})
        placement.set_extra_state(saved.extra_state if _EXTRA_STATE in lost else {})
        if saved.progress.global_steps == engine.global_steps:
            return
        origin = f"as they were at step {saved.progress.global_steps}, in {str(found)!r}"
    if lost and placement.groups.data.rank() == 0:
        _log.warning(
            "offloadd: the job resumes at step %d, but these buffers were not kept with it, and "
            "are %s: %s",
            engine.global_steps,
            origin,
            mention(lost),
        )


def arrange(engine: EngineState, folder: Any) -> Path | None:
    """Tells the optimizer what to resume, before it opens its job. Returns any checkpoint."""
    setting = engine.config["offloadd.resume"]
    if not setting:
        return None
    folder = folder or (None if setting is True else setting)
    found = gather(lambda: checkpoint_folder.find(folder) if folder else None)[0]
    data = together(lambda: checkpoint_folder.Data.of(found) if found else None)
    resume = os.fsencode(data.path.absolute()) if data else bool(engine.config["offloadd.job"])
    core_of(engine.need_optimizer()).link.resume_from(resume)
    return found


def finish(engine: EngineState, found: Path | None) -> object:
    """Call once the job is open. If that has resumed live state, returns Trainer's part of it."""
    optimizer = engine.need_optimizer()
    core = core_of(optimizer)
    source = core.link.job.state.resumed_from if core.link.job else capi.FRESH
    extra = core.record.last.extra
    kept = pickles.load(extra)[0] if extra and source == capi.LIVE else None
    if kept is None:  # The daemon's state is a checkpoint's, if anyone's.
        if found:
            checkpoint.load(engine, found.parent, found.name, _has_optimizer=source != capi.FRESH)
        elif source != capi.FRESH:
            raise ConfigError(
                "the live job has made no step since it was loaded: set offloadd.resume to the "
                "folder of its checkpoint"
            )
        return None
    if kept.get("engine") not in range(1, FORMAT_VERSION + 1):
        raise ConfigError("the live job is not an engine's, or is of a later release")
    engine.progress = Progress.of(kept["progress"])
    engine.progress.count_step(engine.accumulation.samples, optimizer.overflow)
    _restore_model(engine, kept, found)
    if engine.lr_scheduler is not None and kept["scheduler"] is not None:
        engine.lr_scheduler.load_state_dict(kept["scheduler"])
        _internals.mark_as_stepped(optimizer)
        # One that waits for a plateau is stepped by its owner, with a metric.
        if not optimizer.overflow and not hasattr(engine.lr_scheduler, "patience"):
            engine.lr_scheduler.step()
    return kept["host"]
