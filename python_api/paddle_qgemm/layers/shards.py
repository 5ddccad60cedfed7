"""What a rank's shard holds of the whole weight, and whether a group's shards make it up."""

from itertools import combinations
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from ..operators.arguments import check_shape
from ..operators.tensors import to_numpy, to_paddle
from ..operators.weight import PackedWeight
from ..storage.shards import Shard

PADDING = -1


def checked_shard(shard: Any, weight: PackedWeight) -> Shard:
    if not isinstance(shard, Shard):
        raise TypeError(f"shard must come from a checkpoint's shards; got {type(shard).__name__}")
    if not shard.fits(weight.shape):
        raise ValueError(f"shard must describe a weight of shape {list(weight.shape)}; got {shard}")
    return shard


def channels_of(shard: Shard, n: int) -> np.ndarray:
    """Say which of the whole weight's channels each of a shard's `n` is, or that it is padding."""
    channels = np.full(n, PADDING)
    for rows, start in shard.sections(n):
        channels[start : start + len(rows)] = rows
    return channels


def part_of_bias(
    name: str, bias: Any, shape: tuple[int, ...], channels: np.ndarray, experts: range | None = None
) -> paddle.Tensor | None:
    """Cut a rank's part from the whole layer's bias. Channels that are padding get zeros."""
    if bias is None:
        return None
    check_shape(name, bias, *shape)
    own = to_numpy(bias)[..., channels]
    own[..., channels == PADDING] = 0
    return to_paddle(np.ascontiguousarray(own if experts is None else own[experts]), bias.place)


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
