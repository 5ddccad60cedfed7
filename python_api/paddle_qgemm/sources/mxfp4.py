"""MXFP4, as gpt-oss, compressed-tensors and DeepSeek-V4 store it.

All three put even k in a byte's low nibble, and a scale's exponent plus 127 in a byte of its own.
"""

from dataclasses import replace

import numpy as np

from ..formats import e2m1, mxfp4
from ..storage.files import FileTensor
from .scales import E8M0, find_scale
from .weight import Tensors, Weight

BLOCKS = "_blocks"  # ends the names of gpt-oss's values
_GROUP_BYTES = mxfp4.GROUP // 2


def in_blocks(key: str, tensors: Tensors) -> Weight:
    """gpt-oss gives each group's bytes an axis: [E, N, K / 32, 16]."""
    name, blocks = key.removesuffix(BLOCKS), tensors[key]
    if blocks.dtype != np.uint8 or len(blocks.shape) != 4 or blocks.shape[-1] != _GROUP_BYTES:
        raise ValueError(
            f"{key} is {blocks.dtype} {list(blocks.shape)}, but MXFP4 experts are uint8 "
            f"[E, N, K / {mxfp4.GROUP}, {_GROUP_BYTES}]"
        )
    if (scale := tensors.get(f"{name}_scales")) is None:
        raise ValueError(f"{key} is quantized, but has no {name}_scales")
    pairs = replace(blocks, shape=(*blocks.shape[:2], blocks.shape[2] * _GROUP_BYTES))
    return replace(_weight(name, pairs, scale), originals=(blocks, scale))


def in_rows(name: str, pairs: FileTensor, tensors: Tensors) -> Weight:
    """The others keep [N, K / 2]: compressed-tensors in uint8, and DeepSeek in int8."""
    if (scale := find_scale(name, tensors)) is None:
        raise ValueError(f"{name} is quantized, but has no {name}_scale")
    return _weight(name, pairs, scale)


def has_exponents(name: str, tensors: Tensors) -> bool:
    scale = find_scale(name, tensors)
    return scale is not None and _is_exponents(scale)


def _is_exponents(scale: FileTensor) -> bool:
    return scale.dtype in (np.uint8, E8M0)


def _weight(name: str, pairs: FileTensor, scale: FileTensor) -> Weight:
    shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
    if not _is_exponents(scale) or scale.shape != mxfp4.scale_shape(shape):
        raise ValueError(
            f"{scale.name} is {scale.dtype} {list(scale.shape)}, but MXFP4 of {list(shape)} has an "
            f"E8M0 exponent for each {mxfp4.GROUP} along K; for any other FP4, such as NVFP4, "
            "convert the unquantized model"
        )
    parts = {"values": pairs, "scale": replace(scale, dtype=E8M0)}
    return Weight(name, shape, mxfp4.FORMAT.name, parts, _read, (pairs, scale), "nk")


def _read(weight: Weight, rows: range) -> np.ndarray:
    return e2m1.from_nibbles(weight.parts["values"].read_rows(rows))
