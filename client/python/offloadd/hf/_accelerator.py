"""The Accelerator that Trainer talks to, with the engine behind it."""

import contextlib
from typing import Any

import accelerate
import torch

from .._engine.engine import Engine


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Data loading and the gathering of metrics stay Accelerate's."""

    trainer: Any  # A proxy.
    grad_norm: torch.Tensor | None = None

    def prepare(self, *objects: Any, **options: Any) -> Any:
        prepared = [self._prepare_own(each, options) for each in objects]
        return tuple(prepared) if len(prepared) > 1 else prepared[0]

    def _prepare_own(self, thing: Any, options: dict[str, Any]) -> Any:
        if thing is self.trainer.model or isinstance(thing, Engine):
            return self.prepare_model(thing)
        if thing is self.trainer.optimizer or thing is self.trainer.lr_scheduler:
            return thing
        return super().prepare(thing, **options)

    def prepare_model(self, model: Any, *arguments: Any, **options: Any) -> Any:
        if self.unwrap_model(model) is not self.trainer.model:
            return super().prepare_model(model, *arguments, **options)
        self.trainer._place()
        return self.trainer._engine or self.trainer.model

    def unwrap_model(self, model: Any, *arguments: Any, **options: Any) -> Any:
        inner = model.module if isinstance(model, Engine) else model
        return super().unwrap_model(inner, *arguments, **options)

    def no_sync(self, model: object) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        engine = self.trainer._engine
        engine.scale(loss, scale_wrt_gas=False).backward(**options)
        engine.micro_steps += 1

    def clip_grad_norm_(self, *_: object, **__: object) -> torch.Tensor:
        """The step clips, and then fills this in, before Trainer logs it."""
        self.grad_norm = torch.tensor(torch.nan, dtype=torch.float64, device="cpu")
        return self.grad_norm

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return not self.trainer._engine.was_step_applied()
