"""What a job is opened with."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from .algorithms import Algorithm


@dataclass(frozen=True)
class Settings:
    algorithm: Algorithm
    address: str | None
    data_group: dist.ProcessGroup | None
    model_group: dist.ProcessGroup | None
    bucket_size: int = 0
    overlapped: torch.nn.Module | None = None  # The model whose weights come back after step().
    storage: str = "ram"
    name: str | None = None
    resume: bool | bytes = False  # Or a folder's path.
    accumulate: bool = False
    pageable: bool = False
    nvme_dir: bytes | None = None
