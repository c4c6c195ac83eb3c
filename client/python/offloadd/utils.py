"""Choosing what stage 3 gathers as one unit, as in `deepspeed.utils`."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from . import _sharding
from ._errors import ConfigError

__all__ = ["get_z3_leaf_modules", "set_z3_leaf_modules", "unset_z3_leaf_modules"]

_Classes = Iterable[type | str]


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: _Classes, raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Makes each module of these classes one unit, and returns them. Call it before initialize().

    A class may be given by its name, with or without that of its Python module.
    """
    return _mark(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: _Classes, raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Undoes set_z3_leaf_modules."""
    return _mark(model, leaf_module_classes, False, raise_if_not_found)


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that set_z3_leaf_modules has marked."""
    return [module for module in model.modules() if _sharding.is_leaf(module)]


def _mark(model: nn.Module, classes: _Classes, is_leaf: bool, must_find: bool) -> list[nn.Module]:
    wanted: list[Any] = [classes] if isinstance(classes, (str, type)) else list(classes)
    if not all(isinstance(each, (str, type)) for each in wanted):
        raise ConfigError(f"leaf_module_classes must be classes or their names, not {wanted!r}")
    found = [module for module in model.modules() if any(_is_a(module, each) for each in wanted)]
    if must_find and not found:
        raise ConfigError(f"{type(model).__name__} has no module of the classes {wanted!r}")
    for module in found:
        _sharding.mark_leaf(module, is_leaf)
    return found


def _is_a(module: nn.Module, wanted: type | str) -> bool:
    if isinstance(wanted, type):
        return isinstance(module, wanted)
    kind = type(module)
    return wanted in (kind.__name__, f"{kind.__module__}.{kind.__qualname__}")


def __getattr__(name: str) -> object:
    advice = ": call optimizer.read(param, state)" if name.startswith("safe_get_") else ""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")
