"""The entry points of the `offloadd` and `offloadctl` commands."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

NATIVE = Path(__file__).parent / "_native"


def _become(name: str) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(NATIVE / name, [name, *sys.argv[1:]])


def daemon() -> NoReturn:
    _become("offloadd")


def control() -> NoReturn:
    _become("offloadctl")
