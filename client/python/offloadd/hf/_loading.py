"""With stage 3, from_pretrained keeps only this rank's rows, from the arguments to the Trainer.

That is when scripts for DeepSpeed load their model. Any model that no Trainer or engine takes, such
as a teacher, is made whole again, because the script may go on to treat it in any way.
"""

import gc
import weakref
from typing import Any

import torch.distributed as dist
from torch import nn

from .. import _sharding
from .._config.config import Config
from .._config.keys import WEIGHTS, ZERO
from .._engine import building

_begun: list[building.Loading] = []


def begin(config: Config, args: Any) -> None:
    """It lasts until end(), or until the arguments are dropped. Collective."""
    if config[ZERO + "stage"] == 3 and dist.is_initialized() and dist.get_world_size() > 1:
        loading = building.Loading(building.Target(on_host=config[WEIGHTS + "device"] != "none"))
        loading.start()
        _begun.append(loading)
        weakref.finalize(args, loading.stop)


def stop() -> None:
    """Later models are loaded whole."""
    for loading in _begun:
        loading.stop()


def end(model: Any) -> None:
    """Leaves only that model sharded. Collective."""
    stop()
    begun, _begun[:] = _begun[:], []
    taken = set(map(id, model.parameters())) if isinstance(model, nn.Module) else set()
    for loading in begun if dist.is_initialized() else ():
        if any(id(each.param) not in taken for each in loading.loaded()):
            gc.collect()  # A model that the script has dropped may linger on some ranks.
        loading.check_alike()
        for each in loading.loaded():
            if id(each.param) not in taken:
                _sharding.unshard_parameter(each.param)
                each.param.data = each.param.data.to(each.device)
