"""Carrying out a plan: workers pack slabs, and this process joins and writes them."""

import math
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from .. import formats
from ..calibration.threads import usable_cores
from ..formats.scales import concatenate
from ..sources import listing
from ..sources.source import open_source
from ..storage.destination import Destination, open_destination
from ..storage.manifest import is_converted
from ..storage.parts import Entry, write_part
from ..storage.shards import deal
from .calibrated.stage import calibrate
from .model.cuts import Cut
from .plan import Batch, Options, Plan, make_plan
from .resuming import check_apart, check_room, is_setting, prepare
from .slabs import Arrays, PackedSlab, convert_slab, read_copy, slabs_of
from .targets import Target
from .workers import Progress, ordered_map

# Peak memory is kept under 1 GB and six times the largest layer. Four of the six are for this
# process: a layer at up to twice its size in the source, and that again while it is joined.
_WORKER_BYTES = 90 << 20
_SPARE_BYTES = 600 << 20
_SOURCE_BYTES_WORTH_A_WORKER = 32 << 20


def convert(source: str | Path, folder: str | Path, options: Options, force: bool = False) -> None:
    execute(make_plan(open_source(str(source)), options), Path(folder), force)


def execute(
    plan: Plan,
    folder: Path,
    force: bool = False,
    jobs: int | None = None,
    progress: Progress = lambda _: None,
) -> None:
    check_apart(plan.source, folder)
    fingerprint, layers = prepare(plan)
    with open_destination(folder, fingerprint, force, "--force") as destination:
        if layers:
            check_room(plan, layers, destination)
            # One worker's matrix products use every core, and each worker holds a whole expert.
            plan = calibrate(plan, layers, destination, jobs or 1, progress)
        batches = []
        for batch in plan.batches:
            if all(map(destination.has, batch.files.values())):
                progress(batch.nbytes)
            else:
                batches.append(batch)
        targets = [target for batch in batches for target in batch.targets]
        for target in () if layers else targets:  # `prepare` has verified a calibrated run's
            target.verify()
        slabs = (slab for target in targets for slab in slabs_of(target))
        with closing(ordered_map(convert_slab, slabs, jobs or _workers(targets))) as results:
            for batch in batches:
                _write_batch(batch, results, destination, plan.manifest.ranks, progress)
        for path, stamp in plan.source.companions.items():
            with destination.create(path.name) as scratch:
                shutil.copyfile(path, scratch)
                if is_setting(path):
                    stamp.check(path)
        for name in listing.DRAFTS:
            if name in plan.drafts:
                execute(plan.drafts[name], folder / name, True, jobs, progress)
            elif is_converted(folder / name):  # it guessed for the model that is being replaced
                destination.set_aside(folder / name)
        destination.commit(plan.manifest, [path.name for path in listing.companions(folder)])


def _workers(targets: list[Target]) -> int:
    sizes = [target.nbytes for target in targets]
    affordable = (_SPARE_BYTES + 2 * max(sizes, default=0)) // _WORKER_BYTES
    return max(1, min(usable_cores(), affordable, sum(sizes) // _SOURCE_BYTES_WORTH_A_WORKER))


def _write_batch(
    batch: Batch,
    results: Iterator[PackedSlab],
    destination: Destination,
    ranks: int,
    progress: Progress,
) -> None:
    packed: dict[tuple[int, ...], dict[str, tuple[Entry, Arrays]]] = {r: {} for r in batch.files}
    for target in batch.targets:
        arrays, error, rounded = _gather(target, results, progress)
        for cut, own in zip(target.cuts, arrays, strict=True):
            packed[cut.ranks][target.name] = _entry(target, cut, error, rounded), own
    for readers, name in batch.files.items():
        if destination.has(name):  # an earlier run stopped within this batch
            continue
        copies = {t.name: read_copy(t) for t in batch.copies} if len(readers) == ranks else {}
        with destination.create(name) as scratch:
            write_part(scratch, packed[readers], copies)
    progress(sum(tensor.nbytes for tensor in batch.copies))


def _entry(target: Target, cut: Cut, measured: float, rounded: int) -> Entry:
    first, *others = target.stack.members
    error: float | None = measured
    output_error, refused_error = None, target.refused_error
    if target.solved:
        error, output_error = target.solved.error, target.solved.output_error
    elif first.entry and target.action == "repack":
        # Repacking our own weight adds nothing to the errors that it had, if those are known.
        error = None if others else first.entry.error
        output_error = first.entry.output_error
        refused_error = refused_error or first.entry.refused_error
        rounded = sum(member.entry.rounded_groups for member in (first, *others) if member.entry)
    return Entry(
        target.format,
        cut.shape,
        cut.shard,
        target.sources,
        target.source_bytes,
        error,
        target.method,
        target.identity.order.value if target.identity.order else None,
        target.options,
        output_error,
        refused_error,
        rounded,
        target.formula,
    )


def _gather(
    target: Target, results: Iterator[PackedSlab], progress: Progress
) -> tuple[list[Arrays], float, int]:
    """Return each cut's arrays, and the relative error and rounded groups of the whole weight."""
    pieces: list[list[Arrays]] = [[] for _ in target.cuts]
    error, norm, rounded = 0.0, 0.0, 0
    for share in deal(target.packing_bytes, 1, sum(1 for _ in slabs_of(target))):
        result = next(results)
        for cut, arrays in result.arrays.items():
            pieces[cut].append(arrays)
        error += result.squared_error
        norm += result.squared_norm
        rounded += result.rounded_groups
        progress(len(share))
    joined = [
        {
            key: concatenate([piece.pop(key) for piece in own], spec)
            for key, spec in formats.get(target.format).layout(cut.shape).items()
        }
        for cut, own in zip(target.cuts, pieces, strict=True)
    ]
    return joined, math.sqrt(error / norm) if norm else 0.0, rounded
