"""A `deepspeed` package for programs that import it themselves, with offloadd behind it.

It lies in `site/`, which is on Python's path only under `python -m offloadd run`. So installing
offloadd never hides a real DeepSpeed. This module does not import torch.
"""

import json
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "site"
VERSION = "0.20.3"  # Of the DeepSpeed whose interface it has. The metadata in `site/` repeats it.
SETTINGS = "OFFLOADD_RUN"  # The variable that takes the flags of `run` to its children, as JSON.


def run(command: list[str], settings: Mapping[str, Any]) -> int:
    """Replaces this process with the command. If it cannot, it returns the status to exit with."""
    say(f"standing in for DeepSpeed {VERSION}")
    variables = {
        **search_paths(),
        "OFFLOADD_STAND_IN": str(FOLDER),  # For deploy/offloadd.pth.
        "OFFLOADD_PYTHON": sys.executable,  # For the programs in `site/bin`.
        SETTINGS: json.dumps(settings),
    }
    if address := settings.get("address"):
        variables["OFFLOADD_ADDRESS"] = address
    if os.path.basename(command[0]) in ("deepspeed", "ds"):  # Even if it is given by its path.
        command = [sys.executable, "-m", f"{__name__}.launcher", *command[1:]]
    return become(command, variables)


def become(command: list[str], variables: Mapping[str, str]) -> int:
    """The same for any command, with more environment variables."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**os.environ, **variables})
    except (OSError, ValueError) as error:
        say(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}")
        return 127 if isinstance(error, FileNotFoundError) else 126  # As a shell does.


def search_paths() -> dict[str, str]:
    """With these, a child finds the stand-in before any real DeepSpeed."""
    return {
        "PYTHONPATH": _first_on("PYTHONPATH", FOLDER),
        "PATH": _first_on("PATH", FOLDER / "bin"),
    }


def _first_on(variable: str, folder: Path) -> str:
    return os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))


def say(text: str) -> None:
    print(f"offloadd: {text}", file=sys.stderr, flush=True)
