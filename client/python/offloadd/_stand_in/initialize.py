"""The stand-in's initialize(), which also applies the flags of `run` and serves a stock Trainer."""

import collections
import functools
import json
import logging
import os
import sys
import weakref
from typing import Any

import torch.distributed as dist

from .._config import text
from .._engine import initialize as plain
from .._engine.engine import Engine
from .._engine.trl_hooks import NoHooks
from . import SETTINGS

# How many engines of this process have asked for each job name, and for each folder to resume from.
_jobs, _folders = collections.Counter[str](), collections.Counter[str]()


def _with_flags(given: Any) -> dict[str, Any]:
    config, flags = dict(text.load(given)), json.loads(os.environ.get(SETTINGS, "{}"))
    zero, own = config.get("zero_optimization") or {}, config.get("offloadd") or {}
    if (folder := flags.pop("nvme", None)) and isinstance(zero, dict):
        place = (zero.get("offload_optimizer") or {}) | {"device": "nvme", "nvme_path": folder}
        config["zero_optimization"] = zero | {"offload_optimizer": place}
    if isinstance(own, dict) and (own := own | flags):
        if name := own.get("job"):  # A script may train several models with one config.
            _jobs[str(name)] += 1
            own["job"] = name if _jobs[str(name)] == 1 else f"{name}-{_jobs[str(name)]}"
        if isinstance(folder := own.get("resume"), str) and folder.lower() not in ("true", "false"):
            _folders[folder] += 1
            if _folders[folder] > 1:  # Its checkpoints are those of the first model.
                own["resume"] = bool(name)
        config["offloadd"] = own
    return config


class _Owner(plain.Owner):
    """Stands for a script that knows nothing of offloadd."""

    def __init__(self) -> None:
        self._trainer = plain.Owner()

    def adjust(self, config: Any, has_optimizer: bool) -> Any:
        if not has_optimizer and not text.load(config).get("optimizer"):
            return config
        adjusted = _with_flags(config)
        if adjusted.get("offloadd") and "transformers.trainer" in sys.modules:
            from ..hf import _stock_trainer

            self._trainer = _stock_trainer.calling() or self._trainer
        return config if adjusted == config else adjusted

    def checkpoint(self, config: Any) -> Any:
        return self._trainer.checkpoint(config)

    def capture(self) -> object:
        return self._trainer.capture()

    def take_up(self, engine: Engine, kept: Any) -> None:
        self._trainer.take_up(engine, kept)
        if engine.global_steps and dist.get_rank() == 0:
            told = "offloadd: the job goes on from step %d"
            logging.getLogger("offloadd").warning(told, engine.global_steps)


class _NoOptimizer(NoHooks):
    """At stage 3, DeepSpeed gives a teacher's engine such an object, and TRL refuses None."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = weakref.proxy(engine)

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        self._engine.offload_states(*args, **kwargs)

    def reload_states(self, *args: Any, **kwargs: Any) -> None:
        self._engine.reload_states(*args, **kwargs)


@functools.wraps(plain.initialize)
def initialize(*args: Any, **kwargs: Any) -> tuple[Engine, Any, Any, Any]:
    with plain.owned_by(_Owner()):
        made = plain.initialize(*args, **kwargs)
    engine = made[0]
    if engine.optimizer is None and engine.zero_optimization_stage() == 3:
        vars(engine)["optimizer"] = _NoOptimizer(engine)
    return made
