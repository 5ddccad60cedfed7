"""What a rank's shard holds of the whole weight, and whether a group's shards make it up."""

from itertools import combinations
from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from ..formats.tiling import TILE, round_up
from ..operators.weight import PackedWeight
from ..storage.shards import Shard

PADDING = -1


def checked_shard(shard: Any, weight: PackedWeight) -> Shard:
    if not isinstance(shard, Shard):
        raise TypeError(f"shard must come from a checkpoint's shards; got {type(shard).__name__}")
    experts, n, k = (1, *weight.shape)[-3:]
    if (
        len(shard.full_shape) != len(weight.shape)
        or experts != len(shard.experts)
        or n != len(channels_of(shard, n))
        or k not in (len(shard.columns), _padded(shard.columns))
    ):
        raise ValueError(f"shard must describe a weight of shape {list(weight.shape)}; got {shard}")
    return shard


def _padded(channels: range) -> int:
    return round_up(len(channels), TILE) or TILE


def channels_of(shard: Shard, n: int) -> np.ndarray:
    """Say which of the whole weight's channels each of a shard's `n` is, or that it is padding."""
    sizes = [len(rows) or TILE for rows in shard.rows]
    if sum(sizes) != n:
        sizes = [_padded(rows) for rows in shard.rows]
    sections = zip(shard.rows, sizes, strict=True)
    return np.array([c for rows, size in sections for c in [*rows, *[PADDING] * size][:size]])


def from_every_rank(value: Any, group: Group | None) -> list[Any]:
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return [value]
    values: list[Any] = []
    dist.all_gather_object(values, value, group)
    return values


def is_partial(shard: Shard, group: Group | None) -> bool:
    """Whether the ranks' results add up to the layer's. If not, each has the whole of it."""
    whole = Shard.whole(shard.full_shape)
    parts = from_every_rank((shard.experts, shard.columns), group)
    if all(part == (whole.experts, whole.columns) for part in parts):
        return False
    covered = sum(len(experts) * len(columns) for experts, columns in parts)
    repeated = any(all(map(_overlap, a, b)) for a, b in combinations(parts, 2))
    if repeated or covered != len(whole.experts) * len(whole.columns):
        raise ValueError(
            f"group must hold each part of a weight of shape {list(shard.full_shape)} once; "
            f"its ranks hold these experts and input channels: {parts}"
        )
    return True


def _overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)
