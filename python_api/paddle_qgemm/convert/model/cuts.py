"""Which channels and experts each rank gets. Every cut falls on the edge of a 128-block."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, product

from ...formats.tiling import TILE, Shape, round_up
from ...storage.names import WRITES_HIDDEN, parent_of, role_of
from ...storage.shards import Shard
from ..sources.config import Config

_MLP_SECTIONS: dict[str | None, int] = {"gate": 1, "up": 1, "gate_up": 2, "down": 1}

# For each tensor-parallel rank, its ranges of a weight's sections (gate and up; q, k and v).
Ranges = list[tuple[range, ...]]


@dataclass(frozen=True)
class Cut:
    """One packed weight to write, and the ranks that will load it."""

    ranks: tuple[int, ...]
    shard: Shard
    shape: Shape  # that of the shard, plus any zero padding


@dataclass(frozen=True)
class Ranks:
    config: Config
    tensor_parallel: int
    expert_parallel: int

    def cut(self, name: str, shapes: Mapping[str, Shape], pad: bool) -> list[Cut]:
        """Cut a weight, given its block's `shapes`. `pad` fills an MLP's width to whole blocks."""
        shape, role = shapes[name], role_of(name)
        whole = Shard.whole(shape)
        if len(shape) == 3 and shape[0] < self.expert_parallel:
            raise ValueError(f"{name} has {shape[0]} experts for {self.expert_parallel} ranks")
        experts = deal(len(whole.experts), 1, self.expert_parallel)
        if pad or (self.tensor_parallel > 1 and role in _MLP_SECTIONS and _is_mlp(shapes)):
            ranges: Ranges | None = self._mlp_ranges(name, shape)
        else:
            ranges = self._attention_ranges(shapes).get(name) if self.tensor_parallel > 1 else None
        ranks = defaultdict(list)
        grid = product(range(self.expert_parallel), range(self.tensor_parallel))
        for rank, (expert_rank, tensor_rank) in enumerate(grid):
            shard = replace(whole, experts=experts[expert_rank]) if len(shape) == 3 else whole
            if ranges and role in WRITES_HIDDEN:
                shard = replace(shard, columns=ranges[tensor_rank][0])
            elif ranges:
                shard = replace(shard, rows=ranges[tensor_rank])
            ranks[shard].append(rank)
        return [Cut(tuple(r), shard, _padded_shape(shard, role, pad)) for shard, r in ranks.items()]

    def _mlp_ranges(self, name: str, shape: Shape) -> Ranges:
        sections = _MLP_SECTIONS[role_of(name)]
        width, odd = divmod(_width(name, shape), sections)
        if odd:
            raise ValueError(f"{name} has an odd number of channels, so it is not gate and up")
        return _join([width] * sections, [deal(width, TILE, self.tensor_parallel)] * sections)

    def _attention_ranges(self, shapes: Mapping[str, Shape]) -> dict[str, Ranges]:
        """Cut between KV heads, so that a rank's queries meet only its own keys and values."""
        heads = self.config.size("num_attention_heads")
        if heads is None:
            return {}
        is_latent = self.config.size("kv_lora_rank") is not None
        kv_heads = heads if is_latent else self.config.size("num_key_value_heads") or heads
        head = self.config.size("head_dim") or (self.config.size("hidden_size") or 0) // heads
        q, kv = heads * head, kv_heads * head
        expected = {"q": [q], "kv": [kv], "qkv": [q, kv, kv], "o": [q], "latent": []}
        sections = {}
        for name, shape in shapes.items():
            role, width = role_of(name), _width(name, shape)
            if role not in expected:
                continue
            sections[name] = [width] if is_latent else expected[role]
            # PaddleNLP's fused weight alternates q, k and v head by head.
            alternates = role == "qkv" and self.config.fields.get("fuse_attention_qkv")
            if sum(sections[name]) != width or width % kv_heads or alternates:
                return {}

        sizes = {size for widths in sections.values() for size in widths}
        ranks = self.tensor_parallel
        if not is_latent and head % TILE == 0 and ranks % kv_heads == 0 and heads % ranks == 0:
            # Whole blocks for every rank: with more ranks than KV heads, they share those.
            shared = [part for part in deal(kv, head, kv_heads) for _ in range(ranks // kv_heads)]
            shares = {kv: shared, q: deal(q, head, ranks)}
        else:
            step = math.lcm(*(TILE // math.gcd(size // kv_heads, TILE) for size in sizes))
            shares = {size: deal(size, step * size // kv_heads, ranks) for size in sizes}
        return {
            name: _join(widths, [shares[size] for size in widths])
            for name, widths in sections.items()
        }


def blocks_of(shapes: Mapping[str, Shape]) -> dict[str, dict[str, Shape]]:
    """Gather the weights of each attention block, MLP or set of experts."""
    blocks: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, shape in shapes.items():
        blocks[parent_of(name)][name] = shape
    return blocks


def deal(size: int, unit: int, ranks: int) -> list[range]:
    """Cut `size` at multiples of `unit`, as evenly as that allows. Last ranks may get nothing."""
    each, extra = divmod(-(-size // unit), ranks)
    edges = [min(size, unit * (rank * each + min(rank, extra))) for rank in range(ranks + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def _width(name: str, shape: Shape) -> int:
    return shape[-1] if role_of(name) in WRITES_HIDDEN else shape[-2]


def _is_mlp(shapes: Mapping[str, Shape]) -> bool:
    """Some models use the same names for other jobs; then the inner widths disagree."""
    sections = {name: _MLP_SECTIONS.get(role_of(name)) for name in shapes}
    return len({_width(name, shapes[name]) // n for name, n in sections.items() if n}) == 1


def _join(sizes: list[int], shares: list[list[range]]) -> Ranges:
    """Turn each section's own ranges into ranges of the weight that holds them all."""
    starts = [0, *accumulate(sizes[:-1])]
    return [
        tuple(range(at + r.start, at + r.stop) for at, r in zip(starts, parts, strict=True))
        for parts in zip(*shares, strict=True)
    ]


def _padded_shape(shard: Shard, role: str | None, pad: bool) -> Shape:
    def size(channels: range, is_inner: bool) -> int:
        # A rank with nothing gets one block of zeros, so that its layers need no special case.
        return round_up(len(channels), TILE if pad and is_inner else 1) or TILE

    n = sum(size(rows, role not in WRITES_HIDDEN) for rows in shard.rows)
    k = size(shard.columns, role in WRITES_HIDDEN)
    return (len(shard.experts), n, k)[-len(shard.full_shape) :]
