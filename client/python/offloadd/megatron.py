"""An optimizer for Megatron-Core whose state lives in the daemon. docs/meshes.md describes it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.optimizer import (
    get_param_id_to_sharded_param_map,
    optim_state_to_sharding_state,
)
from megatron.core.optimizer.optimizer import MegatronOptimizer

from . import _internals
from ._errors import ConfigError
from ._job.job import Job
from ._optim import optimizers
from ._optim.core import params_of
from ._optim.gradients import HeldGradients
from ._optim.optimizer import Optimizer, core_of
from ._tensors.parts import Part

__all__ = ["get_megatron_optimizer"]

_SPLIT_LAYERS: Any = (
    tensor_parallel.ColumnParallelLinear,
    tensor_parallel.RowParallelLinear,
    tensor_parallel.VocabParallelEmbedding,
)
# Settings of the optimizer's config, or of the model's DistributedDataParallel.
_REFUSED = {
    "use_distributed_optimizer": "offloadd splits the state between the data-parallel ranks itself",
    "optimizer_cpu_offload": "offloadd takes its place",
    "use_precision_aware_optimizer": "give state_format= for smaller state",
    "use_megatron_fsdp": "its gradients are not in main_grad",
    "overlap_param_gather": "offloadd gathers the weights itself",
}


def _gradient_of(param: Any) -> torch.Tensor | None:
    return getattr(param, "main_grad", param.grad)  # type: ignore[no-any-return]


class _MainGradients(HeldGradients):
    def begin_step(self) -> Callable[[Job], None]:
        def send(job: Job) -> None:
            for binding in reversed(job.bindings.values()):
                if (grad := _gradient_of(binding.param)) is not None:
                    job.send(binding, grad)

        return send


def _mark_split_weights(model: torch.nn.Module) -> None:
    """These layers mark them only when they initialize them."""
    for layer in model.modules():
        if isinstance(layer, _SPLIT_LAYERS) and layer.weight is not None:
            layer.weight.tensor_model_parallel = True


def _part_of(param: torch.Tensor) -> Part:
    """The whole tensor is taken to be a stack of the different shards in a pipeline stage."""
    is_expert, groups = not getattr(param, "allreduce", True), []
    if getattr(param, "tensor_model_parallel", False):
        groups.append(
            parallel_state.get_expert_tensor_parallel_group()
            if is_expert
            else parallel_state.get_tensor_model_parallel_group()
        )
    if is_expert:
        groups.append(parallel_state.get_expert_model_parallel_group())
    index, count = 0, 1
    for group in groups:
        index, count = index + count * group.rank(), count * group.size()
    if count == 1:
        return Part.whole(param.shape)
    return Part.of_rows(torch.Size([count, *param.shape]), index, 1)


def _loss_scale_of(config: Any) -> Any:
    if config.loss_scale or not config.fp16:
        return config.loss_scale or None
    return {
        "initial": config.initial_loss_scale,
        "minimum": config.min_loss_scale,
        "window": config.loss_scale_window,
        "hysteresis": config.hysteresis,
    }


def _kind_of(config: Any) -> Callable[..., Optimizer]:
    if config.optimizer == "sgd":
        return functools.partial(optimizers.SGD, momentum=config.sgd_momentum)
    if config.optimizer != "adam":
        raise ConfigError(f'optimizer must be "adam" or "sgd", not {config.optimizer!r}')
    kind = optimizers.AdamW if config.decoupled_weight_decay else optimizers.Adam
    return functools.partial(
        kind, betas=(config.adam_beta1, config.adam_beta2), eps=config.adam_eps
    )


def get_megatron_optimizer(
    config: Any,
    model_chunks: Sequence[Any],
    config_overrides: Any = None,
    use_gloo_process_groups: bool = True,
    pg_collection: object = None,
    dump_param_to_param_group_map: str | None = None,
    **options: Any,
) -> MegatronOptimizer:
    """Takes the place of Megatron-Core's function of this name. Collective.

    `options` go to offloadd's optimizer, such as `storage`, `state_format`, `job` and `resume`.
    """
    del use_gloo_process_groups
    if pg_collection is not None or dump_param_to_param_group_map is not None:
        raise ConfigError(
            "leave out pg_collection and dump_param_to_param_group_map: offloadd takes its ranks "
            "from parallel_state, and writes no such map"
        )
    for source in (config, *(getattr(chunk, "ddp_config", None) for chunk in model_chunks)):
        for name, why in _REFUSED.items():
            if getattr(source, name, False):
                raise ConfigError(f"turn {name} off, since {why}")
    model = torch.nn.ModuleList(model_chunks)
    names = {id(param): name for name, param in model.named_parameters()}
    groups = _internals.megatron_param_groups(list(model_chunks), config, config_overrides)
    params = [param for group in groups for param in group["params"]]
    _mark_split_weights(model)
    for param in params:
        param.offloadd_part = _part_of(param)
    for group in groups:
        group["param_names"] = [names[id(param)] for param in group["params"]]
    is_wide = any(getattr(param, "main_grad", param).dtype != param.dtype for param in params)
    stages = parallel_state.get_pipeline_model_parallel_group()
    inner = _kind_of(config)(
        groups,
        lr=config.lr,
        weight_decay=config.weight_decay,
        max_grad_norm=config.clip_grad or None,
        loss_scale=_loss_scale_of(config),
        process_group=parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True),
        model_parallel_group=stages if stages.size() > 1 else None,
        reduce_dtype=torch.float32 if is_wide else None,
        **options,
    )
    core = core_of(inner)

    def follow_model() -> None:
        core.link.refit(inner.param_groups, model, overlapped=model)
        core.gradients = _MainGradients(functools.partial(params_of, inner))
        core.job()

    core.calls.run(follow_model)
    return _Optimizer(inner, config)


class _Optimizer(MegatronOptimizer):  # type: ignore[misc]
    """`optimizer` is offloadd's own, with its save(), read() and last_step."""

    is_stub_optimizer = False
    optimizer: Optimizer

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def get_loss_scale(self) -> torch.Tensor:
        device = next((param.device for param in params_of(self.optimizer)), None)
        return self.optimizer.scale(torch.ones(1, device=device))

    def reload_model_params(self, state_dict: object = None) -> None:
        """The master follows any change to the weights by itself."""
        if state_dict is not None:
            raise ConfigError("load the state dict into the model, and the master will follow")

    def prepare_grads(self) -> bool:
        """An overflow shows only in the step."""
        return False

    def step_with_ready_grads(self) -> bool:
        """It also unscales and clips."""
        self.optimizer.step()
        return not self.optimizer.last_step.skipped

    def step(self) -> tuple[bool, float | None, int | None]:
        if not self.step_with_ready_grads():
            return False, None, None
        zeros = self.count_zeros() if self.config.log_num_zeros_in_grad else None
        return True, self.optimizer.last_step.grad_norm, zeros

    def count_zeros(self) -> int:
        job = core_of(self.optimizer).link.job
        zeros = torch.zeros(1, dtype=torch.int64, device=job.handle.device if job else None)
        for binding in job.bindings.values() if job else ():
            grad = _gradient_of(binding.param)
            if grad is not None and not getattr(binding.param, "shared", False):
                zeros += (binding.own(grad) == 0).sum()
        dist.all_reduce(zeros)
        return int(zeros)

    def state_dict(self) -> dict[str, Any]:
        """Of this rank's shards."""
        packed = self.optimizer.state_dict()
        for group in packed["param_groups"]:  # A checkpoint keeps only the first rank's groups.
            del group["param_names"]
        return packed

    def sharded_state_dict(
        self, model_sharded_state_dict: Any, is_loading: bool = False, metadata: object = None
    ) -> dict[str, Any]:
        packed, params = self.state_dict(), params_of(self.optimizer)
        step = self._extract_common_per_param_step(packed)
        for index, param in enumerate(params) if is_loading or not packed["state"] else ():
            states = core_of(self.optimizer).link.settings.states
            packed["state"][index] = {
                state: param.detach().to("cpu", torch.float32, copy=True)
                if state in ("master", "average")
                else torch.zeros(param.shape, device="cpu")
                for state in states
            }
        shards = get_param_id_to_sharded_param_map(model_sharded_state_dict, params)
        optim_state_to_sharding_state(packed, shards, exclude_keys=("step",))
        packed["state"]["common_step"] = 0 if step is None else int(step)
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(state_dict["state"])
        if (step := state.pop("common_step", None)) is not None:
            state = {index: {**entry, "step": step} for index, entry in state.items()}
        own = self.optimizer.param_groups
        groups = self._filter_and_reorder_param_groups(own, state_dict["param_groups"])
        self.optimizer.load_state_dict({**state_dict, "state": state, "param_groups": groups})
