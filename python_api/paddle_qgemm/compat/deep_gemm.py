"""DeepGEMM's block-FP8 calls, under its names and those of earlier FastDeploy releases.

Each writes `out` and returns it. DeepGEMM's keywords `b`, `d` and `grouped_layout` stand for `w`,
`out` and `m_indices`. `compiled_dims` and `disable_ue8m0_cast` change no result on Hopper, and
`ensure_zero_padding` and `expected_m_for_psum_layout` none without `use_psum_layout`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import paddle

from ..formats.tiling import TILE, round_up
from ..operators.arguments import first_rows, shape_of
from ..operators.gemm import row_hint
from ._names import known_as
from ._shared import block_gemm, rows_per_scale

__all__ = [
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "gemm_fp8_fp8_bf16_nt",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
]

_Scaled = tuple[paddle.Tensor, paddle.Tensor]
_Sizes = Sequence[int] | None

_SCALE_ROWS_MULTIPLE = 4  # FastDeploy's quantizers pad a column of scales to 16 bytes

_deep_gemm_names = known_as(
    also={"b": "w", "d": "out", "grouped_layout": "m_indices", "lhs": "a", "rhs": "w"},
    x="a",
    x_scale="a_scale",
    counts="masked_m",
    expert_index="m_indices",
)


@_deep_gemm_names
def fp8_gemm_nt(
    a: _Scaled,
    w: _Scaled,
    out: paddle.Tensor,
    c: None = None,
    recipe: _Sizes = None,
    *,
    recipe_a: _Sizes = None,
    recipe_b: _Sizes = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: None = None,
    epilogue: None = None,
    bias: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """`a` is ([M, K], [M, K/128]) and `w` is ([N, K], [N/128, K/128]); scales have any strides."""
    if c is not None:
        raise ValueError(
            "c must be None: on Hopper, DeepGEMM too adds to no product of 128x128 weight scales. "
            "For a vector, pass bias="
        )
    _check_absent(alpha=alpha, epilogue=epilogue)
    return _multiply(a, w, out, _scale_rows(recipe, recipe_a, recipe_b), bias=bias)


@_deep_gemm_names
def m_grouped_fp8_gemm_nt_contiguous(
    a: _Scaled,
    w: _Scaled,
    out: paddle.Tensor,
    m_indices: paddle.Tensor,
    recipe: _Sizes = None,
    *,
    recipe_a: _Sizes = None,
    recipe_b: _Sizes = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: None = None,
) -> paddle.Tensor:
    """`w` has a leading E axis, and int32 `m_indices` gives each row's expert, -1 for padding."""
    if use_psum_layout:
        raise ValueError("use_psum_layout must be False: give each row's expert")
    _check_absent(epilogue=epilogue)
    rows = _scale_rows(recipe, recipe_a, recipe_b)
    return _multiply(a, w, out, rows, grouping="row_index", groups=m_indices)


@_deep_gemm_names
def m_grouped_fp8_gemm_nt_masked(
    a: _Scaled,
    w: _Scaled,
    out: paddle.Tensor,
    masked_m: paddle.Tensor,
    expected_m: int,
    recipe: _Sizes = None,
    *,
    recipe_a: _Sizes = None,
    recipe_b: _Sizes = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    epilogue: None = None,
) -> paddle.Tensor:
    """`a`, `w` and `out` have a leading E axis, and int32 `masked_m` counts each expert's rows."""
    _check_absent(epilogue=epilogue)
    rows, hint = _scale_rows(recipe, recipe_a, recipe_b), row_hint("expected_m", expected_m)
    return _multiply(a, w, out, rows, grouping="masked", groups=masked_m, expected_rows=hint)


fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked

# These had the keywords `lhs` and `rhs`.
gemm_fp8_fp8_bf16_nt = fp8_gemm_nt
m_grouped_gemm_fp8_fp8_bf16_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_gemm_fp8_fp8_bf16_nt_masked = m_grouped_fp8_gemm_nt_masked


def _check_absent(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} must be None: these kernels store the plain product")


def _scale_rows(recipe: _Sizes, recipe_a: _Sizes, recipe_b: _Sizes) -> int:
    """The rows of `a` that share a scale."""
    if recipe_a is None and recipe_b is None:
        return 1 if recipe is None else rows_per_scale("recipe", recipe)
    if recipe is not None:
        raise ValueError("recipe must be None if recipe_a and recipe_b are given")
    a, b = (tuple(each) if isinstance(each, Iterable) else () for each in (recipe_a, recipe_b))
    if a not in ((1, TILE), (TILE, TILE)):
        raise ValueError(f"recipe_a must be (1, 128) or (128, 128); got {recipe_a!r}")
    if b != (TILE, TILE):
        raise ValueError(f"recipe_b must be (128, 128); got {recipe_b!r}")
    return int(a[0])


def _multiply(
    a: _Scaled, w: _Scaled, out: paddle.Tensor, scale_rows: int, **options: Any
) -> paddle.Tensor:
    for name, pair in (("a", a), ("w", w)):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(f"{name} must be a pair (values, scales); got {type(pair).__name__}")
    shape_of("out", out)  # not optional here
    a_scale = _without_padding(*a) if scale_rows == 1 else a[1]
    return block_gemm(a[0], w[0], a_scale, w[1], out, x_scale_rows=scale_rows, **options)


def _without_padding(x: Any, scales: Any) -> Any:
    shape, scale_shape = shape_of("x", x), shape_of("x_scale", scales)
    if len(shape) == len(scale_shape) >= 2:
        rows = shape[-2]
        if 0 < rows < scale_shape[-2] == round_up(rows, _SCALE_ROWS_MULTIPLE):
            return first_rows(scales, rows, axis=len(shape) - 2)
    return scales
