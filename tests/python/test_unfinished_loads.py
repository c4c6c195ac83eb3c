"""A named job outlives a kill during or after a load, and says so when it was finished already."""

import os
import shutil
import signal
import threading
from pathlib import Path

import offloadd
import pytest
import torch
import torch.distributed as dist
from daemons import Daemon
from forked import Ranks, succeed
from reference import parameters, randomize_grads, same_bits, snapshot

SIZE = 1 << 21


def start(address, size=100, seed=0, **options):
    torch.manual_seed(seed)
    params = parameters((size,), (3, 5))
    group = dist.group.WORLD if dist.is_initialized() else None
    return params, offloadd.AdamW(
        params, job="run", resume=True, address=address, process_group=group, **options
    )


def train(params, optimizer, steps):
    for step in range(optimizer.last_step.number, steps):
        randomize_grads(params, step)
        optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
        optimizer.step()


def state_of(params, optimizer):
    return optimizer.last_step.number, optimizer.param_groups[0]["lr"], snapshot(optimizer, params)


def find(_rank, address, size=100):
    params, optimizer = start(address, size)
    found = state_of(params, optimizer)
    optimizer.close()
    return found


def undisturbed(_rank, address, steps, size=100):
    params, optimizer = start(address, size)
    train(params, optimizer, steps)
    found = state_of(params, optimizer)
    optimizer.close()
    return found


def assert_same(found, expected):
    assert found[:2] == expected[:2]
    assert same_bits(found[2], expected[2])


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def die_while_overwriting(_rank, address, folder):
    params, optimizer = start(address, SIZE)
    train(params, optimizer, 1)
    optimizer.save(folder)
    train(params, optimizer, 2)
    limit = bytes_read() + 17 * SIZE  # It reads 12 bytes a parameter twice.

    def die():
        while bytes_read() < limit:
            pass
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die, daemon=True).start()
    optimizer.load(folder)


def test_a_load_in_which_the_trainer_was_killed_is_made_again(tmp_path):
    with Daemon() as daemon:
        expected = undisturbed(0, daemon.address, 1, SIZE)
        Ranks(1, die_while_overwriting, daemon.address, tmp_path / "saved").results()
        assert_same(find(0, daemon.address, SIZE), expected)


def die_at_a_gather(rank, address, folder, number):
    params, optimizer = start(address)
    train(params, optimizer, 1)
    optimizer.save(folder)
    train(params, optimizer, 2)
    ranks, calls = optimizer._core.link.job.handle.data_ranks, []
    gather = ranks._gather

    def counting(*arguments):
        calls.append(None)
        if len(calls) == number and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return gather(*arguments)

    ranks._gather = counting
    optimizer.load(folder)
    return True


def test_a_kill_between_any_two_exchanges_of_a_load_leaves_a_whole_step(tmp_path):
    with Daemon() as daemon:
        expected = {steps: succeed(2, undisturbed, daemon.address, steps)[0] for steps in (1, 2)}
        steps = []
        while len(steps) < 2 or steps[-2:] != [1, 1]:
            Ranks(2, die_at_a_gather, daemon.address, tmp_path, 6 + len(steps)).results()
            found = succeed(2, find, daemon.address)[0]
            assert_same(found, expected[found[0]])
            steps.append(found[0])
        assert steps[0] == 2


def test_a_load_that_cannot_be_made_again_is_a_loss_that_names_its_folder(tmp_path):
    with Daemon() as daemon:
        Ranks(1, die_while_overwriting, daemon.address, tmp_path / "gone").results()
        shutil.rmtree(tmp_path / "gone")
        with pytest.raises(offloadd.DataLossError, match=r"died in a load.*gone"):
            start(daemon.address, SIZE)


def die_after_a_state_dict(_rank, address, keeps_master):
    params, optimizer = start(address)
    train(params, optimizer, 1)
    state, weights = optimizer.state_dict(), [param.detach().clone() for param in params]
    for entry in () if keeps_master else state["state"].values():
        del entry["master"]
    train(params, optimizer, 2)
    for param, saved in zip(params, weights, strict=True):
        param.data.copy_(saved)
    optimizer.load_state_dict(state)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("ranks", "keeps_master"), [(1, False), (2, True)])
def test_a_state_dict_that_was_loaded_outlives_its_trainer(ranks, keeps_master):
    with Daemon() as daemon:
        expected = succeed(ranks, undisturbed, daemon.address, 1)[0]
        Ranks(ranks, die_after_a_state_dict, daemon.address, keeps_master).results()
        assert_same(succeed(ranks, find, daemon.address)[0], expected)


def run_and_exit(_rank, address, killed):
    params, optimizer = start(address)
    train(params, optimizer, 2)
    if killed:
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer._core.link._finalizer()  # As the end of a script does.


@pytest.mark.parametrize(
    ("killed", "seed", "warns"), [(False, 1, True), (False, 0, False), (True, 1, False)]
)
def test_taking_up_a_finished_job_from_other_weights_is_named(killed, seed, warns, caplog):
    with Daemon() as daemon:
        Ranks(1, run_and_exit, daemon.address, killed).results()
        _, optimizer = start(daemon.address, seed=seed)
        assert optimizer.last_step.number == 2
        assert ("offloadctl drop run" in caplog.text) == warns
        optimizer.close()


def adapt(address, base):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(model.weight.requires_grad_(False), base)
    optimizer = offloadd.AdamW([model.bias], job="run", resume=True, address=address)
    offloadd.DataParallel(model, optimizer)(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer._core.link._finalizer()


def test_taking_up_a_finished_adapter_on_another_base_is_named(caplog):
    with Daemon() as daemon:
        for base in (1, 1, 2):
            assert "offloadctl drop" not in caplog.text
            adapt(daemon.address, base)
        assert "offloadctl drop run" in caplog.text
