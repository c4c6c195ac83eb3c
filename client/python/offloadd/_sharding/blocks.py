"""Chooses the modules whose weights are gathered together.

The choice decides speed and memory, and never the result.
"""

from collections.abc import Collection, Iterator

from torch import nn

from .calls import is_callable

_LEAF = "_z3_leaf"  # DeepSpeed's mark, which some libraries set themselves.
_LISTS = (nn.ModuleList, nn.Sequential)


def mark_leaf(module: nn.Module, flag: bool = True) -> None:
    """Has `initialize` make the module one block, whichever of its parts are called."""
    setattr(module, _LEAF, flag)


def is_leaf(module: nn.Module) -> bool:
    return bool(vars(module).get(_LEAF, False))


def mark_leaves(
    model: nn.Module, classes: Collection[str], names: Collection[str], suffixes: Collection[str]
) -> None:
    """Takes the three lists of `leaf_module` in a config."""
    for name, module in model.named_modules():
        kinds = type(module).__mro__
        spellings = {s for k in kinds for s in (k.__name__, f"{k.__module__}.{k.__qualname__}")}
        if name in names or name.endswith(tuple(suffixes)) or spellings & set(classes):
            mark_leaf(module)


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _routes(module: nn.Module) -> bool:
    lists = (nn.ModuleList, nn.ModuleDict)
    return any("expert" in n and isinstance(part, lists) for n, part in module.named_children())


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Leaves, the layers that transformers names, holders of experts, and the items of lists."""
    named = {n for part in model.modules() for n in getattr(part, "_no_split_modules", None) or ()}
    half = _size(model) // 2

    def is_layer(item: nn.Module) -> bool:
        """Not if it holds the layers itself, as the trunk in Sequential(trunk, head) does."""
        parts = list(item.modules())
        if any(type(part).__name__ in named for part in parts):
            return False
        return _size(item) <= half or not any(isinstance(part, _LISTS) for part in parts)

    def walk(module: nn.Module, is_listed: bool) -> Iterator[nn.Module]:
        is_chosen = type(module).__name__ in named or _routes(module)
        is_chosen = is_leaf(module) or (is_chosen and module is not model)
        if is_callable(module) and (is_chosen or (is_listed and is_layer(module))):
            yield module
        else:
            for child in module.children():
                yield from walk(child, isinstance(module, _LISTS))

    return list(dict.fromkeys(walk(model, False)))
