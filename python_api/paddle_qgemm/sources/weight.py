"""A linear weight as it lies in the source, read as values and scales."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .. import formats
from ..formats import QuantizedWeight
from ..formats.tiling import TILE, Shape
from ..storage.files import FileTensor
from ..storage.parts import Entry

Tensors = dict[str, FileTensor]
Reader = Callable[["Weight", range], np.ndarray]  # gives the values of some rows


def read_nibbles(words: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` nibbles of each row as int8, from each word's lowest up."""
    pairs = np.ascontiguousarray(words).view(np.uint8).astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.int8)[:, :count]


@dataclass(frozen=True, slots=True)
class Weight:
    """A linear layer or a stack of experts."""

    name: str
    shape: Shape
    format: str | None  # the format that its values and scales fit as they are, if quantized
    parts: Tensors  # "values", and "scale" or "mask" where it has them; or our own packed arrays
    read_values: Reader | None  # None for our own
    originals: tuple[FileTensor, ...]  # what to copy if it is not converted
    layout: str | None = None  # what its scheme or the shape of its scale shows
    unused_scale: str | None = None  # a scale beside it that its scheme has no use for
    entry: Entry | None = None  # if we packed it
    first_row: int = 0  # in our own arrays, where gate and up may lie apart
    scheme: str | None = None  # if it is quantized to numbers of no format, and so read as floats
    scale_span: int = 1  # how many of its format's groups along K share each stored scale
    is_interleaved: bool = False  # its even rows are the gate's, and its odd rows up's
    parity: int | None = None  # if it is only the even or the odd rows of its parts

    @classmethod
    def packed(cls, name: str, entry: Entry, arrays: Tensors) -> "Weight":
        shape, originals = entry.shard.full_shape, tuple(arrays.values())
        return cls(name, shape, entry.format, arrays, None, originals, "nk", entry=entry)

    @property
    def quantization(self) -> str | None:
        return self.format or self.scheme

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.originals)

    def transposed(self) -> "Weight":
        parts = self.parts | {"values": self.parts["values"].transposed()}
        if self.format and formats.get(self.format).scale_block.columns:
            parts["scale"] = parts["scale"].transposed()
        return replace(self, shape=parts["values"].shape, parts=parts)

    def matrices(self) -> list[tuple["Weight", ...]]:
        """Return each expert's matrix, or its gate and up apart if interleaved or padded."""
        experts = [self]
        if len(self.shape) == 3:
            experts = [self._expert(index) for index in range(self.shape[0])]
        if self.is_interleaved:
            half = self.shape[-2] // 2, self.shape[-1]
            return [tuple(replace(e, shape=half, parity=p) for p in (0, 1)) for e in experts]
        if self.entry is None or self.entry.shape[-2] == self.shape[-2]:
            return [(expert,) for expert in experts]
        sections = self.entry.shard.sections(self.entry.shape[-2])
        return [
            tuple(
                replace(expert, shape=(len(rows), self.shape[-1]), first_row=start)
                for rows, start in sections
            )
            for expert in experts
        ]

    def _expert(self, index: int) -> "Weight":
        parts = {key: tensor.expert(index) for key, tensor in self.parts.items()}
        return replace(self, name=f"{self.name}[{index}]", shape=self.shape[1:], parts=parts)

    def read(self, bands: range) -> QuantizedWeight | np.ndarray:
        """Return these bands of 128 rows, as floating point if it has no format."""
        n, k = self.shape
        if self.parity is not None:
            whole = replace(self, shape=(2 * n, k), parity=None)
            both = whole.read(range(2 * bands.start, 2 * bands.stop))
            if isinstance(both, np.ndarray):
                return both[self.parity :: 2]
            return both.cut(range(self.parity, both.shape[0], 2))
        rows = range(bands.start * TILE, min(bands.stop * TILE, n))
        if self.read_values is None:
            return self._read_packed(bands, len(rows))
        if self.format is None:
            return self.read_values(self, rows)
        format, scale = formats.get(self.format), self.parts["scale"]
        shape = format.scale_shape((len(rows), k))
        first = rows.start // format.scale_block.rows
        which = range(1) if scale.shape[0] == 1 else range(first, first + shape[0])
        stored = scale.read_rows(which).astype(np.float32, order="C")
        if self.scale_span > 1:
            stored = stored.repeat(self.scale_span, axis=1)[:, : shape[1]]
        spread = np.broadcast_to(stored, (shape[0], math.prod(shape[1:]))).reshape(shape)
        return QuantizedWeight(format, self.read_values(self, rows), spread)

    def nibbles(self, rows: range) -> np.ndarray:
        return read_nibbles(self.parts["values"].read_rows(rows), self.shape[-1])

    def floats(self, bands: range) -> np.ndarray:
        """Return the numbers that these bands stand for, in float32."""
        return as_floats(self.read(bands))

    def _read_packed(self, bands: range, count: int) -> QuantizedWeight:
        assert self.entry
        format, (n, k) = formats.get(self.entry.format), self.entry.shape[-2:]
        start, stop = (min(self.first_row + b * TILE, n) for b in (bands.start, bands.stop))
        before, through = format.layout((start, k)), format.layout((stop, k))
        arrays = {
            key: self.parts[key].read_rows(range(before[key].shape[0], through[key].shape[0]))
            for key in through
        }
        padded = QuantizedWeight.unpack(format, arrays, (stop - start, k))
        return padded.cut(range(count), range(self.shape[1]))


def as_floats(weight: QuantizedWeight | np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        if isinstance(weight, np.ndarray):
            return weight.astype(np.float32, order="C")
        return weight.dequantize()
