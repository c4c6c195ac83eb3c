"""What a job is opened with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .._library import capi
from .algorithms import ADAM, Algorithm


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
    early_update: bool | str = "auto"
    state_format: str = "fp32"
    average_decay: float | None = None

    @property
    def states(self) -> tuple[str, ...]:
        """Those that the daemon keeps for each parameter."""
        average = () if self.average_decay is None else ("average",)
        return (*self.algorithm.states, *average)

    @property
    def has_short_master(self) -> bool:
        return self.state_format == "compact" and self.algorithm is ADAM

    def check_groups(self, groups: Sequence[Mapping[str, Any]]) -> None:
        encoded = [self.algorithm.encode(group, number) for number, group in enumerate(groups)]
        if self.state_format == "fp32":
            return
        step = capi.StepOptions(
            groups=(capi.Group * len(groups))(*encoded), group_count=len(groups)
        )
        kind = self.algorithm.number, capi.STATE_FORMATS[self.state_format]
        if status := capi.library().offload_private_check_betas(*kind, step):
            raise capi.error_of(status)
