"""Which channels and experts of a weight each rank gets."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import product

from ...formats.tiling import TILE, Shape
from ...storage.names import WRITES_HIDDEN
from ...storage.shards import Shard, deal
from .blocks import Ranges, mlp_ranges


@dataclass(frozen=True)
class Cut:
    """One packed weight to write, and the ranks that will load it."""

    ranks: tuple[int, ...]
    shard: Shard
    shape: Shape  # that of the shard, plus any zero padding

    @property
    def is_empty(self) -> bool:
        return 0 in self.shard.held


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
        unit = TILE if pad else 1
        units = (1, unit) if role in WRITES_HIDDEN else (unit, 1)
        return [Cut(tuple(own), shard, shard.padded_shape(*units)) for shard, own in ranks.items()]
