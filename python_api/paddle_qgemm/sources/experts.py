"""Stacking per-expert weights, and fusing gate and up, as the grouped GEMM wants them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from .. import formats
from ..formats.checks import check_shape
from ..formats.tiling import Shape
from ..storage.formula import Formula
from ..storage.names import child_of, parent_of, role_of, run_of_experts, split_expert
from .weight import Weight

_STANDARD_NAMES = (
    ("gate_up_proj.weight", ("gate", "up")),
    ("gate_up_proj.weight", ("gate_up",)),
    ("down_proj.weight", ("down",)),
)

Group = list[list[Weight]]  # for each listed expert, gate before up; otherwise a single list


@dataclass(frozen=True)
class Stack:
    """One weight of the output, and the source's weights that make it up."""

    name: str
    shape: Shape
    members: tuple[Weight, ...]
    experts: tuple[tuple[Weight, ...], ...]  # each expert's matrices, from its first row down
    formula: Formula | None = None  # of its block, if it is the gate_up or down of experts

    @property
    def format(self) -> str | None:
        """The narrowest format that holds it with no loss. All its members have the same."""
        return self.members[0].format


def members_of(group: Group) -> list[Weight]:
    return [member for expert in group for member in expert]


def group(weights: Mapping[str, Weight]) -> dict[str, Group]:
    """Map each name of the output to the weights of the source that make it up."""
    groups: dict[str, Group] = {}
    for name, members in _groups(weights):
        if name in groups:
            raise ValueError(f"{name} is there in two forms, such as stacked and expert by expert")
        groups[name] = members
    return groups


def _groups(weights: Mapping[str, Weight]) -> Iterator[tuple[str, Group]]:
    listed: dict[str, dict[str, dict[int, Weight]]] = defaultdict(lambda: defaultdict(dict))
    stacked: dict[str, dict[str, Weight]] = defaultdict(dict)
    for name, weight in weights.items():
        if expert := split_expert(name):
            listed[expert[0]][expert[2]][expert[1]] = weight
        elif len(weight.shape) == 3:
            stacked[parent_of(name)][name] = weight
        else:
            yield name, [[weight]]
    for parent, projections in listed.items():
        yield from _from_list(parent, projections)
    for parent, block in stacked.items():
        if {"gate", "up"} <= set(map(role_of, block)):
            for output, fused in _fuse(list(block)).items():
                name = output if output in block else child_of(parent, output)
                yield name, [[block[projection] for projection in fused]]
        else:
            yield from ((name, [[weight]]) for name, weight in block.items())


def _from_list(
    parent: str, projections: dict[str, dict[int, Weight]]
) -> Iterator[tuple[str, Group]]:
    """A grouped GEMM has one shape, so each run of experts of one width becomes its own stack."""
    count = 1 + max(max(experts) for experts in projections.values())
    for projection, experts in projections.items():
        if len(experts) < count:
            missing = next(index for index in range(count) if index not in experts)
            raise ValueError(f"{parent}.{missing}.{projection} is missing")
    widths = [[experts[e].shape for experts in projections.values()] for e in range(count)]
    if any(weight.problem for experts in projections.values() for weight in experts.values()):
        widths = widths[:1] * count  # the shape of what cannot be read means nothing
    for _, numbers in groupby(range(count), widths.__getitem__):
        run = list(numbers)
        home = parent if len(run) == count else run_of_experts(parent, range(run[0], run[-1] + 1))
        for output, fused in _fuse(list(projections)).items():
            yield f"{home}.{output}", [[projections[p][e] for p in fused] for e in run]


def _fuse(projections: list[str]) -> dict[str, list[str]]:
    """Give an expert's projections the same names whichever model they come from."""
    by_role = {role_of(projection): projection for projection in projections}
    outputs = {
        output: [by_role[role] for role in roles]
        for output, roles in _STANDARD_NAMES
        if by_role.keys() >= set(roles)
    }
    taken = {projection for fused in outputs.values() for projection in fused}
    if clashes := outputs.keys() & (set(projections) - taken):
        raise ValueError(f"the experts have {min(clashes)} under two names: {sorted(projections)}")
    return outputs | {other: [other] for other in projections if other not in taken}


def stack(name: str, group: Group) -> Stack:
    first = group[0][0]
    is_listed = split_expert(first.name) is not None
    for member in members_of(group):
        if member.shape != first.shape or (is_listed and len(member.shape) != 2):
            raise ValueError(f"cannot stack {_describe(member)} with {_describe(first)}")
    group = _in_one_format(group)
    members = tuple(members_of(group))
    experts = tuple(
        sum(matrices, ())
        for fused in group
        for matrices in zip(*(member.matrices() for member in fused), strict=True)
    )
    shape = len(experts), len(group[0]) * first.shape[-2], first.shape[-1]
    check_shape(name, shape)
    return Stack(name, shape if is_listed or len(first.shape) == 3 else shape[1:], members, experts)


def _in_one_format(group: Group) -> Group:
    """Give all members the narrowest format that holds each, or have them read as floats."""
    kinds = {member.quantization: member.format for member in members_of(group)}
    if len(kinds) == 1:
        return group
    format = None
    if all(kinds.values()):
        own = [formats.get(str(name)) for name in kinds.values()]
        dense = (each for each in own if not each.sparse)
        format = next((each.name for each in dense if all(map(each.holds, own))), None)
    scheme = None if format else " and ".join(sorted(kind or "unquantized" for kind in kinds))
    return [[replace(m, format=format, scheme=scheme) for m in expert] for expert in group]


def _describe(weight: Weight) -> str:
    return f"{weight.name} ({weight.quantization or 'unquantized'} {list(weight.shape)})"
