"""Trains a tiny mixture of experts on four ranks, with two daemons that stand for two nodes.

    torchrun --nproc-per-node=4 examples/moe.py

Each pair of ranks shards the model and splits its experts, and the two pairs are replicas. On real
nodes you would start no daemon here, because each rank finds that of its own node.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import offloadd
import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

RANKS_ON_A_NODE, WORDS = 2, 32


@contextlib.contextmanager
def own_daemon(socket: Path) -> Iterator[None]:
    """The first rank of each pair runs it."""
    with contextlib.ExitStack() as stack:
        if dist.get_rank() % RANKS_ON_A_NODE == 0:
            program = Path(offloadd.__file__).with_name("_native") / "offloadd"
            daemon = stack.enter_context(subprocess.Popen([program, "--socket", socket]))
            stack.callback(daemon.terminate)
            while daemon.poll() is None and not socket.exists():
                time.sleep(0.05)
        dist.barrier()
        yield
        dist.barrier()


def write_model(folder: Path) -> None:
    config = transformers.Qwen3MoeConfig(
        vocab_size=WORDS,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)


def train(folder: Path, address: str, steps: int) -> None:
    layout = DistributedConfig(dp_replicate_size=2, fsdp_size=2, ep_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=layout)
    optimizer = offloadd.AdamW(model.named_parameters(), 1e-2, max_grad_norm=1.0, address=address)
    wrapped = offloadd.DataParallel(model.train(), optimizer)
    for step in range(1, steps + 1):
        tokens = (torch.randint(WORDS, (4, 1)) + torch.arange(8)).to(model.device) % WORDS
        loss = wrapped(tokens, labels=tokens).loss  # It learns to count.
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step == 1 or step % 5 == 0):
            print(f"step {step}: loss {loss.item():.3f}, norm {optimizer.last_step.grad_norm:.3f}")
    optimizer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    if os.environ.get("WORLD_SIZE") != "4":
        sys.exit("run this with torchrun --nproc-per-node=4")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    torch.manual_seed(dist.get_rank())
    with tempfile.TemporaryDirectory() as own:
        names = [own]
        dist.broadcast_object_list(names)  # All use the first rank's folder.
        folder = Path(names[0])
        if dist.get_rank() == 0:
            write_model(folder)
        socket = folder / f"node{dist.get_rank() // RANKS_ON_A_NODE}.sock"
        with own_daemon(socket):
            train(folder, f"unix:{socket}", steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
