"""Telling [N, K] (PyTorch) from [K, N] (Paddle). The evidence, strongest first:

1. The weight's own scheme, scale or bias; for stacked experts, gate_up's shape beside down's.
2. The hidden size of its part, on the axis that its role gives. This rests on a name, so a few
   weights cannot overrule what wrote the files. Any other contradiction puts them in dispute.
3. The other weights of its part, of its role there, or of the whole model, if they all agree.
4. `--layout`, which alone settles a dispute.
5. The habit of the program that wrote the files.

Stacked experts are judged apart from matrices: some PyTorch models hold them as [E, K, N].
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..storage.manifest import LAYOUTS
from ..storage.names import KEPT_ROLES, READS_HIDDEN, WRITES_HIDDEN, layer_of, parent_of
from .parts import Part, layer_place
from .source import Source
from .weight import Weight

_TABLE = re.compile(r"(.*\.)?(embed_tokens|wte|tok_emb|tok_embeddings|word_embeddings)\.weight")
_STATED = {"pt": "nk", "pd": "kn", "paddle": "kn"}

Places = Mapping[str, tuple[Part, str | None]]  # each weight's part and role


class Finding(NamedTuple):
    value: str | None  # None if it could not be established
    reason: str


def is_table(name: str) -> bool:
    """Whether this is the embedding of the tokens, which is [V, H] in every library."""
    return _TABLE.fullmatch(name) is not None


def orient(source: Source, places: Places, given: str | None) -> dict[str, Finding]:
    stated = _stated(source)
    found = _own_evidence(source, places)
    groups: dict[tuple[Part, int], list[str]] = defaultdict(list)
    for name, weight in source.weights.items():
        if not weight.problem:
            groups[places[name][0], len(weight.shape)].append(name)

    # Routers, heads and embeddings are often bare parameters that lie their own way.
    def shown_by(names: Iterable[str]) -> set[str | None]:
        return {found[n].value for n in names if n in found and places[n][1] not in KEPT_ROLES}

    disputed = {}
    for (_, rank), names in groups.items():
        widths = {
            name: layout
            for name in names
            if name not in found and (layout := _by_width(source.weights[name], *places[name]))
        }
        voters = {name: widths[name] for name in widths if places[name][1] not in KEPT_ROLES}
        expected = shown_by(names) or ({stated} if stated and rank == 2 else set(voters.values()))
        written = _written(source) if rank == 2 else None
        is_believed = shown_by(names) <= {written} and _outweighs(source, written, voters, places)
        if is_believed:
            expected = {written}
        for name, layout in widths.items():
            if name not in voters or expected == {layout} or _may_mix(source):
                found[name] = Finding(layout, "by its part's hidden size")
            elif is_believed and not _has_stated_width(source.weights[name], *places[name]):
                found[name] = Finding(written, "by what wrote it; its input has another size")
            else:
                disputed[name] = "its shape contradicts the files' format or the other weights"

    of_model = {
        rank: shown_by(n for n, w in source.weights.items() if len(w.shape) == rank)
        for rank in (2, 3)
    }
    unreadable = (name for name, weight in source.weights.items() if weight.problem)
    settled = dict.fromkeys(unreadable, Finding(None, "it cannot be read")) | found
    for (_, rank), names in groups.items():
        of_part = shown_by(names)
        roles = {places[name][1] for name in names} - {None}
        of_role = {role: shown_by(n for n in names if places[n][1] == role) for role in roles}
        agreed = of_model[rank] | ({stated} if stated and rank == 2 else set())
        for name in (name for name in names if name not in found):
            if name not in disputed and len(of_part) == 1:
                settled[name] = Finding(next(iter(of_part)), "like the rest of its part")
            elif name not in disputed and len(alike := of_role.get(places[name][1], ())) == 1:
                settled[name] = Finding(next(iter(alike)), "like others of its role")
            elif name not in disputed and of_model[rank] and len(agreed) == 1:
                settled[name] = Finding(next(iter(agreed)), "like the rest of the model")
            elif given:
                settled[name] = Finding(given, "by --layout")
            elif name in disputed:
                settled[name] = Finding(None, disputed[name])
            elif of_part:
                settled[name] = Finding(None, "its part has weights that lie both ways")
            else:
                settled[name] = _by_habit(source, source.weights[name], stated, of_model[rank])
    return settled


def _own_evidence(source: Source, places: Places) -> dict[str, Finding]:
    found = {}
    recorded = source.manifest.layouts if source.manifest else {}
    experts: dict[str, dict[str | None, Weight]] = defaultdict(dict)
    for name, weight in source.weights.items():
        if weight.problem:
            continue
        rows, columns = weight.shape[-2:]
        layer = layer_of(name)
        bias = source.tensors.get(f"{layer}.bias") or source.tensors.get(f"{layer}_bias")
        if weight.layout:
            found[name] = Finding(weight.layout, "by its quantization")
        elif recorded.get(name) in LAYOUTS:
            found[name] = Finding(recorded[name], "as recorded with it")
        elif is_table(name):
            found[name] = Finding("nk", "as every embedding")
        elif bias and bias.shape and (bias.shape[-1] == rows) != (bias.shape[-1] == columns):
            found[name] = Finding("nk" if bias.shape[-1] == rows else "kn", "by its bias")
        if len(weight.shape) == 3:
            experts[parent_of(name)][places[name][1]] = weight
    for block in experts.values():
        if block.keys() == {"gate_up", "down"}:
            (a, b), (c, d) = block["gate_up"].shape[1:], block["down"].shape[1:]
            layout = {(2 * d, c): "nk", (d, 2 * c): "kn"}.get((a, b))
            for weight in block.values() if layout else ():
                found.setdefault(weight.name, Finding(layout, "by gate_up's shape beside down's"))
    return found


def _by_width(weight: Weight, part: Part, role: str | None) -> str | None:
    rows, columns = weight.shape[-2:]
    if rows == columns or part.hidden is None or (role == "head" and layer_place(weight.name)):
        return None
    if role in WRITES_HIDDEN:
        return {rows: "nk", columns: "kn"}.get(part.hidden)
    if role in READS_HIDDEN:
        return {columns: "nk", rows: "kn"}.get(part.hidden)
    return None


def _has_stated_width(weight: Weight, part: Part, role: str | None) -> bool:
    """Whether its other axis is what the config gives its role, which bears the hidden size out."""
    config = part.config
    heads = config.size("num_key_value_heads" if role in ("k", "v") else "num_attention_heads")
    width = heads and heads * (config.size("head_dim") or 0)
    if role in ("gate", "up", "down"):
        is_expert = "experts" in weight.name
        width = config.size("moe_intermediate_size" if is_expert else "intermediate_size")
    return width != part.hidden and width in weight.shape


def _may_mix(source: Source) -> bool:
    """These write both layouts, and even both in one file that says `format: pt`."""
    return bool(source.config.fields.keys() & {"paddlenlp_version", "paddleformers_version"})


def _stated(source: Source) -> str | None:
    if source.manifest:
        return source.manifest.layout
    return None if source.writer == "pt" and _may_mix(source) else _STATED.get(str(source.writer))


def _written(source: Source) -> str | None:
    """Return the layout of the program that wrote it, if that has only one."""
    by_transformers = "nk" if "transformers_version" in source.config.fields else None
    return None if _may_mix(source) else _stated(source) or by_transformers


def _outweighs(source: Source, written: str | None, votes: dict[str, str], places: Places) -> bool:
    """Whether the writer's layout stands against the weights whose widths suggest the other."""
    odd = [name for name, layout in votes.items() if layout != written]
    if source.writer == "pt" and "transformers_version" not in source.config.fields:
        return written is not None and 2 * len(odd) < len(votes)  # any script writes that format
    is_unanimous = len(odd) == len(votes) and len({places[name][1] for name in odd}) > 1
    return written is not None and not is_unanimous


def _by_habit(
    source: Source, weight: Weight, stated: str | None, of_model: set[str | None]
) -> Finding:
    if not weight.name.endswith(".weight"):  # a bare parameter follows no library's convention
        return Finding(None, "nothing shows it")
    if stated and (len(weight.shape) == 2 or of_model <= {stated}):
        return Finding(stated, "by the files' format")
    if not _may_mix(source) and of_model <= {"nk"}:
        if "transformers_version" in source.config.fields:
            return Finding("nk", "since transformers wrote it")
        if weight.format:
            return Finding("nk", "as quantized matrices usually lie")
    return Finding(None, "nothing shows it")
