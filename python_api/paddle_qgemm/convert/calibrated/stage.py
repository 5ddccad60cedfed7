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
from ...storage.shards import Shard
from ..plan import Plan
from ..targets import Solved, Target
from ..workers import ordered_map
from .layers import Layer, verify
from .solving import Facts, Squares, Task, solve, tasks_of

_AHEAD = 2  # tasks for each worker; the result of one can be hundreds of megabytes


def calibrate(
    plan: Plan, destination: Destination, jobs: int, progress: Callable[[int], None]
) -> Plan:
    """Return the plan with each calibrated weight solved, or kept in FP8."""
    calibration = plan.options.calibration
    assert calibration
    tasks: list[Task] = []
    numbers = {layer.name: number for number, layer in enumerate(plan.calibrated)}
    for number, layer in enumerate(plan.calibrated):
        verify(layer)
        experts = range(len(layer.first.stack.experts))
        done = {e for e in experts if (destination.solved / _file(number, e)).exists()}
        progress(sum(_share(layer, expert) for expert in done))
        tasks += tasks_of(layer, sorted({*experts} - done), plan.source.tensors, calibration)
    with closing(ordered_map(solve, tasks, len(calibration.gpus) or jobs, _AHEAD)) as results:
        for task, solutions in zip(tasks, results, strict=True):
            number = numbers[task.layer]
            for member, (arrays, facts) in zip(task.members, solutions, strict=True):
                with destination.create(_file(number, member.expert), destination.solved) as path:
                    write_safetensors(path, arrays, {"facts": json.dumps(facts)})
                progress(_share(plan.calibrated[number], member.expert))

    targets = {
        target.name: target
        for number, layer in enumerate(plan.calibrated)
        for target in _solved(number, layer, destination, calibration.max_error)
    }
    batches = [
        replace(b, targets=[targets.get(t.name, t) for t in b.targets]) for b in plan.batches
    ]
    return replace(plan, batches=batches)


def _share(layer: Layer, expert: int) -> int:
    """Return an expert's part of the source's bytes."""
    size = sum(layer.targets[key].nbytes for key in layer.methods)
    count = len(layer.first.stack.experts)
    return size * (expert + 1) // count - size * expert // count


def _file(layer: int, expert: int) -> str:
    return f"{layer}-{expert}.safetensors"


def _solved(
    number: int, layer: Layer, destination: Destination, max_error: float | None
) -> Iterator[Target]:
    experts = range(len(layer.first.stack.experts))
    files = [open_safetensors(destination.solved / _file(number, expert)) for expert in experts]
    facts = [Facts(*json.loads(metadata["facts"])) for _, metadata in files]
    output_error = _relative(each.outputs for each in facts)
    for key in layer.methods:
        target = layer.targets[key]
        if max_error is not None and output_error is not None and output_error > max_error:
            yield replace(target, format=_fp8_for(target), prune=None, refused_error=output_error)
            continue
        shape = target.stack.shape[-2:]
        entry = Entry(target.format, shape, Shard.whole(shape))
        parts = formats.get(target.format).layout(shape)
        matrices = tuple(
            (Weight.packed(target.name, entry, {part: tensors[f"{key}:{part}"] for part in parts}),)
            for tensors, _ in files
        )
        method = "+".join(sorted({each.methods[key] for each in facts}))
        error = _relative(each.weights[key] for each in facts) or 0.0
        yield replace(target, prune=None, solved=Solved(matrices, method, error, output_error))


def _relative(squares: Iterable[Squares]) -> float | None:
    error, norm = map(sum, zip(*squares, strict=True))
    return math.sqrt(error / norm) if norm else None


def _fp8_for(target: Target) -> str:
    """A source in blocks keeps its own bytes, unless the cuts would split a block."""
    edges = [rows.start for cut in target.cuts for rows in cut.shard.rows if rows]
    edges += [matrix.shape[0] for matrix in target.stack.experts[0][:-1]]
    source = target.stack.members[0].format
    if source and formats.get(source).scale_block == PER_BLOCK and not any(e % TILE for e in edges):
        return source
    return formats.fp8.FORMAT.name
