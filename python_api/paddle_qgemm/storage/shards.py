"""Which part of a weight a rank holds: how channels are dealt, and how a share is padded."""

from dataclasses import dataclass
from itertools import pairwise

from ..formats.tiling import TILE, Shape, round_up


def deal(size: int, unit: int, ranks: int) -> list[range]:
    """Cut `size` at multiples of `unit`, as evenly as that allows. Last ranks may get nothing."""
    each, extra = divmod(-(-size // unit), ranks)
    edges = [min(size, unit * (rank * each + min(rank, extra))) for rank in range(ranks + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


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

    def is_whole(self) -> bool:
        held = len(self.experts), sum(map(len, self.rows)), len(self.columns)
        return held == (1, *self.full_shape)[-3:]

    def is_padded(self, shape: tuple[int, ...]) -> bool:
        """Whether a packed weight of this shape has zeros beyond the ranges."""
        return shape[-2:] != (sum(map(len, self.rows)), len(self.columns))

    def padded_shape(self, row_unit: int = 1, column_unit: int = 1) -> Shape:
        """Return the packed weight's shape, with each range filled up to a multiple of its unit."""
        n = sum(padded_size(len(rows), row_unit) for rows in self.rows)
        k = padded_size(len(self.columns), column_unit)
        return (len(self.experts), n, k)[-len(self.full_shape) :]

    def fits(self, shape: Shape) -> bool:
        """Whether a packed weight of this shape can be this shard, with or without padding."""
        units = (1, TILE)
        return any(shape == self.padded_shape(rows, columns) for rows in units for columns in units)

    def sections(self, n: int) -> list[tuple[range, int]]:
        """Return each range of `rows`, and where it starts in a packed weight of `n` channels."""
        padding, start, sections = (n - sum(map(len, self.rows))) // len(self.rows), 0, []
        for rows in self.rows:
            sections.append((rows, start))
            start += len(rows) + padding
        return sections

    def locate(self, rows: range, columns: range, n: int) -> tuple[range, range] | None:
        """Say where channels of the whole weight lie in a packed one of `n`, if it has them."""
        own_columns = _within(columns, self.columns, 0)
        for section, start in self.sections(n):
            if own_columns and (own_rows := _within(rows, section, start)):
                return own_rows, own_columns
        return None


def _within(wanted: range, held: range, start: int) -> range | None:
    if wanted.start < held.start or wanted.stop > held.stop:
        return None
    return range(start + wanted.start - held.start, start + wanted.stop - held.start)
