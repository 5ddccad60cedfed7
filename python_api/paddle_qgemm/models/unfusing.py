"""Fitting a checkpoint's weights to a model that stacks or fuses its layers in another way.

Rows only move, with their scales, so no value is rounded again.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ..formats import QuantizedWeight
from ..operators.weight import PackedWeight, download, upload
from ..storage.names import MLP_ROLES, child_of, layer_of, list_of_experts, parent_of, role_of
from ..storage.shards import overlap
from .linears import Linears

Channels = TypeVar("Channels", QuantizedWeight, np.ndarray)


class Move(NamedTuple):
    """These output channels of a stored matrix are those of `layer`, from `at` on."""

    rows: range
    layer: str
    at: int


@dataclass(frozen=True)
class Moved(Generic[Channels]):
    """Output channels of a layer, from `at` on, and the stored tensor that they come from."""

    at: int
    name: str
    rows: Channels


class Finder:
    """Finds a model's layer by name or, within a block, by role: `w1` stands for `gate_proj`."""

    def __init__(self, linears: Linears) -> None:
        self.linears = linears
        self._by_role = {(parent_of(layer), role_of(layer)): layer for layer in linears.layers}

    def channels(self, layer: str) -> int:
        return self.linears.shape(layer)[0]

    def moves(self, layer: str, n: int) -> list[Move]:
        """Say where the `n` channels of a stored layer go; nowhere, if the model has no place."""
        if layer in self.linears.layers:
            return [Move(range(n), layer, 0)]
        parent, role = parent_of(layer), role_of(layer)
        same, gate, up, gate_up, qkv = (
            self._by_role.get((parent, each)) for each in (role, "gate", "up", "gate_up", "qkv")
        )
        if role in MLP_ROLES and same:
            return [Move(range(n), same, 0)]
        if role == "gate_up" and gate and up:
            return [Move(range(n // 2), gate, 0), Move(range(n // 2, n), up, 0)]
        if role in ("gate", "up") and gate_up:
            return [Move(range(n), gate_up, n if role == "up" else 0)]
        if role in ("q", "k", "v") and qkv:
            return self._into_groups(role, n, qkv)
        return []

    def _into_groups(self, role: str, n: int, qkv: str) -> list[Move]:
        groups = self.linears.kv_groups(qkv)
        if groups is None:
            raise ValueError(
                f"the checkpoint has q, k and v apart, and the order in which {qkv} fuses them is "
                "unknown; load the model's own way, and quantize it with quantize_model"
            )
        size, stride = n // groups, self.channels(qkv) // groups
        offset = {"q": 0, "k": stride - 2 * size, "v": stride - size}[role]
        return [
            Move(range(g * size, (g + 1) * size), qkv, g * stride + offset) for g in range(groups)
        ]


def fit_packed(
    weights: Mapping[str, PackedWeight], finder: Finder
) -> Iterator[tuple[str, PackedWeight, str]]:
    """Yield each layer to fill, its weight, and a stored weight that this came from."""
    blocks = defaultdict(list)
    for name in weights:
        blocks[parent_of(name)].append(name)
    for names in blocks.values():  # one at a time, since unpacking takes memory
        pieces: dict[str, list[Moved[QuantizedWeight]]] = defaultdict(list)
        for name in names:
            weight = weights[name]
            n, k = weight.shard.full_shape[-2:]
            moves = [_moves(layer, name, n, finder) for layer in _layers_in(name, weight)]
            first, is_matrix = moves[0][0], weight.shape == (n, k)
            if is_matrix and role_of(first.layer) == role_of(name):
                yield first.layer, weight, name
                continue
            for layer, piece in _pieces(name, weight, moves):
                pieces[layer].append(piece)
        for layer, own in pieces.items():
            joined = QuantizedWeight.join(in_order(layer, own, finder.channels(layer)))
            yield layer, upload(joined), own[0].name


def in_order(layer: str, pieces: list[Moved[Channels]], channels: int) -> list[Channels]:
    """Sort a layer's channels. Its pieces must cover it once, and be of one kind."""
    pieces = sorted(pieces, key=lambda piece: piece.at)
    names, filled = " and ".join(sorted({piece.name for piece in pieces})), 0
    kinds = {(getattr(piece.rows, "format", None), piece.rows.shape[1:]) for piece in pieces}
    for piece in pieces:
        filled = filled + piece.rows.shape[0] if piece.at == filled else -1
    if filled != channels or len(kinds) > 1:
        raise ValueError(
            f"{layer} has {channels} output channels in model, which the checkpoint's {names} "
            "do not make up; what a model fuses must fit it, and be in one format"
        )
    return [piece.rows for piece in pieces]


def _layers_in(name: str, weight: PackedWeight) -> list[str]:
    if len(weight.shape) == 2:
        return [layer_of(name)]
    parent, first = list_of_experts(parent_of(name))
    last = layer_of(name).rpartition(".")[2]
    return [child_of(parent, f"{first + expert}.{last}") for expert in range(weight.shape[0])]


def _moves(layer: str, name: str, n: int, finder: Finder) -> list[Move]:
    if moves := finder.moves(layer, n):
        return moves
    raise ValueError(
        f"the checkpoint has {name} packed, but model has no linear layer to take it; leave "
        "it out with --exclude, or quantize the model itself with quantize_model"
    )


def _pieces(
    name: str, weight: PackedWeight, moves: list[list[Move]]
) -> Iterator[tuple[str, Moved[QuantizedWeight]]]:
    whole, shard = download(weight), weight.shard
    height = whole.format.scale_block.rows
    for expert, own_moves in enumerate(moves):
        matrix = whole[expert] if len(weight.shape) == 3 else whole
        for move, (section, first) in product(own_moves, shard.sections(weight.shape[-2])):
            if not (rows := overlap(section, move.rows)):
                continue
            start, at = first + rows.start - section.start, move.at + rows.start - move.rows.start
            if start % height or at % height:
                raise ValueError(
                    f"a part of {move.layer} starts inside a 128-block of it or of {name}, so "
                    "it would need other block scales; convert it to another format"
                )
            own = matrix.cut(range(start, start + len(rows)), shard.columns)
            yield move.layer, Moved(at, name, own)
