"""Putting packed weights together, with no second rounding."""

from collections.abc import Iterable

import paddle

from .. import formats
from ..formats import QuantizedWeight
from ..formats.checks import check_shape
from ..formats.weight import check_joinable
from .packing import download, upload
from .tensors import as_bytes
from .weight import PackedWeight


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
        keys = parts[0].tensors
        tensors = {key: _concat([part.tensors[key] for part in parts], axis) for key in keys}
        return PackedWeight(traits.name, shape, tensors)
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
    joined = paddle.concat([as_bytes(tensor) for tensor in tensors], axis)
    return (joined if rows is None else joined.reshape([*rows, -1])).view(tensors[0].dtype)
