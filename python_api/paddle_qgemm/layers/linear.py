"""A linear layer that quantizes its input."""

from collections.abc import Sequence
from typing import Any

import paddle

from .. import formats
from ..operators import gemm, native
from ..operators.arguments import DYNAMIC, contiguous, shape_of
from ..operators.static import untranslated
from ..operators.weight import PackedWeight
from . import migration
from .packed import PackedLayer, checked_bias, empty_weight, placeholder, weight_shape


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
        super().__init__(weight, checked_bias("bias", bias, n))
        self._configure(promote=promote, batch_invariant=batch_invariant)

    @classmethod
    def empty(
        cls, shape: Sequence[int], format: str, *, bias: bool = False, **options: Any
    ) -> "QuantLinear":
        """Make a layer of shape (N, K) for `load_model` or `set_state_dict` to fill."""
        weight = empty_weight(format, shape, "N", "K")
        return cls(weight, placeholder(weight.shape[:1]) if bias else None, **options)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)
        if (options := migration.linear_options(fields)) is not None:
            self._configure(**DEFAULTS | options)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that build this layer again."""
        return {"promote": self._promote, "batch_invariant": self._batch_invariant}

    def become(self, other: "QuantLinear") -> None:
        """Take another layer's weight, bias and options. Hooks and references stay valid."""
        self.hold(other.weight, other.bias)
        self._configure(**other.options)

    def _configure(self, *, promote: bool, batch_invariant: bool) -> None:
        traits = formats.get(self.format)
        gemm.check_promote(traits, promote)
        self._promote, self._batch_invariant = bool(promote), bool(batch_invariant)
        self._block_scales = traits.x_granularity == "block"
        self._scale_axes = gemm.packed_scale_axes(traits, self.shape)

    @untranslated
    def forward(
        self, x: paddle.Tensor | None = None, *, input: paddle.Tensor | None = None
    ) -> paddle.Tensor:
        """`input` is what `nn.Linear` calls `x`, and a model may pass it by that name."""
        if input is not None:
            if x is not None:
                raise TypeError("x and input are two names for one argument; give only one")
            x = input
        shape, (n, k) = shape_of("x", x), self.entry.shape
        if not shape or shape[-1] not in (k, DYNAMIC):
            raise ValueError(f"x must have shape [..., {k}]; got {list(shape)}")
        x = contiguous("x", x)
        granularity = "block" if self._block_scales else "token"
        # Column-major scales are read fastest, but only a matrix has one axis of rows.
        xs_axes = "kr" if self._block_scales and x.ndim == 2 else "rk" if x.ndim > 1 else "k"
        xq, xs = native.run("qgemm_quantize", x, None, None, granularity, xs_axes == "kr", False)
        options = gemm.options(
            self.entry.format,
            n,
            k,
            out_dtype="float16" if x.dtype == paddle.float16 else "bfloat16",
            x_scale_axes=xs_axes,
            w_scale_axes=self._scale_axes,
            promote=self._promote,
            batch_invariant=self._batch_invariant,
        )
        data, meta, scale, bias = self.operands()
        y = gemm.launch(options, xq, xs, data, scale, meta, bias=bias)
        if x.dtype == paddle.float32:
            y = native.run("qgemm_combine", x, y, None, None)[0]
        return y


DEFAULTS: dict[str, Any] = dict(QuantLinear.__init__.__kwdefaults__ or {})  # of its options
