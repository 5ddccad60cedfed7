"""Attention blocks and MLPs, and their channels for each tensor-parallel rank.

A block is cut at both ends or at neither, and only if all its names and sizes fit a known form.
Every cut falls on the edge of a 128-block.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from ...formats.tiling import TILE, Shape
from ...sources.identity import Identity
from ...storage.names import KEPT_ROLES, KV_GROUPS, READS_HIDDEN, WRITES_HIDDEN
from ...storage.shards import deal

NEVER_CUT = (*KEPT_ROLES, "to_latent")
_MLPS = ("gate up down", "gate_up down", "up down")
_ATTENTIONS = ("q k v o", "qkv o")
_LATENT_ATTENTIONS = ("q from_latent o", "from_latent from_latent o")
_GATED_QUERIES = ("qwen3_next", "qwen3_5")  # each head of q_proj is followed by its output's gate

# For each tensor-parallel rank, its ranges of a weight's sections (gate and up; q, k and v).
Ranges = list[tuple[range, ...]]


class Uncut(Exception):
    """Says why a block stays whole."""


@dataclass(frozen=True)
class Block:
    """The linear weights that have one parent."""

    roles: Mapping[str, str | None]  # of all, packed or not
    identities: Mapping[str, Identity]  # of those that are packed
    shapes: Mapping[str, Shape]  # likewise

    def ranges(self, ranks: int) -> dict[str, Ranges]:
        """Return the ranges of each packed weight that is to be cut."""
        if self._has_form(_MLPS):
            cut = self._mlp
        elif self._has_form(_ATTENTIONS + _LATENT_ATTENTIONS):
            cut = self._attention
        else:
            raise Uncut("its block is no whole MLP or attention of a known form")
        names = [name for name in self.shapes if self.roles[name] not in NEVER_CUT]
        if len({self.roles[name] in WRITES_HIDDEN for name in names}) < 2:
            raise Uncut("the other end of its block is not packed")
        for name in names:
            hidden, shape = self.identities[name].part.hidden, self.shapes[name]
            reads_hidden = self.roles[name] in READS_HIDDEN and len(shape) == 2
            if hidden and reads_hidden and shape[-1] != hidden:
                raise Uncut("its block does not take the hidden size as its input")
        return cut(names, ranks)

    def _has_form(self, forms: tuple[str, ...]) -> bool:
        roles = Counter(role for role in self.roles.values() if role not in NEVER_CUT)
        return any(roles == Counter(form.split()) for form in forms)

    def _mlp(self, names: list[str], ranks: int) -> dict[str, Ranges]:
        widths = {
            inner_width(self.roles[n], self.shapes[n]) / (2 if self.roles[n] == "gate_up" else 1)
            for n in names
        }
        if len(widths) > 1:
            raise Uncut("the widths of its MLP disagree")
        return {name: mlp_ranges(self.roles[name], self.shapes[name], ranks) for name in names}

    def _attention(self, names: list[str], ranks: int) -> dict[str, Ranges]:
        """Cut between KV heads, so that a rank's queries meet only its own keys and values."""
        part = self.identities[names[0]].part
        config, is_latent = part.config, self._has_form(_LATENT_ATTENTIONS)
        heads = config.size("num_attention_heads", "num_heads")
        if heads is None:
            raise Uncut("config.json does not count the heads of its part")
        kv_heads = heads if is_latent else config.size("num_key_value_heads") or heads
        head = config.size("head_dim") or (part.hidden or 0) // heads
        is_gated = str(config.fields.get("model_type")).startswith(_GATED_QUERIES)
        o, kv = heads * head, kv_heads * head
        q = 2 * o if is_gated else o
        expected = {"q": [q], "k": [kv], "v": [kv], "qkv": [q, kv, kv], "o": [o]}

        sections, grouped = {}, None
        for name in names:
            role, order = str(self.roles[name]), self.identities[name].order
            width = inner_width(role, self.shapes[name])
            sections[name] = [width] if is_latent else expected[role]
            if sum(sections[name]) != width or width % kv_heads or heads % kv_heads:
                raise Uncut("its block's sizes do not fit the heads in config.json")
            if order and order.value is None:
                raise Uncut(order.reason)
            if order and order.value == KV_GROUPS:
                sections[name], grouped = [width], name

        sizes = {size for widths in sections.values() for size in widths}
        can_share = not is_latent and not (is_gated and grouped) and head % TILE == 0
        shares_kv = can_share and ranks > kv_heads and ranks % kv_heads == 0 and heads % ranks == 0
        if shares_kv:  # whole blocks for every rank
            shares = {size: deal(size, size // heads, ranks) for size in sizes - {kv}}
            shares[kv] = [r for r in deal(kv, head, kv_heads) for _ in range(ranks // kv_heads)]
        else:
            step = math.lcm(*(TILE // math.gcd(size // kv_heads, TILE) for size in sizes))
            shares = {size: deal(size, step * size // kv_heads, ranks) for size in sizes}
        ranges = {n: _join(widths, [shares[w] for w in widths]) for n, widths in sections.items()}
        if grouped and shares_kv:
            ranges[grouped] = _within_groups(heads, kv_heads, head, ranks)
        return ranges


def inner_width(role: str | None, shape: Shape) -> int:
    return shape[-1] if role in WRITES_HIDDEN else shape[-2]


def mlp_ranges(role: str | None, shape: Shape, ranks: int) -> Ranges:
    sections = 2 if role == "gate_up" else 1
    width = inner_width(role, shape) // sections
    return _join([width] * sections, [deal(width, TILE, ranks)] * sections)


def _within_groups(heads: int, kv_heads: int, head: int, ranks: int) -> Ranges:
    """The ranks of a KV group each get some of its queries, and all get its key and value."""
    queries = heads // kv_heads * head
    return [
        (
            range(start + own.start, start + own.stop),
            range(start + queries, start + queries + head),
            range(start + queries + head, start + queries + 2 * head),
        )
        for start in range(0, kv_heads * (queries + 2 * head), queries + 2 * head)
        for own in deal(queries, head, ranks // kv_heads)
    ]


def _join(sizes: list[int], shares: list[list[range]]) -> Ranges:
    """Turn each section's own ranges into ranges of the weight that holds them all."""
    starts = [0, *accumulate(sizes[:-1])]
    return [
        tuple(range(at + r.start, at + r.stop) for at, r in zip(starts, parts, strict=True))
        for parts in zip(*shares, strict=True)
    ]
