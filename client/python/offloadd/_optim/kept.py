"""What an optimizer keeps beside its tensors, with a step or in a checkpoint."""

import ctypes
import json
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import ConfigError
from .._job.algorithms import Algorithm
from .._library import capi
from .loss_scale import LossScale
from .state_dicts import Groups

FORMAT_VERSION = 1


def path_of(folder: object, what: str) -> bytes:
    if not isinstance(folder, (str, bytes, os.PathLike)) or not os.fspath(folder):
        raise ConfigError(f"{what} must be a folder's path, not {folder!r}")
    if b"\0" in (path := os.fsencode(folder)):
        raise ConfigError(f"{what} holds a NUL character")
    return path if os.path.isabs(path) else os.path.join(os.getcwdb(), path)


def _is_plain(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return all(_is_plain(item) for item in value)
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return value is None or isinstance(value, (numbers.Real, str))


def _number(value: Any) -> object:
    """For tensors, and numpy's scalars."""
    return value.item() if hasattr(value, "item") else float(value)


def notes_of(
    groups: Groups, scale: LossScale, stepping: bool, started_from: Mapping[str, int]
) -> bytes:
    """`stepping`: the scale is from before a step, whose outcome must still be applied to it."""
    plain = [
        {k: v for k, v in group.items() if k not in ("params", "param_names") and _is_plain(v)}
        for group in groups
    ]
    notes = {"python": FORMAT_VERSION, "groups": plain, "stepping": stepping}
    if started_from:
        notes["started_from"] = started_from
    if scale.dynamic:
        notes["loss_scale"] = scale.state()
    return json.dumps(notes, default=_number, skipkeys=True).encode()


def _parse(notes: bytes | None) -> Mapping[str, Any]:
    """A C program's notes are its own affair."""
    try:
        parsed = json.loads(notes or b"{}")
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) and "python" in parsed else {}


@dataclass(frozen=True)
class Kept:
    groups: Groups
    loss_scale: Mapping[str, float] | None
    stepping: bool
    extra: bytes | None
    started_from: Mapping[str, int]

    @classmethod
    def of(cls, settings: capi.StepOptions, algorithm: Algorithm) -> "Kept":
        notes = _parse(settings.notes)
        groups = [algorithm.decode(group) for group in settings.groups[: settings.group_count]]
        for group, noted in zip(groups, notes.get("groups", ()), strict=False):
            group.update(noted)
        extra = ctypes.string_at(settings.extra, settings.extra_bytes) or None
        return cls(
            groups,
            notes.get("loss_scale"),
            notes.get("stepping", False),
            extra,
            notes.get("started_from", {}),
        )

    def apply_to(self, groups: Groups) -> None:
        for group, saved in zip(groups, self.groups, strict=False):
            for key, value in saved.items():
                if isinstance(group.get(key), torch.Tensor):
                    group[key].fill_(value)
                else:
                    group[key] = tuple(value) if isinstance(group.get(key), tuple) else value
