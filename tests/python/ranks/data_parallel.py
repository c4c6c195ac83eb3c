import copy

import offloadd
import pytest
import torch
import torch.distributed as dist
from daemons import Daemon
from reference import Gpt, Reference, parameters, relative_error, same_bits, snapshot
from torch import nn
from world import DEVICE, RANK, SIZE, node_address

several = pytest.mark.skipif(SIZE == 1, reason="needs several ranks")
ROUNDING = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 1e-5}

# Three ranks on two cores are slow, so they take each value once and not each pair.
PASSES_AND_CLIPS = [(1, 0.5), (4, None), *([(1, None), (4, 0.5)] if SIZE < 3 else [])]


def wrap(model, bucket_size=3000, overlap=True, address=None, **settings):
    optimizer = offloadd.AdamW(
        model.named_parameters(),
        process_group=dist.group.WORLD,
        address=address or node_address(),
        **settings,
    )
    return offloadd.DataParallel(model, optimizer, bucket_size, overlap), optimizer


def gradients_of(model, losses):
    """What one process gets by running every rank's passes: their fp32 sum over the world size."""
    sums = [None] * len(list(model.parameters()))
    for loss in losses:
        model.zero_grad()
        loss().backward()
        for i, param in enumerate(model.parameters()):
            if param.grad is not None:
                sums[i] = param.grad.float() / SIZE + (0 if sums[i] is None else sums[i])
    return sums


@pytest.mark.parametrize("reduce_dtype", [torch.float32, None], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("passes", "clip"), PASSES_AND_CLIPS)
def test_a_gpt_matches_one_process(passes, clip, dtype, reduce_dtype):
    """`tied` gets gradients taken at our weights, for tight bounds. `free` trains alone."""
    model = Gpt().to(DEVICE, dtype)
    probe, twin = copy.deepcopy(model), copy.deepcopy(model)
    settings = {"lr": 3e-3, "eps": 1e-4, "max_grad_norm": clip}
    scaling = {"initial": 256, "hysteresis": 1} if dtype == torch.float16 else None
    wrapped, optimizer = wrap(model, loss_scale=scaling, reduce_dtype=reduce_dtype, **settings)
    tied, free = Reference(model.parameters(), **settings), Reference(twin.parameters(), **settings)
    bound = ROUNDING[reduce_dtype or dtype] * max(SIZE - 1, 1)

    def expected(of, step, scale):
        batches = [Gpt.batch(step, r, p, device=DEVICE) for r in range(SIZE) for p in range(passes)]
        return [
            g / scale
            for g in gradients_of(of, [lambda b=b: of(b) / passes * scale for b in batches])
        ]

    for step in range(5):
        scale, overflow = optimizer.last_step.loss_scale, step == 2
        for number in range(passes):
            batch = Gpt.batch(step, RANK, number, device=DEVICE)
            loss = wrapped(batch)
            assert loss.item() == pytest.approx(twin(batch).item(), rel=2.0**-7)
            boost = 1e38 if overflow and RANK == SIZE - 1 and number == 0 else 1
            optimizer.scale(loss / passes * boost * boost).backward()
        probe.load_state_dict(model.state_dict())
        optimizer.step()
        assert optimizer.last_step.skipped == overflow
        if not overflow:
            norm = tied.step(expected(probe, step, scale))
            assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=bound)
            free.step(expected(twin, step, scale))
            for weight, master in zip(twin.parameters(), free.masters, strict=True):
                weight.data.copy_(master)
    assert (optimizer.last_step.number, optimizer.last_step.loss_scale) == (
        4,
        128 if scaling else 1,
    )
    tied.assert_matches(optimizer, 2 * bound, master_tolerance=10 * bound)
    optimizer.close()


def test_overlap_and_transport_change_no_bit():
    def train(overlap, remote):
        torch.manual_seed(0)
        model = Gpt().to(DEVICE, torch.bfloat16)
        wrapped, optimizer = wrap(model, 1000, overlap, node_address(remote), max_grad_norm=0.5)
        for step in range(6):
            wrapped(Gpt.batch(step, RANK, device=DEVICE)).backward()
            if step % 2:
                optimizer.step()
        state = snapshot(optimizer, model.parameters())
        optimizer.close()
        return state

    first, *others = (
        train(overlap, remote) for overlap in (False, True) for remote in (False, True)
    )
    assert all(same_bits(first, other) for other in others)


def test_four_passes_with_no_sync_give_their_mean():
    model = nn.Linear(1000, 1, bias=False, device=DEVICE)
    wrapped, optimizer = wrap(model)
    with wrapped.no_sync():
        for value in (1.0, 2.0, 3.0):
            (wrapped(torch.full((1000,), value, device=DEVICE)) / 4).backward()
    (wrapped(torch.full((1000,), 4.0, device=DEVICE)) / 4).backward()
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(79.057, abs=1e-3)
    assert optimizer.read(model.weight, "exp_avg").unique().tolist() == pytest.approx([0.25])
    optimizer.close()


class Experts(nn.Module):
    """Each rank uses its own expert, none the last. Layers run against their listed order."""

    def __init__(self):
        super().__init__()
        self.after = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
        self.before = nn.Linear(16, 16)
        self.single = nn.Parameter(torch.ones(1))

    def forward(self, step, rank):
        x = torch.randn(3, 16, generator=torch.Generator().manual_seed(step * 10 + rank)).to(DEVICE)
        return (
            self.after(self.experts[(step + rank) % 3](self.before(x))).square().mean()
            * self.single
        )


class Shared(Gpt):
    def __init__(self):
        super().__init__(shared=True)

    def forward(self, step, rank):
        return super().forward(Gpt.batch(step, rank, device=DEVICE))


@pytest.mark.parametrize("kind", [Experts, Shared])
@pytest.mark.parametrize("bucket_size", [200, 100_000])
def test_unused_early_and_repeated_gradients(kind, bucket_size):
    model = kind().to(DEVICE)
    probe = copy.deepcopy(model)
    wrapped, optimizer = wrap(model, bucket_size, eps=1e-4)
    reference = Reference(model.parameters(), eps=1e-4)
    for step in range(3):
        loss = wrapped(step, RANK)
        loss.backward()
        dist.all_reduce(loss.detach())  # The script's own collective must not meet one of ours.
        probe.load_state_dict(model.state_dict())
        optimizer.step()
        norm = reference.step(
            gradients_of(probe, [lambda r=r, s=step: probe(s, r) for r in range(SIZE)])
        )
        assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-5)
    reference.assert_matches(optimizer)
    optimizer.close()


def test_weights_and_buffers_come_from_the_first_rank_of_the_default_group():
    torch.manual_seed(RANK)
    model = nn.Sequential(
        nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4).requires_grad_(False)
    ).to(DEVICE)
    optimizer = offloadd.AdamW(model.parameters(), lr=0, weight_decay=0)
    wrapped = offloadd.DataParallel(model, optimizer)
    wrapped(torch.randn(8, 4, device=DEVICE)).sum().backward()
    optimizer.step()
    with torch.no_grad():
        wrapped.eval()(torch.randn(8, 4, device=DEVICE))
    for tensor in model.state_dict().values():
        first = tensor.clone()
        dist.broadcast(first, 0)
        assert torch.equal(tensor, first)
    torch.manual_seed(0)
    assert torch.equal(model[0].weight.cpu(), nn.Linear(4, 4).weight)
    optimizer.close()


def test_one_rank_may_read_the_weights_while_the_others_wait_in_a_barrier():
    model = nn.Linear(1000, 1, bias=False, device=DEVICE)
    wrapped, optimizer = wrap(model, lr=0.5, weight_decay=0)
    before = model.weight.detach().clone()
    wrapped(torch.ones(1000, device=DEVICE)).backward()
    optimizer.step()
    if RANK == 0:
        assert torch.allclose(model.state_dict()["weight"], before - 0.5)
    dist.barrier()
    optimizer.close()


def test_the_optimizer_alone_averages_and_its_state_loads_on_one_rank():
    params = parameters((1,), (700, 1000), (0,), device=DEVICE)
    optimizer = offloadd.AdamW(params, process_group=dist.group.WORLD)
    reference = Reference(params)
    for param in params:
        param.grad = torch.full_like(param, RANK + 1)
    optimizer.step()
    reference.step([torch.full_like(p, (SIZE + 1) / 2) for p in params])
    alone = offloadd.AdamW(params)
    alone.load_state_dict(optimizer.state_dict())
    reference.assert_matches(alone)
    assert (
        relative_error(alone.read(params[1], "exp_avg"), optimizer.read(params[1], "exp_avg")) == 0
    )


@several
def test_ranks_that_differ_are_told_where():
    (a, b, c), last = parameters((3,), (4,), (5,), device=DEVICE), RANK == SIZE - 1
    with pytest.raises(
        offloadd.ConfigError, match=rf"'b' \[4\].* rank {SIZE - 1} has tensor 'b' \[5\]"
    ):
        offloadd.AdamW([("a", a), ("b", c if last else b)], process_group=dist.group.WORLD)
    with pytest.raises(offloadd.ConfigError, match="no more tensors"):
        offloadd.AdamW([a] if last else [a, b], process_group=dist.group.WORLD)
    c.allreduce = False
    with pytest.raises(offloadd.ConfigError, match="expert of this rank alone"):
        offloadd.AdamW([c], process_group=dist.group.WORLD)
    optimizer = offloadd.AdamW([a], lr=0.5 if last else 0.1, process_group=dist.group.WORLD)
    a.grad = torch.ones_like(a)
    with pytest.raises(offloadd.ConfigError, match="differ in this step's settings"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(3**0.5)


@several
def test_one_ranks_refusal_or_lost_daemon_reaches_all():
    small, large = parameters((64,), (30_000_000,), device=DEVICE)
    small.grad = torch.ones_like(small)
    with Daemon("--memory-limit", "64MiB" if RANK == 1 else "4GiB") as daemon:
        optimizer = offloadd.AdamW([small], process_group=dist.group.WORLD, address=daemon.address)
        with pytest.raises(offloadd.CapacityError, match="--memory-limit 64"):
            optimizer.add_param_group({"params": [large]})
        assert daemon.ask("status")["memory_used_bytes"] < 11 << 20
        optimizer.step()
        assert optimizer.last_step.grad_norm == 8
        if RANK == 1:
            daemon.process.kill()
            daemon.process.wait()
        with pytest.raises(offloadd.DataLossError, match="lost the daemon"):
            optimizer.step()
        optimizer.close()


def test_ranks_may_make_different_numbers_of_passes_and_take_gradients_alone():
    model = nn.Linear(100, 1, bias=False, device=DEVICE)
    wrapped, optimizer = wrap(model)
    x = torch.ones(100, device=DEVICE)
    for _ in range(2):
        for _ in range(RANK):
            with wrapped.no_sync():
                wrapped(x).backward()
        wrapped(x).backward()
        if RANK == 0:
            torch.autograd.grad(model(x), [model.weight])
        optimizer.step()
        assert optimizer.last_step.grad_norm == pytest.approx(10 * (SIZE + 1) / 2)
    optimizer.close()


@several
def test_a_collective_call_on_one_rank_and_clipping_on_each_are_named(caplog):
    (weight,) = parameters((4,), device=DEVICE)
    optimizer = offloadd.AdamW([weight], process_group=dist.group.WORLD)
    weight.sum().backward()
    optimizer.step()
    assert "max_grad_norm" not in caplog.text
    nn.utils.clip_grad_norm_([weight], 1.0)
    with pytest.raises(offloadd.ConfigError, match=r"rank 0 reads .* while rank 1 runs"):
        optimizer.state_dict() if RANK == 0 else optimizer.step()
    optimizer.zero_grad()
    weight.sum().backward()
    nn.utils.clip_grad_norm_([weight], 1.0)
    optimizer.step()
    assert "max_grad_norm" in caplog.text
