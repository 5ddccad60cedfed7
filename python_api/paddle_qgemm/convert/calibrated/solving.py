"""The unit of calibrated work: a linear layer or an expert, read, solved, measured and packed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ... import formats
from ...calibration.expert import Expert
from ...calibration.methods import Inputs, Outcome, calibrate
from ...calibration.mixtures import compress
from ...calibration.routing import calibration_rows, routed_rows
from ...formats.tiling import tiles
from ...storage.files import FileTensor
from ...storage.names import layer_of
from ...storage.samples import Samples
from ..model.experts import Stack
from ..sources.weight import Weight
from .layers import Layer, rows_to_fit

Squares = tuple[float, float]  # the squared norms of an error, and of what it is the error of


@dataclass(frozen=True)
class Task:
    layer: str
    expert: int
    matrices: dict[str, tuple[Weight, ...]]
    biases: list[FileTensor]  # of gate and up
    methods: dict[str, str]
    formats: dict[str, str]
    samples: Samples
    steps: int


class Facts(NamedTuple):
    methods: dict[str, str]  # those really used
    weights: dict[str, Squares]
    outputs: Squares  # on the rows that were held out


class Solution(NamedTuple):
    arrays: dict[str, np.ndarray]  # packed, as "down:data"
    facts: Facts


def tasks_of(layer: Layer, tensors: Mapping[str, FileTensor], steps: int) -> Iterator[Task]:
    """`tensors` are the source's plain ones."""
    own_formats = {key: target.format for key, target in layer.targets.items()}
    for expert in range(len(layer.first.stack.experts)):
        matrices = {key: target.stack.experts[expert] for key, target in layer.targets.items()}
        biases = [] if "linear" in matrices else _biases(layer.first.stack, expert, tensors)
        yield Task(
            layer.name, expert, matrices, biases, layer.methods, own_formats, layer.samples, steps
        )


def _biases(stack: Stack, expert: int, tensors: Mapping[str, FileTensor]) -> list[FileTensor]:
    members, is_listed = stack.members, len(stack.members[0].shape) == 2
    if is_listed:
        count = len(members) // len(stack.experts)
        members = members[expert * count : (expert + 1) * count]
    names = (
        f"{layer_of(member.name)}{suffix}" for member in members for suffix in (".bias", "_bias")
    )
    biases = [tensors[name] for name in names if name in tensors]
    return biases if is_listed else [bias.expert(expert) for bias in biases]


def solve(task: Task) -> Solution:
    weights = {
        key: np.concatenate([matrix.floats(range(tiles(matrix.shape[0]))) for matrix in matrices])
        for key, matrices in task.matrices.items()
    }
    for key, weight in weights.items():
        if not np.isfinite(weight).all():
            raise ValueError(f"{' or '.join(m.name for m in task.matrices[key])} holds NaN or Inf")
    try:
        outcomes, outputs = (_linear if "linear" in weights else _expert)(task, weights)
    except ValueError as error:
        raise ValueError(f"{task.layer}: {error}") from None
    arrays = {
        f"{key}:{part}": array
        for key, outcome in outcomes.items()
        for part, array in formats.get(task.formats[key]).pack(*outcome[:2]).items()
    }
    errors = {key: _squares(each.dequantize(), weights[key]) for key, each in outcomes.items()}
    return Solution(
        arrays, Facts({k: each.method for k, each in outcomes.items()}, errors, outputs)
    )


def _linear(task: Task, weights: dict[str, np.ndarray]) -> tuple[dict[str, Outcome], Squares]:
    weight, samples, fitted = weights["linear"], task.samples, rows_to_fit(task.samples)
    hessian = np.zeros((weight.shape[1],) * 2, np.float32)
    for x in samples.stream(range(fitted)):
        hessian += x.T @ x
    outcome = calibrate(weight, task.methods["linear"], Inputs(fitted, hessian))
    solved, held_out = outcome.dequantize(), samples.stream(range(fitted, len(samples)))
    error, norm = np.sum([_squares(x @ solved.T, x @ weight.T) for x in held_out], axis=0)
    return {"linear": outcome}, (error, norm)


def _expert(task: Task, weights: dict[str, np.ndarray]) -> tuple[dict[str, Outcome], Squares]:
    samples, fitted = task.samples, rows_to_fit(task.samples)
    gate_up, down = weights["gate_up"], weights["down"]
    bias = (
        np.concatenate([b.read() for b in task.biases], dtype=np.float32) if task.biases else None
    )
    if bias is not None and bias.shape != gate_up.shape[:1]:
        raise ValueError(f"{task.biases[0].name} does not fit {len(gate_up)} channels of gate_up")
    original = Expert(gate_up, down, bias, str(samples.origin.activation), samples.origin.limit)
    ids, routing = samples.read("ids"), samples.read("weights")

    rows = calibration_rows(ids[:fitted], routing[:fitted], task.expert, max(down.shape))
    outcomes = compress(original, task.methods, samples.take(rows.tokens), rows.weights, task.steps)

    solved = replace(original, **{key: each.dequantize() for key, each in outcomes.items()})  # type: ignore[arg-type]
    held_out = routed_rows(ids[fitted:], routing[fitted:], task.expert)
    x, scale = samples.take(held_out.tokens + fitted), held_out.weights[:, None]
    return outcomes, _squares(solved(x) * scale, original(x) * scale)


def _squares(got: np.ndarray, wanted: np.ndarray) -> Squares:
    error, norm = (np.einsum("nk,nk->", x, x, dtype=np.float64) for x in (got - wanted, wanted))
    return float(error), float(norm)
