"""A block's formula, from what its weights record and what its arguments override."""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

import paddle

from ..operators.moe import activation_options
from ..operators.weight import PackedWeight
from ..storage.formula import Formula
from .shards import part_of_bias


class Recorded(Enum):
    """The default of an argument that the weights supply. None could not be it: that says none."""

    RECORDED = "recorded"

    def __repr__(self) -> str:
        return "<the weights' own>"


RECORDED = Recorded.RECORDED


def settle(
    recorded: Iterable[Formula | None], overrides: Mapping[str, Any], biases: Iterable[str]
) -> Formula:
    """Return the formula to compute, or refuse. A weight that records nothing has no say."""
    if overrides.get("routing", "plain") != "plain":
        raise ValueError(f"routing must be 'plain', or be left out; got {overrides['routing']!r}")
    formulas = [f for f in recorded if f and (f.activation or f.limit or f.unsupported)]
    for formula in formulas:
        for aspect, words in formula.unsupported.items():
            if aspect not in overrides:
                remedy = _REMEDIES.get(aspect)
                raise ValueError(
                    f"QuantMoE cannot compute the block of these weights: {words}"
                    + (f". {remedy}" if remedy else "")
                )
    settled = {}
    for aspect in "activation", "limit":
        values = {getattr(formula, aspect) for formula in formulas}
        if len(values) > 1 and aspect not in overrides:
            raise ValueError(
                f"gate_up and down come from blocks that differ in their {aspect}, "
                f"{' and '.join(sorted(map(repr, values)))}; pass {aspect}="
            )
        settled[aspect] = overrides.get(aspect, next(iter(values), None))
    activation = overrides.get("activation", settled["activation"] or "swiglu")
    checked = activation_options(activation, settled["limit"])
    return Formula(activation, checked.get("limit"), tuple(biases))


_REMEDIES = {
    "activation": "Use them with matmul, or pass activation= to compute another",
    "limit": "Use them with matmul, or pass limit= to clamp as QuantMoE does",
    "routing": "If your own code makes up for that, pass routing='plain'",
}


def saved_first_expert(*weights: PackedWeight) -> int | None:
    """Return the first id of the block that `save_model` wrote these stacks of, or 0."""
    ids = [(weight.entry.options or {}).get("first_expert", 0) for weight in weights]
    return None if None in ids else max(ids)


def default_first_expert(*weights: PackedWeight) -> int | None:
    """A rank's experts have none: some engines pass the router's ids, and others count from 0."""
    if any(len(weight.shard.experts) < weight.shard.full_shape[0] for weight in weights):
        return None
    return saved_first_expert(*weights)


def bias_of(
    role: str, weight: PackedWeight, given: Any, recorded: Iterable[Formula | None]
) -> paddle.Tensor | None:
    """Return the bias that was given, or else this shard's part of the weight's own."""
    if given is not RECORDED:
        return given
    bias, shard = weight.bias, weight.shard
    if bias is None:
        if any(formula and role in formula.biases for formula in recorded):
            raise ValueError(
                f"this block has a bias on {role}, which the weight does not bring; pass "
                f"{role}_bias=, or None to do without"
            )
        return None
    if shard.is_whole() and tuple(bias.shape) == weight.shape[:2]:
        return bias
    if 0 not in shard.columns:  # the ranks' sums are added, and one of them has it
        return None
    return part_of_bias(f"{role}_bias", bias, shard, weight.shape[1])
