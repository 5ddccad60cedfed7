"""The two GEMMs that several peers have under different names."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..formats.tiling import TILE, tiles
from ..operators import gemm
from ..operators.arguments import DYNAMIC, axes_of, check_shape, contiguous, shape_of

_GROUPS_NAME = {"offsets": "offsets", "masked": "counts", "row_index": "expert_index"}


def scaled_gemm(x: Any, w: Any, x_scale: Any, w_scale: Any, out_dtype: Any, bias: Any) -> Any:
    """The fp8 format on a plain [N, K] weight."""
    n, k = axes_of("w", w, "N", "K")
    m, _ = axes_of("x", x, "M", "K")
    check_shape("x", x, m, k)
    x_scale, x_axes = row_scales("x_scale", x_scale, m)
    w_scale, w_axes = row_scales("w_scale", w_scale, n)
    options = gemm.options(
        "fp8",
        n,
        k,
        out_dtype=gemm.output_dtype(None, out_dtype),
        x_scale_axes=x_axes,
        w_scale_axes=w_axes,
    )
    return gemm.launch(options, x, x_scale, w, w_scale, bias=bias)


def row_scales(name: str, scales: Any, rows: int) -> tuple[Any, str]:
    """One scale, or a vector of them, which may stand as a column or lie as a row."""
    shape = shape_of(name, scales)
    axes = "kr" if shape == (1, rows) else gemm.row_scale_axes(name, shape, (rows,))
    return gemm.readable(name, scales, axes), axes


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
    bias: Any = None,
    batch_invariant: bool = False,
) -> Any:
    """The block_fp8 format on a plain weight. `modes` are those of x's and of w's scales."""
    *experts, n, k = axes_of("w", w, *("NK" if grouping == "dense" else "ENK"))
    masked = grouping == "masked"
    m = axes_of("x", x, *(("E", "capacity", "K") if masked else "MK"))[-2]
    x_experts = experts if masked else []
    check_shape("x", x, *x_experts, m, k)
    if out is not None:
        check_shape("out", out, *x_experts, m, n)
    scale_rows = tiles(m) if x_scale_rows == TILE and m != DYNAMIC else m
    x_scale, x_axes = _block_scales("x_scale", x_scale, x_experts, scale_rows, k, modes[0])
    w_scale, w_axes = _block_scales("w_scale", w_scale, experts, tiles(n), k, modes[1])
    options = gemm.options(
        "block_fp8",
        n,
        k,
        out_dtype=gemm.output_dtype(out, out_dtype),
        grouping=grouping,
        x_scale_axes=x_axes,
        x_scale_rows=x_scale_rows,
        w_scale_axes=w_axes,
        expected_rows=expected_rows,
        batch_invariant=bool(batch_invariant),
    )
    if grouping != "dense":
        groups = contiguous(_GROUPS_NAME[grouping], groups)
    return gemm.launch(options, x, x_scale, w, w_scale, groups=groups, bias=bias, out=out)


def rows_per_scale(name: str, granularity: Sequence[int]) -> int:
    """Read the rows, channels and K that share a scale."""
    sizes = tuple(granularity) if isinstance(granularity, Iterable) else ()
    if sizes not in ((1, TILE, TILE), (TILE, TILE, TILE)):
        raise ValueError(f"{name} must be (1, 128, 128) or (128, 128, 128); got {granularity!r}")
    return int(sizes[0])


def _block_scales(
    name: str, tensor: Any, experts: list[int], rows: int, k: int, mode: str
) -> tuple[Any, str]:
    axes, lengths = ("rk", (rows, tiles(k))) if mode == "K" else ("kr", (tiles(k), rows))
    check_shape(name, tensor, *experts, *lengths)
    axes = "e" * len(experts) + axes
    return gemm.readable(name, tensor, axes), axes
