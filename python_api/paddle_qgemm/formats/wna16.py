"""Integer weights for 16-bit activations, with a scale and a zero point for each group along K."""

from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .checks import check_integers, check_packed, check_weight, finite_rows
from .e4m3 import MIN_AMAX
from .tiling import TILE, ArraySpec, Shape, from_tiles, in_groups, row_chunks, tiles, to_tiles
from .traits import Format, Quantized, ScaleBlock

# How many steps a group's range may span, by bits. Past 2 ** bits it is clipped, which buys the
# other weights a finer step. The first clips nothing.
_REACHES = {
    4: np.array([15, 15.5, 16, 16.5, 17, 17.5, 18, 19], np.float32),
    8: np.array([255, 254, 256], np.float32),
}


@dataclass(frozen=True)
class Integers:
    bits: int
    group: int

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1)

    @property
    def highest(self) -> int:
        return ~self.lowest

    def scale_shape(self, shape: Shape) -> Shape:
        return ScaleBlock(1, self.group).shape(shape)

    def choose_grid(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scale and zero point of least squared error for each group, the last axis.

        Every candidate scale is a bfloat16 number, and has its grid centred on the group's range.
        """
        high, low = groups.max(axis=-1).clip(0) / 2, groups.min(axis=-1).clip(max=0) / 2
        radius, centre = np.maximum(high - low, MIN_AMAX)[..., None], (high + low)[..., None]
        scales = (radius / (_REACHES[self.bits] / 2)).astype(ml_dtypes.bfloat16).astype(np.float32)
        zeros = np.rint(-0.5 - centre / scales).clip(self.lowest, self.highest)
        errors = np.empty_like(scales)
        for index in range(scales.shape[-1]):
            steps = groups / scales[..., index, None]
            steps -= self.round(steps, zeros[..., index, None])
            errors[..., index] = np.einsum("...k,...k->...", steps, steps)
        errors *= np.square(scales / radius)  # relative, so that no square underflows
        best = errors.argmin(axis=-1)[..., None]
        return np.take_along_axis(scales, best, -1)[..., 0], np.take_along_axis(zeros, best, -1)[
            ..., 0
        ]

    def round(self, steps: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        """Round weights, given in units of their scale, to the nearest `value - zero`."""
        return np.minimum(np.maximum(np.rint(steps), self.lowest - zeros), self.highest - zeros)

    def quantize(self, weight: np.ndarray) -> Quantized:
        check_weight(weight)
        values = np.empty(weight.shape, np.int8)
        scales = np.empty(self.scale_shape(weight.shape), np.float32)
        zeros = np.empty(scales.shape, np.int8)
        for rows in row_chunks(weight.shape):
            groups = in_groups(finite_rows(weight, rows), self.group)
            scales[rows], zeros[rows] = scale, zero = self.choose_grid(groups)
            rounded = self.round(groups / scale[..., None], zero[..., None]) + zero[..., None]
            values[rows] = rounded.reshape(len(groups), -1)[:, : weight.shape[-1]]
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
        grid = (*shape[:-2], tiles(shape[-2]), tiles(shape[-1]), TILE)
        return {
            "data": ArraySpec((*grid, TILE), ("int8",)),
            "scale": ArraySpec((*grid, TILE // self.group), ("float32",)),
            "meta": ArraySpec((*grid, TILE // self.group), ("int8",)),
        }

    def pack(
        self, values: np.ndarray, scales: np.ndarray, zeros: np.ndarray
    ) -> dict[str, np.ndarray]:
        check_integers("values", values, self.bits)
        check_integers("zeros", zeros, self.bits)
        width = TILE // self.group
        return {
            "data": to_tiles(values, TILE),
            "scale": to_tiles(scales, width),
            "meta": to_tiles(zeros, width),
        }

    def unpack(self, arrays: Mapping[str, np.ndarray], shape: Shape) -> Quantized:
        check_packed(arrays, self.layout(shape))
        groups = (from_tiles(arrays[key], self.scale_shape(shape)) for key in ("scale", "meta"))
        return from_tiles(arrays["data"], shape), *groups


def _format(name: str, bits: int, group: int) -> Format:
    codec = Integers(bits, group)
    return Format(
        name=name,
        value_type=f"int{bits}",
        scale_block=ScaleBlock(1, group),
        zero_points=True,
        bytes_per_weight=bits / 8 + 4 / group,
        x_granularity=None,
        needs_x_scale=False,
        sums_in_fp32=True,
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
