"""Weights in safetensors files, read and written a tensor at a time."""

import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import safetensors
import safetensors.torch
import torch

from .._errors import StorageError
from . import checked_files

_FILE_BYTES = 256 << 20


class Source(Protocol):
    """Tensors by name."""

    shapes: Mapping[str, tuple[int, ...]]

    def rows(self, name: str, begin: int, end: int) -> torch.Tensor:
        """Of a scalar, the scalar."""


class InMemory:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self.shapes: Mapping[str, tuple[int, ...]] = {n: tuple(t.shape) for n, t in tensors.items()}

    def rows(self, name: str, begin: int, end: int) -> torch.Tensor:
        return torch.atleast_1d(self._tensors[name])[begin:end]  # type: ignore[no-any-return,no-untyped-call]


def _files_in(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder]
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if (index := folder / "model.safetensors.index.json").exists():
        return [
            folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())
        ]
    return sorted(path for path in folder.iterdir() if path.suffix == ".safetensors")


class Folder:
    """The tensors of those `subfolders` that exist are named SUBFOLDER/NAME."""

    def __init__(self, folder: str | os.PathLike[str], subfolders: Iterable[str] = ()) -> None:
        self._files: dict[str, tuple[Path, str]] = {}
        shapes = {}
        path = Path(folder)
        prefixes = ["", *(f"{name}/" for name in subfolders if Path(folder, name).is_dir())]
        try:
            files = [(p, file) for p in prefixes for file in _files_in(Path(folder, p))]
            for prefix, path in files:
                with self._open(path) as file:
                    for name in file.keys():  # noqa: SIM118
                        self._files[prefix + name] = (path, name)
                        shapes[prefix + name] = tuple(file.get_slice(name).get_shape())
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise StorageError(f"cannot read weights from {str(path)!r}: {error}") from error
        self.shapes: Mapping[str, tuple[int, ...]] = shapes

    @staticmethod
    def _open(path: Path) -> Any:
        return safetensors.safe_open(path, "pt")

    def rows(self, name: str, begin: int, end: int) -> torch.Tensor:
        # Opened each time, so that the pages of earlier tensors do not stay mapped.
        path, key = self._files[name]
        with self._open(path) as file:
            values = file.get_slice(key)[begin:end] if self.shapes[name] else file.get_tensor(key)
        return values  # type: ignore[no-any-return]


def _batches(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    batch, held = {}, 0
    for name, tensor in tensors:
        batch[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        if not batch[name].data_ptr() and tensor.numel():  # A wrapper, as quantized weights are.
            raise StorageError(f"{name!r} is a {type(tensor).__name__}, which a file cannot hold")
        if (held := held + tensor.nbytes) >= _FILE_BYTES:
            yield batch
            batch, held = {}, 0
    yield batch


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    """What safetensors calls it."""
    try:
        sample = safetensors.torch.save({"": torch.empty(0, dtype=dtype, device="cpu")})
    except (KeyError, safetensors.SafetensorError) as error:
        raise StorageError(f"safetensors cannot hold a tensor of {dtype}") from error
    return str(json.loads(sample[8:])[""]["dtype"])


def _write_file(path: Path, tensors: dict[str, torch.Tensor]) -> checked_files.Digest:
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # So each is aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        span = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": _name_of(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": span,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return checked_files.write(
        path, [len(text).to_bytes(8, "little"), text, *map(tensors.__getitem__, names)]
    )


def write(
    folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]
) -> dict[str, checked_files.Digest]:
    """Makes the folder, durably. It holds one file's tensors in memory at a time."""
    folder.mkdir()
    digests = {}
    for number, batch in enumerate(_batches(tensors)):
        name = f"{number:05}.safetensors"
        digests[name] = _write_file(folder / name, batch)
        batch.clear()
    checked_files.sync(folder)
    return digests
