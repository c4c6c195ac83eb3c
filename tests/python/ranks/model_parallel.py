"""Four ranks: two data-parallel replicas of a model in two parts."""

import offloadd
import pytest
import torch
import torch.distributed as dist
from reference import STATES, Reference, parameters, relative_error
from torch import nn
from world import DEVICE, RANK, node_address

REPLICA, PART = divmod(RANK, 2)
MODEL_GROUP = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][REPLICA]
DATA_GROUP = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][PART]
GROUPS = {
    "process_group": DATA_GROUP,
    "model_parallel_group": MODEL_GROUP,
    "address": node_address(),
}


class AllReduce(torch.autograd.Function):
    """Megatron's two operators: a sum over the parts in the forward or in the backward pass."""

    @staticmethod
    def forward(ctx, x, in_forward):
        ctx.in_forward, x = in_forward, x.clone()
        if in_forward:
            dist.all_reduce(x, group=MODEL_GROUP)
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        if not ctx.in_forward:
            dist.all_reduce(grad, group=MODEL_GROUP)
        return grad, None


class Mlp(nn.Module):
    def __init__(self, whole=None):
        super().__init__()
        self.split = whole is not None
        self.gain, self.up, self.down, self.bias = parameters(
            (8,), (8, 32), (32, 8), (8,), device=DEVICE
        )
        if self.split:
            for param, value in zip(self.parameters(), part_of(whole.parameters()), strict=True):
                param.data = value.detach().contiguous().clone()
            self.up.tensor_model_parallel = self.down.tensor_model_parallel = True

    def forward(self, step, replica):
        x = torch.randn(5, 8, generator=torch.Generator().manual_seed(2 * step + replica)).to(
            DEVICE
        )
        x = AllReduce.apply(x * self.gain, False) if self.split else x * self.gain
        y = (x @ self.up).tanh() @ self.down
        return ((AllReduce.apply(y, True) if self.split else y) + self.bias).square().mean()


def part_of(tensors):
    gain, up, down, bias = tensors
    return gain, up.chunk(2, 1)[PART], down.chunk(2, 0)[PART], bias


@pytest.mark.parametrize("overlap", [False, True])
def test_a_tensor_parallel_mlp_matches_the_whole_one(overlap):
    whole = Mlp()
    model = Mlp(whole)
    optimizer = offloadd.AdamW(model.named_parameters(), lr=0.01, max_grad_norm=1.0, **GROUPS)
    wrapped = offloadd.DataParallel(model, optimizer, 64, overlap)
    reference = Reference(whole.parameters(), lr=0.01, max_grad_norm=1.0)
    for step in range(8):
        loss = wrapped(step, REPLICA)
        assert loss.item() == pytest.approx(whole(step, REPLICA).item(), rel=1e-5)
        with model.up.register_hook(
            lambda grad, s=step: grad * torch.inf if (s, RANK) == (3, 3) else grad
        ):
            loss.backward()
        optimizer.step()
        assert optimizer.last_step.skipped == (step == 3)
        if step != 3:
            whole.zero_grad()
            ((whole(step, 0) + whole(step, 1)) / 2).backward()
            assert optimizer.last_step.grad_norm == pytest.approx(reference.step(), rel=1e-5)
            for param, master in zip(whole.parameters(), reference.masters, strict=True):
                param.data.copy_(master)
    for state in STATES:
        expected = part_of([reference.read(i, state) for i in range(4)])
        for param, values in zip(model.parameters(), expected, strict=True):
            assert relative_error(optimizer.read(param, state), values) < 1e-5
    optimizer.close()


def test_pipeline_stages_share_one_norm_and_count_a_tied_weight_once():
    own, extra, tied = parameters((9,), (16,), (4,), device=DEVICE)
    tied.shared = PART == 1
    named = (
        [("embedding", tied), ("layer0", own)]
        if PART == 0
        else [("layer1", own), ("x", extra), ("head", tied)]
    )
    optimizer = offloadd.AdamW(named, **GROUPS)
    for _, param in named:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx((9 + 9 + 16 + 4) ** 0.5)


@pytest.mark.parametrize("differing", ["weights", "gradients"])
def test_shards_that_share_a_name_but_are_not_marked_are_refused(differing):
    weight = nn.Parameter(torch.full((4,), PART * (differing == "weights"), device=DEVICE).float())
    optimizer = offloadd.AdamW([("weight", weight)], **GROUPS)
    weight.grad = torch.full_like(weight, 1 + PART * (differing == "gradients"))
    with pytest.raises(offloadd.ConfigError, match=r"'weight'.*tensor_model_parallel"):
        optimizer.step()
    weight.tensor_model_parallel = True
    optimizer.step()
    assert optimizer.last_step.grad_norm**2 == pytest.approx(8 if differing == "weights" else 20)


def test_a_frozen_stage_votes_and_stages_are_wrapped_together():
    stage = nn.Linear(4, 1, device=DEVICE).requires_grad_(PART == 1)
    groups = [{"params": [stage.bias]}, {"params": [stage.weight]}]
    optimizer = offloadd.AdamW(groups, model_parallel_group=MODEL_GROUP)
    loss = offloadd.DataParallel(stage, optimizer)(torch.ones(4, device=DEVICE))
    if PART == 1:
        loss.backward()
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(5**0.5)
