"""The call of the GEMM, which `matmul` and the peers' adapters share."""

import math
from functools import lru_cache
from operator import mul
from typing import Any

import paddle

from ..formats import Format
from ..formats.checks import MAX_ROWS
from ..formats.tiling import Shape
from . import eager, native
from .arguments import (
    call_eagerly,
    contiguous,
    fits,
    integer,
    is_strided,
    made_contiguous,
    writable,
)
from .tensors import dtype_name

INT32_MAX = 2**31 - 1  # of the integers in an operator's attribute

_eager_matmul = eager.entry("matmul")
_X, _X_AND_BIAS = {1: "x"}, {1: "x", 8: "bias"}  # by their positions among its inputs


@lru_cache(maxsize=1024)
def options(
    format: str,
    n: int,
    k: int,
    *,
    out_dtype: str,
    grouping: str = "dense",
    x_scale_axes: str = "",
    x_scale_rows: int = 1,
    w_scale_axes: str = "",
    promote: bool = True,
    batch_invariant: bool = False,
    expected_rows: int = 0,
    max_sms: int = 0,
) -> str:
    """Return the operator's one attribute.

    The axes of scales are named by a letter each: e (expert), r (row) and k (block along K).
    """
    words = {
        "format": format,
        "grouping": grouping,
        "n": n,
        "k": k,
        "out_dtype": out_dtype,
        "x_scale_axes": x_scale_axes,
        "x_scale_rows": x_scale_rows,
        "w_scale_axes": w_scale_axes,
        "batch_invariant": int(batch_invariant),
        "expected_rows": expected_rows,
        "max_sms": max_sms,
        "fast_sum": int(not promote),
    }
    # A zero or an empty word is the default, and each word costs time on every call.
    return " ".join(f"{key}={value}" for key, value in words.items() if value or key in ("n", "k"))


def packed_scale_axes(format: Format, shape: Shape) -> str:
    """Name the axes of a packed weight's scales. Scales that lie in tiles have none."""
    if not format.row_major:
        return ""
    return "e" * (len(shape) - 2) + ("rk" if format.scale_block.columns else "r")


def launch(
    options: str,
    x: Any,
    x_scale: Any,
    w: Any,
    w_scale: Any,
    w_meta: Any = None,
    groups: Any = None,
    bias: Any = None,
    out: Any = None,
    span_sizes: Any = None,
) -> Any:
    """Run the GEMM. The weight and the groups must be contiguous, and the scales `readable`."""
    inputs = options, x, x_scale, w, w_meta, w_scale, groups, span_sizes, bias, out
    may_be_views = _X if bias is None else _X_AND_BIAS
    if paddle.in_dynamic_mode():
        if out is None:
            return call_eagerly(_eager_matmul, inputs, may_be_views)
        _check_apart(out, x=x, x_scale=x_scale, bias=bias)
        call_eagerly(_eager_matmul, inputs, may_be_views)
        return out
    _, *tensors, _ = made_contiguous(inputs, may_be_views)
    if out is None:
        return native.run("qgemm_matmul", *tensors, options)[0]
    return native.run("qgemm_matmul_out", *tensors, writable("out", out), options)[0]


def _check_apart(out: Any, **inputs: Any) -> None:
    """The kernel writes one tile while it reads for others, so it cannot work in place."""
    written = _addresses(out)
    for name, tensor in inputs.items():
        read = _addresses(tensor)
        if max(written.start, read.start) < min(written.stop, read.stop):
            raise ValueError(f"out must not share memory with {name}")


def _addresses(tensor: Any) -> range:
    """Where a contiguous tensor lies. Other arguments are copied or refused, so they take none."""
    if not isinstance(tensor, paddle.Tensor) or not tensor._is_initialized():
        return range(0)
    if not tensor.is_contiguous():
        return range(0)
    start = tensor.data_ptr()
    return range(start, start + math.prod(tensor.shape) * tensor.element_size())


def readable(name: str, scales: Any, axes: str) -> Any:
    """Return scales as they lie, unless one forward stride for each of `axes` cannot say how."""
    if not (axes and is_strided(name, scales)):
        return scales
    shape, strides = scales.shape, scales.strides
    if len(shape) != len(axes) or min(strides) < 0 or 0 in shape:
        return contiguous(name, scales)
    last = sum(map(mul, shape, strides)) - sum(strides)
    if scales.offset + last * scales.element_size() >= scales._holder_size():
        raise ValueError(
            f"{name} must lie inside its buffer; got shape {list(shape)} with strides {strides}"
        )
    return scales


def row_scale_axes(name: str, shape: Shape, rows: Shape, row_axes: str = "r") -> str:
    """Name the axes of one scale for each row, with or without a last axis of 1, or one for all."""
    if fits(shape, (*rows, 1)):
        return row_axes + "k"
    if set(shape) <= {1}:
        return ""
    if fits(shape, rows):
        return row_axes
    raise ValueError(
        f"{name} must be one value, or one per row, of shape {list(rows)} or {[*rows, 1]}; "
        f"got {list(shape)}"
    )


def row_hint(name: str, rows: Any) -> int:
    """Any integer is a valid hint; 0 is none."""
    return max(0, min(integer(name, rows), MAX_ROWS))


def sm_limit(max_sms: Any) -> int:
    """The operators take 0 for all SMs."""
    if max_sms is None:
        return 0
    if integer("max_sms", max_sms) < 1:
        raise ValueError(f"max_sms must be at least 1, or None for all; got {max_sms}")
    return min(int(max_sms), INT32_MAX)


def output_dtype(out: Any, out_dtype: Any) -> str:
    """Name the result's dtype. The operator refuses an `out` that differs from `out_dtype`."""
    if out_dtype is None and out is None:
        return "bfloat16"
    name, dtype = ("out", out.dtype) if out_dtype is None else ("out_dtype", out_dtype)
    if dtype is paddle.bfloat16:
        return "bfloat16"
    text = "float16" if dtype is paddle.float16 else dtype_name(dtype)
    if text not in ("bfloat16", "float16"):
        raise TypeError(f"{name} must be bfloat16 or float16; got {text}")
    return text
