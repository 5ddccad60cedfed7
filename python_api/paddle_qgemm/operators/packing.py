"""From floating-point or quantized values to a `PackedWeight` on the current device."""

import warnings
from typing import Any

import numpy as np
import paddle

from .. import formats
from ..formats import QuantizedWeight, e2m1, e4m3, nvfp4
from ..formats.checks import FLOAT_DTYPES, check_array, check_range, check_scales, check_shape
from ..formats.tiling import ALIGNMENT, ArraySpec, Shape
from ..formats.traits import PER_CHANNEL
from ..formats.weight import per_channel
from . import gpu_packing
from .arguments import integer
from .devices import current_place
from .tensors import dtype_name, to_numpy, to_paddle
from .weight import PackedWeight


def pack_weight(
    weight: np.ndarray | paddle.Tensor,
    format: str,
    *,
    prune: str | None = None,
    mask: np.ndarray | paddle.Tensor | None = None,
) -> PackedWeight:
    """Quantize and pack a weight. A GPU tensor is packed on its GPU, to the same bytes.

    Args:
        weight: floating point, [N, K] or [E, N, K]. That of a `paddle.nn.Linear` is [K, N].
        format: its name, such as "fp8" or "w4a16".
        prune: for sparse_fp8, "magnitude" keeps the two largest of every four along K.
        mask: for sparse_fp8, true where a weight is kept. With neither `prune` nor `mask`, the
            weight must be 2:4 sparse already.
    """
    traits = formats.get(format)
    if not traits.sparse and (prune is not None or mask is not None):
        sparse = " or ".join(map(repr, formats.SPARSE_NAMES))
        raise ValueError(f"prune and mask go with format {sparse} only; got {format!r}")
    if gpu_packing.takes_weight(weight, traits):
        return gpu_packing.pack_weight(weight, traits, prune, mask)
    options: dict[str, Any] = {}
    if traits.sparse:
        options = {"prune": prune, "mask": None if mask is None else to_numpy(mask)}
    return upload(QuantizedWeight.quantize(traits, to_numpy(weight), **options))


def pack_quantized(
    values: np.ndarray | paddle.Tensor,
    scales: np.ndarray | paddle.Tensor | float,
    format: str,
    *,
    zero_points: np.ndarray | paddle.Tensor | None = None,
    group_size: int | None = None,
    global_scale: np.ndarray | paddle.Tensor | float | None = None,
) -> PackedWeight:
    """Pack values that are quantized already, with no second rounding.

    A contiguous fp8 or block_fp8 tensor on the current device, whose K is a multiple of 16, is
    shared and not copied; so are its float32 scales. In mxfp4, a group whose scale is under
    2 ** -14 of its channel's largest is rounded, with a warning.

    Args:
        values: [N, K] or [E, N, K]; FP8 (with its zeros, for sparse_fp8), or signed integers as
            int8. Formats with zero points also take unsigned ones as uint8. For mxfp4 and nvfp4,
            bytes [..., K / 2] or [..., groups, bytes of a group] with even k in the low nibble, or
            [..., K] in ml_dtypes.float4_e2m1fn.
        scales: per expert, [N], [N, 1] or one value for sparse_fp8 and fp8;
            [ceil(N / 128), ceil(K / 128)] for block_fp8; otherwise [N, ceil(K / group_size)].
            Those of mxfp4 are E8M0 bytes or powers of two, and those of nvfp4 are e4m3 numbers.
        format: its name, such as "fp8" or "w4a16".
        zero_points: integers beside the scales; a weight is (value - zero point) * scale. Without
            them the values are symmetric: about 0 as int8, and about 8 or 128 as uint8.
        group_size: how many weights along K share a scale, if a multiple of the format's own.
            Scales of whole channels, [N] or [N, 1], need none.
        global_scale: for nvfp4, what multiplies the scales: one in all, [E], or one a channel.
    """
    traits = formats.get(format)
    for name, value, is_taken in (
        ("zero_points", zero_points, traits.zero_points),
        ("group_size", group_size, traits.weight_only),
        ("global_scale", global_scale, traits.global_scale),
    ):
        if value is not None and not is_taken:
            raise ValueError(f"{name} does not go with the format {format!r}")
    if group_size is not None and (group_size := integer("group_size", group_size)) < 1:
        raise ValueError(f"group_size must be positive; got {group_size}")
    if traits.zero_points:
        return _pack_integers(values, scales, zero_points, group_size, traits)
    if traits.global_scale:
        return _pack_nvfp4(values, scales, global_scale, group_size, traits)
    if traits.value_type == "e2m1":
        return _pack_microscaled(values, scales, traits)
    shape = tuple(values.shape if isinstance(values, paddle.Tensor) else np.shape(values))
    check_shape("values", shape)
    scale_shape = traits.scale_shape(shape)
    is_packed = traits.row_major and shape[-1] % ALIGNMENT == 0
    if not (is_packed and _is_usable(values, paddle.float8_e4m3fn, shape)):
        host_scales = _host_scales(scales, scale_shape, traits)
        if host_scales.shape == scale_shape and gpu_packing.takes_values(values, traits):
            return gpu_packing.pack_values(values, host_scales, traits)
        return upload(QuantizedWeight(traits, to_numpy(values), host_scales))

    if not _is_usable(scales, paddle.float32, scale_shape):
        host_scales = _host_scales(scales, scale_shape, traits)
        check_scales(host_scales, scale_shape)
        scales = to_paddle(host_scales)
    return PackedWeight(format, shape, {"data": values, "scale": scales})


def _pack_microscaled(values: Any, scales: Any, format: formats.Format) -> PackedWeight:
    scales = to_numpy(scales)
    if scales.dtype.name in ("uint8", "float8_e8m0fnu"):
        scales = e2m1.from_e8m0(scales)
    elif scales.dtype not in FLOAT_DTYPES:
        raise TypeError(f"scales must be uint8 (E8M0) or floating point; got {scales.dtype}")
    scales = scales.astype(np.float32, copy=False)

    values = _fp4_values(values, scales, 16)
    if _is_pairs(values):
        on_gpu = gpu_packing.takes_values(values, format)
        if on_gpu and (packed := gpu_packing.pack_nibbles(values, scales, format)):
            return packed
        values = e2m1.from_nibbles(to_numpy(values))
    weight, rounded = QuantizedWeight(format, values, scales).fit()
    if rounded:
        warnings.warn(
            f"{rounded} of {scales.size} groups lie below the 15 exponents that {format.name} "
            "holds in a channel, and were rounded",
            stacklevel=3,
        )
    return upload(weight)


def _pack_nvfp4(
    values: Any, scales: Any, global_scale: Any, group: int | None, format: formats.Format
) -> PackedWeight:
    if global_scale is None:
        raise ValueError(f"{format.name} needs global_scale; pass 1.0 if the scales say it all")
    scales = to_numpy(scales)
    if scales.dtype in (np.uint8, e4m3.DTYPE):
        scales = e4m3.decode(scales)
    scales = _floats("scales", scales)
    values = _fp4_values(values, scales, (group or nvfp4.GROUP) // 2)
    values = e2m1.from_nibbles(to_numpy(values)) if _is_pairs(values) else values
    global_scales = _floats("global_scale", global_scale)
    return upload(QuantizedWeight.of(format, values, scales, None, global_scales, group))


def _fp4_values(values: Any, scales: np.ndarray, group_bytes: int) -> Any:
    """Return pairs [..., K / 2], which may be a tensor, or values [..., K]."""
    values = values if isinstance(values, paddle.Tensor) else np.asarray(values)
    if _is_pairs(values):
        if scales.ndim > 1 and tuple(values.shape) == (*scales.shape, group_bytes):  # as in gpt-oss
            values = values.reshape([*scales.shape[:-1], group_bytes * scales.shape[-1]])
    elif dtype_name(values.dtype) != e2m1.DTYPE.name:
        raise TypeError(
            f"values must be uint8 or int8, two in each, or {e2m1.DTYPE}; "
            f"got {dtype_name(values.dtype)}"
        )
    check_shape("values", tuple(values.shape))
    return values


def _is_pairs(values: Any) -> bool:
    return dtype_name(values.dtype) in ("uint8", "int8")


def _pack_integers(
    values: Any, scales: Any, zeros: Any, group: int | None, format: formats.Format
) -> PackedWeight:
    values, scales = to_numpy(values), _floats("scales", scales)
    check_shape("values", values.shape)
    if values.dtype not in (np.int8, np.uint8):
        raise TypeError(f"values must be int8 or uint8, one in each byte; got {values.dtype}")
    offset = 1 << format.bits - 1 if values.dtype == np.uint8 else 0
    if zeros is not None:
        zeros = _signed("zero_points", to_numpy(zeros), offset, format.bits)
        check_array("zero_points", zeros, ArraySpec(scales.shape, ("int8",)))
    channels = values.shape[:-1]
    if group is None and scales.shape in (channels, (*channels, 1)):
        group, scales = values.shape[-1], scales.reshape(*channels, 1)
        zeros = None if zeros is None else zeros.reshape(scales.shape)
    values = _signed("values", values, offset, format.bits)
    return upload(QuantizedWeight.of(format, values, scales, zeros, group=group))


def _signed(name: str, array: np.ndarray, offset: int, bits: int) -> np.ndarray:
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers; got {array.dtype}")
    check_range(name, array, offset - (1 << bits - 1), offset + (1 << bits - 1) - 1)
    return (array.astype(np.uint8, copy=False) - np.uint8(offset)).view(np.int8)


def upload(weight: QuantizedWeight, place: Any = None) -> PackedWeight:
    """Pack a weight onto `place`, by default the current device."""
    tensors = {key: to_paddle(array, place) for key, array in weight.pack().items()}
    return PackedWeight(weight.format.name, weight.shape, tensors)


def download(weight: PackedWeight) -> QuantizedWeight:
    arrays = {key: to_numpy(tensor) for key, tensor in weight.tensors.items()}
    return QuantizedWeight.unpack(weight.format, arrays, weight.shape)


def _is_usable(tensor: Any, dtype: paddle.dtype, shape: Shape) -> bool:
    return (
        isinstance(tensor, paddle.Tensor)
        and (tensor.dtype, tuple(tensor.shape)) == (dtype, shape)
        and tensor.is_contiguous()
        and tensor.place == current_place()
    )


def _host_scales(scales: Any, shape: Shape, format: formats.Format) -> np.ndarray:
    """Return float32 scales, with a per-tensor or per-expert one spread over its channels."""
    array = _floats("scales", scales)
    return per_channel(array, shape) if format.scale_block == PER_CHANNEL else array


def _floats(name: str, value: Any) -> np.ndarray:
    array = to_numpy(value)
    if array.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be floating point; got {array.dtype}")
    return array.astype(np.float32)
