"""Sends each gradient during backward, and frees it."""

import functools
import logging
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.utils.hooks import RemovableHandle

from .. import _internals
from .._errors import CapacityError, ConfigError
from .._internals import plainly
from .._job.job import Job
from .._library.call_thread import in_backward
from .._optim.core import Core
from .._optim.gradients import GradientSource, claim
from .._tensors import shards
from .buffer_broadcast import BufferBroadcast

_CUT_SHORT = "a backward pass was cut short, so the step's gradients are dropped"
_log = logging.getLogger("offloadd")


class SentGradient(torch.Tensor):
    """Stands in `.grad` from the end of backward until step(). It has no values.

    With None there, clip_grad_norm_ or a GradScaler would find nothing to do and say nothing.
    """

    zeroed = False

    @classmethod
    def of(cls, param: torch.Tensor) -> "SentGradient":
        dtype = getattr(param, "grad_dtype", None) or param.dtype
        return (
            torch.zeros((), dtype=dtype, device=param.device).expand(param.shape).as_subclass(cls)
        )

    @classmethod
    def __torch_function__(
        cls, func: Any, _: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.Tensor.zero_, _internals.foreach_zero):  # zero_grad(set_to_none=False)
            for grad in args[0] if func is _internals.foreach_zero else args:
                if isinstance(grad, cls):
                    grad.zeroed = True
                else:
                    grad.zero_()
            return args[0]
        if func in _HARMLESS:
            return plainly(func, *args, **(kwargs or {}))
        raise ConfigError(
            "offloadd.DataParallel has sent this gradient to the daemon, so it cannot be read or "
            "changed. In place of clip_grad_norm_ give the optimizer max_grad_norm=, and read "
            "last_step.grad_norm. In place of a GradScaler give it loss_scale=, and call "
            "optimizer.scale(loss).backward()."
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return "<gradient sent to offloadd>"


_HARMLESS = {
    *(
        getattr(torch.Tensor, name).__get__
        for name in (
            "device",
            "dtype",
            "grad_fn",
            "is_cuda",
            "is_sparse",
            "layout",
            "ndim",
            "requires_grad",
            "shape",
        )
    ),
    *(
        getattr(torch.Tensor, name)
        for name in ("dim", "element_size", "numel", "requires_grad_", "size", "untyped_storage")
    ),
    _internals.set_grad,
}


@functools.cache
def _warn_of_late_zero_grad() -> None:
    _log.warning(
        "offloadd: zero_grad() cannot take back a pass that was added to the step's earlier "
        "micro-batches, so it stays, as under ZeRO. To keep a pass out of a model, freeze the model"
    )


class _PassEnd:
    """Autograd holds this until it has run it, or until its backward pass has raised."""

    def __init__(self, end: Callable[[], None]) -> None:
        self._end = end

    def __call__(self) -> None:
        # Queued again, so that it follows the callback in which FSDP2 reduces its last gradients.
        _internals.after_backward(self._end)


def _queued(end: _PassEnd) -> _PassEnd:
    _internals.after_backward(end)
    return end


class Streamer(GradientSource):
    """Brackets each backward pass, so that all ranks make the same collectives in it.

    The hooks run on autograd's thread, which on a CPU is the script's, where an interrupt may come
    at any line. A pass that has begun then never ends, and the next call drops it. All else happens
    on the call thread.
    """

    # The backward pass that an engine has begun, and its loss scale. It may reach other engines.
    announced: tuple[int, float] = (-1, 1)

    def __init__(self, listed: Callable[[], list[torch.Tensor]], core: Core) -> None:
        self._listed, self._core = listed, cast(Core, weakref.proxy(core))
        self.keeps_sum: Callable[[], bool] = (
            lambda: False
        )  # Of the pass that begins, on its device.
        self._job: Job | None = None
        self._hooks: dict[int, list[shards.Removable]] = {}
        self._stand_ins: dict[int, SentGradient] = {}
        self._placed: list[torch.Tensor] = []  # Parameters that were given their stand-in.
        self._in_pass = False
        self._pass_end: Callable[[], object] = lambda: None  # A weak reference.
        self._sending = False  # The pass is more than a torch.autograd.grad().
        self._refused = False  # The others have been told that the last pass was cut short.
        self._lacks_pass = False  # It was cut short on a mesh, where none would count as zeros.
        self.buffers: BufferBroadcast | None = None
        self._evicted = False
        self._sealed = False
        self._scale: float | None = None
        self.scales: set[float | None] = set()  # Of this step's passes; None if not announced.

    @property
    def holds_sealed_passes(self) -> bool:
        """Whether what seal() has secured for the coming step is still there."""
        return self._sealed

    @property
    def in_pass(self) -> bool:
        """Whether a backward pass has begun and not ended. It may have been cut short."""
        return self._in_pass

    def watch(self, job: Job) -> None:
        if self._evicted:
            return
        if job is not self._job:
            self.detach()
            self._job = job
        for key, binding in job.bindings.items():
            if key not in self._hooks and binding.param.requires_grad:
                taker = self._subscribe(binding.param)
                reach = functools.partial(self._reach_parameter, taker)
                self._hooks[key] = [binding.param.register_hook(reach), taker]  # type: ignore[no-untyped-call]
                self._stand_ins[key] = SentGradient.of(binding.param)
                claim(binding.param, self)

    def give_up(self, param: torch.Tensor) -> None:
        if id(param) in self._hooks:
            if self._job and self._job.handle.healthy:
                self._job.handle.calls.run(self._job.synchronize)
            self._evicted = True
            self.detach()

    def _subscribe(self, param: torch.Tensor) -> shards.Removable:
        if rows := shards.rows_of(param):
            return rows.subscribe(functools.partial(self._send_rows, param))
        return param.register_post_accumulate_grad_hook(self._take)  # type: ignore[no-untyped-call,no-any-return]

    def detach(self) -> None:
        self._lift_stand_ins()
        for handles in self._hooks.values():
            for handle in handles:
                handle.remove()
        self._job, self._hooks, self._stand_ins, self._in_pass = None, {}, {}, False

    def begin_pass(self, _: object = None) -> None:
        """A hook, first of all on the model's outputs: one on a parameter may fire inside a
        re-entrant checkpoint's own backward, whose end is not the end of the pass."""
        self._notice_pass(sending=_internals.backward_accumulates())

    def _reach_parameter(self, taker: shards.Removable, _: object) -> None:
        """In this hook torch cannot tell backward() from grad(), so the first gradient decides."""
        if isinstance(taker, RemovableHandle):  # The script's hooks must still find the gradient.
            _internals.run_last(taker)
        self._notice_pass(sending=False)

    def _notice_pass(self, sending: bool) -> None:
        if self._job is None or (self._in_pass and self._pass_end() is not None):
            return
        task, scale = Streamer.announced
        self._begin(self._job, sending, scale if task == _internals.backward_id() else None)
        self._pass_end = weakref.ref(_queued(_PassEnd(self._end_pass)))

    def _begin(self, job: Job, sending: bool, scale: float | None) -> None:
        def begin() -> None:
            self._core.memory.need()
            self.drop_broken_pass()
            job.synchronize()
            self._follow_script(job)
            self._core.announce_step(job)
            job.sums_on_device = self.keeps_sum()
            self._sending, self._scale = sending, scale
            self._in_pass, self._pass_end = True, lambda: None
            self._refused = self._lacks_pass = job.handle.has_shared_error = False

        job.handle.calls.run(begin)

    def _end_pass(self) -> None:
        job = self._job
        if not self._in_pass or job is None:
            return

        def end() -> None:
            self._in_pass = False
            try:
                if self._sending:
                    self.scales.add(self._scale)
                    job.end_pass()
            finally:
                if self._sending or job.sent:
                    self._place_stand_ins(job)

        job.handle.calls.run(end)

    def drop_broken_pass(self) -> None:
        """After a backward that raised, nothing shows which gradients the script has cleared."""
        job = self._job
        if not job or not self._in_pass or (in_backward() and self._pass_end() is not None):
            return
        _log.warning("offloadd: %s", _CUT_SHORT)
        # Or the others' step would take this rank's next batch. Under FSDP2 they never get to it.
        if (
            self._sending
            and job.handle.has_peers
            and not job.sharded
            and not job.handle.has_shared_error
        ):
            self._refused = True
            job.handle.refuse_step(ConfigError(_CUT_SHORT), yielding=True)
        self._lacks_pass = job.is_on_mesh
        job.note_broken_pass()
        self.discard()
        for param in self._listed():  # One that its hook did not get to send.
            param.grad = None

    def take_refusal(self) -> ConfigError | None:
        """For a step that comes with no new pass, and which the others have had refused already."""
        self.drop_broken_pass()
        refused, self._refused = self._refused, False
        return ConfigError(_CUT_SHORT) if refused else None

    def _take(self, param: torch.Tensor) -> None:
        """A pipeline has FSDP2 call this after all passes, and then scales what is in `.grad`."""
        if not self._in_pass and in_backward():
            self._notice_pass(sending=True)
        if self._in_pass:
            self._send(param)

    def _send(self, param: torch.Tensor) -> None:
        if self._job is not None and param.grad is not None:
            self._hand_over(self._job, self._job.send, param, param.grad)
            param.grad = None

    def _send_rows(self, param: torch.Tensor, rows: torch.Tensor) -> None:
        """At stage 3 they may come although only other ranks have used this model."""
        self.begin_pass()
        if self._job is not None:
            self._hand_over(self._job, self._job.send_own, param, rows)

    def _hand_over(
        self, job: Job, send: Callable[..., None], param: torch.Tensor, grad: torch.Tensor
    ) -> None:
        self._sending = True
        try:
            send(job.bindings[id(param)], grad)
        except CapacityError:
            if self._in_pass:  # There is no room to add this pass to the earlier ones, which stay.
                self._in_pass, param.grad = False, None
                self._place_stand_ins(job)
            raise

    def _place_stand_ins(self, job: Job) -> None:
        for key, stand_in in self._stand_ins.items():
            param = job.bindings[key].param
            if param.grad is None:
                stand_in.zeroed = False
                param.grad = stand_in
                self._placed.append(param)

    def _lift_stand_ins(self) -> list[torch.Tensor]:
        """Returns the parameters whose gradient the script has cleared or replaced."""
        cleared = [param for param in self._placed if self._is_cleared(param)]
        for param in self._placed:
            if param.grad is self._stand_ins[id(param)]:
                param.grad = None
        self._placed = []
        return cleared

    def _is_cleared(self, param: torch.Tensor) -> bool:
        stand_in = self._stand_ins[id(param)]
        return param.grad is not stand_in or stand_in.zeroed

    def seal(self) -> None:
        """Puts what was sent so far beyond the reach of zero_grad()."""

        def seal(job: Job) -> None:
            self.drop_broken_pass()
            self._follow_script(job)
            self._sealed = bool(self.scales)

        if self._job is not None:
            self._job.handle.calls.run(functools.partial(seal, self._job))

    def zero_grad(self) -> None:
        self.drop_broken_pass()
        if not self._sealed or self._in_pass:
            self.discard()
        elif self._placed:
            self._lift_stand_ins()
            _warn_of_late_zero_grad()

    def notice_zero_grad(self) -> None:
        if self._placed and all(self._is_cleared(param) for param in self._placed):
            self.zero_grad()

    def _follow_script(self, job: Job) -> None:
        self.notice_zero_grad()
        for param in self._lift_stand_ins():
            if self._sealed:
                _warn_of_late_zero_grad()
            else:
                job.discard(job.bindings[id(param)])

    def discard(self) -> None:
        self._sealed, self.scales = False, set()
        if self._job is not None and self._job.handle.healthy:
            self._in_pass = False
            self._job.discard_all()
        self._lift_stand_ins()

    def begin_step(self) -> Callable[[Job], None]:
        if refusal := self.take_refusal():
            raise refusal
        return self._send_rest

    def _send_rest(self, job: Job) -> None:
        if self._job is None:
            raise ConfigError("a newer offloadd optimizer has taken over this one's parameters")
        if self._lacks_pass:
            self._lacks_pass = False
            raise ConfigError(_CUT_SHORT)
        self._follow_script(job)
        job.sums_on_device = False
        listed = {id(param) for param in self._listed()}
        for key, binding in reversed(job.bindings.items()):
            if key in listed:
                self._send(binding.param)  # One that the script has set itself.
            else:
                job.discard(binding)
        job.send_sums()

    def step_committed(self) -> None:
        if self.buffers:
            self.buffers.after_step()
        self._sealed, self.scales = False, set()

    def before_save(self) -> None:
        if self.buffers:
            self.buffers.before_save()

    def step_failed(self, job: Job | None) -> None:
        if self._job and (self.scales or self._job.sent):
            self._place_stand_ins(self._job)
