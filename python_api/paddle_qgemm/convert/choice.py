"""Which weights are packed and in which format, and why the others are not."""

from collections.abc import Mapping

from .. import formats
from ..sources.experts import Group, Stack
from ..sources.source import Source
from ..storage.names import kept_parts, layer_of, some
from ..storage.selection import Selection, matches


def repacks(source: str, target: str) -> bool:
    """Whether a weight goes from one format to the other with no loss."""
    return formats.get(target).holds(formats.get(source))


def choose(
    source: Source, groups: Mapping[str, Group], selection: Selection
) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """Return the format of each weight to pack, the reason to copy each other, and warnings."""
    selection.check([*groups, *source.tensors])
    quantized = [name for name, group in groups.items() if group[0][0].quantization]
    is_quantized = any(source.quantization.method or selection.format_of(n) for n in quantized)
    chosen, copied = {}, {}
    spared: dict[str, list[str]] = {}
    for name, group in groups.items():
        members = [member for expert in group for member in expert]
        if (format := selection.format_of(name)) is None:
            if any(member.entry for member in members):
                raise ValueError(f"{name} is packed already, so it cannot be left out")
            roles = kept_parts(name).values()
            copied[name] = f"{next(iter(roles))}, kept by default" if roles else "left out"
            continue
        for member in members:
            if member.unused_scale:
                raise ValueError(
                    f"{member.name} is {member.quantization or 'unquantized'}, and has no known "
                    f"use for {member.unused_scale} beside it; to copy both as they are, "
                    "--exclude it"
                )
        reason = None
        if not any(member.quantization for member in members) and not selection.asks_for(name):
            lists = (source.quantization.excluding(layer_of(member.name)) for member in members)
            if origin := next(filter(None, lists), None):
                reason = f"listed by {origin}"
            elif is_quantized:
                reason = "left unquantized by the source"
        if reason:
            copied[name] = reason
            spared.setdefault(reason, []).append(name)
        else:
            chosen[name] = format
    notes = [
        f"{reason}, and so copied unless --include or --layer-format names it: {some(names)}"
        for reason, names in spared.items()
    ]
    if not chosen:
        complaint = f"{source.path} has no linear layer that the options select"
        raise ValueError("; ".join([complaint, *notes]))
    return chosen, copied, notes


def keep_formats(
    stacks: Mapping[str, Stack], chosen: dict[str, str], selection: Selection
) -> dict[str, str]:
    """Never round twice unasked. In a mixed source, the layers in other formats keep them."""
    for name, stack in stacks.items():
        if scheme := stack.members[0].scheme:
            raise ValueError(
                f"{name} is {scheme}, which no format holds, and rounding it again to "
                f"{chosen[name]} costs quality; pass --requantize, or convert the unquantized model"
            )
    held = {name: format for name, s in stacks.items() if (format := s.members[0].format)}
    differing = [name for name in held if not repacks(held[name], chosen[name])]
    is_mixed = len(differing) < len(held)
    for name in differing:
        if not is_mixed or any(matches(name, pattern) for pattern in selection.layer_formats):
            raise ValueError(
                f"{name} is {held[name]} already, and rounding it again to {chosen[name]} costs "
                f"quality; pass --requantize, or keep it as it is with the format {held[name]}"
            )
    return chosen | {name: held[name] for name in differing}
