"""The modules and names of the stand-in, as tables: what it offers, and what it refuses and why.

A refused name can be imported, because packages import names that they never use. It raises when
it is called. A name in neither table does not exist, so that `hasattr` gives the right answer.
"""

import importlib.machinery
import importlib.util
import logging
import sys
import types
from typing import Any, NoReturn

import torch.distributed as dist

from .. import _sharding, utils, zero
from .._engine import launch
from .._engine.engine import Engine
from .._engine.initialize import initialize
from .._errors import ConfigError
from . import VERSION


class _Accelerator:
    """Names this rank's device."""

    def device_name(self, device_index: int | None = None) -> str:
        kind = launch.own_device().type
        return kind if device_index is None or kind == "cpu" else f"{kind}:{device_index}"

    def current_device_name(self) -> str:
        return str(launch.own_device())


def _exports(module: types.ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


# Trainer sets its level, which must not silence offloadd's own warnings.
_LOGGER = {"logger": logging.getLogger("DeepSpeed")}

_OFFERED: dict[str, dict[str, Any]] = {
    "": {
        "__version__": VERSION,
        "DeepSpeedEngine": Engine,
        "add_config_arguments": launch.add_config_arguments,
        "get_accelerator": _Accelerator,
        "init_distributed": launch.init_distributed,
        "initialize": initialize,
    },
    "accelerator": {"get_accelerator": _Accelerator},
    "comm": {
        "barrier": dist.barrier,
        "get_local_rank": launch.local_rank,
        "get_rank": dist.get_rank,
        "get_world_size": dist.get_world_size,
        "init_distributed": launch.init_distributed,
        "is_initialized": dist.is_initialized,
    },
    "launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": ".deepspeed_env"},
    "runtime.engine": {"DeepSpeedEngine": Engine},
    "runtime.zero.partition_parameters": {
        **_exports(zero),
        "ZeroParamStatus": _sharding.ZeroParamStatus,
    },
    "utils": _exports(utils) | _LOGGER,
    "utils.logging": _LOGGER,
    "zero": {**_exports(zero), "ZeroParamStatus": _sharding.ZeroParamStatus},
}

_OWN_TRAINER = (
    "the stock Trainer and Accelerate's DeepSpeed plugin cannot train on offloadd. Import Trainer "
    "and TrainingArguments from offloadd.hf, or call deepspeed.initialize() with a torch optimizer"
)
_REFUSED = {
    _OWN_TRAINER: (
        "checkpoint.utils.clone_tensors_for_torch_save",
        "ops.adagrad.DeepSpeedCPUAdagrad",
        "ops.adam.DeepSpeedCPUAdam",
        "ops.adam.FusedAdam",
        "ops.lion.DeepSpeedCPULion",
        "runtime.lr_schedules.VALID_LR_SCHEDULES",
    ),
    "zero.Init here does not wrap torch's constructors": (  # transformers only swaps it.
        "runtime.zero.partition_parameters.zero_wrapper_for_fp_tensor_constructor",
    ),
    "use torchrun": ("launcher.runner.main",),
    "use torch.utils.checkpoint": (
        "checkpointing.checkpoint",
        "checkpointing.configure",
        "checkpointing.non_reentrant_checkpoint",
    ),
    "call optimizer.read(param, state)": (
        "utils.safe_get_full_fp32_param",
        "utils.safe_get_full_optimizer_state",
    ),
    "gradients go to the daemon during the backward pass. Use a parameter's register_hook": (
        "utils.safe_get_full_grad",
    ),
    "use offloadctl export": ("utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint",),
    "offloadd has no pipeline parallelism": (
        "PipelineModule",
        "pipe.LayerSpec",
        "pipe.PipelineModule",
        "pipe.TiedLayerSpec",
    ),
    "offloadd has no expert parallelism, which transformers' MoE models do not need": (
        "moe.layer.MoE",
    ),
    "offloadd has no tensor or sequence parallelism": (
        "runtime.sequence_parallel.ulysses_sp.UlyssesSPAttentionHF",
        "runtime.sequence_parallel.ulysses_sp.UlyssesSPDataLoaderAdapter",
        "tp_model_init",
    ),
    "offloadd has no inference engine. Call initialize() without an optimizer": (
        "InferenceEngine",
        "init_inference",
    ),
}


class _Refusal(type):
    """A refused name is a class, so that isinstance() and subclassing work until it is used."""

    message: str

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise ConfigError(cls.message)

    __contains__ = __call__


def _module(root: types.ModuleType, path: str) -> types.ModuleType:
    """Makes `root.path` and its parents, where they do not exist."""
    module = root
    for part in filter(None, path.split(".")):
        name = f"{module.__name__}.{part}"
        if part not in vars(module):
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            setattr(module, part, sys.modules[name])
        module = getattr(module, part)
    return module


def fill(root: types.ModuleType) -> None:
    """Gives the `deepspeed` package its names and submodules."""
    for path, names in _OFFERED.items():
        vars(_module(root, path)).update(names)
    for reason, paths in _REFUSED.items():
        for path in paths:
            parent, _, name = path.rpartition(".")
            message = f"offloadd stands in for DeepSpeed, and lacks deepspeed.{path}: {reason}"
            setattr(_module(root, parent), name, _Refusal(name, (), {"message": message}))
