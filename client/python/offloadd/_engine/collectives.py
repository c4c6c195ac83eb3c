"""The one way in which the engine and Trainer use the script's process group.

A step's weights return on a second communicator, when each is first used. If one rank used the
weights and then the group, and another the group and then the weights, NCCL could deadlock. So
everything here first takes the weights in.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from .._errors import Error, StorageError
from .._optimizer import Optimizer

T = TypeVar("T")

# In the order in which they were made, which all ranks share.
_optimizers: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def enrol(optimizer: Optimizer) -> None:
    _optimizers[next(_numbers)] = optimizer


def settle() -> None:
    """Takes in every engine's weights. All ranks call it before one may use them alone."""
    for optimizer in list(_optimizers.values()):
        if optimizer._link.job and optimizer._link.job.healthy:
            optimizer.synchronize()


def _exchange(mine: T) -> list[T]:
    everyone = [mine] * dist.get_world_size()
    if len(everyone) > 1:
        dist.all_gather_object(everyone, mine)
    return everyone


def gather(mine: T) -> list[T]:
    settle()
    return _exchange(mine)


def together(action: Callable[[], T]) -> T:
    """Runs `action` on each rank. If one fails, all raise, so that none is left waiting."""
    failure: Exception | None = None
    try:
        settle()
        result = action()
    except OSError as error:
        failure = StorageError(str(error))
    except Exception as error:
        failure = error
    kind = type(failure) if isinstance(failure, Error) else Error
    reports = _exchange(None if failure is None else (kind, str(failure)))
    if failure is not None:
        raise failure
    for rank, report in enumerate(reports):
        if report:
            raise report[0](f"rank {rank}: {report[1]}")
    return result
