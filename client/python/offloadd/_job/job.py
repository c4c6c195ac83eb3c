"""An open job of the library, in terms of torch parameters."""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from .._errors import CapacityError, ConfigError, Error, StorageError
from .._library import capi
from .._library.call_thread import CallThread
from .._ranks.groups import Ranks, same_ranks, size_of
from .._tensors import file_watch, shards
from .algorithms import Algorithm
from .binding import Binding, Spec, check, check_apart
from .returns import Returns

Wanted = Sequence[tuple[torch.Tensor, Spec]]


@dataclass(frozen=True)
class Settings:
    algorithm: Algorithm
    address: str | None
    data_group: dist.ProcessGroup | None
    model_group: dist.ProcessGroup | None
    bucket_size: int = 0
    overlapped: torch.nn.Module | None = None  # The model whose weights come back after step().
    storage: str = "ram"
    name: str | None = None
    resume: bool | bytes = False  # Or a folder's path.
    accumulate: bool = False
    pageable: bool = False
    nvme_dir: bytes | None = None


def _weights_arrived(bindings: Collection[Binding]) -> None:
    for binding in bindings:
        binding.copy_out()
    torch.autograd.graph.increment_version([binding.param for binding in bindings])


class Job:
    """Used on the call thread, but for the methods that say otherwise."""

    def __init__(
        self, settings: Settings, wanted: Wanted, device: torch.device, calls: CallThread
    ) -> None:
        self.settings, self.calls = settings, calls
        self.device = device
        self.sharded = any(spec.part for _, spec in wanted)
        self.bindings: dict[int, Binding] = {}  # By the parameter's id, in index order.
        self._library = capi.library()
        self._owner = os.getpid()
        self._handle = ctypes.c_void_p()
        self.sent: list[torch.Tensor] = []  # Parameters with a gradient since the last step.
        self.healthy = True
        # The two phases between begin_writes() and end_writes().
        self.half_written = self.awaits_settings = False
        self._shared_errors = weakref.WeakSet[Exception]()  # The other ranks have them too.
        self.has_shared_error = False  # Since its user last cleared this.
        self._file_versions: dict[file_watch.FileWatch, int] = {}  # After the last step.
        self._returns = Returns(self)
        self._data = self._lend(settings.data_group, settings.overlapped is not None)
        self._model = self._lend(settings.model_group, False)
        options = capi.Options(
            address=None if settings.address is None else os.fsencode(settings.address),
            device=self.device.type == "cuda",
            device_index=self.device.index or 0,
            stream=self.stream(),
            data_parallel=ctypes.pointer(self._data.collective) if self._data else None,
            model_parallel=ctypes.pointer(self._model.collective) if self._model else None,
            bucket_elements=settings.bucket_size,
            timeout_seconds=max((r.timeout_seconds for r in self._ranks()), default=0),
            watch_weights=True,
            name=None if settings.name is None else settings.name.encode(),
            storage=capi.STORAGES[settings.storage],
            resume=bool(settings.resume),
            resume_folder=settings.resume if isinstance(settings.resume, bytes) else None,
            nvme_dir=settings.nvme_dir,
            optimizer=settings.algorithm.number,
            accumulate=settings.accumulate,
            pageable=settings.pageable,
            presharded=self.sharded,
            cancel=ctypes.pointer(calls.cancelled),
        )
        try:
            new = self._open(options, wanted)
            # Where the state came from, until a step or a load makes it this trainer's own.
            self.resumed_from = self.restored()[0]
            # Whether the daemon has a whole step, which a new job of this name would find.
            self.is_whole = self.resumed_from != capi.FRESH
            if self.is_whole:
                _weights_arrived(new)
            self._adopt(new)
        except BaseException:
            self.close(keep=True)
            raise
        if self._data and self._data.requests:
            self._returns.start_helper(self._data.requests)

    def _open(self, options: capi.Options, wanted: Wanted) -> list[Binding]:
        try:
            new, array = self._describe(wanted)
        except Exception as error:
            if self.has_peers:
                self._library.offload_private_refuse_open(options, *capi.refusal_of(error))
            raise
        self._check(self._library.offload_open(options, array, len(new), self._handle))
        self.call("private_watch_abandoned", self.calls.abandoned)
        return new

    def _lend(self, group: dist.ProcessGroup | None, deferring: bool) -> Ranks | None:
        return Ranks(group, self.device, deferring) if group and size_of(group) > 1 else None

    def _ranks(self) -> list[Ranks]:
        return [ranks for ranks in (self._data, self._model) if ranks]

    @property
    def has_peers(self) -> bool:
        return bool(self._ranks())

    def _check(self, status: int) -> None:
        if status == 0:
            return
        error = capi.error_of(status)
        self.healthy &= isinstance(error, (ConfigError, CapacityError, StorageError))
        raise error from next((ranks.error for ranks in self._ranks() if ranks.error), None)

    def _status_of(self, name: str, arguments: tuple[Any, ...]) -> int:
        if not self._handle:
            raise Error("the optimizer is closed")
        return getattr(self._library, "offload_" + name)(self._handle, *arguments)  # type: ignore[no-any-return]

    def call_here(self, name: str, *arguments: Any) -> None:
        """For a thread that signals do not reach."""
        try:
            self._check(self._status_of(name, arguments))
        except Error as error:
            if name in ("send", "add", "private_agree"):
                self._shared_errors.add(error)
                self.has_shared_error = True
            raise

    def call(self, name: str, *arguments: Any) -> None:
        """For any thread."""
        self.calls.run(lambda: self.call_here(name, *arguments))

    def try_call(self, quick: str, name: str, *arguments: Any, keeping: object = None) -> None:
        """For any thread. It goes to the call thread only if it would block, since it is frequent.

        `keeping` stays alive for as long as the call runs.
        """
        self.calls.settle()
        if (status := self._status_of(quick, arguments)) != capi.WOULD_BLOCK:
            self._check(status)
            return

        def finish(_kept: object = keeping) -> None:
            self.call_here(name, *arguments)

        self.calls.run(finish)

    @contextlib.contextmanager
    def agreeing(self, intent: int, spans_model: bool = False) -> Iterator[None]:
        """An error in the block, on any rank, is raised on all. Collective."""
        if not self.has_peers:
            yield
            return
        try:
            yield
        except Exception as error:
            if self.healthy and error not in self._shared_errors:
                with contextlib.suppress(ConfigError, CapacityError, StorageError):
                    self.call("private_agree", intent, spans_model, *capi.refusal_of(error))
            raise
        self.call("private_agree", intent, spans_model, *capi.refusal_of(None))

    def refuse_step(self, error: Exception, yielding: bool = False) -> None:
        """Takes this rank's part in the vote, so that the others get its error. Collective.

        `yielding`: if the others turn out not to be stepping, they go on undisturbed.
        """
        is_shared = error in self._shared_errors and not self.sharded
        if self.healthy and self.has_peers:
            with (
                contextlib.suppress(ConfigError, CapacityError, StorageError),
                self.calls.yielding() if yielding else contextlib.nullcontext(),
            ):
                self.call("private_refuse_step", *capi.refusal_of(error), is_shared)

    def stream(self) -> int | None:
        return (
            torch.cuda.current_stream(self.device).cuda_stream
            if self.device.type == "cuda"
            else None
        )

    def await_stream(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _describe(self, wanted: Wanted) -> tuple[list[Binding], Any]:
        for param, spec in wanted:
            check(param, spec.name)
            if bool(spec.part) != self.sharded or (
                spec.part and not same_ranks(shards.group_of(param), self.settings.data_group)
            ):
                raise ConfigError(
                    f"{spec.name!r} is not sharded over the ranks that the optimizer's other "
                    "parameters, or its process_group, are: give it an optimizer of its own"
                )
            if self._data and getattr(param, "allreduce", True) is False:  # Megatron's mark.
                raise ConfigError(
                    f"{spec.name!r} is an expert of this rank alone (allreduce = False), but "
                    "process_group would average it: split experts over model_parallel_group"
                )
            if spec.device != self.device:
                raise ConfigError(
                    f"{spec.name!r} is on {spec.device} and other parameters are on {self.device}: "
                    "use one optimizer for each device"
                )
        check_apart([*((b.param, b.spec) for b in self.bindings.values()), *wanted])
        new = [Binding(p, spec, len(self.bindings) + i) for i, (p, spec) in enumerate(wanted)]
        return new, (capi.Tensor * len(new))(*(binding.describe() for binding in new))

    def _adopt(self, new: list[Binding]) -> None:
        self.bindings.update((id(binding.param), binding) for binding in new)
        # Only now, when the ranks are known to have the same tensors. The master follows as it
        # follows any edit.
        if self._data and not self.sharded:
            self._data.broadcast([binding.param for binding in new])

    def switch_to(self, settings: Settings) -> bool:
        """Takes on new settings if that needs no new job."""
        if self._model:  # Opening spans that group, so one stage cannot decide alone.
            return False
        if self._data or replace(settings, overlapped=None) != self.settings:
            return settings == self.settings
        self.settings = settings
        return True

    def add(self, wanted: Wanted) -> None:
        self.synchronize()
        with self.agreeing(capi.ADD):
            new, array = self._describe(wanted)
        self.call("add", array, len(new), self.stream())
        self._adopt(new)

    def follow_moves(self) -> None:
        """Finds parameters whose storage was replaced, and refreshes contiguous copies."""
        self.synchronize()
        for key, binding in self.bindings.items():
            if binding.has_moved():
                moved = Binding(binding.param, binding.spec, binding.index)
                self.call("rebind", moved.index, moved.weights.data_ptr())
                self.bindings[key], self._file_versions = moved, {}
            self.bindings[key].copy_in()

    def send(self, binding: Binding, grad: torch.Tensor) -> None:
        """For any thread."""
        if grad.layout != torch.strided:
            raise ConfigError(f"{binding.spec.name!r} has a sparse gradient: set sparse=False")
        if grad.shape != binding.spec.shape:
            raise ConfigError(f"{binding.spec.name!r} has changed its shape since the forward pass")
        if self.sharded and shards.part_of(grad, binding.spec.name) != binding.spec.part:
            raise ConfigError(f"the gradient of {binding.spec.name!r} is not sharded as it is")
        grad = shards.local(grad).resolve_neg().contiguous()
        if self.sharded and self.device.type == "cpu" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            # Before torch 2.13, FSDP2 runs the hook while the gradient is still coming to the host.
            torch.cuda.current_stream().synchronize()
        arguments = (binding.index, grad.data_ptr(), capi.DTYPES.get(grad.dtype, 0), self.stream())
        self.try_call("private_try_send", "send", *arguments, keeping=grad)
        self.sent.append(binding.param)

    def discard_all(self) -> None:
        self.call("discard", capi.ALL)
        self.sent = []

    def _skip_unwritten_files(self) -> None:
        for watch, version in self._file_versions.items():
            for binding in self.bindings.values() if watch.version() == version else ():
                if binding.weights.data_ptr() in watch.addresses:
                    self.call("private_skip_scan", binding.index)

    def step(self, options: capi.StepOptions, committed: Callable[[capi.StepResult], None]) -> None:
        """Calls `committed` at the commit, since waiting for the weights may still fail."""
        options.stream = self.stream()
        result = capi.StepResult()
        self._skip_unwritten_files()
        self.call("step", options, result)
        sent, self.sent = self.sent, []
        self.resumed_from, self.is_whole, self._file_versions = capi.FRESH, True, {}
        try:
            committed(result)
        finally:
            if not result.skipped:
                everyone = [binding.param for binding in self.bindings.values()]
                torch.autograd.graph.increment_version(everyone if self._data else sent)
                may_defer = self._data is None or self._data.requests is not None
                self._returns.begin(self.settings.overlapped if may_defer else None)
        if self.sharded:  # All weights are in place.
            self._file_versions = {watch: watch.version() for watch in file_watch.all_watches()}

    def synchronize(self) -> None:
        self._returns.synchronize()

    def steps(self, index: int) -> int:
        count = ctypes.c_int64()
        self.call("get_steps", index, count)
        return count.value

    def _number_of(self, state: str) -> int:
        return 1 + self.settings.algorithm.states.index(state)

    def room_for(self, binding: Binding) -> torch.Tensor:
        """For one state of a parameter. For a DTensor, a DTensor."""
        if self.sharded:
            return torch.empty_like(binding.param, dtype=torch.float32, device="cpu")
        return torch.empty(binding.spec.shape, dtype=torch.float32, device="cpu")

    def read(self, binding: Binding, state: str, values: torch.Tensor) -> torch.Tensor:
        """Fills and returns `values`, which come from room_for()."""
        self.call("read", binding.index, self._number_of(state), shards.local(values).data_ptr())
        return values

    def write(self, binding: Binding, state: str, values: torch.Tensor) -> None:
        """`values` is a whole tensor, or a DTensor."""
        part = binding.spec.part
        if not shards.is_sharded(values) or shards.part_of(values) != part:
            values = shards.whole(values)
            values = values.reshape(-1).narrow(0, *part) if part else values
        self.write_own(binding, state, shards.local(values))

    def write_own(self, binding: Binding, state: str, values: torch.Tensor) -> None:
        """`values` has as many elements as this rank has of the weights."""
        values = values.to("cpu", torch.float32).contiguous()
        self.call("write", binding.index, self._number_of(state), values.data_ptr())

    def begin_writes(self) -> None:
        self.call("private_begin_writes")
        self.resumed_from, self.is_whole, self.half_written = capi.FRESH, False, True

    def end_writes(self, settings: capi.StepOptions) -> None:
        self.call("private_end_writes", settings)
        self.is_whole, self.awaits_settings = True, False

    def left_cleanly(self) -> bool:
        self.call("private_left_cleanly", cleanly := ctypes.c_int32())
        return bool(cleanly)

    def refresh(self) -> None:
        self.follow_moves()
        self._skip_unwritten_files()
        self.call("refresh", self.stream())

    def load(self, folder: bytes) -> None:
        self._file_versions = {}
        self.call("load", folder, self.stream())
        self.sent, self.resumed_from, self.is_whole = [], capi.FRESH, True
        self.half_written = self.awaits_settings = False
        _weights_arrived(self.bindings.values())

    def restored(self) -> tuple[int, capi.StepOptions]:
        """The source of the state, and its settings, which last until the next call."""
        source, settings = ctypes.c_int32(), capi.StepOptions()
        self.call("restored", source, settings)
        return source.value, settings

    def close(self, keep: bool) -> None:
        """With `keep`, a named job's state stays in the daemon."""
        if os.getpid() != self._owner:
            return
        self.healthy &= not self.calls.cancelled
        try:
            self._returns.close()
        finally:
            (self._library.offload_detach if keep else self._library.offload_close)(self._handle)
            self._handle = ctypes.c_void_p()
            self.bindings = {}
            for ranks in self._ranks():
                ranks.close(self.healthy)
