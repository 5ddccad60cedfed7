"""The tests' GEMMs as calls of the C interface. Nothing here imports Paddle."""

import functools
import os
from ctypes import c_void_p
from pathlib import Path

import numpy as np
import pytest

from build_support.c_interface import Library, built_every_tile, dtype_code, enumerator, structure
from paddle_qgemm import formats
from paddle_qgemm.operators.native import KERNEL_LIBRARY

from .numbers import bits
from .problems import SGLANG

needs_kernels = pytest.mark.skipif(not KERNEL_LIBRARY.exists(), reason="built without nvcc")
needs_every_tile = pytest.mark.skipif(not built_every_tile(), reason="about CUDA 13's tiles")

_GROUPINGS = {"expert_index": "row_index"}


@functools.cache
def library():
    """Another build can show that a test finds the fault that it is meant for."""
    return Library(Path(os.environ.get("QGEMM_TEST_LIBRARY", KERNEL_LIBRARY)))


def sizes_of(case, **operands):
    """A case's qgemm_matmul_args. Without operands it is enough to ask for a plan."""
    grouping = "spans" if case.format == SGLANG else _GROUPINGS.get(case.grouping, case.grouping)
    members = {
        "format": enumerator(case.format),
        "grouping": enumerator(grouping),
        "experts": case.experts,
        "rows": case.rows,
        "n": case.n,
        "k": case.k,
        "expected_rows": case.expected_rows or 0,
        "a_scale_rows": 1,
        "a_dtype": dtype_code(case.x_dtype),
        "out_dtype": dtype_code(case.dtype),
        "fast_sum": not case.promote,
        "batch_invariant": case.batch_invariant,
    }
    return structure("matmul_args", **members | operands)


def scales(gpu, array):
    """The qgemm_scales of [experts, rows, K blocks], whose axes of length 1 broadcast."""
    experts, rows, k_blocks = array.shape
    return structure(
        "scales",
        data=gpu.upload(array),
        expert_stride=rows * k_blocks * (experts > 1),
        row_stride=k_blocks * (rows > 1),
        block_stride=k_blocks > 1,
    )


def padded(rows):
    """Their bytes, at an aligned pitch. The padding is NaN, since it must not be read."""
    raw = rows.view(np.uint8)
    width = [(0, 0)] * (raw.ndim - 1) + [(0, -raw.shape[-1] % 16)]
    return np.pad(raw, width, constant_values=0xFF)


def shifted(gpu, array, elements):
    """Uploads to an address that is so many elements off alignment."""
    buffer = gpu.upload(np.concatenate([array.ravel()[:elements], array.ravel()]))
    return c_void_p(buffer.value + elements * array.itemsize)


def weight_members(gpu, problem):
    """The members that qgemm_matmul_args and qgemm_projection have in common."""
    case, packed = problem.case, problem.packed()
    w, w_scale, meta = packed["data"], packed["scale"], packed.get("meta")
    strided = case.format != SGLANG and formats.get(case.format).row_major
    by_strides = (case.experts, problem.w.scales.shape[1], -1) if strided else (1, 1, -1)
    return {
        "format": enumerator(case.format),
        "w": gpu.upload(w),
        "w_pitch": w.shape[-1],
        "w_meta": gpu.upload(meta),
        "w_scale": scales(gpu, w_scale.reshape(by_strides)),
        "w_scale_dtype": dtype_code(w_scale.dtype),
        "bias": gpu.upload(problem.bias),
        "bias_expert_stride": case.n * (case.bias == "expert"),
        "bias_dtype": dtype_code(case.bias_dtype),
    }


class Gemm:
    """A problem's operands on the device, which can be multiplied under any plan."""

    def __init__(self, gpu, problem):
        case, groups, span_sizes = problem.case, problem.groups, None
        if case.format == SGLANG:
            groups, span_sizes = problem.sglang_groups()
        a, a_scale = padded(problem.a.values[0]), problem.a.scales
        if case.grouping == "masked" and a_scale.size > 1:
            a_scale = a_scale.reshape(case.shape(-1))
        unscaled = case.x_scale_kind == "none"
        self.gpu, self.problem, self._right = gpu, problem, None
        self.args = sizes_of(
            case,
            **weight_members(gpu, problem),
            a=gpu.upload(a),
            a_pitch=a.shape[-1],
            a_scale=structure("scales") if unscaled else scales(gpu, a_scale),
            groups=gpu.upload(groups),
            span_sizes=gpu.upload(span_sizes),
            workspace=gpu.blank(case.rows + 2, "i4") if case.grouping == "expert_index" else None,
        )
        self.clear()

    def clear(self):
        case = self.problem.case
        self.args.out = self.out = self.gpu.blank(case.shape(case.n), case.dtype)

    def enqueue(self, plan=None, stream=None):
        if plan is None:
            library().call("matmul", self.args, stream)
        else:
            library().call("matmul_planned", self.args, plan, stream)

    def plan_with_scratch(self):
        self.scratch = self.gpu.blank(library().function("scratch_bytes")(self.args) // 4, "f4")
        return structure("plan", scratch=self.scratch)

    def run_and_check(self, plan=None):
        __tracebackhide__ = True
        self.enqueue(plan)
        out = self.out.read()
        self.clear()
        # Every plan of an exact problem gives the same values, and comparing those is quicker.
        if self._right is None or (bits(out) != bits(self._right)).any():
            self.problem.check(out)
            self._right = out
