"""Solving every calibrated layer before any is written, since its error decides its format.

Each solution goes to a file of its own, from which an interrupted run resumes. The slabs then
repack those files as they would any quantized source, so cutting and writing are the usual ones.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace

from ... import formats
from ...formats.tiling import TILE
from ...formats.traits import PER_BLOCK
from ...sources.weight import Weight
from ...storage.destination import Destination
from ...storage.files import open_safetensors, write_safetensors
from ...storage.parts import Entry
from ...storage.shards import deal
from ..plan import Plan
from ..targets import SolvedWeight, Target
from ..workers import ordered_map
from .checks import Checked
from .solving import Facts, Squares, Task, solve, tasks_of

_AHEAD = 2  # tasks for each worker; the result of one can be hundreds of megabytes


def calibrate(
    plan: Plan,
    layers: list[Checked],
    destination: Destination,
    jobs: int,
    progress: Callable[[int], None],
) -> Plan:
    """Return the plan with each calibrated weight solved, or kept in eight bits."""
    calibration = plan.options.calibration
    assert calibration
    workers, home = len(calibration.gpus) or jobs, destination.solved
    tasks: list[Task] = []
    shares = {each.layer.name: _shares(each) for each in layers}
    for each in layers:
        left = [e for e, file in enumerate(each.files) if not destination.has(file, home)]
        own = shares[each.layer.name]
        progress(sum(own) - sum(own[expert] for expert in left))
        tasks += tasks_of(each, left, calibration, workers)
    with closing(ordered_map(solve, tasks, workers, _AHEAD)) as results:
        for task, solutions in zip(tasks, results, strict=True):
            for member, (arrays, facts) in zip(task.members, solutions, strict=True):
                with destination.create(member.file, home) as path:
                    write_safetensors(path, arrays, {"facts": json.dumps(facts)})
                progress(shares[task.layer][member.expert])

    targets = {t.name: t for n in layers for t in _solved(n, destination, calibration.max_error)}
    batches = [
        replace(b, targets=[targets.get(t.name, t) for t in b.targets]) for b in plan.batches
    ]
    return replace(plan, batches=batches)


def _shares(checked: Checked) -> list[int]:
    """Return each expert's part of the source's bytes."""
    size = sum(checked.layer.targets[key].nbytes for key in checked.layer.methods)
    return list(map(len, deal(size, 1, len(checked.files))))


def _solved(
    checked: Checked, destination: Destination, max_error: float | None
) -> Iterator[Target]:
    layer, home = checked.layer, destination.solved
    if not all(destination.has(file, home) for file in checked.files):
        raise OSError(f"a file in {home} has changed; repeat this command to solve it again")
    files = [open_safetensors(home / file) for file in checked.files]
    facts = [Facts(*json.loads(metadata["facts"])) for _, metadata in files]
    output_error = _relative(each.outputs for each in facts)
    errors = {key: _relative(each.weights[key] for each in facts) or 0.0 for key in layer.methods}
    if max_error is not None and output_error is None and any(errors.values()):
        raise ValueError(
            f"--max-error cannot judge {layer.name}, whose outputs on the held-out rows are all "
            "zero or overflow; give it a format of eight bits with --layer-format"
        )
    for key, error in errors.items():
        target = layer.targets[key]
        if max_error is not None and (output_error or 0.0) > max_error:
            yield replace(
                target, format=_eight_bits(target), prune=None, refused_error=output_error
            )
            continue
        entry = Entry.whole(target.format, target.stack.shape[-2:])
        parts = formats.get(target.format).layout(entry.shape)
        matrices = tuple(
            (Weight.packed(target.name, entry, {part: tensors[f"{key}:{part}"] for part in parts}),)
            for tensors, _ in files
        )
        method = "+".join(sorted({each.methods[key] for each in facts}))
        solved = SolvedWeight(matrices, method, error, output_error)
        yield replace(target, prune=None, solved=solved)


def _relative(squares: Iterable[Squares]) -> float | None:
    error, norm = map(sum, zip(*squares, strict=True))
    return math.sqrt(error / norm) if norm and math.isfinite(error + norm) else None


def _eight_bits(target: Target) -> str:
    """Activations keep their width. A source in blocks keeps its bytes, unless a cut splits one."""
    if formats.get(target.format).weight_only:
        return formats.wna16.W8A16.name
    edges = [rows.start for cut in target.cuts for rows in cut.shard.rows if rows]
    edges += [matrix.shape[0] for matrix in target.stack.experts[0][:-1]]
    source = target.stack.format
    if source and formats.get(source).scale_block == PER_BLOCK and not any(e % TILE for e in edges):
        return source
    return formats.fp8.FORMAT.name
