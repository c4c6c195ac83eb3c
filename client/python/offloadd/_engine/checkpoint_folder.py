"""Where an engine's checkpoint lies, and how one is committed. See docs/checkpoints.md."""

import os
import re
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import checked_files
from .checked_files import Digest
from .collectives import own_share

FORMAT_VERSION = 2
POINTER = "offloadd-engine.json"
LATEST, LATEST_RECORD = "latest", "offloadd-latest.json"
_DATA = re.compile(r"engine-[0-9a-f]{16}")


def find(folder: Any, tag: object = None) -> Path | None:
    """The tag's folder, or with no tag the latest one's, if there is any."""
    tag = checked_files.latest_tag(Path(folder)) if tag is None else tag
    return None if tag is None else Path(folder, str(tag))


@dataclass(frozen=True)
class Data:
    """The folder of one save."""

    path: Path
    files: Mapping[str, Digest]  # Beside the optimizer's. Version 1 lists none.

    @classmethod
    def of(cls, tagged: Path) -> "Data | None":
        """None if offloadd has not written this checkpoint."""
        pointer = checked_files.pointer_in(tagged)
        return cls(tagged / pointer["folder"], pointer.get("files", {})) if pointer else None

    def check_own_share(self) -> None:
        """Between them, the ranks read every byte once."""
        for name in own_share(self.files):
            checked_files.check(self.path / name, self.files[name])


def new_name() -> str:
    return f"engine-{secrets.token_hex(8)}"


def begin(data: Path) -> list[Path]:
    """Makes a save's folder. Returns the earlier ones, which its commit removes."""
    data.mkdir(parents=True)
    return [path for path in data.parent.iterdir() if path != data and _DATA.fullmatch(path.name)]


def commit(root: Path, data: Data, earlier: list[Path]) -> None:
    for folder in (data.path, data.path.parent, root, root.parent):
        checked_files.sync(folder)
    pointer = {"version": FORMAT_VERSION, "folder": data.path.name, "files": data.files}
    # Staged in its own folder, so that a save which a later one has removed cannot commit.
    checked_files.write_record(data.path.parent / POINTER, pointer, staging=data.path)
    for path in earlier:
        shutil.rmtree(path, ignore_errors=True)


def set_latest(root: Path, tag: str) -> None:
    """`latest` is plain text, as DeepSpeed's is. A record beside it lists what it may say."""

    def allow(*tags: bytes) -> None:
        record = {"version": 1, "tags": [each.hex() for each in tags]}
        checked_files.write_record(root / LATEST_RECORD, record)

    path, new = root / LATEST, os.fsencode(tag)
    before = [path.read_bytes()] if path.exists() else []
    allow(new, *before)
    checked_files.replace(path, lambda partial: partial.write_bytes(new))
    if before:
        allow(new)
