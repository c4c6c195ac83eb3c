"""This rank's place."""

import os

import torch
import torch.distributed as dist
from forked import join

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if not dist.is_initialized():
    join(RANK, SIZE, os.environ["TEST_DEVICE"], 60)
DEVICE = torch.device("cpu")
if os.environ["TEST_DEVICE"] == "cuda":
    DEVICE = torch.device("cuda", torch.cuda.current_device())


def node_address(remote=False):
    """Even and odd ranks stand for two nodes."""
    return os.environ["TEST_REMOTE_NODES" if remote else "TEST_NODES"].split()[RANK % 2]
