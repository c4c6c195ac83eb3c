"""Makes the engine's optimizer, from the config or from a caller's."""

import dataclasses
import functools
import logging
import os
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .. import _internals
from .._config import rules
from .._config.config import Config
from .._config.keys import STATE
from .._errors import ConfigError
from .._optim.loss_scale import LossScale
from .._optim.optimizer import Optimizer, core_of
from .._optim.optimizers import SGD, Adagrad, Adam, AdamW, Lion
from .collectives import meet, register, together
from .placement import Placement, nvme_folder
from .trl_hooks import NoHooks

_BY_TYPE = {"adam": Adam, "adamw": AdamW, "sgd": SGD, "adagrad": Adagrad, "lion": Lion}
# By the name of the class that has the step().
_BY_CLASS = {
    **dict.fromkeys(("Adam", "DeepSpeedCPUAdam", "FusedAdam"), Adam),
    **dict.fromkeys(("Adagrad", "DeepSpeedCPUAdagrad"), Adagrad),
    **dict.fromkeys(("Lion", "DeepSpeedCPULion", "FusedLion"), Lion),
    "AdamW": AdamW,
    "SGD": SGD,
}
_MAKERS = ("torch", "deepspeed", "apex", "lion_pytorch", "offloadd")
_SMALL_STATE_MAKERS = ("bitsandbytes.", "torchao.")
_SMALL_STATE = (
    '. For small state, choose plain AdamW (Trainer\'s optim="adamw_torch"), and put '
    '"offloadd": {"state_format": "compact"} in the config'
)


class Managed(Optimizer):
    """An engine's optimizer. It opens its job only once the engine is whole."""

    _opens_itself = False
    engine_state: Callable[[], Any]  # A weak reference.

    @property
    def overflow(self) -> bool:
        return self._core.record.last.skipped

    @property
    def loss_scale(self) -> float:
        return self._core.record.scale.scale

    cur_scale = loss_scale

    @property
    def parameter_offload(self) -> NoHooks:
        return NoHooks()

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        """As the engine's."""
        self.engine_state().offload_states(*args, **kwargs)

    def reload_states(self, *args: Any, **kwargs: Any) -> None:
        self.engine_state().reload_states(*args, **kwargs)

    @property
    def optimizer(self) -> Any:
        """Under DeepSpeed, the one that ZeRO wraps. Not self: loops that unwrap must end."""
        names = ("param_groups", "defaults", "state", "state_dict")
        return types.SimpleNamespace(**{name: getattr(self, name) for name in names})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps the group objects, which a caller's optimizer and schedulers share."""
        groups = self.param_groups
        super().load_state_dict(state_dict)
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded, param_names=group["param_names"])
        self.param_groups = groups


@functools.cache
def _managed(kind: type) -> Any:
    return type(kind.__name__, (Managed, kind), {"__module__": "offloadd"})


@dataclasses.dataclass
class OptimizerSpec:
    """What is known of the optimizer before the model is cast and sharded."""

    kind: type
    groups: list[dict[str, Any]]
    settings: dict[str, Any]  # For groups that lack them.
    theirs: Any = None  # The caller's optimizer.


def groups_of(params: Iterable[Any]) -> list[dict[str, Any]]:
    """Takes what a torch optimizer takes. Generators are read now, before a model is sharded."""
    items = list(params)
    groups = items if items and isinstance(items[0], Mapping) else [{"params": items}]
    listed = [
        [g["params"]] if isinstance(g["params"], torch.Tensor) else g["params"] for g in groups
    ]
    return [
        {**group, "params": [p[1] if isinstance(p, tuple) else p for p in each]}
        for group, each in zip(groups, listed, strict=True)
    ]


def from_config(config: Config, groups: list[dict[str, Any]]) -> OptimizerSpec:
    settings = config.section("optimizer.params.")
    kind = _BY_TYPE[str(config.optimizer)]
    settings.pop("torch_adam", None)
    if settings.pop("adam_w_mode", False):
        kind = AdamW
    if "betas" in settings:
        settings["betas"] = tuple(settings["betas"])
    return OptimizerSpec(kind, groups, settings)


def from_caller(theirs: Any) -> OptimizerSpec:
    if not isinstance(theirs, torch.optim.Optimizer):
        raise ConfigError(f"optimizer must be a torch optimizer, not {type(theirs).__name__}")
    classes = type(theirs).__mro__
    at = next((i for i, c in enumerate(classes) if c.__name__ in _BY_CLASS), None)
    # torch wraps step() on each class that it sees, so only another function is another step.
    steps = {_unwrapped(vars(c)["step"]) for c in classes[:at] if "step" in vars(c)}
    if (
        at is None
        or classes[at].__module__.partition(".")[0] not in _MAKERS
        or steps - {_unwrapped(classes[at].step)}  # type: ignore[attr-defined]
    ):
        raise ConfigError(
            f"{type(theirs).__module__}.{type(theirs).__name__} has no counterpart here: offloadd "
            "has Adam, AdamW, SGD, Adagrad and Lion"
            + (_SMALL_STATE if type(theirs).__module__.startswith(_SMALL_STATE_MAKERS) else "")
        )
    kind = _BY_CLASS[classes[at].__name__]
    if kind is Adam and getattr(theirs, "adam_w_mode", False):
        kind = AdamW
    if any(group.get("amsgrad") for group in theirs.param_groups):
        raise ConfigError("amsgrad is not supported")
    settings = core_of(theirs).link.settings if isinstance(theirs, Optimizer) else None
    if settings and (settings.name or settings.resume):
        raise ConfigError('name the job in the config\'s "offloadd" section, not in the optimizer')
    return OptimizerSpec(kind, theirs.param_groups, dict(theirs.defaults), theirs)


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.__wrapped__) if hasattr(function, "__wrapped__") else function


def _loss_scale(config: Config) -> LossScale:
    autocast = config["torch_autocast.enabled"] and config["torch_autocast.dtype"] == "float16"
    if not config["fp16.enabled"] and not autocast:
        return LossScale()
    if config["fp16.loss_scale"]:
        return LossScale(config["fp16.loss_scale"])
    hysteresis = config["fp16.hysteresis"]
    return LossScale(
        2.0 ** config["fp16.initial_scale_power"],
        dynamic=True,
        window=config["fp16.loss_scale_window"],
        hysteresis=hysteresis if hysteresis > 0 else float("inf"),
        minimum=config["fp16.min_loss_scale"],
        consecutive=config["fp16.consecutive_hysteresis"],
        clean_steps=-1,
        grace=1,
    )


def _options(spec: OptimizerSpec, config: Config, placement: Placement) -> dict[str, Any]:
    config.need_filled("gradient_clipping")
    wide = config["communication_data_type"] == "float32" and not placement.sharded
    options = {
        "max_grad_norm": max(config["gradient_clipping"], 0),
        "process_group": placement.groups.data,
        "model_parallel_group": placement.groups.model,
        "reduce_dtype": torch.float32 if wide else None,
        "storage": "nvme" if config[STATE + "device"] == "nvme" else "ram",
        "job": config["offloadd.job"],
        "address": config["offloadd.address"],
        "state_format": rules.state_format(config),
        "average_decay": config["offloadd.average_decay"],
    }
    if isinstance(own := spec.theirs, Optimizer):
        if "gradient_clipping" not in config.values and own.max_grad_norm is not None:
            options["max_grad_norm"] = own.max_grad_norm
        if config[STATE + "device"] == "none":
            options["storage"] = core_of(own).link.settings.storage
        settings = core_of(own).link.settings
        options["address"] = options["address"] or settings.address
        if options["state_format"] == "fp32" and "offloadd.state_format" not in config.values:
            options["state_format"] = settings.state_format
        if options["average_decay"] is None:
            options["average_decay"] = settings.average_decay
    return options


def _take_state(theirs: Any) -> dict[str, Any] | None:
    """torch's Adagrad has state before its first step."""
    if isinstance(theirs, Optimizer):
        state = theirs.state_dict() if core_of(theirs).record.last.number else None
        theirs.close()
        return state
    stepped = theirs and any(float(e.get("step", 1)) for e in theirs.state.values() if e)
    return theirs.state_dict() if stepped else None


def build(spec: OptimizerSpec, config: Config, placement: Placement, accumulates: bool) -> Managed:
    """The caller's groups become the new optimizer's, so a scheduler of theirs drives both."""
    meet()
    state = _take_state(spec.theirs)
    names = {id(param): name for name, param in placement.model.named_parameters()}
    for number, group in enumerate(spec.groups):
        group["param_names"] = [
            names.get(id(param), f"group{number}.param{position}")
            for position, param in enumerate(group["params"])
        ]
        for key, value in spec.settings.items():
            group.setdefault(key, value)
    ours: Managed = _managed(spec.kind)(spec.groups, **_options(spec, config, placement))
    register(ours)
    ours.defaults.update(spec.settings)
    core_of(ours).start_from(0, _loss_scale(config))
    folder = together(lambda: nvme_folder(config, STATE))
    core_of(ours).link.configure(
        accumulate=accumulates and not config["offloadd.accumulate_on_device"],
        pageable=not config[STATE + "pin_memory"],
        nvme_dir=os.fsencode(folder) if folder else None,
    )
    if state:
        ours.load_state_dict(state)
    if spec.theirs is not None:
        spec.theirs.state.clear()
        _internals.mark_as_stepped(spec.theirs)  # Or its scheduler would warn.
        if config.optimizer and placement.groups.data.rank() == 0:
            logging.getLogger("offloadd").warning(
                "offloadd: the script's %s is used, and not the config's optimizer",
                type(spec.theirs).__name__,
            )
    return ours
