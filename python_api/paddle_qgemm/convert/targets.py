"""The weights to pack, each with its format and its cuts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import formats
from ..sources.experts import Stack
from ..sources.identity import Identity
from ..sources.weight import Weight
from ..storage.formula import Formula
from ..storage.names import parent_of, role_of
from .choice import repacks
from .model.blocks import Block, Uncut
from .model.cuts import Cut, Ranks

CALIBRATED = "calibrated"  # the way to prune that needs samples


class SolvedWeight(NamedTuple):
    """What calibration made of a weight."""

    experts: tuple[tuple[Weight, ...], ...]  # to be repacked in place of the source's
    method: str
    error: float
    output_error: float | None


@dataclass(frozen=True)
class Target:
    stack: Stack
    identity: Identity  # of its first member
    format: str
    prune: str | None
    cuts: list[Cut]
    why_whole: str | None  # if tensor parallelism was asked for, and its block could not be cut
    solved: SolvedWeight | None = None
    refused_error: float | None = None  # the output error for which it stays in eight bits

    @property
    def name(self) -> str:
        return self.stack.name

    @property
    def nbytes(self) -> int:
        return sum(member.nbytes for member in self.stack.members)

    @property
    def packed_bytes(self) -> int:
        return sum(map(self.bytes_of, self.cuts))

    def bytes_of(self, cut: Cut) -> int:
        specs = formats.get(self.format).layout(cut.shape).values()
        return sum(math.prod(spec.shape) * np.dtype(spec.dtypes[0]).itemsize for spec in specs)

    @property
    def packing_bytes(self) -> int:
        """What packing it adds to the progress. A calibrated weight counted when it was solved."""
        return 0 if self.solved or self.refused_error is not None else self.nbytes

    @property
    def action(self) -> str:
        source = self.stack.members[0]
        if self.prune:
            return "prune"
        if source.format and repacks(source.format, self.format):
            return "repack"
        return "requantize" if source.quantization else "quantize"

    @property
    def method(self) -> str | None:
        """How its values were chosen. Our own weights keep their method when they are repacked."""
        if self.solved:
            return self.solved.method
        entries = [member.entry for member in self.stack.members]
        if self.action == "repack" and all(entries):
            return "+".join(sorted({e.method for e in entries if e and e.method})) or None
        return self.prune or {"quantize": "rounding"}.get(self.action, self.action)

    @property
    def options(self) -> dict[str, Any] | None:
        """The keywords of the layer whose weight it was, if `save_model` wrote its source."""
        entry = self.stack.members[0].entry
        return entry.options if entry else None

    @property
    def formula(self) -> Formula | None:
        return self.stack.formula

    @property
    def sources(self) -> tuple[str, ...]:
        """Its names in the checkpoint that was first converted."""
        members = self.stack.members
        return tuple(n for m in members for n in (m.entry and m.entry.sources) or (m.name,))

    @property
    def source_bytes(self) -> int:
        return sum((m.entry and m.entry.source_bytes) or m.nbytes for m in self.stack.members)

    def verify(self) -> None:
        """Slabs read only some rows of a tensor, which its checksum cannot vouch for."""
        for member in self.stack.members:
            for tensor in member.originals:
                tensor.verify()


def make_targets(
    names: Iterable[str],
    stacks: Mapping[str, Stack],
    identities: Mapping[str, Identity],
    chosen: Mapping[str, str],
    prune: str | None,
    ranks: Ranks,
) -> Iterator[Target]:
    """`names` are those of all linear weights; the others cover those that are packed."""
    blocks: dict[str, dict[str, str | None]] = defaultdict(dict)
    for name in names:
        blocks[parent_of(name)][name] = role_of(name)
    for roles in blocks.values():
        packed = [stacks[name] for name in roles if name in stacks]
        own = {stack.name: identities[stack.members[0].name] for stack in packed}
        ranges, why_whole = {}, None
        if packed and ranks.tensor_parallel > 1:
            try:
                block = Block(roles, own, {stack.name: stack.shape for stack in packed})
                ranges = block.ranges(ranks.tensor_parallel)
            except Uncut as reason:
                why_whole = str(reason)
        is_padded = any(_needs_padding(stack, chosen[stack.name]) for stack in packed)
        for stack in packed:
            name, format = stack.name, formats.get(chosen[stack.name])
            pad = is_padded and roles[name] in ("gate_up", "down")
            cuts = ranks.cut(name, roles[name], stack.shape, ranges.get(name), pad)
            starts = (rows.start for cut in cuts for rows in cut.shard.rows if rows)
            if not pad and any(start % format.scale_block.rows for start in starts):
                raise ValueError(
                    f"the fused parts of {name} share 128-blocks, so it cannot be cut in "
                    f"{format.name}; give it another format with --layer-format"
                )
            pruning = prune if format.sparse else None
            yield Target(stack, own[name], format.name, pruning, cuts, why_whole)


def _needs_padding(stack: Stack, format: str) -> bool:
    """Experts' gate and up must not share a block scale, unless the source has them so."""
    block_rows = formats.get(format).scale_block.rows
    if block_rows == 1 or len(stack.shape) != 3 or role_of(stack.name) != "gate_up":
        return False
    source = stack.format
    came_fused = len(stack.experts[0]) == 1 and source is not None and repacks(source, format)
    return stack.shape[1] % (2 * block_rows) != 0 and not came_fused
