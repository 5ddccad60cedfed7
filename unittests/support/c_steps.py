"""The quantizer, and the steps that only saved models name, as calls of the kernels' library."""

import ctypes
import functools
import re

import cffi
import numpy as np

from build_support.c_interface import (
    Refusal,
    ctype,
    declarations,
    dtype_code,
    enumerator,
    structure,
)
from build_support.libraries import ROOT

from .c_interface import library
from .numbers import BF16, FP8, FP32, blocks

GRANULARITIES = ("static_tensor", "per_tensor", "per_token", "per_block")


def quantize_args(gpu, x, granularity, rows, k, pitch, counts=None):
    """The arguments, the codes and the scales of quantizing to [experts, rows, pitch]."""
    experts = len(x)
    width = blocks(k) if granularity == "per_block" else 1
    shape = (1,) if granularity.endswith("tensor") else (experts, rows, width)
    codes, scale = gpu.blank((experts, rows, pitch), FP8), gpu.upload(np.ones(shape, FP32))
    args = structure(
        "quantize_args",
        granularity=enumerator(granularity),
        experts=experts,
        capacity=x.shape[1],
        k=k,
        counts=counts and gpu.upload(np.array(counts, np.int32)),
        x=gpu.upload(x),
        x_dtype=dtype_code(x.dtype),
        q=codes,
        q_pitch=pitch,
        scale=scale,
        scale_expert_stride=rows * width,
        scale_row_stride=width,
        scale_block_stride=1,
        workspace=gpu.blank(enumerator("quantize_workspace"), FP32),
    )
    return args, codes, scale


@functools.cache
def _step_declarations():
    """They are in no public header."""
    ffi, headers = cffi.FFI(), ("moe/step_arguments.h", "saved_models/steps.h")
    text = "".join((ROOT / "gpu_kernels" / header).read_text() for header in headers)
    ffi.include(declarations())
    ffi.cdef("\n".join(re.findall(r"(?ms)^struct \w+ \{.*?^\};", text)))
    return ffi


def _arguments(name, /, **members):
    return ctype(_step_declarations().typeof(f"struct {name}"))(**members)


def _call(name, stream, *arguments):
    function = ctypes.CDLL(str(library().path))[f"qgemm_saved_{name}"]
    function.restype = ctypes.c_char_p
    if message := function(*map(ctypes.byref, arguments), stream):
        raise Refusal(message.decode())


class SavedSteps:
    """Their operands, with ids on both sides of the range that is held. Dispatch comes first."""

    TOP_K, FIRST_EXPERT, EXPERTS = 3, 2, 5

    def __init__(self, gpu, rng, granularity, dtype, k, id_dtype=np.int32, tokens=37):
        slots, pitch = tokens * self.TOP_K, k + -k % 16
        ids = rng.integers(-1, self.EXPERTS + 4, slots, id_dtype)
        self.held = (ids >= self.FIRST_EXPERT) & (ids < self.FIRST_EXPERT + self.EXPERTS)
        self.offsets, self.rows = gpu.blank(self.EXPERTS + 1, np.int32), gpu.blank(slots, np.int32)
        self.route = _arguments(
            "RouteArgs",
            slots=slots,
            first_expert=self.FIRST_EXPERT,
            experts=self.EXPERTS,
            ids=gpu.upload(ids),
            id_bytes=ids.itemsize,
            offsets=self.offsets,
            rows=self.rows,
        )
        x = rng.standard_normal((1, tokens, k)).astype(dtype)
        each_token, *self.sorted = quantize_args(gpu, x, granularity, slots, k, pitch)
        self.sort = _arguments("SortArgs", quantize=each_token, rows=self.rows, top_k=self.TOP_K)

        gate_up, used = rng.standard_normal((1, slots, 2 * k)).astype(BF16), [self.held.sum()]
        self.gated, *self.hidden = quantize_args(gpu, gate_up, granularity, slots, k, pitch, used)

        self.out = gpu.blank((tokens, k), dtype)
        self.sum = _arguments(
            "CombineArgs",
            tokens=tokens,
            top_k=self.TOP_K,
            n=k,
            y=gpu.upload(np.ones((slots, k), BF16)),
            rows=self.rows,
            weights=gpu.upload(np.ones(slots, dtype)),
            weights_dtype=dtype_code(dtype),
            out=self.out,
            out_dtype=dtype_code(dtype),
        )

    def dispatch(self, stream=None):
        _call("dispatch", stream, self.route, self.sort)

    def swiglu(self, stream=None):
        _call("swiglu", stream, self.gated)

    def combine(self, stream=None):
        _call("combine", stream, self.sum)
