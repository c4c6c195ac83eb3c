"""Shards of the weights in a mapped file, for `offload_param` on NVMe."""

import contextlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable

import torch

from .._errors import CapacityError
from .._tensors.file_watch import FileWatch


class WeightFile:
    """The file has no name. Its pages are page cache, which the kernel may take at any time."""

    def __init__(self, folder: str, params: list[torch.Tensor], sizes: list[int]) -> None:
        """`sizes` are in bytes. Space is reserved now, so that no later write can fault."""
        self._spans: dict[int, tuple[int, int]] = {}
        end = 0
        for param, size in zip(params, sizes, strict=True):
            self._spans[id(param)] = (end, size)
            end += -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        try:
            os.posix_fallocate(self._file.fileno(), 0, end)
        except OSError as error:
            why = f"cannot reserve {end} bytes for weights in {folder!r}: {error.strerror}"
            raise CapacityError(why) from error
        self._map = mmap.mmap(self._file.fileno(), end)
        self._watch = FileWatch(self._file.fileno(), self._map)

    def memory_of(self, param: torch.Tensor) -> torch.Tensor:
        offset, size = self._spans[id(param)]
        return torch.frombuffer(
            self._map, dtype=param.dtype, count=size // param.element_size(), offset=offset
        )

    def release(self, params: Iterable[torch.Tensor] | None = None) -> None:
        """Gives back the RAM of some parameters, or of all. Changed pages are written first."""
        keys = self._spans if params is None else map(id, params)
        for span in filter(None, map(self._spans.get, keys)):
            self._map.madvise(mmap.MADV_DONTNEED, *span)
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), *span, os.POSIX_FADV_DONTNEED)
