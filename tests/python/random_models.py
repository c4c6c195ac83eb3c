"""Small seeded models, made of the parts that sharding finds hard."""

import random

import torch
import twins
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

TOKENS = 11
PARTS = []


def part(kind):
    """A part is made from a width and a generator. It maps `x` to the same shape.

    Its `path` differs by rank and by batch, and decides which of its weights it uses.
    """
    PARTS.append(kind)
    return kind


def dense(width, inner=None):
    inner = inner or width
    return nn.Sequential(nn.Linear(width, inner), nn.Tanh(), nn.Linear(inner, width))


@part
class Dense(nn.Module):
    def __init__(self, width, draw):
        super().__init__()
        self.layers, self.norm = dense(width, draw.randint(1, 9)), nn.LayerNorm(width)

    def forward(self, x, path):
        return self.layers(self.norm(x))


@part
class ScalarAndGate(nn.Module):
    def __init__(self, width, draw):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.gate = nn.Linear(width, 1, bias=draw.random() < 0.5)

    def forward(self, x, path):
        return self.scale * x * self.gate(x).sigmoid()


@part
class Routed(nn.Module):
    """The list is recognized as experts under one of its two names."""

    def __init__(self, width, draw):
        super().__init__()
        self.list_name = draw.choice(["experts", "choices"])
        sizes = [draw.choice([2, 2, 5]) for _ in range(draw.randint(2, 4))]
        self.add_module(self.list_name, nn.ModuleList(dense(width, size) for size in sizes))

    def forward(self, x, path):
        experts, out = getattr(self, self.list_name), torch.zeros_like(x)
        routes = torch.tensor([path.randrange(len(experts)) for _ in x])
        for number in dict.fromkeys(routes.tolist()):  # Even their order differs by rank.
            out[routes == number] = experts[number](x[routes == number])
        return out


@part
class FusedExperts(nn.Module):
    def __init__(self, width, draw):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(draw.randint(1, 4), width, width) / width)

    def forward(self, x, path):
        return x @ self.weights[path.randrange(len(self.weights))].T


@part
class SkippedTower(nn.Module):
    def __init__(self, width, draw):
        super().__init__()
        self.tower, self.never_used = dense(width), nn.Linear(2, draw.randint(1, 3))

    def forward(self, x, path):
        return self.tower(x) if path.random() < 0.5 else x


@part
class LayerDrop(nn.Module):
    def __init__(self, width, draw):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(draw.randint(2, 3)))

    def forward(self, x, path):
        for layer in self.layers:
            x = layer(x).tanh() if path.random() < 0.6 else x
        return x


@part
class Repeated(nn.Module):
    def __init__(self, width, _):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x, path):
        for _ in range(path.randint(1, 3)):
            x = self.layer(x).tanh()
        return x


@part
class Tied(nn.Module):
    def __init__(self, width, _):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.layers[1].weight = self.layers[0].weight

    def forward(self, x, path):
        return self.layers[1](self.layers[0](x).tanh())


@part
class UsesAnothersWeight(nn.Module):
    def __init__(self, width, _):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(width, 3)])
        self.kept = [self.layers[0].weight]  # A reference that torch does not know of.

    def forward(self, x, path):
        return self.layers[0](x).tanh() @ path.choice([self.layers[0].weight, self.kept[0]])


@part
class Parametrized(nn.Module):
    def __init__(self, width, _):
        super().__init__()
        self.layer = nn.utils.parametrizations.weight_norm(nn.Linear(width, width))

    def forward(self, x, path):
        return self.layer(x)


@part
class Recomputed(nn.Module):
    def __init__(self, width, draw):
        super().__init__()
        self.layers, self.is_reentrant = dense(width), draw.random() < 0.5

    def forward(self, x, path):
        is_reentrant = self.is_reentrant and x.requires_grad
        return checkpoint(self.layers, x, use_reentrant=is_reentrant)


@part
class Attention(nn.Module):
    """torch reads the weights of its `out_proj` without calling that module."""

    def __init__(self, width, _):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 1)

    def forward(self, x, path):
        return self.attention(x, x, x, need_weights=False)[0]


@part
class Recurrent(nn.Module):
    """torch keeps a list of its own of these weights."""

    def __init__(self, width, draw):
        super().__init__()
        self.cell = draw.choice([nn.GRU, nn.RNN])(width, width)

    def forward(self, x, path):
        return self.cell(x)[0]


@part
class ListedParameters(nn.Module):
    def __init__(self, width, _):
        super().__init__()
        self.shifts = nn.ParameterList(torch.randn(width) for _ in range(3))
        self.register_buffer("scale", torch.rand(width))

    def forward(self, x, path):
        return self.scale * x + self.shifts[path.randrange(3)]


class RandomModel(nn.Module):
    """The same seed gives the same parts. The values come from torch's generator."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.seed, width = seed, draw.randint(3, 7)
        self.embedding = nn.Embedding(TOKENS, width)
        kinds = draw.choices(PARTS, k=draw.randint(1, 4))
        self.parts = nn.ModuleList(kind(width, draw) for kind in kinds)
        self.head_kind = draw.choice(["one output", "tied", "borrowed"])
        if self.head_kind != "borrowed":
            self.head = nn.Linear(width, TOKENS if self.head_kind == "tied" else 1)
        if self.head_kind == "tied":
            self.head.weight = self.embedding.weight

    def forward(self, batch, rank):
        path = random.Random(hash((self.seed, batch, rank)))
        x = self.embedding(torch.tensor([path.randrange(TOKENS) for _ in range(4)]))
        for each in self.parts:
            x = x + each(x, path)
        is_borrowed = self.head_kind == "borrowed"
        out = functional.linear(x, self.embedding.weight) if is_borrowed else self.head(x)
        return (out.tanh() - twins.random(*out.shape, key=(batch, rank))).square().mean()
