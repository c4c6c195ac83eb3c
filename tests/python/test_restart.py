"""Daemons that die, under a simulation of systemd."""

import gc
import os
import signal
import socket
import struct
import tarfile
from pathlib import Path

import offloadd
import pytest
import torch
from daemons import wait_until
from forked import Ranks
from kill_loop import kill_loop
from reference import STATES, Gpt, parameters, randomize_grads, same_bits, snapshot
from supervisor import SupervisedDaemon

DATA = Path(__file__).parent / "data"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def train(device, disturb, folder, **options):
    torch.manual_seed(0)
    model = Gpt().to(device, torch.bfloat16)
    optimizer = offloadd.AdamW(model.named_parameters(), lr=0.01, max_grad_norm=1.0, **options)
    wrapped = offloadd.DataParallel(model, optimizer, bucket_size=1000)
    model.blocks[0].out.weight.register_hook(lambda _: disturb())  # In the middle of backward.
    for step in range(3):
        for turn in range(1 + step):
            wrapped(Gpt.batch(step, turn, device=device)).backward()
        optimizer.step()
        disturb()
    optimizer.save(folder)
    disturb()
    optimizer.load(folder)
    result = snapshot(optimizer, model.parameters())
    optimizer.close()
    return result


@pytest.mark.parametrize(
    ("storage", "remote", "how"),
    [
        ("ram", False, signal.SIGKILL),
        ("nvme", False, signal.SIGTERM),
        ("nvme", True, signal.SIGKILL),
        ("ram", True, signal.SIGTERM),
    ],
)
def test_trainers_go_on_through_restarts_with_the_same_bits(device, tmp_path, storage, remote, how):
    tcp = f"127.0.0.1:{free_port()}"
    with SupervisedDaemon("--nvme-dir", tmp_path, "--listen", tcp) as daemon:
        address = tcp if remote else daemon.address
        disturbed = train(
            device, lambda: daemon.restart(how), tmp_path, storage=storage, address=address
        )
        assert daemon.log.count("was taken over") == 10
        wait_until(lambda: daemon.store == [])
    assert same_bits(disturbed, train(device, lambda: None, tmp_path))


def test_a_short_kill_loop():
    counts = kill_loop(events=30, seed=1, steps=10)
    kinds = ("SIGKILL for the daemon", "SIGKILL for trainers", "SIGINT for trainers")
    assert min(counts[kind] for kind in (*kinds, "a reset for the connections")) > 0


def test_a_save_goes_on_through_a_restart(tmp_path):
    with SupervisedDaemon() as daemon:
        params = parameters((20_000_000,))
        optimizer = offloadd.AdamW(params, address=daemon.address)
        expected = params[0].detach().clone()
        future = optimizer.save(tmp_path, wait=False)
        daemon.kill()
        future.result(60)
        params[0].data.zero_()
        optimizer.load(tmp_path)
        assert torch.equal(params[0], expected)
        optimizer.close()


@pytest.mark.parametrize("capacity", [0, 4])
def test_state_that_the_store_did_not_keep_is_a_data_loss(capacity):
    with SupervisedDaemon(capacity=capacity) as daemon:
        params = parameters((5,))
        optimizer = offloadd.AdamW(params, address=daemon.address)
        daemon.restart()
        before = params[0].detach().clone()
        randomize_grads(params)
        for _ in range(2):
            with pytest.raises(offloadd.DataLossError, match="no longer has the job"):
                optimizer.step()
        assert torch.equal(params[0], before)
        assert ("FileDescriptorStoreMax" in daemon.log) == (capacity > 0)
        wait_until(lambda: daemon.store == [])


def test_a_job_that_the_store_has_no_room_for_is_refused(monkeypatch):
    monkeypatch.setenv("FDSTORE", "30")
    with SupervisedDaemon(capacity=30) as daemon:
        first = offloadd.AdamW(parameters((5,)), address=daemon.address)
        with pytest.raises(offloadd.CapacityError, match="descriptors with systemd"):
            offloadd.AdamW(parameters((5,)), address=daemon.address)
        daemon.restart()
        first.step()
        first.close()


def idle(rank, address):
    _unnamed = offloadd.AdamW(parameters((5,)), address=address)
    _named = offloadd.AdamW(parameters((5,)), address=address, job="named")
    signal.pause()


def test_after_a_restart_an_idle_trainer_is_waited_for_as_long_as_it_lives():
    with SupervisedDaemon("--keep-jobs", "1s") as daemon:
        ranks = Ranks(1, idle, daemon.address)
        wait_until(lambda: daemon.log.count("holds 5 parameters") == 2)
        daemon.restart()
        offloadd.AdamW(parameters((5,)), address=daemon.address, job="clock")
        gc.collect()
        wait_until(lambda: "no trainer came back" in daemon.log)
        assert len(daemon.ask("jobs")["jobs"]) == 2
        ranks.results(0)
        wait_until(lambda: [job["name"] for job in daemon.ask("jobs")["jobs"]] == ["named"])
        wait_until(lambda: daemon.store == [])


def inherit(folder, version=1, claimed=None):
    """A descriptor store with two jobs at step 2: lr 0.25, no decay, weights that began at 1, and
    gradients that sum to 2. In version 1 they are of Adam, and that step is committed and not yet
    applied. In version 2 they are of SGD with a momentum of 0.5."""
    with tarfile.open(DATA / f"kept_v{version}.tar.gz") as archive:
        for member in archive:
            name, kind = member.name.split(".")
            data = bytearray(archive.extractfile(member).read())
            if name.startswith("r"):
                struct.pack_into("qq", data, 0, claimed or version, os.getuid())
            fd = (
                os.open(folder, os.O_TMPFILE | os.O_RDWR)
                if kind == "file"
                else os.memfd_create(name)
            )
            os.write(fd, data)
            yield name, fd


def test_jobs_kept_in_layout_1_are_taken_over(tmp_path):
    stray = ("stray", os.memfd_create("stray"))
    with SupervisedDaemon(inherited=[*inherit(tmp_path), stray]) as daemon:
        assert daemon.log.count("at step 2, whose update is being finished") == 2
        for job in ("ram", "nvme"):
            params = parameters((3, 40), dtype=torch.bfloat16)
            optimizer = offloadd.AdamW(
                [("w", params[0])], job=job, resume=True, address=daemon.address
            )
            assert (optimizer.last_step.number, optimizer.last_step.extra) == (2, b"second")
            assert (params[0] == 0.5).all()
            for state, value in zip(STATES, (0.5, 0.38, 0.007996), strict=True):
                assert torch.allclose(optimizer.read(params[0], state), torch.tensor(value))
            optimizer.close()
        wait_until(lambda: daemon.store == [])


def test_jobs_kept_in_layout_2_are_taken_over(tmp_path):
    with SupervisedDaemon(inherited=inherit(tmp_path, 2)) as daemon:
        for job in ("ram", "nvme"):
            (param,) = parameters((3, 40), dtype=torch.bfloat16)
            optimizer = offloadd.SGD([("w", param)], job=job, resume=True, address=daemon.address)
            assert (param == 1 - 0.25 * (2 + 3)).all()
            assert (optimizer.read(param, "momentum_buffer") == 3).all()
            optimizer.close()


def compact_job(address, **options):
    (param,) = parameters((3, 40), dtype=torch.bfloat16)
    settings = {
        "lr": 1e-5,
        "weight_decay": 0,
        "state_format": "compact",
        "average_decay": 0.5,
        **options,
    }
    return param, offloadd.AdamW([("w", param)], address=address, **settings)


def test_a_job_kept_in_layout_4_is_taken_over(tmp_path):
    """It had the early update, weights that began at 1, and gradients of 2 in three steps."""
    with SupervisedDaemon(inherited=inherit(tmp_path, 4)) as daemon:
        param, optimizer = compact_job(daemon.address, job="early", resume=True)
        assert optimizer.last_step.number == 3
        for state, value in (("exp_avg", 2 * (1 - 0.9**3)), ("exp_avg_sq", 4 * (1 - 0.999**3))):
            assert optimizer.read(param, state).mean() == pytest.approx(value, rel=0.01)
        for state, steps in (("master", 3), ("average", 2.125)):
            assert 1 - optimizer.read(param, state).mean() == pytest.approx(steps * 1e-5, rel=0.1)
        optimizer.close()


def test_a_later_layout_is_left_for_the_release_that_made_it(tmp_path):
    inherited = list(inherit(tmp_path, claimed=5))
    with SupervisedDaemon(inherited=inherited) as daemon:
        assert "layout 5, of a later release" in daemon.log
        assert (daemon.ask("jobs")["jobs"], daemon.store) == ([], inherited)
