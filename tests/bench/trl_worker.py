"""A worker: one rank of TRL's SFTTrainer, with whatever `import deepspeed` finds.

usage: trl_worker.py STAGE PASSES bf16|fp32 PORT RANK/RANKS
"""

import contextlib
import ctypes
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import datasets
import deepspeed
import torch
import transformers
import trl
from daemons import Daemon, status_bytes
from framework_runs import save_model

WARM_UP = 2


class Turns(transformers.TrainerCallback):
    """Makes one step whenever a line comes, as workers.take_turns does."""

    def __init__(self, daemon):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        self._daemon, self._before, self._start = daemon, status_bytes("VmHWM"), 0

    def on_step_end(self, args, state, control, optimizer, **_):
        added = status_bytes("VmHWM") - self._before
        if self._daemon:  # What the trainer shares with the daemon counts once.
            optimizer.optimizer.synchronize()
            added += self._daemon.status_bytes("VmHWM") - status_bytes("RssShmem")
        figures = {"seconds": time.perf_counter() - self._start, "bytes": added}
        if state.global_step >= WARM_UP:
            print("\n" + json.dumps(figures if state.global_step > WARM_UP else {}), flush=True)
            control.should_training_stop = not sys.stdin.readline()
        self._start = time.perf_counter()


def train(stage, passes, dtype, daemon, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_model(folder))
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    model.to(torch.bfloat16 if dtype == "bf16" else torch.float32)
    tokens = torch.randint(50257, (1000, 16))
    model(tokens[:1], labels=tokens[:1]).loss.backward()  # Brings in torch's own buffers.
    model.zero_grad()
    zero = {"stage": stage, "reduce_bucket_size": 5e7, "stage3_max_reuse_distance": 1e9}
    zero["offload_optimizer"] = {"device": "cpu", "pin_memory": False}  # Pinning needs a GPU.
    config = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
    )
    config |= {"gradient_clipping": "auto", "bf16": {"enabled": "auto"}, "zero_optimization": zero}
    arguments = trl.SFTConfig(
        folder,
        deepspeed=config,
        use_cpu=True,
        bf16=dtype == "bf16",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=passes,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_dict({"input_ids": tokens.tolist()})
    trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    trainer.add_callback(Turns(daemon))
    trainer.train()


def main(stage, passes, dtype, port, place):
    rank, ranks = place.split("/")
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    threads = max(len(os.sched_getaffinity(0)) // int(ranks), 1)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    deepspeed.init_distributed("gloo")
    with contextlib.ExitStack() as stack:
        daemon = None
        if "OFFLOADD_RUN" in os.environ:
            daemon = stack.enter_context(Daemon("--threads", str(threads)))
            os.environ["OFFLOADD_ADDRESS"] = daemon.address
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        train(int(stage), int(passes), dtype, daemon, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
