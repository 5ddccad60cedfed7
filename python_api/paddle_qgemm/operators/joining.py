"""Putting packed weights together, with no second rounding."""

from collections.abc import Iterable

import paddle

from .. import formats
from ..formats import QuantizedWeight
from ..formats.checks import check_shape
from ..formats.scales import concatenate
from ..formats.tiling import Shape
from ..formats.weight import check_joinable
from .tensors import as_bytes, to_numpy, to_paddle
from .weight import PackedWeight, download, upload


def join_weights(weights: Iterable[PackedWeight]) -> PackedWeight:
    """Join weights along N, so that one GEMM gives their outputs side by side.

    Args:
        weights: in one format, each [N, K] or each [E, N, K], and alike but for N. In block_fp8,
            every N but the last must be a multiple of 128.
    """
    parts = _checked(weights)
    traits, (*experts, _, k) = formats.get(parts[0].format), parts[0].shape
    shapes = [part.shape for part in parts]
    check_joinable(traits, shapes)
    shape, axis = (*experts, sum(part.shape[-2] for part in parts), k), len(experts)
    check_shape("the joined weight", shape)

    if traits.joins_packed(shapes):
        return _concat(parts, shape, axis)
    joined = QuantizedWeight.join([download(part) for part in parts])
    return upload(joined, parts[0].tensors["data"].place)


def stack_experts(weights: Iterable[PackedWeight]) -> PackedWeight:
    """Stack weights of one format and one shape [N, K] into [E, N, K]."""
    parts = _checked(weights)
    first = parts[0]
    if len(first.shape) != 2 or any(part.shape != first.shape for part in parts):
        raise ValueError(f"weights must all have one shape [N, K]; got {_shapes(parts)}")
    shape = (len(parts), *first.shape)
    check_shape("the stacked weight", shape)
    return _concat(parts, shape, 0)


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


def _concat(parts: list[PackedWeight], shape: Shape, axis: int) -> PackedWeight:
    format, joined = parts[0].format, {}
    for key, spec in formats.get(format).layout(shape).items():
        tensors = [part.tensors[key] for part in parts]
        if len({tensor.dtype for tensor in tensors}) > 1:
            scales = concatenate([to_numpy(tensor) for tensor in tensors], spec, axis)
            joined[key] = to_paddle(scales, tensors[0].place)
        else:  # as bytes, since Paddle lacks FP8 kernels
            raw = paddle.concat([as_bytes(tensor) for tensor in tensors], axis)
            joined[key] = raw.reshape([*spec.shape[:-1], -1]).view(tensors[0].dtype)
    return PackedWeight(format, shape, joined)
