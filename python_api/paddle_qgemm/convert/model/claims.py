"""Checking what config.json says of a model against the weights that were found.

Each check raises if something is missing or would be misread, and yields what the user must know.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from ...sources.experts import Group, Stack
from ...sources.parts import Parts
from ...sources.source import Source
from ...storage.names import (
    child_of,
    layer_of,
    list_of_experts,
    parent_of,
    role_of,
    scaled_weights,
    some,
    split_expert,
)

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ROUTERS = ("gate", "gate.wg", "router", "router.layer")


def check(
    source: Source, parts: Parts, groups: Mapping[str, Group], packed: Mapping[str, Stack]
) -> list[str]:
    experts = {name: stack for name, stack in packed.items() if len(stack.shape) == 3}
    return [
        *_sizes(source, parts),
        *_expert_counts(source, parts, groups),
        *_exclusions(source),
        *_expert_forms(source, experts),
        *_formulas(experts),
    ]


def _sizes(source: Source, parts: Parts) -> Iterator[str]:
    config = parts.text.config
    if (hidden := config.size("hidden_size")) and hidden != parts.text.hidden:
        yield f"{config.path} has hidden_size {hidden}, but the norms have {parts.text.hidden}"
    # ALBERT's layers share weights, and LongCat's num_hidden_layers counts each of them twice.
    count = config.size("num_hidden_groups", "num_layers", "num_hidden_layers")
    if count is None or not parts.unnamed or source.is_one_shard or source.is_draft:
        return
    stack = max(parts.unnamed, key=lambda stack: len(parts.layers[stack]))
    found = parts.layers[stack]
    if (missing := next(n for n in range(len(found) + 1) if n not in found)) < count:
        raise ValueError(
            f"{config.path} counts {count} layers, but {child_of(stack, str(missing))} is missing"
        )
    extra = config.fields.get("num_nextn_predict_layers")
    if len(found) > count + (extra if isinstance(extra, int) else 0):
        yield f"{config.path} counts {count} layers, but {stack} has {len(found)}"


def _expert_counts(source: Source, parts: Parts, groups: Mapping[str, Group]) -> Iterator[str]:
    runs: dict[str, dict[int, int]] = defaultdict(dict)  # by list and first expert, their number
    for name, group in groups.items():
        first = group[0][0]
        if len(first.shape) == 3 or split_expert(first.name):
            parent, start = list_of_experts(parent_of(name))
            runs[parent][start] = first.shape[0] if len(first.shape) == 3 else len(group)
    for parent, sizes in runs.items():
        if re.search(r"\wexperts$", parent):  # shared experts and the like have other keys
            continue
        config, count = parts.of(f"{parent}.weight").config, sum(sizes.values())
        stated = _stated_counts(config.fields)
        allowed = {n for counts in stated.values() for n in (*counts, sum(counts))}
        if stated and count not in allowed:
            key = min(stated)
            raise ValueError(
                f"{parent} has {count} experts, but {config.path} has {key} {config.fields[key]}"
            )
        # With several kinds of experts, or with experts that have no weights, routers differ.
        has_kinds = len(sizes) > 1 or any(len(counts) > 1 for counts in stated.values())
        if has_kinds or config.fields.get("zero_expert_num"):
            continue
        for router in map(source.weights.get, _routers(parent)):
            if router and len(router.shape) == 2 and count not in router.shape:
                raise ValueError(
                    f"{parent} has {count} experts, but its router {router.name} is "
                    f"{list(router.shape)}"
                )
    if runs and not source.is_one_shard:
        _require_experts_of_routers(source, runs)
    if several := [parent for parent, sizes in runs.items() if len(sizes) > 1]:
        yield (
            f"the experts of {some(several)} have several widths; each run of one width is named "
            "by its first and last expert, and needs a QuantMoE of its own"
        )
    if (
        not runs
        and not source.is_one_shard
        and (stated := _stated_counts(parts.text.config.fields))
    ):
        yield f"{source.config.path} has {min(stated)}, but no weights of experts were recognised"


def _require_experts_of_routers(source: Source, lists: Collection[str]) -> None:
    """A router that is named like those of other layers, but has no experts, has lost them."""

    def in_any_layer(name: str) -> str:
        return re.sub(r"\d+", "", name)

    routed = {name for parent in lists for name in _routers(parent) if name in source.weights}
    usual = set(map(in_any_layer, routed))
    for name in source.weights.keys() - routed:
        if in_any_layer(name) in usual:
            raise ValueError(f"{name} is a router, but its experts are missing")


def _routers(experts: str) -> list[str]:
    return [child_of(p, f"{r}.weight") for p in (experts, parent_of(experts)) for r in _ROUTERS]


def _stated_counts(fields: Mapping[str, object]) -> dict[str, list[int]]:
    """A list counts the experts of each kind, or of each layer."""
    stated = {}
    for key in _EXPERT_COUNTS:
        value = fields.get(key)
        values = value if isinstance(value, list) else [value]
        if counts := [int(n) for n in values if isinstance(n, int | float) and 1 < n < 1 << 31]:
            stated[key] = counts
    return stated


def _exclusions(source: Source) -> Iterator[str]:
    foreign = [w for w in source.weights.values() if w.format and not w.entry]
    origins = defaultdict(list)
    for weight in foreign:
        if origin := source.quantization.excluding(layer_of(weight.name)):
            origins[origin].append(weight.name)
    for origin, names in origins.items():
        yield f"quantized in the source, although {origin} lists it: {some(names)}"


def _expert_forms(source: Source, experts: Mapping[str, Stack]) -> Iterator[str]:
    blocks: dict[str, dict[str | None, Stack]] = defaultdict(dict)
    for name, stack in experts.items():
        blocks[parent_of(name)][role_of(name)] = stack
    for block in blocks.values():
        if (gate_up := block.get("gate_up")) is None:
            continue
        count, n, k = gate_up.shape
        if n % 2:
            raise ValueError(f"{gate_up.name} has an odd number of channels: it is not gate and up")
        if (down := block.get("down")) and down.shape != (count, k, n // 2):
            raise ValueError(
                f"{down.name} is {list(down.shape)}, which does not go with {gate_up.name} "
                f"{list(gate_up.shape)}"
            )
    if odd := [p for p, block in blocks.items() if block.keys() != {"gate_up", "down"}]:
        yield f"QuantMoE takes gate_up and down, which is not what is packed of {some(odd)}"

    if unknown := [
        name
        for name, tensor in source.tensors.items()
        if len(tensor.shape) > 1 and ".experts." in name and "bias" not in name
        if "_scale" not in name and not scaled_weights(name) and tensor.nbytes
        if not name.endswith("_zero_point")
    ]:
        yield f"named like experts, but of no known form, and so copied: {some(unknown)}"


def _formulas(experts: Mapping[str, Stack]) -> Iterator[str]:
    refused = defaultdict(set)
    for name, stack in experts.items():
        for words in stack.formula.unsupported.values() if stack.formula else ():
            refused[words].add(parent_of(name) or name)
    for words, blocks in refused.items():
        yield f"QuantMoE will refuse {some(blocks)}, as {words}"
