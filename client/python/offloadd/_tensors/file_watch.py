"""Tells whether anything has written to a mapped file, without reading it.

Each step looks for edited weights. For weights on NVMe that would read them all from the disk.
"""

import ctypes
import mmap
import os
import weakref

_watches: "weakref.WeakSet[FileWatch]" = weakref.WeakSet()


def all_watches() -> list["FileWatch"]:
    return list(_watches)


class FileWatch:
    """The first write to a page that is not mapped for writing makes Linux set the file's time.

    Some file systems, such as tmpfs, do not. Their files are tried out first and never watched.
    """

    def __init__(self, descriptor: int, mapping: mmap.mmap) -> None:
        self._descriptor, self._mapping, self._version = descriptor, mapping, 0
        start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self.addresses = range(start, start + len(mapping))
        for _ in range(2):  # A page that is clean, and one that is dirty.
            self._arm()
            mapping[0] = mapping[0]
            if not os.fstat(descriptor).st_mtime_ns:
                return
        _watches.add(self)

    def _arm(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)
        os.utime(self._descriptor, ns=(0, 0))

    def version(self) -> int:
        """A number that has grown if the file was written to since it was last asked for."""
        if os.fstat(self._descriptor).st_mtime_ns:
            self._version += 1
            self._arm()
        return self._version
