"""Keeps a job in line with an optimizer's live parameter groups."""

import contextlib
import copy
import dataclasses
import functools
import logging
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .. import _internals
from .._errors import ConfigError, Error
from .._job.binding import Spec
from .._job.job import Job
from .._job.parameters import Wanted
from .._job.settings import Settings
from .._job.weight_helper import THREAD_NAME
from .._library import capi
from .._library.call_thread import CallThread
from .._ranks import peers
from . import state_dicts
from .starting_weights import StartingWeights
from .state_dicts import Groups


def _ends_with_exception() -> bool:
    return not threading.main_thread().is_alive() and hasattr(sys, "last_value")


def _leave_quietly(calls: CallThread, jobs: list[Job]) -> None:
    """The script is over, or has dropped the optimizer. It may be failing for a better reason."""
    if calls.unsettled or _ends_with_exception():
        calls.cancel()  # Its launcher must learn of the failure, so it waits for no other rank.

    def close() -> None:
        with contextlib.suppress(Error):
            while jobs:
                jobs.pop().close(keep=True)

    # The collector may run this on the job's own helper thread, which closing waits for.
    calls.finish(close, wait=threading.current_thread().name != THREAD_NAME)


@functools.cache
def _warn_of_other_ranks() -> None:
    logging.getLogger("offloadd").warning(
        "offloadd: the parameters' mesh has only some of the ranks, and the optimizer shares "
        "neither gradients nor their norm with the others. If those hold copies, give it a "
        "process_group of all. If they hold other layers, give it a model_parallel_group"
    )


def _alias(group: int, position: int) -> str:
    return f"group{group}.param{position}"


class Link:
    """Adds parameters as they become trainable. If one changes its dtype, device or group, the job
    is opened anew: a named one by attaching, and any other with its state carried over through
    this process's memory."""

    def __init__(self, settings: Settings, reduce_dtype: torch.dtype | None) -> None:
        self.settings = settings
        self.calls = CallThread()
        jobs: list[Job] = []  # The open one, if any. It must not lead back here.
        self._jobs = jobs
        self.calls.written = lambda: [
            b.param
            for job in jobs
            if job.is_on_mesh or not job.sharded
            for b in list(job.bindings.values())
        ]
        self.closed = False
        self._number = 0
        self.start = StartingWeights()
        self.carried: state_dicts.Entries = {}  # State that waits for a job.
        self._reduce_dtype = reduce_dtype
        self._means_to_resume = self._resume_is_due = bool(settings.resume)
        self._places: dict[int, tuple[int, str]] = {}  # In the model, by the parameter's id.
        self.model: Callable[[], torch.nn.Module | None] = lambda: None  # A weak reference.
        self._finalizer = weakref.finalize(self, _leave_quietly, self.calls, jobs)

    @property
    def job(self) -> Job | None:
        return next(iter(self._jobs), None)

    def configure(self, **changes: Any) -> None:
        """Changes the settings with which the next job is opened."""
        self.settings = dataclasses.replace(self.settings, **changes)

    def resume_from(self, resume: bool | bytes) -> None:
        """As the optimizer's `resume`, for one whose job is not open yet."""
        self.configure(resume=resume)
        self._means_to_resume = self._resume_is_due = bool(resume)

    def take_resume(self) -> bool:
        """True once, if the first job was to be resumed."""
        is_due, self._resume_is_due = self._resume_is_due, False
        return is_due

    def name_of(self, groups: Groups, group: int, position: int) -> str:
        names = groups[group].get("param_names", ())
        if position < len(names):
            return str(names[position])
        place = self._places.get(id(groups[group]["params"][position]))
        return place[1] if place else _alias(group, position)

    def wanted(self, groups: Groups) -> Wanted:
        """The parameters that need state, in forward order as far as it is known."""
        bound = self.job.bindings if self.job else {}
        found: dict[int, tuple[torch.Tensor, Spec]] = {}
        names: set[str] = set()
        for number, group in enumerate(groups):
            for position, param in enumerate(group["params"]):
                key = id(param)
                trains = param.requires_grad or param.grad is not None
                if key in found or not (trains or key in bound or key in self.carried):
                    continue
                name = self.name_of(groups, number, position) or "unnamed"
                alias = _alias(number, position)
                if name in names:  # Two models' named_parameters(), chained.
                    name = f"{alias}.{name}"
                names.add(name)
                found[key] = (param, Spec.of(param, name, alias, number, self._reduce_dtype))
        last = (len(self._places), "")
        return sorted(found.values(), key=lambda item: self._places.get(id(item[0]), last)[0])

    def refit(self, groups: Groups, model: torch.nn.Module, **changes: Any) -> None:
        """Takes order and names from the model, and changes settings."""
        self._places = {id(p): (i, name) for i, (name, p) in enumerate(model.named_parameters())}
        self.model = weakref.ref(model)
        self.configure(**changes)
        if self.settings.name is not None:
            listed = {id(param) for group in groups for param in group["params"]}
            self.start.note("rest", (p for p in model.parameters() if id(p) not in listed))
        job = self.job
        if job is None:
            return
        if job.state.resumed_from == capi.CHECKPOINT or not self._can_attach_again(job):
            have = [(key, binding.spec) for key, binding in job.bindings.items()]
            wanted = [(id(p), spec) for p, spec in self.wanted(groups)]
            fits = have == wanted and job.switch_to(self.settings)
        else:  # It keeps the layout that it has in the daemon.
            kept = job.settings
            fits = job.switch_to(
                dataclasses.replace(self.settings, bucket_size=kept.bucket_size, resume=kept.resume)
            )
        if fits:
            return
        if job.state.resumed_from == capi.CHECKPOINT:
            # Loading again takes no memory, where carrying the state would take all of it.
            job.refresh()
            self._drop_job()
        else:
            self._set_aside(job)

    def _can_attach_again(self, job: Job) -> bool:
        same_ranks = job.settings.data_group is self.settings.data_group
        return self.settings.name is not None and job.state.is_whole and same_ranks

    @property
    def awaits_resume(self) -> bool:
        return bool(self.settings.resume) and self.job is None and not self.closed

    def current(self, groups: Groups) -> Job | None:
        """The job, up to date; None while nothing trains. Collective if anything has changed."""
        if self.closed:
            raise Error("the optimizer is closed")
        wanted: Wanted = _internals.plainly(self.wanted, groups)
        if job := self.job:
            gains_parts = not job.sharded and any(spec.layout for _, spec in wanted)
            if gains_parts and not job.state.is_whole:
                self._drop_job()  # Accelerate puts FSDP2's parameters in the place of the first.
            elif any(self._is_stale(job, param, spec) for param, spec in wanted) or (
                gains_parts and not self._can_attach_again(job)
            ):
                self._set_aside(job)
            elif new := [item for item in wanted if id(item[0]) not in job.bindings]:
                job.add(self._renamed(job, new))
        params = [param for group in groups for param in group["params"]]
        # A frozen pipeline stage has nothing to train, but the others wait for its vote.
        if self.job is None and (wanted or (params and self.settings.model_group)):
            if self.settings.name is not None:
                self.start.note("optimizer", params)
            if self.settings.data_group is None:  # Frozen parameters show the ranks too.
                self.configure(data_group=self.group_of_parts(params))
            self._open(wanted, wanted[0][1].device if wanted else params[0].device)
        return self.job

    def load(self, groups: Groups, entries: state_dicts.Entries, number: int) -> None:
        if self.job is None and not self.closed:
            self.carried, self._number = copy.deepcopy(entries), number
            return
        self.carried = entries  # So that frozen parameters with state are admitted.
        try:
            job = self.current(groups)
        finally:
            if self.job or self.closed:
                self.carried = {}
        if job:
            job.synchronize()
            state_dicts.restore(job, entries, number)

    def _renamed(self, job: Job, new: Wanted) -> Wanted:
        if self._means_to_resume:
            logging.getLogger("offloadd").warning(
                "offloadd: %r became trainable after the optimizer was made. To resume from a "
                "later step, it must be trainable and in its group from the start",
                new[0][1].name,
            )
        taken = {binding.spec.name for binding in job.bindings.values()}
        return [
            (p, dataclasses.replace(s, name=f"{s.alias}.{s.name}") if s.name in taken else s)
            for p, s in new
        ]

    def _is_stale(self, job: Job, param: torch.Tensor, spec: Spec) -> bool:
        binding = job.bindings.get(id(param))
        if binding is None or binding.spec == spec:
            return False
        if binding.spec.shape != spec.shape and job.state.steps(binding.index):
            raise ConfigError(
                f"{spec.name!r} has changed its shape from {list(binding.spec.shape)} to "
                f"{list(spec.shape)} since it was last updated: make a new optimizer"
            )
        forms = [(s.shape, s.dtype, s.grad_dtype, s.group) for s in (binding.spec, spec)]
        if forms[0] != forms[1] and (self._means_to_resume or self._can_attach_again(job)):
            raise ConfigError(
                f"{spec.name!r} has changed its shape, dtype or group, so the job could not be "
                "resumed: make that change before making the optimizer"
            )
        return (
            dataclasses.replace(spec, name=binding.spec.name, alias=binding.spec.alias)
            != binding.spec
        )

    def _set_aside(self, job: Job) -> None:
        if job.sent:
            raise ConfigError(
                "a parameter's dtype, device or group changed between backward and step()"
            )
        attaches = self._can_attach_again(job)
        if attaches or job.state.resumed_from != capi.FRESH:
            job.synchronize()
            job.handle.call("refresh", job.handle.stream())
        if attaches:  # So the state never leaves the daemon.
            self.configure(resume=True)
            self._drop_job(keep=True)
            return
        self.carried, self._number = state_dicts.collect(job), job.state.steps(capi.ALL)
        self.configure(resume=False)
        self._drop_job()

    def group_of_parts(self, params: list[torch.Tensor]) -> dist.ProcessGroup | None:
        """For an optimizer that was given no process_group. None if nothing is sharded."""
        group = peers.group_of(params)
        is_apart = group is not None and group.size() < dist.get_world_size()
        if is_apart and peers.meshes_of(params) and not self.settings.model_group:
            _warn_of_other_ranks()
        return group

    def _open(self, wanted: Wanted, device: torch.device) -> None:
        self._jobs.append(job := Job(self.settings, wanted, device, self.calls))
        if self.carried or self._number:
            state_dicts.restore(job, self.carried, self._number)
            self.carried, self._number = {}, 0

    def _drop_job(self, keep: bool = False) -> None:
        while self._jobs:
            self._jobs.pop().close(keep)

    def close(self, first: Callable[[], None]) -> None:
        """Runs `first` as part of the last call. An interrupt cancels both."""

        def last() -> None:
            try:
                first()
            finally:
                self.closed, self.carried = True, {}
                self._drop_job()

        self._finalizer.detach()
        self.calls.finish(last)
