"""FP8 weights with one scale per output channel, stored row-major."""

from collections.abc import Mapping

import numpy as np

from . import e4m3
from .checks import check_packed, check_scales, check_weight, finite_rows
from .tiling import ALIGNMENT, ArraySpec, Shape, pad, round_up, row_chunks
from .traits import PER_CHANNEL, Format

scale_shape = PER_CHANNEL.shape


def quantize_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scales = e4m3.scale_for(np.abs(rows).max(axis=-1))
    return e4m3.encode(rows / scales[..., None]), scales


def quantize(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    check_weight(weight)
    values = np.empty(weight.shape, e4m3.DTYPE)
    scales = np.empty(scale_shape(weight.shape), np.float32)
    for rows in row_chunks(weight.shape):
        values[rows], scales[rows] = quantize_rows(finite_rows(weight, rows))
    return values, scales


def dequantize(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    weight = np.empty(values.shape, np.float32)
    for rows in row_chunks(values.shape):
        np.multiply(e4m3.decode(values[rows]), scales[rows][:, None], out=weight[rows])
    return weight


def layout(shape: Shape) -> dict[str, ArraySpec]:
    return {
        "data": ArraySpec((*shape[:-1], round_up(shape[-1], ALIGNMENT)), (e4m3.DTYPE.name,)),
        "scale": ArraySpec(scale_shape(shape), ("float32",)),
    }


def pack_rows(values: np.ndarray, scales: np.ndarray) -> dict[str, np.ndarray]:
    """Pad each row to the alignment that TMA needs."""
    data = pad(values, round_up(values.shape[-1], ALIGNMENT))
    return {"data": data, "scale": np.ascontiguousarray(scales)}


def pack(values: np.ndarray, scales: np.ndarray) -> dict[str, np.ndarray]:
    e4m3.check(values)
    check_scales(scales, scale_shape(values.shape))
    return pack_rows(values, scales)


def unpack(arrays: Mapping[str, np.ndarray], shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    check_packed(arrays, layout(shape))
    return arrays["data"][..., : shape[-1]], arrays["scale"]


FORMAT = Format(
    name="fp8",
    value_type="e4m3",
    scale_block=PER_CHANNEL,
    row_major=True,
    bytes_per_weight=1,
    has_fast_sum=True,
    packs_on_gpu=True,
    quantize=quantize,
    dequantize=dequantize,
    layout=layout,
    pack=pack,
    unpack=unpack,
)
