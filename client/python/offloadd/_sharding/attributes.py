"""What a tensor that stands for a shard can tell without its values."""

import enum

import torch

from . import graph
from .shard import Shard

SHARD = "_offloadd_shard"  # The key in a tensor's attributes.
PLACE = "_offloadd_place"  # The same for where in the whole weight a view lies.


class ZeroParamStatus(enum.Enum):
    """DeepSpeed's values for `param.ds_status`."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class OfShard(torch.Tensor):
    """A parameter that stands for a shard's weight. It has the attributes that DeepSpeed adds."""

    has_values = False

    @property
    def ds_id(self) -> int:
        return shard_behind(self).number

    @property
    def ds_shape(self) -> torch.Size:
        return shard_behind(self).shape

    @property
    def ds_numel(self) -> int:
        return shard_behind(self).shape.numel()

    @property
    def ds_status(self) -> ZeroParamStatus:
        is_whole = shard_behind(self).open_blocks or self.has_values
        return ZeroParamStatus.AVAILABLE if is_whole else ZeroParamStatus.NOT_AVAILABLE

    @property
    def ds_tensor(self) -> torch.Tensor:
        return shard_behind(self).expose().padded.detach()

    @property
    def ds_active_sub_modules(self) -> set[int]:
        return set()

    def partition_numel(self) -> int:
        return len(shard_behind(self).padded)


def shard_behind(tensor: torch.Tensor) -> Shard:
    return vars(tensor)[SHARD]  # type: ignore[no-any-return]


def place_of(tensor: torch.Tensor) -> graph.Geometry:
    return graph.geometry_of(layout_of(tensor))


def layout_of(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor with the strides that it would have."""
    shard = shard_behind(tensor)
    whole = torch.empty(shard.shape, dtype=shard.dtype, device="meta")
    return whole.as_strided(*vars(tensor)[PLACE]) if PLACE in vars(tensor) else whole


def is_all_of_shard(tensor: torch.Tensor) -> bool:
    layout = layout_of(tensor)
    return layout.shape == shard_behind(tensor).shape and layout.is_contiguous()
