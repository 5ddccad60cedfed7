"""Putting packed weights together, with no second rounding."""

from collections.abc import Iterable

import numpy as np
import paddle

from .. import formats
from ..formats.checks import check_shape
from ..formats.tiling import TILE
from .packing import pack_arrays
from .tensors import to_numpy
from .weight import PackedWeight


def join_weights(weights: Iterable[PackedWeight]) -> PackedWeight:
    """Join weights along N, so that one GEMM gives their outputs side by side.

    Args:
        weights: in one format, each [N, K] or each [E, N, K], and alike but for N. In block_fp8,
            every N but the last must be a multiple of 128.
    """
    parts = _checked(weights)
    traits, (*experts, _, k) = formats.get(parts[0].format), parts[0].shape
    if any((*part.shape[:-2], part.shape[-1]) != (*experts, k) for part in parts):
        raise ValueError(f"weights may differ in N alone; got {_shapes(parts)}")
    shape, axis = (*experts, sum(part.shape[-2] for part in parts), k), len(experts)
    check_shape("the joined weight", shape)
    if any(part.shape[-2] % traits.scale_block.rows for part in parts[:-1]):
        raise ValueError(
            f"{traits.scale_block.rows} channels share a scale in {traits.name}, so every N but "
            f"the last must be a multiple of that; got {_shapes(parts)}. "
            "Join the weights before they are quantized"
        )

    if traits.row_major or not any(part.shape[-2] % TILE for part in parts[:-1]):
        keys = parts[0].tensors
        tensors = {key: _concat([part.tensors[key] for part in parts], axis) for key in keys}
        return PackedWeight(traits.name, shape, tensors)
    # A tile interleaves its 128 channels, so one that two weights share is built anew.
    unpacked = [
        traits.unpack({key: to_numpy(tensor) for key, tensor in part.tensors.items()}, part.shape)
        for part in parts
    ]
    values, scales = (np.concatenate(arrays, axis) for arrays in zip(*unpacked, strict=True))
    return pack_arrays(values, scales, traits.name, parts[0].tensors["data"].place)


def stack_experts(weights: Iterable[PackedWeight]) -> PackedWeight:
    """Stack weights of one format and one shape [N, K] into [E, N, K]."""
    parts = _checked(weights)
    first = parts[0]
    if len(first.shape) != 2 or any(part.shape != first.shape for part in parts):
        raise ValueError(f"weights must all have one shape [N, K]; got {_shapes(parts)}")
    shape = (len(parts), *first.shape)
    check_shape("the stacked weight", shape)
    tensors = {
        key: _concat([part.tensors[key] for part in parts], 0, [len(parts), *tensor.shape[:-1]])
        for key, tensor in first.tensors.items()
    }
    return PackedWeight(first.format, shape, tensors)


def _checked(weights: Iterable[PackedWeight]) -> list[PackedWeight]:
    if not isinstance(weights, Iterable):
        raise TypeError(f"weights must be a list of PackedWeight; got {type(weights).__name__}")
    parts = list(weights)
    if not parts:
        raise ValueError("weights must hold at least one weight")
    for part in parts:
        if not isinstance(part, PackedWeight):
            raise TypeError(f"each of weights must be a PackedWeight; got {type(part).__name__}")
    if len(names := {part.format for part in parts}) > 1:
        raise ValueError(f"weights must have one format; got {' and '.join(sorted(names))}")
    if len(places := {str(part.tensors["data"].place) for part in parts}) > 1:
        raise ValueError(f"weights must be on one device; got {' and '.join(sorted(places))}")
    return parts


def _shapes(parts: list[PackedWeight]) -> str:
    return ", ".join(dict.fromkeys(str(list(part.shape)) for part in parts))


def _concat(
    tensors: list[paddle.Tensor], axis: int, rows: list[int] | None = None
) -> paddle.Tensor:
    """Concatenate as bytes, as Paddle lacks FP8 kernels. `rows` gives all axes but the last."""
    if len({tensor.dtype for tensor in tensors}) > 1:  # w4a8's scales: float32 holds either kind
        tensors = [tensor.astype("float32") for tensor in tensors]
    joined = paddle.concat([tensor.view(paddle.uint8) for tensor in tensors], axis)
    return (joined if rows is None else joined.reshape([*rows, -1])).view(tensors[0].dtype)
