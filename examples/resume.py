"""A training loop that survives the death of its processes, with the bits of an undisturbed run.

torchrun --standalone --nproc-per-node=2 --max-restarts=3 examples/resume.py --die-at 25
"""

import argparse
import hashlib
import io
import os
import signal

import offloadd
import torch
import torch.distributed as dist
from torch import nn

STEPS = 50


def join_ranks() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # torchrun's store outlives a restart, and still holds the dead ranks' addresses.
    store, rank, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    store = dist.PrefixStore(f"attempt{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)  # type: ignore[attr-defined]
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", default="build/resume-example", help="a shared folder")
    parser.add_argument("--die-at", type=int, help="kill the last rank in this step, once")
    arguments = parser.parse_args()
    device = join_ranks()
    doomed = (
        os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        and dist.get_rank() + 1 == dist.get_world_size()
    )

    # The weights come first. Resuming then overwrites them.
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 1)).to(
        device, torch.bfloat16
    )
    optimizer = offloadd.AdamW(
        model.named_parameters(),
        lr=0.01,
        max_grad_norm=1.0,
        job="resume-example",
        resume=arguments.checkpoints,
    )
    wrapped = offloadd.DataParallel(model, optimizer)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    data, first = torch.Generator().manual_seed(dist.get_rank()), 0

    if extra := optimizer.last_step.extra:
        kept = torch.load(io.BytesIO(extra))
        first = kept["step"] + 1
        data.set_state(kept["data"])
        scheduler.load_state_dict(kept["scheduler"])
        for group, lr in zip(optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = lr
        scheduler.step()  # The one that followed that optimizer.step().

    for step in range(first, STEPS):
        x = torch.randn(64, 32, generator=data).to(device, torch.bfloat16)
        loss = (wrapped(x) - x[:, :1] * x[:, 1:2]).float().square().mean()
        loss.backward()
        if doomed and step == arguments.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        buffer = io.BytesIO()
        torch.save(
            {"step": step, "data": data.get_state(), "scheduler": scheduler.state_dict()}, buffer
        )
        optimizer.step(extra=buffer.getvalue())
        scheduler.step()
        if step % 20 == 19:
            optimizer.save(arguments.checkpoints, wait=False)
        if step % 10 == 9 and dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)

    master = optimizer.read(model[0].get_parameter("weight"), "master")
    if dist.get_rank() == 0:
        print(
            "done; the first layer's hash is",
            hashlib.sha256(master.numpy().tobytes()).hexdigest()[:16],
        )
    optimizer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
