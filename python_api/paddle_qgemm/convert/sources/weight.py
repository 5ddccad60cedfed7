"""A linear weight as it lies in the source, read as values and scales."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ... import formats
from ...formats.tiling import TILE, Shape
from ...storage.files import FileTensor
from ...storage.parts import Entry

Tensors = dict[str, FileTensor]


@dataclass(frozen=True, slots=True)
class Weight:
    """A linear layer or a stack of experts."""

    name: str
    shape: Shape
    format: str | None  # the format that its values and scales fit as they are, if quantized
    parts: Tensors  # "values", and "scale" or "mask" where it has them; or our own packed arrays
    read_values: Callable[["Weight", range], np.ndarray] | None  # None for our own
    originals: tuple[FileTensor, ...]  # what to copy if it is not converted
    layout: str | None = None  # what its scheme or the shape of its scale shows
    unused_scale: str | None = None  # a scale beside it that its scheme has no use for
    entry: Entry | None = None  # if we packed it
    first_row: int = 0  # in our own arrays, where gate and up may lie apart

    @classmethod
    def packed(cls, name: str, entry: Entry, arrays: Tensors) -> "Weight":
        shape, originals = entry.shard.full_shape, tuple(arrays.values())
        return cls(name, shape, entry.format, arrays, None, originals, "nk", entry=entry)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.originals)

    def transposed(self) -> "Weight":
        parts = self.parts | {"values": self.parts["values"].transposed()}
        if self.format and formats.get(self.format).scale_block.columns:
            parts["scale"] = parts["scale"].transposed()
        return replace(self, shape=parts["values"].shape, parts=parts)

    def matrices(self) -> list[tuple["Weight", ...]]:
        """Return each expert's matrix, or its gate and up apart if we padded them."""
        experts = [self]
        if len(self.shape) == 3:
            experts = [self._expert(index) for index in range(self.shape[0])]
        if self.entry is None or self.entry.shape[-2] == self.shape[-2]:
            return [(expert,) for expert in experts]
        sections = self.entry.shard.rows
        step = self.entry.shape[-2] // len(sections)
        return [
            tuple(
                replace(expert, shape=(len(rows), self.shape[-1]), first_row=index * step)
                for index, rows in enumerate(sections)
            )
            for expert in experts
        ]

    def _expert(self, index: int) -> "Weight":
        parts = {key: tensor.expert(index) for key, tensor in self.parts.items()}
        return replace(self, name=f"{self.name}[{index}]", shape=self.shape[1:], parts=parts)

    def read(self, bands: range) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the values and scales of these bands of 128 rows; no scales if unquantized."""
        n, k = self.shape
        rows = range(bands.start * TILE, min(bands.stop * TILE, n))
        if self.read_values is None:
            return self._read_packed(bands, len(rows))
        if self.format is None:
            return self.read_values(self, rows), None
        format, scale = formats.get(self.format), self.parts["scale"]
        shape = format.scale_shape((len(rows), k))
        first = rows.start // format.scale_block.rows
        which = range(1) if scale.shape[0] == 1 else range(first, first + shape[0])
        scales = scale.read_rows(which).astype(np.float32, order="C")
        spread = np.broadcast_to(scales, (shape[0], math.prod(shape[1:]))).reshape(shape)
        return self.read_values(self, rows), spread

    def floats(self, bands: range) -> np.ndarray:
        """Return the numbers that these bands stand for, in float32."""
        values, scales = self.read(bands)
        with np.errstate(all="ignore"):
            if self.format is None or scales is None:
                return values.astype(np.float32, order="C")
            return formats.get(self.format).dequantize(values, scales)

    def _read_packed(self, bands: range, count: int) -> tuple[np.ndarray, np.ndarray]:
        assert self.entry
        format, (n, k) = formats.get(self.entry.format), self.entry.shape[-2:]
        start, stop = (min(self.first_row + b * TILE, n) for b in (bands.start, bands.stop))
        before, through = format.layout((start, k)), format.layout((stop, k))
        arrays = {
            key: self.parts[key].read_rows(range(before[key].shape[0], through[key].shape[0]))
            for key in through
        }
        values, scales = format.unpack(arrays, (stop - start, k))
        unpadded = count, self.shape[1]
        own_scales = tuple(map(slice, format.scale_shape(unpadded)))
        return values[tuple(map(slice, unpadded))], scales[own_scales]
