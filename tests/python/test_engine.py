"""offloadd.initialize and its engine."""

import argparse
import copy
import csv
import dataclasses
import gc
import os
import random
import types
from pathlib import Path

import numpy
import offloadd
import pytest
import torch
import torch.distributed as dist
from forked import succeed
from offloadd._engine.launch import own_device
from reference import Gpt, Reference, same_bits, snapshot
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

ADAM = {"type": "Adam", "params": {"lr": 0.01}}
WARMUP = {"type": "WarmupLR", "params": {"warmup_num_steps": 8}}
pytestmark = pytest.mark.usefixtures("ranks_device", "no_group_afterwards")


def start(model=None, given=None, **config):
    config = {"train_micro_batch_size_per_gpu": 4, "optimizer": ADAM, **config}
    return offloadd.initialize(model=model or Gpt(), config=config, **(given or {}))[0]


def train(engine, passes):
    for _ in range(passes):
        engine.backward(engine(Gpt.batch(engine.micro_steps, device=engine.device)))
        engine.step()
    return snapshot(engine.optimizer, engine.parameters())


def line(width=1000):
    model = nn.Linear(width, 1, bias=False)
    nn.init.ones_(model.weight)
    return model


def feed(engine, value):
    weight = engine.module.weight
    return engine(torch.full(weight.shape, value, dtype=weight.dtype, device=engine.device))


@pytest.mark.parametrize("how", ["engine", "scale", "bare", "around"])
def test_four_passes_give_their_mean_whatever_zero_grad_the_script_calls(how):
    engine = start(line(), gradient_accumulation_steps=4, gradient_clipping=0)
    boundaries = []
    for value in (1.0, 2.0, 3.0, 4.0):
        for owner in (engine, engine.optimizer, engine.module):
            owner.zero_grad()
        loss = feed(engine, value)
        if how == "around":
            loss = engine.module(torch.full((1000,), value, device=engine.device))
        if how in ("engine", "around"):
            assert engine.backward(loss).item() == 250 * value
        else:
            (engine.scale(loss) if how == "scale" else loss).backward()
        boundaries.append(engine.is_gradient_accumulation_boundary())
        engine.step()
        assert engine.was_step_applied() == boundaries[-1]
    assert boundaries == [False, False, False, True]
    assert engine.get_global_grad_norm() == pytest.approx(79.057, abs=1e-3)
    assert torch.allclose(
        engine.optimizer.read(engine.module.weight, "exp_avg"), torch.tensor(0.25)
    )
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (1, 4, 16)


@pytest.mark.parametrize(
    ("kind", "params", "weight"),
    [("AdamW", {}, 0.99), ("Adam", {}, 0.99), ("Adam", {"adam_w_mode": False}, 0.9)],
)
def test_decay_is_decoupled_unless_adam_w_mode_is_false(kind, params, weight):
    params = {"lr": 0.1, "weight_decay": 0.1, **params}
    engine = start(line(1), optimizer={"type": kind, "params": params})
    engine.backward(feed(engine, 0.0))
    engine.step()
    assert engine.module.weight.item() == pytest.approx(weight)


def test_stages_0_to_2_are_the_same_here():
    def result(stage):
        torch.manual_seed(0)
        return train(start(zero_optimization={"stage": stage}), 3)

    assert same_bits(result(0), result(2))
    assert same_bits(result(1), result(2))


def test_the_loss_scaler_is_deepspeeds_and_survives_a_checkpoint(tmp_path):
    fp16 = {"enabled": True, "loss_scale_window": 4, "min_loss_scale": 16384}

    def scales(engine, values):
        for value in values:
            engine.backward(feed(engine, value))
            engine.step()
            yield engine.optimizer.loss_scale / 1024

    engine = start(line(1), fp16=fp16, scheduler=WARMUP)
    assert list(scales(engine, [9, 9, 0, 0])) == [64, 32, 32, 32]
    assert (engine.skipped_steps, engine.lr_scheduler.last_batch_iteration) == (2, 1)
    engine.save_checkpoint(tmp_path)
    engine = start(line(1), fp16=fp16)
    engine.load_checkpoint(tmp_path)
    assert list(scales(engine, [0, 0, 0, 9, 9, 9])) == [32, 32, 64, 64, 32, 16]
    with pytest.raises(offloadd.Error, match="lowest loss scale"):
        list(scales(engine, [9]))
    engine = start(line(1), fp16=fp16)
    feed(engine, 0).backward()
    with pytest.raises(offloadd.ConfigError, match=r"engine\.backward"):
        engine.step()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, offloadd.AdamW])
def test_a_callers_optimizer_goes_on_with_its_state_and_its_scheduler(kind):
    model = Gpt().to("cuda" if torch.cuda.is_available() else "cpu")
    settings = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}
    theirs = kind(model.parameters(), **settings)
    reference = Reference(model.parameters(), getattr(torch.optim, kind.__name__), **settings)
    schedulers = [torch.optim.lr_scheduler.StepLR(o, 1, 0.5) for o in (theirs, reference.optimizer)]
    model(Gpt.batch(0, device=model.position.device)).backward()
    reference.step()
    theirs.step()
    twin = copy.deepcopy(model)
    engine = start(model, {"optimizer": theirs}, gradient_clipping=0)
    for step in range(3):
        batch = Gpt.batch(step, device=engine.device)
        twin.load_state_dict(model.state_dict())
        reference.step(torch.autograd.grad(twin(batch), list(twin.parameters())))
        engine.backward(engine(batch))
        engine.step()
        for scheduler in schedulers:
            scheduler.step()
    assert engine.get_lr() == [0.01 / 8]
    reference.assert_matches(engine.optimizer)


def test_what_cannot_be_honoured_is_refused_before_the_model_changes():
    class Mine(torch.optim.AdamW):
        def step(self):
            pass

    model = Gpt()
    for given, config, message in [
        ({"optimizer": torch.optim.RMSprop(model.parameters())}, {}, "RMSprop has no counterpart"),
        ({"optimizer": Mine(model.parameters())}, {}, "Mine has no counterpart"),
        ({"args": argparse.Namespace(deepspeed_config="x")}, {}, "2 configs"),
        ({}, {"optimizer": {"type": "Adam", "params": {"lr": "auto"}}}, "optimizer.params.lr"),
        ({}, {"optimizer": {"type": "Lamb"}}, "Lamb"),
    ]:
        with pytest.raises(offloadd.ConfigError, match=message):
            start(model, given, bf16={"enabled": True}, **config)
        assert model.position.dtype == torch.float32
    nvme = {"offload_optimizer": {"device": "nvme", "nvme_path": "/dev/null/disk"}}
    with pytest.raises(offloadd.ConfigError, match="mount the drive"):
        start(model, zero_optimization=nvme)
    with pytest.raises(AttributeError, match=r"torch\.distributed"):
        _ = offloadd.comm


def test_factories_flags_the_loader_and_the_setters(tmp_path):
    (tmp_path / "c").write_text('{"train_batch_size": 4, "gradient_accumulation_steps": 2}')
    parser = offloadd.add_config_arguments(argparse.ArgumentParser())
    engine, optimizer, loader, scheduler = offloadd.initialize(
        parser.parse_args(["--deepspeed", "--deepspeed_config", str(tmp_path / "c")]),
        line(1),
        lambda params: torch.optim.SGD(params, lr=0.5, momentum=0.25),
        training_data=list(range(10)),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    )
    first, second = (torch.cat(list(loader)).tolist() for _ in range(2))
    assert (len(loader), sorted(first), first != second) == (5, list(range(10)), True)
    assert isinstance(optimizer, offloadd.SGD)
    engine.set_train_batch_size(6)
    assert (engine.gradient_accumulation_steps(), engine.in_features) == (3, 1)
    engine.set_gradient_accumulation_boundary(True)
    engine.backward(feed(engine, 0.75))
    with engine.no_sync(), pytest.raises(offloadd.ConfigError, match="no_sync"):
        engine.step()
    engine.step()
    assert engine.module.weight.item() == 1 - 0.5 * 0.25
    assert (engine.get_lr(), engine.get_mom(), scheduler.last_epoch) == ([0.25], [0.25], 1)
    engine.destroy()


def test_the_monitors_write_deepspeeds_files(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    section = {"enabled": True, "output_path": str(tmp_path / "logs"), "job_name": "../a"}
    engine = start(line(1), csv_monitor=section, tensorboard=section, gradient_accumulation_steps=2)
    for value in (1.0, 3.0):
        engine.backward(feed(engine, value))
        engine.step()
    engine.destroy()
    (folder,) = (tmp_path / "logs").glob("*/a")
    with (folder / "Train_Samples_train_loss.csv").open() as file:
        assert list(csv.reader(file)) == [["step", "train_loss"], ["0", "2.0"]]
    (event,) = EventAccumulator(str(folder)).Reload().Scalars("Train/Samples/lr")
    assert (event.step, event.value) == (8, pytest.approx(0.01))


def frozen_gpt(seed):
    torch.manual_seed(seed)
    model = Gpt()
    model.position.requires_grad_(False)
    model.register_buffer("mark", torch.tensor(float(seed)))
    return model


@dataclasses.dataclass
class Position:
    line: int


def test_a_checkpoint_holds_all_and_a_failed_save_leaves_the_last(tmp_path, monkeypatch, caplog):
    config = {"bf16": {"enabled": True}, "scheduler": WARMUP, "gradient_accumulation_steps": 2}
    engine = start(frozen_gpt(1), **config)
    assert engine.load_checkpoint(tmp_path) == (None, None)

    def state(engine, passes):
        for _ in range(passes):
            engine.backward(engine(Gpt.batch(engine.micro_steps, device=engine.device)))
            engine.step()
        trained = [p for p in engine.parameters() if p.requires_grad]
        return [*snapshot(engine.optimizer, trained), engine.position.cpu(), engine.mark.cpu()]

    state(engine, 6)
    client = {"rng": (random.getstate(), numpy.random.get_state()), "at": Position(7)}
    engine.save_checkpoint(tmp_path, "tag", client)
    assert "Position" in caplog.text
    weights, expected = copy.deepcopy(engine.module.state_dict()), state(engine, 4)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: os.close(-1))
        with pytest.raises(offloadd.StorageError):
            engine.save_checkpoint(tmp_path, "tag")
    assert len(list((tmp_path / "tag").iterdir())) == 2

    other = start(frozen_gpt(2), **config)
    path, loaded = other.load_checkpoint(tmp_path)
    assert (path, loaded["at"].line, loaded["global_steps"]) == (str(tmp_path / "tag"), 7, 3)
    assert same_bits(state(other, 4), expected)

    runner = start(frozen_gpt(3), **config, optimizer=None)
    runner.load_checkpoint(tmp_path)
    runner.save_16bit_model(tmp_path)
    saved = torch.load(tmp_path / "pytorch_model.bin")
    assert same_bits([saved[name] for name in weights], [w.cpu() for w in weights.values()])
    with pytest.raises(offloadd.ConfigError, match="has shape"):
        start(Gpt(width=8)).load_checkpoint(tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_an_engines_checkpoint_of_each_version_loads(version):
    engine = start(line(2), scheduler=WARMUP, optimizer={"type": "SGD"})
    _, client = engine.load_checkpoint(Path(__file__).parent / "data" / f"engine_v{version}")
    # Three steps of SGD from ones, on gradients of 0.5, at rates of 0, 0 and a third.
    assert (client["note"], engine.global_steps, engine.global_samples) == ("kept", 3, 12)
    assert engine.lr_scheduler.last_batch_iteration == 2
    assert torch.allclose(engine.module.weight.cpu(), torch.tensor(1 - 0.5 / 3))


@pytest.mark.parametrize("version", [1, 2])
def test_an_engine_resumes_a_live_step_of_each_version(version):
    model = line(2).to(own_device())
    earlier = offloadd.SGD(model.named_parameters(), lr=1, job="step-v1")
    model.weight.sum().backward()
    earlier.step(extra=(Path(__file__).parent / "data" / f"engine_step_v{version}.pt").read_bytes())
    earlier.synchronize()
    del earlier, model
    gc.collect()
    section = {"job": "step-v1", "resume": True}
    engine = start(line(2), scheduler=WARMUP, optimizer={"type": "SGD"}, offloadd=section)
    # The sample was kept with a run's third step.
    assert (engine.global_steps, engine.global_samples) == (3, 12)
    assert engine.lr_scheduler.last_batch_iteration == 2
    engine.destroy()


@pytest.mark.parametrize("live", [True, False])
def test_the_offloadd_section_resumes_the_newer_of_live_and_saved(tmp_path, daemon, live):
    def begin(**section):
        torch.manual_seed(0)
        return start(scheduler=WARMUP, offloadd=section)

    expected = train(begin(), 7)
    engine = begin(job="engine", resume=str(tmp_path))
    train(engine, 3)
    engine.save_checkpoint(tmp_path)
    train(engine, 2)
    if not live:
        engine.destroy()
    del engine
    gc.collect()
    engine = begin(job="engine", resume=str(tmp_path))
    assert engine.global_steps == (5 if live else 3)
    assert same_bits(train(engine, 7 - engine.global_steps), expected)
    engine.destroy()


def step_with_mpu(rank, folder):
    data = [dist.new_group([r]) for r in range(2)][rank]
    mpu = types.SimpleNamespace(
        get_data_parallel_group=lambda: data, get_model_parallel_group=lambda: dist.group.WORLD
    )
    model = line(1)
    model.weight.model_parallel = True
    engine = start(model, {"mpu": mpu})
    engine.backward(feed(engine, 3.0 + rank))
    engine.step()
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    moment = engine.optimizer.read(model.weight, "exp_avg").item()
    return engine.train_batch_size(), engine.get_global_grad_norm(), moment


def test_mpu_gives_one_norm_over_the_parts(tmp_path):
    for rank, result in enumerate(succeed(2, step_with_mpu, tmp_path)):
        assert result == pytest.approx((4, 5, 0.1 * (3 + rank) / 5))


def test_zero_grad_after_a_later_backward_keeps_the_steps_micro_batches():
    engine = start(line(1), gradient_accumulation_steps=2, gradient_clipping=0)
    for value in (2.0, 4.0):
        engine.backward(feed(engine, value))
        if value == 4:
            engine.zero_grad()
        engine.step()
    assert engine.get_global_grad_norm() == 3


def test_one_engines_pass_may_go_through_another():
    fp16 = [{"enabled": True, "loss_scale": scale} for scale in (2, 4)]
    maker, judge = (start(line(1), fp16=each, gradient_clipping=0) for each in fp16)
    maker.backward(judge(feed(maker, 1.0)))
    with pytest.raises(offloadd.ConfigError, match="another engine's backward"):
        judge.step()
    judge.zero_grad()
    judge.backward(feed(judge, 3.0))
    judge.step()
    assert judge.get_global_grad_norm() == 3


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


def test_saves_have_the_names_and_the_extra_state_of_a_state_dict(tmp_path):
    engine = start(nn.Sequential(checkpoint_wrapper(Counting(1, 1))))
    layer = engine.module[0]._checkpoint_wrapped_module
    layer.count = 5
    engine.save_checkpoint(tmp_path)
    engine.save_16bit_model(tmp_path)
    assert torch.load(tmp_path / "pytorch_model.bin").keys() == engine.module.state_dict().keys()
    layer.count = 0
    engine.load_checkpoint(tmp_path)
    assert layer.count == 5


def test_loading_a_state_dict_keeps_the_groups_that_a_caller_holds():
    model = Gpt()
    theirs = torch.optim.AdamW(model.parameters())
    optimizer = start(model, {"optimizer": theirs}).optimizer
    optimizer.load_state_dict(optimizer.state_dict())
    theirs.param_groups[0]["lr"] = 0.5
    assert optimizer.optimizer.param_groups[0]["lr"] == 0.5
