"""Turns a process of torchrun's into one of DeepSpeed's launcher.

Its one argument is JSON, so that torchrun takes none of the script's flags for its own. It holds
the command, and the place in it for `--local_rank`, or 0 for nowhere.
"""

import json
import os
import sys

from . import become, search_paths

_TORCHRUNS_NAMES = {
    "LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "CROSS_RANK": "GROUP_RANK",
    "CROSS_SIZE": "GROUP_WORLD_SIZE",
}

if __name__ == "__main__":
    command, place = json.loads(sys.argv[1])
    if place:
        command.insert(place, f"--local_rank={os.environ['LOCAL_RANK']}")
    variables = {name: os.environ[its] for name, its in _TORCHRUNS_NAMES.items()}
    sys.exit(become(command, variables | search_paths()))
