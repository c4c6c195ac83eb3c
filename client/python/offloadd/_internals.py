"""Every private name of torch, transformers and Megatron-Core that this package uses.

A new release of any may change these without notice, so they are kept in one place.
tests/python/test_internals.py checks those whose loss would raise no error. transformers is
optional, so this module does not import it.
"""

import datetime
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d
from torch.utils import _pytree

c10d: Any = _distributed_c10d
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# Tensors.

set_grad = vars(torch._C.TensorBase)["grad"].__set__  # What `tensor.grad = x` dispatches as.
foreach_zero = torch._foreach_zero_


def plainly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls it with no subclass intercepting. An interrupt could skip a `with` block's exit."""
    return torch._C._disabled_torch_function_impl(function, (), args, kwargs)


def version(tensor: torch.Tensor) -> int:
    """A number that grows with each change in place."""
    return tensor._version


def set_data(tensor: torch.Tensor, values: Any) -> None:
    """torch's own `tensor.data = values`, whatever the tensor's class makes of that."""
    plainly(vars(torch._C.TensorBase)["data"].__set__, tensor, values)


def swap_contents(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Gives the object the other's values and device. It keeps its class, attributes and hooks."""
    kind, tensor.__class__ = type(tensor), torch.Tensor
    try:
        hooks, later_hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
        torch._C._swap_tensor_impl(tensor, other)
        if hooks is not None:
            tensor._backward_hooks = hooks
        if later_hooks is not None:
            tensor._post_accumulate_grad_hooks = later_hooks
    finally:
        tensor.__class__ = kind


def has_memory(tensor: torch.Tensor) -> bool:
    """False for sparse tensors, and for those that torch.func has wrapped."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return torch._C._has_storage(tensor) and not is_wrapped


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata  # type: ignore[no-any-return]


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors and storage objects share this memory."""
    return torch._C._storage_Use_Count(storage._cdata)


def forbid_reading(tensor: torch.Tensor, why: str) -> None:
    """Frees its memory. Code that would have read that raises a RuntimeError with this text."""
    forbid = torch._C._set_storage_data_ptr_access_error_msg
    forbid(tensor.untyped_storage()._cdata, why)


def has_cuda_context(index: int) -> bool:
    return torch._C._cuda_hasPrimaryContext(index)


# Autograd.

BACKWARD_FUNCTION = "_engine_run_backward"  # The innermost Python frame of a backward pass.


def backward_id() -> int:
    """The number of the backward pass that this thread is in, or -1."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Runs it at the end of the current backward pass, unless that raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_accumulates() -> bool:
    """False inside torch.autograd.grad(), and inside backward(inputs=...)."""
    return torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call, no-any-return]


def in_torch_func() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def run_last(handle: Any) -> None:
    """Puts a hook behind all that were registered after it."""
    hooks = handle.hooks_dict_ref()
    if hooks and handle.id in hooks and next(reversed(hooks)) != handle.id:
        hooks[handle.id] = hooks.pop(handle.id)


def saved_tensor_hooks_are_free() -> bool:
    """Whether such hooks may be installed here, and would hide no others."""
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return False
    if top := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return top(False) is None
    try:  # Older torch tells only by refusing this.
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False


# Modules and optimizers.

NormWithStatistics = torch.nn.modules.batchnorm._NormBase  # Batch norm and instance norm.


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The table in which `module.weight` is looked up. It includes tied and absent parameters."""
    return module._parameters


def set_own_parameters(module: torch.nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    """The table of its children, without going through __getattr__. Empty before __init__()."""
    return vars(module).get("_modules", {})  # type: ignore[no-any-return]


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    """The names of those that its state dict leaves out."""
    return module._non_persistent_buffers_set


def is_compiled(module: torch.nn.Module) -> bool:
    """By torch.compile, on the module or on its forward()."""
    return module._compiled_call_impl is not None or hasattr(
        module.forward, "_torchdynamo_orig_callable"
    )


def active_ddp() -> object:
    """The DistributedDataParallel whose forward pass is running, as Dynamo looks for it."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


def set_active_ddp(module: Any) -> None:
    torch.nn.parallel.DistributedDataParallel._active_ddp_module = module


def mark_as_stepped(optimizer: Any) -> None:
    """Keeps a scheduler from warning that it was stepped before its optimizer."""
    optimizer._opt_called = True


# Process groups.


def default_group() -> dist.ProcessGroup:
    """Raises if torch.distributed is not running."""
    return dist.distributed_c10d._get_default_group()


def device_types(group: dist.ProcessGroup) -> list[str]:
    """The kinds of device for which the group has a backend."""
    return [device.type for device in group._device_types]


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def store_of(group: dist.ProcessGroup) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def collectives_begun(group: Any) -> int:
    """Raises RuntimeError for a backend that does not count."""
    return group._get_sequence_number_for_group()  # type: ignore[no-any-return]


def broadcast_coalesced(group: dist.ProcessGroup, tensors: list[torch.Tensor], size: int) -> None:
    """From the first rank, in messages of about `size` bytes."""
    _distributed_c10d._broadcast_coalesced(group, tensors, size, 0)


def timeout_of(backend: Any) -> datetime.timedelta | None:
    return getattr(getattr(backend, "options", None), "_timeout", None)


def set_timeout(options: Any, timeout: datetime.timedelta) -> None:
    options._timeout = timeout


def reduce_scatter_of(backend: Any) -> Any:
    return getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base


def all_gather_of(backend: Any) -> Any:
    return getattr(backend, "all_gather_single", None) or backend._allgather_base


def shut_down(backend: Any) -> None:
    (getattr(backend, "shutdown", None) or backend._shutdown)()


# DTensor and FSDP2.

LOCAL_TENSOR = "_local_tensor"


def local_tensor(dtensor: Any) -> torch.Tensor:
    """The DTensor's own memory, whatever a subclass does. to_local() would go through autograd."""
    slot = getattr(sys.modules["torch.distributed.tensor"].DTensor, LOCAL_TENSOR)
    return slot.__get__(dtensor)  # type: ignore[no-any-return]


def set_local_tensor(dtensor: Any, values: torch.Tensor) -> None:
    getattr(sys.modules["torch.distributed.tensor"].DTensor, LOCAL_TENSOR).__set__(dtensor, values)


def is_shard(placement: object) -> bool:
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    return type(placement) in (Shard, _StridedShard)


def _fsdp_groups() -> Iterator[Any]:
    states = sys.modules.get("torch.distributed._composable_state")
    seen = {r() for r in list(states._module_state_mapping.values())} if states else ()
    for state in seen:
        groups = getattr(state, "_fsdp_param_groups", None)
        yield from filter(None, groups or [getattr(state, "_fsdp_param_group", None)])


def fsdp_shards() -> Iterator[tuple[Any, torch.Tensor, torch.Tensor]]:
    """For each parameter of FSDP2: what gathers it by unshard(), itself, and FSDP2's view of it."""
    for group in _fsdp_groups():
        for each in group.fsdp_params:
            yield group, each.sharded_param, each._sharded_param_data


def is_cut_by_fsdp(param: torch.Tensor) -> bool:
    return any(
        sharded is param and hasattr(group.mesh_info, "shard_process_group")
        for group, sharded, _ in fsdp_shards()
    )


def implementations_of(tensors: Iterable[torch.Tensor]) -> set[int]:
    """Of these tensors and of those that they are views of. Each is a user of the storage."""
    return {t._cdata for each in tensors for t in (each, each._base) if t is not None}


def wrap_unflatten_optimizer_state(wrap: Callable[[Any], Any]) -> None:
    module: Any = sys.modules["torch.distributed.checkpoint.state_dict"]
    module._unflatten_optim_state_dict = wrap(module._unflatten_optim_state_dict)


def dtensor_parameter_over(memory: torch.Tensor, stub: torch.Tensor) -> torch.nn.Parameter:
    """Like the DTensor `stub`. from_local() would copy `memory` to the mesh's device."""
    param: Any = torch.nn.Parameter(
        torch.empty_like(stub, device=memory.device), stub.requires_grad
    )
    param._local_tensor = memory
    return param  # type: ignore[no-any-return]


class FsdpGroup:
    """Drives the one parameter group of a module that FSDP2 has sharded and nobody calls.

    torch's own pipeline schedules use post_backward() in the same way.
    """

    def __init__(self, module: Any, context: object) -> None:
        """`context` is that of an earlier group, whose streams this one shares, or None."""
        state = module._get_fsdp_state()
        state._lazy_init()
        self._group = state._fsdp_param_group
        self.context: Any = context or self._group.comm_ctx
        state._comm_ctx = self._group.comm_ctx = self.context

    def take_gathered(self) -> list[torch.Tensor]:
        """After unshard(), takes the memory that reshard() would free under its views."""
        flats = []
        for each in self._group.fsdp_params:
            (flat,), each.all_gather_outputs = each.all_gather_outputs, []
            each._unsharded_param.data = flat.new_zeros(()).expand(flat.shape)
            flats.append(flat)
        return flats

    def reduce(self, gradients: Iterable[torch.Tensor | None]) -> None:
        """Averages them. The hooks of the sharded parameters then get this rank's parts."""
        for each, gradient in zip(self._group.fsdp_params, gradients, strict=True):
            if gradient is not None and hasattr(each._unsharded_param, "grad_dtype"):
                each._unsharded_param.grad_dtype = None
            each._unsharded_param.grad = gradient
        del gradient
        self._group.post_backward()

    def await_reductions(self) -> None:
        """Has the current stream wait for them, and frees their buffers."""
        self._group._wait_for_post_backward()
        self._group.finalize_backward()
        self.context.device_handle.current_stream().wait_stream(self.context.reduce_scatter_stream)
        self.context.reduce_scatter_state = None  # Later versions keep a list.
        getattr(self.context, "reduce_scatter_states", []).clear()


def fsdp_shard_names() -> Iterator[tuple[torch.Size, str]]:
    """The whole shape, and the name in its module, of each parameter that FSDP2 has sharded."""
    for group in _fsdp_groups():
        for shard in group.fsdp_params:
            yield shard._orig_size, shard._module_info.param_name


def is_marked_as_replaced(param: torch.Tensor) -> bool:
    """From torch 2.16 on, FSDP2 marks a parameter that it has replaced by a shard."""
    return hasattr(param, "_fsdp_orig_uid")


# transformers.


# offloadd.hf.Trainer also overrides private methods. The test checks that each of them exists.


def keep_scheduler(trainer: Any) -> None:
    """Keeps Trainer from dropping its scheduler when train() is called again."""
    trainer._created_lr_scheduler = False


def set_train_batch_size(trainer: Any, size: int) -> None:
    trainer._train_batch_size = size


def save_and_evaluate(trainer: Any, epoch_arguments: dict[str, Any]) -> None:
    """Does what the Trainer's `control` asks for."""
    names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
    trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *map(epoch_arguments.get, names))


def output_dir_of(trainer: Any, trial: Any) -> str:
    return trainer._get_output_dir(trial=trial)  # type: ignore[no-any-return]


def save_weights(trainer: Any, folder: str | None, state_dict: dict[str, torch.Tensor]) -> None:
    """Writes what Trainer.save_model does, from the weights given."""
    trainer._save(folder, state_dict)


TRAINING_LOOP_METHOD, EPOCH_METHOD = "_inner_training_loop", "_run_epoch"  # Trainer's.
UPLOAD_METHOD = "_push_from_checkpoint"  # Trainer's, which takes a checkpoint's folder.


def init_weights(model: Any, module: torch.nn.Module) -> None:
    """Gives one module of the model its first values."""
    model._init_weights(module)


def is_loaded(param: torch.Tensor) -> bool:
    """from_pretrained marks a parameter that it has read, before it gives that to its module."""
    return bool(getattr(param, "_is_hf_initialized", False))


def set_gpu_count(training_arguments: Any, count: int) -> None:
    training_arguments._n_gpu = count


# Megatron-Core.


def megatron_param_groups(chunks: list[Any], config: Any, overrides: Any) -> list[dict[str, Any]]:
    """The groups that its own optimizer would have. Collective."""
    return sys.modules["megatron.core.optimizer"]._get_param_groups(chunks, config, overrides)  # type: ignore[no-any-return]
