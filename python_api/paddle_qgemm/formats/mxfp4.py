"""FP4 weights with a power-of-two scale for each 32 along K, stored in wgmma's fragment order.

The kernel multiplies a value by its group's scale while it decodes it to e4m3. So a scale is
stored as the channel's unit times 2 ** -8 to 2 ** 6, the range in which that product is exact.
"""

from collections.abc import Mapping

import numpy as np

from . import e2m1
from .checks import check_packed, check_scales, check_weight, finite_rows, first_position
from .e4m3 import MIN_AMAX
from .tiling import TILE, ArraySpec, RowIndex, Shape, bands, in_groups, pad, row_chunks, tiles
from .traits import Format, Quantized, ScaleBlock

GROUP = 32
PER_SMALL_GROUP = ScaleBlock(1, GROUP)

_BIAS, _HIGHEST, _NAN = 8, 14, 15  # of a stored exponent
_FACTORS = np.array([*np.exp2(np.arange(_NAN) - _BIAS), np.nan], np.float32)
_MAX_AMAX = np.float32(6 * 2.0**125)  # a larger weight would round to infinity
_VALUE_BYTES, _EXPONENT_BYTES = TILE * TILE // 2, TILE * TILE // GROUP // 2

# A band's words are [slab, warp, h, g, tile, pair, step, q] in the weight, and
# [tile, slab, pair, warp, g, q, step, h] when packed.
_TO_FRAGMENT_ORDER = (4, 0, 5, 1, 3, 7, 6, 2)
_SIGNS = 0x08080808

scale_shape = PER_SMALL_GROUP.shape


def choose_scales(groups: np.ndarray) -> np.ndarray:
    """Return the powers of two that bring each group's largest magnitude to 3.5 or more, below 7.

    Clipping up to 7 costs less than the coarser step would. No scale lies outside its channel's.
    """
    amax = np.abs(groups).max(axis=-1).clip(MIN_AMAX, _MAX_AMAX)
    scales = ((amax.view(np.uint32) + (1 << 21)) & 0x7F800000).view(np.float32) / 4
    return np.maximum(scales, scales.max(axis=-1, keepdims=True) / 2**_HIGHEST)


def quantize(weight: np.ndarray) -> Quantized:
    check_weight(weight)
    values = np.empty(weight.shape, e2m1.DTYPE)
    scales = np.empty(scale_shape(weight.shape), np.float32)
    for rows in row_chunks(weight.shape):
        groups = in_groups(finite_rows(weight, rows), GROUP)
        scales[rows] = choose_scales(groups)
        rounded = e2m1.encode(groups / scales[rows][..., None])
        values[rows] = rounded.reshape(len(groups), -1)[:, : weight.shape[-1]]
    return values, scales


def dequantize(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    k = values.shape[-1]
    weight = np.empty(values.shape, np.float32)
    for rows in row_chunks(values.shape):
        spread = scales[rows].repeat(GROUP, axis=-1)[:, :k]
        np.multiply(e2m1.decode(values[rows]), spread, out=weight[rows])
    return weight


def fit(values: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Round each group that lies below its channel's 15 exponents onto the lowest of them."""
    _check(values, scales)
    count = 0
    for rows in row_chunks(values.shape):
        groups = in_groups(values[rows].view(np.uint8), GROUP)
        units, exponents = _split(groups, scales, rows)
        if not (below := exponents < 0).any():
            continue
        if not count:
            values, scales = values.copy(), scales.copy()
        count += int(below.sum())
        rounded = _rounded(groups, exponents).reshape(len(groups), -1)
        values[rows] = rounded[:, : values.shape[-1]].view(e2m1.DTYPE)
        scales[rows] = np.where(below, units[:, None] * _FACTORS[0], scales[rows])
    return values, scales, count


def _check(values: np.ndarray, scales: np.ndarray) -> None:
    e2m1.check(values)
    check_scales(scales, scale_shape(values.shape))


def _split(
    groups: np.ndarray, all_scales: np.ndarray, rows: RowIndex
) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's unit and each group's exponent, which is negative if it does not fit.

    A group of zeros may have any scale, so it has no say in the unit.
    """
    scales = all_scales[rows]
    words = groups.view(np.uint64)
    merged = words[..., 0] | words[..., 1] | words[..., 2] | words[..., 3]
    is_nan = np.isnan(scales)
    live = (merged & np.uint64(0x0707070707070707) != 0) & (scales != 0) & ~is_nan
    largest = np.where(live, np.abs(scales), -1).argmax(axis=-1)[:, None]
    units = np.take_along_axis(np.where(live, scales, 0), largest, axis=-1) / _FACTORS[_HIGHEST]
    (fractions, powers), (unit_fractions, unit_powers) = np.frexp(scales), np.frexp(units)
    if (wrong := np.isinf(scales) | live & (fractions != unit_fractions)).any():
        position = first_position(np.isinf(scales) if np.isinf(scales).any() else wrong, rows)
        raise ValueError(
            "scales must be finite, and within a channel differ by powers of two; "
            f"got {all_scales[tuple(position)]} at {position}"
        )
    return units[:, 0], np.where(live, powers - unit_powers + _BIAS, _NAN * is_nan)


def _rounded(groups: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Return the codes, with those of a group of negative exponent rounded for the exponent 0."""
    below, codes = exponents < 0, groups.copy()
    shrunk = np.ldexp(e2m1.decode(groups[below]), exponents[below][:, None])
    codes[below] = e2m1.encode(shrunk).view(np.uint8)
    return codes


def layout(shape: Shape) -> dict[str, ArraySpec]:
    *experts, n, k = shape
    block = _VALUE_BYTES + _EXPONENT_BYTES
    return {
        "data": ArraySpec((*experts, tiles(n), tiles(k), block), ("uint8",)),
        "scale": ArraySpec((*experts, tiles(n) * TILE), ("float32",)),
    }


def pack(values: np.ndarray, scales: np.ndarray) -> dict[str, np.ndarray]:
    _check(values, scales)
    specs = layout(values.shape)
    data, units = np.empty(specs["data"].shape, np.uint8), np.zeros(specs["scale"].shape, "float32")
    k = data.shape[-2] * TILE
    for band, rows in bands(values.shape):
        groups = in_groups(values[rows].view(np.uint8), GROUP)
        units[rows][: len(groups)], exponents = _split(groups, scales, rows)
        codes = _rounded(groups, exponents)
        codes[scales[rows] == 0] = 0  # no exponent says zero
        data[band][:, :_VALUE_BYTES] = _pack_values(pad(codes.reshape(len(codes), -1), TILE, k))
        stored = pad(exponents.clip(0).astype(np.uint8), TILE, k // GROUP)
        data[band][:, _VALUE_BYTES:] = _pack_exponents(stored)
    return {"data": data, "scale": units}


def _pack_values(codes: np.ndarray) -> np.ndarray:
    quads = codes.view(np.uint32).reshape(2, 4, 2, 8, -1, 2, 2, 2, 4)
    magnitudes = quads & 0x07070707
    magnitudes = (magnitudes | magnitudes >> 4) & 0x00FF00FF
    magnitudes = (magnitudes | magnitudes >> 8) & 0xFFFF
    words = magnitudes[..., 0, :] | magnitudes[..., 1, :] << 16
    words |= (quads[..., 0, :] & _SIGNS) << 4 | quads[..., 1, :] & _SIGNS
    return words.transpose(_TO_FRAGMENT_ORDER).reshape(-1, _VALUE_BYTES // 4).view(np.uint8)


def _unpack_values(data: np.ndarray) -> np.ndarray:
    words = np.ascontiguousarray(data).view(np.uint32).reshape(-1, 2, 2, 4, 8, 4, 2, 2)
    words = np.ascontiguousarray(words.transpose(np.argsort(_TO_FRAGMENT_ORDER)))
    quads = np.stack([words & 0xFFFF, words >> 16], axis=-2)
    quads = (quads | quads << 8) & 0x00FF00FF
    quads = (quads | quads << 4) & 0x07070707
    quads |= np.stack([words >> 4, words], axis=-2) & _SIGNS
    return quads.reshape(TILE, -1).view(e2m1.DTYPE)


def _pack_exponents(exponents: np.ndarray) -> np.ndarray:
    halves = exponents.reshape(8, 2, 8, -1, 4)  # [slab and warp, h, g, tile, step]
    return np.moveaxis(halves[:, 0] | halves[:, 1] << 4, 2, 0).reshape(-1, _EXPONENT_BYTES)


def _unpack_exponents(data: np.ndarray) -> np.ndarray:
    pairs = np.moveaxis(data.reshape(-1, 8, 8, 4), 0, 2)
    return np.stack([pairs & 15, pairs >> 4], axis=1).reshape(TILE, -1)


def unpack(arrays: Mapping[str, np.ndarray], shape: Shape) -> Quantized:
    check_packed(arrays, layout(shape))
    values, scales = np.empty(shape, e2m1.DTYPE), np.empty(scale_shape(shape), np.float32)
    for band, rows in bands(shape):
        data, (n, k) = arrays["data"][band], values[rows].shape
        values[rows] = _unpack_values(data[:, :_VALUE_BYTES])[:n, :k]
        exponents = _unpack_exponents(data[:, _VALUE_BYTES:])[:n, : scales.shape[-1]]
        scales[rows] = _FACTORS[exponents] * arrays["scale"][rows][:n, None]
    return values, scales


FORMAT = Format(
    name="mxfp4",
    value_type="e2m1",
    scale_block=PER_SMALL_GROUP,
    bytes_per_weight=(_VALUE_BYTES + _EXPONENT_BYTES) / TILE**2,
    has_fast_sum=True,
    packs_on_gpu=True,
    quantize=quantize,
    dequantize=dequantize,
    fit=fit,
    layout=layout,
    pack=pack,
    unpack=unpack,
)
