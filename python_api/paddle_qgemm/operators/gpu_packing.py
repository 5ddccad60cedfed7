"""Packs a GPU tensor with the kernels of gpu_kernels/pack/, which give the bytes of `formats/`.

The kernels only say that they refuse a weight. It is then copied to the host, where `formats/`
finds the place and words the error, so that an error does not depend on the device.

A transposed view is read in place. Any other view and float64 are copied first, and unsigned
integers are left to the host.
"""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..formats import Format, QuantizedWeight
from ..formats.checks import FLOAT_NAMES, check_shape, finite_rows
from ..formats.scales import narrowest
from ..formats.sparse_fp8 import check_pruning
from ..formats.tiling import Shape, row_chunks
from . import devices, native
from .arguments import contiguous, transposed
from .tensors import dtype_name, to_numpy, to_paddle
from .weight import PackedWeight

_DTYPE_OF_VALUES = {"e4m3": "float8_e4m3fn", "int4": "int8", "int8": "int8", "e2m1": "uint8"}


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

    dtypes = format.layout(shape)["scale"].dtypes
    is_float16 = weight.dtype == paddle.float16 and "float16" in dtypes
    dtype = "float16" if is_float16 else dtypes[0]
    if packed := _run(weight, shape, format, dtype, mask=kept, prune=prune is not None):
        if is_float16:  # those of a small weight may happen to fit the dtype that comes first
            scale = packed.tensors["scale"]
            packed.tensors["scale"] = to_paddle(
                narrowest(to_numpy(scale).astype(np.float32), dtypes), scale.place
            )
        return packed
    array = to_numpy(weight)
    if format.sparse:
        format.quantize(array, prune=prune, mask=None if mask is None else to_numpy(mask))
    for rows in row_chunks(shape):
        finite_rows(array, rows)
    raise RuntimeError("the GPU refused a weight that the CPU accepts: pass weight.cpu()")


def pack_values(values: Tensor, outline: QuantizedWeight) -> PackedWeight | None:
    """Returns None if the weight is wrong or does not fit, both of which are left to NumPy."""
    format, shape = outline.format, outline.shape
    dtype = narrowest(outline.scales, format.layout(shape)["scale"].dtypes).dtype.name
    given = (to_paddle(np.ascontiguousarray(array), values.place) for array in outline.arrays[1:])
    return _run(values, shape, format, dtype, *given)


def _is_mask_of(mask: Tensor, weight: Tensor) -> bool:
    return (mask.dtype, mask.shape, mask.place) == (paddle.bool, weight.shape, weight.place)


def _run(
    weight: Tensor,
    shape: Shape,
    format: Format,
    scale_dtype: str,
    scales: Tensor | None = None,
    zeros_or_global_scales: Tensor | None = None,
    mask: Tensor | None = None,
    prune: bool = False,
) -> PackedWeight | None:
    """Returns None if the kernels refuse. Reading that flag waits for the GPU."""
    stored, is_transposed = _as_stored(weight.detach())
    if stored.dtype == paddle.float64:
        stored = stored.astype(paddle.float32)
    mask, mask_is_transposed = (None, False) if mask is None else _as_stored(mask)
    attributes = format.name, is_transposed, mask_is_transposed, prune, scale_dtype
    inputs = stored, scales, zeros_or_global_scales, mask
    data, meta, scale, refused = native.run("qgemm_pack", *inputs, *attributes)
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
