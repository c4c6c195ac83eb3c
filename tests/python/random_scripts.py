"""Seeded things that a script does to its model: before training, in its loss, and between steps.

Each is given a generator that draws alike on all ranks, and for both twins.
"""

import copy
import random
from unittest import mock

import offloadd
import torch
import torch.distributed as dist
import twins
from offloadd._sharding.host_carrier import HostCarrier
from random_models import RandomModel
from torch.nn.attention import SDPBackend, sdpa_kernel

STEPS = 3
PREPARATIONS, LOSSES, ACTIONS = [], [], []


def one_of(kinds):
    return lambda function: kinds.append(function) or function


def any_parameter(model, draw):
    return draw.choice(list(model.parameters()))


def any_but_embedding(model, draw):
    """The embedding always trains, so that each loss has a gradient."""
    return draw.choice(list(model.parts.parameters()))


@one_of(PREPARATIONS)
def mask_a_gradient(model, draw):
    param = any_parameter(model, draw)
    mask = twins.random(*param.shape, key=draw.randrange(99)) > 0
    if param.requires_grad:
        param.register_hook(lambda gradient: gradient * mask)


@one_of(PREPARATIONS)
def hook_a_forward_pass_with_a_weight(model, draw):
    param = any_parameter(model, draw)
    draw.choice(model.parts).register_forward_hook(lambda _, __, out: out + param.mean())


@one_of(PREPARATIONS)
def start_frozen(model, draw):
    any_but_embedding(model, draw).requires_grad_(False)


@one_of(PREPARATIONS)
def mark_a_leaf(model, draw):
    offloadd.utils.set_z3_leaf_modules(model, [type(draw.choice(model.parts))])


@one_of(LOSSES)
def one_call(model, batch, rank, param):
    return model(batch, rank)


@one_of(LOSSES)
def as_many_calls_as_the_rank(model, batch, rank, param):
    return sum(model(batch + 100 * call, rank) for call in range(rank + 1))


@one_of(LOSSES)
def with_a_penalty(model, batch, rank, param):
    return model(batch, rank) + 0.1 * param.square().sum()


@one_of(LOSSES)
def with_a_penalty_on_a_view(model, batch, rank, param):
    return model(batch, rank) + 0.1 * param.view(-1)[-3:].square().sum()


@one_of(LOSSES)
def with_a_penalty_on_one_rank(model, batch, rank, param):
    return model(batch, rank) + (0.1 * param.square().sum() if rank == 0 else 0)


@one_of(LOSSES)
def with_a_target_from_the_model(model, batch, rank, param):
    with torch.no_grad():
        target = model(batch + 100, rank)
    return (model(batch, rank) - 0.5 * target).square()


def allows_autograd_grad(model):
    return not any(getattr(each, "is_reentrant", False) for each in model.parts)


@one_of(LOSSES)
def with_a_gradient_penalty(model, batch, rank, param):
    with sdpa_kernel(SDPBackend.MATH):  # The others have no second derivative.
        loss = model(batch, rank)
    if not allows_autograd_grad(model):
        return loss
    (slope,) = torch.autograd.grad(loss, model.embedding.weight, create_graph=True)
    return loss + slope.square().sum()


@one_of(ACTIONS)
def freeze(run, draw):
    any_but_embedding(run.model, draw).requires_grad_(False)


@one_of(ACTIONS)
def unfreeze_all(run, draw):
    run.model.requires_grad_(True)


@one_of(ACTIONS)
def zero_the_modules_gradients(run, draw):
    run.model.zero_grad()


@one_of(ACTIONS)
def read_a_weight(run, draw):
    param = any_parameter(run.model, draw)
    readers = [torch.norm, torch.clone, lambda p: p.data.view(-1)[-1].item(), torch.Tensor.tolist]
    return torch.as_tensor(draw.choice(readers)(param)).detach()


@one_of(ACTIONS)
def read_a_moment(run, draw):
    return run.moment(any_parameter(run.model, draw), "exp_avg").clone()


@one_of(ACTIONS)
def read_gathered(run, draw):
    with run.gathered(params := list(run.model.parameters())):
        return [param.data.clone() for param in params]


@one_of(ACTIONS)
def write_gathered(run, draw):
    param, writer = any_parameter(run.model, draw), draw.randrange(dist.get_world_size())
    values = twins.random(*param.shape, key=draw.randrange(99))
    with run.gathered(param, modifier_rank=writer):
        if run.is_writer(writer):
            param.data.copy_(values)


@one_of(ACTIONS)
def write_directly(run, draw):
    param = any_parameter(run.model, draw)
    writers = [
        lambda: param.mul_(0.5),
        lambda: param.data.clamp_(-0.2, 0.2),
        lambda: param.view(-1)[-1:].add_(1),
        lambda: param.div_(param.norm() + 1),
        lambda: param.data.contiguous().view(-1)[:1].zero_(),
    ]
    with torch.no_grad():
        draw.choice(writers)()


@one_of(ACTIONS)
def initialize_a_slice(run, draw):
    torch.nn.init.zeros_(any_parameter(run.model, draw).view(-1)[-2:])


@one_of(ACTIONS)
def average_a_weight_over_the_ranks(run, draw):
    param = any_parameter(run.model, draw)
    dist.all_reduce(param.data)
    param.data /= dist.get_world_size()


@one_of(ACTIONS)
def mask_gradients_from_now_on(run, draw):
    def mask(param):
        if param.grad is not None:
            param.grad.view(-1)[:1] = 0

    if (param := any_parameter(run.model, draw)).requires_grad and param.dim() < 2:
        param.register_post_accumulate_grad_hook(mask)


@one_of(ACTIONS)
def evaluate_for_different_lengths(run, draw):
    """Ranks that make different numbers of calls have no barrier between them and the next step."""
    rank = dist.get_rank()
    with draw.choice([torch.no_grad, torch.inference_mode])():
        return [run.model(200 + call, rank).clone() for call in range(1 + rank)]


@one_of(ACTIONS)
def average_with_a_copy(run, draw):
    average = copy.deepcopy(run.model)
    with torch.no_grad():
        for mean, param in zip(average.parameters(), run.model.parameters(), strict=True):
            mean.mul_(0.25).add_(param, alpha=0.5)
        return average(300, dist.get_rank())


@one_of(ACTIONS)
def load_an_edited_state_dict(run, draw):
    state = run.model.state_dict()
    run.model.load_state_dict({name: tensor * 0.9 for name, tensor in state.items()})


@one_of(ACTIONS)
def ask_for_a_gradient(run, draw):
    if allows_autograd_grad(run.model):
        return torch.autograd.grad(run.model(400, dist.get_rank()), run.model.embedding.weight)
    return None


@one_of(ACTIONS)
def save_spoil_and_load(run, draw):
    param = any_parameter(run.model, draw)
    with run.restoring(), torch.no_grad():
        param.add_(1)


@one_of(ACTIONS)
def read_on_one_rank(run, draw):
    """The others serve it from their next call."""
    param = any_parameter(run.model, draw)
    return param.detach().sum() if dist.get_rank() == 0 else None


@one_of(ACTIONS)
def drop_a_graph(run, draw):
    return run.model(500, dist.get_rank()).item()


class Script:
    """All that one seed stands for."""

    def __init__(self, seed):
        draw = random.Random(f"script {seed}")
        self.seed, self.ranks = seed, draw.randint(1, 3)
        self.settings = {"passes": draw.randint(1, 2), "clip": draw.choice([0.0, 0.1])}
        self.settings["zero"] = draw.choice([{}, {"reduce_bucket_size": 64}])
        self._builds_sharded = draw.random() < 0.25
        self._offloads_weights = draw.random() < 0.3
        self._preparations = draw.sample(PREPARATIONS, draw.randint(0, 2))
        self._loss = draw.choice(LOSSES)
        self._actions = [draw.choices(ACTIONS, k=draw.randint(0, 2)) for _ in range(STEPS)]
        self._reuse_distance = draw.choice([0, 600, 1e9])
        self._least_host_bytes = draw.choice([0, 256, 1 << 20])  # From all weights to none.

    def __str__(self):
        parts = [type(each).__name__ for each in RandomModel(self.seed).parts]
        steps = [[action.__name__ for action in each] for each in self._actions]
        prepared = [each.__name__ for each in self._preparations]
        return (
            f"{self.ranks} ranks {self.settings} {parts} {prepared} {self._loss.__name__} {steps}"
        )

    def make(self, is_sharded):
        with offloadd.zero.Init(enabled=is_sharded):
            model, draw = RandomModel(self.seed), random.Random(self.seed)
        for prepare in self._preparations:
            prepare(model, draw)
        return model

    def play(self, run):
        draw, seen = random.Random(self.seed), []
        param = any_parameter(run.model, draw)
        for step, actions in enumerate(self._actions):
            seen += [action(run, draw) for action in actions]
            seen.append(run.train(lambda *place: self._loss(*place, param), step))
        return seen

    def compare(self, stage):
        settings = copy.deepcopy(self.settings)
        if stage == 3 and self._offloads_weights:
            settings["zero"]["offload_param"] = {"device": "cpu"}
        settings["zero"]["stage3_max_reuse_distance"] = self._reuse_distance
        sharded = iter([stage == 3 and self._builds_sharded, False])  # The engine's comes first.
        with mock.patch.object(HostCarrier, "least_bytes", self._least_host_bytes):
            twins.compare(lambda: self.make(next(sharded)), self.play, stage=stage, **settings)
