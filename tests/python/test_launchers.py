"""Launchers other than torchrun. Each is a SIMULATION: only its variables are set."""

import os

import offloadd
import pytest
import torch
import torch.distributed as dist
import transformers
from daemons import free_port
from forked import succeed
from offloadd import hf
from offloadd._ranks import launcher
from offloadd._ranks.launcher import Tasks
from trainers import arguments, counting, gpt2

pytestmark = pytest.mark.usefixtures("no_group_afterwards")
BATCH_SCRIPT = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"
STEP = f"{BATCH_SCRIPT} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4"
SRUN = "Slurm's srun"
CONFIG = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "SGD", "params": {"lr": 1}}}


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.fixture
def launched(monkeypatch):
    theirs = ("SLURM_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    return lambda text: monkeypatch.setattr(os, "environ", clean | variables(text))


@pytest.mark.parametrize(
    ("text", "tasks"),
    [
        ("", None),
        ("SLURM_JOB_ID=7 SLURM_NTASKS=4", None),
        (BATCH_SCRIPT, None),
        (f"{BATCH_SCRIPT} SLURM_STEP_ID=4294967290", None),
        (f"{STEP} SLURM_PTY_PORT=4000", None),
        (f"{STEP} SLURM_STEP_NUM_TASKS=1", None),
        (f"{STEP} WORLD_SIZE=1", None),
        (STEP, Tasks(SRUN, 4, 0, 0)),
        (f"{STEP} SLURM_PROCID=3 SLURM_LOCALID=1 WORLD_SIZE=4", Tasks(SRUN, 4, 3, 1)),
        ("SLURM_NTASKS=2 SLURM_PROCID=0 SLURM_LOCALID=0", Tasks(SRUN, 2, 0, 0)),
        (f"{STEP} WORLD_SIZE=32 RANK=9 LOCAL_RANK=1", Tasks("the launcher", 32, 9, 1)),
        (f"{STEP} OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_RANK=5", Tasks("Open MPI", 8, 5, 5)),
        ("PMI_SIZE=8 PMI_RANK=5 MPI_LOCALRANKID=1", Tasks("mpiexec", 8, 5, 1)),
        ("FLUX_JOB_SIZE=2 FLUX_TASK_RANK=1 FLUX_TASK_LOCAL_ID=0", Tasks("Flux", 2, 1, 0)),
    ],
)
def test_the_tasks_are_found(launched, text, tasks):
    launched(text)
    assert launcher.tasks() == tasks
    assert (launcher.training_apart() is None) == (tasks is None)


def test_a_lone_process_in_a_batch_script_trains_alone(launched):
    launched(f"{BATCH_SCRIPT} MASTER_ADDR=127.0.0.1")
    assert offloadd.initialize(model=torch.nn.Linear(1, 1), config=CONFIG)[0].world_size == 1


def test_tasks_that_cannot_meet_are_refused(launched, tmp_path):
    launched(STEP)
    stock = arguments(transformers, tmp_path, use_cpu=True)
    for begin in (
        lambda: offloadd.initialize(model=torch.nn.Linear(1, 1), config=CONFIG),
        lambda: arguments(hf, tmp_path),
        lambda: hf.Trainer(gpt2(), stock),
    ):
        with pytest.raises(offloadd.ConfigError, match="srun started"):
            begin()
    launched(f"{STEP} MASTER_ADDR=127.0.0.1")
    with pytest.raises(offloadd.ConfigError, match="each would train alone"):
        offloadd.init_distributed(auto_mpi_discovery=False)


def train_as_a_task(rank, how, port, folder):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    os.environ.update(variables(f"{STEP} SLURM_STEP_NUM_TASKS=2"))
    os.environ.update(SLURM_PROCID=f"{rank}", SLURM_LOCALID=f"{rank}")
    if how != "the script's group":
        dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, CUDA_VISIBLE_DEVICES="")
    if how == "engine":
        engine = offloadd.initialize(model=torch.nn.Linear(1, 1), config=CONFIG)[0]
        engine.backward(engine(torch.tensor([float(rank)])))
        engine.step()
        return engine.world_size, engine.local_rank, engine.module.weight.item()
    args = arguments(hf, folder, max_steps=1, use_cpu=True)
    trainer = hf.Trainer(gpt2(layers=1), args, train_dataset=counting(16))
    trainer.train()
    return args.world_size, args.local_process_index, trainer.model.lm_head.weight.sum().item()


@pytest.mark.parametrize("how", ["engine", "Trainer", "the script's group"])
def test_the_tasks_of_srun_train_together(how, tmp_path):
    first, second = succeed(2, train_as_a_task, how, free_port(), tmp_path)
    assert (first, second) == ((2, 0, first[2]), (2, 1, first[2]))
