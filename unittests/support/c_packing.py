"""Packing as calls of the C interface. Nothing here imports Paddle."""

import numpy as np

from build_support.c_interface import dtype_code, enumerator, structure
from paddle_qgemm import formats
from paddle_qgemm.formats.tiling import ALIGNMENT, round_up

from .accuracy import assert_same_bits
from .c_interface import library
from .numbers import FP4, FP32


def matrices(gpu, array, transposed):
    _, n, k = array.shape
    if transposed:
        return structure("matrices", data=gpu.upload(array.swapaxes(1, 2)), **_strides(n * k, 1, n))
    return structure("matrices", data=gpu.upload(array), **_strides(n * k, k, 1))


def _strides(expert, row, column):
    return {"expert_stride": expert, "row_stride": row, "column_stride": column}


def run_and_check(gpu, weight, format, transposed=False, prune=False, mask=None):
    """Rounds a weight of [E, N, K] and lays it out, to NumPy's bytes."""
    traits, (experts, n, k) = formats.get(format), weight.shape
    options = {"prune": "magnitude" if prune else None, "mask": mask} if traits.sparse else {}
    quantized = formats.QuantizedWeight.quantize(format, weight, **options)
    values, scales, expected = quantized.values, quantized.scales, quantized.pack()

    pitch = round_up(k, ALIGNMENT) // (2 if values.dtype == FP4 else 1)
    rounded, found = gpu.blank((experts, n, pitch), np.uint8), gpu.blank(scales.shape, FP32)
    flags = gpu.blank(1, np.int32), gpu.blank(1, np.int32)
    shared = {"format": enumerator(format), "experts": experts, "n": n, "k": k}
    for name in "zeros", "global_scales":
        if (array := getattr(quantized, name)) is not None:
            shared[name] = gpu.blank(array.shape, array.dtype)
    args = structure(
        "quantize_weight_args",
        **shared,
        weight=matrices(gpu, weight, transposed),
        weight_dtype=dtype_code(weight.dtype),
        prune=prune and traits.sparse,
        values=rounded,
        scales=found,
        refused=flags[0],
    )
    if mask is not None:
        args.mask = matrices(gpu, mask, transposed)
    library().call("quantize_weight", args, None)

    packed = {key: gpu.blank(array.shape, array.dtype) for key, array in expected.items()}
    args = structure(
        "pack_args",
        **shared,
        values=structure("matrices", data=rounded, **_strides(n * pitch, pitch, 1)),
        scales=found,
        w=packed["data"],
        w_meta=packed.get("meta"),
        w_scale=packed["scale"],
        w_scale_dtype=dtype_code(expected["scale"].dtype),
        refused=flags[1],
    )
    library().call("pack", args, None)
    assert [flag.read().item() for flag in flags] == [0, 0]
    if traits.row_major:
        packed["scale"] = found
    for key, array in expected.items():
        assert_same_bits(packed[key].read(), array, key)
