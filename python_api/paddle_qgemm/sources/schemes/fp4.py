"""MXFP4 and NVFP4. All their writers put even k in a byte's low nibble.

MXFP4 keeps a scale's exponent plus 127 in a byte. NVFP4's scales are e4m3, under a global one.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ...formats import QuantizedWeight, e2m1, e4m3, mxfp4, nvfp4
from ...storage.files import FileTensor
from ..weight import Tensors, Weight
from .scales import E8M0, Unreadable, checked_floats, describe, find_scale, read_floats, scale_of

BLOCKS = "_blocks"  # ends the names of gpt-oss's values
_GROUP_BYTES = mxfp4.GROUP // 2
# ModelOpt's global scale multiplies, and compressed-tensors' divides.
_GLOBAL_SCALES = {"scale_2": False, "weight_scale_2": False, "global_scale": True}


def in_blocks(key: str, tensors: Tensors) -> Weight:
    """gpt-oss gives each group's bytes an axis: [E, N, K / 32, 16]."""
    name, blocks = key.removesuffix(BLOCKS), tensors[key]
    if blocks.dtype != np.uint8 or len(blocks.shape) != 4 or blocks.shape[-1] != _GROUP_BYTES:
        raise Unreadable(
            f"{describe(blocks)}, but MXFP4 experts are uint8 "
            f"[E, N, K / {mxfp4.GROUP}, {_GROUP_BYTES}]"
        )
    if (scale := tensors.get(f"{name}_scales")) is None:
        raise Unreadable(f"{key} is quantized, but has no {name}_scales")
    pairs = replace(blocks, shape=(*blocks.shape[:2], blocks.shape[2] * _GROUP_BYTES))
    return replace(_mxfp4(name, pairs, scale), originals=(blocks, scale))


def in_rows(name: str, pairs: FileTensor, tensors: Tensors) -> Weight:
    """The others keep [N, K / 2], in uint8 or, in DeepSeek-V4, int8."""
    scale = scale_of(name, tensors)
    if scale.dtype == e4m3.DTYPE:
        return _nvfp4(name, pairs, scale, tensors)
    return _mxfp4(name, pairs, scale)


def has_its_scales(name: str, tensors: Tensors) -> bool:
    scale = find_scale(name, tensors)
    return scale is not None and scale.dtype in (np.uint8, E8M0, e4m3.DTYPE)


def _mxfp4(name: str, pairs: FileTensor, scale: FileTensor) -> Weight:
    shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
    if scale.dtype not in (np.uint8, E8M0) or scale.shape != mxfp4.scale_shape(shape):
        raise Unreadable(
            f"{describe(scale)}, but MXFP4 of {list(shape)} has an E8M0 exponent for each "
            f"{mxfp4.GROUP} along K"
        )
    parts = {"codes": pairs, "scale": replace(scale, dtype=E8M0)}
    return Weight(name, shape, parts, _read_mxfp4, (pairs, scale), mxfp4.FORMAT.name, layout="nk")


def _nvfp4(name: str, pairs: FileTensor, scale: FileTensor, tensors: Tensors) -> Weight:
    *experts, n, k = shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
    fitting = [size for size in (16, 32) if scale.shape == (*experts, n, -(-k // size))]
    if not fitting:
        raise Unreadable(
            f"{describe(scale)}, but NVFP4 of {list(shape)} has a scale for each 16 or 32 along K"
        )
    if not (key := next((key for key in _GLOBAL_SCALES if f"{name}_{key}" in tensors), None)):
        raise Unreadable(f"{name} is NVFP4, but has no {name}_scale_2 or {name}_global_scale")
    outer = checked_floats(tensors[f"{name}_{key}"])
    if math.prod(outer.shape) != math.prod(experts):
        raise Unreadable(f"{describe(outer)}, but NVFP4 has one global scale for each matrix")
    parts = {"codes": pairs, "scale": scale, "global": replace(outer, shape=(*experts, 1))}
    reader = partial(_read_nvfp4, fitting[0], _GLOBAL_SCALES[key])
    return Weight(name, shape, parts, reader, (pairs, scale, outer), nvfp4.FORMAT.name, layout="nk")


def _values(weight: Weight, rows: range) -> np.ndarray:
    return e2m1.from_nibbles(weight.parts["codes"].read_rows(rows))


def _read_mxfp4(weight: Weight, rows: range) -> QuantizedWeight:
    scales = read_floats(weight.parts["scale"], rows)
    return QuantizedWeight(mxfp4.FORMAT, _values(weight, rows), scales)


def _read_nvfp4(group: int, divides: bool, weight: Weight, rows: range) -> QuantizedWeight:
    scales = e4m3.decode(weight.parts["scale"].read_rows(rows))
    outer = read_floats(weight.parts["global"], range(1))
    with np.errstate(all="ignore"):  # the slab refuses what is not finite, and names it
        outer = 1 / outer if divides else outer
    return QuantizedWeight.of(nvfp4.FORMAT, _values(weight, rows), scales, None, outer, group)
