"""A real fine-tune with bf16 weights and active clipping, with and without the early update.

One model computes the gradients, in fp32, and two optimizers take them. So it stops at the first
step after which their weights differ. It also records a sample of the run for busy.py.
"""

import argparse
import os
import pydoc_data.topics
import random

import numpy
import offloadd
import torch
import transformers
from daemons import ROOT, Daemon

RECORDING = ROOT / "build/recorded-finetune.bin"
RUNS, RUN_ELEMENTS = 16, 1 << 17
FIRST_RECORDED, RECORDED_STEPS = 30, 12


def text_batches(tokenizer, length, seed):
    """Python's manual, in pieces of `length` tokens and a seeded order."""
    text = "\n".join(pydoc_data.topics.topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    pieces = tokens[: len(tokens) // length * length].view(-1, 1, length)
    return pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(seed))]


class InFloat32(torch.nn.Module):
    """Keeps the weights in bf16. Each becomes fp32 at its use, so gradients come in turn."""

    class Widen(torch.nn.Module):
        def forward(self, weight):
            return weight.float()

    def __init__(self, model):
        super().__init__()
        self.model = model
        for module in list(model.modules()):
            for name, param in list(module.named_parameters(recurse=False)):
                param.data = param.data.bfloat16()
                torch.nn.utils.parametrize.register_parametrization(
                    module, name, self.Widen(), unsafe=True
                )

    def forward(self, tokens):
        return self.model(tokens, labels=tokens).loss


class Recorder:
    """Takes runs of elements from tensors that are drawn by their size."""

    def __init__(self, params, lr):
        draw, large = random.Random(0), [p for p in params if p.numel() >= RUN_ELEMENTS]
        chosen = draw.choices(large, [p.numel() for p in large], k=RUNS)
        self._runs = [(p, draw.randrange(p.numel() - RUN_ELEMENTS + 1)) for p in chosen]
        self._lr, self._states, self._gradients = lr, [], []

    def _sample(self, values_of):
        return torch.cat([values_of(p).view(-1)[at : at + RUN_ELEMENTS] for p, at in self._runs])

    def before_step(self, step, optimizer):
        if step == FIRST_RECORDED:
            states = ("master", "exp_avg", "exp_avg_sq")
            self._states = [self._sample(lambda p, s=s: optimizer.read(p, s)) for s in states]
        if 0 <= step - FIRST_RECORDED < RECORDED_STEPS:
            self._gradients.append(self._sample(lambda param: param.grad))

    def write(self, norms):
        norms = norms[FIRST_RECORDED:]
        head = [RUNS * RUN_ELEMENTS, len(self._gradients), len(norms), FIRST_RECORDED, self._lr]
        RECORDING.parent.mkdir(exist_ok=True)
        with RECORDING.open("wb") as file:
            numpy.array([*head, *norms], dtype=numpy.float64).tofile(file)
            for values in (*self._states, *self._gradients):
                values.view(torch.uint8).numpy().tofile(file)


def fine_tune(arguments, passes):
    model = InFloat32(
        transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    )
    batches = text_batches(
        transformers.AutoTokenizer.from_pretrained(arguments.model), arguments.tokens // passes, 0
    )
    params = list(model.parameters())
    twins = [torch.nn.Parameter(param.detach().clone()) for param in params]
    early, ordinary = (
        offloadd.AdamW(each, arguments.lr, weight_decay=0, max_grad_norm=1.0)
        for each in (params, twins)
    )
    wrapped = offloadd.DataParallel(model, early, early_update=True)
    # The twin's job sums its passes as the first one's does, once it has a wrapper of its own.
    twin_model = offloadd.DataParallel(torch.nn.ParameterList(twins), ordinary, early_update=False)
    gradients = {}
    for param, twin in zip(params, twins, strict=True):
        param.register_hook(lambda gradient, twin=twin: gradients.__setitem__(twin, gradient))
    recorder, shares, norms, losses = Recorder(twins, arguments.lr), [], [], []
    for step in range(arguments.steps):
        # A warm-up, and then a rate that changes in every step.
        for optimizer in (early, ordinary):
            optimizer.param_groups[0]["lr"] = arguments.lr * min((step + 1) / 10, 1 - step / 1000)
        kept = []
        for turn in range(passes):
            loss = wrapped(batches[step * passes + turn]) / passes
            loss.backward()
            kept.append(dict(gradients))
        early.step()
        for each in kept if passes > 1 else ():
            torch.autograd.backward(list(each), list(each.values()))
        if passes == 1:
            for twin, gradient in kept[0].items():
                twin.grad = gradient
            recorder.before_step(step, ordinary)
        ordinary.step()
        assert all(map(torch.equal, params, twins)), f"the weights differ after step {step + 1}"
        shares.append(early.last_step.early)
        norms.append(early.last_step.grad_norm)
        losses.append(loss.item() * passes)
    for state in ("master", "exp_avg", "exp_avg_sq"):
        assert all(
            torch.equal(early.read(p, state), ordinary.read(t, state))
            for p, t in zip(params, twins, strict=True)
        )
    if passes == 1 and arguments.steps >= FIRST_RECORDED + RECORDED_STEPS:
        recorder.write(norms)
    del twin_model
    early.close()
    ordinary.close()
    print(
        f"{passes} passes a step: the same bits in {arguments.steps} steps, of which "
        f"{sum(norm > 1 for norm in norms)} were clipped and {shares.count(0)} not early at all. "
        f"The mean share of early weights was {numpy.mean(shares):.2f}, and the loss went from "
        f"{numpy.mean(losses[:10]):.2f} to {numpy.mean(losses[-10:]):.2f}.",
        flush=True,
    )


def main(given=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=128, help="in each step")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--passes", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args(given)
    with Daemon() as daemon:
        os.environ["OFFLOADD_ADDRESS"] = daemon.address
        for passes in arguments.passes:
            fine_tune(arguments, passes)


if __name__ == "__main__":
    main()
