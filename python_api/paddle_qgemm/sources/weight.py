"""A linear weight as it lies in the source, which is read a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .. import formats
from ..formats import QuantizedWeight
from ..formats.tiling import TILE, Shape, round_up
from ..storage.files import FileTensor
from ..storage.parts import Entry

Tensors = dict[str, FileTensor]
Reader = Callable[["Weight", range], QuantizedWeight | np.ndarray]  # gives some rows of a matrix

_TURNING = ("values", "blocks")  # the parts that have the weight's own two axes


@dataclass(frozen=True, slots=True)
class Weight:
    """A linear layer or a stack of experts."""

    name: str
    shape: Shape
    parts: Tensors  # what its reader reads, by keys of the reader's own
    reader: Reader
    originals: tuple[FileTensor, ...]  # what to copy if it is not converted
    format: str | None = None  # the narrowest format that holds its numbers, if it is quantized
    scheme: str | None = None  # if it is quantized to numbers of no format, and so read as floats
    fp8_activations: bool = False  # whether its source asks for them
    layout: str | None = None  # what its scheme or the shape of its scale shows
    problem: str | None = None  # why it cannot be read; it can still be left out
    entry: Entry | None = None  # if we packed it
    is_interleaved: bool = False  # its even rows are the gate's, and its odd rows up's

    @classmethod
    def packed(cls, name: str, entry: Entry, arrays: Tensors) -> "Weight":
        shape, originals = entry.shard.full_shape, tuple(arrays.values())
        reader = partial(_read_packed, 0)
        return cls(name, shape, arrays, reader, originals, entry.format, layout="nk", entry=entry)

    @property
    def quantization(self) -> str | None:
        return self.format or self.scheme

    @property
    def own_format(self) -> str | None:
        """What it is repacked to unasked. Others' int4 was tuned for 16-bit activations."""
        if self.format == "w4a8" and not (self.fp8_activations or self.entry):
            return "w4a16"
        return self.format

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.originals)

    def transposed(self) -> "Weight":
        turned = {key: self.parts[key].transposed() for key in _TURNING if key in self.parts}
        *experts, rows, columns = self.shape
        return replace(self, shape=(*experts, columns, rows), parts=self.parts | turned)

    def matrices(self) -> list[tuple["Weight", ...]]:
        """Return each expert's matrix, or its gate and up apart if interleaved or padded."""
        experts = [self]
        if len(self.shape) == 3:
            experts = [self._expert(index) for index in range(self.shape[0])]
        n, k = self.shape[-2:]
        sections: list[tuple[int, Reader]]
        if self.is_interleaved:
            sections = [(n // 2, partial(_read_alternate, self.reader, first)) for first in (0, 1)]
        elif self.entry and self.entry.shape[-2] != n:
            padded = self.entry.shard.sections(self.entry.shape[-2])
            sections = [(len(rows), partial(_read_packed, start)) for rows, start in padded]
        else:
            return [(expert,) for expert in experts]
        return [
            tuple(replace(expert, shape=(rows, k), reader=reader) for rows, reader in sections)
            for expert in experts
        ]

    def _expert(self, index: int) -> "Weight":
        parts = {key: tensor.expert(index) for key, tensor in self.parts.items()}
        return replace(self, name=f"{self.name}[{index}]", shape=self.shape[1:], parts=parts)

    def check(self) -> None:
        if self.problem:
            raise ValueError(self.problem)

    def read(self, bands: range) -> QuantizedWeight | np.ndarray:
        """Return these bands of 128 rows, as floating point if it has no format."""
        self.check()
        rows = self.reader(self, range(bands.start * TILE, min(bands.stop * TILE, self.shape[0])))
        if isinstance(rows, np.ndarray) or rows.format.name == self.format:
            return rows
        # In a stack it has the format that holds all the members, or none.
        return rows.to(self.format) if self.format else as_floats(rows)

    def floats(self, bands: range) -> np.ndarray:
        """Return the numbers that these bands stand for, in float32."""
        return as_floats(self.read(bands))


def as_floats(weight: QuantizedWeight | np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        if isinstance(weight, np.ndarray):
            return weight.astype(np.float32, order="C")
        return weight.dequantize()


def _read_alternate(
    read: Reader, first: int, weight: Weight, rows: range
) -> QuantizedWeight | np.ndarray:
    both = read(weight, range(2 * rows.start, 2 * rows.stop))
    if isinstance(both, np.ndarray):
        return both[first::2]
    return both.cut(range(first, both.shape[0], 2))


def _read_packed(first_row: int, weight: Weight, rows: range) -> QuantizedWeight:
    assert weight.entry
    format, (n, k) = formats.get(weight.entry.format), weight.entry.shape[-2:]
    start = first_row + rows.start
    stop = min(start + round_up(len(rows), TILE), n)
    before, through = format.layout((start, k)), format.layout((stop, k))
    arrays = {
        key: weight.parts[key].read_rows(range(before[key].shape[0], through[key].shape[0]))
        for key in through
    }
    padded = QuantizedWeight.unpack(format, arrays, (stop - start, k))
    return padded.cut(range(len(rows)), range(weight.shape[1]))
