"""What an optimizer remembers from one step to the next: the last outcome, and the loss scale."""

import contextlib
import dataclasses
import logging

import torch

from .._errors import Error
from .._library import capi
from .kept import Kept
from .last_step import LastStep, Seconds
from .loss_scale import LossScale

_log = logging.getLogger("offloadd")


class StepRecord:
    """Written on the call thread, but for scale_loss()."""

    def __init__(self, scale: LossScale) -> None:
        self.scale = scale
        self.last = LastStep(loss_scale=scale.scale)
        self._scale_unused = scale.scale != 1

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        self._scale_unused = False
        return loss if self.scale.scale == 1 else loss.float() * self.scale.scale

    def start_from(self, number: int, scale: LossScale) -> None:
        """For state that comes with no more than the number of its step."""
        self.scale, self.last = scale, LastStep(number, loss_scale=scale.scale)

    def restore(self, kept: Kept, result: capi.StepResult) -> None:
        """Goes on from a live job or a checkpoint."""
        self.scale = self.scale.loaded(kept.loss_scale)
        if kept.stepping and kept.loss_scale:
            # It raises at the lowest scale, and the next overflow says so again.
            with contextlib.suppress(Error):
                self.scale.update(overflow=bool(result.skipped))
        self._note(result, kept.extra)

    def commit(self, result: capi.StepResult, extra: bytes | None, has_scaler: bool) -> None:
        """Raises, with the step recorded, if the loss scale can go no lower."""
        was_scaled = self.scale.scale != 1 or has_scaler
        try:
            self.scale.update(overflow=bool(result.skipped))
        finally:
            self._note(result, extra)
        if result.skipped and not was_scaled:
            _log.warning(
                "offloadd: skipped the step after %d: a gradient is not finite", result.number
            )
        if self._scale_unused:
            self._scale_unused = False
            _log.warning("offloadd: loss_scale is set, but no loss went through optimizer.scale()")

    def _note(self, result: capi.StepResult, extra: bytes | None) -> None:
        outcome = result.number, result.grad_norm, bool(result.skipped), self.scale.scale
        self.last = LastStep(*outcome, extra, early=result.early)

    def note_times(self, result: capi.StepResult) -> None:
        seconds = Seconds(result.send_seconds, result.update_seconds, result.wait_seconds)
        self.last = dataclasses.replace(self.last, seconds=seconds)

    def forget_extra(self) -> None:
        self.last = dataclasses.replace(self.last, extra=None)
