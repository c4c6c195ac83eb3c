"""A SIMULATION of CUDA for Megatron-Core, whose layers and schedules ask for a GPU by name.

Importing this sends their tensors to the CPU. Their arithmetic and collectives stay as they are.
"""

import contextlib
import types

import torch
from torch.overrides import TorchFunctionMode


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return args[0] if func is torch.Tensor.cuda else func(*args, **kwargs)


def begin():
    """Call in each rank, before importing Megatron-Core."""
    torch.jit.script = lambda function: function  # Newer torch has dropped it.
    torch.compile = lambda function=None, **_: function or (lambda inner: inner)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.Stream = lambda *_, **__: types.SimpleNamespace()
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
    kind = torch.Tensor.type
    torch.Tensor.type = lambda t, *a: kind(t, *a) if a else "torch.cuda." + kind(t).split(".")[-1]
    _OnCpu().__enter__()

    from megatron.core.tensor_parallel import random

    random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()

    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # Undefined without Transformer Engine.
