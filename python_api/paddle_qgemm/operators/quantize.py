"""Quantizing activations."""

import paddle

from . import native
from .arguments import contiguous, transposed
from .static import untranslated


@untranslated
def quantize(
    x: paddle.Tensor,
    granularity: str,
    *,
    scale: paddle.Tensor | None = None,
    counts: paddle.Tensor | None = None,
    scale_order: str = "row",
    power_of_two: bool = False,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Quantize activations to FP8, so that `x` is close to `xq * xs`.

    Args:
        x: bfloat16, float16 or float32, [..., K].
        granularity: what shares a scale: "tensor", "token" (a row) or "block" (128 of a row).
        scale: with "tensor", one float32 to use in place of the largest magnitude / 448.
        counts: int32 [E], for `x` of [E, capacity, K]: only so many rows of each expert count.
        scale_order: "column" stores block scales column-major; their shape stays the same.
        power_of_two: round the scales up to powers of two.

    Returns:
        `xq`, whose K is padded with zeros to a multiple of 16, and float32 `xs`, of shape [1],
        [..., 1] or [..., ceil(K / 128)].
    """
    if granularity not in ("tensor", "token", "block"):
        raise ValueError(f"granularity must be 'tensor', 'token' or 'block'; got {granularity!r}")
    if scale_order not in ("row", "column"):
        raise ValueError(f"scale_order must be 'row' or 'column'; got {scale_order!r}")
    x = contiguous("x", x)
    if counts is not None:
        counts = contiguous("counts", counts)

    if scale is not None:
        if granularity != "tensor":
            raise ValueError(f"scale goes with granularity 'tensor' only; got {granularity!r}")
        if power_of_two:
            raise ValueError("power_of_two rounds computed scales, so it cannot go with scale=")
        static = contiguous("scale", scale)
        return native.run("qgemm_quantize", x, static, counts, "static", False, False)[0], scale

    # A static graph has no strides, so there the order cannot be told and stays row-major.
    column_major = (
        scale_order == "column"
        and granularity == "block"
        and paddle.in_dynamic_mode()
        and x.ndim > 1
    )
    xq, xs = native.run(
        "qgemm_quantize", x, None, counts, granularity, column_major, bool(power_of_two)
    )
    return xq, transposed(xs) if column_major else xs
