"""Makes any use of a parameter wait while its new weights are on their way.

Such a parameter's class is swapped for a subclass that intercepts torch's functions, and swapped
back at its first use. That catches what module hooks miss: borrowed weights, state_dict(), logging.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

_waits: dict[int, tuple[type, Callable[[], None]]] = {}

_ATTRIBUTES = (
    *("device", "dtype", "grad", "grad_fn", "is_cpu", "is_cuda", "is_leaf", "is_meta"),
    *("is_sparse", "layout", "ndim", "requires_grad", "shape"),
)
_METHODS = ("dim", "element_size", "is_contiguous", "is_floating_point", "numel", "size", "stride")
# These do not touch the values.
_HARMLESS = {
    *(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
    vars(torch._C.TensorBase)["grad"].__set__,
}


def _resolve_within(values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, torch.Tensor):
            resolve(value)
        elif isinstance(value, (list, tuple)):
            _resolve_within(value)


class _Pending:
    @classmethod
    def __torch_function__(
        cls, func: Any, _: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _HARMLESS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        before = len(_waits)
        _resolve_within((*args, *kwargs.values()))
        if len(_waits) == before:  # It is hidden in some other container.
            for _kind, wait in list(_waits.values()):
                wait()
        return func(*args, **kwargs)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        resolve(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        resolve(self)
        return self.__reduce_ex__(protocol)


@functools.cache
def _pending_class(kind: type) -> type:
    # Not a second base class: Python swaps classes only between equal layouts.
    names = ("__torch_function__", "__deepcopy__", "__reduce_ex__")
    return type(kind.__name__, (kind,), {"__slots__": (), **{n: vars(_Pending)[n] for n in names}})


def mark(param: torch.Tensor, wait: Callable[[], None]) -> None:
    """`wait` must make the weights current and call unmark(param)."""
    kind = type(param)
    _waits[id(param)] = (kind, wait)
    param.__class__ = _pending_class(kind)


def unmark(param: torch.Tensor) -> bool:
    """Returns whether it was marked."""
    if entry := _waits.pop(id(param), None):
        param.__class__ = entry[0]
    return entry is not None


def resolve(param: torch.Tensor | None) -> None:
    if entry := _waits.get(id(param)):
        entry[1]()


def resolve_own(module: torch.nn.Module, _: object) -> None:
    """A forward pre-hook. C++ extensions read weights without passing through torch's functions."""
    if not torch.compiler.is_compiling():
        for param in module._parameters.values():
            resolve(param)
