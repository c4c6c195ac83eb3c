"""All that the torch optimizers share."""

import contextlib
import ctypes
import dataclasses
import functools
import logging
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

from .._errors import ConfigError, Error
from .._job.algorithms import Algorithm
from .._job.job import Job, Settings
from .._library import capi
from .._parallel.streaming import Streamer
from .._ranks.groups import check_group, default_group, size_of
from .._tensors import shards
from . import saving, state_dicts
from .edit_watch import EditWatch
from .kept import Kept, notes_of, path_of
from .last_step import LastStep, Seconds
from .link import Link
from .loss_scale import LossScale, positive
from .step_protocol import StepProtocol

_log = logging.getLogger("offloadd")
_P = ParamSpec("_P")
_T = TypeVar("_T")


def _whole(
    method: Callable[Concatenate[Any, _P], _T],
) -> Callable[Concatenate[Any, _P], _T]:
    """Runs a method on the call thread, where no interrupt can cut it short."""

    @functools.wraps(method)
    def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self._link.calls.run(lambda: method(self, *args, **kwargs))  # type: ignore[no-any-return]

    return call


def _check_job(storage: object, job: object, resume: object) -> bool | bytes:
    if not isinstance(storage, str) or storage not in capi.STORAGES:
        raise ConfigError(f'storage must be "ram", "nvme" or "auto", not {storage!r}')
    if job is not None and not (
        isinstance(job, str)
        and job
        and "\0" not in job
        and job == job.encode(errors="replace").decode()
    ):
        raise ConfigError(f"job must be a name, not {job!r}")
    if resume is True and job is None:
        raise ConfigError("resume=True needs the name of the job to resume: job=NAME")
    if resume is None or isinstance(resume, bool):
        return bool(resume)
    return path_of(resume, "resume, unless True or False,")


class Optimizer(StepProtocol):
    """An optimizer on fp32 master weights, held and updated by the daemon.

    Args:
        max_grad_norm: clips the global gradient norm inside step().
        loss_scale: for fp16: a number, "dynamic", or a dict that changes any of "initial",
            "window", "hysteresis" and "minimum". Then call `scale(loss).backward()`.
        process_group: ranks with equal weights. They average gradients and split the state.
        model_parallel_group: ranks with different weights. They share one norm and one skip.
        reduce_dtype: torch.float32 reduces the gradients of 16-bit weights in fp32.
        storage: "ram", "nvme", or "auto" for RAM as far as it goes and NVMe for the rest.
        job: a name. The state then outlives this process, until close().
        resume: True goes on with the named job if the daemon has it, and sets the weights. A folder
            takes the newest of that and the checkpoints there.
        address: "unix:PATH" or "HOST:PORT".

    `foreach` and `fused` are accepted and have no effect.
    """

    _algorithm: Algorithm
    _decoupled = False

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        max_grad_norm: float | None = None,
        loss_scale: float | str | Mapping[str, float] | None = None,
        process_group: dist.ProcessGroup | None = None,
        model_parallel_group: dist.ProcessGroup | None = None,
        reduce_dtype: torch.dtype | None = None,
        storage: str = "ram",
        job: str | None = None,
        resume: bool | str | os.PathLike[str] | None = False,
        address: str | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        del foreach, fused
        check_group("process_group", process_group)
        check_group("model_parallel_group", model_parallel_group)
        if process_group is model_parallel_group and size_of(process_group) > 1:
            raise ConfigError("process_group and model_parallel_group are the same group")
        if reduce_dtype not in (None, torch.float32):
            raise ConfigError(f"reduce_dtype must be None or torch.float32, not {reduce_dtype!r}")
        self.max_grad_norm = max_grad_norm
        self._clip_norm()
        self._scale = LossScale.parse(loss_scale)
        self._scale_unused = self._scale.scale != 1
        self._last = LastStep(loss_scale=self._scale.scale)
        self._streamer: Streamer | None = None
        self._edits = EditWatch()
        settings = Settings(
            self._algorithm,
            address,
            process_group,
            model_parallel_group,
            storage=storage,
            name=job,
            resume=_check_job(storage, job, resume),
        )
        self._link = Link(settings, reduce_dtype)
        self._resume_due = bool(settings.resume)
        defaults = {**defaults, "maximize": maximize, "decoupled_weight_decay": self._decoupled}
        self._algorithm.encode(defaults, 0)
        super().__init__(params, defaults)
        # Opening now reports a job that does not fit at once. It waits if the weights are not real
        # yet, or if DataParallel may still bring ranks to share the state with.
        try:
            if self._can_open():
                self._job()
        except (KeyboardInterrupt, SystemExit):
            self._link.calls.cancel()  # Nobody could wait for it, or close it.
            raise

    def _can_open(self) -> bool:
        settings = self._link.settings
        alone = settings.data_group is None and settings.model_group is None
        sharded = any(shards.is_sharded(param) for param in self._params())
        undecided = alone and not sharded and size_of(default_group()) > 1
        return not undecided and not any(_is_placeholder(p) for p in self._params())

    def _params(self) -> list[torch.Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    @_whole
    def _job(self) -> Job | None:
        if self._streamer:
            self._streamer.notice_zero_grad()
        job = self._link.current(self.param_groups)
        if job and self._streamer:
            self._streamer.watch(job)
        if job and self._resume_due:
            self._resume_due = False
            if job.resumed_from != capi.FRESH:
                kept = self._take_restored(job)
                if job.resumed_from == capi.LIVE:
                    self._link.start.take_up(job, kept.started_from, self._last.number)
        if job and job.awaits_settings:
            job.end_writes(self._step_options(None, stepping=False))
        return job

    def _take_restored(self, job: Job) -> Kept:
        kept, result = Kept.of(job.restored()[1], self._algorithm), capi.StepResult()
        job.call("last_step", result)
        kept.apply_to(self.param_groups)
        for group in self.param_groups:
            group["decoupled_weight_decay"] |= self._decoupled
        self._scale = self._scale.loaded(kept.loss_scale)
        if kept.stepping and kept.loss_scale:
            with contextlib.suppress(
                Error
            ):  # At the lowest scale. The next overflow says so again.
                self._scale.update(overflow=bool(result.skipped))
        self._last = LastStep(
            result.number, result.grad_norm, bool(result.skipped), self._scale.scale, kept.extra
        )
        self._note_state()
        return kept

    def _check_resumed(self, stepping: bool = False) -> None:
        """A step's gradients would come from the weights as they were before."""
        if self._link.awaits_resume and self._can_open() and not stepping:
            self._job()
        elif self._link.awaits_resume:
            raise ConfigError(
                "the job has not resumed yet, since its ranks or weights were not known when the "
                "optimizer was made: wrap the model in DataParallel first, or give process_group"
            )

    def _clip_norm(self) -> float:
        if self.max_grad_norm in (None, 0, math.inf):
            return 0
        return positive("max_grad_norm", self.max_grad_norm)

    def _agreeing(
        self, intent: int, spans_model: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """An error in the block, on any rank, is raised on all."""
        if (job := self._link.job) is None:
            return contextlib.nullcontext()
        if self._streamer:
            self._streamer.drop_broken_pass()
        return job.agreeing(intent, spans_model)

    @_whole
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        count = len(self.param_groups)
        try:
            with self._agreeing(capi.ADD):
                super().add_param_group(param_group)
                self._algorithm.encode(param_group, count)
            if self._link.job:
                self._job()
        except Exception:
            del self.param_groups[count:]
            raise
        Streamer.evict_from(param_group["params"])
        if size_of(self._link.settings.data_group) > 1:
            self._edits.watch([p for p in param_group["params"] if not shards.is_sharded(p)])

    def _note_state(self) -> None:
        """torch.distributed.checkpoint runs a dummy step if, and only if, it finds no state."""
        if self._last.number and not self.state:
            self.state.update((param, {}) for param in self._params())

    @property
    @_whole
    def last_step(self) -> LastStep:
        """`number`, `grad_norm`, `skipped`, `loss_scale`, `extra` and `seconds`."""
        self._check_resumed()
        if self._link.job:
            result = capi.StepResult()
            with contextlib.suppress(Error):  # After a failure, what was last known.
                self._link.job.call("last_step", result)
                seconds = Seconds(result.send_seconds, result.update_seconds, result.wait_seconds)
                self._last = dataclasses.replace(self._last, seconds=seconds)
        return self._last

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss, in fp32, times the loss scale."""
        self._link.calls.settle()
        self._scale_unused = False
        return loss if self._scale.scale == 1 else loss.float() * self._scale.scale

    def step(
        self, closure: Callable[[], Any] | bytes | None = None, *, extra: bytes | None = None
    ) -> Any:
        """Applies the gradients, unless one is not finite. `extra` is kept with the step."""
        loss = None
        if callable(closure):
            with torch.enable_grad():
                loss = closure()
        elif closure is not None:
            extra = closure
        self._step(extra)
        return loss

    @_whole
    def _step(self, extra: object) -> None:
        self._step_is_answered = True
        if refusal := self._streamer and self._streamer.take_refusal():
            raise refusal
        # Taken before any wait, in which an interrupted script may clear them.
        grads = {} if self._streamer else {id(param): param.grad for param in self._params()}
        try:
            try:
                extra = _bytes_of(extra)
                self._check_resumed(stepping=True)
                options = self._step_options(extra, stepping=True)
                if (job := self._job()) is None:
                    return
                job.follow_moves()
                self._streamer.send_rest() if self._streamer else self._send(job, grads)
            except Exception as error:
                self._refuse_step(error)
                raise
            job.step(options, functools.partial(self._take_result, extra))
        except Exception:
            self._keep_gradients()
            raise

    @_whole
    def _refuse_step(self, error: Exception) -> None:
        if self._link.job and not (self._streamer and self._streamer.take_refusal()):
            self._link.job.refuse_step(error)

    def _send(self, job: Job, grads: Mapping[int, torch.Tensor | None]) -> None:
        self._edits.check(self._params())
        for key, binding in reversed(job.bindings.items()):
            if (grad := grads.get(key)) is not None:
                job.send(binding, grad)
        if not job.sent:
            shards.check_not_replaced(self._params())

    def _keep_gradients(self) -> None:
        """After a step that failed, they are where they were before it."""
        if self._streamer:
            self._streamer.step_failed()
        elif self._link.job:  # They are still in .grad, and a second try must not count them twice.
            with contextlib.suppress(Error):
                self._link.job.discard_all()

    def _take_result(self, extra: bytes | None, result: capi.StepResult) -> None:
        was_scaled = self._scale.scale != 1 or hasattr(self, "found_inf")
        if self._streamer:
            self._streamer.step_committed()
        try:
            self._scale.update(overflow=bool(result.skipped))
        finally:
            self._last = LastStep(
                result.number, result.grad_norm, bool(result.skipped), self._scale.scale, extra
            )
            self._note_state()
        if result.skipped and not was_scaled:
            _log.warning(
                "offloadd: skipped the step after %d: a gradient is not finite", result.number
            )
        if self._scale_unused:
            self._scale_unused = False
            _log.warning("offloadd: loss_scale is set, but no loss went through optimizer.scale()")

    def _step_options(self, extra: bytes | None, stepping: bool) -> capi.StepOptions:
        groups = [
            self._algorithm.encode(group, number) for number, group in enumerate(self.param_groups)
        ]
        grad_scale = self._grad_scale
        start = self._link.start.fingerprints
        noted = not stepping or self._link.settings.name is not None
        return capi.StepOptions(
            groups=(capi.Group * len(groups))(*groups),
            group_count=len(groups),
            max_grad_norm=self._clip_norm(),
            loss_scale=self._scale.scale * (1 if grad_scale is None else float(grad_scale)),
            extra=ctypes.cast(ctypes.c_char_p(extra), ctypes.POINTER(ctypes.c_char)),
            extra_bytes=len(extra or b""),
            overflowed=bool(getattr(self, "found_inf", False)),
            notes=notes_of(self.param_groups, self._scale, stepping, start) if noted else None,
        )

    @_whole
    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._streamer:
            self._streamer.zero_grad()
        super().zero_grad(set_to_none)

    @_whole
    def synchronize(self) -> None:
        """Waits until the weights of the last step are in place."""
        if self._link.job:
            self._link.job.synchronize()

    def close(self) -> None:
        """Waits for the weights and for a save, then frees the daemon's state."""
        self._link.close(self._wind_up)

    def _wind_up(self) -> None:
        try:
            if self._link.job and self._link.job.healthy:
                self.synchronize()
            if self._link.job:
                self._last = self.last_step
        finally:
            if self._streamer:
                self._streamer.detach()
                self._streamer = None
            self._edits.close()

    def _job_between_passes(self) -> Job | None:
        self._check_resumed()
        if self._streamer:
            self._streamer.drop_broken_pass()
        return self._job()

    @_whole
    def save(self, folder: str | os.PathLike[str], wait: bool = True) -> Future[None] | None:
        """Writes a checkpoint, which replaces one in `folder` only once it is whole. Collective.

        With `wait=False` it returns a future, and the next forward and backward run meanwhile.
        """
        if (job := self._job_between_passes()) is None:
            raise ConfigError("there is nothing to save: no parameter is trainable")
        if self._streamer and self._streamer.buffers:
            self._streamer.buffers.before_save()
        with job.agreeing(capi.SAVE, spans_model=True):
            path = path_of(folder, "folder")
            job.refresh()
            settings = self._step_options(self._last.extra, stepping=False)
        if not wait:
            return saving.start(job, path, settings)
        job.call("save", path, settings, None)
        return None

    @_whole
    def load(self, folder: str | os.PathLike[str]) -> None:
        """Takes the state, the groups' settings and the model's weights from a checkpoint.

        Collective. If it fails, nothing has changed.
        """
        if (job := self._job_between_passes()) is None:
            raise ConfigError("there is nothing to load into: no parameter is trainable")
        with job.agreeing(capi.LOAD, spans_model=True):
            path = path_of(folder, "folder")
            job.follow_moves()
        job.load(path)
        if self._streamer:
            self._streamer.discard()
        self._take_restored(job)

    @_whole
    def read(self, param: torch.Tensor, state: str) -> torch.Tensor:
        """A copy of the parameter's whole "master", or another state, in fp32 on the CPU.

        Collective over `process_group`.
        """
        job = self._job_between_passes()
        with self._agreeing(capi.READ):
            if state not in (states := self._algorithm.states):
                raise ConfigError(f"there is no state {state!r}, only {', '.join(states)}")
            if job is None or id(param) not in job.bindings:
                raise ConfigError(
                    "the optimizer has no state for this parameter: it is frozen, or not in it"
                )
            if state == "master":
                job.refresh()
            values = job.room_for(job.bindings[id(param)])
        return shards.whole(job.read(job.bindings[id(param)], state, values)).cpu()

    @_whole
    def state_dict(self) -> dict[str, Any]:
        """torch's state dict in fp32, plus "master". Collective, as read() is."""
        self._check_resumed()
        stepped = self._last.number or self._link.carried or self._link.closed
        job = self._job_between_passes() if stepped else None
        entries = state_dicts.collect(job, refresh=True) if job else {}
        placeholders = self.state
        self.state = {p: entries[id(p)] for p in self._params() if id(p) in entries}  # type: ignore[assignment]
        try:
            packed = super().state_dict()
        finally:
            self.state = placeholders
        packed["offloadd"] = {"version": state_dicts.FORMAT_VERSION, "number": self._last.number}
        if self._scale.dynamic:
            packed["offloadd"]["loss_scale"] = self._scale.state()
        return packed

    @_whole
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state dict or torch's. As in torch, weights are loaded separately."""
        self._check_resumed()
        with self._agreeing(capi.LOAD, spans_model=True):
            entries, number = state_dicts.unpack(
                state_dict, self.param_groups, self._link.name_of, self._algorithm
            )
            for index, group in enumerate(state_dict["param_groups"]):
                self._algorithm.encode(group, index)
            scale = self._scale.loaded(state_dict.get("offloadd", {}).get("loss_scale"))
        self._link.load(self.param_groups, entries, number)
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        for group in self.param_groups:
            group.setdefault("maximize", False)
            group["decoupled_weight_decay"] = self._decoupled or group.get(
                "decoupled_weight_decay", False
            )
        self._scale = scale
        self._last = LastStep(number, loss_scale=scale.scale)
        self._note_state()
        if self._link.job:
            self._job()

    def __getstate__(self) -> NoReturn:
        raise ConfigError("the state is in the daemon, so a copy would lack it: use state_dict()")


def _bytes_of(extra: object) -> bytes | None:
    if extra is not None and not isinstance(extra, (bytes, bytearray, memoryview)):
        raise ConfigError(f"extra must be bytes, not {type(extra).__name__}")
    return None if extra is None else bytes(extra)


def _is_placeholder(param: torch.Tensor) -> bool:
    return isinstance(param, torch.nn.UninitializedParameter) or param.is_meta
