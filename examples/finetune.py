"""Fine-tunes a causal language model through offloadd."""

import argparse
import copy
import itertools
import json
import math
import statistics
import subprocess
import sys
import time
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
# In order of preference. bf16 has the range of fp32, and fp16 needs loss scaling.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
Update = Callable[[torch.Tensor], None]  # Takes a loss through backward and a step.


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def usable_device(text: str) -> torch.device:
    try:
        return torch.zeros(1, device=text).device
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise argparse.ArgumentTypeError(f"torch cannot use {text!r}: {reason}") from error


def parse_arguments(given: list[str] | None = None) -> argparse.Namespace:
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
    device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", type=usable_device, default=device, help="of the model")
    add("--dtype", choices=["auto", *DTYPES], default="auto", help="auto measures the device")
    add(
        "--compare",
        nargs="?",
        const="loss.png",
        metavar="PNG",
        help="also run torch's AdamW, and plot both",
    )
    add("--output", type=Path, help="a folder to save the model in")
    return parser.parse_args(given)


def product_rates(device: torch.device) -> dict[str, float]:
    """GFLOP/s for a linear layer's three products. Hardware that lacks a type may still accept it,
    and emulate it at a fiftieth of the speed."""
    size, threads = 256 if device.type == "cpu" else 2048, torch.get_num_threads()
    rates = dict.fromkeys(DTYPES, 0.0)
    torch.set_num_threads(1)  # On a busy machine, threads would mostly wait for each other.
    for _, (name, dtype) in itertools.product(range(5), DTYPES.items()):
        x = torch.full((size, size), 1 / size, device=device, dtype=dtype)
        x[0, 0].item()  # Waits for the device.
        start = time.perf_counter()
        try:
            (x.T @ (x @ x.T @ x))[0, 0].item()
        except RuntimeError:
            continue
        rates[name] = max(rates[name], 6 * size**3 / (time.perf_counter() - start) / 1e9)
    torch.set_num_threads(threads)
    return rates


def preferred(rates: dict[str, float]) -> str:
    """The first type that is about as fast as any."""
    return next(name for name in DTYPES if rates[name] >= 0.8 * max(rates.values()))


def choose_dtype(asked: str, device: torch.device) -> str:
    rates = product_rates(device)
    best = preferred(rates)
    name = best if asked == "auto" else asked
    if not rates[name]:
        raise ValueError(f"torch cannot multiply {name} matrices on {device}")
    scaling = " with loss scaling" if name == "fp16" else ""
    why = "chosen by speed; --dtype overrides it" if asked == "auto" else "as asked"
    measured = ", ".join(f"{each} {rate:,.0f}" for each, rate in rates.items())
    print(f"compute type: {name}{scaling} on {device} ({why}). GFLOP/s in a trial: {measured}")
    if rates[best] > 2 * rates[name]:
        print(f"{best} multiplies {rates[best] / rates[name]:.0f} times as fast here")
    return name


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
            update(loss)
            losses.append(loss.item())
            progress.set_postfix(loss=f"{losses[-1]:.3f}")
    window = max(1, min(10, len(losses) // 2))
    first, last = statistics.mean(losses[:window]), statistics.mean(losses[-window:])
    print(f"{label}: loss {first:.3f} -> {last:.3f} (means of the first and last {window} steps)")
    return losses


def make_optimizer(model: torch.nn.Module, lr: float) -> offloadd.AdamW:
    scaled = next(model.parameters()).dtype == torch.float16
    return offloadd.AdamW(
        model.named_parameters(),
        lr=lr,
        max_grad_norm=MAX_GRAD_NORM,
        loss_scale={"window": 2000, "hysteresis": 1} if scaled else None,  # As GradScaler's.
    )


def train_with_offloadd(model: torch.nn.Module, batches: torch.Tensor, lr: float) -> list[float]:
    optimizer = make_optimizer(model, lr)
    wrapped = offloadd.DataParallel(model, optimizer)
    update_seconds = []

    def update(loss: torch.Tensor) -> None:
        torch.autograd.backward(optimizer.scale(loss))
        update_seconds.append(optimizer.last_step.seconds.update)  # Of the step before.
        optimizer.step()

    losses = train("offloadd", wrapped, update, batches)
    optimizer.synchronize()
    update_seconds.append(optimizer.last_step.seconds.update)
    if skipped := len(batches) - optimizer.last_step.number:
        print(f"{skipped} of {len(batches)} steps were skipped, because their gradients overflowed")
    report([p for p in model.parameters() if p.requires_grad], update_seconds)
    optimizer.close()
    return losses


def ask_daemon(question: str) -> Any:
    offloadctl = [sys.executable, "-c", "import offloadd._commands as c; c.control()"]
    answer = subprocess.run([*offloadctl, question, "--json"], check=True, capture_output=True)
    return json.loads(answer.stdout)


def report(weights: list[torch.nn.Parameter], update_seconds: list[float]) -> None:
    parameters = sum(weight.numel() for weight in weights)
    shards = itertools.chain.from_iterable(job["shards"] for job in ask_daemon("jobs")["jobs"])
    held = min(shard["memory_bytes"] for shard in shards if shard["parameters"] == parameters)
    print(f"host memory: {held / parameters:.2f} bytes for each of {parameters:,} parameters")
    if times := [seconds for seconds in update_seconds if seconds]:
        seconds, kernel = statistics.median(times), ask_daemon("status")["simd"]
        # A parameter's 12 bytes of state and its gradient are each read once and written once.
        rate = 2 * (12 + weights[0].element_size()) * parameters / seconds
        print(f"update: {seconds * 1e3:.1f} ms, {rate / 1e9:.1f} GB/s, on the {kernel} kernel")


def train_with_torch(model: torch.nn.Module, batches: torch.Tensor, lr: float) -> list[float]:
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, lr=lr)
    scaler = torch.GradScaler(batches.device.type, enabled=weights[0].dtype == torch.float16)

    def update(loss: torch.Tensor) -> None:
        torch.autograd.backward(scaler.scale(loss))
        for master, weight in zip(masters, weights, strict=True):
            master.grad = None if weight.grad is None else weight.grad.float()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(masters, MAX_GRAD_NORM)
        scaler.step(optimizer)
        scaler.update()
        for master, weight in zip(masters, weights, strict=True):
            weight.detach().copy_(master)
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


def load(arguments: argparse.Namespace, dtype: str) -> tuple[Any, Any, torch.Tensor]:
    """The tokenizer, the model and the batches."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    batches = make_batches(tokenizer, arguments).to(arguments.device)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    if arguments.length > getattr(model.config, "max_position_embeddings", arguments.length):
        raise ValueError(
            f"--length is over the model's {model.config.max_position_embeddings} tokens"
        )
    model.to(arguments.device, DTYPES[dtype])
    # Weights that needed no conversion still lie in the mapped file, where they may be misaligned.
    # The optimizer would then keep a copy of each.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    return tokenizer, model.train(), batches


def main(arguments: argparse.Namespace) -> None:
    dtype = choose_dtype(arguments.dtype, arguments.device)
    tokenizer, model, batches = load(arguments, dtype)
    twin = copy.deepcopy(model) if arguments.compare else None
    ours = train_with_offloadd(model, batches, arguments.lr)
    if not math.isfinite(ours[-1]):
        raise ValueError(f"the loss is {ours[-1]}: try a lower --lr, or a wider --dtype")
    if arguments.output:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
    if twin:
        theirs = train_with_torch(twin, batches, arguments.lr)
        plot(ours, theirs, f"{arguments.model} in {dtype}", arguments.compare)


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (OSError, ValueError, offloadd.Error) as error:
        sys.exit(f"finetune: {error}")
