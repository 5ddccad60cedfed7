"""FP4 weights for 16-bit activations, with an e4m3 scale for each 16 along K and a global scale."""

from collections.abc import Mapping

import numpy as np

from . import e2m1, e4m3
from .checks import check_packed, check_weight, finite_rows, first_position
from .tiling import TILE, ArraySpec, Shape, from_tiles, in_groups, pad, row_chunks, tiles, to_tiles
from .traits import Format, Quantized, ScaleBlock

GROUP = 16
_SCALE_BLOCK = ScaleBlock(1, GROUP)

# The candidates for a scale, as e4m3 codes beside the one that takes a group's largest magnitude
# to 6. Lower ones clip it, and the highest take it to 4, which has finer steps below it.
_NEIGHBOURS = (0, -1, -2, 1, 3, 4, 5, 6)
_LARGEST_SCALE = 256  # of the first candidates, which leaves room for the others below 448

scale_shape = _SCALE_BLOCK.shape


def choose_scales(groups: np.ndarray) -> np.ndarray:
    """Return the e4m3 scale of least squared error for each group, the last axis."""
    magnitudes = np.abs(groups)
    nearest = e4m3.encode(magnitudes.max(axis=-1) / 6).view(np.int8)
    codes = (nearest[..., None] + np.array(_NEIGHBOURS)).clip(1, 0x7E).astype(np.uint8)
    scales = e4m3.decode(codes)
    errors = np.empty_like(scales)
    for index in range(len(_NEIGHBOURS)):
        steps = magnitudes / scales[..., index, None]
        steps -= e2m1.round_magnitudes(steps)
        errors[..., index] = np.einsum("...k,...k->...", steps, steps)
    errors *= np.square(scales)
    return np.take_along_axis(scales, errors.argmin(axis=-1)[..., None], axis=-1)[..., 0]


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
    grid = (*shape[:-2], tiles(shape[-2]), tiles(shape[-1]), TILE)
    return {
        "data": ArraySpec((*grid, TILE), ("uint8",)),
        "meta": ArraySpec((*grid, TILE // GROUP), ("uint8",)),
        "scale": ArraySpec((*shape[:-2], tiles(shape[-2]) * TILE), ("float32",)),
    }


def pack(
    values: np.ndarray, scales: np.ndarray, global_scales: np.ndarray
) -> dict[str, np.ndarray]:
    e2m1.check(values)
    return {
        "data": to_tiles(values.view(np.uint8), TILE),
        "meta": to_tiles(_scale_codes(scales), TILE // GROUP),
        "scale": pad(global_scales, tiles(values.shape[-2]) * TILE),
    }


def _scale_codes(scales: np.ndarray) -> np.ndarray:
    codes = np.empty(scales.shape, np.uint8)
    for rows in row_chunks(scales.shape):
        codes[rows] = e4m3.encode(scales[rows]).view(np.uint8)
        if (wrong := e4m3.decode(codes[rows]) != scales[rows]).any():
            position = first_position(wrong, rows)
            raise ValueError(
                f"scales must be finite e4m3 numbers; got {scales[tuple(position)]} at {position}"
            )
    return codes


def unpack(arrays: Mapping[str, np.ndarray], shape: Shape) -> Quantized:
    check_packed(arrays, layout(shape))
    scales = e4m3.decode(from_tiles(arrays["meta"], scale_shape(shape)))
    return (
        from_tiles(arrays["data"], shape).view(e2m1.DTYPE),
        scales,
        arrays["scale"][..., : shape[-2]],
    )


FORMAT = Format(
    name="nvfp4",
    value_type="e2m1",
    scale_block=_SCALE_BLOCK,
    global_scale=True,
    bytes_per_weight=1 / 2 + 1 / GROUP,
    x_granularity=None,
    needs_x_scale=False,
    sums_in_fp32=True,
    quantize=quantize,
    dequantize=dequantize,
    layout=layout,
    pack=pack,
    unpack=unpack,
)
