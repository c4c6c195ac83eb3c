"""All ranks of an engine or a Trainer get the same outcome."""

import offloadd
import pytest
import torch
from forked import Ranks, succeed
from offloadd import hf
from torch import nn
from trainers import arguments, counting, gpt2

pytestmark = pytest.mark.usefixtures("ranks_device")
CONFIG = {"train_batch_size": 2, "optimizer": {"type": "SGD", "params": {"lr": 1}}}


def outputs_of_teachers(rank, folder):
    found = []
    for stage in (0, 3):
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)).eval()
        model[1].running_mean.normal_()
        config = {"train_batch_size": 2, "zero_optimization": {"stage": stage}}
        engine = offloadd.initialize(model=model, config=config)[0]
        with torch.no_grad():
            found.append(engine(torch.ones(1, 4, device=engine.device)).sum().item())
    model = gpt2(layers=1)
    model.lm_head.weight.data += rank
    hf.Trainer(model, arguments(hf, folder)).evaluate(counting(2))
    return [*found, model.lm_head.weight.sum().item()]


def test_a_model_without_an_optimizer_gets_the_first_ranks_weights(tmp_path):
    first, second = succeed(2, outputs_of_teachers, tmp_path)
    assert first == second


def fail(*_, **__):
    raise ValueError("only here")


def fail_alone(rank, folder):
    """The second rank's arguments are wrong each time. Afterwards the ranks still train."""

    def refused(words, call, **wrong):
        with pytest.raises((offloadd.Error, ValueError), match=words):
            call(**(wrong if rank else {}))

    def start(**given):
        return offloadd.initialize(**{"model": nn.Linear(2, 1), "config": CONFIG, **given})[0]

    refused("absent", start, config=str(folder / "absent.json"))
    refused("Lamb", start, config=CONFIG | {"optimizer": {"type": "Lamb"}})
    refused("only here", start, optimizer=fail)
    refused("only here", start, lr_scheduler=fail)
    refused(r"'weight' is \[1, 2\] on rank 0", start, model=nn.Linear(3, 1))
    refused("stage 3 is off", start, config=CONFIG | {"zero_optimization": {"stage": 3}})
    refused("meta device", start, model=nn.Linear(2, 1, device="meta"))
    engine = start()
    refused("dictionary", lambda state=None: engine.save_checkpoint(folder, 0, state), state="x")
    refused("tags differ", lambda tag=0: engine.save_checkpoint(folder, tag), tag=1)
    engine.save_checkpoint(folder)
    refused(
        "custom_load_fn",
        lambda **given: engine.load_checkpoint(folder, **given),
        custom_load_fn=fail,
    )
    engine.backward(engine(torch.ones(2, device=engine.device)))
    engine.step()
    return engine.global_steps


def test_an_error_that_one_rank_finds_reaches_all(tmp_path):
    assert Ranks(2, fail_alone, tmp_path, timeout=20).results() == [1, 1]


def fail_alone_in_trainer(rank, folder):
    for method in ("create_optimizer", "create_scheduler", "_save", "_save_rng_state"):
        args = arguments(hf, folder, max_steps=1, save_strategy="steps")
        kind = type("Failing", (hf.Trainer,), {method: fail} if rank == (method != "_save") else {})
        with pytest.raises((offloadd.Error, ValueError), match="only here"):
            kind(gpt2(layers=1), args, train_dataset=counting(16)).train()
    return True


def test_an_error_that_one_rank_of_a_trainer_finds_reaches_all(tmp_path):
    assert Ranks(2, fail_alone_in_trainer, tmp_path, timeout=20).results() == [True, True]
