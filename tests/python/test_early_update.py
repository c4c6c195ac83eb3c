"""The early update, and sums on the device. Each run has a twin without the feature."""

import contextlib
import functools
import json
import math
import os
import random
import threading
from pathlib import Path

import daemons
import offloadd
import pytest
import torch
from daemons import Daemon
from forked import succeed
from raw_session import RawSession
from reference import same_bits
from supervisor import SupervisedDaemon
from test_kept_loads import WRITE_TWO, add, attach, master, restore
from torch import nn

SHAPES = [(30, 1001), (7,), (110_000,), (33, 65), (9_001,)]


@functools.cache
def _pid_at(address, _made):
    return json.loads(daemons.run("offloadctl", "--address", address, "status", "--json").stdout)[
        "pid"
    ]


def await_idle(address):
    """Gives the library and the daemon all the time that a slow backward pass would."""
    address = address or os.environ["OFFLOADD_ADDRESS"]
    pid = _pid_at(address, os.stat(address.removeprefix("unix:")).st_ctime_ns)

    def is_idle():
        for thread in (*Path(f"/proc/{pid}/task").iterdir(), *Path("/proc/self/task").iterdir()):
            with contextlib.suppress(OSError):
                state = (thread / "stat").read_text().rpartition(") ")[2][0]
                if state == "R" and int(thread.name) != threading.get_native_id():
                    return False
        return True

    daemons.wait_until(lambda: is_idle() and is_idle() and is_idle())


class Given(nn.Module):
    """Its gradients are those that it is called with."""

    def __init__(self, dtype=torch.bfloat16, shapes=SHAPES):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(shape).mul(0.1).to(dtype) for shape in shapes)

    def forward(self, gradients):
        pairs = zip(self.weights, gradients, strict=True)
        return sum((w.float() * g).sum() for w, g in pairs if g is not None)


class Run:
    def __init__(self, early, dtype=torch.bfloat16, kind="AdamW", shapes=SHAPES, **options):
        self.model, self._shapes = Given(dtype, shapes), shapes
        on_device = options.pop("accumulate_on_device", False)
        options = {"lr": 1e-6, "max_grad_norm": 1.0, **options}
        self.optimizer = getattr(offloadd, kind)(self.model.named_parameters(), **options)
        self.wrapped = offloadd.DataParallel(
            self.model, self.optimizer, 40_000, early_update=early, accumulate_on_device=on_device
        )
        self._is_early, self._address = early, options.get("address")

    def backward(self, seed, size=1.0, unused=None):
        draw = torch.Generator().manual_seed(seed)
        gradients = [torch.randn(shape, generator=draw) * size for shape in self._shapes]
        self.wrapped([None if i == unused else g for i, g in enumerate(gradients)]).backward()
        if self._is_early:
            await_idle(self._address)

    def train(self, seed, passes=1, size=1.0):
        for turn in range(passes):
            self.backward(10 * seed + turn, size)
        self.optimizer.step()
        return self.optimizer.last_step.early

    def weights(self):
        return [param.detach().clone() for param in self.model.parameters()]

    def close(self):
        entries = self.optimizer.state_dict()["state"].values()
        self.optimizer.close()
        return [*self.weights(), *(values for entry in entries for values in entry.values())]


def play(early, seed, address=None, rank=0):
    """Returns all that can be seen of a seeded script, and the shares of early weights."""
    draw = random.Random(seed)
    kind, settings = draw.choice(
        [("AdamW", {}), ("Adam", {"weight_decay": 0.1}), ("AdamW", {"maximize": True})] * 2
        + [("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("Lion", {})]
    )
    settings |= {"state_format": draw.choice(["fp32", "fp32", "bf16", "compact"])}
    settings |= {"average_decay": draw.choice([None, None, 0.9]), "address": address}
    run = Run(early, draw.choice([torch.bfloat16, torch.float16]), kind, lr=2e-6, **settings)
    optimizer, usual_passes, seen, shares = run.optimizer, draw.choice([1, 1, 2, 4]), [], []
    for step in range(12):
        # Inside the window, at its two edges, far outside it, nothing, and overflowing.
        size = draw.choice([1] * 9 + [1.2, 1.499, 1.501, 0.667, 0.666, 300, 1e-4, 0, math.inf])
        event = draw.choice(
            [None] * 6 + ["rate", "late rate", "edit", "read", "discard", "more", "fewer"]
        )
        passes = max(usual_passes + {"more": 1, "fewer": -1}.get(event, 0), 1)
        unused = draw.choice([None] * 4 + [0, 3])
        optimizer.param_groups[0]["lr"] *= 0.9 if event == "rate" else 1
        if event == "discard":
            run.backward(999)
            optimizer.zero_grad()
        for turn in range(passes):
            run.backward(100 * step + 10 * rank + turn, size, unused)
        optimizer.param_groups[0]["lr"] *= 1.1 if event == "late rate" else 1
        if event == "edit":
            run.model.weights[2].data[:70_000].mul_(0.5)
        if event == "read":
            seen.append(optimizer.read(run.model.weights[4], "master"))
        optimizer.step()
        shares.append(optimizer.last_step.early)
        seen += [*run.weights(), torch.tensor(optimizer.last_step.grad_norm).nan_to_num()]
    return seen + run.close(), shares


def compare(rank, seeds, address=None):
    shares = []
    for seed in seeds:
        (early, share), (ordinary, none) = (play(e, seed, address, rank) for e in (True, False))
        assert same_bits(early, ordinary), f"seed {seed}"
        assert not any(none)
        shares += share
    assert sum(share > 0.5 for share in shares) > len(shares) / 8
    assert 0 in shares[2:]


def test_no_bit_differs_whatever_a_script_does():
    compare(0, range(8))


@pytest.mark.long
@pytest.mark.parametrize("simd", ["avx3", "avx2", "neon", "scalar"])
def test_no_bit_differs_on_any_simd_target(simd):
    with contextlib.ExitStack() as stack:
        try:
            daemon = stack.enter_context(Daemon("--simd", simd))
        except Exception:
            pytest.skip(f"this CPU lacks {simd}")
        compare(0, range(100, 130), daemon.address)


def test_no_bit_differs_on_two_ranks_which_add_two_passes_at_once():
    succeed(2, compare, [3, 5, 7])


@pytest.mark.parametrize("passes", [1, 2])
def test_steady_steps_are_early_and_a_spike_is_not(passes):
    run = Run(True)
    shares = [run.train(step, passes, size=10 if step == 4 else 1) for step in range(6)]
    assert shares[0] == shares[4] == 0
    assert min(shares[2], shares[3], shares[5]) > 0.9
    run.close()


def test_auto_leaves_the_cores_to_a_model_on_the_cpu():
    run = Run("auto")
    assert [run.train(step) for step in range(3)] == [0, 0, 0]
    run.close()


def test_fp32_weights_train_without_it_and_are_told_so(capfd):
    run = Run(True, torch.float32)
    assert [run.train(step) for step in range(3)] == [0, 0, 0]
    assert "the early update is not used" in capfd.readouterr().err
    run.close()


@pytest.mark.parametrize("value", ["yes", 1, None])
def test_another_value_is_refused(value):
    with pytest.raises(offloadd.ConfigError, match="early_update must be"):
        Run(value)


def test_a_save_after_a_forecast_holds_the_committed_step(tmp_path):
    early, ordinary = Run(True), Run(False)
    for run in (early, ordinary):
        shares = [run.train(step) for step in range(3)]
        run.backward(30)
        run.optimizer.save(tmp_path / str(run is early))
        run.optimizer.step()
        assert (shares[2] > 0.9) == (run is early)
    assert same_bits(early.weights(), ordinary.weights())
    for run in (early, ordinary):
        run.optimizer.load(tmp_path / str(run is early))
    assert early.optimizer.last_step.number == 3
    assert same_bits(early.close(), ordinary.close())


@pytest.mark.parametrize("passes", [1, 2])
def test_a_restart_before_or_after_the_commit_loses_nothing(passes):
    with SupervisedDaemon() as daemon:
        early, ordinary = (Run(e, address=daemon.address) for e in (True, False))
        for step in range(7):
            ordinary.train(step, passes)
            for turn in range(passes):
                early.backward(10 * step + turn)
            if step == 3:
                daemon.restart()
            early.optimizer.step()
            assert (early.optimizer.last_step.early > 0) == (step not in (0, 3))
            if step == 5:
                daemon.restart()
            assert same_bits(early.weights(), ordinary.weights())
        assert same_bits(early.close(), ordinary.close())


def test_a_daemon_that_is_killed_while_a_block_lags_applies_its_step_once():
    """Nothing catches up until the trainer asks for the weights, which this one never does."""
    settings = "loss_scale: 1 groups { lr: 0.25 }"
    with SupervisedDaemon() as daemon:
        with RawSession(daemon, 'name: "job" job_id: 1 algorithm: ALGORITHM_SGD') as trainer:
            for request in (
                add(0).replace("dtype: 1", "dtype: 2"),
                WRITE_TWO,
                restore(1),
                "refill_slots {}",  # So the gradient is 2, like the weight.
                f"expect {{ required: true least_scale: 1 most_scale: 1 settings {{{settings}}} }}",
                "deliver { end: 1 number: 1 last: true }",
            ):
                trainer.call(request)
            await_idle(daemon.address)
            trainer.call(f"prepare {{ sequence: 1 {settings} }}")
            commit = f'epoch: {trainer.greeting.epoch} sequence: 1 scale: 1 updated: "\\1"'
            assert trainer.call(f"commit {{ {commit} }}").early == 1
            await_idle(daemon.address)
            daemon.restart()
        for _ in range(2):
            with attach(daemon) as trainer:
                assert master(trainer) == 1.5
            daemon.restart()


def test_it_takes_at_most_three_and_a_half_bytes_which_true_requires():
    shapes, count = [(1 << 23,)], 1 << 23
    with Daemon("--memory-limit", "184M") as daemon:
        used = []
        for early in (False, True):
            run = Run(early, shapes=shapes, address=daemon.address)
            run.train(0)
            used.append(int(daemon.ask("status")["memory_used_bytes"]))
            run.close()
        assert 3 < (used[1] - used[0]) / count <= 3.5
        with pytest.raises(offloadd.CapacityError, match="early_update=True needs"):
            Run(True, shapes=[(count * 9 // 8,)], address=daemon.address)


def summing_run(rank, on_device):
    """Its gradients are multiples of 1/8, so that bf16 holds their sums exactly."""
    run = Run(False, accumulate_on_device=on_device, lr=1e-3)
    for step in range(3):
        for turn in range(3):
            draw = torch.Generator().manual_seed(100 * step + 10 * rank + turn)
            gradients = [torch.randint(-4, 5, shape, generator=draw) / 8 for shape in SHAPES]
            if turn == 2:
                gradients[step] = None  # Its sum must go all the same.
            with run.wrapped.no_sync() if turn < 2 or step == 1 else contextlib.nullcontext():
                run.wrapped(gradients).backward()
            if (step, turn) == (2, 0):
                run.optimizer.zero_grad()
        run.optimizer.step()
    return run.optimizer.last_step.grad_norm, run.close()


@pytest.mark.parametrize("ranks", [1, 2])
def test_sums_on_the_device_give_the_step_of_sums_on_the_host(ranks):
    for ours, theirs in zip(
        *(succeed(ranks, summing_run, on) for on in (True, False)), strict=True
    ):
        assert ours[0] == pytest.approx(theirs[0], rel=1e-12)
        assert same_bits(ours[1], theirs[1])


def summing_engine(_rank, stage, on_device, address):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": stage},
        "offloadd": {"accumulate_on_device": on_device, "address": address},
    }
    engine, optimizer, _, _ = offloadd.initialize(model=Given(torch.float32), config=config)
    for turn in range(4):
        draw = torch.Generator().manual_seed(turn)
        engine.backward(engine([torch.randn(shape, generator=draw) for shape in SHAPES]))
        engine.step()
    status = json.loads(daemons.run("offloadctl", "--address", address, "jobs", "--json").stdout)
    used = int(status["jobs"][0]["shards"][0]["memory_bytes"])
    moments = [optimizer.read(param, "exp_avg") for param in engine.parameters()]
    engine.destroy()
    return moments, used


@pytest.mark.parametrize("stage", [2, 3])
def test_an_engine_that_sums_on_the_device_needs_no_sums_in_the_daemon(stage):
    with Daemon() as daemon:
        (ours,), (theirs,) = (
            succeed(1, summing_engine, stage, on, daemon.address) for on in (True, False)
        )
    assert same_bits(ours[0], theirs[0])
    assert theirs[1] - ours[1] >= 4 * sum(map(math.prod, SHAPES))
