"""The two GEMMs that several peers have under different names."""

from typing import Any

from .. import _gemm
from .._arguments import DYNAMIC, axes_of, check_contiguous, check_shape, contiguous
from ..formats.tiling import TILE, tiles

_GROUPS_NAME = {"offsets": "offsets", "masked": "counts", "row_index": "expert_index"}


def scaled_gemm(x: Any, w: Any, x_scale: Any, w_scale: Any, out_dtype: Any, bias: Any) -> Any:
    """The fp8 format on a plain [N, K] weight."""
    n, k = axes_of("w", w, "N", "K")
    m, _ = axes_of("x", x, "M", "K")
    check_shape("x", x, m, k)
    check_contiguous("w", w)
    x_scales = _gemm.row_scales("x_scale", x_scale, [m])
    if getattr(w_scale, "shape", None) == [1, n]:
        w_scales = _gemm.scales("w_scale", w_scale, "kr")
    else:
        w_scales = _gemm.row_scales("w_scale", w_scale, [n])
    return _gemm.gemm("fp8", n, k, x, x_scales, w, w_scales, bias=bias, out_dtype=out_dtype)


def block_gemm(
    x: Any,
    w: Any,
    x_scale: Any,
    w_scale: Any,
    out: Any,
    *,
    out_dtype: Any = None,
    modes: tuple[str, str] = ("K", "K"),
    x_scale_rows: int = 1,
    grouping: str = "dense",
    groups: Any = None,
    expected_rows: int = 0,
) -> Any:
    """The block_fp8 format on a plain weight. `modes` are those of x's and of w's scales."""
    *experts, n, k = axes_of("w", w, *("NK" if grouping == "dense" else "ENK"))
    masked = grouping == "masked"
    m = axes_of("x", x, *(("E", "capacity", "K") if masked else "MK"))[-2]
    x_experts = experts if masked else []
    check_shape("x", x, *x_experts, m, k)
    check_contiguous("w", w)
    if out is not None:
        check_shape("out", out, *x_experts, m, n)
    scale_rows = tiles(m) if x_scale_rows == TILE and m != DYNAMIC else m
    return _gemm.gemm(
        "block_fp8",
        n,
        k,
        x,
        _block_scales("x_scale", x_scale, x_experts, scale_rows, k, modes[0]),
        w,
        _block_scales("w_scale", w_scale, experts, tiles(n), k, modes[1]),
        x_scale_rows=x_scale_rows,
        grouping=grouping,
        groups=None if grouping == "dense" else contiguous(_GROUPS_NAME[grouping], groups),
        out=out,
        out_dtype=out_dtype,
        expected_rows=expected_rows,
    )


def _block_scales(
    name: str, tensor: Any, experts: list[int], rows: int, k: int, mode: str
) -> _gemm.Scales:
    axes, lengths = ("rk", (rows, tiles(k))) if mode == "K" else ("kr", (tiles(k), rows))
    check_shape(name, tensor, *experts, *lengths)
    return _gemm.scales(name, tensor, "e" * len(experts) + axes)
