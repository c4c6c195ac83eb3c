"""Trainers that die, and their successors."""

import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy
import offloadd
import pytest
import torch
import torch.distributed as dist
from daemons import Daemon, wait_until
from forked import Ranks, succeed
from reference import Gpt, parameters, randomize_grads, same_bits, snapshot
from test_interrupts import NoRoomToCopy
from torch import nn


@pytest.fixture
def name(request, daemon):
    yield request.node.name
    daemon.ctl("drop", request.node.name, "--force")


def start(name, *shapes, steps=0, **options):
    params = parameters(*shapes or [(300,), (4, 5)])
    optimizer = offloadd.AdamW([(f"w{i}", p) for i, p in enumerate(params)], job=name, **options)
    for _ in range(steps):
        randomize_grads(params)
        optimizer.step(extra=b"%d" % optimizer.last_step.number)
    return params, optimizer


def gpt(seed, name, device, **options):
    """Unnamed parameters in two groups, which DataParallel then names and puts in order."""
    torch.manual_seed(seed)
    model = Gpt().to(device, torch.bfloat16)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
    scale = {"initial": 8, "window": 2, "hysteresis": 1}
    optimizer = offloadd.AdamW(groups, lr=0.01, loss_scale=scale, job=name, **options)
    return model, optimizer, offloadd.DataParallel(model, optimizer, bucket_size=1000)


def train(optimizer, wrapped, steps, device):
    for step in steps:
        optimizer.param_groups[1]["lr"] = 0.01 / (1 + step)
        loss = wrapped(Gpt.batch(step, device=device)) * (torch.inf if step == 2 else 1)
        optimizer.scale(loss).backward()
        optimizer.step(extra=b"%d" % step)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("stop", [3, 5])
def test_a_new_trainer_goes_on_and_the_old_one_is_fenced_out(
    daemon, name, device, remote, stop, capfd
):
    address = daemon.tcp if remote else None
    _, old, old_wrapped = gpt(0, name, device, resume=True, address=address)
    assert "starts afresh" in capfd.readouterr().err
    train(old, old_wrapped, range(stop), device)
    old_wrapped(Gpt.batch(99, device=device)).backward()  # Never committed.
    model, new, wrapped = gpt(1, name, device, resume=True, address=address)
    assert f"at step {stop - 1} from the daemon's live state" in capfd.readouterr().err
    for field in ("number", "grad_norm", "skipped", "loss_scale", "extra"):
        assert repr(getattr(new.last_step, field)) == repr(getattr(old.last_step, field))
    assert new.param_groups[1]["lr"] == 0.01 / stop
    with pytest.raises(offloadd.Error, match="fenced out"):
        old.step()
    old.close()
    train(new, wrapped, range(stop, 8), device)
    calm_model, calm, calm_wrapped = gpt(0, None, device)
    train(calm, calm_wrapped, range(8), device)
    assert same_bits(snapshot(new, model.parameters()), snapshot(calm, calm_model.parameters()))
    assert new.last_step.loss_scale == calm.last_step.loss_scale


def test_a_fenced_trainer_cannot_write_into_the_new_ones_slots(name):
    old_params, old = start(name, steps=1)
    params, new = start(name, resume=True)
    wrapped = offloadd.DataParallel(nn.ParameterList(params), new)
    sum(p.sum() for p in wrapped.parameters()).backward()
    before = new.read(params[0], "exp_avg")  # The gradients are in the slots by now.
    for param in old_params:
        param.grad = torch.full_like(param, 1e6)
    with pytest.raises(offloadd.Error, match="fenced out"):
        old.step()
    new.step()
    assert torch.allclose(new.read(params[0], "exp_avg"), 0.9 * before + 0.1, atol=1e-6)


def test_a_name_in_use_says_what_to_do(daemon, name):
    _, first = start(name, steps=2)
    with pytest.raises(offloadd.ConfigError, match=r"at step 2.*resume=True.*offloadctl drop"):
        start(name)
    assert "--force" in daemon.ctl("drop", name).stderr
    first.step()
    del first
    gc.collect()
    (job,) = [job for job in daemon.ask("jobs")["jobs"] if job["name"] == name]
    assert (job["shards"][0]["client"], job["owner"]) == ("", os.getuid())
    assert daemon.ask("drop", name) == {"shards": 1}
    _, second = start(name, steps=1)
    second.close()
    _, third = start(name, resume=True)
    assert third.last_step.number == 0
    daemon.ask("drop", name, "--force")
    with pytest.raises(offloadd.DataLossError, match="dropped"):
        third.step()


def test_a_named_job_is_kept_for_the_stated_time_but_an_idle_one_for_ever():
    with Daemon("--keep-jobs", "0.5s") as daemon:
        _, idle = start("idle", steps=1, address=daemon.address)
        start("le\x1bft", steps=1, address=daemon.address)
        gc.collect()
        wait_until(lambda: "no trainer came back" in daemon.log)
        assert "\x1b" not in daemon.log
        assert [job["name"] for job in daemon.ask("jobs")["jobs"]] == ["idle"]
        idle.step()


def test_other_tensors_are_refused_and_the_state_stays(name):
    params, first = start(name, steps=1)
    expected = snapshot(first, params)
    with pytest.raises(offloadd.ConfigError, match=r"running job.*'w1' is \[4, 5\]"):
        start(name, (300,), (5, 4), resume=True)
    assert same_bits(snapshot(first, params), expected)  # It was not fenced out.
    del first
    gc.collect()
    with pytest.raises(offloadd.ConfigError, match=r"live state.*'w1' is \[4, 5\]"):
        start(name, (300,), (5, 4), resume=True)
    params, third = start(name, resume=True)
    assert same_bits(snapshot(third, params), expected)


def test_tensors_added_later_are_found_and_those_never_stepped_are_dropped(name):
    params, first = start(name, steps=1)
    late, unused = parameters((9,), (2,))
    first.add_param_group({"params": [("late", late)], "lr": 0.5})
    randomize_grads([late])
    first.step()
    expected = snapshot(first, [*params, late])
    first.add_param_group({"params": [("unused", unused)]})
    fresh = parameters((300,), (4, 5), (9,))
    groups = [{"params": [("w1", fresh[1]), ("w0", fresh[0])]}, {"params": [("late", fresh[2])]}]
    second = offloadd.AdamW(groups, job=name, resume=True)
    assert same_bits(snapshot(second, fresh), expected)
    assert second.param_groups[1]["lr"] == 0.5


@pytest.mark.parametrize("source", ["live", "folder"])
def test_weights_overwritten_after_resuming_are_an_error(name, tmp_path, source):
    _, first = start(name, steps=2)
    first.save(tmp_path)
    if source == "folder":
        first.close()
    params, second = start(name, resume=tmp_path)
    params[1].data.normal_()
    randomize_grads(params)
    for call in (second.step, second.step, lambda: second.save(tmp_path)):
        with pytest.raises(offloadd.ConfigError, match=r"'w1' were overwritten .* step 2"):
            call()
    assert start(name, resume=True)[1].last_step.number == 2


def test_a_script_that_always_edits_its_weights_may_go_on_doing_so(name, capfd):
    for _ in range(2):
        params, optimizer = start(name, resume=True)
        for _ in range(2):
            params[0].data.mul_(0.5)
            randomize_grads(params)
            optimizer.step()
    assert optimizer.last_step.number == 4
    params[0].data.mul_(0.5)
    optimizer.read(params[0], "master")
    params, optimizer = start(name, resume=True)
    assert "already have some or all of the changes" in capfd.readouterr().err
    params[1].data.zero_()
    with pytest.raises(offloadd.ConfigError, match="'w1' were overwritten"):
        optimizer.step()


def test_a_named_job_stays_resumable_when_it_is_wrapped_and_refuses_a_cast(name):
    params, optimizer = start(name, steps=2)
    optimizer.param_groups[0]["lr"] = numpy.float32(0.25)
    optimizer.step()
    expected = snapshot(optimizer, params)
    offloadd.DataParallel(nn.ParameterList(reversed(params)), optimizer, bucket_size=32)
    params[0].tensor_model_parallel = True  # This opens the job anew.
    assert same_bits(snapshot(optimizer, params), expected)
    params[0].data = params[0].data.bfloat16()
    with pytest.raises(offloadd.ConfigError, match="could not be resumed"):
        optimizer.read(params[0], "master")
    params, optimizer = start(name, resume=True)
    assert same_bits(snapshot(optimizer, params), expected)
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_state_that_was_carried_once_is_not_put_back_at_a_later_reopening(name):
    params, optimizer = start(name, steps=1)
    optimizer.load_state_dict(optimizer.state_dict())
    for sharded in (True, False):  # The first change carries the state, and the second attaches.
        expected = snapshot(optimizer, params)
        params[0].tensor_model_parallel = sharded
        assert same_bits(snapshot(optimizer, params), expected)
        optimizer.step()


def test_damaged_live_state_gives_way_only_to_a_checkpoint_that_is_whole(tmp_path):
    with Daemon("--nvme-dir", tmp_path / "swap") as daemon:
        options = {"storage": "nvme", "address": daemon.address, "resume": tmp_path}
        _, first = start("j", (20 << 17,), steps=1, **options)
        first.save(tmp_path)
        first.step()
        os.truncate(next(fd for fd, to in daemon.descriptors().items() if "/swap/" in to), 0)
        moments = next(tmp_path.glob("*/exp_avg-*"))
        whole = moments.read_bytes()
        moments.write_bytes(whole[:-4] + b"oops")
        with pytest.raises(offloadd.StorageError, match="exp_avg-0-0"):
            start("j", (20 << 17,), **options)
        assert daemon.ask("jobs")["jobs"][0]["shards"][0]["steps"] == 2
        moments.write_bytes(whole)
        assert start("j", (20 << 17,), **options)[1].last_step.number == 1


def test_a_folder_gives_the_newest_of_the_live_state_and_its_checkpoints(
    daemon, name, tmp_path, capfd
):
    params, first = start(name, steps=1, resume=tmp_path / "runs")
    assert "no live state and no checkpoint" in capfd.readouterr().err
    first.save(tmp_path / "runs" / "z")
    first.step()
    first.save(tmp_path / "runs" / "a")
    first.step()
    assert start(name, resume=tmp_path / "runs")[1].last_step.number == 3
    assert "live state" in capfd.readouterr().err
    with Daemon() as other_node:
        params, moved = start(name, resume=tmp_path / "runs", address=other_node.address)
        assert f"step 2 from the checkpoint in '{tmp_path}/runs/a'" in capfd.readouterr().err
        offloadd.DataParallel(nn.ParameterList(params), moved, bucket_size=64)
        for _ in range(3):
            sum(p.sum() for p in params).backward()
            moved.step()
        moved.save(tmp_path / "runs")
        expected = snapshot(moved, params)
    params, back = start(name, resume=tmp_path / "runs")
    assert same_bits(snapshot(back, params), expected)
    assert start(None, resume=tmp_path / "runs")[1].last_step.number == 5


def test_state_that_was_half_overwritten_is_not_resumed(name):
    _, first = start(name, steps=1)
    state = first.state_dict()
    state["state"][1]["exp_avg"] = state["state"][1]["exp_avg"].as_subclass(NoRoomToCopy)
    with pytest.raises(torch.OutOfMemoryError):
        first.load_state_dict(state)
    with pytest.raises(offloadd.Error, match="load"):
        first.step()
    with pytest.raises(offloadd.DataLossError, match="being overwritten"):
        start(name, resume=True)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"resume": True}, "job=NAME"),
        ({"job": ""}, "a name"),
        ({"job": "a\0"}, "a name"),
        ({"job": "x" * 1025}, "1024 bytes"),
        ({"job": "j", "resume": 1}, "folder's path"),
    ],
)
def test_bad_arguments(options, said):
    with pytest.raises(offloadd.ConfigError, match=said):
        offloadd.AdamW(parameters((1,)), **options)


def on_nodes(rank, nodes, resume, steps, save=None):
    torch.manual_seed(0)
    options = {"process_group": dist.group.WORLD, "address": nodes[rank], "resume": resume}
    _, optimizer = start("j", steps=steps, **options)
    if save:
        optimizer.save(save)
    return optimizer.last_step.number


def test_state_on_only_some_nodes_is_an_error_unless_there_is_a_checkpoint(tmp_path):
    with Daemon() as a, Daemon() as b, Daemon() as c:
        a, b, c = (daemon.address for daemon in (a, b, c))
        succeed(2, on_nodes, [a, b], True, 1, tmp_path / "saved")
        assert succeed(2, on_nodes, [a, b], True, 1) == [2, 2]
        for nodes, resume, said in (
            ([a, c], True, "rank 1 finds no state"),
            ([b, a], tmp_path / "empty", "rank 0 finds no state"),
            ([a], True, "made for 2 data-parallel"),
        ):
            for error in Ranks(len(nodes), on_nodes, nodes, resume, 0).results():
                assert isinstance(error, offloadd.DataLossError)
                assert said in str(error)
        assert succeed(2, on_nodes, [a, b], True, 0) == [2, 2]
        with Daemon() as one:
            succeed(2, on_nodes, [one.address] * 2, True, 2)
            (error,) = Ranks(1, on_nodes, [one.address], tmp_path, 0).results()
            assert "go back to the checkpoint of step 1" in str(error)
        assert succeed(2, on_nodes, [a, c], tmp_path, 2) == [3, 3]
        for error in Ranks(2, on_nodes, [a, b], True, 0).results():
            assert "another run" in str(error)


def vote_and_die(rank, address, stages, die):
    """In the second step one rank dies right after the last collective of the vote."""
    torch.manual_seed(rank if stages else 0)
    group = {"model_parallel_group" if stages else "process_group": dist.group.WORLD}
    params = parameters((300,), (4, 5))
    named = [(f"w{i}.{rank * stages}", p) for i, p in enumerate(params)]
    optimizer = offloadd.AdamW(
        named, job=f"j{die is None}", resume=True, max_grad_norm=0.1, address=address, **group
    )
    handle, gathers = optimizer._core.link.job.handle, []
    ranks = handle.model_ranks if stages else handle.data_ranks
    gather = ranks._gather

    def counting(*arguments):
        gather(*arguments).wait()
        gathers.append(None)
        if len(gathers) == 3 and die and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return type("Done", (), {"wait": lambda _: None})()

    for step in range(optimizer.last_step.number, 2):
        randomize_grads(params, 2 * step + rank)
        params[1].grad = params[1].grad if rank == 0 else None
        ranks._gather = counting if step == 1 else gather
        optimizer.step(extra=b"%d" % step)
    ranks._gather = gather
    return snapshot(optimizer, params), optimizer.last_step.extra


@pytest.mark.parametrize("stages", [False, True])
def test_a_rank_that_dies_between_vote_and_commit_is_rolled_forward(stages):
    with Daemon() as daemon:
        Ranks(2, vote_and_die, daemon.address, stages, True).results()
        assert [shard["steps"] for shard in daemon.ask("jobs")["jobs"][0]["shards"]] == [2, 1]
        resumed, calm = (
            succeed(2, vote_and_die, daemon.address, stages, die) for die in (False, None)
        )
        for (state, extra), (expected, _) in zip(resumed, calm, strict=True):
            assert same_bits(state, expected)
            assert extra == b"1"


def one_rank_falters(rank, address, how):
    _, optimizer = start(None, process_group=dist.group.WORLD, address=address, steps=1)
    if rank == 2:
        time.sleep(0.5) if how == "slow" else os.kill(os.getpid(), how)
    optimizer.step()
    return optimizer.last_step.number


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, "slow"])
def test_a_dead_or_stuck_rank_is_an_error_for_the_others_and_a_slow_one_is_not(how):
    with Daemon() as daemon:
        ranks = Ranks(3, one_rank_falters, daemon.address, how, timeout=4)
        for process in ranks.processes[:2]:
            process.join(60)
        results = ranks.results(0 if how == signal.SIGSTOP else 60)
        if how == "slow":
            assert results == [2, 2, 2]
        else:
            assert [type(result) for result in results[:2]] == [offloadd.Error] * 2
        wait_until(lambda: daemon.ask("status")["memory_used_bytes"] == 0)


def undecided(rank, address):
    params = parameters((3,))
    optimizer = offloadd.AdamW(params, job="j", resume=True, address=address)
    for call in (
        optimizer.step,
        optimizer.state_dict,
        lambda: optimizer.last_step,
        lambda: optimizer.read(params[0], "master"),
        lambda: optimizer.load("x"),
    ):
        with pytest.raises(offloadd.ConfigError, match="has not resumed yet"):
            call()
    optimizer.close()


def test_a_job_whose_ranks_are_not_known_cannot_start_before_it_has_resumed(daemon):
    succeed(2, undecided, daemon.address)


@pytest.mark.long
def test_the_example_survives_a_kill_under_torchrun(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "resume.py"
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=1",
    ]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # With no address, the daemon is one that the first trainers start.
    env = {
        **os.environ,
        "OFFLOADD_ADDRESS": "",
        "OFFLOADD_KEEP_JOBS": "60s",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    lines = []
    for flags in (["--die-at", "25"], []):
        folder = tmp_path / str(len(lines))
        command = [*launcher, *meeting, example, "--checkpoints", folder, *flags]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        assert ("from the daemon's live state" in result.stderr) == bool(flags)
        lines.append(result.stdout.splitlines()[-1])
    assert lines[0] == lines[1]
    assert lines[0].startswith("done")
