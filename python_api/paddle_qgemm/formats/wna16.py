"""Integer weights for 16-bit activations, with a scale and a zero point for each group along K.

They are stored in wgmma's fragment order. Values and zero points are signed everywhere but in
the packed bytes, which hold both plus 2 ** (bits - 1).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import fragments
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


@dataclass(frozen=True)
class IntegerCodec:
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
        """Return the scale and zero point of least squared error for each column of `groups`.

        Both are float32, and the scale is also a number of `dtype`.
        """
        candidates = list(self.candidates(groups, dtype, np))
        best_scale, best_zero = first, _ = candidates[0]
        least = np.full_like(first, np.inf)
        for scale, zero in candidates:
            steps = np.rint(groups * (_FINE / scale)[..., None, :])
            steps *= 1 / _FINE
            steps -= self.nearest(steps, zero[..., None, :]) - zero[..., None, :]
            steps *= steps
            error = steps.sum(axis=-2) * np.square(scale / first)  # relative, lest it underflow
            best_scale = np.where(error < least, scale, best_scale)
            best_zero, least = np.where(error < least, zero, best_zero), np.minimum(error, least)
        return best_scale, best_zero

    def candidates(
        self, groups: np.ndarray, dtype: str, xp: Any
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Grids centred on the range, and two that recover weights that were symmetric integers."""
        high, low = xp.maximum(groups.max(axis=-2), MIN_AMAX), xp.minimum(groups.min(axis=-2), 0)
        radius, centre, amax = high / 2 - low / 2, high / 2 + low / 2, xp.maximum(high, -low)
        for reach in _REACHES[self.bits]:
            scale = round_up_to(radius / (reach / 2), dtype)
            yield scale, xp.rint(-0.5 - centre / scale).clip(self.lowest, self.highest)
        yield round_up_to(amax / self.highest, dtype), xp.zeros_like(amax)
        yield round_up_to(amax / -self.lowest, dtype), -(high > -low).astype(np.float32)

    def nearest(self, steps: np.ndarray, zeros: np.ndarray, xp: Any = np) -> np.ndarray:
        """Return the values of weights that are given in units of their scale."""
        return (xp.rint(steps) + zeros).clip(self.lowest, self.highest)

    def quantize(self, weight: np.ndarray) -> Quantized:
        """The scales suit the activations that the weight's dtype suggests, which is fastest."""
        check_weight(weight)
        dtype = "float16" if weight.dtype == np.float16 else "bfloat16"
        values = np.empty(weight.shape, np.int8)
        scales = np.empty(self.scale_shape(weight.shape), np.float32)
        zeros = np.empty(scales.shape, np.int8)
        for rows in row_chunks(weight.shape):
            groups = in_groups(finite_rows(weight, rows), self.group)
            columns = groups.reshape(-1, self.group).T.copy()  # NumPy is slow on short rows
            scale, zero = (a.reshape(len(groups), -1) for a in self.choose_grid(columns, dtype))
            scales[rows], zeros[rows] = scale, zero
            rounded = self.nearest(groups / scale[..., None], zero[..., None])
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
        data = np.empty(specs["data"].shape, np.uint8)
        scale = np.empty(specs["scale"].shape, np.float32)
        count = data.shape[-2]
        for band, rows in bands(values.shape):
            padded = pad_groups(values[rows], zeros[rows], self.group, TILE, count * TILE)
            data[band][:, :split] = fragments.to_tiles(self._to_halves(padded), count)
            codes = self._unsigned(self._by_quad(zeros[rows], count))
            data[band][:, split:] = codes if self.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
            scale[band] = self._by_quad(scales[rows], count)
        return {"data": data, "scale": narrowest(scale, SCALE_DTYPES)}

    def unpack(self, arrays: Mapping[str, np.ndarray], shape: Shape) -> Quantized:
        check_packed(arrays, self.layout(shape))
        values, scales = np.empty(shape, np.int8), np.empty(self.scale_shape(shape), np.float32)
        zeros, split = np.empty(scales.shape, np.int8), TILE * TILE * self.bits // 8
        for band, rows in bands(shape):
            data, (n, k), groups = arrays["data"][band], values[rows].shape, scales.shape[-1]
            values[rows] = self._from_halves(fragments.from_tiles(data[:, :split]))[:n, :k]
            codes = data[:, split:]
            codes = codes if self.bits == 8 else np.stack([codes & 15, codes >> 4], axis=-1)
            zeros[rows] = self._signed(fragments.by_channel(codes))[:n, :groups]
            scales[rows] = fragments.by_channel(arrays["scale"][band])[:n, :groups]
        return values, scales, zeros

    def _by_quad(self, groups: np.ndarray, count: int) -> np.ndarray:
        padded = pad(groups, TILE, count * TILE // self.group)
        return fragments.by_quad(padded, count).reshape(count, -1)

    def _unsigned(self, values: np.ndarray) -> np.ndarray:
        return values.view(np.uint8) + np.uint8(-self.lowest)

    def _signed(self, codes: np.ndarray) -> np.ndarray:
        return (codes - np.uint8(-self.lowest)).view(np.int8)

    def _to_halves(self, values: np.ndarray) -> np.ndarray:
        """Half a word has h in its two bytes; or in four bits, j there and h in their nibbles."""
        low, high = fragments.split_h(self._unsigned(values))
        if self.bits == 4:
            low, high = fragments.split_j(low | high * np.uint8(16))
        return low | high.astype(np.uint16) << 8

    def _from_halves(self, halves: np.ndarray) -> np.ndarray:
        low, high = halves.astype(np.uint8), (halves >> 8).astype(np.uint8)
        if self.bits == 4:
            pairs = fragments.merge_j(low, high)
            low, high = pairs & 15, pairs >> 4
        return self._signed(fragments.merge_h(low, high))


def _format(name: str, bits: int, group: int) -> Format:
    codec = IntegerCodec(bits, group)
    return Format(
        name=name,
        value_type=f"int{bits}",
        scale_block=ScaleBlock(1, group),
        zero_points=True,
        bytes_per_weight=codec.tile_bytes / TILE**2 + 2 / group,
        x_granularity=None,
        needs_x_scale=False,
        packs_on_gpu=True,
        quantize=codec.quantize,
        dequantize=codec.dequantize,
        layout=codec.layout,
        pack=codec.pack,
        unpack=codec.unpack,
    )


W8A16 = _format("w8a16", 8, TILE)
FORMATS = (
    _format("w4a16", 4, TILE),
    _format("w4a16_g64", 4, 64),
    _format("w4a16_g32", 4, 32),
    W8A16,
)
