"""released() and offload_states(), which free the device's memory for a while."""

import contextlib
import copy

import cpu_fsdp  # noqa: F401
import offloadd
import pytest
import torch
from forked import succeed
from offloadd._tensors import shards
from reference import same_bits
from torch import nn

refused = pytest.raises(offloadd.ConfigError, match="released")


def make(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 9), nn.BatchNorm1d(9), nn.Linear(9, 3), nn.Linear(3, 1))
    model[2].requires_grad_(False)
    return model.to(device)


def loss_of(model, step):
    weight = next(model.parameters())
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))
    return model(batch.to(weight.device, weight.dtype)).float().square().mean()


def storages_of(model):
    return [shards.local(tensor).untyped_storage() for tensor in model.parameters()]


def held_bytes(storages):
    return sum(storage.nbytes() for storage in storages)


def train(device, releases):
    model = make(device).bfloat16()
    optimizer = offloadd.AdamW(model.parameters(), lr=0.1)
    wrapped = offloadd.DataParallel(model, optimizer)
    for step in range(3):
        loss_of(wrapped, step).backward()
        optimizer.step()
        model[3].bias.data.add_(1)
        if releases:
            storages = [*storages_of(model), model[1].running_mean.untyped_storage()]
            with optimizer.released():
                assert held_bytes(storages) == 0
                litter = [torch.ones(72, device=device) for _ in range(9)]  # So that they move.
            del litter
    return [*model.state_dict().values(), optimizer.read(model[0].weight, "master")]


def test_training_has_the_same_bits_with_releases(device):
    assert same_bits(train(device, True), train(device, False))


def test_nothing_can_use_released_weights_and_nothing_is_lost(tmp_path):
    model = make()
    optimizer, before = offloadd.AdamW(model.parameters()), copy.deepcopy(model)
    with contextlib.suppress(KeyError), optimizer.released():
        for use in (
            optimizer.step,
            optimizer.released().__enter__,
            lambda: optimizer.save(tmp_path),
            lambda: loss_of(model, 0),
            lambda: model[2].weight.data,
            lambda: copy.deepcopy(model),
            model.state_dict,
        ):
            with refused:
                use()
        raise KeyError
    assert same_bits(model.parameters(), before.parameters())
    with optimizer.released():
        optimizer.close()
    assert same_bits(model.parameters(), before.parameters())


def test_waiting_gradients_and_views_are_kept(caplog):
    model = make()
    optimizer = offloadd.AdamW(model.parameters())
    loss_of(offloadd.DataParallel(model, optimizer), 0).backward()
    with pytest.raises(offloadd.ConfigError, match="gradients wait"), optimizer.released():
        pass
    optimizer.step()
    view = model[0].weight.data[0]
    values = view.clone()
    with optimizer.released():
        assert torch.equal(view, values)
    assert "not released" in caplog.text


def train_an_engine(_rank, stage, offloads):
    config = {"train_batch_size": 2, "zero_optimization": {"stage": stage}}
    engine = offloadd.initialize(model=make(), config=config | {"optimizer": {"type": "Adam"}})[0]
    teacher, seen = offloadd.initialize(model=make(), config=config)[0], []
    for step in range(2):
        loss = loss_of(engine, step)
        engine.offload_states(["contiguous_grad_buffer"] * offloads)
        engine.backward(loss)
        engine.step()
        for each in (engine, teacher) if offloads else ():
            storages = storages_of(each)
            each.offload_states()
            assert held_bytes(storages) == 0
            for model in (each, each.module):
                with refused:
                    loss_of(model, step)
            each.reload_states()
        if offloads:  # As OpenRLHF asks. The weights stay, and the buffers return by themselves.
            engine.optimizer.offload_states(["optim_states", "contiguous_grad_buffer"], "cpu")
        seen += [param.data.clone() for param in engine.parameters()]
        seen.append(loss_of(teacher, step).detach())
    with pytest.raises(offloadd.ConfigError, match="include only"):
        engine.offload_states(["weights"])
    return seen


def compare_engines(rank, stage):
    assert same_bits(train_an_engine(rank, stage, True), train_an_engine(rank, stage, False))


@pytest.mark.usefixtures("ranks_device")
@pytest.mark.parametrize("stage", [2, 3])
def test_engines_offload_and_reload_on_two_ranks(stage):
    succeed(2, compare_engines, stage)
