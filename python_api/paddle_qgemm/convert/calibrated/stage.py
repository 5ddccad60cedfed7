"""Solving every calibrated layer before any is written, since its error decides its format.

Each solution goes to a file of its own, from which an interrupted run resumes. The slabs then
repack those files as they would any quantized source, so cutting and writing are the usual ones.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from ... import formats
from ...formats.tiling import TILE
from ...formats.traits import PER_BLOCK
from ...sources.weight import Weight
from ...storage.destination import Destination
from ...storage.files import FileTensor, open_safetensors, write_safetensors
from ...storage.parts import Entry
from ...storage.shards import deal
from ..plan import Plan
from ..targets import SolvedWeight, Target
from ..workers import Progress, ordered_map
from .checks import Checked
from .compensating import SolvedMixture, compensate_mixture
from .layers import Calibration
from .solving import Facts, Squares, in_groups, solve, task_of

_AHEAD = 2  # tasks for each worker; the result of one can be hundreds of megabytes


def calibrate(
    plan: Plan,
    layers: list[Checked],
    destination: Destination,
    jobs: int,
    progress: Progress,
) -> Plan:
    """Return the plan with each calibrated weight solved, or kept in eight bits."""
    calibration = plan.options.calibration
    assert calibration
    workers = len(calibration.gpus) or jobs
    _solve_experts(layers, calibration, workers, destination, progress)
    _compensate_mixtures(layers, calibration, workers, destination, progress)
    targets = {t.name: t for n in layers for t in _solved(n, destination, calibration.max_error)}
    batches = [
        replace(b, targets=[targets.get(t.name, t) for t in b.targets]) for b in plan.batches
    ]
    return replace(plan, batches=batches)


def _solve_experts(
    layers: list[Checked],
    calibration: Calibration,
    workers: int,
    destination: Destination,
    progress: Progress,
) -> None:
    tasks, shares = [], {each.layer.name: _shares(each)[0] for each in layers}
    for each in layers:
        files = enumerate(each.files)
        left = [expert for expert, file in files if not destination.has(file, destination.solved)]
        own = shares[each.layer.name]
        progress(sum(own) - sum(own[expert] for expert in left))
        groups = in_groups(each.layer, left, calibration.gpus)
        tasks += [task_of(each, group, calibration, workers) for group in groups]
    with closing(ordered_map(solve, tasks, workers, _AHEAD)) as results:
        for task, solutions in zip(tasks, results, strict=True):
            for member, (arrays, facts) in zip(task.members, solutions, strict=True):
                _write(destination, member.file, arrays, facts)
                progress(shares[task.layer][member.expert])


def _compensate_mixtures(
    layers: list[Checked],
    calibration: Calibration,
    workers: int,
    destination: Destination,
    progress: Progress,
) -> None:
    left, mixtures = [], []
    for each in layers:
        if not each.schedule or destination.has(each.compensated_file, destination.solved):
            progress(_shares(each)[1])
            continue
        task = task_of(each, range(len(each.files)), calibration, workers)
        left.append(each)
        mixtures.append(SolvedMixture(task, each.schedule, _read_experts(each, destination)[0]))
    with closing(ordered_map(compensate_mixture, mixtures, workers, _AHEAD)) as results:
        for each, (downs, outputs) in zip(left, results, strict=True):
            arrays = {f"{e}:{k}": a for e, down in downs.items() for k, a in down.arrays.items()}
            facts = [(expert, down.facts) for expert, down in downs.items()]
            _write(destination, each.compensated_file, arrays, (facts, outputs))
            progress(_shares(each)[1])


def _shares(checked: Checked) -> tuple[list[int], int]:
    """Return each expert's part of the source's bytes, and the part that compensation takes."""
    size = sum(checked.layer.targets[key].nbytes for key in checked.layer.methods)
    later = size // 2 if checked.schedule else 0
    return list(map(len, deal(size - later, 1, len(checked.files)))), later


def _write(destination: Destination, file: str, arrays: dict[str, np.ndarray], facts: Any) -> None:
    with destination.create(file, destination.solved) as path:
        write_safetensors(path, arrays, {"facts": json.dumps(facts)})


def _open(destination: Destination, file: str) -> tuple[Mapping[str, FileTensor], Any]:
    if not destination.has(file, home := destination.solved):
        raise OSError(f"a file in {home} has changed; repeat this command to solve it again")
    tensors, metadata = open_safetensors(home / file)
    return tensors, json.loads(metadata["facts"])


def _weight(target: Target, tensors: Mapping[str, FileTensor], prefix: str) -> Weight:
    entry = Entry.whole(target.format, target.stack.shape[-2:])
    parts = formats.get(target.format).layout(entry.shape)
    return Weight.packed(target.name, entry, {part: tensors[f"{prefix}:{part}"] for part in parts})


def _read_experts(
    checked: Checked, destination: Destination
) -> tuple[list[dict[str, Weight]], list[Facts]]:
    """Return the weights and the facts of each expert, as it was solved on its own."""
    layer, files = checked.layer, [_open(destination, file) for file in checked.files]
    weights = [
        {key: _weight(layer.targets[key], tensors, key) for key in layer.methods}
        for tensors, _ in files
    ]
    return weights, [Facts(*facts) for _, facts in files]


def _solved(
    checked: Checked, destination: Destination, max_error: float | None
) -> Iterator[Target]:
    layer, (weights, facts) = checked.layer, _read_experts(checked, destination)
    outputs = [each.outputs for each in facts]
    if checked.schedule:
        tensors, (downs, block) = _open(destination, checked.compensated_file)
        outputs = [block]
        for expert, (methods, errors, _) in downs:
            weights[expert]["down"] = _weight(layer.targets["down"], tensors, f"{expert}:down")
            facts[expert].methods.update(methods)
            facts[expert].weights.update(errors)
    output_error = _relative(outputs)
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
        matrices = tuple((own[key],) for own in weights)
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
