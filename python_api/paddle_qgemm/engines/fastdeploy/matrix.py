"""A linear weight of the checkpoint that has not been read, and a rank's share of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from ... import formats
from ...formats import QuantizedWeight
from ...formats.tiling import TILE, tiles
from ...formats.weight import cut_packed
from ...operators.tensors import to_paddle
from ...operators.weight import PackedWeight
from ...sources.weight import Weight
from ...storage.shards import Shard

Contents = np.ndarray | QuantizedWeight | PackedWeight  # an array is in floating point
_LACKING = -1


@dataclass(frozen=True, eq=False)
class Matrix:
    """An [N, K] weight, or a part of one.

    Attributes:
        weight: what the checkpoint says of the weight or stack that it is from.
        rows, columns: where its channels lie in the stored matrix. A shard lacks some.
        read: gives a range of the stored rows and of the stored columns.
    """

    weight: Weight
    rows: np.ndarray
    columns: np.ndarray
    read: Callable[[range, range], Contents]

    @classmethod
    def of(cls, weight: Weight) -> "Matrix":
        """Take a weight of another program's checkpoint."""
        places = _places(Shard.whole(weight.shape), weight.shape[0])
        return cls(weight, *places, partial(_read_bands, weight))

    @classmethod
    def packed(cls, weight: Weight, arrays: Callable[[], dict[str, np.ndarray]]) -> "Matrix":
        """Take one of our own weights, or one expert of it, whose packed `arrays` these are."""
        assert weight.entry
        shape, format = weight.entry.shape[-2:], formats.get(weight.entry.format)

        def read(rows: range, columns: range) -> PackedWeight:
            part = cut_packed(format, arrays(), shape, rows, columns)
            tensors = {key: to_paddle(array) for key, array in part.items()}
            return PackedWeight(format.name, (len(rows), len(columns)), tensors)

        return cls(weight, *_places(weight.entry.shard, shape[0]), read)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def is_one_run(self) -> bool:
        return len(_runs(self.rows)) == 1

    def section(self, rows: slice | np.ndarray) -> "Matrix":
        return replace(self, rows=self.rows[rows])

    def share(self, rows: range, columns: range) -> "Matrix":
        """Return a rank's channels, or refuse if they cannot be had with no second rounding."""
        part = replace(self, rows=self.rows[rows.start : rows.stop])
        part = replace(part, columns=self.columns[columns.start : columns.stop])
        if not (rows and columns):
            return part
        if _LACKING in part.rows or _LACKING in part.columns:
            raise ValueError(
                f"FastDeploy gives this rank the channels [{rows.start}:{rows.stop}, "
                f"{columns.start}:{columns.stop}] of {self.weight.name}, and its shard lacks some. "
                "Convert without --tensor-parallel: such a folder is cut while it loads"
            )
        for run in _runs(part.rows) if self.weight.format else ():
            try:
                formats.get(str(self.weight.format)).check_cut(run, *_runs(part.columns))
            except ValueError as error:
                raise ValueError(
                    f"{self.weight.name} cannot be cut for this rank, as {error}; use fewer "
                    "tensor-parallel ranks, or let the plug-in pack the floating-point model"
                ) from None
        return part

    def whole(self) -> "Matrix":
        return self.share(*map(range, self.shape))

    def contents(self) -> Iterator[Contents]:
        """Read each run of rows that lie together."""
        return (self.read(run, *_runs(self.columns)) for run in _runs(self.rows))

    def floats(self) -> np.ndarray:
        if 0 in self.shape:
            return np.zeros(self.shape, np.float32)
        runs = [run if isinstance(run, np.ndarray) else run.dequantize() for run in self.contents()]
        return np.concatenate(runs) if len(runs) > 1 else runs[0]


@cache  # a large model has tens of thousands of experts, of a few shapes
def _places(shard: Shard, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Say where each row and column of the whole weight lies in a shard that has `n` rows."""
    rows, columns = (np.full(size, _LACKING) for size in shard.full_shape[-2:])
    for section, start in shard.sections(n):
        rows[section.start : section.stop] = start + np.arange(len(section))
    columns[shard.columns.start : shard.columns.stop] = np.arange(len(shard.columns))
    return rows, columns


def _runs(places: np.ndarray) -> list[range]:
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    return [range(int(run[0]), int(run[-1]) + 1) for run in runs]


def _read_bands(weight: Weight, rows: range, columns: range) -> Contents:
    first, start = divmod(rows.start, TILE)
    bands = weight.read(range(first, tiles(rows.stop)))
    if isinstance(bands, np.ndarray):
        return bands[start : start + len(rows), columns.start : columns.stop]
    return bands.cut(range(start, start + len(rows)), columns)
