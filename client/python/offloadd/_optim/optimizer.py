"""The public methods that the torch optimizers share. core.py has what lies behind them."""

import contextlib
import functools
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

from .._errors import ConfigError
from .._job.algorithms import Algorithm
from .._job.settings import Settings
from .._library import capi
from .._ranks.groups import check_group, size_of
from . import accelerate_checks, checkpoints, state_dicts, torch_checkpoint
from .core import Core, clip_norm, params_of
from .kept import path_of
from .last_step import LastStep
from .link import Link
from .loss_scale import LossScale
from .step_protocol import StepProtocol

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _whole(
    method: Callable[Concatenate[Any, _P], _T],
) -> Callable[Concatenate[Any, _P], _T]:
    """Runs a method on the call thread, where no interrupt can cut it short."""

    @functools.wraps(method)
    def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self._core.calls.run(lambda: method(self, *args, **kwargs))  # type: ignore[no-any-return]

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


def _check_format(state_format: object) -> str:
    if not isinstance(state_format, str) or state_format not in capi.STATE_FORMATS:
        raise ConfigError(f'state_format must be "fp32", "bf16" or "compact", not {state_format!r}')
    return state_format


def _check_decay(decay: Any) -> float | None:
    if decay is None:
        return None
    if isinstance(decay, bool) or not isinstance(decay, numbers.Real) or not 0 <= float(decay) < 1:
        raise ConfigError(f"average_decay must be None or a number in [0, 1), not {decay!r}")
    return float(decay)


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
        state_format: "fp32", or "bf16" or "compact" for smaller state that is rounded at random.
        average_decay: keeps a moving average of the master with this decay. See averaged().

    `foreach` and `fused` are accepted and have no effect.
    """

    _algorithm: Algorithm
    _decoupled = False
    _opens_itself = True  # Else the job opens when DataParallel wraps the model.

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
        state_format: str = "fp32",
        average_decay: float | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        del foreach, fused
        if self._opens_itself:
            accelerate_checks.check_not_replaced()
        check_group("process_group", process_group)
        check_group("model_parallel_group", model_parallel_group)
        if process_group is model_parallel_group and size_of(process_group) > 1:
            raise ConfigError("process_group and model_parallel_group are the same group")
        if reduce_dtype not in (None, torch.float32):
            raise ConfigError(f"reduce_dtype must be None or torch.float32, not {reduce_dtype!r}")
        self.max_grad_norm = max_grad_norm
        clip_norm(max_grad_norm)
        scale = LossScale.parse(loss_scale)
        settings = Settings(
            self._algorithm,
            address,
            process_group,
            model_parallel_group,
            storage=storage,
            name=job,
            resume=_check_job(storage, job, resume),
            state_format=_check_format(state_format),
            average_decay=_check_decay(average_decay),
        )
        self._core = Core(
            self,
            Link(settings, reduce_dtype),
            scale,
            always_decoupled=self._decoupled,
            opens_itself=self._opens_itself,
        )
        defaults = {**defaults, "maximize": maximize, "decoupled_weight_decay": self._decoupled}
        self._algorithm.encode(defaults, 0)
        super().__init__(params, defaults)
        try:
            if self._core.can_open():  # Opening now reports a job that does not fit at once.
                self._open()
        except (KeyboardInterrupt, SystemExit):
            self._core.calls.cancel()  # Nobody could wait for it, or close it.
            raise

    @_whole
    def _open(self) -> None:
        self._core.job()

    @_whole
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        count = len(self.param_groups)
        try:
            with self._core.agreeing(capi.ADD):
                super().add_param_group(param_group)
                self._core.link.settings.check_groups(self.param_groups)
            if self._core.link.job:
                self._core.job()
        except Exception:
            del self.param_groups[count:]
            raise
        self._core.take_over(param_group["params"])

    @property
    @_whole
    def last_step(self) -> LastStep:
        """`number`, `grad_norm`, `skipped`, `loss_scale`, `extra`, `seconds` and `early`."""
        return self._core.last_step()

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss, in fp32, times the loss scale."""
        self._core.calls.settle()
        return self._core.record.scale_loss(loss)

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
        self._core.step(extra)

    @_whole
    def _refuse_step(self, error: Exception) -> None:
        self._core.refuse_step(error)

    @_whole
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._core.gradients.zero_grad()
        super().zero_grad(set_to_none)

    @_whole
    def synchronize(self) -> None:
        """Waits until the weights of the last step are in place."""
        if job := self._core.link.job:
            job.synchronize()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Inside the block, the weights and offloadd's buffers take no device memory. Collective.

        That includes all of a model that DataParallel has wrapped. The weights cannot be used until
        the block ends, when they come back bit for bit.
        """
        core = self._core
        try:
            core.calls.run(core.release_weights)
        except (KeyboardInterrupt, SystemExit):  # The call goes on to its end.
            core.calls.run(core.memory.reacquire_weights)
            raise
        try:
            yield
        finally:
            core.calls.run(core.memory.reacquire_weights)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside the block, the parameters that train hold their moving average. Collective.

        When it ends they are as they were, whatever was done to them. step() is refused meanwhile.
        """
        core = self._core
        try:
            core.calls.run(core.show_average)
        except (KeyboardInterrupt, SystemExit):  # The call goes on to its end.
            core.calls.run(core.hide_average)
            raise
        try:
            yield
        finally:
            core.calls.run(core.hide_average)

    def close(self) -> None:
        """Waits for the weights and for a save, then frees the daemon's state."""
        self._core.link.close(lambda: self._core.wind_up())

    @_whole
    def save(self, folder: str | os.PathLike[str], wait: bool = True) -> Future[None] | None:
        """Writes a checkpoint, which replaces one in `folder` only once it is whole. Collective.

        With `wait=False` it returns a future, and the next forward and backward run meanwhile.
        """
        return checkpoints.save(self._core, folder, wait)

    @_whole
    def load(self, folder: str | os.PathLike[str]) -> None:
        """Takes the state, the groups' settings and the model's weights from a checkpoint.

        Collective. If it fails, nothing has changed.
        """
        checkpoints.load(self._core, folder)

    @_whole
    def read(self, param: torch.Tensor, state: str) -> torch.Tensor:
        """A copy of the parameter's whole "master", or another state, in fp32 on the CPU.

        Collective over `process_group`.
        """
        job = self._core.job_between_passes()
        with self._core.agreeing(capi.READ):
            if state not in (states := self._core.link.settings.states):
                raise ConfigError(f"there is no state {state!r}, only {', '.join(states)}")
            if job is None or id(param) not in job.bindings:
                raise ConfigError(
                    "the optimizer has no state for this parameter: it is frozen, or not in it"
                )
            if state in ("master", "average"):
                job.refresh()
            values = job.state.room_for(job.bindings[id(param)])
        binding = job.bindings[id(param)]
        return job.state.whole(binding, job.state.read(binding, state, values))

    @_whole
    def state_dict(self) -> dict[str, Any]:
        """torch's state dict in fp32, plus "master" and any "average". Collective."""
        self._core.check_resumed()
        link, record = self._core.link, self._core.record
        stepped = record.last.number or link.carried or link.closed
        job = self._core.job_between_passes() if stepped else None
        entries = state_dicts.collect(job, refresh=True) if job else {}
        placeholders = self.state
        self.state = {p: entries[id(p)] for p in params_of(self) if id(p) in entries}  # type: ignore[assignment]
        try:
            packed = super().state_dict()
        finally:
            self.state = placeholders
        version = state_dicts.version_for(link.settings)
        packed["offloadd"] = {"version": version, "number": record.last.number}
        if record.scale.dynamic:
            packed["offloadd"]["loss_scale"] = record.scale.state()
        torch_checkpoint.adapt(packed, self._algorithm)
        return packed

    @_whole
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state dict or torch's. As in torch, weights are loaded separately."""
        self._core.check_resumed()
        with self._core.agreeing(capi.LOAD, spans_model=True):
            self._core.check_not_averaged("load_state_dict()")
            entries, number = state_dicts.unpack(
                state_dict, self.param_groups, self._core.link.name_of, self._algorithm
            )
            self._core.link.settings.check_groups(state_dict["param_groups"])
            state_dicts.check_format(entries, self._core.link.settings)
            saved_scale = torch_checkpoint.loss_scale_in(state_dict)
            scale = self._core.record.scale.loaded(saved_scale)
        self._core.link.load(self.param_groups, entries, number)
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        for group in self.param_groups:
            group.pop(torch_checkpoint.LOSS_SCALE, None)
            group.setdefault("maximize", False)
            group["decoupled_weight_decay"] = self._decoupled or group.get(
                "decoupled_weight_decay", False
            )
        self._core.start_from(number, scale)
        if self._core.link.job:
            self._core.job()

    def __getstate__(self) -> NoReturn:
        raise ConfigError("the state is in the daemon, so a copy would lack it: use state_dict()")


def core_of(optimizer: Optimizer) -> Core:
    """The way in for DataParallel and the engine. An attribute would be part of the public API."""
    return optimizer._core  # noqa: SLF001
