"""An engine's call happens wholly or not at all, under Ctrl-C and after a caught error."""

import os
import signal
import threading
from unittest import mock

import offloadd
import pytest
import torch
from engine_interrupts import CALLS, CONFIG, Run, sweep
from forked import succeed
from offloadd._engine import weights
from reference import same_bits
from torch import nn

pytestmark = pytest.mark.usefixtures("ranks_device", "no_group_afterwards")


def sweep_all(rank, folder, samples):
    return [sweep(rank, call, folder, samples) for call in CALLS]


@pytest.mark.parametrize(("ranks", "samples"), [(1, 8), (2, 2)])
def test_an_interrupt_at_any_line_leaves_a_whole_step(tmp_path, ranks, samples):
    assert min(succeed(ranks, sweep_all, tmp_path, samples)[0]) >= samples // 2


def interrupt_a_slow_load(rank, folder):
    run, released = Run(rank), threading.Event()
    run.train_to(2)
    run.engine.mark.fill_(1)
    run.engine.save_checkpoint(folder)
    run.train_to(4)
    mark, rows = run.engine.mark.zero_(), weights.Folder.rows

    def slow(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        released.wait(60)
        return rows(*arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(weights.Folder, "rows", slow):
        with pytest.raises(KeyboardInterrupt):
            run.engine.load_checkpoint(folder)
        threading.Timer(0.1, released.set).start()
        return mark.item(), run.engine.global_steps


def test_a_buffer_waits_for_a_load_that_outlasts_its_caller(tmp_path):
    assert succeed(1, interrupt_a_slow_load, tmp_path) == [(1, 1)]


def run_out(*_):
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("through", ["engine", "scale"])
def test_a_pass_that_runs_out_of_memory_starts_its_step_anew(through):
    run = Run(0)
    run.train_to(3)
    engine = run.engine
    hidden = engine.module[:2](torch.ones(8, device=engine.device))
    hidden.register_hook(run_out)
    loss = engine.module[2](hidden).sum()
    with pytest.raises(torch.OutOfMemoryError):
        engine.backward(loss) if through == "engine" else engine.scale(loss).backward()
    assert (engine.micro_steps, engine.is_gradient_accumulation_boundary()) == (2, False)
    assert same_bits(run.finish(), Run(0).finish())


def refuse_on_one_rank(rank):
    run = Run(rank)
    run.train_to(3)
    run.one_pass()
    with (
        mock.patch.object(run.engine._state.placement, "rest", run_out if rank else lambda: None),
        pytest.raises((torch.OutOfMemoryError, offloadd.Error), match="out of memory"),
    ):
        run.engine.step()
    assert (run.engine.micro_steps, run.engine.global_steps) == (3, 1)
    run.engine.step()
    return same_bits(run.finish(), Run(rank).finish())


def test_a_step_that_fails_on_one_rank_changes_nothing_on_any():
    assert succeed(2, refuse_on_one_rank) == [True, True]


def save_alone(rank, folder):
    """As if the second rank had been interrupted just before its call."""
    run = Run(rank)
    run.train_to(2)
    with pytest.raises(offloadd.ConfigError):
        run.engine.load_checkpoint(folder) if rank else run.engine.save_checkpoint(folder)
    return same_bits(run.finish(), Run(rank).finish())


def test_ranks_that_make_different_calls_are_told_so(tmp_path):
    assert succeed(2, save_alone, tmp_path) == [True, True]


@pytest.mark.parametrize("trains", [True, False])
def test_a_load_that_runs_out_of_memory_tries_again_or_stops_the_engine(tmp_path, trains):
    model = nn.BatchNorm1d(1)
    config = CONFIG if trains else {"train_batch_size": 1}
    engine = offloadd.initialize(model=model, config=config)[0]
    engine.save_checkpoint(tmp_path)
    rows, failures = weights.Folder.rows, []

    def short_of_memory(source, name, *span):
        return (
            run_out(failures.pop())
            if name == "running_var" and failures
            else rows(source, name, *span)
        )

    with mock.patch.object(weights.Folder, "rows", short_of_memory):
        failures += [1, 2]
        with pytest.raises(offloadd.DataLossError, match="half loaded"):
            engine.load_checkpoint(tmp_path)
        for call in (lambda: engine(torch.ones(2, 1)), lambda: engine.save_checkpoint(tmp_path)):
            with pytest.raises(offloadd.DataLossError, match="half loaded"):
                call()
        failures += [1]
        model.running_var.zero_()
        engine.load_checkpoint(tmp_path)
    assert model.running_var == 1
    engine(torch.ones(2, 1, device=engine.device))
