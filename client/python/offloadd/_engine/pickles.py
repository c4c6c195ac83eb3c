"""Reads torch.save's files without running their code."""

import argparse
import collections
import contextlib
import io
import pathlib
from typing import Any

import torch

from .._errors import StorageError


class Record:
    """Stands for an object whose class is not known to be harmless. It only keeps the data."""

    arguments: tuple[object, ...] = ()

    def __new__(cls, *arguments: object) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


def _harmless() -> list[Any]:
    known: list[Any] = [argparse.Namespace, pathlib.PosixPath, collections.defaultdict]
    known += [list, dict, tuple, int, float, frozenset]
    with contextlib.suppress(ImportError):  # For generators' states, and numbers.
        import numpy

        reducers = (numpy.zeros(1).__reduce__()[0], numpy.float32(0).__reduce__()[0])
        known += [numpy.ndarray, numpy.dtype, *reducers]
        known += [(r, f"numpy.core.multiarray.{r.__name__}") for r in reducers]  # type: ignore[union-attr]
        known += {type(numpy.dtype(code)) for code in "?bBhHiIlLefd"}
    return known


def load(file: pathlib.Path | bytes) -> tuple[Any, list[str]]:
    """Returns the contents, and the classes that came back as `Record`. A file is mapped."""

    def opened() -> Any:
        return io.BytesIO(file) if isinstance(file, bytes) else file

    try:
        with torch.serialization.safe_globals(_harmless()):
            unknown = torch.serialization.get_unsafe_globals_in_checkpoint(opened())
            records: list[Any] = [(type(n.rpartition(".")[2], (Record,), {}), n) for n in unknown]
            with torch.serialization.safe_globals(records):
                mapped = not isinstance(file, bytes)
                return torch.load(opened(), "cpu", weights_only=True, mmap=mapped), unknown
    except Exception as error:  # A damaged pickle raises anything.
        name = "the state kept with a step" if isinstance(file, bytes) else repr(str(file))
        lines = str(error).splitlines() or [repr(error)]
        why = next((line for line in lines if "Unpickler error" in line), lines[0])
        raise StorageError(f"cannot read {name}: {why}") from error


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()
