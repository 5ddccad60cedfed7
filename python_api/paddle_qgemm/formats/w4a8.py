"""Signed int4 weights with one scale per 128 along K, stored in wgmma's fragment order."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from .checks import (
    check_integers,
    check_packed,
    check_scales,
    check_weight,
    finite_rows,
)
from .e4m3 import MIN_AMAX
from .scales import narrowest
from .tiling import TILE, ArraySpec, Shape, bands, in_groups, pad, row_chunks, tiles
from .traits import PER_GROUP, Format

MIN, MAX = -8, 7
_SCALE_DTYPES = ("bfloat16", "float32")

# How many steps from zero a group's largest magnitude may lie. Past 8.5 it is clipped, which buys
# the other weights a finer step. 7 and 8 recover weights that lie on an int4 grid already.
REACHES = np.array([*np.arange(7, 10, 0.25), 10, 10.5, 11, 12], np.float32)

# A tile's words of four bytes are [half, warp, g, tile, pair, word, q] in the weight, where the
# channel is 64 half + 16 warp + 8 nibble + g, and [tile, half, pair, warp, g, q, word] when packed.
_TO_FRAGMENT_ORDER = (3, 0, 4, 1, 2, 6, 5)


scale_shape = PER_GROUP.shape


def round_to_int4(steps: np.ndarray) -> np.ndarray:
    """Round weights, given in units of their scale, to the nearest of -8 to 7. Keeps the dtype."""
    return np.rint(steps).clip(MIN, MAX)


def choose_scales(groups: np.ndarray) -> np.ndarray:
    """Return, for each group along the last axis, the candidate scale of least squared error.

    A scale's sign sends the group's extreme weight towards -8, the longer end of the range.
    Every candidate is a bfloat16 number, which halves what the kernel reads of them.
    """
    high, low = groups.max(axis=-1), groups.min(axis=-1)
    amax = np.maximum(np.maximum(high, -low), MIN_AMAX)
    extreme = np.where(high > -low, -amax, amax)
    candidates = (extreme[..., None] / REACHES).astype(ml_dtypes.bfloat16).astype(np.float32)
    errors = np.empty_like(candidates)
    for index in range(len(REACHES)):
        steps = groups / candidates[..., index, None]
        steps -= round_to_int4(steps)
        # gpu_kernels/pack/to_int4.cuh adds these squares in the same order.
        errors[..., index] = np.einsum("...k,...k->...", steps, steps)
    errors *= np.square(candidates / amax[..., None])  # relative, so that no square underflows
    return np.take_along_axis(candidates, errors.argmin(axis=-1)[..., None], axis=-1)[..., 0]


def quantize(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    check_weight(weight)
    k = weight.shape[-1]
    values = np.empty(weight.shape, np.int8)
    scales = np.empty(scale_shape(weight.shape), np.float32)
    for rows in row_chunks(weight.shape):
        groups = in_groups(finite_rows(weight, rows), TILE)
        scales[rows] = choose_scales(groups)
        rounded = round_to_int4(groups / scales[rows][..., None])
        values[rows] = rounded.reshape(len(groups), -1)[:, :k]
    return values, scales


def dequantize(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    k = values.shape[-1]
    weight = np.empty(values.shape, np.float32)
    for rows in row_chunks(values.shape):
        np.multiply(values[rows], scales[rows].repeat(TILE, axis=-1)[:, :k], out=weight[rows])
    return weight


def layout(shape: Shape) -> dict[str, ArraySpec]:
    *experts, n, k = shape
    grid = (*experts, tiles(n), tiles(k))
    return {
        "data": ArraySpec((*grid, TILE * TILE // 2), ("uint8",)),
        "scale": ArraySpec((*grid, TILE), _SCALE_DTYPES),
    }


def pack(values: np.ndarray, scales: np.ndarray) -> dict[str, np.ndarray]:
    check_integers("values", values, 4)
    check_scales(scales, scale_shape(values.shape))
    data = np.empty(layout(values.shape)["data"].shape, np.uint8)
    for band, rows in bands(values.shape):
        padded = pad(values[rows], TILE, data.shape[-2] * TILE)
        zigzag = ((padded + padded) ^ (padded >> 7)).view(np.uint8)
        nibbles = zigzag.view(np.uint32).reshape(2, 4, 2, 8, -1, 2, 4, 4)
        words = (nibbles[:, :, 0] | nibbles[:, :, 1] << 4).transpose(_TO_FRAGMENT_ORDER)
        data[band] = words.reshape(data.shape[-2], -1).view(np.uint8)
    return {"data": data, "scale": _pack_scales(scales)}


def _pack_scales(scales: np.ndarray) -> np.ndarray:
    *experts, n, groups = scales.shape
    tiled = pad(scales, tiles(n) * TILE, groups).reshape(*experts, -1, TILE, groups)
    return narrowest(tiled.swapaxes(-1, -2), _SCALE_DTYPES)


def unpack(arrays: Mapping[str, np.ndarray], shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    check_packed(arrays, layout(shape))
    *experts, n, k = shape
    values = np.empty(shape, np.int8)
    for band, rows in bands(shape):
        words = arrays["data"][band].view(np.uint32).reshape(-1, 2, 2, 4, 8, 4, 4)
        words = words.transpose(np.argsort(_TO_FRAGMENT_ORDER)).reshape(8, 8, -1)
        nibbles = np.stack([words, words >> 4], axis=1) & 0x0F0F0F0F
        zigzag = nibbles.reshape(TILE, -1).view(np.int8)
        values[rows] = ((zigzag >> 1) ^ -(zigzag & 1))[: len(values[rows]), :k]
    scales = arrays["scale"].astype(np.float32).swapaxes(-1, -2)
    return values, scales.reshape(*experts, -1, tiles(k))[..., :n, :]


FORMAT = Format(
    name="w4a8",
    value_type="int4",
    scale_block=PER_GROUP,
    bytes_per_weight=1 / 2 + 2 / TILE,  # a nibble, and its share of a bfloat16 scale
    packs_on_gpu=True,
    quantize=quantize,
    dequantize=dequantize,
    layout=layout,
    pack=pack,
    unpack=unpack,
)
