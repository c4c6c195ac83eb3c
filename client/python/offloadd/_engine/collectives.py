"""The one way in which the engine and Trainer use the script's process group.

A step's weights return on a second communicator, when each is first used. If one rank used the
weights and then the group, and another the group and then the weights, NCCL could deadlock. So
everything here first takes the weights in.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.distributed as dist

from .._errors import Error, StorageError
from .._library.call_thread import CallThread
from .._optim.optimizer import Optimizer, core_of

T = TypeVar("T")

# In the order in which they were made, which all ranks share.
_optimizers: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_thread = threading.local()
_ALL_KNOW = "_offloadd_all_ranks_know"


def register(optimizer: Optimizer) -> None:
    """Makes settle() wait for this optimizer's weights too."""
    _optimizers[next(_numbers)] = optimizer


def open_optimizers() -> list[Optimizer]:
    return [each for each in _optimizers.values() if not core_of(each).link.closed]


def settle() -> None:
    """Takes in every engine's weights. All ranks call it before one may use them alone."""
    if getattr(_thread, "is_settled", False):
        return
    for optimizer in list(_optimizers.values()):
        link = core_of(optimizer).link
        link.calls.settle()
        if link.job and link.job.handle.healthy:
            optimizer.synchronize()


def own_share(items: Iterable[T]) -> list[T]:
    """Deals work out, so that the ranks do all of it once between them."""
    return list(items)[dist.get_rank() :: dist.get_world_size()]


def _exchange(value: Any, failure: Exception | None) -> list[Any]:
    """A rank that has failed can answer any exchange with that, and then all raise."""
    report = None
    if isinstance(failure, Error):
        report = type(failure), str(failure)
    elif failure is not None:
        report = Error, f"{type(failure).__name__}: {failure}"
    everyone = [(value, report)] * dist.get_world_size()
    if len(everyone) > 1:
        try:
            dist.all_gather_object(everyone, (value, report))
        except Exception as error:  # A rank has gone, which this one's own failure may explain.
            failure = failure or error
    for rank, (_, report) in enumerate(everyone):
        if report and failure is None:
            failure = report[0](f"rank {rank}: {report[1]}")
    if failure is not None:
        vars(failure)[_ALL_KNOW] = True
        try:
            raise failure
        finally:
            del failure  # Its traceback leads here, and that cycle would keep a job open.
    return [value for value, _ in everyone]


def _attempt(action: Callable[[], T]) -> tuple[Any, Exception | None]:
    _thread.depth = (depth := getattr(_thread, "depth", 0)) + 1
    try:
        settle()
        return action(), None
    except Exception as error:
        if any(hasattr(each, _ALL_KNOW) for each in (error, error.__cause__)):
            raise
        if not isinstance(error, OSError):
            return None, error
        failure = StorageError(str(error))
        failure.__cause__ = error
        return None, failure
    finally:
        _thread.depth = depth


def gather(action: Callable[[], T]) -> list[T]:
    """Runs `action` on each rank, and returns all their results. Fails as `together` does."""
    return _exchange(*_attempt(action))


def together(action: Callable[[], T]) -> T:
    """Runs `action` on each rank. If one fails, all raise, so that none is left waiting.

    `action` may call the functions here. Before any other collective it must call meet().
    """
    results: list[T] = []
    gather(lambda: results.append(action()))
    return results[0]


def meet() -> None:
    """Raises if another rank has failed inside the `together` that this one is in."""
    together(lambda: None)


def to_the_end(
    action: Callable[[], T], calls: CallThread, optimizer: Optimizer | None, intent: int
) -> T:
    """Runs a collective `action` on the call thread, where no interrupt can cut it short.

    A rank that was interrupted before it got here has gone on to something else. The optimizer
    finds that out, where the script's group would wait for it.
    """
    is_inside = getattr(_thread, "depth", 0) > 0

    def run() -> T:
        job = core_of(optimizer).link.job if optimizer else None
        if optimizer and job and job.handle.healthy and not is_inside:
            core_of(optimizer).job_between_passes()
            with job.handle.agreeing(intent, spans_model=True):
                pass
        # Two call threads must not wait for each other.
        before, _thread.is_settled = getattr(_thread, "is_settled", False), True
        try:
            return together(action)
        finally:
            _thread.is_settled = before

    settle()
    return calls.run(run)
