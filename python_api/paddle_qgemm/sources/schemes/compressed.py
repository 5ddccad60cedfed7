"""Integers as compressed-tensors and SGLang store them, in rows of K."""

import math
from dataclasses import replace

import numpy as np

from ...formats.tiling import TILE, Shape
from ...storage.files import FileTensor
from ..quantization import Stated
from ..settings import WAY_OUT
from ..weight import Tensors, Weight
from .integers import Decoder, across_words, in_words, integer_weight, unpack
from .scales import Unreadable, describe, scale_of


def packed(name: str, tensors: Tensors, stated: Stated) -> Weight:
    """`pack-quantized`: codes fill int32 along K, and zero points along N."""
    values, size = tensors[f"{name}_packed"], tensors.get(f"{name}_shape")
    *rows, words = values.shape
    has_size = size and size.nbytes and size.dtype.kind == "i"
    widths = sorted(stated.bits - {16, 32}) or ([4, 8] if has_size else [4])
    k = int(size.read().flat[-1]) if size and has_size else 32 * words // widths[0]
    widths = [bits for bits in widths if words == -(-k * bits // 32) or not has_size]
    if values.dtype != np.int32 or len(widths) != 1 or widths[0] > 8:
        raise Unreadable(f"{describe(values)}, which does not show the bits of its {k} channels")
    return _weight(name, (*rows, k), (values, size), tensors, stated, widths[0], in_words)


def plain(name: str, tensors: Tensors, stated: Stated) -> Weight:
    """`int-quantized`: a byte for each value, however few bits it has."""
    values, scale = tensors[name], tensors.get(f"{name}_scale")
    # Other programs' interleaved bytes have the same names, with a vector of scales.
    if not scale or (len(scale.shape) < len(values.shape) and not stated.bits):
        raise Unreadable(
            f"{describe(values)}, and neither its scale nor a config shows what its bytes mean"
        )
    bits = min(max(stated.bits, default=8), 8)
    return _weight(name, values.shape, (values,), tensors, stated, bits, _in_bytes)


def sglang(name: str, tensors: Tensors, stated: Stated) -> Weight:
    """W4AFP8: two signed values in a byte."""
    values = tensors[name]
    *rows, pairs = values.shape
    stated = stated._replace(blocks=frozenset({(1, TILE)}), fp8_activations=True)
    return _weight(name, (*rows, 2 * pairs), (values,), tensors, stated, 4, _in_signed_pairs)


def _weight(
    name: str,
    shape: Shape,
    own: tuple[FileTensor, FileTensor | None] | tuple[FileTensor],
    tensors: Tensors,
    stated: Stated,
    bits: int,
    values: Decoder,
) -> Weight:
    scale = scale_of(name, tensors)
    zeros, order = (tensors.get(f"{name}_{key}") for key in ("zero_point", "g_idx"))
    parts = {"codes": own[0], "scale": scale} | ({"order": order} if order else {})
    if math.prod(scale.shape) == math.prod(shape[:-2]):
        parts["scale"] = replace(scale, shape=(*shape[:-2], 1, 1))
    decode = None
    if zeros:
        parts["zeros"], decode = _zeros(zeros, parts["scale"].shape, bits)
    elif stated.symmetric is False:
        raise Unreadable(f"{name} is asymmetric, but {name}_zero_point is missing; {WAY_OUT}")
    originals = (*own, scale, zeros, order)
    return integer_weight(name, shape, parts, originals, stated, bits, values, decode)


def _zeros(zeros: FileTensor, scales: Shape, bits: int) -> tuple[FileTensor, Decoder | None]:
    if zeros.dtype == np.int8 and math.prod(zeros.shape) == math.prod(scales):
        return replace(zeros, shape=scales), _zeros_in_bytes if zeros.read().any() else None
    words = len(scales) > 1 and (*scales[:-2], -(-scales[-2] * bits // 32), scales[-1])
    if zeros.dtype != np.int32 or zeros.shape != words:
        raise Unreadable(f"{describe(zeros)}, beside scales of {list(scales)}")
    columns = zeros.read().swapaxes(-1, -2).reshape(-1, zeros.shape[-2])
    return zeros, _zeros_in_words if unpack(columns, bits, scales[-2]).any() else None


def _in_bytes(weight: Weight, bits: int, rows: range) -> np.ndarray:
    values = weight.parts["codes"].read_rows(rows)
    if bits < 8 and not -(1 << bits - 1) <= values.min() <= values.max() < 1 << bits - 1:
        raise ValueError(f"{weight.name} has values beyond the {bits} bits that its config states")
    return values


def _in_signed_pairs(weight: Weight, bits: int, rows: range) -> np.ndarray:
    offset = weight.parts["codes"].read_rows(rows).view(np.uint8) ^ 0x88
    return unpack(offset, bits, weight.shape[1])


def _zeros_in_bytes(weight: Weight, bits: int, rows: range) -> np.ndarray:
    zeros = weight.parts["zeros"]
    stored = zeros.read_rows(rows if zeros.shape[0] > 1 else range(1))
    return np.broadcast_to(stored, (len(rows), zeros.shape[1]))


def _zeros_in_words(weight: Weight, bits: int, rows: range) -> np.ndarray:
    return unpack(across_words(weight.parts["zeros"], bits, rows), bits, len(rows)).T
