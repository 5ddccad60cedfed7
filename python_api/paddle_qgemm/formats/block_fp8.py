"""FP8 weights with one scale per 128x128 block, stored row-major as DeepSeek stores them."""

from collections.abc import Mapping

import numpy as np

from . import e4m3, fp8
from .checks import check_packed, check_scales, check_weight, finite_rows
from .tiling import TILE, ArraySpec, Shape, bands
from .traits import PER_BLOCK, Format

scale_shape = PER_BLOCK.shape


def quantize(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    check_weight(weight)
    k = weight.shape[-1]
    values = np.empty(weight.shape, e4m3.DTYPE)
    scales = np.empty(scale_shape(weight.shape), np.float32)
    for band, rows in bands(weight.shape):
        chunk = finite_rows(weight, rows)
        amax = np.maximum.reduceat(np.abs(chunk).max(axis=0), np.arange(0, k, TILE))
        scales[band] = e4m3.scale_for(amax)
        values[rows] = e4m3.encode(chunk / scales[band].repeat(TILE)[:k])
    return values, scales


def dequantize(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    k = values.shape[-1]
    weight = np.empty(values.shape, np.float32)
    for band, rows in bands(values.shape):
        np.multiply(e4m3.decode(values[rows]), scales[band].repeat(TILE)[:k], out=weight[rows])
    return weight


def layout(shape: Shape) -> dict[str, ArraySpec]:
    return fp8.layout(shape) | {"scale": ArraySpec(scale_shape(shape), ("float32",))}


def pack(values: np.ndarray, scales: np.ndarray) -> dict[str, np.ndarray]:
    e4m3.check(values)
    check_scales(scales, scale_shape(values.shape))
    return fp8.pack_rows(values, scales)


def unpack(arrays: Mapping[str, np.ndarray], shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    check_packed(arrays, layout(shape))
    return arrays["data"][..., : shape[-1]], arrays["scale"]


FORMAT = Format(
    name="block_fp8",
    value_type="e4m3",
    scale_block=PER_BLOCK,
    row_major=True,
    bytes_per_weight=1,
    x_granularity="block",
    packs_on_gpu=True,
    quantize=quantize,
    dequantize=dequantize,
    layout=layout,
    pack=pack,
    unpack=unpack,
)
