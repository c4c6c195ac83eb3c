"""TrainingArguments that take `deepspeed=` without DeepSpeed."""

import dataclasses
import logging
import os
from typing import Any

import torch
import torch.distributed as dist
import transformers

from .. import _internals
from .._config.config import Config
from .._errors import ConfigError
from .._ranks import launcher
from . import _callers, _loading, _settings

# Hidden from transformers, which would start DeepSpeed, autocast and a GradScaler for them.
_OURS = ("deepspeed", "fp16", "bf16")
_OR_RUN = (
    "Or import nothing from offloadd.hf, keep deepspeed=, and put `python -m offloadd run` before "
    "the command"
)


def _running_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 0


def _announce_ranks() -> None:
    """Accelerate takes a process for alone unless it finds torchrun's variables."""
    if not dist.is_initialized() and launcher.tasks():
        launcher.need_meeting_address()
        launcher.set_torch_variables()
        os.environ.setdefault("MASTER_PORT", "29500")
    elif _running_ranks() > 1:
        tasks = launcher.tasks()
        local_rank = torch.cuda.current_device() if torch.cuda.is_available() else dist.get_rank()
        os.environ.setdefault("LOCAL_RANK", str(tasks.local_rank if tasks else local_rank))
        os.environ.setdefault("RANK", str(dist.get_rank()))
        os.environ.setdefault("WORLD_SIZE", str(dist.get_world_size()))


def _check_reader() -> None:
    """Another Trainer would take these arguments, and train without offloadd."""
    for frame in _callers.trainer_frames():
        trainer = frame.f_locals["self"]
        if frame.f_code.co_name == "__init__" and not hasattr(trainer, "_arguments_class"):
            raise ConfigError(
                f"{type(trainer).__name__} would train without offloadd, since it is not the "
                f"Trainer of offloadd.hf: use that one. {_OR_RUN}"
            )


def _post_init(args: Any, base: Any) -> None:
    if args.fsdp or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() in ("true", "1"):
        raise ConfigError(
            "offloadd.hf takes the place of fsdp= and of Accelerate's DeepSpeed plugin: launch "
            f"with torchrun, and give deepspeed= a config, of stage 3 to shard the model. {_OR_RUN}"
        )
    config = Config(args.deepspeed or {}).check(quiet=True)
    for name in ("fp16", "bf16"):
        # Transformers would move the whole model to the device, and leave it in 16 bits.
        if getattr(args, f"{name}_full_eval") and not getattr(args, name):
            told = "offloadd: %s_full_eval has no effect: evaluation uses the dtype of training"
            logging.getLogger("offloadd").warning(told, name)
        setattr(args, f"{name}_full_eval", False)
    # Otherwise several ranks without GPUs would each train alone.
    args.use_cpu = args.use_cpu or not torch.cuda.is_available()
    _announce_ranks()
    hidden = {name: getattr(args, name) for name in _OURS}
    args.deepspeed, args.fp16, args.bf16 = None, False, False
    try:
        base.__post_init__()
    finally:
        vars(args).update(hidden)
    adopt(args)
    _settings.reconcile(config, args)
    _loading.begin(config, args)


def adopt(args: Any) -> None:
    """Makes stock arguments fit too."""
    if vars(args).get("deepspeed_plugin") or args.fsdp:
        raise ConfigError(
            f"import TrainingArguments from offloadd.hf too, and leave out fsdp=. {_OR_RUN}"
        )
    tasks = launcher.tasks()
    if (_running_ranks() or (tasks.size if tasks else 1)) > args.world_size:
        whose = f" that {tasks.launcher} started" if tasks else ""
        raise ConfigError(
            f"the ranks{whose} would train apart: import TrainingArguments from offloadd.hf"
        )
    launched = getattr(args, "mixed_precision", "no")  # By `accelerate launch`.
    if launched in ("fp16", "bf16") and not args.fp16 and not args.bf16:
        setattr(args, launched, True)
    args.mixed_precision = "no"
    if args.n_gpu > 1:
        logging.getLogger("offloadd").warning(
            "offloadd: one process trains on one GPU: launch with torchrun to use all %d",
            args.n_gpu,
        )
        _internals.set_gpu_count(args, 1)


@dataclasses.dataclass
class TrainingArguments(transformers.TrainingArguments):  # type: ignore[misc]
    """`fp16` and `bf16` cast the weights, as under DeepSpeed; the master stays in fp32."""

    def __post_init__(self) -> None:
        _post_init(self, super())

    def to_dict(self) -> dict[str, Any]:
        """TRL's trainers turn other arguments into their own with this."""
        _check_reader()
        return super().to_dict()  # type: ignore[no-any-return]

    @property
    def deepspeed_plugin(self) -> Any:
        """Every Trainer reads this while it is made."""
        _check_reader()
        return vars(self).get("deepspeed_plugin")

    @deepspeed_plugin.setter
    def deepspeed_plugin(self, plugin: Any) -> None:
        self.__dict__["deepspeed_plugin"] = plugin


@dataclasses.dataclass
class Seq2SeqTrainingArguments(TrainingArguments, transformers.Seq2SeqTrainingArguments):  # type: ignore[misc]
    pass
