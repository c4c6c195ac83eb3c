"""An open job of the library, in terms of torch parameters."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace

import torch

from .._errors import ConfigError, Error
from .._library import capi
from .._library.call_thread import CallThread
from .._tensors import shards
from .binding import Binding
from .daemon_state import DaemonState
from .device_sums import DeviceSums
from .handle import Handle
from .mesh_gradients import MeshGradients
from .parameters import Parameters, Wanted
from .replicas import Replicas
from .returns import Returns
from .settings import Settings


def _replicas_for(settings: Settings, wanted: Wanted, handle: Handle) -> Replicas | None:
    """None unless the job is on a mesh of several ranks. Stage 3 has its own way."""
    is_mesh = any(spec.layout and not shards.rows_of(param) for param, spec in wanted)
    group = settings.data_group
    return Replicas(group, handle) if is_mesh and group and group.size() > 1 else None


class Job:
    """Owns the parts of a job, and orders them in a step: send() each gradient, then step().

    It is used on the call thread, but for the methods that say otherwise. Making one is collective.
    """

    def __init__(
        self, settings: Settings, wanted: Wanted, device: torch.device, calls: CallThread
    ) -> None:
        self.settings = settings
        self.sharded = any(spec.layout for _, spec in wanted)
        self.sent: list[torch.Tensor] = []  # Parameters with a gradient since the last step.
        self.sums_on_device = False  # This pass's gradients wait there for a later pass.
        self.shows_average = False
        self._sums = DeviceSums()
        self.handle = Handle(settings, device, self.sharded, calls)
        self._replicas = _replicas_for(settings, wanted, self.handle)
        self._mesh = MeshGradients(self._replicas) if self._replicas else None
        self._is_known: bool | None = None  # On a mesh: do the others know why this step fails?
        self.state = DaemonState(self.handle, settings.algorithm, self._replicas)
        self._parameters = Parameters(
            self.handle, settings.data_group, self.sharded, self._replicas
        )
        self._returns = Returns(self.handle, self._parameters)
        self._owner = os.getpid()
        try:
            self._open(wanted)
        except BaseException:
            self.close(keep=True)
            raise
        if (ranks := self.handle.data_ranks) and ranks.requests:
            self._returns.start_helper(ranks.requests)
        elif self._replicas and settings.overlapped:
            self._returns.start_helper(self._replicas.requests(param for param, _ in wanted))

    def _open(self, wanted: Wanted) -> None:
        try:
            new, tensors = self._parameters.describe(wanted)
        except Exception as error:
            self.handle.refuse_open(error)
            raise
        self.handle.open(tensors)
        self.state.note_open()
        if self.state.is_whole:
            self._parameters.note_arrival(new)
        self._adopt(new)

    def _adopt(self, new: list[Binding]) -> None:
        for binding in new if self.settings.has_short_master else ():
            binding.round_to_24_bits()
        self._parameters.adopt(new)

    @property
    def bindings(self) -> dict[int, Binding]:
        """By the parameter's id, in index order."""
        return self._parameters.bindings

    @property
    def is_on_mesh(self) -> bool:
        return self._mesh is not None

    def switch_to(self, settings: Settings) -> bool:
        """Takes on new settings if that needs no new job."""
        if self.handle.model_ranks:  # Opening spans that group, so one stage cannot decide alone.
            return False
        if self.handle.data_ranks or replace(settings, overlapped=None) != self.settings:
            return settings == self.settings
        self.settings = settings
        return True

    def meet(self, doing: str) -> None:
        """Comes before the library's collectives, in which a rank could not lend its rows.

        Nor could it help a replica that waits for the new weights.
        """
        if self._replicas:
            self.synchronize()
        first = next(iter(self.bindings.values()), None)
        if first and (rows := shards.rows_of(first.param)):
            rows.meet(doing)

    def add(self, wanted: Wanted) -> None:
        self.meet(f"begins to train {wanted[0][1].name!r}")
        self.synchronize()
        if self._replicas:  # Its collectives may begin only once all ranks are known to be here.
            with self.handle.agreeing(capi.ADD):
                pass
        with self.handle.agreeing(capi.ADD):
            new, tensors = self._parameters.describe(wanted)
        self.handle.call("add", tensors, len(new), self.handle.stream())
        self._adopt(new)

    def follow_moves(self) -> None:
        """Waits for the weights, and finds those that the script has moved."""
        self.synchronize()
        self._parameters.follow_moves()

    def send(self, binding: Binding, grad: torch.Tensor) -> None:
        """For any thread."""
        if grad.layout != torch.strided:
            raise ConfigError(f"{binding.spec.name!r} has a sparse gradient: set sparse=False")
        if grad.shape != binding.shape and (grad.dim() or binding.param.dim()):
            raise ConfigError(f"{binding.spec.name!r} has changed its shape since the forward pass")
        if rows := shards.rows_of(binding.param):  # Its `.grad` is whole, and equal on all ranks.
            grad = grad.reshape(-1).narrow(0, *rows.part).to(self.handle.device)
        elif shards.is_dtensor(grad) != shards.is_dtensor(binding.param):
            raise ConfigError(f"the gradient of {binding.spec.name!r} is not sharded as it is")
        if self._mesh and self._mesh.keep_for_step(binding, grad):
            self.sent.append(binding.param)
        else:
            self.send_own(binding, shards.local(grad))

    def send_own(self, binding: Binding, grad: torch.Tensor) -> None:
        """`grad` has as many elements as this rank has of the weights. For any thread."""
        if hasattr(grad, "wait"):  # A collective is still making it.
            grad = grad.wait()
        grad = binding.own(grad.resolve_neg().contiguous())
        if self.sharded and self.handle.device.type == "cpu" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            # Before torch 2.13, FSDP2 runs the hook while the gradient is still coming to the host.
            torch.cuda.current_stream().synchronize()
        if self.sums_on_device:
            self._sums.add(binding, grad)
        else:
            self._send_now(binding, self._sums.total_with(binding, grad))
        self.sent.append(binding.param)

    def _send_now(self, binding: Binding, grad: torch.Tensor) -> None:
        dtype = capi.DTYPES.get(grad.dtype, 0)
        arguments = (binding.index, grad.data_ptr(), dtype, self.handle.stream())
        self.handle.try_call("private_try_send", "send", *arguments, keeping=grad)
        self._sums.drop(binding)

    def send_sums(self) -> None:
        """Sends those sums on the device to which no later pass has added."""
        for binding, total in self._sums.last_first():
            self._send_now(binding, total)

    def finish_sending(self) -> None:
        """Comes just before step(). On a mesh it is collective."""
        if self._mesh:
            self._is_known = True
            with self.handle.agreeing(capi.STEP):
                pass
            self._is_known = False
            self._mesh.finish(list(self.bindings.values()), set(map(id, self.sent)), self.send_own)

    def refuse_step(self, error: Exception) -> None:
        """Takes this rank's part in a step that cannot begin, so that the others get its error."""
        is_known, self._is_known = self._is_known, None
        if self._mesh and is_known is None:
            with contextlib.suppress(Error):
                self.synchronize()
            self.handle.announce_failure(capi.STEP, error)
        self.handle.refuse_step(error, is_known=self._mesh is not None and is_known is not False)

    def note_broken_pass(self) -> None:
        if self._mesh:
            self._mesh.note_broken_pass()

    def end_pass(self) -> None:
        if self._mesh:
            self._mesh.note_pass()
        if not self.sums_on_device:
            self.send_sums()
            self.handle.call("end_pass")

    def discard(self, binding: Binding) -> None:
        self.handle.call("discard", binding.index)
        if self._mesh:
            self._mesh.drop(binding)
            self.sent = [param for param in self.sent if param is not binding.param]
        self._sums.drop(binding)

    def discard_all(self) -> None:
        self.handle.call("discard", capi.ALL)
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        self.sent = []
        self._sums.clear()
        if self._mesh:
            self._mesh.clear()

    def step(self, options: capi.StepOptions, committed: Callable[[capi.StepResult], None]) -> None:
        """Calls `committed` at the commit, since waiting for the weights may still fail."""
        options.stream = self.handle.stream()
        result, self._is_known = capi.StepResult(), None
        self._parameters.skip_unwritten_files()
        self.handle.call("step", options, result)
        sent, self.sent = self.sent, []
        self.state.note_step()
        if self._mesh:
            self._mesh.note_step()
        self._parameters.forget_files()
        try:
            committed(result)
        finally:
            if not result.skipped:
                ranks = self.handle.data_ranks
                everyone = [binding.param for binding in self.bindings.values()]
                torch.autograd.graph.increment_version(everyone if ranks else sent)
                self._returns.begin(self.settings.overlapped if self._may_defer() else None)
        if self.sharded and not self._may_defer():  # All weights are in place.
            self._parameters.note_files()

    def _may_defer(self) -> bool:
        """Whether weights may come back after step(). Late ones in a file would look edited."""
        if self.sharded:
            return not self._parameters.has_files()
        return self.handle.data_ranks is None or self.handle.data_ranks.requests is not None

    def synchronize(self) -> None:
        """Waits until the weights of the last step are in place."""
        self._returns.synchronize()

    def refresh(self) -> None:
        """Takes the script's edits of the weights into the master."""
        self.follow_moves()
        self._parameters.skip_unwritten_files()
        self.handle.call("refresh", self.handle.stream())

    def show_average(self, average: bool) -> None:
        """Gives the parameters the moving average, or the master's weights again."""
        self.follow_moves()
        self._parameters.forget_files()
        self.handle.call("show_average", average, self.handle.stream())
        self.shows_average = average
        for binding in self.bindings.values():
            if binding.has_other_form():
                binding.restore_form()
        self._parameters.note_arrival()

    def reacquire(self) -> None:
        """Writes the weights again, after a release of them."""
        self.follow_moves()
        self.handle.call("reacquire", self.handle.stream())
        if self._replicas:
            self._replicas.complete(list(self.bindings.values()), Binding.flat_weights)

    def load(self, folder: bytes) -> None:
        self._parameters.forget_files()
        self.handle.call("load", folder, self.handle.stream())
        self._forget_gradients()
        self.state.note_load()
        self._parameters.note_arrival()

    def close(self, keep: bool) -> None:
        """With `keep`, a named job's state stays in the daemon."""
        if os.getpid() != self._owner:
            return
        self.handle.healthy &= not self.handle.calls.cancelled
        try:
            self._returns.close()
        finally:
            try:
                self.handle.close(keep)
            finally:
                self._parameters.bindings = {}
                if self._replicas:
                    self._replicas.close()
