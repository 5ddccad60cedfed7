"""Which channels of a layer's weight belong to this rank."""

from dataclasses import dataclass
from typing import Any

from fastdeploy.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    MergedReplicatedLinear,
    QKVParallelLinear,
)

from ...formats.tiling import TILE, tiles
from .pieces import HostWeight, Piece


@dataclass(frozen=True)
class Share:
    """A rank's channels, of the `size` that the checkpoint has along one axis."""

    size: int
    channels: range

    @classmethod
    def whole(cls, size: int) -> "Share":
        return cls(size, range(size))

    @classmethod
    def even(cls, size: int, ranks: int, rank: int) -> "Share":
        return cls(size, range(rank * size // ranks, (rank + 1) * size // ranks))

    @classmethod
    def in_blocks(cls, size: int, ranks: int, rank: int) -> "Share":
        """Deal whole blocks as the converter does, so that no scale or tile is cut in two."""
        each, extra = divmod(tiles(size), ranks)
        start, stop = (min(size, TILE * (r * each + min(r, extra))) for r in (rank, rank + 1))
        return cls(size, range(start, stop))


@dataclass(frozen=True)
class Cut:
    """A rank's share of each section of a weight, by FastDeploy's shard id, and of its K."""

    sections: dict[str | None, Share]
    columns: Share

    def take(self, piece: Piece, section: str | None) -> dict[str | None, HostWeight]:
        """Return the share of one section, or with None of all, which `piece` then holds fused."""
        if section is not None and section not in self.sections:
            raise ValueError(f"{piece.name} is loaded as the unknown part {section!r} of a layer")
        held = self.sections if section is None else {section: self.sections[section]}
        shape = sum(share.size for share in held.values()), self.columns.size
        if piece.shape != shape:
            raise ValueError(
                f"{piece.name} is {list(piece.shape)} as [N, K], but config.json makes it "
                f"{list(shape)}"
            )
        parts, start = {}, 0
        for name, share in held.items():
            rows = range(start + share.channels.start, start + share.channels.stop)
            parts[name] = piece.take(rows, self.columns.channels)
            start += share.size
        return parts

    def fused(self) -> "Cut":
        """Return one section for all if the rank has them whole, so that they stay together."""
        if any(len(share.channels) < share.size for share in self.sections.values()):
            return self
        size = sum(share.size for share in self.sections.values())
        return Cut({None: Share.whole(size)}, self.columns)


def of_linear(layer: Any, output_dim: bool | None) -> Cut:
    """`output_dim` is FastDeploy's: true if the ranks share N, false if K, and None if neither."""
    n, k = layer.output_size, layer.input_size  # of one rank
    parallel = layer.fd_config.parallel_config
    ranks, rank = parallel.tensor_parallel_size, parallel.tensor_parallel_rank
    # Attention needs equal heads on every rank, and FastDeploy cuts a bias evenly. An MLP with no
    # bias takes any width, as long as its two ends agree.
    is_mlp = layer.prefix.endswith((".up_gate_proj", ".down_proj")) and not layer.with_bias
    deal = Share.in_blocks if is_mlp else Share.even

    if isinstance(layer, QKVParallelLinear):
        copies = layer.num_kv_head_replicas
        q = Share.even(layer.num_heads * layer.head_dim, ranks, rank)
        kv = Share.even(layer.kv_num_heads * layer.head_dim, ranks // copies, rank // copies)
        return Cut({"q": q, "k": kv, "v": kv}, Share.whole(k))
    if isinstance(layer, MergedColumnParallelLinear):
        half = deal(n * ranks // 2, ranks, rank)
        return Cut({"gate": half, "up": half}, Share.whole(k))
    if isinstance(layer, MergedReplicatedLinear):
        names = ("gate", "up") if layer.prefix.endswith(".up_gate_proj") else ("q_a", "kv_a")
        shares = map(Share.whole, layer.output_sizes)
        return Cut(dict(zip(names, shares, strict=True)), Share.whole(k))
    if output_dim is None:
        return Cut({None: Share.whole(n)}, Share.whole(k))
    if output_dim:
        return Cut({None: Share.even(n * ranks, ranks, rank)}, Share.whole(k))
    return Cut({None: Share.whole(n)}, deal(k * ranks, ranks, rank))


def of_experts(layer: Any) -> tuple[Cut, Cut]:
    """Return the cuts of an expert's gate and up, and of its down."""
    ranks, hidden = layer.tp_size, Share.whole(layer.hidden_size)
    inner = Share.in_blocks(layer.moe_intermediate_size * ranks, ranks, layer.tp_rank)
    return Cut({"gate": inner, "up": inner}, hidden), Cut({"down": hidden}, inner)
