"""A real transformer's step on a real GPU: offloadd beside the optimizers that torch offers."""

import statistics
import sys
import time

import offloadd
import torch
from torch import nn

LAYERS, WIDTH, LENGTH, BATCH, ROUNDS = 20, 2048, 1024, 16, 5


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).view(*x.shape[:2], 3, -1, 128).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def no_optimizer(model):
    return model, model.zero_grad


def with_offloadd(overlap):
    def build(model):
        optimizer = offloadd.AdamW(model.named_parameters(), lr=1e-5, max_grad_norm=1.0)
        return offloadd.DataParallel(model, optimizer, overlap=overlap), optimizer.step

    return build


def torch_on_cpu(model):
    """Clips on the GPU, and moves 16-bit values through pinned memory."""
    weights = list(model.parameters())
    staging = [torch.empty_like(w, device="cpu", pin_memory=True) for w in weights]
    masters = [w.detach().cpu().float() for w in weights]
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer = torch.optim.AdamW(masters, lr=1e-5, fused=True)

    @torch.no_grad()
    def step():
        nn.utils.clip_grad_norm_(weights, 1.0)
        for weight, stage in zip(weights, staging, strict=True):
            stage.copy_(weight.grad, non_blocking=True)
        torch.cuda.synchronize()
        for master, stage in zip(masters, staging, strict=True):
            master.grad.copy_(stage)
        optimizer.step()
        for weight, master, stage in zip(weights, masters, staging, strict=True):
            weight.copy_(stage.copy_(master), non_blocking=True)
        model.zero_grad()

    return model, step


def seconds_per_step(model, step, x, steps=4):
    """In steady state: from the end of one forward pass to the end of a later one."""
    loss = model(x).float().square().mean()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        loss.backward()
        step()
        loss = model(x).float().square().mean()
    assert loss.isfinite()
    return (time.perf_counter() - start) / steps


def main():
    builders = {
        "no optimizer": no_optimizer,
        "offloadd": with_offloadd(True),
        "offloadd, overlap=False": with_offloadd(False),
        "torch fused AdamW on the CPU": torch_on_cpu,
    }
    runs = {}
    for name, build in builders.items():
        with torch.device("cuda"):
            model = nn.Sequential(*(Layer().bfloat16() for _ in range(LAYERS)))
        start = time.perf_counter()
        runs[name] = build(model)
        print(f"set-up of {name}: {time.perf_counter() - start:.1f} s")
    x = torch.randn(BATCH, LENGTH, WIDTH, device="cuda", dtype=torch.bfloat16)
    times = {name: [] for name in runs}
    for _ in range(1 + ROUNDS):
        for name, run in runs.items():
            times[name].append(seconds_per_step(*run, x) * 1e3)
    count = sum(p.numel() for p in model.parameters())
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"{count:,} parameters, {BATCH * LENGTH} tokens"
    )
    for name, (_, *ms) in times.items():
        print(f"{name:30} {statistics.median(ms):7.1f} ms a step ({min(ms):.1f} to {max(ms):.1f})")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("skipped: there is no GPU")
        sys.exit()
    main()
