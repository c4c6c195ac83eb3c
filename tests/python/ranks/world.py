"""Joins the ranks that torchrun has started."""

import datetime
import os

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cpu")
if os.environ["TEST_DEVICE"] == "cuda":
    DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)
    if torch.cuda.device_count() < SIZE:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")

dist.init_process_group(
    "nccl" if DEVICE.type == "cuda" else "gloo", timeout=datetime.timedelta(seconds=60)
)


def node_address(remote=False):
    """Even and odd ranks stand for two nodes."""
    return os.environ["TEST_REMOTE_NODES" if remote else "TEST_NODES"].split()[RANK % 2]
