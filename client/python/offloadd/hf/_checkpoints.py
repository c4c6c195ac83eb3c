"""Tells a whole checkpoint of Trainer's from a torn or damaged one, by a record in its folder."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import transformers

from .._engine import checked_files
from .._engine.checkpoint_folder import LATEST, LATEST_RECORD, POINTER
from .._engine.collectives import own_share
from .._errors import StorageError

FORMAT_VERSION = 1
RECORD, STATE = "offloadd-trainer.json", "trainer_state.json"
_log = logging.getLogger("offloadd")


def begin(folder: Path) -> None:
    """A record that lists no files stands for a save that is under way."""
    folder.mkdir(parents=True, exist_ok=True)
    checked_files.write_record(folder / RECORD, {"version": FORMAT_VERSION})


def finish(folder: Path) -> None:
    """Makes all ranks' files durable, and lists them. The engine has listed its own."""
    files = {}
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not Path(parent, name, POINTER).exists()]
        for path in sorted(Path(parent, name) for name in names if name != RECORD):
            if path.is_file():
                files[os.fsencode(path.relative_to(folder)).decode(errors="replace")] = (
                    checked_files.adopt(path)
                )
        checked_files.sync(Path(parent))
    checked_files.sync(folder.parent)
    checked_files.write_record(folder / RECORD, {"version": FORMAT_VERSION, "files": files})


def _listed(folder: Path) -> dict[str, Any] | None:
    """None if the save did not finish. The stock Trainer lists nothing, and writes STATE last."""
    if (folder / RECORD).exists():
        return checked_files.read_record(folder / RECORD, FORMAT_VERSION).get("files")
    return {} if (folder / STATE).exists() else None


def _is_loaded(name: str, files: dict[str, Any]) -> bool:
    if name in (STATE, LATEST, LATEST_RECORD) or name.startswith("rng_state"):
        return True
    return LATEST not in files and ".safetensors" in name


def check_own_share(folder: Path) -> None:
    """Between them, the ranks read every listed byte once."""
    if not folder.is_dir():
        raise StorageError(f"there is no checkpoint in {str(folder)!r}: it is not a folder")
    files = _listed(folder)
    if files is None:
        raise StorageError(
            f"the save to {str(folder)!r} did not finish, or it is no checkpoint of Trainer's: "
            "resume from an earlier one"
        )
    for name in own_share(files):
        try:
            checked_files.check(folder / name, files[name])
        except StorageError as error:
            if _is_loaded(name, files):
                advice = f"If you changed it yourself, remove {str(folder / RECORD)!r}"
                raise StorageError(f"{error}. {advice}") from None
            if (folder / name).exists():
                _log.warning("offloadd: %s. Trainer does not load that file", error)
    if not files:
        try:
            transformers.TrainerState.load_from_json(folder / STATE)
        except (ValueError, TypeError) as error:
            raise StorageError(f"{str(folder / STATE)!r} is damaged: {error}") from error


def last_in(output: Path, quiet: bool) -> str | None:
    """Of the folders "checkpoint-STEP" whose save finished, the last. Or else `output`, if it is
    a checkpoint itself."""
    paths = output.iterdir() if output.is_dir() else ()
    steps = {p: int(m[1]) for p in paths if (m := re.fullmatch(r"checkpoint-(\d+)", p.name))}
    for folder in sorted(filter(Path.is_dir, steps), key=steps.__getitem__, reverse=True):
        if _listed(folder) is not None:
            return str(folder)
        if not quiet:
            _log.warning("offloadd: %r is passed over, as its save did not finish", str(folder))
    is_one = (output / RECORD).exists() or all((output / n).exists() for n in (STATE, LATEST))
    return str(output) if is_one else None
