"""DeepSpeed's five learning rate schedules, by its names for them and for their arguments.

A schedule advances after each applied step, so step n uses `last_batch_iteration` n - 2.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import ConfigError

PerGroup = float | Sequence[float]


class Schedule:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.last_batch_iteration = -1

    def _each(self, name: str, value: PerGroup) -> list[float]:
        groups = len(self.optimizer.param_groups)
        if not isinstance(value, Sequence):
            return [value] * groups
        if len(value) != groups:
            raise ConfigError(
                f"scheduler.params.{name} has {len(value)} values for {groups} groups"
            )
        return list(value)

    def _own_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return self._own_rates()

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration = last_batch_iteration
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            group["lr"] = rate

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if "last_batch_iteration" not in state:
            raise ConfigError(f"the saved scheduler is not a {type(self).__name__}")
        self.step(state["last_batch_iteration"])


def _warmth(k: int, steps: int, kind: str) -> float:
    if k < 0 or k >= steps:
        return float(k >= 0)
    return math.log(k + 1) / math.log(steps) if kind == "log" else k / steps


class WarmupLR(Schedule):
    def __init__(
        self,
        optimizer: Any,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer)
        self._lows = self._each("warmup_min_lr", warmup_min_lr)
        highs = self._own_rates() if warmup_max_lr is None else warmup_max_lr
        self._highs = self._each("warmup_max_lr", highs)
        self._warmup, self._kind = max(2, warmup_num_steps), warmup_type
        self.step(last_batch_iteration)

    def _height(self, k: int) -> float:
        return _warmth(k, self._warmup, self._kind)

    def get_lr(self) -> list[float]:
        height = self._height(self.last_batch_iteration)
        return [lo + (hi - lo) * height for lo, hi in zip(self._lows, self._highs, strict=True)]


class WarmupDecayLR(WarmupLR):
    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._total = total_num_steps
        rates = (warmup_min_lr, warmup_max_lr)
        super().__init__(optimizer, *rates, warmup_num_steps, warmup_type, last_batch_iteration)

    def _height(self, k: int) -> float:
        if k < self._warmup:
            return super()._height(k)
        return max(0, (self._total - k) / max(1, self._total - self._warmup))


class WarmupCosineLR(WarmupLR):
    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._total, self._first, self._last = total_num_steps, warmup_min_ratio, cos_min_ratio
        super().__init__(optimizer, 0, None, warmup_num_steps, warmup_type, last_batch_iteration)

    def _height(self, k: int) -> float:
        if k < 0:
            return 0
        if k < self._warmup:
            return self._first + (1 - self._first) * super()._height(k)
        along = min(1, (k - self._warmup + 1) / max(1, self._total - self._warmup))
        return max(0, self._last + (1 - self._last) * (1 + math.cos(math.pi * along)) / 2)


class LRRangeTest(Schedule):
    def __init__(
        self,
        optimizer: Any,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer)
        self._lows = self._each("lr_range_test_min_lr", lr_range_test_min_lr)
        self._size, self._rate = lr_range_test_step_size, lr_range_test_step_rate
        self._stairs = lr_range_test_staircase
        self.step(last_batch_iteration)

    def get_lr(self) -> list[float]:
        along = (self.last_batch_iteration + 1) / self._size
        growth = 1 + self._rate * (math.floor(along) if self._stairs else along)
        return [low * growth for low in self._lows]


class OneCycle(Schedule):
    def __init__(
        self,
        optimizer: Any,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer)
        self._lows = self._each("cycle_min_lr", cycle_min_lr)
        self._highs = self._each("cycle_max_lr", cycle_max_lr)
        self._low_moms = self._each("cycle_min_mom", cycle_min_mom)
        self._high_moms = self._each("cycle_max_mom", cycle_max_mom)
        self._up, self._up_stairs = cycle_first_step_size, cycle_first_stair_count
        self._down = self._up if cycle_second_step_size is None else cycle_second_step_size
        stairs = cycle_second_stair_count
        self._down_stairs = self._up_stairs if stairs is None else stairs
        self._decay_size, self._lr_decay = decay_step_size, decay_lr_rate
        self._mom_decay = decay_mom_rate
        self._cycles_momentum = cycle_momentum and "betas" in optimizer.defaults
        self.step(last_batch_iteration)

    def _place(self) -> tuple[float, float]:
        """The height in the cycle, from 0 to 1, and how many decay steps have followed it."""
        at, length = self.last_batch_iteration + 1, self._up + self._down
        if at >= length:
            return 0, (at - length) / self._decay_size if self._decay_size else 0
        rising = at <= self._up
        steps, size = (at, self._up) if rising else (length - at, self._down)
        stairs = self._up_stairs if rising else self._down_stairs
        return (steps * stairs // size / stairs if stairs else steps / size), 0

    def get_lr(self) -> list[float]:
        height, decay = self._place()
        return [
            (low + (high - low) * height) / (1 + self._lr_decay * decay)
            for low, high in zip(self._lows, self._highs, strict=True)
        ]

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        height, decay = self._place()
        groups = self.optimizer.param_groups if self._cycles_momentum else []
        for group, low, high in zip(groups, self._low_moms, self._high_moms, strict=False):
            beta1 = (high - (high - low) * height) * (1 + self._mom_decay * decay)
            group["betas"] = (beta1, group["betas"][1])


SCHEDULES = {
    kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR, LRRangeTest, OneCycle)
}
