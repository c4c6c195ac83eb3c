"""How gradients get to the daemon: all at once in step(), or as DataParallel streams them."""

import contextlib
import weakref
from collections.abc import Callable

import torch

from .._errors import ConfigError, Error
from .._job.job import Job
from .._tensors import shards
from .edit_watch import EditWatch


class GradientSource:
    """What an optimizer asks of either way, on the call thread. By default it needs nothing."""

    def watch(self, job: Job) -> None:
        """Called whenever the job, or its parameters, may have changed."""

    def notice_zero_grad(self) -> None:
        """Looks whether the script has cleared the gradients behind the optimizer's back."""

    def zero_grad(self) -> None:
        """The script has called the optimizer's zero_grad()."""

    def discard(self) -> None:
        """Drops all that was sent for the coming step."""

    def drop_broken_pass(self) -> None:
        """Drops the step's gradients if a backward pass has been cut short."""

    def take_refusal(self) -> ConfigError | None:
        """The error with which the other ranks have had the coming step refused already, if any."""
        return None

    def begin_step(self) -> Callable[[Job], None]:
        """Returns what sends the gradients that have not been sent yet."""
        raise NotImplementedError

    def step_committed(self) -> None:
        """The gradients are used up."""

    def step_failed(self, job: Job | None) -> None:
        """Puts the gradients where they were before the step."""
        raise NotImplementedError

    def before_save(self) -> None:
        """Takes this rank's part in any collective that another rank may be waiting in."""

    def give_up(self, param: torch.Tensor) -> None:
        """A newer optimizer has been given a parameter that this source has claimed."""

    def detach(self) -> None:
        """Removes all hooks from the parameters."""


_claims: "weakref.WeakValueDictionary[int, GradientSource]" = weakref.WeakValueDictionary()


def claim(param: torch.Tensor, source: GradientSource) -> None:
    """Notes that the source's hooks take this parameter's gradients."""
    _claims[id(param)] = source


def end_claims(params: list[torch.Tensor], new: GradientSource) -> None:
    """An earlier optimizer's hooks would take these gradients from a new one."""
    for param in params:
        if (source := _claims.get(id(param), new)) is not new:
            source.give_up(param)


class HeldGradients(GradientSource):
    """They stay in `.grad`, and step() sends them."""

    def __init__(self, listed: Callable[[], list[torch.Tensor]]) -> None:
        self._listed = listed
        self._edits = EditWatch()

    def watch_for_edits(self, params: list[torch.Tensor]) -> None:
        self._edits.watch(params)

    def begin_step(self) -> Callable[[Job], None]:
        # Taken before any wait, in which an interrupted script may clear them.
        grads = {id(param): param.grad for param in self._listed()}

        def send(job: Job) -> None:
            self._edits.check(self._listed())
            for key, binding in reversed(job.bindings.items()):
                if (grad := grads.get(key)) is not None:
                    job.send(binding, grad)
            if not job.sent:
                shards.check_not_replaced(self._listed())

        return send

    def step_failed(self, job: Job | None) -> None:
        if job:  # They are still in .grad, and a second try must not count them twice.
            with contextlib.suppress(Error):
                job.discard_all()

    def detach(self) -> None:
        self._edits.close()
