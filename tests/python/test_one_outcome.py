"""An error that one rank finds alone reaches all ranks, and all go on in step."""

import offloadd
import pytest
import torch
import torch.distributed as dist
from forked import succeed
from test_interrupts import NoRoomToCopy
from torch import nn


def spoil(fault, optimizer, weight):
    """Returns the arguments of step()."""
    if fault == "lr is nan":
        optimizer.param_groups[0]["lr"] = float("nan")
    elif fault == "max_grad_norm":
        optimizer.max_grad_norm = -1
    elif fault == "sparse":
        weight.grad = weight.grad.to_sparse()
    elif fault == "out of memory":
        weight.grad = weight.grad.as_subclass(NoRoomToCopy)
    return {"extra": "text"} if fault == "extra must be" else {}


def skip_refused_steps(rank, group):
    first, last = (nn.Parameter(torch.zeros(4)) for _ in range(2))
    first.tensor_model_parallel = last.tensor_model_parallel = True
    optimizer = offloadd.SGD([first, last], lr=1, **{group: dist.group.WORLD})
    faults = ("lr is nan", "max_grad_norm", "sparse", "out of memory", "extra must be")
    for done, fault in enumerate(faults):
        first.grad, last.grad = torch.full((4,), 100.0), torch.full((4,), 100.0)
        arguments = spoil(fault, optimizer, first) if rank == 1 else {}
        kind = torch.OutOfMemoryError if rank == 1 else offloadd.CapacityError
        with pytest.raises(kind if "memory" in fault else offloadd.ConfigError, match=fault):
            optimizer.step(**arguments)
        optimizer.param_groups[0]["lr"], optimizer.max_grad_norm = 1, None
        first.grad, last.grad = torch.ones(4), torch.ones(4)
        optimizer.step()
        assert first[0] == last[0] == -1 - done, fault


@pytest.mark.parametrize("group", ["process_group", "model_parallel_group"])
def test_a_step_that_one_rank_refuses_is_refused_on_all(group):
    succeed(2, skip_refused_steps, group)


def refuse_other_calls(rank, folder):
    def mine(good, bad):
        return bad if rank == 1 else good

    world, weight = dist.group.WORLD, nn.Parameter(torch.zeros(4))
    wide = nn.Parameter(torch.zeros(4, dtype=mine(torch.float32, torch.float64)))
    with pytest.raises(offloadd.ConfigError, match="float64"):
        offloadd.SGD([wide], process_group=world)
    optimizer = offloadd.SGD([weight], lr=1, process_group=world)
    weight.grad = torch.ones(4)
    optimizer.step()
    optimizer.save(folder)
    state, other = optimizer.state_dict(), nn.Parameter(torch.zeros(4))
    optimizer.step()
    for words, call in {
        "must be a folder": lambda: optimizer.save(mine(folder, None)),
        "NUL": lambda: optimizer.load(mine(folder, "\0")),
        "no state 'speed'": lambda: optimizer.read(weight, mine("master", "speed")),
        "an optimizer's state dict has": lambda: optimizer.load_state_dict(mine(state, {})),
        "lr is -1": lambda: optimizer.add_param_group({"params": [other], "lr": mine(1, -1)}),
        "float64": lambda: optimizer.add_param_group({"params": [wide]}),
    }.items():
        with pytest.raises(offloadd.ConfigError, match=words):
            call()
    optimizer.step()
    return len(optimizer.param_groups), optimizer.last_step.number, weight[0].item()


def test_any_other_call_that_one_rank_refuses_is_refused_on_all(tmp_path):
    assert succeed(2, refuse_other_calls, tmp_path) == [(1, 3, -3)] * 2


def skip_a_batch(rank, place):
    """Rank 1 runs out of memory in the second batch. The loop catches that, and goes on."""

    def fail(*_):
        if rank == 1 and batch == 10:
            raise torch.OutOfMemoryError("out of memory")

    def backward():
        fail() if place == "closure" else None
        hidden = wrapped(torch.full((1,), float(batch)))
        if place == "early in backward":
            hidden.register_hook(fail)
        hidden.backward()

    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1))
    nn.init.zeros_(model[0].weight)
    nn.init.ones_(model[1].weight.requires_grad_(False))
    optimizer = offloadd.SGD(model.parameters(), lr=1)
    wrapped = offloadd.DataParallel(model, optimizer, bucket_size=16)
    if place == "pre-hook":
        optimizer.register_step_pre_hook(fail)
    elif place == "late in backward":
        model[0].register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)
    seen = []
    for batch in (1, 10, 100):  # noqa: B007
        try:
            optimizer.step(backward) if place == "closure" else (backward(), optimizer.step())
            seen.append(model[0].weight.item())
        except (torch.OutOfMemoryError, offloadd.Error):
            seen.append("skipped")
            optimizer.zero_grad()
    return seen


def skip_everywhere(rank):
    places = ("closure", "pre-hook", "early in backward", "late in backward")
    return [skip_a_batch(rank, place) for place in places]


def test_a_batch_that_fails_on_one_rank_is_skipped_on_all():
    assert succeed(2, skip_everywhere) == [[[-1, "skipped", -101]] * 4] * 2


def fail_halfway_through_a_state_dict(rank, group):
    weight = nn.Parameter(torch.zeros(4))
    optimizer = offloadd.AdamW([weight], **{group: dist.group.WORLD})
    weight.grad = torch.ones(4)
    optimizer.step()
    good, bad = optimizer.state_dict(), optimizer.state_dict()
    optimizer.step()
    if rank == 1 and group == "process_group":
        bad["state"][0]["exp_avg_sq"] = bad["state"][0]["exp_avg_sq"].as_subclass(NoRoomToCopy)
    elif rank == 1:
        bad["param_groups"][0]["lr"] = -1
    with pytest.raises((torch.OutOfMemoryError, offloadd.CapacityError, offloadd.ConfigError)):
        optimizer.load_state_dict(bad)
    optimizer.load_state_dict(good)
    optimizer.step()
    return optimizer.last_step.number


@pytest.mark.parametrize("group", ["process_group", "model_parallel_group"])
def test_a_state_dict_that_fails_on_one_rank_can_be_loaded_again(group):
    assert succeed(2, fail_halfway_through_a_state_dict, group) == [2, 2]
