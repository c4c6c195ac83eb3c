"""Turns a process of torchrun's into one of DeepSpeed's launcher.

usage: rank.py PLACE COMMAND...

PLACE is where in the command `--local_rank` goes, or 0 for nowhere.
"""

import os
import sys

from . import become

_TORCHRUNS_NAMES = {
    "LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "CROSS_RANK": "GROUP_RANK",
    "CROSS_SIZE": "GROUP_WORLD_SIZE",
}

if __name__ == "__main__":
    place, command = int(sys.argv[1]), sys.argv[2:]
    if place:
        command.insert(place, f"--local_rank={os.environ['LOCAL_RANK']}")
    sys.exit(become(command, {name: os.environ[its] for name, its in _TORCHRUNS_NAMES.items()}))
