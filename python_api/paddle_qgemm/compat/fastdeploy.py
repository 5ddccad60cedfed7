"""FastDeploy's 2:4-sparse and scaled FP8 GEMMs. Its sparse layout is our own, byte for byte."""

from typing import Any

import numpy as np
import paddle

from ..formats.sparse_fp8 import NIBBLE_OF_CODE, tile_metadata
from ..formats.tiling import TILE
from ..operators import gemm
from ..operators.arguments import (
    axes_of,
    check_dtype,
    check_shape,
    contiguous,
    first_rows,
    integer,
    shape_of,
)
from ..operators.tensors import to_numpy, to_paddle
from ._names import known_as
from ._shared import scaled_gemm

__all__ = ["cutlass_scaled_mm", "wfp8afp8_gemm_sparse_idx_convert", "wfp8afp8_sparse_gemm"]


@known_as(
    x="input",
    w="weight",
    w_meta="sparse_idx",
    w_scale="weight_scale",
    offsets="tokens",
    counts="tokens",
    out="ffn_out",
)
def wfp8afp8_sparse_gemm(
    input: paddle.Tensor,
    sparse_idx: paddle.Tensor,
    weight: paddle.Tensor,
    tokens: paddle.Tensor,
    weight_scale: paddle.Tensor,
    ffn_out: paddle.Tensor,
    token_padding_size: int,
    max_tokens: int,
    is_bfloat16: bool,
) -> paddle.Tensor:
    """Write unscaled FP8 [rows, K] times a sparse [E, N, K/2] to `ffn_out` and return it.

    With `token_padding_size` 0, `tokens` holds E + 1 offsets. With P, it holds E counts, and expert
    e starts at row e * P. `max_tokens` guides the choice of kernels.
    """
    experts, n, half_k = axes_of("weight", weight, "E", "N", "K/2")
    k = 2 * half_k
    if n % TILE or k % TILE:
        raise ValueError(f"weight needs N and K that are multiples of {TILE}; got N {n} and K {k}")
    rows, _ = axes_of("input", input, "rows", "K")
    check_dtype("weight", weight, "float8_e4m3fn")
    check_shape("input", input, rows, k)
    check_shape("ffn_out", ffn_out, rows, n)
    check_shape("sparse_idx", sparse_idx, experts, n, k // 32)
    if shape_of("weight_scale", weight_scale) != (experts, n, 1):
        check_shape("weight_scale", weight_scale, experts, n)

    padding = integer("token_padding_size", token_padding_size)
    if padding < 0:
        raise ValueError(f"token_padding_size must be 0 or more; got {padding}")
    hint = gemm.row_hint("max_tokens", max_tokens)
    x, out = input, ffn_out
    if padding and rows != experts * padding:
        # A slice is a view only in eager mode.
        if not (0 < experts * padding < rows and paddle.in_dynamic_mode()):
            raise ValueError(
                f"token_padding_size {padding} with {experts} experts needs an input of "
                f"{experts * padding} rows; got {rows}"
            )
        x, out = first_rows(input, experts * padding), first_rows(ffn_out, experts * padding)
    options = gemm.options(
        "sparse_fp8",
        n,
        k,
        out_dtype="bfloat16" if is_bfloat16 else "float16",
        grouping="masked" if padding else "offsets",
        expected_rows=min(hint, padding),  # with offsets, rows / E is the better guess
    )
    scale, groups = contiguous("weight_scale", weight_scale), contiguous("tokens", tokens)
    result = gemm.launch(options, x, None, weight, scale, sparse_idx, groups, out=out)
    return result if out is ffn_out else ffn_out


def wfp8afp8_gemm_sparse_idx_convert(
    sparse_idx: paddle.Tensor, batch: int, M: int, K: int
) -> paddle.Tensor:
    """Turn uint8 codes, tiled as [batch, M/128, K/128, 128, 32], into int32 [batch, M, K/32].

    The work is done on the host, and the result is on the device that the codes were on.
    """
    shape = list(shape_of("sparse_idx", sparse_idx))
    check_dtype("sparse_idx", sparse_idx, "uint8")
    for name, size, multiple in (("batch", batch, 1), ("M", M, TILE), ("K", K, TILE)):
        if integer(name, size) <= 0 or size % multiple:
            raise ValueError(f"{name} must be a positive multiple of {multiple}; got {size}")
    codes = to_numpy(sparse_idx)
    if codes.size != batch * M * K // 4:
        raise ValueError(
            f"sparse_idx must hold [{batch}, {M // TILE}, {K // TILE}, 128, 32] codes; got {shape}"
        )
    if codes.max() >= len(NIBBLE_OF_CODE):
        raise ValueError(f"sparse_idx must hold codes from 0 to 5; got {codes.max()}")
    words = np.empty((batch * M // TILE, K // TILE, 512), np.int32)
    for band, band_codes in enumerate(codes.reshape(len(words), -1, TILE, 32)):
        words[band] = tile_metadata(NIBBLE_OF_CODE.take(band_codes))
    return to_paddle(words.reshape(batch, M, K // 32), sparse_idx.place)


@known_as(x="a", w="b", x_scale="scale_a", w_scale="scale_b")
def cutlass_scaled_mm(
    a: paddle.Tensor,
    b: paddle.Tensor,
    scale_a: paddle.Tensor,
    scale_b: paddle.Tensor,
    out_dtype: Any,
    bias: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """FP8 [M, K] times FP8 [N, K], each with one scale or one per row."""
    return scaled_gemm(a, b, scale_a, scale_b, out_dtype, bias)
