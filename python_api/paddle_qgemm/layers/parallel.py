"""Tensor- and expert-parallel layers over the converter's shards.

Every rank of the group builds a layer at the same time: they compare their shards, so that a wrong
group is an error and not a wrong sum.
"""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from ..operators.static import untranslated
from ..operators.tensors import to_paddle
from ..operators.weight import PackedWeight
from ..storage.shards import PADDING, Shard
from .formula import RECORDED, Recorded, saved_first_expert
from .linear import QuantLinear
from .moe import QuantMoE
from .packed import UncastLayer, weight_shape
from .shards import checked_shard, from_every_rank, is_partial, part_of_bias


class ColumnParallelQuantLinear(QuantLinear):
    """One rank's output channels of a linear layer, computed from the whole input.

    Args:
        weight, shard: `checkpoint[name]` and `checkpoint.shards[name]`.
        bias: the whole layer's.
        gather_output: return all the layer's channels, not only this rank's.
        group: the ranks that share the layer; by default all.
        options: those of `QuantLinear`.
    """

    def __init__(
        self,
        weight: PackedWeight,
        shard: Shard,
        bias: paddle.Tensor | None = None,
        *,
        gather_output: bool = False,
        group: Group | None = None,
        **options: Any,
    ) -> None:
        n, k = weight_shape("weight", weight, "N", "K")
        full_n, full_k = checked_shard(shard, weight).full_shape
        if len(shard.columns) != full_k:
            raise ValueError(f"shard is cut along K, to {k}: use RowParallelQuantLinear")
        super().__init__(weight, part_of_bias("bias", bias, shard, n), **options)
        self.shard, self.group, channels = shard, group, shard.channels(n)
        self.gather = _Gather(channels, full_n, group, self.data.place) if gather_output else None

    @untranslated
    def forward(
        self, x: paddle.Tensor | None = None, *, input: paddle.Tensor | None = None
    ) -> paddle.Tensor:
        y = super().forward(x, input=input)
        return y if self.gather is None else self.gather(y)


class RowParallelQuantLinear(QuantLinear):
    """A linear layer over one rank's input channels, summed across the group.

    Args:
        weight, shard: `checkpoint[name]` and `checkpoint.shards[name]`.
        bias: the whole layer's. It is added once.
        group: the ranks that share the layer; by default all.
        options: those of `QuantLinear`.
    """

    def __init__(
        self,
        weight: PackedWeight,
        shard: Shard,
        bias: paddle.Tensor | None = None,
        *,
        group: Group | None = None,
        **options: Any,
    ) -> None:
        weight_shape("weight", weight, "N", "K")
        if checked_shard(shard, weight).rows != (range(shard.full_shape[0]),):
            raise ValueError("shard is cut along N: use ColumnParallelQuantLinear")
        super().__init__(weight, bias if 0 in shard.columns else None, **options)
        self.shard, self.group, self.is_partial = shard, group, is_partial(shard, group)

    @untranslated
    def forward(
        self, x: paddle.Tensor | None = None, *, input: paddle.Tensor | None = None
    ) -> paddle.Tensor:
        y = super().forward(x, input=input)
        return _sum(y, self.group) if self.is_partial else y


class ParallelQuantMoE(QuantMoE):
    """One rank's experts, or its part of their width, summed across the group.

    Every rank is given the same tokens and routing.

    Args:
        gate_up, down: this rank's weights.
        shard: that of `down`, from `checkpoint.shards`.
        gate_up_bias, down_bias: the whole layer's, for all its experts. Each is added once.
        group: the ranks that share the layer; by default all.
        options: those of `QuantMoE`, but for the two that `shard` settles.
    """

    def __init__(
        self,
        gate_up: PackedWeight,
        down: PackedWeight,
        shard: Shard,
        *,
        gate_up_bias: paddle.Tensor | Recorded | None = RECORDED,
        down_bias: paddle.Tensor | Recorded | None = RECORDED,
        group: Group | None = None,
        **options: Any,
    ) -> None:
        _, hidden, inner = weight_shape("down", down, "E", "H", "I")
        if checked_shard(shard, down).rows != (range(hidden),):
            raise ValueError(f"shard must be that of down, with all {hidden} rows; got {shard}")
        weight_shape("gate_up", gate_up, "E", "2 I", "H")
        first, (total, _, full_inner) = saved_first_expert(gate_up, down) or 0, shard.full_shape
        if gate_up_bias is not RECORDED:
            halves = shard.matching_gate_up()
            gate_up_bias = part_of_bias("gate_up_bias", gate_up_bias, halves, 2 * inner)
        if down_bias is not RECORDED:
            down_bias = part_of_bias("down_bias", down_bias, shard, hidden)
        super().__init__(
            gate_up,
            down,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias if 0 in shard.columns else None,
            first_expert=first + shard.experts.start,
            total_experts=first + total,
            **options,
        )
        self.shard, self.group, self.is_partial = shard, group, is_partial(shard, group)
        # Of every rank, so that all of them take the same branch before a collective.
        cuts = from_every_rank((len(shard.experts) < total, len(shard.columns) < full_inner), group)
        self.cuts_experts, self.cuts_width = map(any, zip(*cuts, strict=True))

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
        y = super().forward(x, topk_ids, topk_weights, x_scale=x_scale, out_dtype=out_dtype)
        return _sum(y, self.group) if self.is_partial else y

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
        """As `QuantMoE.masked`, for this rank's experts. A width that is cut is summed."""
        if self.cuts_experts and self.cuts_width:
            raise ValueError(
                "masked needs a group that cuts the experts or their width, not both. Call "
                "QuantMoE.masked(layer, ...), and sum over the ranks that share its experts"
            )
        y = super().masked(x, counts, x_scale, expected_rows=expected_rows, out_dtype=out_dtype)
        return _sum(y, self.group) if self.cuts_width else y


def shard_of(layer: paddle.nn.Layer) -> Shard | None:
    """Return the shard of any of these layers, and None for every other."""
    kinds = ColumnParallelQuantLinear | RowParallelQuantLinear | ParallelQuantMoE
    return layer.shard if isinstance(layer, kinds) else None


class _Gather(UncastLayer):
    """Puts the ranks' channels together in the whole layer's order."""

    def __init__(self, channels: np.ndarray, total: int, group: Group | None, place: Any) -> None:
        super().__init__()
        everyone = from_every_rank(channels, group)
        self._group, self._ranks = group, len(everyone)
        width = max(map(len, everyone))  # shards are uneven, and a collective wants equal sizes
        gathered = [np.pad(c, (0, width - len(c)), constant_values=PADDING) for c in everyone]
        found, positions = np.unique(gathered, return_index=True)
        order = positions[found != PADDING]
        if len(order) != total:
            raise ValueError(f"group must hold all {total} channels; it holds {len(order)}")
        widening = np.arange(width) % len(channels)
        self.register_buffer("widening", to_paddle(widening, place), persistable=False)
        self.register_buffer("order", to_paddle(order, place), persistable=False)

    def forward(self, y: paddle.Tensor) -> paddle.Tensor:
        y = paddle.index_select(y, self.widening, axis=-1)
        parts = [y] * self._ranks
        if self._ranks > 1 and 0 not in y.shape:
            parts.clear()
            dist.all_gather(parts, y, group=self._group)
        return paddle.index_select(paddle.concat(parts, axis=-1), self.order, axis=-1)


def _sum(y: paddle.Tensor, group: Group | None) -> paddle.Tensor:
    if 0 not in y.shape:  # gloo fails on an empty tensor
        dist.all_reduce(y, group=group)
    return y
