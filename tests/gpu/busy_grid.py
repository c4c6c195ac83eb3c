"""How busy a real GPU is, by the tokens in a step: its time with no optimizer, over that with ours.

The model is that of train_step.py, and it learns to copy random inputs, with clipping active.
"""

import statistics
import sys
import time

import offloadd
import torch
from torch import nn
from train_step import LAYERS, LENGTH, WIDTH, Layer

GRID = [(4, 1), (8, 1), (16, 1), (32, 1), (4, 4), (2, 16)]  # Sequences in a pass, and passes.
WAYS = {
    "not early": ({}, {"early_update": False}),
    "default": ({}, {}),
    "compact": ({"state_format": "compact"}, {}),
    "sums on the GPU": ({}, {"accumulate_on_device": True}),
}


def seconds_per_step(model, step, sequences, passes, steps=4):
    """The first steps let the library learn the passes and the norm."""
    for number in range(3 + steps):
        if number == 3:
            torch.cuda.synchronize()
            start = time.perf_counter()
        for left in reversed(range(passes)):
            x = torch.randn(sequences, LENGTH, WIDTH, device="cuda", dtype=torch.bfloat16)
            with getattr(model, "no_sync", torch.enable_grad)() if left else torch.enable_grad():
                (model(x) - x).float().square().mean().backward()
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def new_model():
    with torch.device("cuda"):
        return nn.Sequential(*(Layer().bfloat16() for _ in range(LAYERS)))


def main():
    model = new_model()
    bare = {case: seconds_per_step(model, model.zero_grad, *case, steps=2) for case in GRID}
    for name, (options, wrapping) in WAYS.items():
        model = new_model()
        optimizer = offloadd.AdamW(model.named_parameters(), lr=1e-5, max_grad_norm=1e-3, **options)
        wrapped, shares = offloadd.DataParallel(model, optimizer, **wrapping), []

        def step(optimizer=optimizer, shares=shares):
            optimizer.step()
            shares.append(optimizer.last_step.early)

        for sequences, passes in GRID[4:] if "accumulate_on_device" in wrapping else GRID:
            busy = bare[sequences, passes] / seconds_per_step(wrapped, step, sequences, passes)
            print(
                f"{name:16} {sequences * passes * LENGTH:6} tokens in {passes:2} passes: "
                f"busy {busy:.2f}, early {statistics.mean(shares[-4:]):.2f}",
                flush=True,
            )
        optimizer.close()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("skipped: there is no GPU")
        sys.exit()
    main()
