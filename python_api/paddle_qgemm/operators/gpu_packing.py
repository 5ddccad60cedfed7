"""Packs a GPU tensor with the kernels of gpu_kernels/pack/, which give the bytes of `formats/`.

The kernels only say that they refuse a weight. It is then copied to the host, where `formats/`
finds the place and words the error, so that an error does not depend on the device.
"""

from typing import Any, NoReturn

import numpy as np
import paddle
from paddle import Tensor

from ..formats import Format
from ..formats.checks import FLOAT_NAMES, check_shape, finite_rows
from ..formats.scales import fits
from ..formats.sparse_fp8 import check_pruning
from ..formats.tiling import Shape, row_chunks
from . import devices, native
from .arguments import contiguous, transposed
from .tensors import dtype_name, to_numpy, to_paddle
from .weight import PackedWeight

_DTYPE_OF_VALUES = {"e4m3": "float8_e4m3fn", "int4": "int8", "e2m1": "uint8"}


def takes_weight(weight: Any, format: Format) -> bool:
    return _takes(weight, format) and dtype_name(weight.dtype) in FLOAT_NAMES and _runs(weight)


def takes_values(values: Any, format: Format) -> bool:
    return (
        _takes(values, format)
        and dtype_name(values.dtype) == _DTYPE_OF_VALUES[format.value_type]
        and _runs(values)
    )


def _takes(tensor: Any, format: Format) -> bool:
    return (
        format.packs_on_gpu
        and isinstance(tensor, Tensor)
        and tensor.is_dense()
        and (tensor.place.is_gpu_place() or tensor.place.is_custom_place())
        and paddle.in_dynamic_mode()
    )


def _runs(tensor: Tensor) -> bool:
    """NumPy still packs on a GPU that is no Hopper, and in a build that has no kernels."""
    return devices.obstacle(tensor.place) is None


def pack_weight(weight: Any, format: Format, prune: str | None, mask: Any) -> PackedWeight:
    shape = tuple(weight.shape)
    check_shape("weight", shape)
    if prune is None and _takes(mask, format) and _is_mask_of(mask, weight):
        kept = mask
    else:
        mask = None if mask is None else to_numpy(mask)
        check_pruning(prune, mask, shape)
        kept = None if mask is None else to_paddle(mask != 0, weight.place)

    bf16_scales = "bfloat16" in format.layout(shape)["scale"].dtypes
    if packed := _run(weight, shape, format, None, kept, prune is not None, bf16_scales):
        return packed
    array = to_numpy(weight)
    if format.sparse:
        format.quantize(array, prune=prune, mask=None if mask is None else to_numpy(mask))
    for rows in row_chunks(shape):
        finite_rows(array, rows)
    _disagree()


def pack_values(values: Any, scales: np.ndarray, format: Format) -> PackedWeight:
    """`scales` are float32, and of the format's shape."""
    shape, on_device = tuple(values.shape), to_paddle(scales, values.place)
    bf16_scales = "bfloat16" in format.layout(shape)["scale"].dtypes and fits(scales, "bfloat16")
    if packed := _run(values, shape, format, on_device, None, False, bf16_scales):
        return packed
    format.pack(to_numpy(values), scales)
    _disagree()


def pack_nibbles(pairs: Any, scales: np.ndarray, format: Format) -> PackedWeight | None:
    """Returns None if the scales are wrong or do not fit, both of which are left to NumPy."""
    shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
    check_shape("values", shape)
    if scales.shape != format.scale_shape(shape):
        return None
    return _run(pairs, shape, format, to_paddle(scales, pairs.place), None, False, False)


def _is_mask_of(mask: Tensor, weight: Tensor) -> bool:
    return (mask.dtype, mask.shape, mask.place) == (paddle.bool, weight.shape, weight.place)


def _disagree() -> NoReturn:
    raise RuntimeError("the GPU refused a weight that the CPU accepts: pass weight.cpu()")


def _run(
    weight: Tensor,
    shape: Shape,
    format: Format,
    scales: Tensor | None,
    mask: Tensor | None,
    prune: bool,
    bf16_scales: bool,
) -> PackedWeight | None:
    """Returns None if the kernels refuse. Reading that flag waits for the GPU."""
    stored, is_transposed = _as_stored(weight.detach())
    if stored.dtype == paddle.float64:
        stored = stored.astype(paddle.float32)
    mask, mask_is_transposed = (None, False) if mask is None else _as_stored(mask)
    attributes = format.name, is_transposed, mask_is_transposed, prune, bf16_scales
    data, meta, scale, refused = native.run("qgemm_pack", stored, scales, mask, *attributes)
    if refused.numpy().any():
        return None

    place = devices.current_place()
    made = {"data": data, "meta": meta, "scale": scale}
    tensors = {key: made[key] for key in format.layout(shape)}
    if weight.place != place:
        tensors = {key: tensor._copy_to(place, True) for key, tensor in tensors.items()}
    return PackedWeight(format.name, shape, tensors)


def _as_stored(tensor: Tensor) -> tuple[Tensor, bool]:
    """A contiguous tensor, and whether it is [..., K, N]. A transposed view needs no copy."""
    if tensor.is_contiguous():
        return tensor, False
    if (stored := transposed(tensor)).is_contiguous():
        return stored, True
    try:
        return contiguous("weight", tensor), False
    except ValueError:  # a plug-in device, which cannot make such a copy itself
        return to_paddle(np.ascontiguousarray(to_numpy(tensor)), tensor.place), False
