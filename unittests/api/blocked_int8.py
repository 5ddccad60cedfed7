"""A format unlike any of the package's, which test_new_format.py adds to a copy of it.

Its values are int8 with a scale for each 64x32 block, and a tile lies column by column.
"""

import numpy as np

from paddle_qgemm.formats.tiling import TILE, ArraySpec, pad, tiles
from paddle_qgemm.formats.traits import Format, ScaleBlock

BLOCK = ScaleBlock(64, 32)
SCALES_OF_TILE = TILE // BLOCK.rows, TILE // BLOCK.columns


def split(array, rows, columns):
    """From [..., N, K] to whole blocks, [..., N / rows, K / columns, columns, rows]."""
    *experts, n, k = array.shape
    n, k = -(-n // rows), -(-k // columns)
    blocks = pad(array, n * rows, k * columns).reshape(*experts, n, rows, k, columns)
    return np.ascontiguousarray(np.moveaxis(blocks, -3, -1))


def merge(blocks, shape):
    *experts, n, k, columns, rows = blocks.shape
    whole = np.moveaxis(blocks, -1, -3).reshape(*experts, n * rows, k * columns)
    return whole[..., : shape[-2], : shape[-1]]


def quantize(weight):
    blocks = split(weight.astype(np.float32), *BLOCK)
    scales = abs(blocks).max((-2, -1)).clip(1e-30) / np.float32(127)
    return merge(np.rint(blocks / scales[..., None, None]), weight.shape).astype(np.int8), scales


def dequantize(values, scales):
    return merge(split(values, *BLOCK) * scales[..., None, None], values.shape)


def layout(shape):
    grid = *shape[:-2], *map(tiles, shape[-2:])
    return {
        "data": ArraySpec((*grid, TILE, TILE), ("int8",)),
        "scale": ArraySpec((*grid, *SCALES_OF_TILE[::-1]), ("float32",)),
    }


def pack(values, scales):
    return {"data": split(values, TILE, TILE), "scale": split(scales, *SCALES_OF_TILE)}


def unpack(arrays, shape):
    return merge(arrays["data"], shape), merge(arrays["scale"], BLOCK.shape(shape))


FORMAT = Format(
    name="blocked_int8",
    value_type="int8",
    scale_block=BLOCK,
    bytes_per_weight=1,
    quantize=quantize,
    dequantize=dequantize,
    layout=layout,
    pack=pack,
    unpack=unpack,
)
