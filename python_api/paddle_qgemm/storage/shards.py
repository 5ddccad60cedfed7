"""Which part of a weight a rank holds."""

from dataclasses import dataclass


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
