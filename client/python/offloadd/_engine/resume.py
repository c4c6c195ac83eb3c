"""The config's `offloadd.resume`: going on from the daemon's live state, or from a checkpoint."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import _capi
from .._errors import ConfigError
from . import checkpoint, pickles, weights
from .collectives import gather, together
from .progress import Progress

if TYPE_CHECKING:
    from .engine import Engine

FORMAT_VERSION = 1
_MOST_BUFFER_BYTES = 8 << 20


def extra_of(engine: "Engine") -> bytes:
    """What is kept with a step, from before it is counted and the schedule advances."""
    scheduler = engine.lr_scheduler
    buffers = engine._placement.saved_buffers()
    return pickles.dumps(
        {
            "engine": FORMAT_VERSION,
            "progress": dataclasses.asdict(engine._progress),
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "buffers": buffers
            if sum(b.nbytes for b in buffers.values()) < _MOST_BUFFER_BYTES
            else {},
            "host": engine._host_state(),
        }
    )


def arrange(engine: "Engine", folder: Any) -> Path | None:
    """Tells the optimizer what to resume, before it opens its job. Returns any checkpoint."""
    setting = engine._config["offloadd.resume"]
    if not setting:
        return None
    folder = folder or (None if setting is True else setting)
    found = gather(together(lambda: checkpoint.find(folder, None) if folder else None))[0]
    data = together(lambda: checkpoint.data_folder(found) if found else None)
    optimizer = engine._trainer()
    resume = os.fsencode(data.absolute()) if data else bool(engine._config["offloadd.job"])
    optimizer._link.settings = dataclasses.replace(optimizer._link.settings, resume=resume)
    optimizer._resume_due = optimizer._link.means_to_resume = bool(resume)
    return found


def finish(engine: "Engine", found: Path | None) -> object:
    optimizer = engine._trainer()
    source = optimizer._link.job.resumed_from if optimizer._link.job else _capi.FRESH
    extra = optimizer._last.extra
    kept = pickles.load(extra)[0] if extra and source == _capi.LIVE else None
    if kept is None:  # The daemon's state is a checkpoint's, if anyone's.
        if found:
            checkpoint.load(engine, found.parent, found.name, _has_optimizer=source != _capi.FRESH)
        elif source != _capi.FRESH:
            raise ConfigError(
                "the live job has made no step since it was loaded: set offloadd.resume to the "
                "folder of its checkpoint"
            )
        return None
    if kept.get("engine") != FORMAT_VERSION:
        raise ConfigError("the live job is not an engine's, or is of a later release")
    buffers = weights.InMemory(kept["buffers"])
    engine._placement.fill(buffers, engine._placement.match(buffers, "the live job", ()))
    engine._progress = Progress.of(kept["progress"])
    engine._progress.count_step(engine.train_batch_size(), optimizer.overflow)
    if engine.lr_scheduler is not None and kept["scheduler"] is not None:
        engine.lr_scheduler.load_state_dict(kept["scheduler"])
        optimizer._opt_called = True  # type: ignore[attr-defined]
        # One that waits for a plateau is stepped by its owner, with a metric.
        if not optimizer.overflow and not hasattr(engine.lr_scheduler, "patience"):
            engine.lr_scheduler.step()
    return kept["host"]
