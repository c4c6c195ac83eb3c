"""DeepSpeed's optimizer classes. They only hold settings for initialize()."""

import gc
import re
from typing import Any, NoReturn

import torch

from .._errors import ConfigError
from .._optim.optimizer import Optimizer

_MAKERS = ("apex", "bitsandbytes", "offloadd", "torch", "torchao")


def _owner_of(groups: object) -> torch.optim.Optimizer | None:
    """Accelerate rebuilds the script's optimizer from its list of groups, and tells no more."""
    if not (isinstance(groups, list) and groups and isinstance(groups[0], dict)):
        return None
    optimizers = (
        each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)
    )
    return next((each for each in optimizers if vars(each).get("param_groups") is groups), None)


class _Described(torch.optim.Optimizer):
    family: str
    is_asked_to_decouple = False

    def __new__(cls, *args: Any, **_: Any) -> Any:
        """An optimizer that offloadd can take as it is stays itself."""
        if (owner := _owner_of(args[0] if args else None)) is None:
            return super().__new__(cls)
        name = type(owner).__name__
        is_alike = re.fullmatch(rf"(Paged|Fused|DeepSpeedCPU)?{cls.family}W?(\d+bit|Fp8)?", name)
        maker = type(owner).__module__.partition(".")[0]
        is_alike = is_alike if maker in _MAKERS else None
        if isinstance(owner, Optimizer) or (is_alike and maker == "torch"):
            return owner
        if not is_alike:
            raise ConfigError(
                f"the script's optimizer is {name}, which would silently be replaced by "
                f'{cls.family}. To keep it, put "zero_force_ds_cpu_optimizer": false in the '
                f"config. To train as DeepSpeed would, use {cls.family} in the script"
            )
        made = super().__new__(cls)
        # Accelerate remembers that only for torch's AdamW and the 32-bit one of bitsandbytes.
        made.is_asked_to_decouple = "AdamW" in name or getattr(owner, "adam_w_mode", False)
        return made

    def step(self, *_: object, **__: object) -> NoReturn:
        raise ConfigError(
            f"{type(self).__name__} trains only through deepspeed.initialize(): to step an "
            f"optimizer yourself, use offloadd.{self.family}"
        )


class DeepSpeedCPUAdam(_Described):
    family = "Adam"

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        del fp32_optimizer_states
        self.adam_w_mode = adamw_mode or self.is_asked_to_decouple
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            model_params, settings | {"bias_correction": bias_correction, "amsgrad": amsgrad}
        )


class FusedAdam(DeepSpeedCPUAdam):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        del set_grad_none
        super().__init__(
            params, lr, bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode
        )


class DeepSpeedCPUAdagrad(_Described):
    family = "Adagrad"

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        del fp32_optimizer_states
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(model_params, settings)


class DeepSpeedCPULion(_Described):
    family = "Lion"

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        del fp32_optimizer_states
        super().__init__(model_params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
