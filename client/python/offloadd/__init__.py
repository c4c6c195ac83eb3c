"""PyTorch optimizers whose state lives in the offloadd daemon."""

import importlib
from typing import TYPE_CHECKING

from ._errors import CapacityError, ConfigError, DataLossError, Error, StorageError

if TYPE_CHECKING:
    from ._data_parallel import DataParallel
    from ._optimizer import Adam, AdamW

__all__ = [
    "Adam",
    "AdamW",
    "CapacityError",
    "ConfigError",
    "DataLossError",
    "DataParallel",
    "Error",
    "StorageError",
]

# Loaded at first use, so that the two commands start without importing torch.
_LAZY = {"Adam": "._optimizer", "AdamW": "._optimizer", "DataParallel": "._data_parallel"}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("._capi", __name__).library().offload_version().decode()
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
