"""What the launcher says of this process: how many tasks it started, and which one this is."""

import os
from dataclasses import dataclass

import torch.distributed as dist

from .._errors import ConfigError

# The variables of the size, the rank and the rank on the node. An MPI launcher comes before the
# scheduler that it runs in, whose variables then describe the launcher's own daemons.
_MPI = {
    "Open MPI": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "MVAPICH": ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
    "mpiexec": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID PALS_LOCAL_RANKID SLURM_LOCALID"),
    "jsrun": ("JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_LOCAL_RANK"),
    "Flux": ("FLUX_JOB_SIZE", "FLUX_TASK_RANK", "FLUX_TASK_LOCAL_ID"),
}
_UNNAMED = "the launcher"
_SRUN = ("SLURM_STEP_NUM_TASKS SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
# Slurm numbers its own steps, such as salloc's shell, from here on.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Tasks:
    launcher: str
    size: int
    rank: int
    local_rank: int


def _number(names: str) -> int | None:
    """The first of these variables that is set."""
    for name in names.split():
        if text := os.environ.get(name):
            try:
                return int(text)
            except ValueError:
                raise ConfigError(f"the variable {name} is {text!r}, not a number") from None
    return None


def _is_under_srun() -> bool:
    """A batch script and an interactive shell have SLURM_NTASKS too, and are one process."""
    if _number("SLURM_PROCID"):
        return True
    if "SLURM_PTY_PORT" in os.environ:
        return False
    step = _number("SLURM_STEP_ID SLURM_STEPID")
    if step is not None:
        return 0 <= step < _FIRST_SPECIAL_STEP
    in_allocation = "SLURM_JOB_ID" in os.environ or "SLURM_JOBID" in os.environ
    return "SLURM_STEP_NUM_TASKS" in os.environ or not in_allocation


def _other_launchers_tasks() -> Tasks | None:
    known = _MPI | {"Slurm's srun": _SRUN} if _is_under_srun() else _MPI
    for launcher, names in known.items():
        size, rank, local_rank = map(_number, names)
        if size is not None and rank is not None:
            return Tasks(launcher, size, rank, rank if local_rank is None else local_rank)
    return None


def tasks() -> Tasks | None:
    """None for a process that was started alone. torch's own variables win over any others."""
    found, size = _other_launchers_tasks(), _number("WORLD_SIZE")
    if size is not None and (found is None or found.size != size or "RANK" in os.environ):
        local_rank = _number("LOCAL_RANK")
        if local_rank is None:
            local_rank = found.local_rank if found and found.size == size else 0
        found = Tasks(_UNNAMED, size, _number("RANK") or 0, local_rank)
    return found if found and found.size > 1 else None


def training_apart() -> str | None:
    """What to tell the user if several tasks were started and torch.distributed is not running."""
    found = None if dist.is_available() and dist.is_initialized() else tasks()
    if found is None:
        return None
    return (
        f"{found.launcher} started {found.size} tasks, but torch.distributed is not running, so "
        "each would train alone. Call offloadd.init_distributed() first, or set WORLD_SIZE=1 if "
        "the tasks are separate runs"
    )


def set_torch_variables() -> None:
    """Tells torch and Accelerate, which know few launchers, about the tasks."""
    found = tasks()
    if found is None:
        return
    if found.launcher != _UNNAMED:  # Else a missing RANK is for torch to report.
        os.environ.setdefault("RANK", str(found.rank))
    os.environ.setdefault("WORLD_SIZE", str(found.size))
    os.environ.setdefault("LOCAL_RANK", str(found.local_rank))


def need_meeting_address() -> None:
    """Without one, tasks may be the separate runs of a sweep, so none is guessed."""
    if (found := tasks()) and not os.environ.get("MASTER_ADDR"):
        raise ConfigError(
            f"{found.launcher} started {found.size} tasks, and several ranks need MASTER_ADDR: set "
            "it to the first task's host, or launch with torchrun. If the tasks are separate "
            "runs, set WORLD_SIZE=1"
        )
