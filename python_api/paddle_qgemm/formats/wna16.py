"""Integer weights for 16-bit activations, with a scale and a zero point for each group along K.

They are stored in wgmma's fragment order. Values and zero points are signed everywhere but in
the packed bytes, which hold both plus 2 ** (bits - 1).
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .checks import check_integers, check_packed, check_weight, finite_rows
from .e4m3 import MIN_AMAX
from .scales import narrowest, round_up_to
from .tiling import TILE, ArraySpec, Shape, bands, in_groups, pad, pad_groups, row_chunks, tiles
from .traits import Format, Quantized, ScaleBlock

SCALE_DTYPES = ("bfloat16", "float16", "float32")

# How many steps a group's range may span, by bits. More than the first buy most weights a finer
# step, at the cost of the outermost.
_REACHES = {4: (15, 14.5, 15.25, 15.5, 16, 16.5, 17.25, 18), 8: (255, 256)}
# The search measures errors in whole 64ths of a step. Their squares then add up exactly, in any
# order, so that the GPU chooses as NumPy does.
_FINE = 64

# A band's axes are [slab, warp, h, g, tile, ...]. With k = 16 step + 8 j + 2 q + c, its values
# go on with [step / 4, step % 4, j, q, c] in four bits, and [step / 2, step % 2, j, q, c] in eight.
_VALUE_ORDER = {
    4: (2, 4, 0, 5, 1, 3, 8, 6, 9, 7),  # [h, tile, slab, step / 4, warp, g, q, step % 4, c, j]
    8: (2, 4, 0, 5, 1, 3, 8, 6, 7, 9),  # [h, tile, slab, step / 2, warp, g, q, step % 2, j, c]
}


@dataclass(frozen=True)
class Integers:
    """The functions of one format."""

    bits: int
    group: int

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1)

    @property
    def highest(self) -> int:
        return ~self.lowest

    @property
    def tile_bytes(self) -> int:
        return (TILE * TILE + TILE * TILE // self.group) * self.bits // 8

    def scale_shape(self, shape: Shape) -> Shape:
        return ScaleBlock(1, self.group).shape(shape)

    def choose_grid(
        self, groups: np.ndarray, dtype: str = "bfloat16"
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scale and zero point of least squared error for each group, the last axis.

        Both are float32, and the scale is also a number of `dtype`.
        """
        columns = np.ascontiguousarray(np.moveaxis(groups, -1, 0))  # NumPy is slow on short rows
        scales, zeros = self._candidates(columns, dtype)
        errors = np.empty_like(scales)
        for index, (scale, zero) in enumerate(zip(scales, zeros, strict=True)):
            steps = np.rint(columns * (_FINE / scale))
            steps *= 1 / _FINE
            steps -= self.round(steps, zero)
            errors[index] = np.einsum("k...,k...->...", steps, steps)
        errors *= np.square(scales / scales[0])  # relative, so that no square underflows
        best = errors.argmin(axis=0)[None]
        return np.take_along_axis(scales, best, 0)[0], np.take_along_axis(zeros, best, 0)[0]

    def _candidates(self, columns: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        """Grids centred on the range, and two that recover weights that were symmetric integers."""
        high, low = columns.max(axis=0).clip(MIN_AMAX), columns.min(axis=0).clip(max=0)
        radius, centre, amax = high / 2 - low / 2, high / 2 + low / 2, np.maximum(high, -low)
        steps = [radius / (reach / 2) for reach in _REACHES[self.bits]]
        scales = round_up_to(np.stack([*steps, amax / self.highest, amax / -self.lowest]), dtype)
        zeros = np.rint(-0.5 - centre / scales).clip(self.lowest, self.highest)
        zeros[-2], zeros[-1] = 0, np.where(high > -low, -1, 0)
        return scales, zeros

    def round(self, steps: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        """Round weights, given in units of their scale, to the nearest `value - zero`."""
        return np.minimum(np.maximum(np.rint(steps), self.lowest - zeros), self.highest - zeros)

    def quantize(self, weight: np.ndarray) -> Quantized:
        """The scales suit the activations that the weight's dtype suggests, which is fastest."""
        check_weight(weight)
        dtype = "float16" if weight.dtype == np.float16 else "bfloat16"
        values = np.empty(weight.shape, np.int8)
        scales = np.empty(self.scale_shape(weight.shape), np.float32)
        zeros = np.empty(scales.shape, np.int8)
        for rows in row_chunks(weight.shape):
            groups = in_groups(finite_rows(weight, rows), self.group)
            scales[rows], zeros[rows] = scale, zero = self.choose_grid(groups, dtype)
            rounded = np.rint(groups / scale[..., None]) + zero[..., None]
            rounded = rounded.clip(self.lowest, self.highest).reshape(len(groups), -1)
            values[rows] = rounded[:, : weight.shape[-1]]
        return values, scales, zeros

    def dequantize(self, values: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        weight = np.empty(values.shape, np.float32)
        for rows in row_chunks(values.shape):
            groups = in_groups(values[rows], self.group).astype(np.float32)
            groups -= zeros[rows][..., None]
            groups *= scales[rows][..., None]
            weight[rows] = groups.reshape(len(groups), -1)[:, : values.shape[-1]]
        return weight

    def layout(self, shape: Shape) -> dict[str, ArraySpec]:
        grid = (*shape[:-2], tiles(shape[-2]), tiles(shape[-1]))
        return {
            "data": ArraySpec((*grid, self.tile_bytes), ("uint8",)),
            "scale": ArraySpec((*grid, TILE * TILE // self.group), SCALE_DTYPES),
        }

    def pack(
        self, values: np.ndarray, scales: np.ndarray, zeros: np.ndarray
    ) -> dict[str, np.ndarray]:
        check_integers("values", values, self.bits)
        check_integers("zeros", zeros, self.bits)
        specs, split = self.layout(values.shape), TILE * TILE * self.bits // 8
        data, scale = np.empty(specs["data"].shape, np.uint8), np.empty(specs["scale"].shape, "f")
        count = data.shape[-2]
        for band, rows in bands(values.shape):
            padded = pad_groups(values[rows], zeros[rows], self.group, TILE, count * TILE)
            by_thread = padded.reshape(self._axes).transpose(_VALUE_ORDER[self.bits])
            data[band][:, :split] = self._to_bytes(by_thread).reshape(count, -1)
            data[band][:, split:] = self._to_bytes(self._by_quad(zeros[rows], count)).reshape(
                count, -1
            )
            scale[band] = np.moveaxis(self._by_quad(scales[rows], count), 0, -1).reshape(count, -1)
        return {"data": data, "scale": narrowest(scale, SCALE_DTYPES)}

    def unpack(self, arrays: Mapping[str, np.ndarray], shape: Shape) -> Quantized:
        check_packed(arrays, self.layout(shape))
        values, scales = np.empty(shape, np.int8), np.empty(self.scale_shape(shape), np.float32)
        zeros, split = np.empty(scales.shape, np.int8), TILE * TILE * self.bits // 8
        order = _VALUE_ORDER[self.bits]
        for band, rows in bands(shape):
            data, (n, k), groups = arrays["data"][band], values[rows].shape, scales.shape[-1]
            by_thread = self._from_bytes(data[:, :split]).reshape([self._axes[a] for a in order])
            values[rows] = by_thread.transpose(np.argsort(order)).reshape(TILE, -1)[:n, :k]
            zeros[rows] = self._by_channel(self._from_bytes(data[:, split:]))[:n, :groups]
            halves = arrays["scale"][band].reshape(-1, 2).T
            scales[rows] = self._by_channel(halves)[:n, :groups]
        return values, scales, zeros

    @property
    def _axes(self) -> Shape:
        return 2, 4, 2, 8, -1, self.bits // 2, 16 // self.bits, 2, 4, 2

    def _by_quad(self, groups: np.ndarray, count: int) -> np.ndarray:
        """[channel, group] -> [h, tile, slab and warp, g, group]."""
        width = TILE // self.group
        padded = pad(groups, TILE, count * width)
        return padded.reshape(8, 2, 8, count, width).transpose(1, 3, 0, 2, 4)

    def _by_channel(self, halves: np.ndarray) -> np.ndarray:
        by_quad = halves.reshape(2, -1, 8, 8, TILE // self.group)
        return by_quad.transpose(2, 0, 3, 1, 4).reshape(TILE, -1)

    def _to_bytes(self, halves: np.ndarray) -> np.ndarray:
        """Put channels g and g + 8, the first axis, side by side as unsigned numbers."""
        low, high = halves.view(np.uint8) + np.uint8(-self.lowest)
        return low | high << 4 if self.bits == 4 else np.stack([low, high], axis=-1)

    def _from_bytes(self, data: np.ndarray) -> np.ndarray:
        halves = (data & 15, data >> 4) if self.bits == 4 else (data[:, ::2], data[:, 1::2])
        return (np.stack(halves) - np.uint8(-self.lowest)).view(np.int8)


def _format(name: str, bits: int, group: int) -> Format:
    codec = Integers(bits, group)
    return Format(
        name=name,
        value_type=f"int{bits}",
        scale_block=ScaleBlock(1, group),
        zero_points=True,
        bytes_per_weight=codec.tile_bytes / TILE**2 + 2 / group,
        x_granularity=None,
        needs_x_scale=False,
        quantize=codec.quantize,
        dequantize=codec.dequantize,
        layout=codec.layout,
        pack=codec.pack,
        unpack=codec.unpack,
    )


FORMATS = (
    _format("w4a16", 4, TILE),
    _format("w4a16_g64", 4, 64),
    _format("w4a16_g32", 4, 32),
    _format("w8a16", 8, TILE),
)
