"""DeepSpeed's entry point."""

import contextlib
import contextvars
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from .._config import rules
from .._config.config import Config
from .._errors import ConfigError
from .._tensors import shards
from . import launch, optimizers
from .collectives import together
from .engine import Engine
from .placement import Placement
from .state import EngineState
from .stepper import Stepper


class Owner:
    """What drives an engine's training loop. This one is a script that keeps its own position."""

    def adjust(self, config: Any, has_optimizer: bool) -> Any:
        """Returns the config to use in the place of the one given."""
        return config

    def checkpoint(self, config: Config) -> Any:
        """The folder to resume from, in the place of the config's."""
        return None

    def capture(self) -> object:
        """What a named job keeps for the owner with each step."""
        return None

    def take_up(self, engine: Engine, kept: Any) -> None:
        """Gets that back, or None if no live job was resumed."""


_owner = contextvars.ContextVar[Owner | None]("owner", default=None)


@contextlib.contextmanager
def owned_by(owner: Owner) -> Iterator[None]:
    """For the calls of initialize() in the block."""
    token = _owner.set(owner)
    try:
        yield
    finally:
        _owner.reset(token)


class _Loader(DataLoader[Any]):
    """Shuffles anew in each epoch."""

    _epoch = 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if isinstance(self.sampler, DistributedSampler):
            if self.sampler.epoch == max(self._epoch - 1, 0):  # Else the script sets it.
                self.sampler.set_epoch(self._epoch)
            self._epoch += 1
        yield from super().__iter__()


def _loader(data: Any, collate: Any, engine: EngineState) -> DataLoader[Any]:
    ranks = engine.placement.groups.data
    sampler: DistributedSampler[Any] | None = None
    if not isinstance(data, IterableDataset):
        sampler = DistributedSampler(data, ranks.size(), ranks.rank())
    loader = _Loader(
        data,
        engine.accumulation.micro_batch,
        sampler=sampler,
        collate_fn=collate,
        drop_last=engine.config["dataloader_drop_last"],
        pin_memory=engine.placement.device.type == "cuda",
    )
    loader.data_sampler = sampler
    return loader


def _config_of(args: Any, config: Any, config_params: Any) -> Any:
    in_args = getattr(args, "deepspeed_config", None) or None
    given = [each for each in (config, config_params, in_args) if each is not None]
    if len(given) != 1:
        raise ConfigError(
            f"initialize() has {len(given)} configs: give either config= or args.deepspeed_config"
        )
    return given[0]


def scheduler_of(config: Config, optimizer: torch.optim.Optimizer) -> Any:
    try:
        return config.scheduler(optimizer, **config.section("scheduler.params."))
    except ConfigError:
        raise
    except (TypeError, ValueError, KeyError) as error:
        raise ConfigError(f"scheduler.params: {error}") from error


def _scheduler(given: Any, config: Config, optimizer: torch.optim.Optimizer | None) -> Any:
    if optimizer is None:
        return None
    if given is None:
        return scheduler_of(config, optimizer) if config.scheduler else None
    if not hasattr(given, "step"):
        return given(optimizer)
    if hasattr(given, "optimizer"):
        given.optimizer = optimizer
    return given


def _state_of(
    model: torch.nn.Module,
    settings: Config,
    optimizer: Any,
    model_parameters: Iterable[Any] | None,
    lr_scheduler: Any,
    mpu: Any,
    weights: str | os.PathLike[str] | None,
) -> EngineState:
    rank_groups = launch.RankGroups.of(mpu)
    passes = rules.batch_sizes(settings, rank_groups.data.size())[1]

    # Whatever can be refused is, before the model is changed.
    shards.reshard(model)
    params = list(model.parameters() if model_parameters is None else model_parameters)
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        optimizer = optimizer(params) if callable(optimizer) else optimizer
    spec = None if optimizer is None else optimizers.from_caller(optimizer)
    if spec is None and settings.optimizer:
        spec = optimizers.from_config(settings, optimizers.groups_of(params))
    if spec:
        rules.sigterm_folder(settings)
        settings.need_filled("gradient_clipping")
        if lr_scheduler is None:
            settings.section("scheduler.params.")
        if not any(p.requires_grad for group in spec.groups for p in group["params"]) and not mpu:
            raise ConfigError("the optimizer has no trainable parameter")

    device = launch.own_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    placement = Placement(model, settings, rank_groups, device, weights)
    ours = optimizers.build(spec, settings, placement, passes > 1) if spec else None
    return EngineState(placement, settings, ours, _scheduler(lr_scheduler, settings, ours))


def initialize(
    args: Any = None,
    model: torch.nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
    *,
    weights: str | os.PathLike[str] | None = None,
) -> tuple[Engine, Any, Any, Any]:
    """As `deepspeed.initialize`: returns the engine, its optimizer, a loader and the scheduler.

    Args:
        weights: a folder of safetensors files to fill the model from, which may then be on the
            meta device. At stage 3 each rank reads only its own rows.
    """
    del dist_init_required
    # The ranks join first, so that all hear of whatever one of them refuses.
    launch.init_distributed(distributed_port=distributed_port)

    def make() -> tuple[Engine, Any, Any, Any]:
        if not isinstance(model, torch.nn.Module):
            raise ConfigError("initialize() needs model=, a torch.nn.Module")
        if mesh_param is not None or type(model).__name__ == "PipelineModule":
            raise ConfigError("DeepSpeed's sequence and pipeline parallelism are not supported")
        owner = _owner.get() or Owner()
        given = owner.adjust(_config_of(args, config, config_params), optimizer is not None)
        settings = Config(given).check(quiet=dist.get_rank() > 0)
        folder = owner.checkpoint(settings)
        state = _state_of(model, settings, optimizer, model_parameters, lr_scheduler, mpu, weights)
        stepper = Stepper(state, owner.capture)
        engine = Engine(state, stepper)
        owner.take_up(engine, stepper.start(folder))
        loader = None if training_data is None else _loader(training_data, collate_fn, state)
        stepper.watch_for_sigterm()
        return engine, engine.optimizer, loader, engine.lr_scheduler

    return together(make)
