"""What a run checks before it starts, and how it knows an earlier run's files for its own."""

import os
import shutil
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

from .. import __version__
from ..calibration.threads import usable_cores
from ..sources import listing
from ..sources.source import Source
from ..storage.checksums import checksum, file_checksum
from ..storage.destination import Destination
from ..storage.manifest import is_converted
from .calibrated.checks import Checked, check
from .plan import Plan
from .slabs import Slab, convert_slab, read_copy, slabs_of
from .targets import Target

_MAX_THREADS = 16


def check_apart(source: Source, folder: Path) -> None:
    """Refuse a destination where a write or a replacement could touch the source, or any model."""
    folder = Path(os.path.realpath(folder))  # `resolve` raises RuntimeError on a loop of links
    read = [*source.files, *source.companions]
    homes = {home for path in read for home in (path.parent.resolve(), path.resolve().parent)}
    if folder in homes or folder.is_relative_to(source.path.resolve()):
        raise ValueError(f"{folder} is part of the source, which is never written to")
    is_foreign = (folder / "config.json").exists() and not is_converted(folder)
    if is_foreign and (weights := listing.other_weight_files(folder, [])):
        raise FileExistsError(
            f"{folder} holds another program's checkpoint, {weights[0].name}, whose config and "
            "tokenizer would be mixed with this one's; name another folder"
        )


def is_setting(path: Path) -> bool:
    """Whether a side file may have a say in how the weights are read."""
    return path.name == "config.json" or "quant" in path.name


def prepare(plan: Plan) -> tuple[str, list[Checked]]:
    """Return the fingerprint of all that decides the packed files, and the layers to solve.

    Calibration takes hours, so all is read and checked first, and is known by its content. Without
    it, that would double the time, so the source's files are known by their stamps. Those change
    with a chmod too, which only the content could tell from a new file with the old dates.
    """
    source, calibration, layers = plan.source, plan.options.calibration, []
    inputs: list[object]
    if calibration:
        with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
            for draft in plan.drafts.values():
                _rehearse(draft, pool)
            inputs = _rehearse(plan, pool)
            layers = [check(layer, calibration.steps, pool) for layer in plan.calibrated]
        inputs += [calibration.max_error, *(layer.files for layer in layers)]
    else:
        weights = source.stamps().items() - source.companions.items()
        inputs = [sorted((path.resolve(), stamp) for path, stamp in weights), plan.options.layout]
        inputs += [file_checksum(path) for path in source.companions if is_setting(path)]
    for t in plan.targets:
        order = t.identity.order and t.identity.order.value
        inputs.append((t.name, t.format, t.prune, t.cuts, t.formula, order))
    return checksum([repr((__version__, inputs, plan.manifest)).encode()]), layers


def _rehearse(plan: Plan, pool: Executor) -> list[object]:
    """Convert all that is not solved, and keep only its checksums."""

    def convert(slab: Slab) -> str:
        return checksum(a for cut in convert_slab(slab).arrays.values() for a in cut.values())

    found: list[object] = [
        (t.name, t.dtype, t.shape, checksum([read_copy(t)])) for t in plan.copies
    ]
    solved = {target.name for target in _solved(plan)}
    for target in plan.targets:
        target.verify()
        if target.name not in solved:
            found += pool.map(convert, slabs_of(target))
    return found


def _solved(plan: Plan) -> list[Target]:
    return [layer.targets[key] for layer in plan.calibrated for key in layer.methods]


def check_room(plan: Plan, layers: list[Checked], destination: Destination) -> None:
    """A full disk loses no work, but it would stop a calibration with nobody there."""
    needed = sum(target.packed_bytes for target in _solved(plan))
    needed += sum(each.layer.targets["down"].packed_bytes for each in layers if each.schedule)
    for each in plan, *plan.drafts.values():
        needed += sum(t.packed_bytes for t in each.targets) + sum(t.nbytes for t in each.copies)
    for home in destination.staged, destination.solved:
        needed -= sum(path.stat().st_size for path in home.iterdir())
    if needed > (free := shutil.disk_usage(destination.folder).free):
        raise ValueError(
            f"{destination.folder} needs {needed / 1e9:.3g} GB more, and its disk has "
            f"{free / 1e9:.3g} GB free"
        )
