"""The forms in which `pack_quantized` takes values and scales.

The values are left where they are, since a GPU may pack them. All else comes to the host.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..formats import Format, QuantizedWeight, e2m1, e4m3
from ..formats.checks import FLOAT_DTYPES, check_array, check_range, check_shape
from ..formats.tiling import ArraySpec, Shape
from ..formats.traits import PER_CHANNEL
from ..formats.weight import per_channel
from .arguments import integer
from .tensors import dtype_name, to_numpy


class QuantizedInput(NamedTuple):
    values: Any  # an array or a tensor, as it was given
    outline: QuantizedWeight  # the weight, with zeros in place of its values

    def on_host(self) -> QuantizedWeight:
        values, format = to_numpy(self.values), self.outline.format
        if format.value_type == "e2m1" and _is_bytes(values):
            values = e2m1.from_nibbles(values)
        elif format.zero_points and values.dtype == np.uint8:
            values = _signed("values", values, format.bits, is_unsigned=True)
        return replace(self.outline, values=values)


def read(
    format: Format, values: Any, scales: Any, zeros: Any, group: Any, global_scale: Any
) -> QuantizedInput:
    _check_options(format, zeros, group, global_scale)
    values = values if isinstance(values, paddle.Tensor) else np.asarray(values)
    scales = _scales(format, to_numpy(scales))
    if format.value_type == "e2m1":
        values, shape = _fp4(values, scales, group or format.group_size)
    else:
        shape = tuple(values.shape)
    check_shape("values", shape)
    channels = shape[:-1]

    if format.scale_block == PER_CHANNEL:
        scales = per_channel(scales, channels)
    if format.zero_points:
        if not _is_bytes(values):
            got = dtype_name(values.dtype)
            raise TypeError(f"values must be int8 or uint8, one in each byte; got {got}")
        if zeros is not None:
            is_unsigned = dtype_name(values.dtype) == "uint8"
            zeros = _signed("zero_points", to_numpy(zeros), format.bits, is_unsigned)
            check_array("zero_points", zeros, ArraySpec(scales.shape, ("int8",)))
        if group is None and scales.shape in (channels, (*channels, 1)):
            group, scales = shape[-1], scales.reshape(*channels, 1)
            zeros = None if zeros is None else zeros.reshape(scales.shape)
    if global_scale is not None:
        global_scale = _floats("global_scale", to_numpy(global_scale))
    blank = np.broadcast_to(np.int8(0), shape)
    return QuantizedInput(
        values, QuantizedWeight.of(format, blank, scales, zeros, global_scale, group)
    )


def _check_options(format: Format, zeros: Any, group: Any, global_scale: Any) -> None:
    for name, value, is_taken in (
        ("zero_points", zeros, format.zero_points),
        ("group_size", group, format.weight_only),
        ("global_scale", global_scale, format.global_scale),
    ):
        if value is not None and not is_taken:
            raise ValueError(f"{name} does not go with the format {format.name!r}")
    if group is not None and integer("group_size", group) < 1:
        raise ValueError(f"group_size must be positive; got {group}")
    if format.global_scale and global_scale is None:
        raise ValueError(f"{format.name} needs global_scale; pass 1.0 if the scales say it all")


def _scales(format: Format, scales: np.ndarray) -> np.ndarray:
    if format.value_type != "e2m1" or scales.dtype in FLOAT_DTYPES:
        return _floats("scales", scales)
    if format.global_scale and scales.dtype in (np.uint8, e4m3.DTYPE):
        return e4m3.decode(scales)
    if not format.global_scale and scales.dtype.name in ("uint8", "float8_e8m0fnu"):
        return e2m1.from_e8m0(scales)
    kind = "e4m3" if format.global_scale else "E8M0"
    raise TypeError(f"scales must be uint8 ({kind}) or floating point; got {scales.dtype}")


def _floats(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be floating point; got {array.dtype}")
    return array.astype(np.float32, copy=False)


def _fp4(values: Any, scales: np.ndarray, group: Any) -> tuple[Any, Shape]:
    """Return pairs [..., K / 2] or values [..., K], and the weight's shape."""
    if dtype_name(values.dtype) == e2m1.DTYPE.name:
        return values, values.shape
    if not _is_bytes(values):
        raise TypeError(
            f"values must be uint8 or int8, two in each, or {e2m1.DTYPE}; "
            f"got {dtype_name(values.dtype)}"
        )
    if scales.ndim > 1 and tuple(values.shape) == (*scales.shape, group // 2):  # as in gpt-oss
        values = values.reshape([*scales.shape[:-1], group // 2 * scales.shape[-1]])
    check_shape("values", tuple(values.shape))
    return values, (*values.shape[:-1], 2 * values.shape[-1])


def _is_bytes(values: Any) -> bool:
    return dtype_name(values.dtype) in ("uint8", "int8")


def _signed(name: str, array: np.ndarray, bits: int, is_unsigned: bool) -> np.ndarray:
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers; got {array.dtype}")
    half = 1 << bits - 1
    offset = half if is_unsigned else 0
    check_range(name, array, offset - half, offset + half - 1)
    return (array.astype(np.uint8, copy=False) - np.uint8(offset)).view(np.int8)
