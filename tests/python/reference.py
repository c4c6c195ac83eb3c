"""The independent reference: torch's own optimizer on master copies, and a small GPT to train."""

import math

import cpu_fsdp  # noqa: F401 - here, because forked ranks do not read conftest.py
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

STATES = ("master", "exp_avg", "exp_avg_sq")


class Reference:
    def __init__(
        self, params, kind=torch.optim.AdamW, dtype=torch.float32, max_grad_norm=None, **settings
    ):
        self.params = list(params)
        self.masters = [p.detach().to("cpu", dtype, copy=True) for p in self.params]
        self.optimizer = kind(self.masters, **settings)
        self.max_grad_norm = max_grad_norm

    def step(self, grads=None):
        """Returns the norm."""
        for master, grad in zip(self.masters, grads or [p.grad for p in self.params], strict=True):
            master.grad = None if grad is None else grad.to("cpu", master.dtype, copy=True)
        norm = nn.utils.clip_grad_norm_(self.masters, self.max_grad_norm or float("inf"))
        self.optimizer.step()
        return float(norm)

    def read(self, index, state):
        master = self.masters[index]
        if state == "master":
            return master
        return self.optimizer.state[master].get(state, torch.zeros_like(master))

    def assert_matches(self, optimizer, tolerance=1e-5, master_tolerance=None):
        for index, param in enumerate(self.params):
            for state in STATES:
                error = relative_error(optimizer.read(param, state), self.read(index, state))
                bound = master_tolerance or tolerance if state == "master" else tolerance
                assert error <= bound, f"{state} of parameter {index} is off by {error}"
            assert torch.equal(param.cpu(), optimizer.read(param, "master").to(param.dtype))


def largest(values):
    """Use this for measured numbers: Python's `max` passes over any NaN but the first."""
    values = [float(value) for value in values]
    assert not any(map(math.isnan, values)), f"there is a NaN in {values}"
    return max(values)


def relative_error(ours, theirs):
    """Fails on a NaN, so that no later comparison can pass over it."""
    difference = (ours.double() - theirs.double()).norm()
    return largest([difference / theirs.double().norm() if difference else 0.0])


def largest_error(ours, theirs):
    """Between two equally long lists of tensors."""
    return largest(relative_error(a, b) for a, b in zip(ours, theirs, strict=True))


def snapshot(optimizer, params):
    params = list(params)
    return [p.detach().cpu().clone() for p in params] + [
        optimizer.read(p, s) for p in params for s in STATES
    ]


def read_safetensors(path):
    import safetensors.torch  # A GPU pack lacks it.

    return safetensors.torch.load_file(path)


def same_bits(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def parameters(*shapes, dtype=torch.float32, device="cpu"):
    return [nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def randomize_grads(params, seed=None):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(param)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).chunk(3, -1)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        weights = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1)
        x = x + self.out(weights @ v)
        return x + self.mlp(self.norm2(x))


class Gpt(nn.Module):
    """Its head borrows the embedding's weight. With `shared`, a block runs in two re-entrant
    checkpoints, so that its gradients come twice."""

    VOCABULARY, LENGTH = 37, 8

    def __init__(self, width=24, layers=2, shared=False):
        super().__init__()
        self.position = nn.Parameter(0.1 * torch.randn(self.LENGTH, width))
        self.embedding = nn.Embedding(self.VOCABULARY, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.shared = shared

    def forward(self, tokens):
        x = self.embedding(tokens) + self.position
        for block in [*self.blocks, self.blocks[0]] if self.shared else self.blocks:
            x = checkpoint(block, x, use_reentrant=True) if self.shared else block(x)
        logits = (x @ self.embedding.weight.T).float()
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    @classmethod
    def batch(cls, *seed, device="cpu"):
        """Counting sequences, which it can learn."""
        generator = torch.Generator().manual_seed(hash(seed) % 2**31)
        starts = torch.randint(cls.VOCABULARY, (4, 1), generator=generator)
        return ((starts + torch.arange(cls.LENGTH)) % cls.VOCABULARY).to(device)
