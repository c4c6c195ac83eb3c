"""Hands a step's new weights to their parameters: at once, or at the first use of each."""

import collections
import functools

import torch

from .. import _internals
from .._ranks.weight_requests import WeightRequests
from .._tensors import pending, shards
from .binding import Binding
from .handle import Handle
from .parameters import Parameters
from .weight_helper import WeightHelper


class Returns:
    def __init__(self, handle: Handle, parameters: Parameters) -> None:
        self._handle, self._parameters = handle, parameters
        self._returning = False  # Weights of the last step may not be in place.
        self._copies: dict[int, Binding] = {}  # By index: those that have yet to be copied out.
        self._marked: list[torch.Tensor] = []
        self._expecting: list[shards.Rows] = []
        self._guarded: list[torch.nn.Module] = []
        self._helper: WeightHelper | None = None

    def start_helper(self, requests: WeightRequests) -> None:
        wait = functools.partial(self._handle.call_here, "wait")
        self._helper = WeightHelper(requests, self._handle.device, wait)

    def begin(self, model: torch.nn.Module | None) -> None:
        """Call after a commit. With a model, the weights are deferred."""
        self._returning = True
        bindings = list(self._parameters.bindings.values())
        self._copies = {binding.index: binding for binding in bindings if binding.copied}
        if model is None:
            self.synchronize()
        elif any(binding.spec.part for binding in bindings):
            self._defer_rows(bindings)
        else:
            self._defer_parameters(bindings, model)

    def _defer_rows(self, bindings: list[Binding]) -> None:
        """At stage 3, each gather waits for its own rows. FSDP2's own DTensors cannot wait."""
        for binding in bindings:
            if (rows := shards.rows_of(binding.param)) and not binding.copied:
                self._expecting.append(rows)
                rows.expect_rows(functools.partial(self._await, binding))
            else:
                self._wait(binding)

    def _defer_parameters(self, bindings: list[Binding], model: torch.nn.Module) -> None:
        if self._helper:
            self._helper.begin(len(bindings))
        # A view made earlier would be read without a wait, so its weights cannot be deferred.
        storages = [binding.param.untyped_storage() for binding in bindings]
        ours = collections.Counter[int]()
        for binding, storage in zip(bindings, storages, strict=True):
            ours[_internals.storage_id(storage)] += 1 if binding.copied else 2
        for binding, storage in zip(bindings, storages, strict=True):
            if _internals.storage_users(storage) > ours[_internals.storage_id(storage)] + 1:
                self._wait(binding)
            else:
                self._marked.append(binding.param)
                pending.mark(binding.param, functools.partial(self._wait, binding))
        self._guarded = list(model.modules())
        for module in self._guarded:
            pending.guard(module)

    def _await(self, binding: Binding) -> None:
        self._handle.try_call("private_try_await", "private_await", binding.index)

    def _wait(self, binding: Binding) -> None:
        """Runs on the script's thread, so it must bear an interrupt at any line and a second try.

        The host waits, and not only the current stream: nothing would see a later use on another.
        """
        self._await(binding)
        if binding.index in self._copies:
            binding.copy_out()
            self._handle.await_stream()
            del self._copies[binding.index]
        pending.unmark(binding.param)

    def synchronize(self) -> None:
        if self._returning:
            self._handle.call("synchronize")
            self._release()

    def _release(self) -> None:
        if self._helper:
            self._helper.end()
        for binding in self._copies.values():
            binding.copy_out()
        if self._copies:
            self._handle.await_stream()
        self._returning, self._copies = False, {}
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
