"""Brings a config and TrainingArguments into agreement."""

import dataclasses
import logging
import math
from typing import Any

from .._config import rules
from .._config.config import Config
from .._config.keys import BATCH, MICRO, PASSES
from .._config.reading import shown
from .._config.values import AUTO
from .._errors import ConfigError

_OPTIMIZER, _SCHEDULER = "optimizer.params.", "scheduler.params."
# Keys, and the arguments that mean the same.
_PAIRS = {
    MICRO: ("per_device_train_batch_size",),
    PASSES: ("gradient_accumulation_steps",),
    "gradient_clipping": ("max_grad_norm",),
    "fp16.enabled": ("fp16",),
    "bf16.enabled": ("bf16",),
    _OPTIMIZER + "lr": ("learning_rate",),
    _OPTIMIZER + "betas": ("adam_beta1", "adam_beta2"),
    _OPTIMIZER + "eps": ("adam_epsilon",),
    _OPTIMIZER + "weight_decay": ("weight_decay",),
}
_log = logging.getLogger("offloadd")


def _is_default(args: Any, names: tuple[str, ...]) -> bool:
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    return all(getattr(args, name) == defaults[name] for name in names)


def _settle_batch(config: Config, args: Any) -> None:
    """A total in the config decides whichever of its two factors nobody has set."""
    total = config[BATCH]
    for path, other in ((PASSES, MICRO), (MICRO, PASSES)):
        rest = (config[other] or getattr(args, _PAIRS[other][0])) * args.world_size
        if total and config[path] is None and _is_default(args, _PAIRS[path]) and total % rest == 0:
            config.values[path] = total // rest


def reconcile(config: Config, args: Any) -> None:
    """Fills "auto" and absent keys. A value in the config replaces an argument's default."""
    _settle_batch(config, args)
    clashes: list[str] = []
    replaced: list[str] = []
    for path, names in _PAIRS.items():
        if path not in config.keys:
            continue
        ours = [getattr(args, name) or 0 for name in names]
        given = config.values.get(path, AUTO)
        theirs = given if isinstance(given, list) else [given]
        if given == AUTO:
            # A key that `params` lacks has the optimizer's default, unless the argument is set.
            if path in config.values or ".params." not in path or not _is_default(args, names):
                config.values[path] = ours if len(names) > 1 else ours[0]
        elif not all(map(math.isclose, ours, theirs)):
            (replaced if _is_default(args, names) else clashes).append(
                f"{path} is {shown(given)}, but {', '.join(names)} is {shown(ours)[1:-1]}"
            )
            vars(args).update(zip(names, theirs, strict=True))
    if args.fp16 and args.bf16:
        clashes.append("both fp16 and bf16 are asked for")
    if clashes:
        raise ConfigError(
            f'the config and the arguments differ: {"; ".join(clashes)}. Write "auto" in the config'
        )
    if replaced and args.process_index == 0:  # A default may have been given on purpose.
        _log.warning("offloadd: the config wins over these defaults: %s", "; ".join(replaced))
    rules.batch_sizes(config, args.world_size)


def config_of(args: Any, quiet: bool) -> Config:
    config = Config(args.deepspeed or {}).check(quiet=quiet or args.process_index > 0)
    reconcile(config, args)
    return config


def fill_schedule(config: Config, args: Any, steps: int) -> None:
    values = {
        "warmup_min_lr": 0,
        "warmup_max_lr": args.learning_rate,
        "warmup_num_steps": args.get_warmup_steps(steps),
        "total_num_steps": steps,
    }
    arguments = {"warmup_num_steps": "warmup_steps", "total_num_steps": "max_steps"}
    for name, value in values.items():
        path = _SCHEDULER + name
        section = config.given["scheduler"].get("params") or {}
        if config.values.get(path) == AUTO or str(section.get(name)).lower() == AUTO:
            config.values[path] = value
        argument, given = arguments.get(name), config.values.get(path, value)
        if argument and given != value and not _is_default(args, (argument,)):
            raise ConfigError(
                f"the config and the arguments differ: {path} is {given}, but {argument} gives "
                f'{value}. Write "auto" in the config'
            )


def tell_winners(config: Config, args: Any, own_optimizer: bool, own_scheduler: bool) -> None:
    if args.process_index > 0:
        return
    optim = args.optim.value
    if config.optimizer and not own_optimizer and not optim.startswith(config.optimizer + "_torch"):
        level = logging.INFO if _is_default(args, ("optim",)) else logging.WARNING
        same = config.optimizer == "adam" and config[_OPTIMIZER + "adam_w_mode"]
        level = level if same or config.optimizer == "adamw" else logging.WARNING
        told = "offloadd: the config's optimizer, %s, is used, and not the arguments' optim=%r"
        _log.log(level, told, config["optimizer.type"], optim)
    if optim.endswith(("8bit", "4bit")) and rules.state_format(config) == "fp32":
        told = "offloadd: optim=%r keeps fp32 state here. For small state, put %s in the config"
        _log.warning(told, optim, '"offloadd": {"state_format": "compact"}')
    if config.scheduler and own_scheduler:
        _log.warning("offloadd: the script's scheduler is used, and not the config's")
    elif config.scheduler and not _is_default(args, ("lr_scheduler_type",)):
        told = "offloadd: the config's scheduler, %s, is used, and not lr_scheduler_type=%r"
        _log.warning(told, config["scheduler.type"], args.lr_scheduler_type.value)
    peak = config.values.get(_SCHEDULER + "warmup_max_lr")
    if isinstance(peak, float) and not math.isclose(peak, args.learning_rate):
        told = "offloadd: the config's warmup_max_lr, %g, is used, and not learning_rate=%g"
        _log.warning(told, peak, args.learning_rate)
