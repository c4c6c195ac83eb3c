"""The small functions of the stand-in that offloadd has under no other name."""

import logging
from typing import Any

import torch

from .. import _internals
from .._engine import collectives, launch
from .._optim.core import params_of


class Accelerator:
    """This rank's device. What is not here is looked up in torch.cuda or torch.cpu."""

    def device_name(self, device_index: int | None = None) -> str:
        kind = launch.own_device().type
        return kind if device_index is None or kind == "cpu" else f"{kind}:{device_index}"

    def current_device_name(self) -> str:
        return str(launch.own_device())

    def communication_backend_name(self) -> str:
        return "nccl" if torch.cuda.is_available() else "gloo"

    def is_bf16_supported(self) -> bool:
        return not torch.cuda.is_available() or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda if torch.cuda.is_available() else torch.cpu, name)


def clone_tensors_for_torch_save(item: Any, device: Any = "cpu") -> Any:
    """Gives each tensor memory of its own there. Tied weights stay tied."""
    copies: dict[object, torch.Tensor] = {}

    def clone(tensor: torch.Tensor) -> torch.Tensor:
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in copies:
            copies[key] = tensor.detach().to(device, copy=True)
        return copies[key]

    return _internals.tree_map_only(torch.Tensor, clone, item)


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    """None for a parameter that no engine trains. Collective."""
    for optimizer in collectives.open_optimizers():
        if param.requires_grad and any(each is param for each in params_of(optimizer)):
            return optimizer.read(param, optim_state_key).to(param.device)
    return None


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    return safe_get_full_optimizer_state(param, "master")


def see_memory_usage(message: str, force: bool = False) -> None:
    if force:
        allocated = torch.cuda.memory_allocated() if torch.cuda.is_available() else 0
        told = "offloadd: %s: torch holds %.2f GiB of the GPU"
        logging.getLogger("offloadd").warning(told, message, allocated / 2**30)
