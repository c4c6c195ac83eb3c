"""A peer for engine.py: FSDP2 with CPU offload and torch's fused AdamW, behind `initialize`."""

import torch
import torch.distributed as dist
from torch.distributed import fsdp


class Engine:
    def __init__(self, model, config):
        dist.init_process_group("gloo")
        # Like the others, it keeps fp32 master weights and computes in the config's dtype.
        dtype = torch.bfloat16 if config["bf16"]["enabled"] else None
        policies = {
            "mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=dtype),
            "offload_policy": fsdp.CPUOffloadPolicy(pin_memory=False),  # Pinning needs a GPU.
        }
        for module in (*model.float().transformer.h, model):
            fsdp.fully_shard(module, **policies)
        self._model, self._config, self._passes = model, config, 0
        settings = config["optimizer"]["params"]
        self._optimizer = torch.optim.AdamW(model.parameters(), fused=True, **settings)

    def __call__(self, *args, **kwargs):
        return self._model(*args, **kwargs)

    def gradient_accumulation_steps(self):
        return self._config["gradient_accumulation_steps"]

    def backward(self, loss):
        (loss / self.gradient_accumulation_steps()).backward()

    def step(self):
        self._passes += 1
        if self._passes % self.gradient_accumulation_steps() == 0:
            limit = self._config["gradient_clipping"]
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), limit, foreach=True)
            self._optimizer.step()
            self._optimizer.zero_grad()

    def destroy(self):
        dist.destroy_process_group()


def initialize(model, config, **_):
    return (Engine(model, config),)
