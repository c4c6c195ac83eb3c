"""PyTorch optimizers whose state lives in the offloadd daemon."""

import importlib
from typing import TYPE_CHECKING

from ._errors import CapacityError, ConfigError, DataLossError, Error, StorageError

if TYPE_CHECKING:
    from ._engine.initialize import initialize
    from ._engine.launch import add_config_arguments, init_distributed
    from ._optim.optimizers import SGD, Adagrad, Adam, AdamW, Lion
    from ._parallel.data_parallel import DataParallel
    from ._parallel.sigterm import SigtermWatch

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CapacityError",
    "ConfigError",
    "DataLossError",
    "DataParallel",
    "Error",
    "Lion",
    "SigtermWatch",
    "StorageError",
    "add_config_arguments",
    "init_distributed",
    "initialize",
]

# Loaded at first use, so that the commands start without importing torch.
_LAZY = {
    **dict.fromkeys(("Adam", "AdamW", "SGD", "Adagrad", "Lion"), "._optim.optimizers"),
    **dict.fromkeys(("add_config_arguments", "init_distributed"), "._engine.launch"),
    "DataParallel": "._parallel.data_parallel",
    "SigtermWatch": "._parallel.sigterm",
    "initialize": "._engine.initialize",
}

# For scripts that import this package as `deepspeed`.
_INSTEAD = {
    "ops": "give initialize() a torch optimizer, or none",
    "comm": "use torch.distributed",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return (
            importlib.import_module("._library.capi", __name__).library().offload_version().decode()
        )
    if name in ("checkpointing", "hf", "megatron", "utils", "zero"):
        return importlib.import_module(f".{name}", __name__)
    if name not in _LAZY:
        advice = f": {_INSTEAD[name]}" if name in _INSTEAD else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
