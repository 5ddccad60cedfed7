"""Which part of a weight a rank holds: how channels are dealt, and how a share is padded."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from ..formats.tiling import TILE, Shape, round_up

PADDING = -1  # in place of a channel's number


def deal(size: int, unit: int, ranks: int) -> list[range]:
    """Cut `size` at multiples of `unit`, as evenly as that allows. Last ranks may get nothing."""
    each, extra = divmod(-(-size // unit), ranks)
    edges = [min(size, unit * (rank * each + min(rank, extra))) for rank in range(ranks + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def padded_size(channels: int, unit: int = 1) -> int:
    """A rank with nothing gets one block of zeros, so that its layers need no special case."""
    return round_up(channels, unit) or TILE


@dataclass(frozen=True)
class Shard:
    """The part of a weight that one rank holds.

    The packed weight's N channels are the ranges of `rows`, one after the other: one range, or two
    for gate and up, or three for q, k and v. Where it is larger than its ranges, each has an
    equal share of it, filled up with zeros.
    """

    full_shape: tuple[int, ...]
    experts: range
    rows: tuple[range, ...]
    columns: range

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Shard":
        experts, n, k = (1, *shape)[-3:]
        return cls(shape, range(experts), (range(n),), range(k))

    @property
    def held(self) -> tuple[int, int, int]:
        """How many experts, rows and columns it has, apart from padding."""
        return len(self.experts), sum(map(len, self.rows)), len(self.columns)

    def is_whole(self) -> bool:
        return self.held == (1, *self.full_shape)[-3:]

    def matching_gate_up(self) -> "Shard":
        """Return the shard of gate_up whose outputs this shard of down reads."""
        (experts, hidden, inner), gate = self.full_shape, self.columns
        up = range(inner + gate.start, inner + gate.stop)
        return Shard((experts, 2 * inner, hidden), self.experts, (gate, up), range(hidden))

    def padded_shape(self, row_unit: int = 1, column_unit: int = 1) -> Shape:
        """Return the packed weight's shape, with each range filled up to a multiple of its unit."""
        n = sum(padded_size(len(rows), row_unit) for rows in self.rows)
        k = padded_size(len(self.columns), column_unit)
        return (len(self.experts), n, k)[-len(self.full_shape) :]

    def fits(self, shape: Shape) -> bool:
        """Whether a packed weight of this shape can be this shard, with or without padding."""
        units = (1, TILE)
        return any(shape == self.padded_shape(rows, columns) for rows in units for columns in units)

    def padding(self, n: int) -> int:
        """Return how many zeros follow each range of `rows` in a packed weight of `n` channels."""
        return (n - self.held[1]) // len(self.rows)

    def sections(self, n: int) -> list[tuple[range, int]]:
        """Return each range of `rows`, and where it starts in a packed weight of `n` channels."""
        starts = accumulate((len(rows) + self.padding(n) for rows in self.rows[:-1]), initial=0)
        return list(zip(self.rows, starts, strict=True))

    def channels(self, n: int) -> np.ndarray:
        """Say which of the whole weight's channels each of those `n` is, or that it is PADDING."""
        channels = np.full(n, PADDING)
        for rows, start in self.sections(n):
            channels[start : start + len(rows)] = rows
        return channels
