"""The classes that a sharded weight has in the user's hands, and what torch's functions do on them.

A sharded parameter is the user's own object, with another class and without its values. A function
that needs the values gathers them, and whatever it changes is written back.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import _internals
from .._errors import ConfigError
from . import graph, own_rows
from .attributes import PLACE, SHARD, OfShard, is_all_of_shard, layout_of, place_of, shard_behind
from .shard import Shard, placeholder
from .unit import Unit

_plainly = _internals.plainly

_VALUE_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
# These functions of torch.distributed write to their first argument, and count no change.
_WRITERS = {"all_reduce", "all_gather_into_tensor", "broadcast", "irecv", "recv", "reduce"}
_LAYOUT_METHODS = {"stride", "is_contiguous", "storage_offset", "dim_order"}
_MAKERS = {"empty", "zeros", "ones", "full", "rand", "randn"}
# These need no values.
_PLAIN_FUNCTIONS = {
    *("dim", "ndimension", "size", "numel", "nelement", "element_size", "__len__", "__dir__"),
    *("is_floating_point", "is_complex", "is_inference", "is_neg", "is_conj", "is_signed"),
    *("get_device", "is_shared", "is_pinned", "requires_grad_", "retain_grad", "register_hook"),
    *("register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type", "_is_view"),
    *("result_type", "new", "new_tensor"),
    *(f"{maker}_like" for maker in _MAKERS),
    *(f"new_{maker}" for maker in _MAKERS),
}
_CONVERSIONS = {"to", "cuda", "float", "half", "bfloat16", "double"}


class Gathered(nn.Parameter, OfShard):
    """What a module has in a sharded parameter's place while its forward pass runs."""

    __torch_function__ = nn.Parameter.__torch_function__
    has_values = True

    @staticmethod
    def of(param: torch.Tensor) -> torch.Tensor:
        tensor = graph.linked(param, shard_behind(param))
        tensor.__class__, tensor.__dict__ = Gathered, vars(param)
        return tensor

    @property
    def data(self) -> torch.Tensor:
        """Unlike torch's, it shares the count of changes, so that none goes unnoticed."""
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        is_own = graph.is_view_of(values, shard_behind(self).whole)
        if not is_own or graph.geometry_of(values) != graph.geometry_of(self):  # Else an idle to().
            _internals.set_data(self, shard_behind(self).replace_whole(_real(values)))

    def full_tensor(self) -> torch.Tensor:
        return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class Absent(torch.Tensor):
    """A tensor whose values are in a shard."""

    @classmethod
    def __torch_function__(
        cls, func: Any, _: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return _detached(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.set_(values)  # type: ignore[call-overload]

    def full_tensor(self) -> torch.Tensor:
        """A whole copy. All ranks must call it."""
        shard = shard_behind(self)
        is_shared = shard.whole is not None
        with graph.holding([shard], by_unit=False):
            whole = _stand_in(self)
            return whole.clone() if is_shared or shard.holders > 1 else whole

    def to_local(self) -> torch.Tensor:
        """This rank's rows of the weight: the memory itself."""
        return shard_behind(self).expose().local.detach()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        shard = shard_behind(self)
        if shard.open_blocks:
            return repr(_stand_in(self))
        return f"<sharded {self.dtype} tensor of shape {list(self.shape)}: call full_tensor()>"


class View(Absent):
    """A sharded weight's `.data`, or a view of the weight. It follows the weight, as views do."""

    @staticmethod
    def of(shard: Shard, place: graph.Geometry, source: torch.Tensor | None = None) -> Any:
        """Its gradient goes to `source`, if that is given."""
        view = placeholder(place[0], shard.dtype, shard.device)
        with torch.inference_mode(False):
            view = view.detach() if source is None else graph.in_place_of(source, view)
        view.__class__, shard.views[id(view)] = View, view
        vars(view).update({SHARD: shard, PLACE: place})
        return view

    def set_(self, *source: Any) -> Any:
        return self.become_real().set_(*source)

    def requires_grad_(self, mode: bool = True) -> Any:
        """Gives a weight of its own. nn.Parameter(x) calls this, and wants the class of x back."""
        if "of_parameter" in vars(self):
            return adopt(
                nn.Parameter(shard_behind(self).placeholder(), mode), shard_behind(self).copy()
            )
        self.become_real().requires_grad_(mode)
        self.__class__ = View  # Until its next use.
        return self

    def become_real(self) -> Any:
        if SHARD in vars(self):
            whole = self.full_tensor().detach()
            shard_behind(self).views.pop(id(self), None)
            vars(self).clear()
            _internals.swap_contents(self, whole)
        kind: Any = nn.Parameter if vars(self).pop("_is_param", False) else torch.Tensor
        self.__class__ = kind
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class ShardedParameter(nn.Parameter, Absent, OfShard):
    """Its shape, dtype and device are those of the whole weight."""

    __torch_function__ = vars(Absent)["__torch_function__"]
    __repr__ = Absent.__repr__  # type: ignore[assignment]
    plain_class: type = nn.Parameter

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(param)(values)` makes an ordinary parameter."""
        return cls.plain_class(*args, **kwargs)

    @property
    def offloadd_rows(self) -> Shard:
        return shard_behind(self)

    def set_(self, source: torch.Tensor) -> Any:  # type: ignore[override]
        _assign(self, source)
        return self

    def _plain_copy(self) -> nn.Parameter:
        twin = nn.Parameter(self.full_tensor().detach(), self.requires_grad)
        twin.__class__ = self.plain_class
        return twin

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        """The copy is sharded too, but for one made inside GatheredParameters."""
        shard = shard_behind(self)
        if shard.open_blocks:
            return self._plain_copy()
        shard.write_back(compares=True)
        twin = nn.Parameter(shard.placeholder(), self.requires_grad)
        twin.__class__ = self.plain_class
        adopt(twin, shard.copy())
        if unit := shard.unit:
            if (Unit, unit.number) not in memo:
                memo[Unit, unit.number] = Unit(unit.team, unit.name, unit.settings)
            memo[Unit, unit.number].add(shard_behind(twin))
        return twin

    def __copy__(self) -> Any:
        return copy.deepcopy(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


@functools.cache
def _sharded_class(plain: type) -> type:
    if plain is nn.Parameter:
        return ShardedParameter
    ours = {n: vars(ShardedParameter)[n] for n in ("__new__", "__deepcopy__", "__reduce_ex__")}
    return type(plain.__name__, (plain, ShardedParameter), {"plain_class": plain, **ours})


def adopt(param: torch.Tensor, shard: Shard) -> torch.Tensor:
    """Makes a plain parameter stand for a shard."""
    replace_values(param, shard.placeholder())
    graph.catch_gradients(param, shard)
    vars(param)[SHARD] = shard
    param.__class__ = _sharded_class(type(param))
    return param


def replace_values(param: torch.Tensor, values: torch.Tensor) -> None:
    """As `param.data = values`, but also for a parameter that is on the meta device."""
    param.grad = None
    if values.is_meta != _plainly(getattr, param, "is_meta"):
        _internals.swap_contents(param, values.detach().requires_grad_(param.requires_grad))
    else:
        _internals.set_data(param, values)


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """The real tensor, while its shard is held."""
    shard = shard_behind(tensor)
    assert shard.whole is not None
    if isinstance(tensor, View):
        values = shard.whole.as_strided(*place_of(tensor)).detach()
        is_in_graph = tensor.requires_grad and torch.is_grad_enabled()
        return graph.in_place_of(tensor, values) if is_in_graph else values
    return graph.linked(tensor, shard)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, Absent) else tensor


@graph.uncompiled
def _detached(tensor: torch.Tensor) -> torch.Tensor:
    if SHARD not in vars(tensor):
        return torch.Tensor.detach(tensor)
    shard = shard_behind(tensor)
    if shard.whole is not None and (shard.open_blocks or shard.team.open_calls):
        return _stand_in(tensor).detach()
    return View.of(shard, place_of(tensor))  # type: ignore[no-any-return]


def _absent_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, Absent):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _absent_in(item)


def _map(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return _internals.tree_map_only(torch.Tensor, function, value)


@graph.uncompiled
def _dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    absent = list(_absent_in((args, kwargs)))
    if real := [tensor for tensor in absent if SHARD not in vars(tensor)]:
        for tensor in real:
            View.become_real(tensor)  # type: ignore[arg-type]
        return func(*args, **kwargs)
    name = getattr(func, "__name__", "")
    if not absent:
        raise ConfigError(f"{name} cannot take a sharded weight in that way: give it full_tensor()")
    if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
        return _differentiate(func, args, kwargs)
    if args and args[0] is absent[0]:
        answer = _without_values(name, func, args, kwargs)
        if answer is not NotImplemented:
            return answer
    if own_rows.change(name, func, args, kwargs):
        return args[0]
    return _run_gathered(name, func, args, kwargs, absent)


def _without_values(name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Answers what needs no other rank, and returns NotImplemented for the rest."""
    tensor, shard = args[0], shard_behind(args[0])
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "__cuda_array_interface__")
        if attribute == "requires_grad" and isinstance(tensor, View) and any(args[1:]):
            return func(View.become_real(tensor), True)
        return NotImplemented if attribute in _VALUE_ATTRIBUTES else _plainly(func, *args)
    if name in _LAYOUT_METHODS and torch.compiler.is_compiling():  # Its guards see the real ones.
        return _plainly(func, *args, **kwargs)
    if name in _LAYOUT_METHODS:
        return func(layout_of(tensor), *args[1:], **kwargs)
    if name == "detach":
        view = _detached(tensor)
        if isinstance(view, View) and isinstance(tensor, ShardedParameter):
            vars(view)["of_parameter"] = True
        return view
    if name in ("untyped_storage", "storage") and not shard.open_blocks:
        return func(shard.padded)  # It tells weights apart, which is what callers want it for.
    if name == "data_ptr":
        return _lend(tensor)
    if name in _PLAIN_FUNCTIONS and (isinstance(tensor, ShardedParameter) or "hook" in name):
        answer = _plainly(func, *args, **kwargs)
        if shard.gradient_hook and "hook" in name:
            _internals.run_last(shard.gradient_hook)
        return answer
    if name in _PLAIN_FUNCTIONS or name in _CONVERSIONS:
        sample = torch.empty((), dtype=tensor.dtype, device=shard.device)
        if name in _PLAIN_FUNCTIONS:
            return _plainly(func, sample.expand(layout_of(tensor).shape), *args[1:], **kwargs)
        if "memory_format" not in kwargs and _plainly(func, sample, *args[1:], **kwargs) is sample:
            return tensor
    return NotImplemented


def _lend(tensor: torch.Tensor) -> int:
    """The address of whole values, for a kernel or a file writer.

    They last as long as a view does. A parameter's last until the call or backward pass ends, or
    else until the next one does.
    """
    shard = shard_behind(tensor)
    whole, meetings = shard.whole, shard.team.agreement.meetings
    if whole is None and shard.lent and shard.lent[1] == meetings:
        whole = shard.lent[0]()
    if whole is None:
        with graph.holding([shard], by_unit=False, keeps=True):
            whole = shard.whole
    assert whole is not None
    shard.lent = weakref.ref(whole), meetings
    if isinstance(tensor, View):
        vars(tensor)["lent"] = whole
    elif not any(each is whole for each in shard.team.lent):
        shard.team.lent.append(whole)
    return whole.data_ptr() + place_of(tensor)[2] * whole.element_size()


def _differentiate(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Names the parameters by their edges. Turning interception off would do so for all hooks."""
    params = list(_absent_in((args, kwargs)))
    fills = kwargs.get("materialize_grads", False)
    if fills:
        kwargs = {**kwargs, "materialize_grads": False, "allow_unused": True}
    edge_of = functools.partial(_plainly, torch.autograd.graph.get_gradient_edge)
    if not all(isinstance(param, ShardedParameter) or param.requires_grad for param in params):
        raise ConfigError("autograd cannot take a view of a sharded weight: give it full_tensor()")
    edged, kwargs = _map(lambda t: edge_of(t) if isinstance(t, Absent) else t, (args, kwargs))
    found = func(*edged, **kwargs)
    if fills:
        pairs = zip(args[1], found, strict=True)
        return tuple(torch.zeros_like(x) if grad is None else grad for x, grad in pairs)
    return found


def _run_gathered(
    name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], absent: list[torch.Tensor]
) -> Any:
    shards = list({id(shard_behind(t)): shard_behind(t) for t in absent}.values())
    unheld = [shard for shard in shards if shard.whole is None]
    with graph.holding(shards, by_unit=False, keeps=True), graph.saving_places():
        stand_ins = {id(tensor): _stand_in(tensor) for tensor in absent}
        leaves = [(t, t.grad_fn) for t in stand_ins.values() if t.requires_grad]
        args, kwargs = _map(lambda t: stand_ins.get(id(t), t), (args, kwargs))
        if _is_collective(name, func):  # Inside it, this rank could lend no rows to a slower one.
            shards[0].team.await_readers(f"calls {name} on a weight")
        written = _written_unseen(name, args, unheld)
        result = func(*args, **kwargs)
        if written and hasattr(result, "wait"):  # An asynchronous collective.
            result.wait()
        for shard in written:
            shard.note_unseen_change()
        if any(stand_ins[id(t)].shape != t.shape for t in absent):
            raise ConfigError(f"{name} cannot reshape a sharded weight in place: use a new view")
        if any(tensor.grad_fn is not node for tensor, node in leaves):
            for shard in unheld:
                shard.forget_change()
            raise RuntimeError(
                "a leaf Variable that requires grad is being used in an in-place operation"
            )
        changed = [shard for shard in unheld if shard.is_changed]
        for shard in changed:
            _share_change(shard)
        for tensor in absent:
            if shard_behind(tensor) in changed and isinstance(tensor, ShardedParameter):
                torch.autograd.graph.increment_version(tensor)
        if name in ("numpy", "__array__") and unheld:
            result.flags.writeable = False  # A change to it would be lost.
        originals = {id(stand_ins[id(tensor)]): tensor for tensor in absent}
        copies = name == "cpu" and bool(unheld)
        fleeting = [shard for shard in unheld if shard.holders == 1]
        if isinstance(result, torch.Tensor) and copies:
            return result
        return _map(lambda t: originals.get(id(t), _lasting(t, fleeting)), result)


def _is_collective(name: str, func: Any) -> bool:
    is_pairwise = name in ("send", "isend", "recv", "irecv")
    return "distributed_c10d" in str(getattr(func, "__module__", "")) and not is_pairwise


def _written_unseen(name: str, args: tuple[Any, ...], unheld: list[Shard]) -> list[Shard]:
    if not args or not (name in _WRITERS or name.startswith("_fused_")):
        return []
    first = [t for t in _internals.tree_leaves(args[0]) if isinstance(t, torch.Tensor)]
    return [shard for shard in unheld if any(graph.is_view_of(t, shard.whole) for t in first)]


def _lasting(tensor: torch.Tensor, fleeting: list[Shard]) -> torch.Tensor:
    """A view of a weight that is about to be released goes on following its shard."""
    for shard in fleeting:
        if graph.is_view_of(tensor, shard.whole):
            source = tensor if tensor.requires_grad and torch.is_grad_enabled() else None
            return View.of(shard, graph.geometry_of(tensor), source)  # type: ignore[no-any-return]
    return tensor


def _share_change(shard: Shard) -> None:
    """Gives all ranks the first one's values, since each may have drawn its own random numbers."""
    team = shard.team
    if team.writing_blocks:
        shard.hold()
        team.writing_blocks[-1].append(shard)
    elif not team.open_calls and not team.in_backward:
        assert shard.whole is not None
        try:
            team.agreement.meet(
                f"changes {shard.name} to values of shape {list(shard.whole.shape)}"
            )
        except BaseException:
            shard.forget_change()
            raise
        shard.broadcast(dist.get_global_rank(team.group, 0))


@graph.uncompiled
def _assign(param: torch.Tensor, values: torch.Tensor) -> None:
    """`param.data = values`. Views that were made before keep the old values, as in torch."""
    shard = shard_behind(param)
    source = shard_behind(values) if isinstance(values, Absent) and SHARD in vars(values) else None
    if source is shard and is_all_of_shard(values):
        return
    shard.check_fits(values)
    values = _real(values).detach()
    is_in_use = shard.team.writing_blocks or shard.whole is not None
    is_alike = (values.shape, values.dtype) == (shard.shape, shard.dtype)
    if is_in_use and not is_alike and not shard.open_blocks:
        raise ConfigError(
            f"{shard.name} cannot change its shape or dtype here: name it in GatheredParameters, "
            "or change it outside of such blocks and of forward passes"
        )
    if shard.whole is not None:
        whole = shard.replace_whole(values)
        if shard.open_blocks:
            _internals.set_data(param, whole)
        return
    if not shard.team.writing_blocks:
        earlier = shard.copy()
        while shard.views:
            key, view = shard.views.popitem()
            vars(view)[SHARD], earlier.views[key] = earlier, view
    shard.hold(shard.placeholder())
    try:
        shard.replace_whole(values.clone())
        _share_change(shard)
    finally:
        shard.release()
    _internals.set_data(param, shard.placeholder())
