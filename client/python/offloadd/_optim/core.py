"""The private side of an optimizer: it opens or resumes the job, and makes the steps."""

import contextlib
import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch

from .._errors import ConfigError, Error
from .._job.job import Job
from .._library import capi
from .._ranks.groups import default_group, size_of
from .._tensors import shards
from . import accelerate_checks, torch_checkpoint
from .device_memory import DeviceMemory
from .gradients import GradientSource, HeldGradients, end_claims
from .kept import Kept, notes_of
from .last_step import LastStep
from .link import Link
from .loss_scale import LossScale, positive
from .state_dicts import Groups
from .step_record import StepRecord


def params_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def clip_norm(max_grad_norm: float | None) -> float:
    """As the library takes it: zero for no clipping."""
    return 0 if max_grad_norm in (None, 0, math.inf) else positive("max_grad_norm", max_grad_norm)


def _is_placeholder(param: torch.Tensor) -> bool:
    return isinstance(param, torch.nn.UninitializedParameter) or param.is_meta


def _bytes_of(extra: object) -> bytes | None:
    if extra is not None and not isinstance(extra, (bytes, bytearray, memoryview)):
        raise ConfigError(f"extra must be bytes, not {type(extra).__name__}")
    return None if extra is None else bytes(extra)


class Core:
    """DataParallel and the engine use this, so that the optimizer has only its public methods.

    Its methods run on the call thread. It refers to its optimizer weakly, so that dropping the
    optimizer frees the job at once; whoever hands a call over must keep the optimizer alive in it.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        link: Link,
        scale: LossScale,
        *,
        always_decoupled: bool,
        opens_itself: bool,
    ) -> None:
        self.link, self.calls = link, link.calls
        self.algorithm = link.settings.algorithm
        self.record = StepRecord(scale)
        self.memory = DeviceMemory()
        self.grad_scale: Any = None  # A further divisor of the gradients, such as GradScaler's.
        self.on_commit: Callable[[], None] | None = None  # Runs whatever follows the commit.
        self._optimizer = cast(Any, weakref.proxy(optimizer))
        self._always_decoupled, self._opens_itself = always_decoupled, opens_itself
        self._held = HeldGradients(functools.partial(params_of, self._optimizer))
        self.gradients: GradientSource = self._held
        torch_checkpoint.note_states(optimizer, link.settings.states)

    @property
    def _groups(self) -> Groups:
        return self._optimizer.param_groups  # type: ignore[no-any-return]

    @property
    def is_streaming(self) -> bool:
        return not isinstance(self.gradients, HeldGradients)

    def can_open(self) -> bool:
        """False if the weights are not real yet, or if DataParallel may still bring other ranks."""
        if not self._opens_itself:
            return False
        settings, params = self.link.settings, params_of(self._optimizer)
        alone = settings.data_group is None and settings.model_group is None
        sharded = any(shards.is_sharded(param) for param in params)
        undecided = alone and not sharded and size_of(default_group()) > 1
        return not undecided and not any(map(_is_placeholder, params))

    def job(self) -> Job | None:
        """The job, opened or brought up to date; None while nothing trains."""
        self.memory.need()
        if self.link.job and self.link.job.shows_average:  # A new job would start from that.
            return self.link.job
        self.gradients.notice_zero_grad()
        job = self.link.current(self._groups)
        if job is None:
            return None
        self.gradients.watch(job)
        if self.link.take_resume() and job.state.resumed_from != capi.FRESH:
            kept = self.take_restored(job)
            if job.state.resumed_from == capi.LIVE:
                self.link.start.take_up(job, kept.started_from, self.record.last.number)
        if job.state.awaits_settings:
            job.state.end_writes(self.step_options(None, stepping=False))
        return job

    def job_between_passes(self) -> Job | None:
        """For all that reads or writes the state."""
        self.check_resumed()
        self.gradients.drop_broken_pass()
        if job := self.link.job:
            job.meet("reads or sets the optimizer's state")
        return self.job()

    def check_resumed(self, stepping: bool = False) -> None:
        """A step's gradients would come from the weights as they were before."""
        if self.link.awaits_resume and self.can_open() and not stepping:
            self.job()
        elif self.link.awaits_resume:
            raise ConfigError(
                "the job has not resumed yet, since its ranks or weights were not known when the "
                "optimizer was made: wrap the model in DataParallel first, or give process_group"
            )

    def take_restored(self, job: Job) -> Kept:
        """Takes the groups' settings and the last step from state that was resumed or loaded."""
        kept = Kept.of(job.state.restored()[1], self.algorithm)
        result = job.state.last_step()
        kept.apply_to(self._groups)
        for group in self._groups:
            group["decoupled_weight_decay"] |= self._always_decoupled
        self.record.restore(kept, result)
        self._note_state()
        return kept

    def start_from(self, number: int, scale: LossScale) -> None:
        """Call after writing the state of step `number` into the job."""
        self.record.start_from(number, scale)
        self._note_state()

    def _note_state(self) -> None:
        """torch.distributed.checkpoint runs a dummy step if, and only if, it finds no state."""
        if self.record.last.number and not self._optimizer.state:
            self._optimizer.state.update((param, {}) for param in params_of(self._optimizer))
        torch_checkpoint.wrap_if_imported()

    def agreeing(
        self, intent: int, spans_model: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """An error in the block, on any rank, is raised on all."""
        self.memory.need()
        if (job := self.link.job) is None:
            return contextlib.nullcontext()
        self.gradients.drop_broken_pass()
        job.meet("calls the optimizer")
        return job.handle.agreeing(intent, spans_model)

    def check_not_averaged(self, what: str) -> None:
        if self.link.job and self.link.job.shows_average:
            raise ConfigError(f"{what} cannot be called inside averaged(): call it after the block")

    def show_average(self) -> None:
        self.check_not_averaged("averaged()")
        if self.link.settings.average_decay is None:
            raise ConfigError("the optimizer keeps no average: give it average_decay=")
        params = params_of(self._optimizer)
        if job := self.job_between_passes():
            with job.handle.agreeing(capi.RELEASE, spans_model=True):
                if job.sent:
                    raise ConfigError("averaged() cannot be called while gradients wait for a step")
                if any((rows := shards.rows_of(p)) and rows.open_blocks for p in params):
                    raise ConfigError(
                        "averaged() cannot be called inside GatheredParameters: put it outside"
                    )
            job.show_average(True)

    def hide_average(self) -> None:
        if (job := self.link.job) and job.shows_average and job.handle.healthy:
            job.meet("ends averaged()")
            job.show_average(False)

    def release_weights(self) -> None:
        self.check_not_averaged("released()")
        job, model = self.job_between_passes(), self.link.model()
        others = () if model is None else (*model.parameters(), *model.buffers())
        self.memory.release_weights(job, [*params_of(self._optimizer), *others])

    def take_over(self, params: list[torch.Tensor]) -> None:
        """Call for the parameters of each new group."""
        end_claims(params, self.gradients)
        if (ranks := size_of(self.link.settings.data_group)) > 1:
            self._held.watch_for_edits([p for p in params if shards.is_averaged_in_step(p, ranks)])

    def step(self, extra: object) -> None:
        send_rest = self.gradients.begin_step()
        try:
            try:
                self.check_not_averaged("step()")
                extra = _bytes_of(extra)
                if self._opens_itself:  # An engine counts its passes itself.
                    accelerate_checks.check_not_accumulating()
                self.check_resumed(stepping=True)
                options = self.step_options(extra, stepping=True)
                if (job := self.job()) is None:
                    return
                job.follow_moves()
                send_rest(job)
                job.finish_sending()
            except Exception as error:
                self.refuse_step(error)
                raise
            job.step(options, functools.partial(self._committed, extra))
        except Exception:
            self.gradients.step_failed(self.link.job)
            raise

    def refuse_step(self, error: Exception) -> None:
        """Takes this rank's part in a step that cannot begin, so that the others get its error."""
        if self.link.job and not self.gradients.take_refusal():
            self.link.job.refuse_step(error)

    def _committed(self, extra: bytes | None, result: capi.StepResult) -> None:
        try:
            self.gradients.step_committed()
            self.record.commit(result, extra, hasattr(self._optimizer, "found_inf"))
        finally:
            self._note_state()
            if self.on_commit:
                self.on_commit()

    def announce_step(self, job: Job) -> None:
        """Gives the early update the settings as they are now. The step reports any bad ones."""
        if job.settings.early_update is True or (
            job.settings.early_update and job.handle.device.type == "cuda"
        ):
            with contextlib.suppress(ConfigError):
                job.handle.call("expect", capi.StepOptions(**self._update_settings()))

    def _update_settings(self) -> dict[str, Any]:
        groups = [self.algorithm.encode(group, number) for number, group in enumerate(self._groups)]
        divisor = 1 if self.grad_scale is None else float(self.grad_scale)
        return {
            "groups": (capi.Group * len(groups))(*groups),
            "group_count": len(groups),
            "max_grad_norm": clip_norm(self._optimizer.max_grad_norm),
            "loss_scale": self.record.scale.scale * divisor,
        }

    def step_options(self, extra: bytes | None, stepping: bool) -> capi.StepOptions:
        scale, start = self.record.scale, self.link.start.fingerprints
        noted = not stepping or self.link.settings.name is not None
        return capi.StepOptions(
            **self._update_settings(),
            extra=ctypes.cast(ctypes.c_char_p(extra), ctypes.POINTER(ctypes.c_char)),
            extra_bytes=len(extra or b""),
            overflowed=bool(getattr(self._optimizer, "found_inf", False)),
            notes=notes_of(self._groups, scale, stepping, start) if noted else None,
        )

    def last_step(self) -> LastStep:
        self.check_resumed()
        if self.link.job:
            with contextlib.suppress(Error):  # After a failure, what was last known.
                self.record.note_times(self.link.job.state.last_step())
        return self.record.last

    def wind_up(self) -> None:
        """Comes just before the job is closed."""
        try:
            if job := self.link.job:
                if job.handle.healthy:
                    self.memory.reacquire_weights()  # Only the job has their values.
                    self.hide_average()
                    job.synchronize()
                self.last_step()
        finally:
            if self.is_streaming:
                self.gradients.detach()
                self.gradients = self._held
            self._held.detach()
