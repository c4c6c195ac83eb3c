"""Finds a Trainer that is not offloadd's, but has called into offloadd."""

import inspect
from collections.abc import Iterator
from types import FrameType

from transformers.trainer import Trainer


def trainer_frames() -> Iterator[FrameType]:
    """Of the methods of Trainers that are running on this thread, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and issubclass(type(frame.f_locals.get("self")), Trainer):
            yield frame
