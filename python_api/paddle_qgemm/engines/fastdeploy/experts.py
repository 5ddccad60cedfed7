"""A rank's share of a layer's experts, from the checkpoint to two packed stacks."""

from dataclasses import replace
from typing import Any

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


class Experts:
    """Making it checks all that the headers show. `pack` then reads one expert at a time."""

    def __init__(self, layer: Any, stored: list[StoredExperts], packers: list[Packer]) -> None:
        self._stored, self._packers = stored, packers
        gate_up, down = stored
        self.methods = [
            p.method_for(s.stack.members[0]) for p, s in zip(packers, stored, strict=True)
        ]

        hidden, width = layer.hidden_size, layer.moe_intermediate_size * layer.tp_size
        for each, shape in (gate_up, (2 * width, hidden)), (down, (hidden, width)):
            if each.stack.shape[1:] != shape:
                raise ValueError(
                    f"{each.stack.name} has experts of {list(each.stack.shape[1:])} as [N, K], but "
                    f"config.json makes them {list(shape)}"
                )
        self._inner = inner = deal(width, TILE, layer.tp_size)[layer.tp_rank]
        halves = inner, range(width + inner.start, width + inner.stop)
        self._shards = [
            Shard(gate_up.stack.shape, gate_up.experts, halves, range(hidden)),
            Shard(down.stack.shape, down.experts, (range(hidden),), inner),
        ]

    def check(self, layer: Any) -> None:
        """Refuse what we cannot compute, or cut for this rank."""
        for role, stored in zip(ROLES, self._stored, strict=True):
            formula = stored.stack.formula
            assert formula
            formula.check("them")
            if layer.activation != "swiglu" and formula.activation != "swiglu_oai":
                raise ValueError(f"config.json does not describe FastDeploy's {layer.activation}")
            if (layer.with_bias or role in formula.biases) and stored.bias is None:
                raise missing(stored.stack.name, "stacked bias")
        self._shares()

    def pack(self) -> list[PackedWeight]:
        """Return gate_up and down, which know their formula and bring their biases."""
        gate_up, _ = shares = self._shares()
        # Gate and up must not share a block's scale. Channels of zeros change no output.
        unit = formats.get(str(self.methods[0])).scale_block.rows if len(gate_up[0]) > 1 else 1
        stacks = []
        for index, units in enumerate([(unit, 1), (1, unit)]):
            stored, pack, format = (
                self._stored[index],
                self._packers[index].pack,
                self.methods[index],
            )
            weight = stack_experts(
                joined(pack(each, str(format), *units)) for each in shares[index]
            )
            entry = replace(weight.entry, shard=self._shards[index], formula=stored.stack.formula)
            bias = stored.bias and to_paddle(stored.bias.read())
            stacks.append(PackedWeight(weight.format, weight.shape, weight.tensors, entry, bias))
        return stacks

    def _shares(self) -> list[list[list[Matrix]]]:
        """Return the parts of each expert of gate_up, and of down."""
        (gate_up, down), hidden = self._stored, self._shards[0].columns
        return [
            list(map(self._gate_and_up, gate_up.matrices)),
            [[matrix.share(hidden, self._inner)] for (matrix,) in down.matrices],
        ]

    def _gate_and_up(self, matrices: list[Matrix]) -> list[Matrix]:
        first, shard = matrices[0], self._shards[0]
        if len(matrices) == 1:
            width = first.shape[0] // 2
            if first.weight.quantization and len(self._inner) == width and first.is_one_run:
                return [first.whole()]  # as stored, they may share scales
            matrices = [first.section(slice(width)), first.section(slice(width, None))]
        return [matrix.share(self._inner, shard.columns) for matrix in matrices]
