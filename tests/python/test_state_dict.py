import io
from pathlib import Path

import offloadd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from reference import Reference, parameters, randomize_grads, same_bits, snapshot
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


def train(optimizer, params, steps):
    for step in steps:
        randomize_grads(params, step)
        optimizer.step()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("weights_first", [True, False])
@pytest.mark.parametrize("saved_after", [0, 5])
def test_resuming_gives_the_same_bits(device, weights_first, saved_after):
    params = parameters((300, 1000), (7,), dtype=torch.bfloat16, device=device)
    optimizer = offloadd.AdamW(params, lr=0.01)
    train(optimizer, params, range(saved_after))
    weights, state = through_a_file(([p.detach() for p in params], optimizer.state_dict()))
    assert bool(state["state"]) == bool(saved_after)
    train(optimizer, params, range(saved_after, 10))

    fresh = parameters((300, 1000), (7,), dtype=torch.bfloat16, device=device)
    resumed = offloadd.AdamW(fresh, lr=5)
    loads = [
        lambda: [p.data.copy_(w) for p, w in zip(fresh, weights, strict=True)],
        lambda: resumed.load_state_dict(state),
    ]
    for load in loads if weights_first else reversed(loads):
        load()
    assert resumed.last_step.number == saved_after
    train(resumed, fresh, range(saved_after, 10))
    assert same_bits(snapshot(resumed, fresh), snapshot(optimizer, params))


def test_state_goes_to_torch_and_back():
    params = parameters((5, 3), (4,))
    reference = Reference(params, lr=0.01)
    optimizer = torch.optim.AdamW(params, lr=0.01)
    for kind in (torch.optim.AdamW, offloadd.AdamW) * 2:
        state, optimizer = through_a_file(optimizer.state_dict()), kind(params)
        optimizer.load_state_dict(state)
        for _ in range(3):
            randomize_grads(params)
            reference.step()
            optimizer.step()
    reference.assert_matches(optimizer)
    assert optimizer.last_step.number == 12


def test_loading_an_earlier_state_clears_what_came_after():
    params = parameters((50,), dtype=torch.bfloat16)
    optimizer = offloadd.AdamW(params)
    weights, empty = params[0].detach().clone(), optimizer.state_dict()
    train(optimizer, params, range(3))
    first = snapshot(optimizer, params)
    params[0].data.copy_(weights)
    optimizer.load_state_dict(empty)
    train(optimizer, params, range(3))
    assert same_bits(first, snapshot(optimizer, params))


def test_weights_that_are_not_the_saved_ones_win_with_a_warning(capfd):
    params, others = parameters((5,)), parameters((5,))
    optimizer, resumed = offloadd.AdamW(params, lr=0), offloadd.AdamW(others)
    train(optimizer, params, [0])
    resumed.load_state_dict(optimizer.state_dict())
    before = others[0].detach().clone()
    train(resumed, others, [1])
    assert torch.equal(others[0], before)
    assert "load the model's state too" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s["state"][1].pop("exp_avg_sq"), "param1' has no exp_avg_sq"),
        (lambda s: s["state"][1].update(master=torch.ones(3)), r"shape \[3\], not \[4\]"),
        (lambda s: s["state"][1].update(step=-1), "not a count"),
        (lambda s: s["state"].update({9: s["state"][0]}), "in no group"),
        (lambda s: s["param_groups"][0]["params"].pop(), "groups of"),
        (lambda s: s["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda s: s["offloadd"].update(version=3), "upgrade"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(damage, message):
    params = parameters((5,), (4,))
    optimizer = offloadd.AdamW(params)
    train(optimizer, params, [0])
    state = optimizer.state_dict()
    damage(state)
    train(optimizer, params, [1])
    before = snapshot(optimizer, params)
    with pytest.raises(offloadd.ConfigError, match=message):
        optimizer.load_state_dict(state)
    assert same_bits(before, snapshot(optimizer, params))


def test_format_1_loads():
    """The file holds one step on weights of 1, with gradients of 0.5 after unscaling."""
    weight = torch.nn.Parameter(torch.ones(3, dtype=torch.float16))
    optimizer = offloadd.AdamW([("w", weight)], loss_scale="dynamic")
    optimizer.load_state_dict(torch.load(Path(__file__).parent / "data/state_dict_v1.pt"))
    assert (optimizer.last_step.number, optimizer.last_step.loss_scale) == (1, 8)
    assert optimizer.param_groups[0]["lr"] == 0.125
    for state, value in {"master": 0.87375, "exp_avg": 0.05, "exp_avg_sq": 0.00025}.items():
        assert optimizer.read(weight, state).tolist() == pytest.approx([value] * 3)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_distributed_checkpoint_resumes_with_the_same_bits(tmp_path):
    def start():
        model = torch.nn.Linear(5, 3).bfloat16()
        return model, offloadd.AdamW(model.parameters())

    model, optimizer = start()
    train(optimizer, list(model.parameters()), range(3))
    optimizer.zero_grad()
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=tmp_path)
    fresh, resumed = start()
    state = dict(enumerate(get_state_dict(fresh, resumed)))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(fresh, resumed, model_state_dict=state[0], optim_state_dict=state[1])
    for stepper, module in ((optimizer, model), (resumed, fresh)):
        train(stepper, list(module.parameters()), [3])
    assert resumed.last_step.number == 4
    assert same_bits(snapshot(optimizer, model.parameters()), snapshot(resumed, fresh.parameters()))
