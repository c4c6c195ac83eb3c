"""What an engine prints about its steps, and writes to the monitors."""

import sys
from collections.abc import Mapping

import torch
import torch.distributed as dist

from .._optim.optimizer import core_of
from .collectives import together
from .monitor import Monitor
from .state import EngineState


class Reporter:
    """Making one is collective."""

    def __init__(self, engine: EngineState) -> None:
        self._engine, self._leads = engine, dist.get_rank() == 0
        self.monitor = together(lambda: Monitor(engine.config, self._leads))
        # Of the last step, and the samples before it.
        self._loss: tuple[torch.Tensor | float, int] = 0.0, 0
        self._seconds: Mapping[str, float] = {}

    def note_times(self) -> None:
        """Call just before a step, since only then are the last step's times whole."""
        if self._engine.config["wall_clock_breakdown"]:
            self._seconds = self._engine.need_optimizer().last_step.seconds

    def note_loss(self) -> None:
        """Call at a step's commit, before it is counted."""
        self._loss = self._engine.accumulation.loss, self._engine.progress.global_samples

    def write_loss(self) -> None:
        if self.monitor.enabled:
            loss, samples = self._loss
            self.monitor.write_events([("Train/Samples/train_loss", float(loss), samples)])

    def report_step(self) -> None:
        engine, config = self._engine, self._engine.config
        engine.catch_up()
        progress, every = engine.progress, config["steps_per_print"]
        prints = every and progress.global_steps % every == 0 and self._leads
        if not prints and not self.monitor.enabled:
            return
        optimizer = engine.need_optimizer()
        norm = core_of(optimizer).record.last.grad_norm
        values = {"lr": float(optimizer.param_groups[0]["lr"]), "grad_norm": norm}
        if config["fp16.enabled"]:
            values["loss_scale"] = optimizer.loss_scale
        values |= {f"elapsed_time_ms_{k}": 1000 * v for k, v in self._seconds.items()}
        samples = progress.global_samples
        self.monitor.write_events([(f"Train/Samples/{k}", v, samples) for k, v in values.items()])
        if prints:
            figures = ", ".join(f"{name}={value:.4g}" for name, value in values.items())
            steps = f"step={progress.global_steps}, skipped={progress.skipped_steps}"
            print(f"offloadd: {steps}, {figures}", file=sys.stderr)
