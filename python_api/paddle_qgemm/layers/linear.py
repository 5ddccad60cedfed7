"""A linear layer that quantizes its input."""

import paddle

from ..operators import native
from ..operators.arguments import check_dtype, check_shape, contiguous
from ..operators.static import untranslated
from ..operators.weight import PackedWeight
from .packed import PackedLayer, weight_shape


class QuantLinear(PackedLayer):
    """`x @ weight.T + bias`, for bfloat16, float16 or float32 `x` of shape [..., K].

    The result has the dtype of `x`; a float32 one has been rounded to bfloat16.

    Args:
        weight: [N, K], in any format.
        bias: [N], in float32, bfloat16 or float16.
        promote, batch_invariant: as for `matmul`.
    """

    def __init__(
        self,
        weight: PackedWeight,
        bias: paddle.Tensor | None = None,
        *,
        promote: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        n, _ = weight_shape("weight", weight, "N", "K")
        super().__init__(weight, promote, batch_invariant)
        if bias is not None:
            check_shape("bias", bias, n)
            check_dtype("bias", bias, "float32", "bfloat16", "float16")
            bias = contiguous("bias", bias)
        self._keep("bias", bias)

    @untranslated
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        self._check_input(x)
        x = contiguous("x", x)
        granularity = "block" if self._block_scales else "token"
        # Column-major scales are read fastest, but only a matrix has one axis of rows.
        xs_axes = "kr" if self._block_scales and x.ndim == 2 else "rk" if x.ndim > 1 else "k"
        xq, xs = native.run("qgemm_quantize", x, None, None, granularity, xs_axes == "kr", False)
        out_dtype = "float16" if x.dtype == paddle.float16 else "bfloat16"
        y = self._multiply(xq, xs, xs_axes, out_dtype=out_dtype, bias=self.bias)
        if x.dtype == paddle.float32:
            y = native.run("qgemm_combine", x, y, None, None)[0]
        return y
