"""A rank's share of a layer's experts, from the checkpoint to two packed stacks."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import formats
from ...formats.tiling import TILE
from ...operators.joining import stack_experts
from ...operators.tensors import to_paddle
from ...operators.weight import PackedWeight
from ...storage.formula import ROLES
from ...storage.shards import Shard, deal
from .errors import missing
from .folder import StoredExperts
from .matrix import Matrix
from .packing import Packer, joined


@dataclass(frozen=True)
class _Projection:
    """The gate_up or the down of this rank's experts."""

    stored: StoredExperts
    packer: Packer
    shard: Shard

    @property
    def method(self) -> str | None:
        return self.packer.method_for(self.stored.stack.members[0])

    def parts(self, matrices: list[Matrix]) -> list[Matrix]:
        """Return the rank's share of one expert: down, or gate and up."""
        first, (rows, *_), columns = matrices[0], self.shard.rows, self.shard.columns
        if len(matrices) < len(self.shard.rows):
            width = first.shape[0] // 2
            if first.weight.quantization and len(rows) == width and first.is_one_run:
                return [first.whole()]  # as stored, they may share scales
            matrices = [first.section(slice(width)), first.section(slice(width, None))]
        return [matrix.share(rows, columns) for matrix in matrices]

    def pack(self, row_unit: int, column_unit: int) -> PackedWeight:
        format, stored = str(self.method), self.stored
        weight = stack_experts(
            joined(self.packer.pack(self.parts(matrices), format, row_unit, column_unit))
            for matrices in stored.matrices
        )
        entry = replace(weight.entry, shard=self.shard, formula=stored.stack.formula)
        bias = None
        if stored.biases:
            numbers = np.concatenate([tensor.read() for tensor in stored.biases], axis=None)
            bias = to_paddle(numbers.reshape(stored.stack.shape[:2]))
        return PackedWeight(format, weight.shape, weight.tensors, entry, bias)


class Experts:
    """`check` needs headers alone. `pack` then reads one expert at a time."""

    def __init__(self, layer: Any, stored: list[StoredExperts], packers: list[Packer]) -> None:
        hidden, width = layer.hidden_size, layer.moe_intermediate_size * layer.tp_size
        count, own = stored[0].stack.shape[0], stored[0].experts
        inner = deal(width, TILE, layer.tp_size)[layer.tp_rank]
        down = Shard((count, hidden, width), own, (range(hidden),), inner)
        self._projections = list(map(_Projection, stored, packers, (down.matching_gate_up(), down)))
        self.methods = [projection.method for projection in self._projections]

    def check(self, layer: Any) -> None:
        """Refuse what we cannot compute, or cut for this rank."""
        for role, projection in zip(ROLES, self._projections, strict=True):
            stack, shape = projection.stored.stack, projection.shard.full_shape
            if stack.shape != shape:
                raise ValueError(
                    f"{stack.name} is {list(stack.shape)} as [E, N, K], but config.json makes it "
                    f"{list(shape)}"
                )
            assert stack.formula
            stack.formula.check("them")
            if layer.activation != "swiglu" and stack.formula.activation != "swiglu_oai":
                raise ValueError(f"config.json does not describe FastDeploy's {layer.activation}")
            if (layer.with_bias or role in stack.formula.biases) and not projection.stored.biases:
                raise missing(stack.name, "bias")
            projection.parts(projection.stored.matrices[0])  # the others are cut alike

    def pack(self) -> list[PackedWeight]:
        """Return gate_up and down, which know their formula and bring their biases."""
        gate_up, down = self._projections
        # Gate and up must not share a block's scale. Channels of zeros change no output.
        is_apart = len(gate_up.parts(gate_up.stored.matrices[0])) > 1
        unit = formats.get(str(gate_up.method)).scale_block.rows if is_apart else 1
        return [gate_up.pack(unit, 1), down.pack(1, unit)]
