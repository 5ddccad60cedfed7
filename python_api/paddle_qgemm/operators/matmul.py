"""Multiplying activations by a packed weight."""

from functools import lru_cache
from typing import Any

import paddle

from .. import formats
from ..formats.tiling import ALIGNMENT, TILE, Shape, round_up, tiles
from . import gemm
from .arguments import DYNAMIC, contiguous, fits, shape_of
from .static import untranslated
from .weight import PackedWeight


@untranslated
def matmul(
    x: paddle.Tensor,
    x_scale: paddle.Tensor | None,
    weight: PackedWeight,
    *,
    offsets: paddle.Tensor | None = None,
    counts: paddle.Tensor | None = None,
    expert_index: paddle.Tensor | None = None,
    bias: paddle.Tensor | None = None,
    out: paddle.Tensor | None = None,
    out_dtype: Any = None,
    promote: bool = True,
    batch_invariant: bool = False,
    expected_rows: int | None = None,
    max_sms: int | None = None,
) -> paddle.Tensor:
    """Return `(x * x_scale) @ weight.T + bias`, rounded once, with shape [..., N].

    A weight of several experts needs one of `offsets`, `counts` and `expert_index`, which are int32
    and stay on the device. Rows of no expert are left as they are in `out`, or uninitialized.

    Args:
        x: FP8 [..., K]; K may be padded to a multiple of 16, as `quantize` does. A weight-only
            format takes bfloat16 or float16 instead.
        x_scale: float32. For block_fp8, one per 1x128 or 128x128 block, with any strides.
            Otherwise one per row or one in all; with sparse_fp8 or 16-bit `x` it may be None.
        weight: [N, K] or [E, N, K].
        offsets: [E + 1]; expert e has rows `offsets[e]` to `offsets[e + 1]`.
        counts: [E]; `x` is [E, capacity, K], and expert e has the first `counts[e]` rows of `x[e]`.
        expert_index: each row's expert, or -1 for padding.
        bias: [N] or [E, N], in float32, bfloat16 or float16.
        out: a contiguous tensor to write and return.
        out_dtype: bfloat16 or float16; by default that of `out` or of a 16-bit `x`, or bfloat16.
        promote: False lets sparse_fp8, fp8 and mxfp4 keep the whole sum in the tensor core, which
            is a little faster in prefill, and loses several percent on long sums of one sign.
        batch_invariant: make each row's result independent of the other rows.
        expected_rows: how many rows an expert usually has. It guides the choice of kernels.
        max_sms: the most SMs to occupy, so that other streams can run; by default all.
    """
    if not isinstance(weight, PackedWeight):
        raise TypeError(
            f"weight must be a PackedWeight, as pack_weight returns; got {type(weight).__name__}"
        )
    grouping, groups = _grouping(offsets, counts, expert_index)
    x_shape = shape_of("x", x)
    if out is None and out_dtype is None and x.dtype == paddle.float16:
        out_dtype = paddle.float16
    axes, options = _plan(
        weight.format,
        weight.shape,
        grouping,
        x_shape,
        None if x_scale is None else shape_of("x_scale", x_scale),
        None if out is None else shape_of("out", out),
        gemm.output_dtype(out, out_dtype),
        bool(promote),
        bool(batch_invariant),
        0 if expected_rows is None else gemm.row_hint("expected_rows", expected_rows),
        0 if max_sms is None else gemm.sm_limit(max_sms),
    )
    x_scale = gemm.readable("x_scale", x_scale, axes)
    tensors = weight.tensors
    data, scale, meta = tensors["data"], tensors["scale"], tensors.get("meta")
    return gemm.launch(options, x, x_scale, data, scale, meta, groups, bias, out)


def _grouping(offsets: Any, counts: Any, expert_index: Any) -> tuple[str, Any]:
    if counts is None and expert_index is None:
        return ("dense", None) if offsets is None else ("offsets", contiguous("offsets", offsets))
    if offsets is None and expert_index is None:
        return "masked", contiguous("counts", counts)
    if offsets is None and counts is None:
        return "row_index", contiguous("expert_index", expert_index)
    raise ValueError("offsets, counts and expert_index each define the groups; give only one")


@lru_cache(maxsize=4096)  # checking costs more than the rest of the call, and shapes repeat
def _plan(
    format: str,
    weight: Shape,
    grouping: str,
    x: Shape,
    x_scale: Shape | None,
    out: Shape | None,
    out_dtype: str,
    promote: bool,
    batch_invariant: bool,
    expected_rows: int,
    max_sms: int,
) -> tuple[str, str]:
    """Check the shapes of a call. Return the axes of `x_scale`, and the operator's options."""
    traits = formats.get(format)
    n, k = weight[-2:]
    rows = x[:-1]
    if not x or x[-1] not in (k, round_up(k, ALIGNMENT), DYNAMIC):
        raise ValueError(f"x must have the weight's K, {k}, as its last axis; got {list(x)}")
    if out is not None and not fits(out, (*rows, n)):
        raise ValueError(f"out must have shape {[*rows, n]}; got {list(out)}")
    # Rows that lie end to end would be taken for equal capacities, and meet the wrong experts.
    if grouping == "masked" and len(x) != 3:
        raise ValueError(
            f"with counts, x must have shape [{(1, *weight)[-3]}, capacity, K]; got {list(x)}. "
            "For rows with no padding between the experts, give offsets"
        )

    row_axes = "er" if grouping == "masked" else "r" if rows else ""
    axes, shared_rows = "", 1
    if x_scale is None:
        if traits.needs_x_scale:
            raise TypeError(f"x_scale must be a Paddle tensor for a {format} weight; got None")
    elif traits.x_granularity == "block":
        axes = row_axes + "k"
        shared_rows = _rows_per_block_scale(format, x_scale, rows, k, row_axes)
    else:
        axes = gemm.row_scale_axes("x_scale", x_scale, rows, row_axes)

    return axes, gemm.options(
        format,
        n,
        k,
        out_dtype=out_dtype,
        grouping=grouping,
        x_scale_axes=axes,
        x_scale_rows=shared_rows,
        w_scale_axes=gemm.packed_scale_axes(traits, weight),
        promote=promote,
        batch_invariant=batch_invariant,
        expected_rows=expected_rows,
        max_sms=max_sms,
    )


def _rows_per_block_scale(format: str, shape: Shape, rows: Shape, k: int, row_axes: str) -> int:
    per_row = (*rows, tiles(k))
    if fits(shape, per_row):
        return 1
    wanted = f"{list(per_row)} (one per 1x128 block)"
    if rows and len(rows) == len(row_axes) and rows[-1] != DYNAMIC:
        per_tile = (*rows[:-1], tiles(rows[-1]), tiles(k))
        if fits(shape, per_tile):
            return TILE
        wanted += f" or {list(per_tile)} (one per 128x128 block)"
    raise ValueError(f"x_scale for a {format} weight must have shape {wanted}; got {list(shape)}")
