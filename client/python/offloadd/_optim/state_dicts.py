"""Moving per-parameter state between a job and torch's state dict entries."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._errors import ConfigError
from .._job.algorithms import ADAM, Algorithm
from .._job.job import Job
from .._job.settings import Settings
from .._library import capi
from .._tensors import shards
from . import torch_checkpoint

FORMAT_VERSION = 2  # Version 1 has no "average".

_MOST_UNITS, _NEGLIGIBLE = 253, 1e-15  # As in kernels/state_codec.cc.

Groups = list[dict[str, Any]]

# By the parameter's id: "step", the states and, unless torch made the entry, "master".
Entries = dict[int, Mapping[str, Any]]


def version_for(settings: Settings) -> int:
    """The lowest that will do, so that older releases can read it if they can use it."""
    return 1 if settings.average_decay is None else FORMAT_VERSION


def collect(job: Job, refresh: bool = False) -> Entries:
    """As in torch, a parameter that was never updated has no entry, unless it has an average."""
    states, found = job.settings.states, []
    with job.handle.agreeing(capi.READ):  # One rank alone may lack the memory.
        if refresh:
            job.refresh()
        for binding in job.bindings.values():
            if (steps := job.state.steps(binding.index)) or "average" in states:
                found.append((binding, steps, [job.state.room_for(binding) for _ in states]))
    return {
        id(binding.param): {
            "step": torch.tensor(steps, dtype=_step_dtype(steps), device="cpu"),
            **{s: job.state.read(binding, s, room) for s, room in zip(states, rooms, strict=True)},
        }
        for binding, steps, rooms in found
    }


def _step_dtype(steps: int) -> torch.dtype:
    return torch.float32 if steps <= 1 << 24 else torch.float64


def unpack(
    packed: Any, groups: Groups, name_of: Callable[[Groups, int, int], str], algorithm: Algorithm
) -> tuple[Entries, int]:
    """Checks a state dict against `groups`. Returns its entries and how many steps it has had."""
    if not isinstance(packed, Mapping) or not {"state", "param_groups"} <= packed.keys():
        raise ConfigError('an optimizer\'s state dict has "state" and "param_groups"')
    ours = packed.get("offloadd", {})
    if ours.get("version", 1) > FORMAT_VERSION:
        raise ConfigError(f"the state dict has format {ours['version']}: upgrade offloadd")
    saved = [len(group["params"]) for group in packed["param_groups"]]
    here = [len(group["params"]) for group in groups]
    if saved != here:
        raise ConfigError(f"the state dict has groups of {saved} parameters, not {here}")
    keys = [key for group in packed["param_groups"] for key in group["params"]]
    if keys and isinstance(keys[0], str) and not packed["state"]:
        raise ConfigError(
            "torch.distributed.checkpoint has passed on no state: call its get_state_dict first"
        )
    entries: Entries = {}
    unclaimed = dict(packed["state"])
    for number, group in enumerate(packed["param_groups"]):
        for position, key in enumerate(group["params"]):
            if entry := unclaimed.pop(key, None):
                param = groups[number]["params"][position]
                if algorithm is not ADAM and isinstance(entry, Mapping):
                    if entry.get("momentum_buffer", 0) is None:
                        continue
                    entry = {"step": 1, **entry}  # torch's SGD counts no steps.
                _check_entry(entry, param, name_of(groups, number, position), algorithm)
                if isinstance(key, str):  # torch.distributed.checkpoint uses names.
                    entry = torch_checkpoint.drop_leftovers(entry, algorithm)
                entries[id(param)] = {name: v for name, v in entry.items() if v is not None}
    if unclaimed:
        raise ConfigError(
            f"the state dict has state for {next(iter(unclaimed))!r}, which is in no group"
        )
    _check_count(ours.get("number", 0), "the state dict's step number")
    return entries, max([int(ours.get("number", 0)), *(int(e["step"]) for e in entries.values())])


def _check_entry(entry: object, param: torch.Tensor, name: str, algorithm: Algorithm) -> None:
    if not isinstance(entry, Mapping):
        raise ConfigError(f"the state of {name!r} is not a dict")
    for state in (*algorithm.states, "average"):
        values = entry.get(state)
        if values is None and state in ("master", "average"):
            continue
        if not isinstance(values, torch.Tensor) or not values.is_floating_point() or values.is_meta:
            raise ConfigError(f"the state of {name!r} has no {state}")
        if (values.shape or (1,)) != (param.shape or (1,)) or values.layout != torch.strided:
            raise ConfigError(
                f"the {state} of {name!r} has shape {list(values.shape)}, not {list(param.shape)}"
            )
    _check_count(entry.get("step"), f"the step of {name!r}")


def _check_count(count: Any, what: str) -> None:
    try:
        whole = 0 <= float(count) < 2**53 and float(count).is_integer()
    except (TypeError, ValueError, RuntimeError):
        whole = False
    if not whole:
        raise ConfigError(f"{what} is {count!r}, not a count")


def check_format(entries: Entries, settings: Settings) -> None:
    """The compact format counts exp_avg in a unit that comes from exp_avg_sq."""
    for entry in entries.values() if settings.has_short_master else ():
        exp_avg, exp_avg_sq = shards.local(entry["exp_avg"]), shards.local(entry["exp_avg_sq"])
        bits = exp_avg_sq.bfloat16().float().view(torch.int32)
        unit = ((bits >> 1 & 0x3F800000) + (60 << 23)).view(torch.float32)
        if (exp_avg.abs() > (_MOST_UNITS * unit).clamp(min=_NEGLIGIBLE)).any():
            raise ConfigError(
                'state_format "compact" cannot hold this state dict, in which an exp_avg exceeds '
                '11 times the root of its exp_avg_sq: use "bf16"'
            )


def _warn_of_average(is_averaged: bool, entries: Entries) -> None:
    if any(("average" in entry) != is_averaged for entry in entries.values()):
        lacks = "has no moving average, so that starts again from the weights"
        has = "has a moving average, which is left out since the optimizer has no average_decay"
        logging.getLogger("offloadd").warning(
            "offloadd: the state dict %s", lacks if is_averaged else has
        )


def restore(job: Job, entries: Entries, number: int) -> None:
    """Parameters without an entry start afresh. The job takes no step until its end_writes()."""
    if not (entries or number or job.state.is_whole or job.state.half_written):
        return
    states, was_half_written = job.settings.algorithm.states, job.state.half_written
    is_averaged = job.settings.average_decay is not None
    _warn_of_average(is_averaged, entries)
    # Writing the master sets the average, and exp_avg may be measured by exp_avg_sq.
    order = (*reversed(states), *job.settings.states[len(states) :])
    job.state.begin_writes()
    with job.handle.agreeing(capi.LOAD):
        for key, binding in job.bindings.items():
            entry = entries.get(key, {})
            if job.settings.has_short_master:
                binding.round_to_24_bits()
            if was_half_written or job.state.steps(binding.index):
                zeros = torch.zeros((), device="cpu").expand(binding.spec.shape)
                entry = {**dict.fromkeys(states, zeros), "master": binding.param, **entry}
            elif job.settings.name is not None or is_averaged:
                # The next trainer's weights come from the master, and so does a missing average.
                entry = {"master": binding.param, **entry}
            for state in order:
                if entry.get(state) is not None:
                    job.state.write(binding, state, entry[state])
            job.state.set_steps(binding.index, int(entry.get("step", 0)))
        job.state.set_steps(capi.ALL, number)
    job.state.finish_tensors()
