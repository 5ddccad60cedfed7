"""The layers and blocks that one rank of a folder runs, from its headers alone."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...sources.config import Config
from ...sources.weight import Tensors
from ...storage.formula import ROLES
from ...storage.manifest import Manifest
from ...storage.names import layer_of, natural_order, parent_of, role_of, without_numbers
from ...storage.parts import Entry, read_parts

_TOP_K_KEYS = (
    *("num_experts_per_tok", "moe_k", "experts_per_token", "moe_topk", "moe_top_k"),
    *("num_experts_per_token", "top_k_experts", "num_selected_experts"),
)


class Packed(NamedTuple):
    entry: Entry
    arrays: Tensors


@dataclass
class TimedLayer:
    """A linear layer or a block of experts, which stands for all that differ only in number."""

    name: str
    weights: tuple[Packed, ...]  # one, or gate_up and down
    count: int = 1

    @property
    def is_block(self) -> bool:
        return len(self.weights) == 2

    def describe(self) -> dict[str, Any]:
        """A block's shape is that of its down, [E, H, I]."""
        formats = dict.fromkeys(each.entry.format for each in self.weights)
        shape = list(self.weights[-1].entry.shape)
        return {"name": self.name, "count": self.count, "format": "+".join(formats), "shape": shape}


@dataclass
class Rank:
    layers: list[TimedLayer] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason


def read_rank(folder: Path, manifest: Manifest, rank: int) -> Rank:
    if rank not in range(manifest.ranks):
        raise ValueError(f"--rank must be from 0 to {manifest.ranks - 1} for {folder}; got {rank}")
    found: dict[str, dict[str | None, Packed]] = defaultdict(dict)
    for part in read_parts(folder, manifest, rank):
        for name, entry in part.entries.items():
            home = parent_of(name) if len(entry.shape) == 3 else layer_of(name)
            found[home][role_of(name)] = Packed(entry, part.arrays[name])
    result, alike = Rank(), dict[tuple, TimedLayer]()
    for name, by_role in sorted(found.items(), key=lambda item: natural_order(item[0])):
        weights = tuple(by_role.values())
        if len(weights[0].entry.shape) == 3:
            formula = weights[0].entry.formula
            if by_role.keys() != set(ROLES):
                result.left_out[name] = "a block needs a packed gate_up and down, and nothing else"
            elif formula and formula.unsupported:
                result.left_out[name] = "; ".join(formula.unsupported.values())
            if name in result.left_out:
                continue
            weights = tuple(by_role[role] for role in ROLES)
        pattern = without_numbers(name)
        key = pattern, *((w.entry.format, w.entry.shape, w.entry.formula) for w in weights)
        alike.setdefault(key, TimedLayer(pattern, weights, 0)).count += 1
    result.layers = list(alike.values())
    return result


def top_k_of(config: Config) -> int:
    if (top_k := config.size(*_TOP_K_KEYS)) is None:
        raise ValueError(f"{config.path} does not say how many experts a token has; pass --top-k")
    return top_k


def dtype_of(config: Config) -> str:
    """Return the activations' dtype. A model in float32 is served in bfloat16."""
    stated = config.fields.get("dtype") or config.fields.get("torch_dtype")
    return "float16" if stated == "float16" else "bfloat16"
