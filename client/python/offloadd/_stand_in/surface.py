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

from .. import _sharding, checkpointing, utils, zero
from .._config.schedules import SCHEDULES
from .._engine import launch
from .._engine.engine import Engine
from .._engine.offloaded_states import OffloadDeviceEnum, OffloadStateTypeEnum
from .._engine.optimizers import Managed
from .._errors import ConfigError
from . import VERSION, helpers, launcher, ops
from .initialize import initialize


def _exports(module: types.ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _named(module: types.ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


# Trainer sets its level, which must not silence offloadd's own warnings.
_LOGGER = {"logger": logging.getLogger("DeepSpeed")}
_ZERO = _exports(zero) | {"ZeroParamStatus": _sharding.ZeroParamStatus}
_COMM = _named(
    dist,
    "ProcessGroup ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce "
    "all_to_all_single barrier broadcast broadcast_object_list destroy_process_group gather "
    "get_global_rank get_rank get_world_size irecv is_available is_initialized isend new_group "
    "recv reduce reduce_scatter reduce_scatter_tensor scatter send",
) | {"get_local_rank": launch.local_rank, "init_distributed": launch.init_distributed}

_OFFERED: dict[str, dict[str, Any]] = {
    "": {
        "__version__": VERSION,
        "version": VERSION,
        "DeepSpeedEngine": Engine,
        "add_config_arguments": launch.add_config_arguments,
        "get_accelerator": helpers.Accelerator,
        "init_distributed": launch.init_distributed,
        "initialize": initialize,
    },
    "accelerator": {"get_accelerator": helpers.Accelerator},
    "checkpoint.utils": _named(helpers, "clone_tensors_for_torch_save"),
    "checkpointing": _exports(checkpointing),
    "comm": _COMM,
    "comm.comm": _COMM,
    "launcher.runner": {
        "DEEPSPEED_ENVIRONMENT_NAME": launcher.ENVIRONMENT_FILE,
        "main": launcher.main,
    },
    "ops.adagrad": _named(ops, "DeepSpeedCPUAdagrad"),
    "ops.adam": _named(ops, "DeepSpeedCPUAdam FusedAdam"),
    "ops.lion": {"DeepSpeedCPULion": ops.DeepSpeedCPULion, "FusedLion": ops.DeepSpeedCPULion},
    "runtime.activation_checkpointing.checkpointing": _exports(checkpointing),
    "runtime.base_optimizer": {"DeepSpeedOptimizer": Managed},
    "runtime.engine": {"DeepSpeedEngine": Engine},
    "runtime.lr_schedules": {"VALID_LR_SCHEDULES": list(SCHEDULES), **SCHEDULES},
    "runtime.utils": _named(helpers, "see_memory_usage"),
    "runtime.zero": _ZERO,
    "runtime.zero.offload_config": {
        "OffloadDeviceEnum": OffloadDeviceEnum,
        "OffloadStateTypeEnum": OffloadStateTypeEnum,
    },
    "runtime.zero.partition_parameters": _ZERO,
    "utils": _exports(utils)
    | _LOGGER
    | _named(helpers, "safe_get_full_fp32_param safe_get_full_optimizer_state"),
    "utils.logging": _LOGGER,
    "zero": _ZERO,
}

_REFUSED = {
    "zero.Init here does not wrap torch's constructors": (  # transformers only swaps it.
        "runtime.zero.partition_parameters.zero_wrapper_for_fp_tensor_constructor",
    ),
    "use the functions of those names in Megatron-Core": (
        "checkpointing.get_cuda_rng_tracker",
        "checkpointing.model_parallel_cuda_manual_seed",
    ),
    "change the weight itself, and the master follows": ("utils.safe_set_full_fp32_param",),
    "offloadd compiles no operators": (
        "ops.op_builder.AsyncIOBuilder",
        "ops.op_builder.CPUAdamBuilder",
        "ops.op_builder.FusedAdamBuilder",
    ),
    "offloadd has no elastic training": ("elasticity.compute_elastic_config",),
    "offloadd has none of DeepSpeed's inner classes to patch or to use": (
        "runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3",
        "runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer",
    ),
    "gradients go to the daemon during the backward pass. Use a parameter's register_hook": (
        "utils.safe_get_full_grad",
    ),
    "use offloadctl export": (
        "utils.zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict",
        "utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint",
        "utils.zero_to_fp32.get_model_state_file",
        "utils.zero_to_fp32.get_optim_files",
        "utils.zero_to_fp32.load_state_dict_from_zero_checkpoint",
    ),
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
        "module_inject.replace_transformer_layer",
        "tp_model_init",
    ),
    "offloadd has no inference engine. Call initialize() without an optimizer": (
        "DeepSpeedTransformerLayer",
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

    def __setattr__(cls, name: str, value: object) -> NoReturn:
        """A patch of such a class would silently have no effect."""
        raise ConfigError(cls.message)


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
