"""A worker: one rank that trains GPT-2 124M through `initialize`, 16 tokens a pass.

usage: engine.py LIBRARY STAGE PASSES full|lora bf16|fp32 BUCKET PORT RANK/RANKS

A BUCKET of 0 turns contiguous_gradients off.
"""

import contextlib
import ctypes
import importlib
import os
import sys
import time
from pathlib import Path

import peft
import torch
import transformers
from daemons import Daemon, status_bytes
from offloadd import _sharding
from offloadd._sharding.exchange import Exchange
from workers import take_turns


def config_of(stage, passes, dtype, bucket):
    zero = {
        "stage": stage,
        "offload_optimizer": {"device": "cpu", "pin_memory": False},  # Pinning needs a GPU.
        "contiguous_gradients": bucket > 0,
        "reduce_bucket_size": bucket or 5e7,
        "stage3_max_reuse_distance": 1e9,  # DeepSpeed's default, which the usual configs spell out.
    }
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": passes,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": dtype == "bf16"},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "weight_decay": 0.01}},
        "zero_optimization": zero,
    }


def make_model(kind):
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    if kind == "lora":
        lora = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)
        model = peft.get_peft_model(model, lora)
    return model


class Checks:
    """Counts the rounds in which offloadd's ranks compare their calls at stage 3."""

    def __init__(self):
        self._agreement = _sharding.team_of(torch.distributed.group.WORLD).agreement
        self._count, begin = 0, Exchange.begin

        def counting(*arguments):
            self._count += 1
            begin(*arguments)

        Exchange.begin = counting

    def measure(self, repeats=50):
        """Times them apart, since in a step they also absorb the wait for the slower rank."""
        count = self._count
        self._agreement.meet("is ready")
        start = time.perf_counter()
        for _ in range(repeats):
            self._agreement.meet("times a check")
        self._count = 0
        return {"checks": count, "one check": (time.perf_counter() - start) / repeats}


def train(library, config, kind, daemon):
    model = make_model(kind).to(torch.bfloat16 if config["bf16"]["enabled"] else torch.float32)
    tokens = torch.randint(50257, (1, 16))
    model(tokens, labels=tokens).loss.backward()  # Brings in torch's own buffers.
    model.zero_grad()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmHWM")
    trained = [param for param in model.parameters() if param.requires_grad]
    engine = library.initialize(model=model, model_parameters=trained, config=config)[0]
    checks = Checks() if daemon and config["zero_optimization"]["stage"] == 3 else None

    def measure():
        seconds, begun = 0, time.perf_counter()
        for _ in range(engine.gradient_accumulation_steps()):
            loss = engine(torch.randint(50257, (1, 16)), labels=tokens).loss
            start = time.perf_counter()
            engine.backward(loss)
            engine.step()
            if daemon:
                engine.optimizer.synchronize()
            seconds += time.perf_counter() - start
        whole_step = time.perf_counter() - begun
        # What the trainer shares with the daemon counts once.
        added = status_bytes("VmHWM") - before
        added += daemon.status_bytes("VmHWM") - status_bytes("RssShmem") if daemon else 0
        found = {"seconds": seconds, "whole step": whole_step, "bytes": added}
        return found | checks.measure() if checks else found

    take_turns(measure)
    engine.destroy()


def main(name, stage, passes, kind, dtype, bucket, port, place):
    rank, ranks = place.split("/")
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    threads = max(len(os.sched_getaffinity(0)) // int(ranks), 1)
    torch.set_num_threads(threads)
    library = importlib.import_module(name)
    with (
        Daemon("--threads", str(threads))
        if name == "offloadd"
        else contextlib.nullcontext() as daemon
    ):
        os.environ["OFFLOADD_ADDRESS"] = daemon.address if daemon else ""
        train(library, config_of(int(stage), int(passes), dtype, float(bucket)), kind, daemon)


if __name__ == "__main__":
    main(*sys.argv[1:])
