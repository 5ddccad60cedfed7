"""A mixture of gated experts, from routing to the weighted sum."""

from collections.abc import Sequence
from typing import Any, Literal

import paddle
from paddle import nn

from ..formats.checks import MAX_EXPERTS
from ..formats.tiling import ALIGNMENT, round_up
from ..operators import gemm, moe
from ..operators.arguments import DYNAMIC, integer, shape_of
from ..operators.static import untranslated
from ..operators.weight import PackedWeight
from ..storage.formula import ROLES, Formula
from ..storage.shards import Shard
from . import migration
from .formula import RECORDED, Recorded, bias_of, default_first_expert, settle
from .packed import PackedLayer, SmLimit, checked_bias, empty_weight, placeholder, weight_shape


class QuantMoE(nn.Layer, SmLimit):
    """Sums `topk_weights[t, j] * expert(x[t])` over the experts `topk_ids[t, j]` that it holds.

    An expert is `down(activation(gate(x), up(x)))`. Any other id, such as -1, adds nothing.
    Loaded weights bring their model's activation, limit and biases, and an argument overrides only
    what it names. With neither, the experts are plain SwiGLU.

    Args:
        gate_up: [E, 2 I, H], gate first.
        down: [E, H, I]. Its format may differ from that of `gate_up`.
        gate_up_bias, down_bias: [E, 2 I] and [E, H], in float32, bfloat16 or float16.
        activation: "swiglu" is `silu(g) * u`, gpt-oss's "swiglu_oai" is
            `g * sigmoid(1.702 g) * (u + 1)`, and "geglu_tanh" is `gelu(g) * u` in the tanh form.
        limit: clamps the gate from above, and up on both sides, before the activation.
        routing: "plain" asks for the sum above, for a model whose routing does more than that.
        first_expert: the id of the first of these E experts: 0, unless `save_model` saved another.
            For an expert-parallel shard it is None, with which only `masked` runs.
        total_experts: how many the router chooses among. It guides the choice of kernels.
        promote, batch_invariant: as for `matmul`.
        max_sms: the first value of the attribute of that name.

    Attributes:
        formula: what it computes.
        overrides: those of `activation`, `limit` and `routing` that it was given.
    """

    def __init__(
        self,
        gate_up: PackedWeight,
        down: PackedWeight,
        *,
        gate_up_bias: paddle.Tensor | Recorded | None = RECORDED,
        down_bias: paddle.Tensor | Recorded | None = RECORDED,
        activation: str | Recorded = RECORDED,
        limit: float | Recorded | None = RECORDED,
        routing: Literal["plain"] | Recorded = RECORDED,
        first_expert: int | Recorded | None = RECORDED,
        total_experts: int | None = None,
        promote: bool = True,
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
        if _cut_apart(gate_up.shard, down.shard):
            raise ValueError("gate_up and down are shards of two ranks; take both from one")
        if first_expert is RECORDED:
            first_expert = default_first_expert(gate_up, down)
        first = None if first_expert is None else integer("first_expert", first_expert)
        if first is not None and not 0 <= first <= MAX_EXPERTS:
            raise ValueError(f"first_expert must be from 0 to {MAX_EXPERTS}; got {first_expert}")
        end = (first or 0) + experts
        total = end if total_experts is None else integer("total_experts", total_experts)
        if total < end:
            raise ValueError(f"total_experts must be at least {end}; got {total_experts}")

        given = {"activation": activation, "limit": limit, "routing": routing}
        self.overrides = {key: value for key, value in given.items() if value is not RECORDED}
        recorded = gate_up.formula, down.formula
        biases = {
            "gate_up": bias_of("gate_up", gate_up, gate_up_bias, recorded),
            "down": bias_of("down", down, down_bias, recorded),
        }
        formula = settle(recorded, self.overrides, [r for r in ROLES if biases[r] is not None])
        for role, weight in zip(ROLES, (gate_up, down), strict=True):
            bias = checked_bias(f"{role}_bias", biases[role], *weight.shape[:2])
            self.add_sublayer(role, PackedLayer(weight.with_entry(formula=formula), bias))
        self._configure(
            first_expert=first,
            total_experts=min(total, gemm.INT32_MAX),
            promote=promote,
            batch_invariant=batch_invariant,
            max_sms=max_sms,
        )

    @classmethod
    def empty(
        cls,
        shape: Sequence[int],
        format: str | Sequence[str],
        *,
        bias: bool = False,
        **options: Any,
    ) -> "QuantMoE":
        """Make a block for `load_model` or `set_state_dict` to fill.

        Args:
            shape: (E, H, I), which is that of down.
            format: one, or that of gate_up and that of down.
            bias: whether both have one.
        """
        if not isinstance(format, str) and len(format) != 2:
            raise ValueError(f"format must be one name or two; got {format!r}")
        first, second = (format, format) if isinstance(format, str) else format
        down = empty_weight(second, shape, "E", "H", "I")
        experts, hidden, inner = down.shape
        gate_up = empty_weight(first, (experts, 2 * inner, hidden), "E", "2 I", "H")
        for role, weight in zip(ROLES, (gate_up, down), strict=True):
            options.setdefault(f"{role}_bias", placeholder(weight.shape[:2]) if bias else None)
        return cls(gate_up, down, **options)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        options = migration.moe_options(fields)
        super().__setstate__(migration.renamed(fields))
        if options is not None:
            gate_up, down = self.gate_up, self.down
            biases = {"gate_up_bias": gate_up.bias, "down_bias": down.bias}
            self.become(QuantMoE(gate_up.weight, down.weight, **biases, **options))

    @property
    def formula(self) -> Formula:
        return self.gate_up.entry.formula

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that build this layer again, but for its biases."""
        computed = {"activation": self.formula.activation, "limit": self.formula.limit}
        return computed | self._settings | {"max_sms": self.max_sms and int(self.max_sms)}

    @property
    def first_expert(self) -> int | None:
        return self._settings["first_expert"]

    @property
    def total_experts(self) -> int:
        return self._settings["total_experts"]

    def become(self, other: "QuantMoE") -> None:
        """Take another layer's weights, biases and options. Hooks and references stay valid."""
        self.gate_up.hold(other.gate_up.weight, other.gate_up.bias)
        self.down.hold(other.down.weight, other.down.bias)
        self.overrides = other.overrides
        self._configure(**other._settings, max_sms=other.max_sms)

    def _configure(
        self,
        *,
        first_expert: int | None,
        total_experts: int,
        promote: bool,
        batch_invariant: bool,
        max_sms: int | None,
    ) -> None:
        self._settings: dict[str, Any] = {
            "first_expert": first_expert,
            "total_experts": total_experts,
            "promote": bool(promote),
            "batch_invariant": bool(batch_invariant),
        }
        words = {
            "gate_up_format": self.gate_up.format,
            "down_format": self.down.format,
            "hidden": self.down.shape[1],
            "inner": self.down.shape[2],
            **moe.activation_options(self.formula.activation, self.formula.limit),
            "first_expert": first_expert or 0,
            "total_experts": total_experts,
            "fast_sum": int(not promote),
            "batch_invariant": int(bool(batch_invariant)),
        }
        self._fixed_options = " ".join(f"{key}={value}" for key, value in words.items())
        self.max_sms = max_sms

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
        if self._settings["first_expert"] is None:
            raise ValueError(
                "this block holds one rank's experts; build it with first_expert="
                "down.shard.experts.start if topk_ids are the router's, or with first_expert=0 if "
                "they count from this rank's first"
            )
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
        shape, hidden = shape_of("x", x), self.down.shape[1]
        if not shape or shape[-1] not in (hidden, round_up(hidden, ALIGNMENT), DYNAMIC):
            raise ValueError(f"x must have shape [..., {hidden}]; got {list(shape)}")

    def _expert_tensors(self) -> tuple[Any, ...]:
        layers = self._sub_layers  # as in PackedLayer.operands
        return layers["gate_up"].operands() + layers["down"].operands()


def _cut_apart(gate_up: Shard, down: Shard) -> bool:
    """A weight that was packed anew passes for whole, and so says nothing of its rank."""
    if gate_up.is_whole() or down.is_whole():
        return False
    gate, *up = gate_up.rows  # one range holds both if the width is not cut
    return gate_up.experts != down.experts or (bool(up) and gate != down.columns)
