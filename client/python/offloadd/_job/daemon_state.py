"""The optimizer state that the daemon holds for a job: where it came from, and access to it."""

import ctypes

import torch

from .._library import capi
from .._tensors import shards
from .algorithms import Algorithm
from .binding import Binding
from .handle import Handle
from .replicas import Replicas


class DaemonState:
    """Used on the call thread."""

    def __init__(self, handle: Handle, algorithm: Algorithm, replicas: Replicas | None) -> None:
        self._handle, self._states, self._replicas = handle, algorithm.states, replicas
        # Where the state came from, until a step or a load makes it this trainer's own.
        self.resumed_from = capi.FRESH
        # Whether the daemon has a whole step, which a new job of this name would find.
        self.is_whole = False
        # The two phases between begin_writes() and end_writes().
        self.half_written = self.awaits_settings = False

    def note_open(self) -> None:
        self.resumed_from = self.restored()[0]
        self.is_whole = self.resumed_from != capi.FRESH

    def note_step(self) -> None:
        self.resumed_from, self.is_whole = capi.FRESH, True

    def note_load(self) -> None:
        self.note_step()
        self.half_written = self.awaits_settings = False

    def restored(self) -> tuple[int, capi.StepOptions]:
        """The source of the state, and its settings, which last until the next call."""
        source, settings = ctypes.c_int32(), capi.StepOptions()
        self._handle.call("restored", source, settings)
        return source.value, settings

    def left_cleanly(self) -> bool:
        """Whether the script that last had a resumed job exited normally."""
        self._handle.call("private_left_cleanly", cleanly := ctypes.c_int32())
        return bool(cleanly)

    def last_step(self) -> capi.StepResult:
        self._handle.call("last_step", result := capi.StepResult())
        return result

    def steps(self, index: int) -> int:
        """How often a tensor has been updated, or with capi.ALL the job's step number."""
        self._handle.call("get_steps", index, count := ctypes.c_int64())
        return count.value

    def set_steps(self, index: int, count: int) -> None:
        self._handle.call("set_steps", index, count)

    def _number_of(self, state: str) -> int:
        return capi.AVERAGE if state == "average" else 1 + self._states.index(state)

    def room_for(self, binding: Binding) -> torch.Tensor:
        """For one state of a parameter. For a DTensor, a DTensor."""
        if binding.spec.layout:
            return shards.empty_on_host(binding.param, torch.float32).contiguous()
        return torch.empty(binding.spec.shape, dtype=torch.float32, device="cpu")

    def read(self, binding: Binding, state: str, values: torch.Tensor) -> torch.Tensor:
        """Fills and returns `values`, which come from room_for()."""
        local = shards.local(values)
        own = binding.own(local).data_ptr()
        self._handle.call("read", binding.index, self._number_of(state), own)
        if self._replicas:
            self._replicas.complete([binding], lambda _: local.view(-1))
        return values

    def whole(self, binding: Binding, values: torch.Tensor) -> torch.Tensor:
        """All ranks' values from read(), joined. Collective."""
        if self._replicas and binding.share:
            return self._replicas.whole(binding.share, shards.local(values))
        return shards.whole(values).cpu().reshape(binding.shape)

    def write(self, binding: Binding, state: str, values: torch.Tensor) -> None:
        """`values` is like the parameter, or is a whole tensor, or is any DTensor."""
        share, param = binding.share, binding.param
        if shards.is_sharded(values):
            is_local = share is not None and (
                shards.layout_of(values) == binding.spec.layout
                or (bool(shards.rows_of(param)) and shards.part_of(values) == share.part)
            )
        else:
            is_local = share is None or shards.declared_part(param) is not None
        if not is_local:
            values = share.part.taken_from(shards.whole(values)) if share else shards.whole(values)
        self.write_own(binding, state, shards.local(values))

    def write_own(self, binding: Binding, state: str, values: torch.Tensor) -> None:
        """`values` has as many elements as this rank has of the weights."""
        values = binding.own(values.to("cpu", torch.float32).contiguous())
        self._handle.call("write", binding.index, self._number_of(state), values.data_ptr())

    def begin_writes(self) -> None:
        self._handle.call("private_begin_writes")
        self.resumed_from, self.is_whole, self.half_written = capi.FRESH, False, True

    def finish_tensors(self) -> None:
        """Call when all tensors are written. Only the settings are then still to come."""
        self.half_written, self.awaits_settings = False, True

    def end_writes(self, settings: capi.StepOptions) -> None:
        self._handle.call("private_end_writes", settings)
        self.is_whole, self.awaits_settings = True, False
