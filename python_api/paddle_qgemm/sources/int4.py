"""Symmetric int4, as compressed-tensors, SGLang and GPTQ store it."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from ..formats.tiling import TILE, Shape
from ..storage.files import FileTensor
from ..storage.names import child_of
from .quantization import ACTIVATION_ORDER, ASYMMETRIC, OTHER_WIDTH, Quantization
from .scales import checked_floats, float_scale
from .weight import Reader, Tensors, Weight, read_nibbles

_ZERO = 8  # the nibble that stands for zero, unless they are signed


def compressed(name: str, tensors: Tensors, quantization: Quantization) -> Weight:
    values, size = tensors[f"{name}_packed"], tensors.get(f"{name}_shape")
    *rows, words = values.shape
    k = int(size.read().flat[-1]) if size else 8 * words
    if values.dtype != np.int32 or words != -(-k // 8):
        raise ValueError(f"{values.name} does not hold eight values in each int32: {OTHER_WIDTH}")
    scale = float_scale(name, tensors)
    weight = _grouped(name, (*rows, k), values, scale, _read_offset, quantization.group_sizes)
    return replace(weight, originals=(*weight.originals, size)) if size else weight


def sglang(name: str, tensors: Tensors) -> Weight:
    *rows, pairs = tensors[name].shape
    scale = float_scale(name, tensors)
    return _grouped(name, (*rows, 2 * pairs), tensors[name], scale, _read_signed, {TILE})


def gptq(layer: str, tensors: Tensors, quantization: Quantization) -> Weight:
    """`qweight` is [K / 8, N], `scales` [groups, N], `qzeros` [groups, N / 8] and `g_idx` [K].

    Its tensors decide and not its config, whose `desc_act` may leave the groups in order.
    """
    values = tensors[child_of(layer, "qweight")]
    scale, zeros, index = (tensors.get(child_of(layer, k)) for k in ("scales", "qzeros", "g_idx"))
    if not scale or not zeros or any(len(t.shape) != 2 for t in (values, scale, zeros)):
        raise ValueError(
            f"{values.name} belongs to an unsupported quantization scheme: GPTQ's is a matrix "
            "with scales and qzeros beside it"
        )
    (words, n), per_word = values.shape, 2 * values.dtype.itemsize
    if values.dtype.kind != "i" or scale.shape[1] != n or zeros.shape[0] != scale.shape[0]:
        raise ValueError(
            f"{values.name} is {values.dtype} {list(values.shape)} beside scales of "
            f"{list(scale.shape)}, which is not GPTQ's layout; if it is AWQ's, {ASYMMETRIC}"
        )
    if zeros.dtype != values.dtype or zeros.shape[1] != -(-n // per_word):
        bits = round(8 * zeros.dtype.itemsize * zeros.shape[1] / max(n, 1))
        raise ValueError(f"{values.name} has {bits} bits a weight: {OTHER_WIDTH}")
    if (read_nibbles(zeros.read(), n) != _ZERO - quantization.zero_offset).any():
        raise ValueError(f"{zeros.name}: {ASYMMETRIC}")

    k, sizes = words * per_word, quantization.group_sizes
    if index:
        if len(index.shape) != 1 or -(-index.shape[0] // per_word) != words:
            raise ValueError(f"{index.name} is {list(index.shape)} for {k} input channels")
        k, sizes = index.shape[0], {_size_of_ordered_groups(index)}
    by_channel = values.transposed(), checked_floats(scale).transposed()
    weight = _grouped(child_of(layer, "weight"), (n, k), *by_channel, _read_offset, sizes)
    return replace(weight, originals=(values, scale, zeros, *([index] if index else [])))


def _size_of_ordered_groups(index: FileTensor) -> int:
    groups = index.read()
    size = max(1, int((groups == 0).sum()))
    if (groups != np.arange(len(groups)) // size).any():
        raise ValueError(f"{index.name}: {ACTIVATION_ORDER}")
    return size


def _grouped(
    name: str,
    shape: Shape,
    values: FileTensor,
    scale: FileTensor,
    read_values: Reader,
    stated_sizes: Collection[int],
) -> Weight:
    """Groups of whole 128-blocks are w4a8's numbers. Any others are read as floats."""
    if scale.shape[:-1] != shape[:-1] or not scale.nbytes:
        raise ValueError(f"{scale.name} is {list(scale.shape)} for a weight of {list(shape)}")
    parts = {"values": values, "scale": scale}
    weight = Weight(name, shape, "w4a8", parts, read_values, (values, scale), "nk")
    if scale.shape[-1] == 1:
        return weight
    size = _group_size(scale, shape[-1], stated_sizes)
    if size % TILE == 0:
        return replace(weight, scale_span=size // TILE)
    read_floats = partial(_read_scaled, read_values, size)
    return replace(weight, format=None, read_values=read_floats, scheme=f"int4 in groups of {size}")


def _group_size(scale: FileTensor, k: int, stated: Collection[int]) -> int:
    """The last group may be short, so the number of groups alone does not tell their size."""
    groups = scale.shape[-1]
    candidates = stated or [1 << (-(-k // groups) - 1).bit_length()]
    fitting = [size for size in candidates if -(-k // size) == groups]
    if len(fitting) != 1:
        sizes = " or ".join(map(str, sorted(stated))) or "a power of two, since none is stated"
        raise ValueError(
            f"{scale.name} has {groups} groups for {k} input channels, which "
            f"{'leaves open' if fitting else 'does not fit'} the group size: {sizes}"
        )
    return fitting[0]


def _read_offset(weight: Weight, rows: range) -> np.ndarray:
    return weight.nibbles(rows) - _ZERO


def _read_signed(weight: Weight, rows: range) -> np.ndarray:
    return (weight.nibbles(rows) ^ _ZERO) - _ZERO


def _read_scaled(read_values: Reader, size: int, weight: Weight, rows: range) -> np.ndarray:
    scales = weight.parts["scale"].read_rows(rows).astype(np.float32, order="C")
    with np.errstate(all="ignore"):  # the slab refuses what is not finite, and names it
        return read_values(weight, rows) * scales.repeat(size, axis=1)[:, : weight.shape[-1]]
