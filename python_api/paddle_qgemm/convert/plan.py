"""Deciding, from the source's headers alone, what each tensor becomes and in which file."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from .. import formats
from ..formats import fp8
from ..sources.arrangement import Arrangement
from ..sources.experts import Stack, members_of
from ..sources.identity import Identity
from ..sources.orientation import is_table
from ..sources.source import Source, open_source
from ..storage.files import FileTensor
from ..storage.manifest import UNKNOWN, Manifest
from ..storage.names import KEPT_ROLES, natural_order, parent_of, role_of, some
from ..storage.parts import MAX_ITEMS, part_name
from ..storage.selection import OWN, Selection
from .calibrated.layers import CalibratedLayer, Calibration, match, method_for
from .choice import choose, nothing_chosen, settle
from .model import claims
from .model.blocks import NEVER_CUT
from .model.cuts import Ranks
from .targets import CALIBRATED, Target, make_targets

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
    qkv_order: str | None = None
    calibration: Calibration | None = None


@dataclass(frozen=True)
class Batch:
    """What is converted together, and the file that each set of ranks gets from it."""

    targets: list[Target]
    copies: list[FileTensor]
    files: dict[tuple[int, ...], str]

    @property
    def nbytes(self) -> int:
        return sum(t.packing_bytes for t in self.targets) + sum(t.nbytes for t in self.copies)


@dataclass(frozen=True)
class Plan:
    source: Source
    options: Options
    manifest: Manifest
    batches: list[Batch]
    reasons: dict[str, str]  # why each tensor of a linear weight is copied
    notes: list[str]
    calibrated: list[CalibratedLayer]
    drafts: dict[str, "Plan"] = field(default_factory=dict)  # by subfolder

    @property
    def nbytes(self) -> int:
        """Of the source, with its drafts."""
        own = sum(batch.nbytes for batch in self.batches)
        return own + sum(draft.nbytes for draft in self.drafts.values())

    @property
    def targets(self) -> list[Target]:
        return [target for batch in self.batches for target in batch.targets]

    @property
    def copies(self) -> list[FileTensor]:
        return [tensor for batch in self.batches for tensor in batch.copies]


def make_plan(source: Source, options: Options) -> Plan:
    parallel = options.tensor_parallel, options.expert_parallel
    if min(parallel) < 1 or parallel[0] * parallel[1] > MAX_RANKS:
        raise ValueError(
            f"--tensor-parallel times --expert-parallel must be from 1 to {MAX_RANKS} ranks; "
            f"got {parallel[0]} x {parallel[1]}"
        )
    if options.prune == CALIBRATED and not options.calibration:
        raise ValueError("--prune calibrated needs --calibration, the folder of a recording")
    arrangement = Arrangement(source, options.layout, options.qkv_order)
    drafts, names = {}, [*arrangement.groups, *source.tensors, *(f.name for f in source.drafts)]
    for folder in source.drafts:
        if folder.name not in options.selection.exclude:
            drafts[folder.name], own_names = _plan_draft(folder, options)
            names += own_names
    options.selection.check(names)
    plan = _plan(source, arrangement, options, is_main=True)
    notes = [f"{name}/: {note}" for name, draft in drafts.items() for note in draft.notes]
    return replace(plan, notes=plan.notes + notes, drafts=drafts)


def _plan_draft(folder: Path, options: Options) -> tuple[Plan, list[str]]:
    """Return its plan, and the names that patterns may match in it."""
    try:
        source = open_source(str(folder))
        if options.calibration:
            format, given = OWN if source.is_quantized else fp8.FORMAT.name, options.selection
            source.notes.append(f"a draft has no samples, so its format is {format}")
            selection = Selection(format, given.include, given.exclude)
            options = replace(options, selection=selection, prune=None, calibration=None)
        arrangement = Arrangement(source, options.layout, options.qkv_order)
        plan = _plan(source, arrangement, options, is_main=False)
    except (ValueError, OSError) as error:
        way_on = f"to convert the model without its draft, --exclude {folder.name}"
        raise ValueError(f"{folder}: {error}; {way_on}") from None
    return plan, [*arrangement.groups, *source.tensors]


def _plan(source: Source, arrangement: Arrangement, options: Options, is_main: bool) -> Plan:
    """Options that find nothing to do are errors only in the main model."""
    parallel = options.tensor_parallel, options.expert_parallel
    parts, identities, groups = arrangement.parts, arrangement.identities, arrangement.groups
    chosen, left, notes = choose(source, arrangement, options.selection)
    if is_main and not chosen:
        raise nothing_chosen(source, options.selection, notes)
    packed = [member.name for name in chosen for member in members_of(groups[name])]
    source, stacks = arrangement.stack(chosen)
    notes += claims.check(source, parts, groups, stacks)
    rounded = {name for name in stacks if _may_round(stacks[name], chosen[name], options)}
    chosen = settle(stacks, chosen, options.selection, rounded)
    targets = list(
        make_targets(groups, stacks, identities, chosen, options.prune, Ranks(*parallel))
    )

    if is_main:
        _check_options_apply(targets, options)

    # Every tensor of the source is now part of a target, or among these.
    kept = [(member, why) for name, why in left.items() for member in members_of(groups[name])]
    reasons = {tensor.name: why for member, why in kept for tensor in member.originals}
    copies = [*source.tensors.values(), *(t for member, _ in kept for t in member.originals)]
    layout, layouts = _layouts(source, identities, [member.name for member, _ in kept])
    manifest = Manifest(layout, *parallel, layouts=layouts)
    notes += _layout_notes(identities, packed, manifest, options)
    notes += _format_notes(targets, options)
    notes += _rank_notes(targets, left, options)
    batches = list(_batches([*targets, *copies], manifest))
    in_order = [target for batch in batches for target in batch.targets]
    calibration = options.calibration
    calibrated = match(in_order, calibration.folder, groups, source.tensors) if calibration else []
    return Plan(source, options, manifest, batches, reasons, source.notes + notes, calibrated)


def _may_round(stack: Stack, format: str, options: Options) -> bool:
    """To calibrate a quantized source is to ask for its second rounding."""
    if options.requantize or not options.calibration or format == OWN:
        return options.requantize
    return method_for(stack.format, format, options.prune) is not None


def _check_options_apply(targets: list[Target], options: Options) -> None:
    if options.prune and not any(target.prune for target in targets):
        sparse = " or ".join(formats.SPARSE_NAMES)
        raise ValueError(f"--prune is for {sparse}, and no layer has that format")
    if options.expert_parallel > 1 and all(len(t.stack.shape) == 2 for t in targets):
        raise ValueError("--expert-parallel is for experts, and none are selected")


def _layouts(
    source: Source, identities: Mapping[str, Identity], copied: list[str]
) -> tuple[str, dict[str, str]]:
    """Return the layout of most of the source's matrices, and the copied weights that differ."""
    counts = Counter(
        identity.layout.value
        for name, identity in identities.items()
        if identity.layout.value and identity.role not in KEPT_ROLES
        if len(source.weights[name].shape) == 2
    )
    usual = max(counts, key=counts.__getitem__, default="nk")
    if source.manifest:
        usual = source.manifest.layout
    own = {name: identities[name].layout.value or UNKNOWN for name in copied if not is_table(name)}
    return usual, {name: layout for name, layout in own.items() if layout != usual}


def _batches(items: list[Target | FileTensor], manifest: Manifest) -> Iterator[Batch]:
    """Gather neighbours into batches, and enter their files in the manifest."""
    runs: list[list[Target | FileTensor]] = []
    size = BATCH_BYTES
    for item in sorted(items, key=lambda item: natural_order(item.name)):
        if not runs or size + item.nbytes > BATCH_BYTES or len(runs[-1]) == MAX_ITEMS:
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


def _layout_notes(
    identities: Mapping[str, Identity], packed: list[str], manifest: Manifest, options: Options
) -> Iterator[str]:
    overruled = [name for name in packed if identities[name].layout.value != options.layout]
    if options.layout and overruled:
        layout, reason = identities[min(overruled)].layout
        yield f"--layout does not apply to {some(overruled)}: it is {layout}, {reason}"
    if odd := [name for name in manifest.layouts if identities[name].role not in KEPT_ROLES]:
        yield f"copied, but not known to be {manifest.layout} like the rest: {some(odd)}"


def _count(found: list[Target], targets: list[Target]) -> str:
    return f"{len(found)} of {len(targets)} weights, such as {found[0].name}"


def _format_notes(targets: list[Target], options: Options) -> Iterator[str]:
    if pruned := [target for target in targets if target.prune == "magnitude"]:
        yield (
            "magnitude pruning drops half the weights and costs much quality "
            f"({_count(pruned, targets)}); --prune calibrated loses far less"
        )
    if kept := [t for t in targets if options.selection.format_of(t.name) not in (t.format, OWN)]:
        yield f"kept in the source's format, for want of --requantize: {_count(kept, targets)}"


def _rank_notes(targets: list[Target], copied: Collection[str], options: Options) -> Iterator[str]:
    if options.tensor_parallel == 1:
        return
    whole = defaultdict(list)
    for target in targets:
        whole[target.why_whole].append(target)
    cut = whole.pop(None, [])
    for reason, found in whole.items():
        count = _count(found, targets)
        yield f"not cut, but whole on every tensor-parallel rank: {count}: {reason}"
    cut_blocks = {parent_of(target.name) for target in cut}
    inside = [name for name in copied if parent_of(name) in cut_blocks]
    if inside := [name for name in inside if role_of(name) not in NEVER_CUT]:
        yield f"copied whole in a block that is cut, so slice it when loading: {some(inside)}"
    if idle := [target for target in cut if any(each.is_empty for each in target.cuts)]:
        ranks = sum(len(each.ranks) for each in idle[0].cuts if each.is_empty)
        yield (
            f"too narrow for --tensor-parallel {options.tensor_parallel}: {_count(idle, targets)}, "
            f"of which {ranks} ranks get only zeros"
        )
