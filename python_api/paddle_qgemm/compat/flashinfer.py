"""FlashInfer's groupwise FP8 GEMMs, on Hopper.

In mode "K" the scales are [M, K/128] and [(E,) N/128, K/128]; mode "MN" swaps the last two axes of
each. `mma_sm` and `segment_alignment` choose among its kernels, and have no effect here.
"""

from collections.abc import Sequence
from typing import Any

import paddle

from ..formats.tiling import TILE, tiles
from ..operators.arguments import axes_of
from ..operators.gemm import row_hint
from ._names import known_as
from ._shared import block_gemm, rows_per_scale

__all__ = [
    "batch_deepgemm_fp8_nt_groupwise",
    "gemm_fp8_nt_blockscaled",
    "gemm_fp8_nt_groupwise",
    "group_deepgemm_fp8_nt_groupwise",
    "group_gemm_fp8_nt_groupwise",
]

_flashinfer_names = known_as(
    x="a",
    w="b",
    x_scale="a_scale",
    w_scale="b_scale",
    offsets="m_indptr",
    expert_index="m_indices",
    counts="masked_m",
)


@_flashinfer_names
def gemm_fp8_nt_groupwise(
    a: paddle.Tensor,
    b: paddle.Tensor,
    a_scale: paddle.Tensor,
    b_scale: paddle.Tensor,
    scale_major_mode: str | None = None,
    mma_sm: int = 1,
    scale_granularity_mnk: Sequence[int] = (1, 128, 128),
    out: paddle.Tensor | None = None,
    out_dtype: Any = None,
    backend: str = "cutlass",
    *,
    batch_invariant: bool = False,
) -> paddle.Tensor:
    """[M, K] times [N, K]. With `backend="trtllm"`, the mode is that of `a_scale` alone."""
    _check_backend(backend, "cutlass", "trtllm", "cutile", "cute-dsl", "specialized", "auto")
    if scale_major_mode is None:
        is_implied = backend in ("trtllm", "cutile")
        scale_major_mode = "K" if is_implied else _evident_mode(b, a_scale, b_scale)
    mode = _checked_mode(scale_major_mode)
    return block_gemm(
        *(a, b, a_scale, b_scale, out),
        out_dtype=out_dtype,
        modes=(mode, _trtllm_mode(b, b_scale) if backend == "trtllm" else mode),
        x_scale_rows=rows_per_scale("scale_granularity_mnk", scale_granularity_mnk),
        batch_invariant=batch_invariant,
    )


def gemm_fp8_nt_blockscaled(
    a: paddle.Tensor,
    b: paddle.Tensor,
    a_scale: paddle.Tensor,
    b_scale: paddle.Tensor,
    scale_major_mode: str | None = "MN",
    mma_sm: int = 1,
    out: paddle.Tensor | None = None,
    out_dtype: Any = None,
) -> paddle.Tensor:
    """As `gemm_fp8_nt_groupwise`, with one scale for each 128x128 block of `a`."""
    return gemm_fp8_nt_groupwise(
        a, b, a_scale, b_scale, scale_major_mode, mma_sm, (TILE, TILE, TILE), out, out_dtype
    )


@_flashinfer_names
def group_gemm_fp8_nt_groupwise(
    a: paddle.Tensor,
    b: paddle.Tensor,
    a_scale: paddle.Tensor,
    b_scale: paddle.Tensor,
    m_indptr: paddle.Tensor,
    scale_granularity_mnk: Sequence[int] = (1, 128, 128),
    scale_major_mode: str | None = "MN",
    mma_sm: int = 1,
    out: paddle.Tensor | None = None,
    out_dtype: Any = None,
    backend: str = "trtllm",
    segment_alignment: int = 1,
) -> paddle.Tensor:
    """[M, K] times [E, N, K]; expert e has rows `m_indptr[e]` to `m_indptr[e + 1]`."""
    _check_backend(backend, "trtllm", "cutile")
    if scale_major_mode is None and backend == "cutile":
        scale_major_mode = "K"
    mode = _checked_mode(scale_major_mode)
    return block_gemm(
        *(a, b, a_scale, b_scale, out),
        out_dtype=out_dtype,
        modes=(mode, mode),
        x_scale_rows=rows_per_scale("scale_granularity_mnk", scale_granularity_mnk),
        grouping="offsets",
        groups=m_indptr,
    )


@_flashinfer_names
def group_deepgemm_fp8_nt_groupwise(
    a: paddle.Tensor,
    b: paddle.Tensor,
    a_scale: paddle.Tensor,
    b_scale: paddle.Tensor,
    m_indices: paddle.Tensor,
    scale_granularity_mnk: Sequence[int] = (1, 128, 128),
    out: paddle.Tensor | None = None,
    out_dtype: Any = None,
) -> paddle.Tensor:
    """[M, K] times [E, N, K] in mode "K"; `m_indices` gives each row's expert, -1 for padding."""
    return block_gemm(
        *(a, b, a_scale, b_scale, out),
        out_dtype=out_dtype,
        x_scale_rows=rows_per_scale("scale_granularity_mnk", scale_granularity_mnk),
        grouping="row_index",
        groups=m_indices,
    )


@_flashinfer_names
def batch_deepgemm_fp8_nt_groupwise(
    a: paddle.Tensor,
    b: paddle.Tensor,
    a_scale: paddle.Tensor,
    b_scale: paddle.Tensor,
    masked_m: paddle.Tensor,
    expected_m: int,
    scale_granularity_mnk: Sequence[int] = (1, 128, 128),
    out: paddle.Tensor | None = None,
    out_dtype: Any = None,
    backend: str = "deepgemm",
) -> paddle.Tensor:
    """[E, capacity, K] times [E, N, K] in mode "K"; `masked_m` counts each expert's rows."""
    _check_backend(backend, "deepgemm", "cake")
    return block_gemm(
        *(a, b, a_scale, b_scale, out),
        out_dtype=out_dtype,
        x_scale_rows=rows_per_scale("scale_granularity_mnk", scale_granularity_mnk),
        grouping="masked",
        groups=masked_m,
        expected_rows=row_hint("expected_m", expected_m),
    )


def _check_backend(backend: str, *known: str) -> None:
    if backend not in known:
        raise ValueError(f"backend must be {' or '.join(map(repr, known))}; got {backend!r}")


def _checked_mode(mode: Any) -> str:
    if mode not in ("K", "MN"):
        raise ValueError(f"scale_major_mode must be 'K' or 'MN'; got {mode!r}")
    return mode


def _trtllm_mode(b: Any, b_scale: Any) -> str:
    """That back end reads [N/128, K/128] from memory, and documents the transposed view of it."""
    n, k = map(tiles, axes_of("b", b, "N", "K"))
    shape = axes_of("b_scale", b_scale, "N/128", "K/128")
    if n != k or n == 1:
        return "MN" if tuple(shape) == (k, n) else "K"
    if not paddle.in_dynamic_mode():
        raise ValueError(
            "b_scale is square, and a static graph has no strides to tell it from its transposed "
            "view; use backend='cutlass' with a scale_major_mode"
        )
    return "MN" if b_scale.strides[0] < b_scale.strides[1] else "K"


def _evident_mode(b: Any, a_scale: Any, b_scale: Any) -> str:
    """The mode, if the position of K/128 in the scales' shapes shows it."""
    blocks = tiles(axes_of("b", b, "N", "K")[1])
    a_shape = axes_of("a_scale", a_scale, "M", "K/128")
    b_shape = axes_of("b_scale", b_scale, "N/128", "K/128")
    k_first, k_last = (a_shape[axis] == b_shape[axis] == blocks for axis in (0, 1))
    if k_first and k_last and blocks > 1:
        raise ValueError(
            "scale_major_mode must be 'K' or 'MN' when the scales are square; got None"
        )
    return "MN" if k_first else "K"
