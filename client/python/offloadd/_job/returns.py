"""Hands a step's new weights to their parameters: at once, or at the first use of each."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _internals
from .._ranks.weight_requests import WeightRequests
from .._tensors import pending, shards
from . import views
from .binding import Binding
from .handle import Handle
from .parameters import Parameters
from .replicas import WeightGather
from .weight_helper import WeightHelper


def _unshard(unsharder: Any, params: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
    """FSDP2 gathers from its own views of the weights, and may do so ahead of their module."""
    for param in params:
        pending.resolve(param)
    type(unsharder).unshard(unsharder, *args, **kwargs)


class Returns:
    def __init__(self, handle: Handle, parameters: Parameters) -> None:
        self._handle, self._parameters = handle, parameters
        self._returning = False  # Weights of the last step may not be in place.
        self._copies: dict[int, Binding] = {}  # By index: those that have yet to be copied out.
        self._marked: list[torch.Tensor] = []
        self._expecting: list[shards.Rows] = []
        self._guarded: list[torch.nn.Module] = []
        self._unsharders: list[Any] = []  # FSDP2's, which have been made to wait.
        self._helper: WeightHelper | None = None
        self._count_round: Callable[[], None] = lambda: None
        self._gather: WeightGather | None = None

    def start_helper(self, requests: WeightRequests) -> None:
        wait = functools.partial(self._handle.call_here, "wait")
        self._count_round = requests.count_collective
        self._helper = WeightHelper(
            requests, self._handle.device, self._help if self._parameters.replicas else wait
        )

    def _help(self, index: int, _stream: object) -> None:
        if gather := self._gather:
            gather.through(index, lambda each: self._handle.call_here("private_await", each.index))

    def _gather_through(self, index: int) -> None:
        if (gather := self._gather) and gather.is_due(index):
            self._handle.calls.run(lambda: gather.through(index, self._await))

    def begin(self, model: torch.nn.Module | None) -> None:
        """Call after a commit. With a model, the weights are deferred."""
        self._returning = True
        bindings = list(self._parameters.bindings.values())
        self._copies = {binding.index: binding for binding in bindings if binding.copied}
        shards.drop_gathered([binding.param for binding in bindings])
        if replicas := self._parameters.replicas:
            self._gather = WeightGather(
                replicas, bindings, self._count_round, self._handle.await_stream
            )
        if model is None:
            self.synchronize()
        elif any(shards.rows_of(binding.param) for binding in bindings):
            self._defer_rows(bindings)
        else:
            self._defer_parameters(bindings, model)

    def _defer_rows(self, bindings: list[Binding]) -> None:
        """At stage 3, each gather waits for its own rows."""
        for binding in bindings:
            if (rows := shards.rows_of(binding.param)) and not binding.copied:
                self._expecting.append(rows)
                rows.expect_rows(functools.partial(self._await, binding))
            else:
                self._wait(binding)

    def _defer_parameters(self, bindings: list[Binding], model: torch.nn.Module) -> None:
        if self._helper:
            self._helper.begin(len(bindings))
        fsdp = list(_internals.fsdp_shards()) if any(b.spec.layout for b in bindings) else []
        viewed = views.find_viewed(bindings, {id(param): view for _, param, view in fsdp})
        for binding in bindings:
            if binding.index in viewed:  # That would be read without a wait.
                self._wait(binding)
            else:
                self._marked.append(binding.param)
                pending.mark(binding.param, functools.partial(self._wait, binding))
        self._guarded = list(model.modules())
        for module in self._guarded:
            pending.guard(module)
        gathered = collections.defaultdict(list)
        for unsharder, param, _ in fsdp:
            if id(param) in self._parameters.bindings:
                gathered[unsharder].append(param)
        for unsharder, params in gathered.items():
            self._unsharders.append(unsharder)
            unsharder.unshard = functools.partial(_unshard, unsharder, params)

    def _await(self, binding: Binding) -> None:
        self._handle.try_call("private_try_await", "private_await", binding.index)

    def _wait(self, binding: Binding) -> None:
        """Runs on the script's thread, so it must bear an interrupt at any line and a second try.

        The host waits, and not only the current stream: nothing would see a later use on another.
        """
        self._await(binding)
        self._gather_through(binding.index)
        if binding.index in self._copies:
            binding.copy_out()
            self._handle.await_stream()
            del self._copies[binding.index]
        pending.unmark(binding.param)

    def synchronize(self) -> None:
        if self._returning:
            self._handle.call("synchronize")
            self._gather_through(len(self._parameters.bindings))
            self._release()

    def _release(self) -> None:
        if self._helper:
            self._helper.end()
        for binding in self._copies.values():
            binding.copy_out()
        if self._copies:
            self._handle.await_stream()
        self._returning, self._copies, self._gather = False, {}, None
        while self._unsharders:
            vars(self._unsharders.pop()).pop("unshard", None)
        while self._expecting:
            self._expecting.pop().expect_rows(None)
        while self._marked:
            pending.unmark(self._marked.pop())
        while self._guarded:
            pending.unguard(self._guarded.pop())

    def close(self) -> None:
        try:
            if self._handle.healthy:
                self.synchronize()
        finally:
            if self._helper:
                self._helper.close()
            self._release()
