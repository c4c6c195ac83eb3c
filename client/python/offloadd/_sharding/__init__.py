"""Stage 3: weights of which each rank holds some rows, and which FSDP2 gathers when they are used.

From the bottom up: `exchange` and `agreement` keep the ranks' collectives in step, `team` holds
what one process group's weights share, `shard` and `unit` hold and gather them, `graph` joins them
to autograd, and `tensors`, `calls` and `gathered` are what a script meets.
"""

from .attributes import ZeroParamStatus
from .blocks import is_leaf, mark_leaf, mark_leaves
from .gathered import GatheredParameters
from .model import ShardedModel, check
from .parameters import (
    can_shard,
    cast_of,
    check_apart,
    fill,
    is_quantized,
    is_sharded,
    lay_out,
    shard_of,
    shard_parameter,
    unshard_parameter,
)
from .shard import Shard
from .team import team_of
from .tensors import adopt, replace_values
from .unit import UnitSettings

__all__ = [
    "GatheredParameters",
    "Shard",
    "ShardedModel",
    "UnitSettings",
    "ZeroParamStatus",
    "adopt",
    "can_shard",
    "cast_of",
    "check",
    "check_apart",
    "fill",
    "is_leaf",
    "is_quantized",
    "is_sharded",
    "lay_out",
    "mark_leaf",
    "mark_leaves",
    "replace_values",
    "shard_of",
    "shard_parameter",
    "team_of",
    "unshard_parameter",
]
