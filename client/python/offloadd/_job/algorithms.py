"""What differs between the optimizers: their states, and their groups' keys."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import ConfigError
from .._library import capi


@dataclass(frozen=True)
class Algorithm:
    number: int
    states: tuple[str, ...]  # By torch's names, in the order of offload_state.
    fields: Mapping[str, str]  # A group's numbers but for betas, and their names in offload_group.
    has_betas: bool = False

    def encode(self, group: Mapping[str, Any], number: int) -> capi.Group:
        if group.get("amsgrad"):
            raise ConfigError("amsgrad is not supported")
        try:
            values = {key: float(group[key]) for key in self.fields}
            if self.has_betas:
                values["beta1"], values["beta2"] = map(float, group["betas"])
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"group {number} needs numbers for {', '.join(self.fields)}"
                f"{', and two betas' if self.has_betas else ''} ({error!r})"
            ) from error
        for key, value in values.items():
            bound = 1 if key in ("beta1", "beta2", "momentum") else math.inf
            if not 0 <= value < bound:
                raise ConfigError(f"group {number}: {key} is {value}; it must be in [0, {bound})")
        if group.get("nesterov") and (values.get("dampening") or not values.get("momentum")):
            raise ConfigError(f"group {number}: nesterov needs a momentum, and no dampening")
        return capi.Group(
            **{self.fields.get(key, key): value for key, value in values.items()},
            l2_decay=not group.get("decoupled_weight_decay"),
            maximize=bool(group.get("maximize")),
            no_bias_correction=not group.get("bias_correction", True),
            nesterov=bool(group.get("nesterov")),
        )

    def decode(self, settings: capi.Group) -> dict[str, Any]:
        group = {key: getattr(settings, field) for key, field in self.fields.items()}
        group["maximize"] = bool(settings.maximize)
        group["decoupled_weight_decay"] = not settings.l2_decay
        if self.has_betas:
            group["betas"] = (settings.beta1, settings.beta2)
        if self is SGD:
            group["nesterov"] = bool(settings.nesterov)
        if settings.no_bias_correction:
            group["bias_correction"] = False
        return group


_COMMON = {"lr": "lr", "weight_decay": "weight_decay"}
ADAM = Algorithm(0, ("master", "exp_avg", "exp_avg_sq"), {**_COMMON, "eps": "eps"}, has_betas=True)
SGD = Algorithm(
    1, ("master", "momentum_buffer"), {**_COMMON, "momentum": "beta1", "dampening": "dampening"}
)
ADAGRAD = Algorithm(
    2,
    ("master", "sum"),
    {**_COMMON, "eps": "eps", "lr_decay": "lr_decay", "initial_accumulator_value": "initial_sum"},
)
LION = Algorithm(3, ("master", "exp_avg"), _COMMON, has_betas=True)
