"""FP4 weights for 16-bit activations, with an e4m3 scale for each 16 along K and a global scale."""

from collections.abc import Mapping

import numpy as np

from . import e2m1, e4m3, fragments
from .checks import check_packed, check_weight, finite_rows, first_position
from .tiling import TILE, ArraySpec, RowIndex, Shape, bands, in_groups, pad, row_chunks, tiles
from .traits import Format, Quantized, ScaleBlock

GROUP = 16
_SCALE_BLOCK = ScaleBlock(1, GROUP)

# The candidates for a scale, as e4m3 codes beside the one that takes a group's largest magnitude
# to 6. Lower ones clip it, and the highest take it to 4, which has finer steps below it.
_NEIGHBOURS = (0, -1, -2, 1, 3, 4, 5, 6)
_LARGEST_SCALE = 256  # of the first candidates, which leaves room for the others below 448
# Errors are measured in whole 128ths, whose squares add up exactly in any order, as on the GPU.
_FINE = 128

_VALUE_BYTES, _SCALE_BYTES = TILE * TILE // 2, TILE * TILE // GROUP
_SIGN_BITS = (13, 12, 15, 14)  # by r = 2 j + h

scale_shape = _SCALE_BLOCK.shape


def choose_scales(groups: np.ndarray) -> np.ndarray:
    """Return the e4m3 scale of least squared error for each group, the last axis."""
    magnitudes = np.abs(np.moveaxis(groups, -1, 0), order="C")  # NumPy is slow on short rows
    nearest = e4m3.encode(magnitudes.max(axis=0) / 6).view(np.uint8)
    scales = e4m3.decode(np.add.outer(_NEIGHBOURS, nearest).clip(1, 0x7E).astype(np.uint8))
    errors = np.empty_like(scales)
    for index, scale in enumerate(scales):
        steps = np.rint(magnitudes * (_FINE / scale))
        steps *= 1 / _FINE
        steps -= e2m1.round_magnitudes(steps)
        errors[index] = np.einsum("k...,k...->...", steps, steps)
    errors *= np.square(scales)
    return np.take_along_axis(scales, errors.argmin(axis=0)[None], 0)[0]


def quantize(weight: np.ndarray) -> Quantized:
    """Each channel gets a global scale of its own, so a weight's parts quantize as it does."""
    check_weight(weight)
    values = np.empty(weight.shape, e2m1.DTYPE)
    scales = np.empty(scale_shape(weight.shape), np.float32)
    global_scales = np.empty(weight.shape[:-1], np.float32)
    for rows in row_chunks(weight.shape):
        chunk = finite_rows(weight, rows)
        amax = np.maximum(np.abs(chunk).max(axis=-1), e4m3.MIN_AMAX)
        global_scales[rows] = amax / (6 * _LARGEST_SCALE)
        groups = in_groups(chunk / global_scales[rows][:, None], GROUP)
        scales[rows] = choose_scales(groups)
        rounded = e2m1.encode(groups / scales[rows][..., None])
        values[rows] = rounded.reshape(len(groups), -1)[:, : weight.shape[-1]]
    return values, scales, global_scales


def dequantize(values: np.ndarray, scales: np.ndarray, global_scales: np.ndarray) -> np.ndarray:
    k = values.shape[-1]
    weight = np.empty(values.shape, np.float32)
    for rows in row_chunks(values.shape):
        spread = (scales[rows] * global_scales[rows][:, None]).repeat(GROUP, axis=-1)[:, :k]
        np.multiply(e2m1.decode(values[rows]), spread, out=weight[rows])
    return weight


def layout(shape: Shape) -> dict[str, ArraySpec]:
    *experts, n, k = shape
    return {
        "data": ArraySpec((*experts, tiles(n), tiles(k), _VALUE_BYTES + _SCALE_BYTES), ("uint8",)),
        "scale": ArraySpec((*experts, tiles(n) * TILE), ("float32",)),
    }


def pack(
    values: np.ndarray, scales: np.ndarray, global_scales: np.ndarray
) -> dict[str, np.ndarray]:
    e2m1.check(values)
    data = np.empty(layout(values.shape)["data"].shape, np.uint8)
    k = data.shape[-2] * TILE
    for band, rows in bands(values.shape):
        codes = pad(values[rows].view(np.uint8), TILE, k)
        stored = pad(_scale_codes(scales, rows), TILE, k // GROUP)
        if stored.max() > 0x7F:  # the kernel takes no negative scale, so the values get its sign
            codes = codes ^ (stored >> 4 & 8).repeat(GROUP, axis=1)
        data[band][:, :_VALUE_BYTES] = _pack_values(codes)
        by_quad = fragments.by_quad((stored & 0x7F).view(np.uint16), k // TILE)  # two steps at once
        data[band][:, _VALUE_BYTES:] = by_quad.reshape(k // TILE, -1).view(np.uint8)
    return {"data": data, "scale": pad(global_scales, data.shape[-3] * TILE)}


def _scale_codes(scales: np.ndarray, rows: RowIndex) -> np.ndarray:
    codes = e4m3.encode(scales[rows])
    if (wrong := e4m3.decode(codes) != scales[rows]).any():
        position = first_position(wrong, rows)
        raise ValueError(
            f"scales must be finite e4m3 numbers; got {scales[tuple(position)]} at {position}"
        )
    return codes.view(np.uint8)


def _pack_values(codes: np.ndarray) -> np.ndarray:
    by_h = [fragments.split_j(half) for half in fragments.split_h(codes)]
    halves = np.zeros(by_h[0][0].shape, np.uint16)
    for r, sign in enumerate(_SIGN_BITS):
        own = by_h[r % 2][r // 2].astype(np.uint16)
        halves |= (own & 7) << 3 * r | (own & 8) << sign - 3
    return fragments.to_tiles(halves, codes.shape[1] // TILE)


def _unpack_values(data: np.ndarray) -> np.ndarray:
    halves = fragments.from_tiles(data)
    codes = [
        (halves >> 3 * r & 7 | halves >> sign - 3 & 8).astype(np.uint8)
        for r, sign in enumerate(_SIGN_BITS)
    ]
    return fragments.merge_h(*(fragments.merge_j(*codes[h::2]) for h in (0, 1))).view(e2m1.DTYPE)


def unpack(arrays: Mapping[str, np.ndarray], shape: Shape) -> Quantized:
    check_packed(arrays, layout(shape))
    values, scales = np.empty(shape, e2m1.DTYPE), np.empty(scale_shape(shape), np.float32)
    for band, rows in bands(shape):
        data, (n, k) = arrays["data"][band], values[rows].shape
        values[rows] = _unpack_values(data[:, :_VALUE_BYTES])[:n, :k]
        codes = fragments.by_channel(data[:, _VALUE_BYTES:].view(np.uint16))
        scales[rows] = e4m3.decode(codes)[:n, : scales.shape[-1]]
    return values, scales, arrays["scale"][..., : shape[-2]]


FORMAT = Format(
    name="nvfp4",
    value_type="e2m1",
    scale_block=_SCALE_BLOCK,
    global_scale=True,
    bytes_per_weight=1 / 2 + 1 / GROUP,
    x_granularity=None,
    needs_x_scale=False,
    packs_on_gpu=True,
    quantize=quantize,
    dequantize=dequantize,
    layout=layout,
    pack=pack,
    unpack=unpack,
)
