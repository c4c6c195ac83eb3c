"""The Accelerator that Trainer talks to, with the engine behind it."""

import contextlib
import math
from typing import Any, NoReturn

import accelerate
import torch

from .._engine.engine import Engine
from .._errors import ConfigError
from .._optim.core import params_of
from ._clipping import Clipping
from ._engine_setup import EngineSetup


def _listed(parameters: Any) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Data loading and the gathering of metrics stay Accelerate's."""

    trainer: Any  # This and the next are weak proxies.
    setup: EngineSetup
    clipping: Clipping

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
        self.setup.place()
        return self.setup.engine or self.trainer.model

    def unwrap_model(self, model: Any, *arguments: Any, **options: Any) -> Any:
        inner = model.module if isinstance(model, Engine) else model
        return super().unwrap_model(inner, *arguments, **options)

    def no_sync(self, model: object) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def prepare_optimizer(self, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        if optimizer is self.trainer.optimizer:
            return optimizer
        if self.trainer.args.fp16:
            raise ConfigError(
                "with fp16, a second optimizer would get gradients that are still scaled: use "
                "bf16, or give its parameters to Trainer's optimizer"
            )
        return super().prepare_optimizer(optimizer, *arguments, **options)

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        if self.clipping.limit < math.inf:
            raise ConfigError(
                "clip_grad_norm_ was called before the step's last backward pass, and only the "
                "step's whole gradient can be clipped: call it when accelerator.sync_gradients is "
                "true, or set max_grad_norm"
            )
        engine: Any = self.setup.engine
        engine.set_gradient_accumulation_boundary(self.sync_gradients)
        engine.scale(loss, scale_wrt_gas=False).backward(**options)
        engine.micro_steps += 1

    def _trained(self) -> set[int]:
        return {id(param) for param in params_of(self.trainer.optimizer) if param.requires_grad}

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """The step clips, and then fills the result in, before Trainer logs it."""
        params = _listed(parameters)
        given, trained = set(map(id, params)), self._trained()
        if not given & trained:
            return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type)
        if float(norm_type) != 2:
            raise ConfigError(f"gradients are clipped only by their 2-norm, not by {norm_type}")
        if not max_norm > 0:
            raise ConfigError(f"max_norm must be a positive number, not {max_norm!r}")
        own = set(map(id, self.trainer.model.parameters()))
        outside = any(
            p.grad is not None for p in params if id(p) not in trained and id(p) not in own
        )
        if outside or (trained & own) - given:
            raise ConfigError(
                "clip_grad_norm_ takes all the parameters that Trainer's optimizer trains, and no "
                "others, since the step clips by one norm: pass model.parameters(), or set "
                "max_grad_norm"
            )
        return self.clipping.add(float(max_norm))

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        params = _listed(parameters)
        if set(map(id, params)) & self._trained():
            raise ConfigError(
                "the gradients have gone to the daemon, so clip_grad_value_ cannot change them: "
                "set max_grad_norm, or clamp each pass's gradient in a parameter's register_hook"
            )
        torch.nn.utils.clip_grad_value_(params, clip_value)

    def get_state_dict(self, model: Any, unwrap: bool = True) -> Any:
        """At stage 3 all ranks must call it, and only the first gets one, as under DeepSpeed."""
        placement = self.setup.placement
        if (
            placement is None
            or not placement.sharded
            or self.unwrap_model(model) is not placement.model
        ):
            return super().get_state_dict(model, unwrap)
        state = placement.state_dict(placement.tensors())
        return state if self.is_main_process else None

    def save_state(self, *_: object, **__: object) -> NoReturn:
        raise ConfigError(
            "the accelerator's save_state and load_state know neither the model nor the "
            "optimizer: use Trainer's checkpoints, or trainer.model_wrapped.save_checkpoint"
        )

    load_state = save_state

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self.setup.engine is not None and not self.setup.engine.was_step_applied()
