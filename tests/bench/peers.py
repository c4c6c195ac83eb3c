"""offloadd beside DeepSpeed, PyTorch's fused AdamW and the memory limit.

With no arguments it runs every part, and rewrites the tables and the chart of docs/performance.md.
It takes about 20 GiB of RAM. Named parts are only printed.
"""

import datetime
import importlib.metadata
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy
import torch
from chart import draw
from daemons import ROOT, free_port, run
from finetune import preferred, product_rates
from workers import interleave, native, script

PAGE = ROOT / "docs/performance.md"


def gpt2(width=768, layers=12):
    block = [width, width, 3 * width**2, 3 * width, width**2, width, width, width]
    block += [4 * width**2, 4 * width, 4 * width**2, width]
    return [50257 * width, 1024 * width, *block * layers, width, width]


def llama(width, inner, layers):
    block = [width**2] * 4 + [width * inner] * 3 + [width] * 2
    return [32000 * width, *block * layers, width, 32000 * width]


LLAMA = llama(1024, 2816, 18)
EVEN = [2**22] * 32
LORA_7B = ([16 * 4096] * 11 + [16 * 11008] * 3) * 32  # Rank 16 on every linear layer.
UPDATES = {
    "1M": ([2**20], {}),
    "10M": ([2**20] * 10, {}),
    "LoRA of Llama 7B: 40M in 448 tensors": (LORA_7B, {}),
    "GPT-2: 124M": (gpt2(), {}),
    "134M": (EVEN, {}),
    "134M, AVX2": (EVEN, {"simd": "avx2"}),
    "134M, 2 ranks": (EVEN, {"ranks": 2}),
    "134M, accumulating": (EVEN, {"passes": 2}),
    "134M, on NVMe": (EVEN, {"nvme": True}),
    "Llama: 297M": (LLAMA, {}),
}


def listed(sizes):
    return ",".join(f"1x{size}" for size in sizes)


def figure(values, form=".3g"):
    low, median, high = numpy.percentile(values, (25, 50, 75))
    return f"{median:{form}} ({low:{form}}-{high:{form}})"


def ms(values):
    return f"{1e3 * numpy.median(values):.{4 if numpy.median(values) >= 1 else 3}g}"


def table(titles, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows))


def update(writes):
    rows, kernels, bars = [], [], {}
    for name, (sizes, options) in UPDATES.items():
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            options = {**options, "nvme": folder} if "nvme" in options else options
            ours = native("update", tensors=listed(sizes), **options)
            found = interleave(21, ours=ours, peers=script("host_work", sum(sizes)))
        times = found["ours"] | found["peers"]
        ratios = [
            figure(times[k] / times["update"], ".2f") for k in ("deepspeed", "torch", "limit")
        ]
        rows.append([name, ms(times["update"]), ms(times["norm"]), ms(times["deepspeed"]), *ratios])
        if sum(sizes) > 1e8 and options.keys() <= {"simd"}:
            bare = ("limit", "kernel", "deepspeed kernel", "torch kernel")
            kernels.append([name, *(ms(times[key]) for key in bare)])
        if sum(sizes) > 1e7 and "nvme" not in options:
            bars[name.partition(" in ")[0]] = {
                key: 1e9 * t / sum(sizes) for key, t in times.items()
            }
    sizes = llama(2048, 5632, 21)
    alone = interleave(9, ours=native("update", tensors=listed(sizes), limit=0))["ours"]
    rows.append(
        [f"Llama: {sum(sizes) / 1e9:.1f}B, alone", ms(alone["update"]), ms(alone["norm"]), *"----"]
    )
    if writes:
        draw(bars, ROOT / "docs/performance.png")
    titles = [
        "Parameters",
        "Update, ms",
        "Norm, ms",
        "DeepSpeed, ms",
        "Times DeepSpeed's speed",
        "Times PyTorch's",
        "Share of the limit",
    ]
    bare = ["Bare kernels, ms", "Limit", "offloadd", "DeepSpeed's CPUAdam", "PyTorch's fused AdamW"]
    return f"{table(titles, rows)}\n\n{table(bare, kernels)}"


def fast_dtype():
    """Emulated bf16 products would take seconds, and hide all else."""
    return "bf16" if preferred(product_rates(torch.device("cpu"))) == "bf16" else "fp32"


def let_deepspeed_compile():
    """It compiles its kernel for this CPU at first use, with ninja."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    os.environ.update(DS_ACCELERATOR="cpu", PATH=path, OFFLOADD_ADDRESS="")


def engine(_writes):
    dtype, rows = fast_dtype(), []
    for name, passes, kind, ranks in (
        ("1 pass", 1, "full", 1),
        ("4 passes", 4, "full", 1),
        ("1 pass, 2 ranks", 1, "full", 2),
        ("1 pass, LoRA", 1, "lora", 1),
    ):
        choices = {"offloadd": 5e7, "deepspeed 1": 5e7, "deepspeed 2": 5e8, "deepspeed 3": 0}
        workers = {
            key: script(
                "engine", key.split()[0], 2, passes, kind, dtype, bucket, free_port(), ranks=ranks
            )
            for key, bucket in list(choices.items())[: 4 if ranks == 1 else 3]
        }
        found = interleave(15, **workers)
        ours = found.pop("offloadd")
        theirs = min((each["seconds"] for each in found.values()), key=numpy.median)
        peaks = ours["bytes"][-1], min(each["bytes"][-1] for each in found.values())
        rows.append(
            [
                name,
                ms(ours["seconds"]),
                ms(theirs),
                figure(theirs / ours["seconds"], ".2f"),
                *(f"{peak / 2**20:.0f}" for peak in peaks),
                f"{peaks[0] / peaks[1]:.2f}",
            ]
        )
    titles = [
        f"A step in {dtype} of",
        "offloadd, ms",
        "DeepSpeed, ms",
        "Times its speed",
        "offloadd, MiB",
        "DeepSpeed, MiB",
        "Share of its RAM",
    ]
    return table(titles, rows)


def small(_writes):
    fixed = interleave(21, ours=native("fixed_cost"))["ours"]
    steps = {
        "A whole step of 1,024 parameters through the C API, back to back": fixed["step"],
        "The same, with 1 ms of the trainer's work between": fixed["step after 1 ms of work"],
    }
    rows = [[what, figure(1e6 * seconds, ".0f") + " µs"] for what, seconds in steps.items()]
    for each in (13422, 1024):
        lists = {"many": f"10000x{each}", "one": f"1x{10000 * each}"}
        found = interleave(
            21, **{key: native("update", tensors=t, limit=0) for key, t in lists.items()}
        )
        many, one = (found[key]["norm"] + found[key]["update"] for key in lists)
        rows.append(
            [
                f"The daemon's time for 10,000 tensors of {each:,}, over one of the same total",
                figure(many / one, ".2f"),
            ]
        )
    return table(["What", "Figure"], rows)


def machine(_writes):
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("deepspeed", "torch")
    )
    ours = run("offloadd", "--version").stdout.strip()
    return (
        f"Measured on {datetime.date.today()}, on {len(os.sched_getaffinity(0))} cores of "
        f"{cpu[1] if cpu else os.uname().machine}: {ours}, {versions}."
    )


def main(named):
    parts = {part.__name__: part for part in (machine, update, engine, small)}
    if unknown := set(named) - parts.keys():
        sys.exit(f"there is no part {unknown.pop()!r}, only {', '.join(parts)}")
    let_deepspeed_compile()
    texts = {}
    for name in named or parts:
        texts[name] = parts[name](not named)
        print(texts[name], end="\n\n", flush=True)
    if not named:
        marked = r"(<!-- peers: (\w+) -->\n).*?(<!-- end -->)"
        filled = re.sub(
            marked, lambda m: f"{m[1]}{texts[m[2]]}\n{m[3]}", PAGE.read_text(), flags=re.S
        )
        PAGE.write_text(filled)


if __name__ == "__main__":
    main(sys.argv[1:])
