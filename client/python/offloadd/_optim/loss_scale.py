"""The loss scale of fp16 training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .._errors import ConfigError, Error


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise ConfigError(f"{name} must be a positive number, not {value!r}")
    return value


@dataclass
class LossScale:
    scale: float = 1.0
    dynamic: bool = False
    window: float = 1000
    hysteresis: float = 2
    minimum: float = 1.0
    clean_steps: int = 0
    overflows: int = 0  # Since the scale last grew.
    consecutive: bool = False  # A clean step forgives the overflows before it.
    grace: int = 0  # Clean steps after an overflow that do not count towards the window.

    @classmethod
    def parse(cls, setting: object) -> "LossScale":
        if setting is None:
            return cls()
        if setting == "dynamic":
            setting = {}
        if not isinstance(setting, Mapping):
            return cls(float(positive('loss_scale, unless "dynamic" or a dict,', setting)))
        values = {"initial": 65536.0, "window": 1000, "hysteresis": 2, "minimum": 1.0}
        for key, value in setting.items():
            if key not in values:
                raise ConfigError(f"loss_scale has no setting {key!r}, only {', '.join(values)}")
            values[key] = positive(f"loss_scale[{key!r}]", value)
        return cls(
            float(values.pop("initial")),
            True,
            values["window"],
            values["hysteresis"],
            values["minimum"],
        )

    def state(self) -> dict[str, float]:
        return {"scale": self.scale, "clean_steps": self.clean_steps, "overflows": self.overflows}

    def loaded(self, state: Any) -> "LossScale":
        """A copy that goes on from `state`. A fixed scale is a setting, and stays."""
        if state is None or not self.dynamic:
            return self
        try:
            counts = int(state["clean_steps"]), int(state["overflows"])
            scale = positive("the saved loss scale", state["scale"])
        except (KeyError, TypeError) as error:
            raise ConfigError(f"the saved loss scale is damaged: {state!r}") from error
        return replace(self, scale=scale, clean_steps=counts[0], overflows=counts[1])

    def update(self, overflow: bool) -> None:
        if not self.dynamic:
            return
        if not overflow:
            self.clean_steps += 1
            self.overflows *= not self.consecutive
            if self.clean_steps >= self.window:
                self.scale = min(self.scale * 2, 2.0**120)
                self.clean_steps = self.overflows = 0
            return
        self.clean_steps = -self.grace
        self.overflows += 1
        if self.overflows < self.hysteresis:
            return
        if self.scale <= self.minimum:
            raise Error(
                f"gradients still overflow at the lowest loss scale, {self.scale:g}: the model has "
                "diverged, or its activations do not fit in float16. The step was skipped."
            )
        self.scale = max(self.scale / 2, self.minimum)
