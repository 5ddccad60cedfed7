"""DeepGEMM's block-FP8 calls, as FastDeploy makes them. Each writes `out` and returns it."""

from typing import Any

import paddle

from ..operators.arguments import shape_of
from ..operators.gemm import row_hint
from ._names import known_as
from ._shared import block_gemm

__all__ = ["fp8_gemm_nt", "m_grouped_fp8_gemm_nt_contiguous", "m_grouped_fp8_gemm_nt_masked"]

_Scaled = tuple[paddle.Tensor, paddle.Tensor]

_deep_gemm_names = known_as(x="a", x_scale="a_scale", counts="masked_m", expert_index="m_indices")


@_deep_gemm_names
def fp8_gemm_nt(a: _Scaled, w: _Scaled, out: paddle.Tensor) -> paddle.Tensor:
    """`a` is ([M, K], [M, K/128]) and `w` is ([N, K], [N/128, K/128]); scales have any strides."""
    return _multiply(a, w, out)


@_deep_gemm_names
def m_grouped_fp8_gemm_nt_contiguous(
    a: _Scaled, w: _Scaled, out: paddle.Tensor, m_indices: paddle.Tensor
) -> paddle.Tensor:
    """`w` has a leading E axis, and int32 `m_indices` gives each row's expert, -1 for padding."""
    return _multiply(a, w, out, grouping="row_index", groups=m_indices)


@_deep_gemm_names
def m_grouped_fp8_gemm_nt_masked(
    a: _Scaled, w: _Scaled, out: paddle.Tensor, masked_m: paddle.Tensor, expected_m: int
) -> paddle.Tensor:
    """`a`, `w` and `out` have a leading E axis, and int32 `masked_m` counts each expert's rows."""
    hint = row_hint("expected_m", expected_m)
    return _multiply(a, w, out, grouping="masked", groups=masked_m, expected_rows=hint)


def _multiply(a: _Scaled, w: _Scaled, out: paddle.Tensor, **grouping: Any) -> paddle.Tensor:
    for name, pair in (("a", a), ("w", w)):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(f"{name} must be a pair (values, scales); got {type(pair).__name__}")
    shape_of("out", out)  # not optional here
    return block_gemm(a[0], w[0], a[1], w[1], out, **grouping)
