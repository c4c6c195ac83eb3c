"""Stage 3: shards a model with FSDP2, while its parameters are on the meta device."""

import collections
import functools
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves

from .._errors import ConfigError
from .._tensors.shards import is_sharded

_uncompiled: Callable[..., Any] = torch.compiler.disable


def _count_uses(module: nn.Module) -> collections.Counter[int]:
    return collections.Counter(id(p) for m in module.modules() for p in m.parameters(False))


def _blocks_of(model: nn.Module) -> list[nn.Module]:
    """What is gathered as one: the layers that transformers names, or else the items of lists.

    One that shares a weight with the rest of the model stays with the root.
    """
    named = {n for part in model.modules() for n in getattr(part, "_no_split_modules", None) or ()}
    uses = _count_uses(model)

    def walk(parent: nn.Module) -> Iterator[nn.Module]:
        listed = not named and isinstance(parent, (nn.ModuleList, nn.Sequential))
        for child in parent.children():
            chosen = listed or type(child).__name__ in named
            own = _count_uses(child) if chosen else None
            callable_ = type(child).forward is not nn.Module.forward
            if own and callable_ and all(uses[key] == count for key, count in own.items()):
                yield child
            else:
                yield from walk(child)

    return list(dict.fromkeys(walk(model)))


def _own_output(_module: nn.Module, _inputs: object, output: Any) -> Any:
    """Changing a view in place, as ReLU(inplace=True) does, would drop FSDP2's hook from it."""
    if type(output) is tuple:
        return tuple(_own_output(_module, _inputs, item) for item in output)
    is_view = isinstance(output, torch.Tensor) and output.requires_grad and output._is_view()
    return output.clone() if is_view else output


def _refuse_graph(_gradient: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        raise ConfigError(
            "at stage 3, a backward pass with create_graph=True, as in a gradient penalty, would "
            "give wrong gradients: use stage 2"
        )


def _guard_output(_module: nn.Module, _inputs: object, output: Any) -> None:
    """FSDP2 frees the weights after one backward pass, and a second would go on without them."""
    for leaf in tree_leaves(output):
        if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
            leaf.register_hook(_refuse_graph)  # type: ignore[no-untyped-call]


def _watch_for_edits(unit: nn.Module, prefix: str) -> None:
    """Warns once for each gathered weight that is changed, since it is only a copy."""
    seen: dict[str, tuple[torch.Tensor, int]] | None = None

    def check(*_: object) -> None:
        nonlocal seen
        if seen is None:
            params = unit.named_parameters(prefix)
            seen = {
                n: (p, p._version) for n, p in params if not (is_sharded(p) or p.is_inference())
            }
        for name in [name for name, (param, version) in seen.items() if param._version != version]:
            del seen[name]
            logging.getLogger("offloadd").warning(
                "offloadd: a change to %r is lost, since stage 3 had gathered a copy. Change "
                "weights between step() and the next forward pass, or use stage 2",
                name,
            )

    unit.register_forward_pre_hook(_uncompiled(check))


def _reduce_unused_too(unit: Any) -> None:
    """Otherwise ranks that used different parameters would reduce buffers that do not match."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):  # From torch 2.13 on.
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        return
    group = unit._get_fsdp_state()._fsdp_param_group
    if group is None:
        return
    reduce = group.post_backward

    def fill_and_reduce(*args: object) -> None:
        if group._training_state.name == "PRE_BACKWARD":  # The pass went through this unit.
            for each in group.fsdp_params:
                param = each.unsharded_param
                if param.requires_grad and param.grad is None:
                    param.grad = torch.zeros_like(param)
        reduce(*args)

    group.post_backward = fill_and_reduce


class _Root:
    """Gathers the weights outside the blocks for any call into the model, a submodule's too.

    FSDP2 would leave them gathered after a call with no backward pass, and then the model's
    parameters would be copies, whose changes are lost.
    """

    def __init__(self, model: Any, blocks: list[nn.Module]) -> None:
        self._model, self._depth = model, 0
        model.register_forward_pre_hook(self._enter, prepend=True)
        model.register_forward_hook(self._leave, always_call=True)
        model._call_gathered = types.MethodType(_call, model)
        fsdp.register_fsdp_forward_method(model, "_call_gathered")
        inside = {id(part) for block in blocks for part in block.modules()}
        for part in model.modules():
            callable_ = type(part).forward is not nn.Module.forward
            if part is not model and id(part) not in inside and callable_ and [*part.parameters()]:
                part.forward = self._gathering(part.forward)
        if hasattr(model, "generate"):
            model.generate = torch.no_grad()(self._gathering(model.generate))

    def _enter(self, *_: object) -> None:
        self._depth += 1

    def _leave(self, *_: object) -> None:
        self._depth -= 1
        in_backward = torch._C._current_graph_task_id() >= 0
        if not self._depth and not torch.is_grad_enabled() and not in_backward:
            self._model.reshard()

    def _gathering(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._depth:
                return function(*args, **kwargs)
            self._enter()
            try:
                return self._model._call_gathered(function, *args, **kwargs)
            finally:
                self._leave()

        return call


def _call(_model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    output = _own_output(_model, args, function(*args, **kwargs))
    _guard_output(_model, args, output)
    return output


def check_device(device: torch.device) -> None:
    if device.type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        raise ConfigError(
            f"in torch {torch.__version__}, FSDP2 runs only on GPUs: use stage 2, or a later torch"
        )


def shard(
    model: nn.Module,
    group: dist.ProcessGroup,
    device: torch.device,
    reduce_dtype: torch.dtype | None,
    offload: fsdp.OffloadPolicy,
) -> list[nn.Module]:
    """Returns the modules that are gathered as one, the root last."""
    mesh = DeviceMesh.from_group(group, device.type)
    precision = fsdp.MixedPrecisionPolicy(reduce_dtype=reduce_dtype)
    units = [*_blocks_of(model), model]
    prefixes = {module: prefix for prefix, module in model.named_modules()}
    for unit in units:
        name = type(unit).__name__
        if unit is not model:
            unit.register_forward_hook(_own_output)
        sharded = fsdp.fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload)
        unit.register_forward_hook(_uncompiled(_guard_output))
        _watch_for_edits(unit, prefixes[unit])
        # Trainer tells a causal model, whose labels it must shift, by its class's name.
        type(unit).__name__ = name
        if group.size() > 1:
            _reduce_unused_too(sharded)
    _Root(model, units[:-1])
    return units
