"""FastDeploy's stored weights, `quant_weight` and `weight_scale`: wint4, wint8 and block FP8."""

from dataclasses import replace

import numpy as np

from ...formats import e4m3
from ...formats.checks import FLOAT_NAMES
from ...storage.files import FileTensor
from ...storage.names import child_of, split_expert
from ..quantization import Quantization
from ..settings import FASTDEPLOY, WAY_OUT
from ..weight import Tensors, Weight
from . import floats
from .integers import integer_weight, unpack
from .scales import Unreadable, describe, scale_of

_RUN = 64  # how many of a channel's weights lie together
_INTEGERS = {"wint4", "wint8", "weight_only", "wint2", "w4w2"}  # the last two have such layers too
_BLOCK_FP8 = "block_wise_fp8"
_FOR_EXPERTS = {"w4a8", "w4afp8"}
# Files for Gaudi have the type tensor_wise_fp8 and no rotation, but nothing in them says so.
_TENSOR_FP8 = "tensor_wise_fp8"


def recognise(layer: str, tensors: Tensors, quantization: Quantization) -> Weight:
    name, values = child_of(layer, "weight"), tensors[child_of(layer, "quant_weight")]
    types = _types(name, quantization)
    if child_of(layer, "code_scale") in tensors:
        raise Unreadable(f"{name} has FastDeploy's 2 bits, which need a code book; {WAY_OUT}")
    scale = scale_of(name, tensors)
    is_bytes = values.dtype.itemsize == 1 and len(values.shape) == 2
    # Its FP8 may be stored as integers, which older releases of Paddle could save.
    if is_bytes and (values.dtype == e4m3.DTYPE or types == {_BLOCK_FP8}):
        fp8 = replace(values, dtype=e4m3.DTYPE)
        weight = floats.dense(name, fp8, tensors, quantization.of(layer))
        if not types and weight.format != "block_fp8":
            raise _rotated(name, _TENSOR_FP8)
        return replace(weight, layout="kn", originals=(values, *weight.originals[1:]))
    if types - _INTEGERS or (not types and child_of(layer, "activation_scale") in tensors):
        kind = " or ".join(sorted(types)) or "with integer activations"
        raise Unreadable(f"{values.name} is FastDeploy's {kind}, which has no reader; {WAY_OUT}")

    n = scale.shape[0] if len(scale.shape) == 1 else 0
    bits = {n: 8, n / 2: 4}.get(values.shape[0]) if is_bytes else None
    if not bits or values.dtype != np.int8 or values.shape[1] % _RUN or n % (16 // bits):
        raise Unreadable(
            f"{describe(values)} and {describe(scale)}, which is neither FastDeploy's wint4 nor "
            "its wint8"
        )
    k, channels = values.shape[1], 16 // bits
    parts = {
        "codes": replace(values, shape=(n // channels, 2 * k)),
        "scale": replace(scale, shape=(n, 1)),
    }
    stated = quantization.of(layer)
    weight = integer_weight(name, (n, k), parts, (values, scale), stated, bits, _interleaved)
    # It stands for a matrix that lay as the model's unquantized ones do.
    return replace(weight.transposed(), layout="kn")


def check_unrotated(name: str, values: FileTensor, quantization: Quantization) -> None:
    """Weights in floating point are still to be rotated, except for W4A8."""
    rotated = {"w4a8"} if values.dtype.name in FLOAT_NAMES else {*_FOR_EXPERTS, _TENSOR_FP8}
    if types := _types(name, quantization) & rotated:
        raise _rotated(name, min(types))


def _types(name: str, quantization: Quantization) -> set[str]:
    """Return the types that the config gives to layers of this kind."""
    if quantization.method != FASTDEPLOY:
        return set()
    fields, is_expert = quantization.fields, split_expert(name) is not None
    keys = ("moe_quant_type", "image_moe_quant_type") if is_expert else ("dense_quant_type",)
    types = {str(fields[key]) for key in keys if fields.get(key)}
    others = {"mix_quant"} if is_expert else {"mix_quant", *_FOR_EXPERTS}
    return types or {str(fields["quantization"])} - others


def _rotated(name: str, type: str) -> Unreadable:
    return Unreadable(
        f"{name} is in FastDeploy's {type}, which rotates layers' inputs by a Hadamard matrix "
        f"while the model runs; {WAY_OUT}"
    )


def _interleaved(weight: Weight, bits: int, rows: range) -> np.ndarray:
    """Undo Paddle's `weight_quantize`, which arranges weights for the tensor cores of sm80 and up.

    Two or four channels take turns, in runs of 64. Within each 16 weights of a run (32 in four
    bits), the order is that in which a warp's threads hold them.
    """
    channels, k = 16 // bits, weight.shape[1]
    stored = weight.parts["codes"].read_rows(range(rows.start // channels, rows.stop // channels))
    runs = unpack(stored, bits, channels * k).reshape(len(stored), k // _RUN, channels, _RUN)
    within = np.arange(_RUN)
    if bits == 8:
        places = within // 16 * 16 + within % 8 * 2 + within % 16 // 8
    else:
        places = within // 32 * 32 + within % 8 // 2 * 8 + within % 2 * 4 + within % 32 // 8
    return runs.swapaxes(1, 2).take(places, axis=-1).reshape(len(rows), k)
