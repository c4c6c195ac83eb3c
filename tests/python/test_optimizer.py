"""offloadd.AdamW alone, as a drop-in torch optimizer."""

import copy
import os

import offloadd
import pytest
import torch
from daemons import Daemon
from reference import Gpt, Reference, parameters, randomize_grads, same_bits, snapshot
from torch import nn


def step_both(optimizer, reference, params=None):
    randomize_grads(reference.params if params is None else params)
    expected = reference.step()
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(expected, rel=1e-5)
    optimizer.zero_grad()


def test_stock_schedulers_drive_live_groups(device):
    params = parameters((5, 3), (4,), device=device)
    optimizer, reference = offloadd.AdamW(params), Reference(params)
    schedules = [
        torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=9)
        for o in (optimizer, reference.optimizer)
    ]
    for _ in range(8):
        step_both(optimizer, reference)
        for schedule in schedules:
            schedule.step()
    reference.assert_matches(optimizer)


def test_groups_may_be_empty_differ_or_come_later(device):
    a, b, c = parameters((5,), (6,), (7,), device=device)
    groups = [
        {"params": []},
        {"params": [a], "lr": torch.tensor(0.1)},
        {"params": [b], "maximize": True},
    ]
    optimizer = offloadd.AdamW(groups)
    references = [Reference([a], lr=0.1), Reference([b], maximize=True)]
    for step in range(8):
        if step == 5:
            optimizer.add_param_group({"params": [c], "weight_decay": 0.5})
            references.append(Reference([c], weight_decay=0.5))
        randomize_grads([a, b, c])
        for stepper in (*references, optimizer):
            stepper.step()
    for reference in references:
        reference.assert_matches(optimizer)


def test_frozen_parameters_take_no_state_until_they_train(device):
    frozen, small = parameters((10_000_000,), (50_000,), device=device)
    before = frozen.requires_grad_(False).clone()
    with Daemon() as daemon:
        optimizer = offloadd.AdamW([frozen, small], weight_decay=0.5, address=daemon.address)
        reference = Reference([frozen, small], dtype=torch.float64, weight_decay=0.5)
        step_both(optimizer, reference, [small])
        assert daemon.ask("jobs")["jobs"][0]["shards"][0]["parameters"] == 50_000
        assert torch.equal(frozen, before)
        frozen.requires_grad_(True)
        step_both(optimizer, reference)
        reference.assert_matches(optimizer)


def test_an_unused_parameter_keeps_its_weights_and_its_own_step_count(device):
    params = parameters((40,), (50,), (60,), device=device)
    optimizer, reference = offloadd.AdamW(params, lr=0.1), Reference(params, lr=0.1)
    for used in ([0, 2], [1], [0, 1, 2], [], [2]):
        step_both(optimizer, reference, [params[i] for i in used])
    reference.assert_matches(optimizer)


def test_non_contiguous_and_mixed_dtype_parameters(device):
    whole = torch.randn(6, 10, device=device)
    gaps = whole[:, 1::2].clone()
    params = [
        nn.Parameter(whole[:, ::2]),
        nn.Parameter(torch.randn(33, 65, device=device).bfloat16().T),
        nn.Parameter(
            torch.randn(2, 3, 4, 5, device=device).half().to(memory_format=torch.channels_last)
        ),
        nn.Parameter(torch.randn(20, device=device).bfloat16()[1:]),
        *parameters((15,), device=device),
    ]
    optimizer, reference = offloadd.AdamW(params, lr=0.1), Reference(params, lr=0.1)
    for _ in range(3):
        step_both(optimizer, reference)
    reference.assert_matches(optimizer)
    assert torch.equal(whole[:, 1::2], gaps)
    assert not params[1].is_contiguous()


def test_a_tied_weight_is_updated_once(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = offloadd.AdamW(model.named_parameters(remove_duplicate=False))
    reference = Reference(model.parameters())
    step_both(optimizer, reference)
    reference.assert_matches(optimizer)


@pytest.mark.parametrize("how", ["load_state_dict", "data.copy_", "data ="])
def test_weights_loaded_after_the_optimizer_was_made_are_the_ones_trained(device, how):
    model, source = (Gpt().to(device, torch.bfloat16) for _ in range(2))
    optimizer = offloadd.AdamW(model.named_parameters())
    for param, new in zip(model.parameters(), source.parameters(), strict=True):
        if how == "data.copy_":
            param.data.copy_(new)
        elif how == "data =":
            param.data = new.detach().clone()
    if how == "load_state_dict":
        model.load_state_dict(source.state_dict())
    reference = Reference(model.parameters())
    step_both(optimizer, reference)
    reference.assert_matches(optimizer)


def test_an_edit_between_steps_reaches_the_master_and_the_rest_keeps_its_precision(device):
    params = parameters((100,), (100,), dtype=torch.bfloat16, device=device)
    optimizer, reference = offloadd.AdamW(params), Reference(params)
    for step in range(4):
        step_both(optimizer, reference)
        params[1].data[step] = reference.masters[1][step] = 0.5
    step_both(optimizer, reference)
    reference.assert_matches(optimizer)


def test_state_follows_a_model_that_changes_dtype_and_device(device):
    model = nn.Linear(5, 3)
    optimizer, reference = offloadd.AdamW(model.parameters()), Reference(model.parameters())
    step_both(optimizer, reference)
    model.to(device, torch.bfloat16)
    step_both(optimizer, reference)
    reference.assert_matches(optimizer)
    assert optimizer.last_step.number == 2


def test_a_model_made_on_the_meta_device_trains_once_it_is_real():
    model = nn.Linear(5, 3, device="meta")
    optimizer = offloadd.AdamW(model.parameters())
    for param in model.parameters():
        torch.utils.swap_tensors(param, nn.Parameter(torch.randn(param.shape)))
    reference = Reference(model.parameters())
    step_both(optimizer, reference)
    reference.assert_matches(optimizer)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_and_stock_clipping(device, unscale_first):
    (weight,) = parameters((9,), device=device)
    optimizer, reference = offloadd.AdamW([weight]), Reference([weight])
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    for factor in (1.0, float("inf"), 3.0):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_([weight], 2.0)  # This hides the overflow from the daemon.
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.last_step.skipped == (factor == float("inf"))
        if not optimizer.last_step.skipped:
            reference.step([torch.full((9,), min(factor, 2.0) if unscale_first else factor)])
    assert scaler.get_scale() == 512
    reference.assert_matches(optimizer)


@pytest.mark.parametrize("transport", ["address", "tcp"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_neither_use_nor_disturb_the_job(daemon, transport):
    params = parameters((8,))
    optimizer = offloadd.AdamW(params, address=getattr(daemon, transport))
    reference = Reference(params)
    loader = torch.utils.data.DataLoader(range(3), num_workers=1, multiprocessing_context="fork")
    for _ in loader:
        step_both(optimizer, reference)
    if (child := os.fork()) == 0:
        try:
            optimizer.step()
        except offloadd.Error as error:
            optimizer.close()
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    step_both(optimizer, reference)
    reference.assert_matches(optimizer)


def test_last_step_reports_closure_extra_and_times():
    (weight,) = parameters((3,))
    optimizer = offloadd.AdamW([weight])
    assert (optimizer.last_step.number, optimizer.last_step.extra) == (0, None)
    assert optimizer.step(lambda: weight.sum().backward() or 7, extra=b"a\0b") == 7
    optimizer.close()
    last = optimizer.last_step
    assert (last.number, last.extra, last.skipped, last.loss_scale) == (1, b"a\0b", False, 1)
    assert all(took > 0 for took in (last.seconds.send, last.seconds.update, last.seconds["wait"]))
    with pytest.raises(offloadd.Error, match="closed"):
        optimizer.step()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": -1}, "lr is -1"),
        ({"betas": (0.9, 1)}, "beta2"),
        ({"betas": 0.9}, "two betas"),
        ({"eps": float("nan")}, "eps"),
        ({"amsgrad": True}, "amsgrad"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"loss_scale": "auto"}, "loss_scale"),
        ({"loss_scale": {"windw": 3}}, "windw"),
        ({"process_group": "world"}, "process_group"),
        ({"reduce_dtype": torch.float16}, "reduce_dtype"),
        ({"address": "nonsense"}, "HOST:PORT"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(offloadd.ConfigError, match=message):
        offloadd.AdamW(parameters((2,)), **settings)


def test_a_refused_call_loses_nothing():
    params = parameters((4,), (5, 2))
    optimizer, reference = offloadd.AdamW(params), Reference(params)
    step_both(optimizer, reference)
    before = snapshot(optimizer, params)
    randomize_grads(params)
    with pytest.raises(offloadd.ConfigError, match="extra has"):
        optimizer.step(extra=bytes(17 << 20))
    params[0].grad = params[0].grad.to_sparse()
    with pytest.raises(offloadd.ConfigError, match=r"param0.*sparse"):
        optimizer.step()
    with pytest.raises(offloadd.ConfigError, match="float64"):
        optimizer.add_param_group({"params": parameters((2,), dtype=torch.float64)})
    with pytest.raises(offloadd.ConfigError, match="state_dict"):
        copy.deepcopy(optimizer)
    assert same_bits(before, snapshot(optimizer, params))
    step_both(optimizer, reference)
    reference.assert_matches(optimizer)


def test_two_parameters_on_one_memory_are_refused():
    (encoder,) = parameters((3, 4))
    with pytest.raises(offloadd.ConfigError, match="'a' and 'b' share memory"):
        offloadd.AdamW([("a", encoder), ("b", nn.Parameter(encoder.T))])


def test_a_step_spoils_only_the_graphs_of_what_it_updated():
    a, b = parameters((3,), (3,))
    optimizer = offloadd.AdamW([a, b])
    first, stale, other = (p.square().sum() for p in (a, a, b))
    first.backward()
    optimizer.step()
    other.backward()
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


def test_a_parameter_whose_memory_was_freed_is_refused():
    param = torch.nn.Parameter(torch.ones(1 << 16))
    optimizer = offloadd.AdamW([param])
    param.grad = torch.ones_like(param)
    param.untyped_storage().resize_(0)
    with pytest.raises(offloadd.ConfigError, match="has been freed"):
        optimizer.step()


def test_weights_that_are_not_aligned_train():
    memory = torch.frombuffer(bytearray(41), dtype=torch.float32, offset=1)
    weight = torch.nn.Parameter(memory)
    optimizer = offloadd.SGD([weight], lr=1)
    for _ in range(2):
        weight.grad = torch.ones(10)
        optimizer.step()
    assert memory.tolist() == [-2] * 10
