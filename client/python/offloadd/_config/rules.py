"""What a config's keys mean together."""

import difflib
import os

from .._errors import ConfigError
from . import keys, params
from .keys import BATCH, MICRO, PASSES, STATE, WEIGHTS, ZERO, Key
from .reading import Reading
from .schedules import SCHEDULES
from .values import AUTO, number, word


def batch_sizes(config: Reading, ranks: int) -> tuple[int, int]:
    """The micro-batch, and the passes in a step."""
    total, micro, passes = config[BATCH], config[MICRO], config[PASSES]
    if total is None and micro is None:
        config.need_filled(BATCH, MICRO)
        raise ConfigError(f"the config needs {BATCH} or {MICRO}")
    if passes is None:
        passes = total // micro // ranks if total and micro else 1
    if micro is None:
        micro = total // ranks // passes
    if total is not None and total != micro * passes * ranks:
        raise ConfigError(
            f"{BATCH} is {total}, which is not {MICRO} ({config[MICRO] or 'any'}) times "
            f"{PASSES} ({config[PASSES] or 'any'}) times {ranks} ranks"
        )
    return micro, passes


def bucket_size(config: Reading) -> int:
    asked = int(config[ZERO + "reduce_bucket_size"])
    return min(max(asked, keys.SMALLEST_BUCKET), keys.LARGEST_BUCKET)


def state_format(config: Reading) -> str:
    return "bf16" if config["bf16.bf16_optimizer_states"] else str(config["offloadd.state_format"])


def early_update(config: Reading) -> bool | str:
    setting = config["offloadd.early_update"]
    return "auto" if setting is None else bool(setting)


def sigterm_folder(config: Reading) -> str | None:
    """Where an engine saves on SIGTERM. Trainer has a folder of its own."""
    setting = config["offloadd.save_on_sigterm"]
    folder = config["offloadd.resume"] if setting is True else setting
    if setting and not isinstance(folder, str):
        raise ConfigError("offloadd.save_on_sigterm needs a folder, there or in offloadd.resume")
    return folder or None


def names_device(path: str) -> bool:
    path = os.path.normpath(path)
    return path.startswith("/dev/") and not (path + "/").startswith("/dev/shm/")


def _check_types(config: Reading) -> None:
    offered = "offloadd has Adam, AdamW, SGD, Adagrad and Lion"
    for part, chosen in (("optimizer", config.optimizer), ("scheduler", config.scheduler)):
        name = config.values.get(f"{part}.type")
        if chosen or not (name or config.given.get(part)):
            continue
        if name is None:
            why = "is missing"
        elif part == "optimizer":
            why = (
                f"{params.OTHER_OPTIMIZERS.get(word(name), repr(name))} is not supported: {offered}"
            )
        else:
            near = difflib.get_close_matches(name, SCHEDULES, n=1) or SCHEDULES
            why = f"{name!r} is no schedule of DeepSpeed's or torch's. Try {', '.join(near)}"
        config.say("refused", f"{part}.type", why)
    for path, key in config.keys.items():
        if key.default is params.REQUIRED and path not in config.values:
            config.say("refused", path, "is missing")
    adam = "optimizer.params."
    if config.optimizer in ("adam", "adamw") and config[adam + "torch_adam"]:
        decoupled = config.optimizer == "adamw" or config[adam + "adam_w_mode"]
        config.keys[adam + "weight_decay"] = Key(number(), 0.01 if decoupled else 0)


def _check_precision(config: Reading) -> None:
    chosen = [s for s in ("fp16", "bf16", "torch_autocast") if config[f"{s}.enabled"]]
    if chosen[:2] == ["fp16", "bf16"]:
        config.say("refused", "bf16.enabled", "cannot be true beside fp16.enabled")
    for path in ("fp16.loss_scale_window", "fp16.min_loss_scale"):
        if config["fp16.enabled"] and not config["fp16.loss_scale"] and not config[path]:
            config.say("refused", path, "must be positive for a dynamic loss scale")
    if config.values.get("offloadd.state_format", state_format(config)) != state_format(config):
        config.say("refused", "offloadd.state_format", "differs from bf16.bf16_optimizer_states")
    if config["communication_data_type"] not in (None, "float32"):
        config.say("no effect", "communication_data_type", "ranks reduce in the model's dtype")


def _check_places(config: Reading) -> None:
    stage = config.values.get(ZERO + "stage", 0)
    if config[STATE + "device"] == "none":
        config.say("no effect", STATE + "device", "none, but the state is always in the daemon")
    for path in [p for p in config.values if p.startswith(WEIGHTS) and stage not in (3, AUTO)]:
        config.say("no effect", path, "weights are offloaded only at stage 3")
        del config.values[path]
    for part in (STATE, WEIGHTS):
        path, nvme = config[part + "nvme_path"], config[part + "device"] == "nvme"
        if path and not nvme:
            config.say("no effect", part + "nvme_path", "the device is not nvme")
        elif path and names_device(path):
            config.say("warning", part + "nvme_path", "must be a folder, not a device, to train")
        elif nvme and not path and part == WEIGHTS:
            config.say("refused", part + "nvme_path", "is missing")
    if bucket_size(config) != config[ZERO + "reduce_bucket_size"]:
        bounds = f"{keys.SMALLEST_BUCKET} to {keys.LARGEST_BUCKET}"
        why = f"{bucket_size(config)}, as buckets have {bounds} elements"
        config.say("honoured", ZERO + "reduce_bucket_size", why)


def apply(config: Reading) -> None:
    _check_types(config)
    _check_precision(config)
    _check_places(config)
    total, each = config[BATCH], (config[MICRO] or 1) * (config[PASSES] or 1)
    if total and total % each:
        config.say("refused", BATCH, f"is not a multiple of {MICRO} times {PASSES}, {each}")
    if config["offloadd.resume"] is True and not config["offloadd.job"]:
        config.say("refused", "offloadd.resume", "needs offloadd.job, or a folder in place of true")
