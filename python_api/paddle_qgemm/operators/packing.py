"""From floating-point or quantized values to a `PackedWeight` on the current device."""

import warnings
from typing import Any

import numpy as np
import paddle

from .. import formats
from ..formats import QuantizedWeight, e2m1
from ..formats.checks import FLOAT_DTYPES, check_scales, check_shape
from ..formats.tiling import ALIGNMENT, Shape
from ..formats.traits import PER_CHANNEL
from ..formats.weight import per_channel
from . import gpu_packing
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
        format: "sparse_fp8", "fp8", "block_fp8", "w4a8" or "mxfp4".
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
    values: np.ndarray | paddle.Tensor, scales: np.ndarray | paddle.Tensor | float, format: str
) -> PackedWeight:
    """Pack values that are quantized already, with no second rounding.

    A contiguous fp8 or block_fp8 tensor on the current device, whose K is a multiple of 16, is
    shared and not copied; so are its float32 scales. In mxfp4, a group whose scale is under
    2 ** -14 of its channel's largest is rounded, with a warning.

    Args:
        values: [N, K] or [E, N, K]; FP8 (with its zeros, for sparse_fp8), or int8 from -8 to 7.
            For mxfp4, bytes [..., K / 2] or [..., K / 32, 16] with even k in the low nibble, or
            [..., K] in ml_dtypes.float4_e2m1fn.
        scales: per expert, [N], [N, 1] or one value for sparse_fp8 and fp8;
            [ceil(N / 128), ceil(K / 128)] for block_fp8; [N, ceil(K / 128)] for w4a8;
            [N, ceil(K / 32)] for mxfp4, as E8M0 bytes or as powers of two.
        format: "sparse_fp8", "fp8", "block_fp8", "w4a8" or "mxfp4".
    """
    traits = formats.get(format)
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

    values = values if isinstance(values, paddle.Tensor) else np.asarray(values)
    if dtype_name(values.dtype) in ("uint8", "int8"):
        if scales.ndim > 1 and tuple(values.shape) == (*scales.shape, 16):  # as in gpt-oss
            values = values.reshape([*scales.shape[:-1], 16 * scales.shape[-1]])
        check_shape("values", tuple(values.shape))
        on_gpu = gpu_packing.takes_values(values, format)
        if on_gpu and (packed := gpu_packing.pack_nibbles(values, scales, format)):
            return packed
        values = e2m1.from_nibbles(to_numpy(values))
    elif dtype_name(values.dtype) != e2m1.DTYPE.name:
        raise TypeError(
            f"values must be uint8 or int8, two in each, or {e2m1.DTYPE}; "
            f"got {dtype_name(values.dtype)}"
        )
    weight, rounded = QuantizedWeight(format, values, scales).fit()
    if rounded:
        warnings.warn(
            f"{rounded} of {scales.size} groups lie below the 15 exponents that {format.name} "
            "holds in a channel, and were rounded",
            stacklevel=3,
        )
    return upload(weight)


def pack_arrays(
    values: np.ndarray, scales: np.ndarray, format: str, place: Any = None
) -> PackedWeight:
    """Pack what a format's `quantize` returns onto `place`, by default the current device."""
    return upload(QuantizedWeight.of(format, values, scales), place)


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
    array = to_numpy(scales)
    if array.dtype not in FLOAT_DTYPES:
        raise TypeError(f"scales must be floating point; got {array.dtype}")
    array = array.astype(np.float32)
    return per_channel(array, shape) if format.scale_block == PER_CHANNEL else array
