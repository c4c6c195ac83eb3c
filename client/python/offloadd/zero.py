"""Building a model that is too large for one rank, and using whole weights, as in `deepspeed.zero`.

See docs/large-models.md.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import _sharding
from ._config.config import Config
from ._config.keys import WEIGHTS
from ._engine import building, launch
from ._engine.placement import dtype_of
from ._errors import ConfigError

__all__ = ["GatheredParameters", "Init", "register_external_parameter"]


class Init(contextlib.ContextDecorator):
    """Shards the parameters of each model that is built, or loaded by from_pretrained, inside it.

    All ranks must build the same models. It starts torch.distributed if that is not running.

    Args:
        module: a model that exists already, which is sharded at once.
        data_parallel_group: the ranks to shard among. By default it is that of `mpu`, or all ranks.
        remote_device: with "cpu" or "nvme", the shards stay in host RAM until initialize().
        config_dict_or_path: a DeepSpeed config, which gives `dtype` and `remote_device` their
            defaults. `config` is its older name.
        enabled: with False, nothing is sharded.
        dtype: what floating parameters are cast to. Without it or a config, they keep their own.

    `mem_efficient_linear`, `pin_memory` and `tensor_overrides` have no effect. The other arguments
    ask for features that offloadd lacks, and are refused.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: dist.ProcessGroup | None = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        zero_param_parallel_group: Any = None,
        zero_quantized_weights: bool = False,
        zero_quantized_nontrainable_weights: bool = False,
        sequence_data_parallel_group: Any = None,
        param_swapper: Any = None,
        tensor_overrides: Any = None,
    ) -> None:
        del mem_efficient_linear, pin_memory, tensor_overrides
        self._target: building.Target | None = None
        self._builders: list[building.Building] = []  # A decorated function may call itself.
        if not enabled:
            return
        _refuse(
            zero_param_parallel_group=zero_param_parallel_group,
            zero_quantized_weights=zero_quantized_weights,
            zero_quantized_nontrainable_weights=zero_quantized_nontrainable_weights,
            sequence_data_parallel_group=sequence_data_parallel_group,
            param_swapper=param_swapper,
        )
        if module is not None and not isinstance(module, nn.Module):
            raise ConfigError(
                f"zero.Init's first argument is a module, not a {type(module).__name__}: give a "
                "config as config_dict_or_path="
            )
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise ConfigError(f"zero.Init's dtype must be a floating torch.dtype, not {dtype!r}")
        given = config if config_dict_or_path is None else config_dict_or_path
        settings = Config({} if given is None else given)
        on_host = _is_host(remote_device or settings[WEIGHTS + "device"])
        launch.init_distributed()
        if data_parallel_group is None and mpu is not None:
            data_parallel_group = mpu.get_data_parallel_group()
        self._target = building.Target(data_parallel_group, dtype or dtype_of(settings), on_host)
        for param in () if module is None else module.parameters():
            self._target.shard(param)

    def __enter__(self) -> "Init":
        if self._target:
            self._builders.append(building.Building(self._target))
            self._builders[-1].start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._target:
            builder = self._builders.pop()
            if kind is None:
                builder.finish()
            else:  # The other ranks may not have got here, so nothing collective is begun.
                builder.stop()


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ConfigError(
                f"zero.Init's {name} is not supported: offloadd has no ZeRO++, sequence "
                "parallelism or swapper of its own. Leave it out"
            )


def _is_host(device: object) -> bool:
    kind = str(getattr(device, "value", device)).partition(":")[0]
    if kind not in ("none", "cpu", "nvme", "cuda"):
        raise ConfigError(f'remote_device must be "cpu", "nvme", "none" or a GPU, not {device!r}')
    return kind in ("cpu", "nvme")


class GatheredParameters(_sharding.GatheredParameters):
    """Inside the block, sharded parameters are whole. All ranks must enter it.

    Args:
        params: one parameter, or any iterable of them. Those that are not sharded are ignored.
        modifier_rank: the rank whose values become every rank's when the block ends.
        fwd_module: has no effect, since a weight is gathered wherever it is used.
        enabled: with False, the block does nothing.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        listed: list[torch.Tensor] = []
        if enabled and params is not None:
            listed = [params] if isinstance(params, torch.Tensor) else list(params)
            building.shard_now(listed)
        super().__init__(listed, modifier_rank, fwd_module, enabled)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Nothing needs to be done: a weight that another module uses is gathered when it does so."""
