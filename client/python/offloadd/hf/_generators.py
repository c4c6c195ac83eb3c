"""The states of the random generators, as Trainer's checkpoints hold them."""

import random
from pathlib import Path
from typing import Any

import numpy
import torch


def file_in(folder: str, args: Any) -> Path:
    rank = f"_{args.process_index}" if args.world_size > 1 else ""
    return Path(folder, f"rng_state{rank}.pth")


def capture(args: Any) -> dict[str, Any]:
    states = {
        "python": random.getstate(),
        "numpy": numpy.random.get_state(),
        "cpu": torch.get_rng_state(),
    }
    if args.device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def restore(states: dict[str, Any]) -> None:
    """Trainer saves one GPU's state or a list of all, by how it was launched. It takes back only
    the form that it would save now, and for the other merely logs an error."""
    random.setstate(states["python"])
    numpy.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if "cuda" not in states or not torch.cuda.is_available():
        return
    if isinstance(states["cuda"], torch.Tensor):
        torch.cuda.set_rng_state(states["cuda"])
    else:
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
