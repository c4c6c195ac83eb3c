"""Fine-tunes a causal language model in bf16 through offloadd."""

import argparse
import copy
import itertools
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import offloadd
import torch
import transformers
from tqdm import tqdm

DEFAULT_TOPICS = ("execmodel", "exceptions", "function", "class", "calls")
MAX_GRAD_NORM = 1.0
Update = Callable[[], None]


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    add("--text", type=Path, help="a UTF-8 file, in place of parts of Python's manual")
    add("--steps", type=count, default=60, help="optimizer steps")
    add("--batch", type=count, default=2, help="sequences in each step")
    add("--length", type=count, default=128, help="tokens in each sequence")
    add("--lr", type=float, default=2e-4, help="learning rate")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="of the model")
    add(
        "--compare",
        nargs="?",
        const="loss.png",
        metavar="PNG",
        help="also run torch's AdamW, and plot both",
    )
    add("--output", type=Path, help="a folder to save the model in")
    return parser.parse_args()


def make_batches(tokenizer: Any, arguments: argparse.Namespace) -> torch.Tensor:
    """Shuffled passes over the text."""
    text = "\n".join(topics[name] for name in DEFAULT_TOPICS)
    if arguments.text:
        text = arguments.text.read_text("utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < arguments.length or arguments.length < 2:
        raise ValueError(f"--length must be from 2 to the text's {len(tokens)} tokens")
    sequences = tokens.unfold(0, arguments.length, arguments.length)
    needed, generator = arguments.steps * arguments.batch, torch.Generator().manual_seed(0)
    passes = [
        torch.randperm(len(sequences), generator=generator)
        for _ in range(0, needed, len(sequences))
    ]
    return sequences[torch.cat(passes)[:needed]].view(arguments.steps, arguments.batch, -1)


def train(label: str, model: torch.nn.Module, update: Update, batches: torch.Tensor) -> list[float]:
    torch.manual_seed(0)  # The same dropout in both runs.
    losses = []
    with tqdm(batches, desc=label, unit="step") as progress:
        for batch in progress:
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            update()
            losses.append(loss.item())
            progress.set_postfix(loss=f"{losses[-1]:.3f}")
    window = max(1, min(10, len(losses) // 2))
    first, last = statistics.mean(losses[:window]), statistics.mean(losses[-window:])
    print(f"{label}: loss {first:.3f} -> {last:.3f} (means of the first and last {window} steps)")
    return losses


def train_with_offloadd(model: torch.nn.Module, batches: torch.Tensor, lr: float) -> list[float]:
    optimizer = offloadd.AdamW(model.named_parameters(), lr=lr, max_grad_norm=MAX_GRAD_NORM)
    wrapped = offloadd.DataParallel(model, optimizer)
    update_seconds = []

    def update() -> None:
        update_seconds.append(optimizer.last_step.seconds.update)  # Of the step before.
        optimizer.step()

    losses = train("offloadd", wrapped, update, batches)
    optimizer.synchronize()
    update_seconds.append(optimizer.last_step.seconds.update)
    report(sum(p.numel() for p in model.parameters() if p.requires_grad), update_seconds)
    optimizer.close()
    return losses


def report(parameters: int, update_seconds: list[float]) -> None:
    command = [
        sys.executable,
        "-c",
        "import offloadd._commands as c; c.control()",
        "jobs",
        "--json",
    ]
    jobs = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["jobs"]
    shards = itertools.chain.from_iterable(job["shards"] for job in jobs)
    held = min(shard["memory_bytes"] for shard in shards if shard["parameters"] == parameters)
    print(f"host memory: {held / parameters:.2f} bytes for each of {parameters:,} parameters")
    if times := [seconds for seconds in update_seconds if seconds]:
        seconds = statistics.median(times)
        # Each parameter's 14 bytes are read once and written once.
        print(f"update: {seconds * 1e3:.1f} ms, {28 * parameters / seconds / 1e9:.1f} GB/s")


def train_with_torch(model: torch.nn.Module, batches: torch.Tensor, lr: float) -> list[float]:
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, lr=lr)

    @torch.no_grad()
    def update() -> None:
        for master, weight in zip(masters, weights, strict=True):
            master.grad = None if weight.grad is None else weight.grad.float()
        torch.nn.utils.clip_grad_norm_(masters, MAX_GRAD_NORM)
        optimizer.step()
        for master, weight in zip(masters, weights, strict=True):
            weight.copy_(master)
        model.zero_grad()

    return train("torch.optim.AdamW", model, update, batches)


def plot(ours: list[float], theirs: list[float], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    steps = range(1, len(ours) + 1)
    axes.plot(
        steps, theirs, color="0.75", linewidth=5, label="torch.optim.AdamW, fp32 master weights"
    )
    axes.plot(steps, ours, color="C0", linewidth=1.5, label="offloadd.AdamW")
    axes.set(xlabel="step", ylabel="training loss", title=title)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
    gap = (torch.tensor(ours) - torch.tensor(theirs)).abs().max()
    print(f"the losses differ by at most {gap:.4f}; the plot is in {path}")


def main(arguments: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    batches = make_batches(tokenizer, arguments).to(arguments.device)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    if arguments.length > getattr(model.config, "max_position_embeddings", arguments.length):
        raise ValueError(
            f"--length is over the model's {model.config.max_position_embeddings} tokens"
        )
    model = model.to(arguments.device, torch.bfloat16).train()
    twin = copy.deepcopy(model) if arguments.compare else None
    ours = train_with_offloadd(model, batches, arguments.lr)
    if arguments.output:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
    if twin:
        theirs = train_with_torch(twin, batches, arguments.lr)
        plot(ours, theirs, f"{arguments.model} in bf16", arguments.compare)


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (OSError, ValueError, offloadd.Error) as error:
        sys.exit(f"finetune: {error}")
