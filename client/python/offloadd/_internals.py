"""Every private name of torch and transformers that this package uses.

A new release of either may change these without notice, so they are kept in one place.
tests/python/test_internals.py checks each against the installed versions: a name that is added here
needs a line there. transformers is optional, so import it only inside a function.
"""

import datetime
import sys
from collections.abc import Callable, Iterator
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


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata  # type: ignore[no-any-return]


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors and storage objects share this memory."""
    return torch._C._storage_Use_Count(storage._cdata)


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


# Modules and optimizers.


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The table in which `module.weight` is looked up. It includes tied and absent parameters."""
    return module._parameters


def set_own_parameters(module: torch.nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    """The table of its children, without going through __getattr__. Empty before __init__()."""
    return vars(module).get("_modules", {})  # type: ignore[no-any-return]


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


def local_tensor(dtensor: Any) -> torch.Tensor:
    """The DTensor's own memory. to_local() would go through autograd."""
    return dtensor._local_tensor  # type: ignore[no-any-return]


def fsdp_shard_names() -> Iterator[tuple[torch.Size, str]]:
    """The whole shape, and the name in its module, of each parameter that FSDP2 has sharded."""
    states = sys.modules.get("torch.distributed._composable_state")
    for reference in list(states._module_state_mapping.values()) if states else ():
        group = getattr(reference(), "_fsdp_param_group", None)
        for shard in group.fsdp_params if group else ():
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


def output_dir_of(trainer: Any, trial: Any) -> str:
    return trainer._get_output_dir(trial=trial)  # type: ignore[no-any-return]


def save_weights(trainer: Any, folder: str | None, state_dict: dict[str, torch.Tensor]) -> None:
    """Writes what Trainer.save_model does, from the weights given."""
    trainer._save(folder, state_dict)


UPLOAD_METHOD = "_push_from_checkpoint"  # Trainer's, which takes a checkpoint's folder.


def set_gpu_count(training_arguments: Any, count: int) -> None:
    training_arguments._n_gpu = count
