"""Tells a rank whose script is busy elsewhere that another rank is waiting for it.

NCCL can deadlock if ranks use two communicators in different orders. So a rank never begins an
all-gather of weights on its own account. It joins one only when another rank's script has begun it,
and only after its own script has made all the collectives that came before it there. Ranks that run
the same code therefore use both communicators in one order, however their speeds differ.
"""

import contextlib
import json
import logging
import math
import time
from typing import Any

import torch.distributed as dist

from .. import _internals

_KEY = "requests"
# gloo counts sends and receives too, so two ranks' counts may never meet. It cannot deadlock.
_GLOO_SECONDS = 5.0


class WeightRequests:
    """The furthest request is kept in the group's store. `update` is for one thread."""

    def __init__(self, store: Any, groups: list[dist.ProcessGroup], is_nccl: bool) -> None:
        """The script's own collectives run on `groups`, and on the default group."""
        self._groups = [*groups, dist.group.WORLD]
        self._is_nccl, self._warned = is_nccl, False
        # How many collectives this rank has begun on the second connection, and how many its script
        # had begun on each group before the last of them.
        self._own: list[int] = [0] * (1 + len(self._groups))
        self._seen, self._seen_at = json.dumps(self._own), 0.0
        # The script may wait on the store, which blocks that client. Older torch has no clone().
        self._stores: list[Any] = [store]
        with contextlib.suppress(AttributeError, RuntimeError):
            self._stores.append(store.clone())
        store.set(_KEY, self._seen)

    @property
    def begun(self) -> int:
        return self._own[0]

    def count_collective(self) -> None:
        self._own = [self.begun + 1, *self._script_counts()]

    def _script_counts(self) -> list[int]:
        try:
            return [_internals.collectives_begun(group) for group in self._groups]
        except RuntimeError:  # This backend does not count.
            return [0] * len(self._groups)

    def update(self) -> tuple[float, bool]:
        """Publishes this rank's request if it is the furthest.

        Returns how many collectives this rank should have begun, and whether that is news.
        """
        own = self._own
        best = max(own, json.loads(self._seen))
        try:
            found = self._stores[-1].compare_set(_KEY, self._seen, json.dumps(best)).decode()
        except RuntimeError:  # The store has left with its rank.
            return math.inf, False
        if news := found != self._seen:
            self._seen, self._seen_at = found, time.monotonic()
        wanted, *theirs = json.loads(found)
        ours = self._script_counts()
        if wanted <= self.begun or ours == theirs:
            return wanted, news
        if all(mine >= other for mine, other in zip(ours, theirs, strict=True)):
            self._warn_of_order()
            return math.inf, news
        has_waited = not self._is_nccl and time.monotonic() - self._seen_at > _GLOO_SECONDS
        return math.inf if has_waited else 0, news

    def _warn_of_order(self) -> None:
        if self._is_nccl and not self._warned:
            self._warned = True
            logging.getLogger("offloadd").warning(
                "offloadd: another rank reads the new weights while this one is in a collective, "
                "which NCCL does not promise to survive: call optimizer.synchronize() on all ranks "
                "before one of them saves or evaluates alone"
            )
