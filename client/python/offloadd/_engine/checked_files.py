"""Files with checksums, through the library's storage layer. Failures are StorageError."""

import ctypes
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

from .._errors import StorageError
from .._library import capi

Digest = dict[str, Any]  # A file's size and checksums.

_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "text": (),
    "write": (c_char_p, POINTER(c_void_p), POINTER(c_int64), c_int64),
    "adopt": (c_char_p,),
    "check": (c_char_p, c_char_p),
    "seal": (c_char_p,),
    "record": (c_char_p, c_int64),
    "latest": (c_char_p,),
    "pointer": (c_char_p,),
}


@functools.cache
def _function(name: str) -> Any:
    function = capi.library()[f"offload_private_files_{name}"]
    function.argtypes = _ARGUMENTS[name]
    function.restype = c_char_p if name == "text" else ctypes.c_bool
    return function


def _call(name: str, *arguments: Any) -> bytes:
    if any(isinstance(each, Path) and "\0" in str(each) for each in arguments):
        raise StorageError(f"{str(arguments[0])!r} holds a NUL character")
    ok = _function(name)(*(os.fsencode(a) if isinstance(a, Path) else a for a in arguments))
    text: bytes = _function("text")()
    if not ok:
        raise StorageError(text.decode(errors="replace"))
    return text


def write(path: Path, parts: Sequence[bytes | torch.Tensor]) -> Digest:
    """Creates and syncs a file. Tensors are contiguous, and on the CPU."""
    starts = [
        ctypes.cast(c_char_p(p), c_void_p).value if isinstance(p, bytes) else p.data_ptr()
        for p in parts
    ]
    sizes = [len(part) if isinstance(part, bytes) else part.nbytes for part in parts]
    arrays = (c_void_p * len(parts))(*starts), (c_int64 * len(parts))(*sizes)
    return dict(json.loads(_call("write", path, *arrays, len(parts))))


def adopt(path: Path) -> Digest:
    """Syncs a file that other code has written."""
    return dict(json.loads(_call("adopt", path)))


def check(path: Path, digest: Digest) -> None:
    _call("check", path, json.dumps(digest).encode())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace(path: Path, fill: Callable[[Path], object], staging: Path | None = None) -> None:
    """Puts a new file in place at once and durably. `fill` writes it, in `staging` if given."""
    partial = (staging or path.parent) / f"{path.name}.{os.getpid()}.partial"
    try:
        fill(partial)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_record(path: Path, record: Mapping[str, Any], staging: Path | None = None) -> None:
    """A JSON object that carries its own checksum."""
    text = _call("seal", json.dumps(record).encode())
    replace(path, lambda partial: partial.write_bytes(text), staging)


def read_record(path: Path, newest_version: int) -> dict[str, Any]:
    return dict(json.loads(_call("record", path, newest_version)))


def latest_tag(folder: Path) -> str | None:
    return os.fsdecode(_call("latest", folder)) or None


def pointer_in(tagged: Path) -> dict[str, Any] | None:
    return dict(json.loads(text)) if (text := _call("pointer", tagged)) else None
