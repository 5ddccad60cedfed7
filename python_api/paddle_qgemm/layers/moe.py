"""A mixture of gated experts, from routing to the weighted sum."""

from typing import Any

import paddle
from paddle import nn

from ..formats.checks import MAX_EXPERTS
from ..formats.tiling import ALIGNMENT, round_up
from ..operators import gemm, moe
from ..operators.arguments import DYNAMIC, integer, shape_of
from ..operators.static import untranslated
from ..operators.weight import PackedWeight
from .packed import PackedLayer, checked_bias, weight_shape


class QuantMoE(nn.Layer):
    """Sums `topk_weights[t, j] * expert(x[t])` over the experts `topk_ids[t, j]` that it holds.

    An expert is `down(activation(gate(x), up(x)))`. Any other id, such as -1, adds nothing.

    Args:
        gate_up: [E, 2 I, H], gate first.
        down: [E, H, I]. Its format may differ from that of `gate_up`.
        gate_up_bias, down_bias: [E, 2 I] and [E, H], in float32, bfloat16 or float16.
        activation: "swiglu" is `silu(g) * u`, gpt-oss's "swiglu_oai" is
            `g * sigmoid(1.702 g) * (u + 1)`, and "geglu_tanh" is `gelu(g) * u` in the tanh form.
        limit: clamps the gate from above, and up on both sides, before the activation.
        first_expert: the id of the first of these E experts.
        total_experts: how many the router chooses among. It guides the choice of kernels.
        promote, batch_invariant: as for `matmul`.
        max_sms: the first value of the attribute of that name.
    """

    _max_sms: int | None
    _options: str  # the operator's attribute

    def __init__(
        self,
        gate_up: PackedWeight,
        down: PackedWeight,
        *,
        gate_up_bias: paddle.Tensor | None = None,
        down_bias: paddle.Tensor | None = None,
        activation: str = "swiglu",
        limit: float | None = None,
        first_expert: int = 0,
        total_experts: int | None = None,
        promote: bool = False,
        batch_invariant: bool = False,
        max_sms: int | None = None,
    ) -> None:
        super().__init__()
        gate_up_shape = weight_shape("gate_up", gate_up, "E", "2 I", "H")
        experts, hidden, inner = weight_shape("down", down, "E", "H", "I")
        if gate_up_shape != (experts, 2 * inner, hidden):
            raise ValueError(
                f"gate_up must have shape {[experts, 2 * inner, hidden]}, to go with down's "
                f"{list(down.shape)}; got {list(gate_up_shape)}"
            )
        first = integer("first_expert", first_expert)
        if not 0 <= first <= MAX_EXPERTS:
            raise ValueError(f"first_expert must be from 0 to {MAX_EXPERTS}; got {first_expert}")
        end = first + experts
        total = end if total_experts is None else integer("total_experts", total_experts)
        if total < end:
            raise ValueError(f"total_experts must be at least {end}; got {total_experts}")

        gate_up_bias = checked_bias("gate_up_bias", gate_up_bias, experts, 2 * inner)
        down_bias = checked_bias("down_bias", down_bias, experts, hidden)
        self.gate_up = PackedLayer(gate_up, gate_up_bias, promote)
        self.down = PackedLayer(down, down_bias, promote)
        # The keywords that decide what is computed, and those that decide only how.
        self._computation = {
            **moe.activation_options(activation, limit),
            "first_expert": first,
            "total_experts": min(total, gemm.INT32_MAX),
        }
        self._tuning = {
            "promote": int(bool(promote)),
            "batch_invariant": int(bool(batch_invariant)),
        }
        sizes = {
            "gate_up_format": gate_up.format,
            "down_format": down.format,
            "hidden": hidden,
            "inner": inner,
        }
        words = sizes | self._computation | self._tuning
        self._fixed_options = " ".join(f"{key}={value}" for key, value in words.items())
        self.max_sms = max_sms

    @property
    def max_sms(self) -> int | None:
        """The most SMs that the GEMMs occupy, or None for all. It may be set between calls."""
        return self._max_sms

    @max_sms.setter
    def max_sms(self, max_sms: int | None) -> None:
        options = f"{self._fixed_options} max_sms={gemm.sm_limit(max_sms)}"
        # Layer.__setattr__ takes microseconds, and an engine may come here before every call.
        self.__dict__.update(_max_sms=max_sms, _options=options)

    @untranslated
    def forward(
        self,
        x: paddle.Tensor,
        topk_ids: paddle.Tensor,
        topk_weights: paddle.Tensor,
        *,
        x_scale: paddle.Tensor | None = None,
        out_dtype: Any = None,
    ) -> paddle.Tensor:
        """Return [..., H].

        Args:
            x: [..., H], in bfloat16, float16 or float32; or in FP8, with `x_scale`.
            topk_ids, topk_weights: [..., top_k].
            x_scale: float32, one per token or one per 1x128 block, with any strides.
            out_dtype: bfloat16, float16 or float32; by default that of `x`, or bfloat16 for FP8.
        """
        if not paddle.in_dynamic_mode():
            self._check_width(x)
        options = self._options
        if out_dtype is not None:
            options += f" out_dtype={moe.output_dtype(out_dtype, 'bfloat16', 'float16', 'float32')}"
        return moe.routed(options, x, x_scale, topk_ids, topk_weights, self._expert_tensors())

    @untranslated
    def masked(
        self,
        x: paddle.Tensor,
        counts: paddle.Tensor,
        x_scale: paddle.Tensor | None = None,
        *,
        expected_rows: int | None = None,
        out_dtype: Any = None,
    ) -> paddle.Tensor:
        """Run expert e on the first `counts[e]` rows of `x[e]`. The other rows are uninitialized.

        Args:
            x: [E, capacity, H], like the result. It is in FP8 if `x_scale` is given.
            counts: int32 [E]. It stays on the device.
            x_scale: float32, one per token or one per 1x128 block, with any strides.
            expected_rows: how many rows an expert usually has. It guides the choice of kernels.
            out_dtype: bfloat16 or float16; by default float16 only if `x` is.
        """
        if not paddle.in_dynamic_mode():
            self._check_width(x)
        options = self._options
        if out_dtype is not None:
            options += f" out_dtype={moe.output_dtype(out_dtype, 'bfloat16', 'float16')}"
        if expected_rows is not None:
            options += f" expected_rows={gemm.row_hint('expected_rows', expected_rows)}"
        return moe.masked(options, x, x_scale, counts, self._expert_tensors())

    def _check_width(self, x: paddle.Tensor) -> None:
        """The operator checks only when a graph runs, as an error in shape inference aborts."""
        shape, hidden = shape_of("x", x), self.down._shape[1]
        if not shape or shape[-1] not in (hidden, round_up(hidden, ALIGNMENT), DYNAMIC):
            raise ValueError(f"x must have shape [..., {hidden}]; got {list(shape)}")

    def _expert_tensors(self) -> tuple[Any, ...]:
        layers = self._sub_layers  # as in PackedLayer._inputs
        return layers["gate_up"]._inputs() + layers["down"]._inputs()
