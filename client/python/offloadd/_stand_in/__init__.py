"""A `deepspeed` package for programs that import it themselves, with offloadd behind it.

It lies in `site/`, which is on Python's path only under `python -m offloadd run`. So installing
offloadd never hides a real DeepSpeed. This module does not import torch.
"""

import os
import signal
import sys
from pathlib import Path

FOLDER = Path(__file__).parent / "site"
VERSION = "0.20.3"  # Of the DeepSpeed whose interface it has. The metadata in `site/` repeats it.

_LAUNCHERS = ("deepspeed", "ds")


def run(command: list[str]) -> int:
    """Replaces this process with the command. If it cannot, it returns the status to exit with."""
    if os.path.basename(command[0]) in _LAUNCHERS:
        _say("DeepSpeed's launcher is not offered: use torchrun --nproc-per-node N SCRIPT...")
        return 2
    path = os.pathsep.join(filter(None, (str(FOLDER), os.environ.get("PYTHONPATH"))))
    _say(f"standing in for DeepSpeed {VERSION}")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})
    except (OSError, ValueError) as error:
        _say(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}")
        return 127 if isinstance(error, FileNotFoundError) else 126  # As a shell does.


def _say(text: str) -> None:
    print(f"offloadd: {text}", file=sys.stderr, flush=True)
