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
from ..storage.shards import PADDING, Shard, overlap


def checked_shard(shard: Any, weight: PackedWeight) -> Shard:
    if not isinstance(shard, Shard):
        raise TypeError(f"shard must come from a checkpoint's shards; got {type(shard).__name__}")
    if not shard.fits(weight.shape):
        raise ValueError(f"shard must describe a weight of shape {list(weight.shape)}; got {shard}")
    return shard


def part_of_bias(name: str, bias: Any, shard: Shard, n: int) -> paddle.Tensor | None:
    """Cut the whole layer's bias to a shard of `n` channels. Those that are padding get zeros."""
    if bias is None:
        return None
    check_shape(name, bias, *shard.full_shape[:-1])
    channels = shard.channels(n)
    own = to_numpy(bias)[..., channels]
    own[..., channels == PADDING] = 0
    return to_paddle(np.ascontiguousarray(own[shard.experts] if own.ndim > 1 else own), bias.place)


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
    repeated = any(all(map(overlap, a, b)) for a, b in combinations(parts, 2))
    if repeated or covered != len(whole.experts) * len(whole.columns):
        raise ValueError(
            f"group must hold each part of a weight of shape {list(shard.full_shape)} once; "
            f"its ranks hold these experts and input channels: {parts}"
        )
    return True
