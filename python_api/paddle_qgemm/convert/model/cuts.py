"""Which channels and experts of a weight each rank gets."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import product

from ...formats.tiling import TILE, Shape, round_up
from ...storage.names import WRITES_HIDDEN
from ...storage.shards import Shard
from .blocks import Ranges, deal, mlp_ranges


@dataclass(frozen=True)
class Cut:
    """One packed weight to write, and the ranks that will load it."""

    ranks: tuple[int, ...]
    shard: Shard
    shape: Shape  # that of the shard, plus any zero padding

    @property
    def is_empty(self) -> bool:
        return not self.shard.columns or not any(self.shard.rows)


@dataclass(frozen=True)
class Ranks:
    tensor_parallel: int
    expert_parallel: int

    def cut(
        self, name: str, role: str | None, shape: Shape, ranges: Ranges | None, pad: bool
    ) -> list[Cut]:
        """Cut a weight at its block's `ranges`. `pad` fills an MLP's width to whole blocks."""
        whole = Shard.whole(shape)
        if len(shape) == 3 and shape[0] < self.expert_parallel:
            raise ValueError(f"{name} has {shape[0]} experts for {self.expert_parallel} ranks")
        experts = deal(len(whole.experts), 1, self.expert_parallel)
        if pad and not ranges:
            ranges = mlp_ranges(role, shape, 1) * self.tensor_parallel
        ranks = defaultdict(list)
        grid = product(range(self.expert_parallel), range(self.tensor_parallel))
        for rank, (expert_rank, tensor_rank) in enumerate(grid):
            shard = replace(whole, experts=experts[expert_rank]) if len(shape) == 3 else whole
            if ranges and role in WRITES_HIDDEN:
                shard = replace(shard, columns=ranges[tensor_rank][0])
            elif ranges:
                shard = replace(shard, rows=ranges[tensor_rank])
            ranks[shard].append(rank)
        return [Cut(tuple(r), shard, _padded_shape(shard, role, pad)) for shard, r in ranks.items()]


def _padded_shape(shard: Shard, role: str | None, pad: bool) -> Shape:
    def size(channels: range, is_inner: bool) -> int:
        # A rank with nothing gets one block of zeros, so that its layers need no special case.
        return round_up(len(channels), TILE if pad and is_inner else 1) or TILE

    n = sum(size(rows, role not in WRITES_HIDDEN) for rows in shard.rows)
    k = size(shard.columns, role in WRITES_HIDDEN)
    return (len(shard.experts), n, k)[-len(shard.full_shape) :]
