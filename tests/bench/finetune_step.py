"""A step of `./run finetune` beside one of stock fp32 training with fused AdamW. Both clip.

It runs as the machine is, and then with torch held to AVX2, as on a CPU without bf16 instructions.
Its arguments are those of finetune.
"""

import itertools
import os
import sys
import time

import finetune
import numpy
import offloadd
import torch
from workers import interleave, script, take_turns

ROUNDS, STEPS_A_TURN = 7, 3
SETTINGS = {
    "as the machine is": {},
    "held to AVX2": {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"},
}


def with_offloadd(model, lr):
    optimizer = finetune.make_optimizer(model, lr)

    def update(loss):
        optimizer.scale(loss).backward()
        optimizer.step()

    return offloadd.DataParallel(model, optimizer), update, optimizer.synchronize


def stock(model, lr):
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)

    def update(loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), finetune.MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()

    return model, update, lambda: None


def work(side, arguments):
    ours = side == "offloadd"
    dtype = finetune.choose_dtype(arguments.dtype, arguments.device) if ours else "fp32"
    _, model, batches = finetune.load(arguments, dtype)
    wrapped, update, finish = (with_offloadd if ours else stock)(model, arguments.lr)
    batches = itertools.cycle(batches)

    def measure():
        start = time.perf_counter()
        for batch in itertools.islice(batches, STEPS_A_TURN):
            update(loss := wrapped(input_ids=batch, labels=batch).loss)
        finish()  # Or the last update would run in the other side's turn.
        assert loss.isfinite()
        return {"seconds": (time.perf_counter() - start) / STEPS_A_TURN, "dtype": dtype}

    take_turns(measure, warm_up=1)


def main(given):
    finetune.parse_arguments(given)
    print("| Setting | Type | offloadd, ms | Stock fp32, ms | Ratio (quartiles) |")
    print("| --- | --- | --- | --- | --- |", flush=True)
    for name, variables in SETTINGS.items():
        os.environ.update(variables, HF_HUB_DISABLE_PROGRESS_BARS="1")
        sides = {side: script("finetune_step", side, *given) for side in ("offloadd", "stock")}
        found = interleave(ROUNDS, **sides)
        ours, theirs = found["offloadd"]["seconds"], found["stock"]["seconds"]
        low, median, high = numpy.percentile(ours / theirs, (25, 50, 75))
        print(
            f"| {name} | {found['offloadd']['dtype'][0]} | {1e3 * numpy.median(ours):.0f} "
            f"| {1e3 * numpy.median(theirs):.0f} | {median:.2f} ({low:.2f}-{high:.2f}) |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] in (["offloadd"], ["stock"]):
        work(sys.argv[1], finetune.parse_arguments(sys.argv[2:]))
    else:
        main(sys.argv[1:])
