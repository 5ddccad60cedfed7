"""gpu_kernels/qgemm.h and qgemm_quantize.h for ctypes: what Paddle's operators call."""

import ctypes
import functools
from ctypes import c_int32, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from paddle_qgemm.operators.native import KERNEL_LIBRARY

# The headers' enumerations, in order.
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FORMATS = ["sparse_fp8", "fp8", "block_fp8", "w4a8", "w4a8_sglang"]
GROUPINGS = ["dense", "offsets", "masked", "spans", "row_index"]
GRANULARITIES = ["static", "tensor", "token", "block"]
QUANTIZE_WORKSPACE = 2048


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Scales(ctypes.Structure):
    _fields_ = (("data", c_void_p), *fields(c_int64, "expert_stride row_stride block_stride"))

    @classmethod
    def of(cls, scales: Tensor) -> "Scales":
        """Describes an [experts, rows, K blocks] view, whose axes of length 1 broadcast."""
        strides = (scales.stride(axis) if scales.shape[axis] > 1 else 0 for axis in range(3))
        return cls(scales.data_ptr(), *strides)


class MatmulArgs(ctypes.Structure):
    _fields_ = (
        *fields(c_int32, "format grouping experts rows n k expected_rows"),
        ("a", c_void_p),
        ("a_pitch", c_int64),
        ("a_scale", Scales),
        ("a_scale_rows", c_int32),
        ("w", c_void_p),
        ("w_pitch", c_int64),
        ("w_meta", c_void_p),
        ("w_scale", Scales),
        ("w_scale_dtype", c_int32),
        *fields(c_void_p, "groups span_sizes workspace bias"),
        ("bias_expert_stride", c_int64),
        ("bias_dtype", c_int32),
        ("out", c_void_p),
        *fields(c_int32, "out_dtype promote batch_invariant"),
    )


class QuantizeArgs(ctypes.Structure):
    _fields_ = (
        *fields(c_int32, "granularity power_of_two experts capacity k"),
        *fields(c_void_p, "counts x"),
        ("x_dtype", c_int32),
        ("q", c_void_p),
        ("q_pitch", c_int64),
        ("scale", Scales),  # the header spells these four members out
        ("workspace", c_void_p),
    )


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(KERNEL_LIBRARY))
    for function in (loaded.qgemm_matmul, loaded.qgemm_quantize, loaded.qgemm_variant_name):
        function.restype = ctypes.c_char_p
    return loaded


class Launch:
    """Enqueues a C call on PyTorch's current stream. Holds the tensors that `args` points into."""

    def __init__(self, args: MatmulArgs | QuantizeArgs, *operands: object) -> None:
        self.args, self._operands = args, operands
        is_matmul = isinstance(args, MatmulArgs)
        self._function = library().qgemm_matmul if is_matmul else library().qgemm_quantize

    def __call__(self) -> None:
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        if message := self._function(ctypes.byref(self.args), stream):
            raise RuntimeError(message.decode())


def kernel_name(args: MatmulArgs) -> str:
    """The kernel that the cost model picks on this GPU."""
    multiprocessors, splits = torch.cuda.get_device_properties().multi_processor_count, c_int32()
    variant = library().qgemm_choose_variant(
        ctypes.byref(args), multiprocessors, ctypes.byref(splits)
    )
    name = library().qgemm_variant_name(variant).decode()
    return f"{name}, K split {splits.value}" if splits.value > 1 else name
