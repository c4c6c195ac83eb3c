"""Makes any use of a parameter wait while its new weights are on their way.

Such a parameter's class is swapped for a subclass that intercepts torch's functions, and swapped
back at its first use. C++ extensions and a few of torch's constructors get past that, so taking the
parameter from its module waits too. Module hooks would miss weights that another module borrows.
"""

import collections
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import _internals
from .._internals import plainly

# By the parameter's id: what waits for its weights, and what waits for a call that may write it.
_waits: dict[int, Callable[[], None]] = {}
_holds: dict[int, Callable[[], None]] = {}
_thread = threading.local()

_ATTRIBUTES = (
    *("device", "dtype", "grad", "grad_fn", "is_cpu", "is_cuda", "is_leaf", "is_meta"),
    *("is_sparse", "layout", "ndim", "requires_grad", "shape"),
)
_METHODS = ("dim", "element_size", "is_contiguous", "is_floating_point", "numel", "size", "stride")
# These do not touch the values.
HARMLESS = {
    *(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
    _internals.set_grad,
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
        is_exempt, was_held = hasattr(_thread, "exempt"), bool(_holds)
        if was_held:
            _settle()
        if func in HARMLESS:
            return plainly(func, *args, **kwargs)
        before = len(_waits)
        _resolve_within((*args, *kwargs.values()))
        if is_exempt:
            return plainly(func, *args, **kwargs)
        if len(_waits) == before and not was_held:  # It is hidden in some other container.
            for wait in list(_waits.values()):
                wait()
        return func(*args, **kwargs)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        resolve(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        resolve(self)
        return self.__reduce_ex__(protocol)


def _local_tensor(param: torch.Tensor) -> torch.Tensor:
    resolve(param)
    return _internals.local_tensor(param)


def _set_local_tensor(param: torch.Tensor, values: torch.Tensor) -> None:
    resolve(param)
    _internals.set_local_tensor(param, values)


@functools.cache
def _pending_class(kind: type) -> type:
    # Not a second base class: Python swaps classes only between equal layouts.
    names = ("__torch_function__", "__deepcopy__", "__reduce_ex__")
    members = {"__slots__": (), "_plain_class": kind, **{n: vars(_Pending)[n] for n in names}}
    if hasattr(kind, _internals.LOCAL_TENSOR):  # A DTensor gives this out with no torch function.
        members[_internals.LOCAL_TENSOR] = property(_local_tensor, _set_local_tensor)
    return type(kind.__name__, (kind,), members)


def _set_class(param: torch.Tensor) -> None:
    """Checks again afterwards, since another thread may mark or hold the parameter meanwhile."""
    plain = getattr(type(param), "_plain_class", type(param))
    while True:
        due = _pending_class(plain) if id(param) in _waits or id(param) in _holds else plain
        if type(param) is due:
            return
        param.__class__ = due


def mark(param: torch.Tensor, wait: Callable[[], None]) -> None:
    """`wait` must make the weights current and call unmark(param)."""
    _waits[id(param)] = wait
    _set_class(param)


def unmark(param: torch.Tensor) -> None:
    _waits.pop(id(param), None)
    _set_class(param)


def hold(params: Iterable[torch.Tensor], settle: Callable[[], None]) -> None:
    """Even a look at `.grad` then calls `settle`, which must call release(params)."""
    for param in params:
        _holds[id(param)] = settle
        _set_class(param)


def release(params: Iterable[torch.Tensor]) -> None:
    for param in params:
        _holds.pop(id(param), None)
        _set_class(param)


def exempt_this_thread() -> None:
    """For a thread that makes the calls which held parameters wait for."""
    _thread.exempt = True


def _settle() -> None:
    for settle in () if hasattr(_thread, "exempt") else set(_holds.copy().values()):
        settle()


def resolve(param: torch.Tensor | None) -> None:
    if id(param) in _holds:
        _settle()
    if wait := _waits.get(id(param)):
        wait()
    elif hasattr(type(param), "_plain_class") and param is not None:
        _set_class(param)  # An interrupt has come between the two halves of unmark().


class _WaitingParameters(dict[str, Any]):
    """Takes the place of a module's `_parameters`, where `module.weight` looks."""

    original: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        resolve(param)
        return param

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


def guard(module: torch.nn.Module) -> None:
    original = _internals.own_parameters(module)
    if type(original) in (dict, collections.OrderedDict) and original:
        waiting = _WaitingParameters(original)
        waiting.original = original
        _internals.set_own_parameters(module, waiting)


def unguard(module: torch.nn.Module) -> None:
    waiting = _internals.own_parameters(module)
    if isinstance(waiting, _WaitingParameters):
        waiting.original.clear()
        waiting.original.update(waiting.items())
        _internals.set_own_parameters(module, waiting.original)
