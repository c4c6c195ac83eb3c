"""The types that `optimizer` and `scheduler` may name, and the keys of their `params`."""

import inspect
from typing import Any

from .keys import Key
from .schedules import SCHEDULES
from .values import anything, betas, choice, flag, number, per_group, whole, word

REQUIRED = inspect.Parameter.empty


def _switched_on(value: object) -> bool:
    return word(value) not in ("false", "0", "no", "")


_LR, _DECAY = Key(number(), 1e-3), Key(number(), 0)
_BETAS = Key(betas, [0.9, 0.999])
_TORCH = {
    "maximize": Key(flag, False),
    **dict.fromkeys(("foreach", "fused", "set_grad_none"), Key(idle="the daemon has one kernel")),
    "fp32_optimizer_states": Key(flag, True, refusal="the state is always fp32"),
    "amsgrad": Key(flag, False, refusal="AMSGrad is not supported"),
}
_ADAM = {
    **_TORCH,
    "lr": _LR,
    "betas": _BETAS,
    "eps": Key(number(), 1e-8),
    "weight_decay": _DECAY,
    "bias_correction": Key(flag, True),
    "adam_w_mode": Key(flag, True),
    "torch_adam": Key(_switched_on, False),
}
OPTIMIZERS = {
    "adam": _ADAM,
    "adamw": {**_ADAM, "adam_w_mode": Key(flag, idle="AdamW's decay is always decoupled")},
    "lion": {**_TORCH, "lr": _LR, "betas": _BETAS, "weight_decay": _DECAY},
    "adagrad": {
        **_TORCH,
        "lr": Key(number(), 1e-2),
        "eps": Key(number(), 1e-10),
        "weight_decay": _DECAY,
        "lr_decay": Key(number(), 0),
        "initial_accumulator_value": Key(number(), 0),
    },
    "sgd": {
        **_TORCH,
        "lr": _LR,
        "momentum": Key(number(0, 1), 0),
        "dampening": Key(number(), 0),
        "weight_decay": _DECAY,
        "nesterov": Key(flag, False),
    },
}
OTHER_OPTIMIZERS = {
    "lamb": "Lamb",
    "onebitadam": "1-bit Adam",
    "zerooneadam": "0/1 Adam",
    "onebitlamb": "1-bit Lamb",
    "muon": "Muon",
}


def scheduler_class(name: str) -> Any:
    """One of DeepSpeed's five or of torch's, or None."""
    for known, kind in SCHEDULES.items():
        if known.lower() == word(name):
            return kind
    from torch.optim import lr_scheduler

    return getattr(lr_scheduler, name) if name in lr_scheduler.__all__ else None


def _parser_of(name: str, annotation: object) -> Any:
    special = {
        "warmup_type": choice("log", "linear"),
        "last_batch_iteration": whole(-1),
        "lr_range_test_step_size": whole(1),
        "cycle_first_step_size": whole(1),
    }
    kinds = {bool: flag, int: whole(), int | None: whole(), float: number()}
    return special.get(name) or kinds.get(annotation, per_group)


def scheduler_keys(kind: type) -> dict[str, Key]:
    ours = kind in SCHEDULES.values()
    return {
        name: Key(_parser_of(name, about.annotation) if ours else anything, about.default)
        for name, about in inspect.signature(kind).parameters.items()
        if name != "optimizer"
    }
