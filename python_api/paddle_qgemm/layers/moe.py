"""A mixture of SwiGLU experts, from routing to the weighted sum."""

import math

import paddle
from paddle import nn

from ..formats.checks import MAX_EXPERTS
from ..operators import native
from ..operators.arguments import DYNAMIC, check_shape, contiguous, integer, shape_of
from ..operators.static import untranslated
from ..operators.weight import PackedWeight
from .packed import PackedLayer, weight_shape


class QuantMoE(nn.Layer):
    """Sums `topk_weights[t, j] * expert(x[t])` over the experts `topk_ids[t, j]` that it holds.

    An expert is `down(silu(gate(x)) * up(x))`. Any other id, such as -1, adds nothing.

    Args:
        gate_up: [E, 2 I, H], gate first.
        down: [E, H, I]. Its format may differ from that of `gate_up`.
        first_expert: the id of the first of these E experts.
        total_experts: how many the router chooses among. It changes the speed alone.
        promote, batch_invariant: as for `matmul`.
    """

    def __init__(
        self,
        gate_up: PackedWeight,
        down: PackedWeight,
        *,
        first_expert: int = 0,
        total_experts: int | None = None,
        promote: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        gate_up_shape = weight_shape("gate_up", gate_up, "E", "2 I", "H")
        experts, hidden, inner = weight_shape("down", down, "E", "H", "I")
        if gate_up_shape != (experts, 2 * inner, hidden):
            raise ValueError(
                f"gate_up must have shape {[experts, 2 * inner, hidden]}, to go with down's "
                f"{list(down.shape)}; got {list(gate_up_shape)}"
            )
        self._first, self._experts = integer("first_expert", first_expert), experts
        if not 0 <= self._first <= MAX_EXPERTS:
            raise ValueError(f"first_expert must be from 0 to {MAX_EXPERTS}; got {first_expert}")
        end = self._first + experts
        self._total = end if total_experts is None else integer("total_experts", total_experts)
        if self._total < end:
            raise ValueError(f"total_experts must be at least {end}; got {total_experts}")
        self.gate_up = PackedLayer(gate_up, promote, batch_invariant)
        self.down = PackedLayer(down, promote, batch_invariant)

    @untranslated
    def forward(
        self, x: paddle.Tensor, topk_ids: paddle.Tensor, topk_weights: paddle.Tensor
    ) -> paddle.Tensor:
        """Return a tensor like `x`, [..., H]. The ids and their weights are [..., top_k]."""
        gate_up, down = self.gate_up, self.down
        gate_up._check_input(x)
        slots = shape_of("topk_ids", topk_ids)
        check_shape("topk_weights", topk_weights, *slots)
        x, topk_ids = contiguous("x", x), contiguous("topk_ids", topk_ids)
        topk_weights = contiguous("topk_weights", topk_weights)
        hint = 0 if DYNAMIC in slots else -(-math.prod(slots) // self._total)

        q, scale, offsets, rows = native.run(
            "qgemm_dispatch", x, topk_ids, self._first, self._experts, gate_up._block_scales
        )
        y = _by_expert(gate_up, q, scale, offsets, hint)
        q, scale = native.run("qgemm_swiglu", y, offsets, down._block_scales)
        y = _by_expert(down, q, scale, offsets, hint)
        return native.run("qgemm_combine", x, y, rows, topk_weights)[0]


def _by_expert(
    weight: PackedLayer, q: paddle.Tensor, scale: paddle.Tensor, offsets: paddle.Tensor, hint: int
) -> paddle.Tensor:
    axes = "kr" if weight._block_scales else "rk"
    return weight._multiply(q, scale, axes, offsets=offsets, expected_rows=hint)
