"""SGD, Adagrad and Lion, and Adam without bias correction."""

from pathlib import Path

import offloadd
import pytest
import torch
from daemons import Daemon, run
from reference import Reference, parameters, randomize_grads, relative_error

SHAPES = ((1,), (33, 65), (0,), (140_000,))


class Lion(torch.optim.Optimizer):
    """The paper's formulas."""

    def __init__(self, params, lr, betas=(0.9, 0.99), weight_decay=0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def step(self):
        for group in self.param_groups:
            first, second = group["betas"]
            for p in group["params"]:
                m = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
                direction = (first * m + (1 - first) * p.grad).sign()
                p -= group["lr"] * (direction + group["weight_decay"] * p)
                m.copy_(second * m + (1 - second) * p.grad)


CASES = [
    ("SGD", "momentum_buffer", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", "momentum_buffer", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("SGD", "momentum_buffer", {}),
    ("Adagrad", "sum", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("Adagrad", "sum", {}),
    ("Lion", "exp_avg", {"betas": (0.9, 0.95), "weight_decay": 0.1}),
]


@pytest.mark.parametrize("storage", ["ram", "nvme"])
@pytest.mark.parametrize(("name", "state", "settings"), CASES)
def test_it_follows_torch_through_a_checkpoint_and_a_state_dict(
    device, tmp_path, storage, name, state, settings
):
    params = parameters(*SHAPES, device=device)
    settings = {"lr": 0.01, "max_grad_norm": 100.0, **settings}
    reference = Reference(params, getattr(torch.optim, name, Lion), torch.float64, **settings)
    optimizer = getattr(offloadd, name)(params, storage=storage, **settings)
    for step in range(9):
        randomize_grads(params, step)
        optimizer.step()
        assert optimizer.last_step.grad_norm == pytest.approx(reference.step(), rel=1e-12)
        if step == 2:
            optimizer.save(tmp_path)
            optimizer = getattr(offloadd, name)(params, max_grad_norm=100.0, storage=storage)
            optimizer.load(tmp_path)
        if step == 5:
            saved = optimizer.state_dict()
            optimizer = getattr(offloadd, name)(params, max_grad_norm=100.0)
            optimizer.load_state_dict(saved)
    for index, param in enumerate(params):
        # Where Lion's blend is nearly zero, fp32 may take the other sign.
        bound = 2e-4 if name == "Lion" else 1e-6
        assert relative_error(optimizer.read(param, "master"), reference.masters[index]) < bound
        assert relative_error(optimizer.read(param, state), reference.read(index, state)) < 1e-6


@pytest.mark.parametrize(("name", "state", "settings"), CASES[:4])
def test_it_goes_on_from_torchs_state_dict(name, state, settings):
    params = parameters((5, 3))
    reference = Reference(params, getattr(torch.optim, name), lr=0.1, **settings)
    randomize_grads(params)
    reference.step()
    params[0].data.copy_(reference.masters[0])
    optimizer = getattr(offloadd, name)(params)
    optimizer.load_state_dict(reference.optimizer.state_dict())
    optimizer.step()
    reference.step()
    assert torch.allclose(params[0], reference.masters[0])
    assert torch.allclose(optimizer.read(params[0], state), reference.read(0, state))


def test_lion_leaves_a_weight_whose_blend_is_zero_and_takes_ten_bytes_a_parameter():
    (param,) = parameters((4_000_000,), dtype=torch.bfloat16)
    before, param.grad = param.detach().clone(), torch.zeros_like(param)
    with Daemon() as daemon:
        optimizer = offloadd.Lion([param], lr=1, address=daemon.address)
        optimizer.step()
        assert torch.equal(param, before)
        assert 10 < (daemon.ask("status")["memory_used_bytes"] - (10 << 20)) / param.numel() < 10.1
        optimizer.close()


def test_adam_can_leave_out_bias_correction():
    param = torch.nn.Parameter(torch.zeros(1))
    optimizer = offloadd.Adam([{"params": [param], "bias_correction": False}], lr=1, eps=0)
    param.grad = torch.ones(1)
    optimizer.step()
    assert param.item() == pytest.approx(-0.1 / 0.001**0.5)


def test_another_algorithms_state_is_refused(tmp_path):
    params = parameters((4,))
    first = offloadd.Lion(params, job="lion")
    randomize_grads(params)
    first.step()
    first.save(tmp_path)
    with pytest.raises(offloadd.ConfigError, match="is of Lion, not SGD"):
        offloadd.SGD(params).load(tmp_path)
    with pytest.raises(offloadd.ConfigError, match="is of Lion, not Adam"):
        offloadd.AdamW(params, job="lion", resume=True)
    with pytest.raises(offloadd.ConfigError, match="no state 'exp_avg_sq'"):
        first.read(params[0], "exp_avg_sq")
    with pytest.raises(offloadd.ConfigError, match="nesterov needs a momentum"):
        offloadd.SGD(params, nesterov=True)
    first.step()
    first.close()


def test_a_checkpoint_of_version_2_loads():
    (param,) = parameters((3, 40), dtype=torch.bfloat16)
    optimizer = offloadd.SGD([("w", param)])
    optimizer.load(Path(__file__).parent / "data" / "checkpoint_v2")
    # Two steps with lr 0.25 and a momentum of 0.5, from ones, on gradients of 2.
    assert optimizer.param_groups[0]["momentum"] == 0.5
    assert (param == 1 - 0.25 * (2 + 3)).all()
    assert (optimizer.read(param, "momentum_buffer") == 3).all()


def test_each_instruction_set_can_be_chosen_and_one_that_the_cpu_lacks_is_refused(tmp_path):
    refusal = run("offloadd", "--socket", tmp_path / "s", "--simd", "rvv")
    assert refusal.returncode == 1
    masters = []
    for name in refusal.stderr.strip().split("only ")[1].split(", "):
        with Daemon("--simd", name.lower()) as daemon:
            assert f"({name})" in daemon.log
            torch.manual_seed(0)
            params = parameters((1001,), dtype=torch.float16)
            optimizer = offloadd.AdamW(params, address=daemon.address)
            randomize_grads(params)
            optimizer.step()
            masters.append(optimizer.read(params[0], "master"))
            optimizer.close()
    assert all(relative_error(master, masters[0]) < 2.0**-23 for master in masters)
