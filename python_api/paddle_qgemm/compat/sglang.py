"""SGLang's FP8 and W4A8 kernels, under the names that sgl_kernel gives them."""

import math
from typing import Any

import numpy as np
import paddle

from ..formats.tiling import TILE
from ..operators import gemm, native
from ..operators.arguments import (
    DYNAMIC,
    axes_of,
    check_dtype,
    check_shape,
    contiguous,
    is_strided,
    shape_of,
    transposed,
    writable,
)
from ..operators.tensors import to_paddle
from ._names import known_as
from ._shared import row_scales, scaled_gemm

__all__ = [
    "cutlass_w4a8_moe_mm",
    "fp8_scaled_mm",
    "sgl_per_tensor_quant_fp8",
    "sgl_per_token_quant_fp8",
]


@known_as(x="mat_a", w="mat_b", x_scale="scales_a", w_scale="scales_b")
def fp8_scaled_mm(
    mat_a: paddle.Tensor,
    mat_b: paddle.Tensor,
    scales_a: paddle.Tensor,
    scales_b: paddle.Tensor,
    out_dtype: Any,
    bias: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """[M, K] times `mat_b`, the [K, N] transposed view of a row-major weight."""
    axes_of("mat_b", mat_b, "K", "N")
    weight = transposed(mat_b)
    if is_strided("mat_b", weight):
        raise ValueError(
            "mat_b must be column-major, the transposed view of a contiguous [N, K] weight; "
            f"got shape {list(mat_b.shape)} with strides {mat_b.strides}"
        )
    return scaled_gemm(mat_a, weight, scales_a, scales_b, out_dtype, bias)


def sgl_per_tensor_quant_fp8(
    input: paddle.Tensor, output_q: paddle.Tensor, output_s: paddle.Tensor, is_static: bool = False
) -> None:
    """Write `output_q`, and unless `is_static` its one scale, amax / 448, to `output_s`."""
    _quantize(input, output_q, output_s, "static" if is_static else "tensor")


def sgl_per_token_quant_fp8(
    input: paddle.Tensor, output_q: paddle.Tensor, output_s: paddle.Tensor
) -> None:
    """Write `output_q`, and each row's scale to `output_s`."""
    _quantize(input, output_q, output_s, "token")


@known_as(x="input", q="output_q", scale="output_s")
def _quantize(input: Any, output_q: Any, output_s: Any, granularity: str) -> None:
    check_shape("output_q", output_q, *shape_of("input", input))
    outputs = writable("output_q", output_q), writable("output_s", output_s)
    x = contiguous("input", input)
    native.run("qgemm_quantize_out", x, None, *outputs, granularity, False, False)


@known_as(
    x="a",
    w="b",
    x_scale="a_scales",
    w_scale="b_scales",
    out="d",
    offsets="experts_offsets",
    span_sizes="problem_sizes",
)
def cutlass_w4a8_moe_mm(
    d: paddle.Tensor,
    a: paddle.Tensor,
    b: paddle.Tensor,
    a_scales: paddle.Tensor,
    b_scales: paddle.Tensor,
    experts_offsets: paddle.Tensor,
    problem_sizes: paddle.Tensor,
    a_strides: paddle.Tensor,
    b_strides: paddle.Tensor,
    d_strides: paddle.Tensor,
    s_strides: paddle.Tensor,
    chunk_size: int = 128,
    topk: int = 8,
) -> paddle.Tensor:
    """Write FP8 [rows, K] times int4 [E, N, K/2], in SGLang's layout, to `d` and return it.

    Expert e has `problem_sizes[e, 1]` rows from `experts_offsets[e]`; or, if `a` is
    [E, capacity, K], the first so many of `a[e]`. The strides follow from the shapes and the tile
    from the rows, so neither the four `*_strides` nor `topk` are read.
    """
    if chunk_size != TILE:
        raise ValueError(f"chunk_size must be {TILE}, the group size of w4a8; got {chunk_size!r}")
    experts, n, half_k = axes_of("b", b, "E", "N", "K/2")
    k, by_expert = 2 * half_k, len(shape_of("a", a)) == 3
    rows = (experts, a.shape[1]) if by_expert else axes_of("a", a, "rows", "K")[:1]
    if n % 8 or k % TILE:
        raise ValueError(f"b needs N a multiple of 8 and K of {TILE}; got N {n} and K {k}")
    together = 1 if k % 512 else 4
    check_dtype("b", b, "int8")
    check_shape("a", a, *rows, k)
    check_shape("d", d, *rows, n)
    check_shape("b_scales", b_scales, experts, k // TILE // together, n * together)
    check_shape("problem_sizes", problem_sizes, experts, 3)
    a_scales, axes = row_scales("a_scales", a_scales, math.prod(rows))
    dtype = gemm.output_dtype(d, None)
    if by_expert:
        experts_offsets = _even_offsets(a)
    return gemm.launch(
        gemm.options("w4a8_sglang", n, k, out_dtype=dtype, grouping="spans", x_scale_axes=axes),
        *(a, a_scales, b, b_scales),
        groups=contiguous("experts_offsets", experts_offsets),
        span_sizes=contiguous("problem_sizes", problem_sizes),
        out=d,
    )


# Never dropped, since a captured CUDA graph may hold their addresses.
_offsets: dict[tuple[int, int, str], paddle.Tensor] = {}


def _even_offsets(a: Any) -> paddle.Tensor:
    """The first row of each expert in [E, capacity, K]."""
    experts, capacity, _ = a.shape
    if not paddle.in_dynamic_mode():
        if DYNAMIC in (experts, capacity):
            raise ValueError(f"a needs a fixed E and capacity in a static graph; got {a.shape}")
        return paddle.assign(capacity * np.arange(experts, dtype=np.int32))
    key = experts, capacity, str(a.place)
    if key not in _offsets:
        _offsets.setdefault(key, to_paddle(capacity * np.arange(experts, dtype=np.int32), a.place))
    return _offsets[key]
