"""How evenly a checkpoint's ranks share its bytes and its work."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .shards import Shard


class Holding(NamedTuple):
    """A shard of a packed weight, and the ranks that hold it."""

    name: str
    shard: Shard
    nbytes: int
    ranks: Sequence[int]


def describe_balance(holdings: Iterable[Holding], copied_bytes: int, ranks: int) -> dict[str, Any]:
    """Every layer waits for its largest shard, so the cost is that one's excess over the mean."""
    sizes = [copied_bytes] * ranks
    largest, mean = defaultdict[str, int](int), defaultdict[str, float](float)
    for name, shard, nbytes, holders in holdings:
        weights = math.prod(shard.held)
        largest[name] = max(largest[name], weights)
        mean[name] += weights * len(holders) / ranks
        for rank in holders:
            sizes[rank] += nbytes
    worst = max(largest, key=lambda name: largest[name] - mean[name], default=None)
    cost = sum(largest.values()) / sum(mean.values()) - 1 if any(mean.values()) else 0.0
    return {
        "largest_rank": sizes.index(max(sizes)),
        "largest_rank_bytes": max(sizes),
        "uneven_cost": round(cost, 6),
        "most_uneven": worst if cost > 1e-6 else None,
    }
