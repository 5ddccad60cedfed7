"""A linear layer with a quantized weight."""

from collections.abc import Sequence
from typing import Any

import paddle

from ..operators import linear
from ..operators.static import untranslated
from ..operators.weight import PackedWeight
from . import migration
from .packed import PackedLayer, SmLimit, checked_bias, empty_weight, placeholder, weight_shape


class QuantLinear(PackedLayer, SmLimit):
    """`x @ weight.T + bias`, for bfloat16, float16 or float32 `x` of shape [..., K].

    The result has the dtype of `x`; a float32 one has been rounded to bfloat16.

    Args:
        weight: [N, K], in any format.
        bias: [N], in float32, bfloat16 or float16.
        promote, batch_invariant: as for `matmul`.
        max_sms: the first value of the attribute of that name.
    """

    def __init__(
        self,
        weight: PackedWeight,
        bias: paddle.Tensor | None = None,
        *,
        promote: bool = True,
        batch_invariant: bool = False,
        max_sms: int | None = None,
    ) -> None:
        n, _ = weight_shape("weight", weight, "N", "K")
        super().__init__(weight, checked_bias("bias", bias, n))
        self._configure(promote=promote, batch_invariant=batch_invariant, max_sms=max_sms)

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
        sums = {"promote": self._promote, "batch_invariant": self._batch_invariant}
        return sums | {"max_sms": self.max_sms and int(self.max_sms)}

    def become(self, other: "QuantLinear") -> None:
        """Take another layer's weight, bias and options. Hooks and references stay valid."""
        self.hold(other.weight, other.bias)
        self._configure(**other.options)

    def _configure(self, *, promote: bool, batch_invariant: bool, max_sms: int | None) -> None:
        self._promote, self._batch_invariant = bool(promote), bool(batch_invariant)
        n, k = self.shape
        self._fixed_options = (
            f"format={self.format} n={n} k={k} fast_sum={int(not promote)} "
            f"batch_invariant={int(self._batch_invariant)}"
        )
        self.max_sms = max_sms

    @untranslated
    def forward(
        self, x: paddle.Tensor | None = None, *, input: paddle.Tensor | None = None
    ) -> paddle.Tensor:
        """`input` is what `nn.Linear` calls `x`, and a model may pass it by that name."""
        if input is not None:
            if x is not None:
                raise TypeError("x and input are two names for one argument; give only one")
            x = input
        return linear.launch(self._options, self.entry.shape[1], x, self.operands())


DEFAULTS: dict[str, Any] = dict(QuantLinear.__init__.__kwdefaults__ or {})  # of its options
