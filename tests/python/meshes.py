"""Models on device meshes, each beside a twin in one process that torch.optim.AdamW trains."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

SETTINGS = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}
CLIP = 0.05
STATES = ("master", "exp_avg", "exp_avg_sq")


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone(), group=ctx.group)
        return grad, None


class GatedBlock(nn.Module):
    """Its gate and up projections are packed in one weight."""

    def __init__(self, width, inner):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 0.5)
        self.gate_up = nn.Parameter(torch.randn(2 * inner, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(width, inner) / inner**0.5)
        self.mesh = None

    def split_over(self, mesh):
        rank, size, self.mesh = mesh.get_local_rank(), mesh.size(), mesh
        halves = torch.cat([half.chunk(size)[rank] for half in self.gate_up.chunk(2)])
        for name, local, placement in (
            ("gain", self.gain, Replicate()),
            ("gate_up", halves, _StridedShard(0, split_factor=2)),
            ("down", self.down.chunk(size, 1)[rank], Shard(1)),
        ):
            placed = DTensor.from_local(local.detach().contiguous(), mesh, [placement])
            setattr(self, name, nn.Parameter(placed))

    def forward(self, x):
        gain, gate_up, down = self.gain, self.gate_up, self.down
        if self.mesh:
            gain, gate_up, down = gain.to_local(), gate_up.to_local(), down.to_local()
        inner = x * gain
        if self.mesh:
            inner = _SumGradients.apply(inner, self.mesh.get_group())
        gate, up = (inner @ gate_up.T).chunk(2, -1)
        out = (gate.tanh() * up) @ down.T
        if self.mesh:
            out = DTensor.from_local(out, self.mesh, [Partial()]).full_tensor()
        return x + out


class Gated(nn.Module):
    def __init__(self, width=7, inner=12, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(GatedBlock(width, inner) for _ in range(depth)))
        self.head = nn.Linear(width, 1)  # It stays a plain tensor in every layout.

    def forward(self, x):
        return (self.head(self.blocks(x)) - 1).square().mean()

    def batch(self, step, index):
        draw = torch.Generator().manual_seed(1000 * step + index)
        return torch.randn(4, self.head.in_features, generator=draw).to(self.head.weight.dtype)


def spread(model, copies, shards, tensor):
    """Returns this rank's number among the different batches, and how many there are."""
    mesh = init_device_mesh("cpu", (copies, shards, tensor), mesh_dim_names=("copy", "shard", "tp"))
    for block in model.blocks:
        if tensor > 1:
            block.split_over(mesh["tp"])
        if copies * shards > 1:
            fully_shard(block, mesh=mesh["copy", "shard"] if copies > 1 else mesh["shard"])
    return dist.get_rank() // tensor, copies * shards


def step_twin(twin, optimizer, losses):
    """Returns the norm before clipping."""
    optimizer.zero_grad()
    (sum(losses) / len(losses)).backward()
    norm = nn.utils.clip_grad_norm_(twin.parameters(), CLIP)
    optimizer.step()
    assert norm > CLIP
    return float(norm)


def states_of(optimizer, params):
    params = list(params)
    if isinstance(optimizer, torch.optim.AdamW):
        return [{"master": p.detach(), **optimizer.state[p]}[s] for p in params for s in STATES]
    return [optimizer.read(param, state) for param in params for state in STATES]
