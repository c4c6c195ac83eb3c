"""The arguments of DeepSpeed's offload_states()."""

import enum
from collections.abc import Iterable

from .._errors import ConfigError


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(str, enum.Enum):
    """The first two, and the gradients, are always in the daemon."""

    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


def chosen(include: Iterable[object] | None, device: object) -> set[OffloadStateTypeEnum]:
    """It takes DeepSpeed's own enums, and their values as text."""
    place = str(getattr(device, "value", device))
    if place not in ("cpu", "none"):
        raise ConfigError(f'offload_states moves memory only to "cpu", not to {place!r}')
    if include is None:
        return set(OffloadStateTypeEnum) if place == "cpu" else set()
    try:
        listed = [include] if isinstance(include, str) else include
        states = {OffloadStateTypeEnum(getattr(each, "value", each)) for each in listed}
    except ValueError as error:
        names = ", ".join(each.value for each in OffloadStateTypeEnum)
        raise ConfigError(f"offload_states can include only {names}: {error}") from None
    return states if place == "cpu" else set()
