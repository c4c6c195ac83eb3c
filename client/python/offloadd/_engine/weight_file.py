"""Shards of the weights in a mapped file, for `offload_param` on NVMe."""

import contextlib
import mmap
import os
import tempfile
import weakref

import torch

from .._errors import CapacityError
from .._tensors.file_watch import FileWatch


class WeightFile:
    """The file has no name. Its pages are page cache, which the kernel may take at any time."""

    def __init__(self, folder: str, tensors: list[torch.Tensor]) -> None:
        """Has a place for each flat tensor. Space is reserved now, so no later write can fault."""
        self._spans: list[tuple[int, int]] = []
        self._dtypes = [tensor.dtype for tensor in tensors]
        end = 0
        for tensor in tensors:
            self._spans.append((end, tensor.nbytes))
            end += -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        try:
            os.posix_fallocate(self._file.fileno(), 0, end)
        except OSError as error:
            why = f"cannot reserve {end} bytes for weights in {folder!r}: {error.strerror}"
            raise CapacityError(why) from error
        self._map = mmap.mmap(self._file.fileno(), end)
        self._watch = FileWatch(self._file.fileno(), self._map)

    def memory_at(self, place: int) -> torch.Tensor:
        (offset, size), dtype = self._spans[place], self._dtypes[place]
        return torch.frombuffer(self._map, dtype=dtype, count=size // dtype.itemsize, offset=offset)

    def release(self, place: int | None = None) -> None:
        """Gives back the RAM of one tensor, or of all. Changed pages are written first."""
        for span in self._spans if place is None else [self._spans[place]]:
            self._map.madvise(mmap.MADV_DONTNEED, *span)
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), *span, os.POSIX_FADV_DONTNEED)
