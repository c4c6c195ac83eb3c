"""Keeps the last weights of a forward pass whole, so that backward need not gather them again."""

import collections
import weakref

import torch


class Retained:
    """A gathered weight. Only autograd's graph owns this, so it goes when backward has used it."""

    def __init__(self, whole: torch.Tensor) -> None:
        self.whole: torch.Tensor | None = whole


class Retainer:
    """Holds to a limit on all retained weights, by dropping those that were used first."""

    def __init__(self) -> None:
        # By the shard's number, oldest first, with its count of elements.
        self._entries: collections.OrderedDict[int, tuple[weakref.ref[Retained], int]]
        self._entries, self._elements = collections.OrderedDict(), 0

    def retain(self, number: int, whole: torch.Tensor, most_elements: int) -> Retained | None:
        if whole.numel() > most_elements:
            return None
        kept = self._remove(number) or Retained(whole)
        kept.whole = whole
        while self._elements + whole.numel() > most_elements:
            self.drop(next(iter(self._entries)))
        self._entries[number] = weakref.ref(kept), whole.numel()
        self._elements += whole.numel()
        return kept

    def drop(self, number: int) -> None:
        """Call it whenever the shard's values may have changed."""
        if kept := self._remove(number):
            kept.whole = None

    def _remove(self, number: int) -> Retained | None:
        if number not in self._entries:
            return None
        reference, elements = self._entries.pop(number)
        self._elements -= elements
        return reference()
