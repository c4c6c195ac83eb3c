"""The library's handle of one job: calling it, and sharing its errors with the other ranks."""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .._errors import CapacityError, ConfigError, Error, StorageError
from .._library import capi
from .._library.call_thread import CallThread
from .._ranks.groups import Ranks, size_of
from .settings import Settings

_RECOVERABLE = (ConfigError, CapacityError, StorageError)  # The job can go on after these.


def _ranks_of(
    group: dist.ProcessGroup | None, device: torch.device, deferring: bool
) -> Ranks | None:
    return Ranks(group, device, deferring) if group and size_of(group) > 1 else None


class Handle:
    """Owns the handle, and the groups that the library calls back. Making one is collective.

    It is used on the call thread, but for the methods that say otherwise. After an error that the
    job cannot recover from, `healthy` is false.
    """

    def __init__(
        self, settings: Settings, device: torch.device, sharded: bool, calls: CallThread
    ) -> None:
        self.calls, self.device = calls, device
        self.healthy = True
        self.has_shared_error = False  # Since its user last cleared this.
        self._sharded = sharded
        self._library = capi.library()
        self._pointer = ctypes.c_void_p()
        self._shared_errors = weakref.WeakSet[Exception]()  # The other ranks have them too.
        # Each is None unless its group has other ranks.
        gathers_later = settings.overlapped is not None and not sharded
        self.data_ranks = _ranks_of(settings.data_group, device, gathers_later)
        self.model_ranks = _ranks_of(settings.model_group, device, False)
        self._ranks = [ranks for ranks in (self.data_ranks, self.model_ranks) if ranks]
        self._options = self._options_for(settings)

    def _options_for(self, settings: Settings) -> capi.Options:
        data, model = self.data_ranks, self.model_ranks
        return capi.Options(
            address=None if settings.address is None else os.fsencode(settings.address),
            device=self.device.type == "cuda",
            device_index=self.device.index or 0,
            stream=self.stream(),
            data_parallel=ctypes.pointer(data.collective) if data else None,
            model_parallel=ctypes.pointer(model.collective) if model else None,
            bucket_elements=settings.bucket_size,
            timeout_seconds=max((ranks.timeout_seconds for ranks in self._ranks), default=0),
            watch_weights=True,
            name=None if settings.name is None else settings.name.encode(),
            storage=capi.STORAGES[settings.storage],
            resume=bool(settings.resume),
            resume_folder=settings.resume if isinstance(settings.resume, bytes) else None,
            nvme_dir=settings.nvme_dir,
            optimizer=settings.algorithm.number,
            accumulate=settings.accumulate,
            pageable=settings.pageable,
            presharded=self._sharded,
            cancel=ctypes.pointer(self.calls.cancelled),
            early_update=capi.EARLY_UPDATES[settings.early_update],
            state_format=capi.STATE_FORMATS[settings.state_format],
            average=settings.average_decay is not None,
            average_decay=settings.average_decay or 0,
        )

    @property
    def has_peers(self) -> bool:
        return bool(self._ranks)

    def open(self, tensors: "ctypes.Array[capi.Tensor]") -> None:
        self._check(self._library.offload_open(self._options, tensors, len(tensors), self._pointer))
        self.call("private_watch_abandoned", self.calls.abandoned)
        self.call("private_expect_only_when_told")

    def refuse_open(self, error: Exception) -> None:
        """Takes this rank's part in opening, so that the others get its error."""
        if self.has_peers:
            self._library.offload_private_refuse_open(self._options, *capi.refusal_of(error))

    def _check(self, status: int) -> None:
        if status == 0:
            return
        error = capi.error_of(status)
        self.healthy &= isinstance(error, _RECOVERABLE)
        raise error from next((ranks.error for ranks in self._ranks if ranks.error), None)

    def note_lost_rank(self) -> None:
        """For a collective that is not the library's. For any thread."""
        self.healthy = False

    def _status_of(self, name: str, arguments: tuple[Any, ...]) -> int:
        if not self._pointer:
            raise Error("the optimizer is closed")
        return getattr(self._library, "offload_" + name)(self._pointer, *arguments)  # type: ignore[no-any-return]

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
            if error not in self._shared_errors:
                self.announce_failure(intent, error, spans_model)
            raise
        self.call("private_agree", intent, spans_model, *capi.refusal_of(None))

    def announce_failure(self, intent: int, error: Exception, spans_model: bool = False) -> None:
        """Raises the error on the ranks that are at the end of agreeing(). Collective."""
        if self.healthy:
            with contextlib.suppress(*_RECOVERABLE):
                self.call("private_agree", intent, spans_model, *capi.refusal_of(error))

    def refuse_step(self, error: Exception, yielding: bool = False, is_known: bool = False) -> None:
        """Takes this rank's part in the vote, so that the others get its error. Collective.

        `yielding`: if the others turn out not to be stepping, they go on undisturbed.
        `is_known`: the data-parallel ranks have the error already.
        """
        is_shared = is_known or (error in self._shared_errors and not self._sharded)
        if self.healthy and self.has_peers:
            with (
                contextlib.suppress(*_RECOVERABLE),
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

    def close(self, keep: bool) -> None:
        """With `keep`, a named job's state stays in the daemon."""
        (self._library.offload_detach if keep else self._library.offload_close)(self._pointer)
        self._pointer = ctypes.c_void_p()
        for ranks in self._ranks:
            ranks.close(self.healthy)
