"""Deciding, from the source's headers alone, what each tensor becomes and in which file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from .. import formats
from ..storage.files import FileTensor
from ..storage.manifest import Manifest
from ..storage.names import parent_of, role_of
from ..storage.parts import part_name
from ..storage.selection import Selection, matches
from .model.cuts import Cut, Ranks, blocks_of
from .model.experts import Stack, group_names, stack
from .model.orientation import orient
from .sources.source import Source

MAX_RANKS = 4096
BATCH_BYTES = 64 << 20  # of source: small weights share a file, and a kill loses little


@dataclass(frozen=True)
class Options:
    selection: Selection
    prune: str | None = None
    requantize: bool = False
    layout: str | None = None
    tensor_parallel: int = 1
    expert_parallel: int = 1


@dataclass(frozen=True)
class Target:
    """One weight to pack."""

    stack: Stack
    format: str
    prune: str | None
    cuts: list[Cut]

    @property
    def name(self) -> str:
        return self.stack.name

    @property
    def nbytes(self) -> int:
        return sum(member.nbytes for member in self.stack.members)

    @property
    def action(self) -> str:
        source = self.stack.members[0].format
        if self.prune:
            return "prune"
        if source is None:
            return "quantize"
        return "repack" if same_numbers(source, self.format) else "requantize"


@dataclass(frozen=True)
class Batch:
    """What is converted together, and the file that each set of ranks gets from it."""

    targets: list[Target]
    copies: list[FileTensor]
    files: dict[tuple[int, ...], str]

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in self.targets) + sum(t.nbytes for t in self.copies)


@dataclass(frozen=True)
class Plan:
    source: Source
    options: Options
    manifest: Manifest
    batches: list[Batch]
    notes: list[str]

    @property
    def targets(self) -> list[Target]:
        return [target for batch in self.batches for target in batch.targets]

    @property
    def copies(self) -> list[FileTensor]:
        return [tensor for batch in self.batches for tensor in batch.copies]


def same_numbers(source: str, target: str) -> bool:
    """Whether values and scales of one format are also those of the other."""
    return formats.get(source).same_numbers(formats.get(target))


def natural_order(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def make_plan(source: Source, options: Options) -> Plan:
    parallel = options.tensor_parallel, options.expert_parallel
    if min(parallel) < 1 or parallel[0] * parallel[1] > MAX_RANKS:
        raise ValueError(
            f"--tensor-parallel times --expert-parallel must be from 1 to {MAX_RANKS} ranks; "
            f"got {parallel[0]} x {parallel[1]}"
        )
    groups = group_names(source.weights)
    options.selection.check([*groups, *source.tensors])
    chosen = {name: format for name in groups if (format := options.selection.format_of(name))}
    if not chosen:
        raise ValueError(f"{source.path} has no linear layer that the options select")
    converted = {member for name in chosen for expert in groups[name] for member in expert}
    weights, layout = orient(source, converted, options.layout)
    stacks = {name: stack(name, groups[name], weights) for name in chosen}
    targets = _targets(stacks, _settle_formats(stacks, chosen, options), source, options)

    copies = list(source.tensors.values())
    for name, weight in source.weights.items():
        if name in converted:
            continue
        if weight.read_values is None:
            raise ValueError(f"{name} is packed already, so it cannot be left out")
        copies += weight.originals
    manifest = Manifest(layout, *parallel)
    batches = list(_batches([*targets, *copies], manifest))
    return Plan(source, options, manifest, batches, source.notes + _notes(targets, options))


def _settle_formats(
    stacks: dict[str, Stack], chosen: dict[str, str], options: Options
) -> dict[str, str]:
    """Never round twice unasked. In a mixed source, the layers in other formats keep them."""
    if options.requantize:
        return chosen
    held = {name: format for name, s in stacks.items() if (format := s.members[0].format)}
    differing = [name for name in held if not same_numbers(held[name], chosen[name])]
    is_mixed = len(differing) < len(held)
    for name in differing:
        if not is_mixed or any(matches(name, p) for p in options.selection.layer_formats):
            raise ValueError(
                f"{name} is {held[name]} already, and rounding it again to {chosen[name]} costs "
                f"quality; pass --requantize, or keep it as it is with the format {held[name]}"
            )
    return chosen | {name: held[name] for name in differing}


def _targets(
    stacks: dict[str, Stack], chosen: dict[str, str], source: Source, options: Options
) -> list[Target]:
    ranks = Ranks(source.config, options.tensor_parallel, options.expert_parallel)
    blocks = blocks_of({name: stack.shape for name, stack in stacks.items()})
    padded = {parent_of(name) for name in stacks if _needs_padding(stacks[name], chosen[name])}
    targets = []
    for name, format in chosen.items():
        if role_of(name) == "gate_up" and source.config.fields.get("model_type") == "gpt_oss":
            raise ValueError(f"{name}: gpt-oss interleaves gate and up, which is unsupported")
        pad = parent_of(name) in padded and role_of(name) in ("gate_up", "down")
        cuts = ranks.cut(name, blocks[parent_of(name)], pad)
        traits = formats.get(format)
        starts = (rows.start for cut in cuts for rows in cut.shard.rows if rows)
        if not pad and any(start % traits.scale_block.rows for start in starts):
            raise ValueError(
                f"the fused parts of {name} share 128-blocks, so it cannot be cut in {format}; "
                "give it another format with --layer-format"
            )
        prune = options.prune if traits.sparse else None
        targets.append(Target(stacks[name], format, prune, cuts))
    return targets


def _needs_padding(stack: Stack, format: str) -> bool:
    """Experts' gate and up must not share a block scale, unless the source has them so."""
    block_rows = formats.get(format).scale_block.rows
    if block_rows == 1 or len(stack.shape) != 3 or role_of(stack.name) != "gate_up":
        return False
    source = stack.members[0].format
    came_fused = len(stack.experts[0]) == 1 and source is not None and same_numbers(source, format)
    return stack.shape[1] % (2 * block_rows) != 0 and not came_fused


def _batches(items: list[Target | FileTensor], manifest: Manifest) -> Iterator[Batch]:
    """Gather neighbours into batches, and enter their files in the manifest."""
    runs: list[list[Target | FileTensor]] = []
    size = BATCH_BYTES
    for item in sorted(items, key=lambda item: natural_order(item.name)):
        if size + item.nbytes > BATCH_BYTES or not runs:
            runs.append([])
            size = 0
        runs[-1].append(item)
        size += item.nbytes
    for run in runs:
        targets = [item for item in run if isinstance(item, Target)]
        copies = [item for item in run if isinstance(item, FileTensor)]
        readers = {cut.ranks for target in targets for cut in target.cuts}
        files = {}
        for ranks in sorted(readers | {tuple(range(manifest.ranks))} if copies else readers):
            files[ranks] = part_name(len(manifest.files))
            manifest.files[files[ranks]] = list(ranks)
        yield Batch(targets, copies, files)


def _notes(targets: list[Target], options: Options) -> list[str]:
    def count(found: list[Target]) -> str:
        return f"{len(found)} of {len(targets)} weights, such as {found[0].name}"

    notes = []
    if pruned := [target for target in targets if target.prune]:
        notes.append(
            f"magnitude pruning drops half the weights and costs much quality ({count(pruned)}); "
            "pq.quantize_model prunes with calibration and loses less"
        )
    elif options.prune:
        sparse = " or ".join(formats.SPARSE_NAMES)
        raise ValueError(f"--prune is for {sparse}, and no layer has that format")
    if kept := [t for t in targets if t.format != options.selection.format_of(t.name)]:
        notes.append(f"kept in the source's format, for want of --requantize: {count(kept)}")
    if options.expert_parallel > 1 and all(len(t.stack.shape) == 2 for t in targets):
        raise ValueError("--expert-parallel is for experts, and none are selected")
    whole = [
        t for t in targets if len({(cut.shard.rows, cut.shard.columns) for cut in t.cuts}) == 1
    ]
    if whole and options.tensor_parallel > 1:
        notes.append(f"not cut, but whole on every tensor-parallel rank: {count(whole)}")
    return notes
