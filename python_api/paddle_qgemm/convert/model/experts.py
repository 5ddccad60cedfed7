"""Stacking per-expert weights, and fusing gate and up, as the grouped GEMM wants them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ...formats.checks import check_shape
from ...formats.tiling import Shape
from ...storage.names import role_of, split_expert
from ..sources.schemes import Weight

_STANDARD_NAMES = (
    ("gate_up_proj.weight", ("gate", "up")),
    ("gate_up_proj.weight", ("gate_up",)),
    ("down_proj.weight", ("down",)),
)


@dataclass(frozen=True)
class Stack:
    """One weight of the output, and the source's weights that make it up."""

    name: str
    shape: Shape
    members: tuple[Weight, ...]
    experts: tuple[tuple[Weight, ...], ...]  # each expert's matrices, from its first row down


def group_names(names: Iterable[str]) -> dict[str, list[list[str]]]:
    """Map each output name to its source names: a list for each expert, gate before up."""
    groups: dict[str, list[list[str]]] = {}
    found: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for name in names:
        if expert := split_expert(name):
            found[expert[0]][expert[2]][expert[1]] = name
        else:
            groups[name] = [[name]]
    for parent, projections in found.items():
        count = 1 + max(max(experts) for experts in projections.values())
        for projection, experts in projections.items():
            if len(experts) < count:
                missing = next(index for index in range(count) if index not in experts)
                raise ValueError(f"{parent}.{missing}.{projection} is missing")
        for output, fused in _fuse(list(projections)).items():
            if f"{parent}.{output}" in groups:
                raise ValueError(f"{parent}.{output} is there both stacked and expert by expert")
            groups[f"{parent}.{output}"] = [
                [projections[p][e] for p in fused] for e in range(count)
            ]
    return groups


def _fuse(projections: list[str]) -> dict[str, list[str]]:
    """Give an expert's projections the same names whichever model they come from."""
    by_role = {role_of(projection): projection for projection in projections}
    outputs = {
        output: [by_role[role] for role in roles]
        for output, roles in _STANDARD_NAMES
        if by_role.keys() >= set(roles)
    }
    taken = {projection for fused in outputs.values() for projection in fused}
    return outputs | {other: [other] for other in projections if other not in taken}


def stack(name: str, group: list[list[str]], weights: Mapping[str, Weight]) -> Stack:
    experts = tuple(tuple(weights[source] for source in expert) for expert in group)
    members = tuple(member for expert in experts for member in expert)
    first = members[0]
    if first.name == name:
        return Stack(name, first.shape, members, tuple((matrix,) for matrix in first.experts()))
    for member in members:
        if (member.shape, member.format) != (first.shape, first.format) or len(member.shape) != 2:
            raise ValueError(f"cannot stack {_describe(member)} with {_describe(first)}")
    shape = len(experts), len(experts[0]) * first.shape[0], first.shape[1]
    check_shape(name, shape)
    return Stack(name, shape, members, experts)


def _describe(weight: Weight) -> str:
    return f"{weight.name} ({weight.format or 'unquantized'} {list(weight.shape)})"
