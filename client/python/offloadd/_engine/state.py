"""What an engine trains and how far it has come: all that a checkpoint saves or replaces."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from .._config import rules
from .._config.config import Config
from .._errors import ConfigError, DataLossError
from .._library.call_thread import CallThread
from .._optim.device_memory import DeviceMemory
from .._optim.optimizer import core_of
from .._parallel.streaming import Streamer
from .._tensors import released
from . import offloaded_states
from .accumulation import Accumulation
from .offloaded_states import OffloadStateTypeEnum
from .optimizers import Managed
from .placement import Placement
from .progress import Progress


class EngineState:
    """The counters change on the call thread. Call catch_up() before reading them on another."""

    def __init__(
        self, placement: Placement, config: Config, optimizer: Managed | None, scheduler: Any
    ) -> None:
        self.placement, self.config = placement, config
        self.optimizer, self.lr_scheduler = optimizer, scheduler
        ranks = placement.groups.data.size()
        self.accumulation = Accumulation(*rules.batch_sizes(config, ranks), ranks)
        self.progress = Progress()
        self.is_half_loaded = False  # A load has failed after it had changed something.
        self.calls = self._call_thread()
        self._memory = core_of(optimizer).memory if optimizer else DeviceMemory()
        if optimizer:
            optimizer.engine_state = weakref.ref(self)

    def _call_thread(self) -> CallThread:
        """The optimizer's if there is one. A call that outlasts its caller may write any tensor."""
        if self.optimizer:
            calls = core_of(self.optimizer).calls
        else:
            calls = CallThread()
            weakref.finalize(self, lambda: calls.finish(lambda: None, wait=not calls.unsettled))
        trained, model = calls.written, weakref.ref(self.placement.model)

        def written() -> list[torch.Tensor]:
            module = model()
            others = () if module is None else (*module.parameters(), *module.buffers())
            return [*trained(), *others]

        calls.written = written
        return calls

    def need_optimizer(self) -> Managed:
        if self.optimizer is None:
            raise ConfigError("there is no optimizer: give one to initialize(), or in the config")
        return self.optimizer

    @property
    def streamer(self) -> Streamer | None:
        """None without an optimizer, before its job is open, and once it is closed."""
        source = core_of(self.optimizer).gradients if self.optimizer else None
        return source if isinstance(source, Streamer) else None

    @property
    def global_steps(self) -> int:
        self.catch_up()
        return self.progress.global_steps

    def offload_states(
        self,
        include: Iterable[object] | None = None,
        device: object = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        del pin_memory, non_blocking
        states = offloaded_states.chosen(include, device)
        if states and not self._memory.weights_are_released:
            self.placement.meet("offload_states()", writes=True)
            self.calls.run(lambda: self._release(states))

    def _release(self, states: set[OffloadStateTypeEnum]) -> None:
        core, model = self.optimizer and core_of(self.optimizer), self.placement.model
        if OffloadStateTypeEnum.lp_params in states and core:
            core.release_weights()
        elif OffloadStateTypeEnum.lp_params in states:
            self._memory.release_weights(None, [*model.parameters(), *model.buffers()])
        elif OffloadStateTypeEnum.contiguous_grad_buffer in states and core:
            self._memory.release_buffers(core.job_between_passes())

    def reload_states(self, non_blocking: bool = False) -> None:
        del non_blocking
        self.calls.run(self._memory.reacquire_weights)
        self.calls.run(self._memory.need)

    def check_loaded(self) -> None:
        if self._memory.weights_are_released:
            released.refuse_use()
        if self.is_half_loaded:
            raise DataLossError("a checkpoint is half loaded: call load_checkpoint again")

    def catch_up(self) -> None:
        """Waits for an interrupted call, and follows the optimizer if it has dropped gradients."""
        self.calls.settle()
        if (streamer := self.streamer) is None:
            return
        may_be_dropped = streamer.in_pass or not streamer.holds_sealed_passes
        if self.accumulation.must_be_dropped or (self.accumulation.are_held and may_be_dropped):
            self.calls.run(lambda: self._follow(streamer))

    def _follow(self, streamer: Streamer) -> None:
        streamer.drop_broken_pass()
        if self.accumulation.must_be_dropped:
            streamer.discard()
        if not streamer.holds_sealed_passes:
            self.progress.micro_steps -= self.accumulation.taken
            self.accumulation.restart()
