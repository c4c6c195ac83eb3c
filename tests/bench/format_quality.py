"""The held-out loss that each state format reaches, beside bitsandbytes' 8-bit AdamW.

It fine-tunes a pretrained model on Python's manual, and trains a small one from scratch on that
text's bytes. All optimizers share the seeds, which choose the batches and the first weights. The
weights are fp32 and there is no dropout, so that the optimizer's state is all that differs.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import pydoc_data.topics
import statistics

import offloadd
import torch
import transformers
from chart import draw_losses
from daemons import ROOT, Daemon
from peers import table

OPTIMIZERS = ("fp32", "bf16", "compact", "bitsandbytes")
SEEDS = 3
TEXT = "\n".join(pydoc_data.topics.topics.values())


class Pretrained:
    """Its embedding is frozen, since Trainer keeps that out of 8-bit state too."""

    title, steps, looks, lr, batch, length, held_out = (
        "distilgpt2, fine-tuned",
        30,
        2,
        1e-4,
        1,
        64,
        12,
    )
    NAME = "distilbert/distilgpt2"

    def tokens(self):
        return transformers.AutoTokenizer.from_pretrained(self.NAME)(TEXT, verbose=False)[
            "input_ids"
        ]

    def model(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.NAME)
        model.get_input_embeddings().requires_grad_(False)
        return model


class FromScratch:
    title, steps, looks, lr, batch, length, held_out = (
        "A small GPT, from scratch",
        2000,
        8,
        3e-3,
        8,
        32,
        512,
    )

    def tokens(self):
        return list(TEXT.encode("ascii", "replace"))

    def model(self):
        sizes = {"vocab_size": 128, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
        config = transformers.GPT2Config(
            **sizes, bos_token_id=0, eos_token_id=0, activation_function="gelu"
        )
        return transformers.GPT2LMHeadModel(config)


def optimizer_of(name, params, lr):
    if name != "bitsandbytes":
        return offloadd.AdamW(params, lr, state_format=name)
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(params, lr)


def train(task, name, seed):
    """Returns the held-out loss by step."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokens = torch.tensor(task.tokens())
    pieces = tokens[: len(tokens) // task.length * task.length].view(-1, task.length)
    pieces = pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]
    held_out, pieces = pieces[: task.held_out], pieces[task.held_out :]
    torch.manual_seed(seed)
    model, order = task.model().eval(), torch.randint(len(pieces), (task.steps, task.batch))
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer, losses = optimizer_of(name, params, task.lr), {}
    for step, chosen in enumerate(order, 1):
        optimizer.param_groups[0]["lr"] = task.lr * min(
            20 * step / task.steps, 1.05 - step / task.steps, 1
        )
        model(pieces[chosen], labels=pieces[chosen]).loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % (task.steps // task.looks) == 0:
            with torch.no_grad():
                losses[step] = model(held_out, labels=held_out).loss.item()
    return losses


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows, curves, cores = [], {}, len(os.sched_getaffinity(0))
    context = multiprocessing.get_context("spawn")
    with Daemon("--threads", "1") as daemon:
        os.environ["OFFLOADD_ADDRESS"] = daemon.address
        with concurrent.futures.ProcessPoolExecutor(cores, context) as pool:
            tasks = (Pretrained(), FromScratch())
            runs = {
                (t, n): [pool.submit(train, t, n, seed) for seed in range(SEEDS)]
                for t in tasks
                for n in OPTIMIZERS
            }
            for (task, name), futures in runs.items():
                seeds = [future.result() for future in futures]
                means = {step: statistics.mean(each[step] for each in seeds) for step in seeds[0]}
                curves.setdefault(task.title, {})[name] = means
                over = means[task.steps] / curves[task.title]["fp32"][task.steps] - 1
                each = ", ".join(f"{losses[task.steps]:.4f}" for losses in seeds)
                rows.append(
                    [task.title, name, each, f"{means[task.steps]:.4f}", f"{100 * over:+.2f}"]
                )
                print(*rows[-1], sep="\t", flush=True)
    print(table(["Run", "State", "Held-out loss of each seed", "Mean", "Over fp32's, %"], rows))
    draw_losses(curves, ROOT / "docs/state-formats.png")


if __name__ == "__main__":
    main()
