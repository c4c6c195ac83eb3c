"""SIGTERM from a scheduler, a suspended predecessor, and what a live job cannot keep."""

import fcntl
import gc
import os
import signal

import offloadd
import pytest
import torch
import transformers
from forked import Ranks, succeed
from offloadd import hf
from offloadd._parallel.sigterm import SigtermWatch
from torch import nn
from trainers import arguments, counting, gpt2

pytestmark = pytest.mark.usefixtures("ranks_device", "no_group_afterwards")
CONFIG = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam"}}


def run_engine(rank, folder, signalled_pass):
    section = {"resume": str(folder), "save_on_sigterm": True}
    config = CONFIG | {"gradient_accumulation_steps": 2, "offloadd": section}
    torch.manual_seed(0)
    engine = offloadd.initialize(model=nn.Linear(2, 1), config=config)[0]
    try:
        for number in range(engine.micro_steps, 10):
            if rank == 1 and number == signalled_pass:
                signal.raise_signal(signal.SIGTERM)
            engine.backward(engine(torch.full((2,), number + rank - 4.0, device=engine.device)))
            engine.step()
    except SystemExit as stop:
        return stop.code, engine.global_steps
    finally:
        engine.destroy()
    return engine.weight.tolist()


def run_trainer(rank, folder, signalled_step):
    class Scheduler(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if rank == 1 and state.global_step == signalled_step:
                signal.raise_signal(signal.SIGTERM)

    config = {"offloadd": {"resume": str(folder), "save_on_sigterm": rank == 0}}
    args = arguments(hf, folder, max_steps=5, deepspeed=config, enable_jit_checkpoint=rank == 1)
    model = gpt2(layers=1, dropout=0.1)
    trainer = hf.Trainer(model, args, train_dataset=counting(128), callbacks=[Scheduler])
    try:
        trainer.train()
    except SystemExit as stop:
        return stop.code, trainer.state.global_step
    return model.lm_head.weight.tolist()


def stop_and_go_on(rank, run, folder):
    calm = run(rank, folder / "calm", None)
    stopped = run(rank, folder / "run", 2)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert run(rank, folder / "run", None) == calm
    return stopped


@pytest.mark.parametrize(("run", "step"), [(run_engine, 2), (run_trainer, 3)])
def test_one_ranks_sigterm_saves_all_at_the_next_whole_step(tmp_path, run, step):
    assert succeed(2, stop_and_go_on, run, tmp_path) == [(143, step)] * 2


class SignalsItself(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 1:  # As a scheduler does to all of a job's processes.
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(os.getppid(), signal.SIGTERM)
        return index


def load_with_workers(_rank):
    with SigtermWatch() as watch:
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        batches = [int(batch) for batch in torch.utils.data.DataLoader(SignalsItself(), **options)]
        if (child := os.fork()) == 0:
            os.kill(os.getpid(), signal.SIGTERM)
            signal.pause()
        return batches, watch.arrived(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_loaders_workers_outlive_the_signal_and_other_children_do_not():
    assert succeed(1, load_with_workers) == [([0, 1, 2, 3], True, -signal.SIGTERM)]


def miss_the_signal(_rank):
    with SigtermWatch():
        signal.raise_signal(signal.SIGTERM)


def test_a_signal_that_nobody_asked_about_is_not_lost():
    ranks = Ranks(1, miss_the_signal)
    assert (ranks.results(), ranks.processes[0].exitcode) == ([None], -signal.SIGTERM)


def test_saving_on_sigterm_needs_a_folder():
    config = CONFIG | {"offloadd": {"save_on_sigterm": True}}
    with pytest.raises(offloadd.ConfigError, match="needs a folder"):
        offloadd.initialize(model=nn.Linear(1, 1), config=config)


def test_a_save_goes_on_when_a_suspended_one_holds_the_folder(tmp_path):
    """A SIMULATION of that save, by its lock and folder. tests/sim suspends one at each call."""
    optimizer = offloadd.AdamW([nn.Parameter(torch.ones(1))])
    (unfinished := tmp_path / "offloadd-000001-0123456789abcdef").mkdir()
    holder = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(holder, fcntl.LOCK_EX)
    optimizer.save(tmp_path)
    os.close(holder)
    optimizer.load(tmp_path)
    assert not unfinished.exists()


class Queueing(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("queue", torch.zeros(2 << 20))
        self.register_buffer("small", torch.zeros(1))
        self.calls = 0

    def forward(self, x):
        self.queue, self.small, self.calls = self.queue + 1, self.small + 1, self.calls + 1
        return super().forward(x)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


@pytest.mark.parametrize(
    ("saved_at", "told"), [(0, "as the script has made"), (2, "as they were at step 2"), (3, None)]
)
def test_a_live_job_keeps_the_buffers_that_fit_and_names_the_rest(tmp_path, caplog, saved_at, told):
    config = CONFIG | {"offloadd": {"job": f"buffers-{saved_at}", "resume": str(tmp_path)}}
    engine = offloadd.initialize(model=Queueing(), config=config)[0]
    for _ in range(3):
        engine.backward(engine(torch.ones(1, device=engine.device)))
        engine.step()
        if engine.global_steps == saved_at:
            engine.save_checkpoint(tmp_path)
    assert caplog.text.count("would not bring back 'queue'.") == 1
    caplog.clear()
    del engine
    gc.collect()
    engine = offloadd.initialize(model=Queueing(), config=config)[0]
    assert (engine.global_steps, engine.small, engine.calls, engine.queue[0]) == (3, 3, 3, saved_at)
    assert told in caplog.text if told else "queue" not in caplog.text
    engine.destroy()
