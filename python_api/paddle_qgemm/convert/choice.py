"""Which weights are packed and in which format, and why the others are not."""

from collections.abc import Collection, Mapping

from .. import formats
from ..sources.arrangement import Arrangement
from ..sources.experts import Stack, members_of
from ..sources.settings import WAY_OUT
from ..sources.source import Source
from ..sources.weight import Weight
from ..storage.names import kept_parts, layer_of, some
from ..storage.selection import OWN, Selection, matches

_FINEST = formats.wna16.W8A16.name  # for what no format holds, if none is given


def repacks(source: str, target: str) -> bool:
    """Whether a weight goes from one format to the other with no loss."""
    return formats.get(target).holds(formats.get(source))


def choose(
    source: Source, arrangement: Arrangement, selection: Selection
) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """Return the format of each weight to pack, the reason to copy each other, and warnings."""
    groups = {name: members_of(group) for name, group in arrangement.groups.items()}
    quantized = {name for name, group in groups.items() if any(m.quantization for m in group)}
    is_quantized = any(source.quantization.method or selection.format_of(n) for n in quantized)
    chosen, copied = {}, {}
    spared: dict[str, list[str]] = {}
    for name, members in groups.items():
        format = selection.format_of(name)
        if format is None and name in quantized and not selection.leaves_out(name):
            format = OWN  # no loader of ours could use a copy of a quantized head or router
        if format is None:
            if any(member.entry for member in members):
                raise ValueError(f"{name} is packed already, so it cannot be left out")
            roles = kept_parts(name).values()
            copied[name] = f"{next(iter(roles))}, kept by default" if roles else "left out"
            continue
        if problem := next(filter(None, (member.problem for member in members)), None):
            copying = f"; to copy the layer as it lies, --exclude {layer_of(name)}"
            raise ValueError(problem if problem.endswith(WAY_OUT) else problem + copying)
        is_named = selection.asks_for(name) and format != OWN
        if name in quantized or is_named:
            chosen[name] = format
        elif reason := _why_spared(members, source, arrangement, is_quantized or format == OWN):
            copied[name] = reason
            spared.setdefault(reason, []).append(name)
        else:
            chosen[name] = format
    notes = [
        f"{reason}, and so copied unless {_naming(selection)} names it: {some(names)}"
        for reason, names in spared.items()
    ]
    return chosen, copied, notes


def nothing_chosen(source: Source, selection: Selection, notes: list[str]) -> ValueError:
    if selection.format == OWN and not source.is_quantized:
        return ValueError(
            f"{source.path} is not quantized, so it needs a --format, such as w8a16 or fp8 for "
            "half its size, or w4a16 for a quarter"
        )
    complaint = f"{source.path} has no linear layer that the options select"
    return ValueError("; ".join([complaint, *notes]))


def _naming(selection: Selection) -> str:
    return "--layer-format" if selection.format == OWN else "--include or --layer-format"


def _why_spared(
    members: list[Weight], source: Source, arrangement: Arrangement, is_quantized: bool
) -> str | None:
    lists = (source.quantization.excluding(layer_of(member.name)) for member in members)
    if origin := next(filter(None, lists), None):
        return f"listed by {origin}"
    if is_quantized:
        return "left unquantized by the source"
    if arrangement.stays_in_floats(members[0].name):
        return "run in floating point by engines"
    return None


def settle(
    stacks: Mapping[str, Stack],
    chosen: Mapping[str, str],
    selection: Selection,
    rounded: Collection[str],
) -> dict[str, str]:
    """Return the formats, where only the weights in `rounded` may be rounded a second time.

    In a mixed source, the layers that do not fit `--format` keep their own.
    """
    settled, differing, fitting = dict(chosen), [], 0
    for name, stack in stacks.items():
        first, format = stack.members[0], chosen[name]
        if format == OWN:
            settled[name] = first.own_format or _FINEST
        if first.scheme and name not in rounded:
            raise ValueError(
                f"{name} is {first.scheme}, which no format holds, and rounding it again to "
                f"{settled[name]} costs quality; pass --requantize, or {WAY_OUT}"
            )
        elif first.format and name not in rounded and format != OWN:
            if repacks(first.format, settled[name]):
                fitting += 1
            else:
                differing.append(name)
    for name in differing:
        own = settled[name] = str(stacks[name].members[0].own_format)
        is_named = any(matches(name, pattern) for pattern in selection.layer_formats)
        if is_named or not fitting:
            option = "its --layer-format" if is_named else "--format"
            raise ValueError(
                f"{name} is {own} already, and rounding it again to {chosen[name]} costs quality; "
                f"pass --requantize, or leave out {option} to keep it as it is"
            )
    return settled
