"""The call of the GEMM operator, which `matmul` and the peers' adapters share."""

from typing import Any

import paddle

from . import _native
from ._arguments import check_contiguous, contiguous, fits, integer, is_strided, shape_of
from ._tensors import dtype_name
from .formats.checks import MAX_ROWS

# A tensor and its layout: a letter for each of its axes (e: expert, r: row, k: block along K), then
# the strides of those axes if they are not the row-major ones, as in "rk,1,64".
Scales = tuple[Any, str]

NO_SCALES: Scales = (None, "")


def scales(name: str, tensor: Any, axes: str) -> Scales:
    """Describe scales where they lie. Paddle would copy a strided view, so pass its whole span."""
    if not is_strided(name, tensor):
        return tensor, axes
    shape, strides, span = tensor.shape, tensor.strides, 1
    if 0 in shape:
        return paddle._C_ops.as_strided(tensor, [0], [1], 0), ""
    if len(shape) != len(axes) or min(strides) < 0:
        return contiguous(name, tensor), axes
    for length, stride in zip(shape, strides, strict=True):
        span += (length - 1) * stride
    layout = ",".join([axes, *map(str, strides)])
    return paddle._C_ops.as_strided(tensor, [span], [1], tensor.offset), layout


def row_scales(name: str, tensor: Any, rows: list[int], axes: str = "r") -> Scales:
    """Describe one scale for each row, with or without a last axis of 1, or one for all."""
    shape = shape_of(name, tensor)
    if fits(shape, [*rows, 1]):
        return scales(name, tensor, axes + "k")
    if set(shape) <= {1}:
        return contiguous(name, tensor), ""
    if fits(shape, rows):
        return scales(name, tensor, axes)
    raise ValueError(
        f"{name} must be one value, or one per row: shape {rows} or {[*rows, 1]}; got {shape}"
    )


def gemm(
    format: str,
    n: int,
    k: int,
    x: Any,
    x_scale: Scales,
    w: Any,
    w_scale: Scales,
    *,
    w_meta: Any = None,
    x_scale_rows: int = 1,
    grouping: str = "dense",
    groups: Any = None,
    span_sizes: Any = None,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    promote: bool = False,
    batch_invariant: bool = False,
    expected_rows: int = 0,
) -> Any:
    """Launch the GEMM. The weight and the groups must be contiguous."""
    if bias is not None:
        bias = contiguous("bias", bias)
    inputs = (contiguous("x", x), x_scale[0], w, w_meta, w_scale[0], groups, span_sizes, bias)
    options = (
        f"{format} {grouping} {n} {k} {_output_dtype(out, out_dtype)} {x_scale[1]} {x_scale_rows} "
        f"{w_scale[1]} {1 if promote else 0} {1 if batch_invariant else 0} {expected_rows}"
    )
    if out is None:
        return _native.run("qgemm_matmul", *inputs, options)[0]
    check_contiguous("out", out)
    (result,) = _native.run("qgemm_matmul_out", *inputs, out, options)
    return out if paddle.in_dynamic_mode() else result


def row_hint(name: str, rows: Any) -> int:
    """Any integer is a valid hint; 0 is none."""
    return max(0, min(integer(name, rows), MAX_ROWS))


def _output_dtype(out: Any, out_dtype: Any) -> str:
    if out_dtype is not None:
        return _half_precision("out_dtype", out_dtype)
    return "bfloat16" if out is None else _half_precision("out", getattr(out, "dtype", None))


def _half_precision(name: str, dtype: Any) -> str:
    if dtype is paddle.bfloat16:
        return "bfloat16"
    text = "float16" if dtype is paddle.float16 else dtype_name(dtype)
    if text not in ("bfloat16", "float16"):
        raise TypeError(f"{name} must be bfloat16 or float16; got {text}")
    return text
