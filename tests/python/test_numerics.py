import os

import offloadd
import pytest
import torch
from daemons import Daemon
from reference import (
    STATES,
    Reference,
    parameters,
    randomize_grads,
    relative_error,
    same_bits,
    snapshot,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
UNIT = 2.0**-24  # The largest relative error of one fp32 rounding.


def joined(tensors):
    return torch.cat([t.flatten() for t in tensors])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize("name", ["AdamW", "Adam"])
def test_200_steps_are_as_close_to_fp64_as_torch_is(device, dtype, clip, name, record_property):
    """docs/numerics.md explains the bounds."""
    params = parameters(
        (1,), (7,), (33, 65), (3, 5, 7), (0, 4), (), (5003,), dtype=dtype, device=device
    )
    settings = {"lr": 1e-2, "weight_decay": 0.1, "max_grad_norm": clip}
    ours = getattr(offloadd, name)(params, **settings)
    single, double = (
        Reference(params, getattr(torch.optim, name), kind, **settings)
        for kind in (torch.float32, torch.float64)
    )
    for _ in range(200):
        randomize_grads(params)
        ours.step()
        assert ours.last_step.grad_norm == pytest.approx(double.step(), rel=1e-12)
        assert ours.last_step.grad_norm == pytest.approx(single.step(), rel=16 * UNIT)
    for state in STATES:
        mine = joined(ours.read(p, state) for p in params)
        torchs, exact = (
            joined(r.read(i, state) for i in range(len(params))) for r in (single, double)
        )
        errors = (
            relative_error(mine, exact),
            relative_error(torchs, exact),
            relative_error(mine, torchs),
        )
        record_property(state, [error / UNIT for error in errors])
        assert errors[0] <= 1.5 * errors[1] + UNIT, state
        assert errors[2] <= 2.5 * errors[1] + UNIT, state
        assert errors[0] <= 200 * UNIT, state
    assert all(torch.equal(p.cpu(), ours.read(p, "master").to(dtype)) for p in params)


def test_threads_buckets_and_transport_change_no_bit(device):
    def train(address, bucket_size):
        torch.manual_seed(0)
        params = parameters((1_000_003,), (17,), dtype=torch.bfloat16, device=device)
        optimizer = offloadd.AdamW(params, max_grad_norm=1.0, address=address)
        offloadd.DataParallel(torch.nn.ParameterList(params), optimizer, bucket_size)
        norms = []
        for step in range(50):
            optimizer.param_groups[0]["betas"] = (0.9, 0.999) if step < 20 else (0.8, 0.95)
            randomize_grads(params, step)
            optimizer.step()
            norms.append(optimizer.last_step.grad_norm)
        state = snapshot(optimizer, params)
        optimizer.close()
        return norms, state

    with (
        Daemon("--threads", "1") as one,
        Daemon("--threads", "5", "--listen", "127.0.0.1:0") as five,
    ):
        norms, state = train(one.address, None)
        for address in (five.address, five.tcp):
            other_norms, other = train(address, None)
            assert other_norms == norms
            assert same_bits(other, state)
        assert same_bits(train(five.address, 70_000)[1], state)


@pytest.mark.parametrize(("name", "expected"), [("AdamW", 0.99), ("Adam", 0.9)])
def test_decay_is_decoupled_or_l2_as_the_name_says(name, expected):
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.zeros(3)
    getattr(offloadd, name)([weight], lr=0.1, weight_decay=0.1).step()
    assert weight.tolist() == pytest.approx([expected] * 3)


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_a_gradient_that_is_not_finite_skips_the_step_visibly(device, bad, caplog):
    params = parameters((300_000,), (3,), dtype=torch.bfloat16, device=device)
    optimizer, reference = offloadd.AdamW(params), Reference(params)
    for overflow in (False, True, False):
        before = snapshot(optimizer, params)
        randomize_grads(params)
        if overflow:
            params[0].grad[-1] = bad
        else:
            reference.step()
        optimizer.step()
        assert (
            optimizer.last_step.skipped
            == overflow
            == same_bits(before, snapshot(optimizer, params))
        )
    assert optimizer.last_step.number == 2
    assert caplog.text.count("not finite") == 1
    reference.assert_matches(optimizer)


def test_dynamic_loss_scale_has_hysteresis_a_window_and_a_floor():
    def make():
        return offloadd.AdamW([weight], loss_scale={"window": 4, "minimum": 16384})

    def scales(*gradients):
        for gradient in gradients:
            weight.grad = torch.full_like(weight, gradient)
            optimizer.step()
            yield optimizer.last_step.loss_scale

    (weight,) = parameters((2,), dtype=torch.float16)
    optimizer, inf = make(), float("inf")
    assert optimizer.scale(torch.tensor(2.0).half()) == 131072
    assert list(scales(inf, inf, 1, 1)) == [65536, 32768, 32768, 32768]
    assert optimizer.last_step.grad_norm == pytest.approx(2**0.5 / 32768)
    saved, optimizer = optimizer.state_dict(), make()
    optimizer.load_state_dict(saved)
    assert list(scales(1, 1, inf, inf, inf)) == [32768, 65536, 65536, 32768, 16384]
    with pytest.raises(offloadd.Error, match="lowest loss scale"):
        list(scales(inf))


def test_a_tensor_of_more_than_2_to_the_31_elements(device):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 64 << 30:
        pytest.skip("needs 64 GiB of RAM")
    weight = torch.nn.Parameter(torch.ones(2**31 + 33, dtype=torch.bfloat16, device=device))
    weight.grad = torch.zeros_like(weight)
    weight.grad[-1], weight.grad[0] = 3, -4
    optimizer = offloadd.AdamW([weight], lr=0.5, weight_decay=0)
    optimizer.step()
    optimizer.close()
    assert optimizer.last_step.grad_norm == 5
    assert (weight[0], weight[-1], weight[1:-1].min(), weight[1:-1].max()) == (1.5, 0.5, 1, 1)
