"""From floating-point or quantized values to a `PackedWeight` on the current device."""

import warnings
from typing import Any, TypeGuard

import numpy as np
import paddle

from .. import formats
from ..formats import QuantizedWeight
from ..formats.checks import check_shape
from ..formats.tiling import ALIGNMENT
from . import gpu_packing, quantized_input
from .devices import current_place
from .tensors import to_numpy, to_paddle
from .weight import PackedWeight, upload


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
    is_packed = (
        traits.row_major
        and _is_usable(values, paddle.float8_e4m3fn)
        and values.ndim > 1
        and values.shape[-1] % ALIGNMENT == 0
    )
    options = zero_points, group_size, global_scale
    if is_packed and all(option is None for option in options):
        shape = tuple(values.shape)
        check_shape("values", shape)
        if not (
            _is_usable(scales, paddle.float32) and tuple(scales.shape) == traits.scale_shape(shape)
        ):
            scales = to_paddle(
                quantized_input.read(traits, values, scales, *options).outline.scales
            )
        return PackedWeight(format, shape, {"data": values, "scale": scales})
    given = quantized_input.read(traits, values, scales, *options)
    if gpu_packing.takes_values(given.values, traits) and (
        packed := gpu_packing.pack_values(*given)
    ):
        return packed
    weight, rounded = given.on_host().fit()
    if rounded:
        warnings.warn(
            f"{rounded} of {weight.scales.size} groups lie below the 15 exponents that {format} "
            "holds in a channel, and were rounded",
            stacklevel=2,
        )
    return upload(weight)


def _is_usable(tensor: Any, dtype: paddle.dtype) -> TypeGuard[paddle.Tensor]:
    return (
        isinstance(tensor, paddle.Tensor)
        and tensor.dtype == dtype
        and tensor.is_contiguous()
        and tensor.place == current_place()
    )
