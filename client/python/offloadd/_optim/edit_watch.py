"""Warns of gradients that are clipped on each rank before the optimizer has averaged them."""

import logging

import torch
from torch.utils.hooks import RemovableHandle

from .. import _internals


class EditWatch:
    def __init__(self) -> None:
        self._versions: dict[int, int] = {}
        self._warned = False
        self._hooks: list[RemovableHandle] = []

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def watch(self, params: list[torch.Tensor]) -> None:
        for param in params:
            if param.requires_grad:
                self._hooks.append(param.register_post_accumulate_grad_hook(self._note))  # type: ignore[no-untyped-call]

    def _note(self, param: torch.Tensor) -> None:
        if param.grad is not None:
            self._versions[id(param)] = _internals.version(param.grad)

    def check(self, params: list[torch.Tensor]) -> None:
        versions, self._versions = self._versions, {}
        if not self._warned and any(
            p.grad is not None
            and id(p) in versions
            and versions[id(p)] != _internals.version(p.grad)
            for p in params
        ):
            self._warned = True
            logging.getLogger("offloadd").warning(
                "offloadd: gradients were changed after backward, but process_group averages them "
                "only in step(). Unless DDP has averaged them already, clip_grad_norm_ has used "
                "this rank's norm: give the optimizer max_grad_norm= instead."
            )
