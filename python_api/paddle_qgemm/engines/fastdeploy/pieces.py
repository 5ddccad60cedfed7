"""Weights on the host, on their way from a checkpoint to a layer, and how they are cut."""

from dataclasses import dataclass
from typing import TypeAlias

import ml_dtypes
import numpy as np
import paddle

from ... import formats
from ...formats.tiling import TILE, pad, tiles
from ...operators.tensors import dtype_name


@dataclass(frozen=True)
class Packed:
    """A packed [N, K] weight in NumPy. The arrays of a row-major format may be any views."""

    format: str
    shape: tuple[int, ...]
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, format: str, values: np.ndarray, scales: np.ndarray) -> "Packed":
        return cls(format, values.shape, formats.get(format).pack(values, scales))

    def unpack(self) -> tuple[np.ndarray, ...]:
        traits = formats.get(self.format)
        if traits.row_major:
            return self.arrays["data"][:, : self.shape[1]], self.arrays["scale"]
        return traits.unpack(self.arrays, self.shape)

    def dequantize(self) -> np.ndarray:
        return formats.get(self.format).dequantize(*self.unpack())

    def cut(self, rows: range, columns: range) -> "Packed":
        traits = formats.get(self.format)
        height, width = traits.scale_block
        if rows.start % height or columns.start % (width or 1):
            raise ValueError(
                f"this rank's share starts at [{rows.start}, {columns.start}], among weights that "
                f"share a scale in {self.format}; use fewer tensor-parallel ranks, or let the "
                "plug-in pack the floating-point model"
            )
        if not traits.row_major and all(map(_is_on_tiles, (rows, columns), self.shape)):
            return self._cut_tiles(rows, columns)
        values, scales = self.unpack()
        scales = scales[_blocks(rows, height)]
        scales = scales[:, _blocks(columns, width)] if width else scales
        return Packed.of(self.format, values[_blocks(rows, 1), _blocks(columns, 1)].copy(), scales)

    def _cut_tiles(self, rows: range, columns: range) -> "Packed":
        """A tiled format stores tile after tile, so these need no unpacking."""
        traits, shape = formats.get(self.format), (len(rows), len(columns))
        arrays = {}
        narrow, wide = traits.layout((TILE, TILE)), traits.layout((TILE, 2 * TILE))
        for key, spec in traits.layout(shape).items():
            bands = self.arrays[key].reshape(tiles(self.shape[0]), -1)[_blocks(rows, TILE)]
            if narrow[key] != wide[key]:  # scales of whole channels have no axis for K
                grid = bands.reshape(len(bands), tiles(self.shape[1]), -1)
                bands = grid[:, _blocks(columns, TILE)]
            arrays[key] = bands.copy().reshape(spec.shape)
        return Packed(self.format, shape, arrays)


HostWeight: TypeAlias = Packed | np.ndarray  # an array is in floating point, and [N, K] too


def _blocks(channels: range, size: int) -> slice:
    return slice(channels.start // size, -(-channels.stop // size))


def _is_on_tiles(channels: range, size: int) -> bool:
    return channels.start % TILE == 0 and (channels.stop % TILE == 0 or channels.stop == size)


def padded(weight: HostWeight, n: int, k: int) -> HostWeight:
    """Fill a weight up with zeros."""
    if weight.shape == (n, k):
        return weight
    if isinstance(weight, np.ndarray):
        return pad(weight, n, k)
    values, scales = weight.unpack()
    scale_shape = formats.get(weight.format).scale_shape((n, k))
    return Packed.of(weight.format, pad(values, n, k), pad(scales, *scale_shape))


@dataclass(frozen=True)
class Piece:
    """What this rank has of one linear weight of the checkpoint.

    Attributes:
        shape: [N, K] of the whole weight.
        rows: for each range of its rows that `weight` holds, where in `weight` that begins.
        columns: the range of its columns that `weight` holds.
    """

    name: str
    weight: HostWeight
    shape: tuple[int, ...]
    rows: dict[range, int]
    columns: range

    @classmethod
    def whole(cls, name: str, weight: HostWeight) -> "Piece":
        n, k = weight.shape
        return cls(name, weight, (n, k), {range(n): 0}, range(k))

    def take(self, rows: range, columns: range) -> HostWeight:
        """Copy these channels of the whole weight. If there are none, give a block of zeros."""
        weight = self.weight
        if not (rows and columns):
            shape = len(rows) or TILE, len(columns) or TILE
            if isinstance(weight, np.ndarray):
                return np.zeros(shape, weight.dtype)
            quantize = formats.get(weight.format).quantize
            return Packed.of(weight.format, *quantize(np.zeros(shape, np.float32)))

        rows = self._locate(rows, self.rows)
        columns = self._locate(columns, {self.columns: 0})
        if isinstance(weight, np.ndarray):
            return weight[_blocks(rows, 1), _blocks(columns, 1)].copy(order="K")
        return weight.cut(rows, columns)

    def _locate(self, wanted: range, held: dict[range, int]) -> range:
        for channels, position in held.items():
            if channels.start <= wanted.start and wanted.stop <= channels.stop:
                start = position + wanted.start - channels.start
                return range(start, start + len(wanted))
        have = ", ".join(f"{channels.start}:{channels.stop}" for channels in held)
        raise ValueError(
            f"FastDeploy gives this rank the channels {wanted.start}:{wanted.stop} of {self.name}, "
            f"but its shard holds {have}. Convert without --tensor-parallel: such a folder is cut "
            "while it loads"
        )


def as_piece(name: str, loaded: Piece | paddle.Tensor | np.ndarray, model_format: str) -> Piece:
    """Take what a model passes to a `weight_loader`: a piece, or a weight in floating point."""
    if isinstance(loaded, Piece):
        return loaded
    array = host_view(loaded)
    if array.ndim != 2 or array.dtype.name not in ("bfloat16", "float16", "float32"):
        raise ValueError(
            f"{name} is {array.dtype} {list(array.shape)} in the checkpoint, where config.json "
            "promises a floating-point matrix. Serve a folder from paddle-qgemm convert instead"
        )
    return Piece.whole(name, array if model_format == "torch" else array.T)


def host_view(tensor: paddle.Tensor | np.ndarray) -> np.ndarray:
    """Return an array that shares a CPU tensor's memory: a rank copies only its own share."""
    if isinstance(tensor, np.ndarray):
        return tensor.view(ml_dtypes.bfloat16) if tensor.dtype == np.uint16 else tensor
    # Paddle's view to a narrower type would read other memory for a slice.
    same_width = getattr(paddle, f"int{8 * tensor.element_size()}")
    raw = np.from_dlpack(tensor.detach().cpu().view(same_width))
    return raw.view(dtype_name(tensor.dtype))
