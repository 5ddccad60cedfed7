"""The unit of calibrated work: a linear layer or a few experts, read, solved, measured and packed.

Arrays go to the device here, and come back as small values and scales.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...calibration.arrays import Array
from ...calibration.balancing import balanced
from ...calibration.expert import Expert
from ...calibration.methods import Inputs, Outcome, calibrate_group
from ...calibration.mixtures import compress
from ...calibration.routing import MAX_ROWS, Rows, Take, calibration_rows, routed_rows
from ...calibration.threads import share_of_cores, usable_cores
from ...sources.weight import Weight
from ...storage.samples import Samples
from .checks import Checked, finite_bands
from .devices import Gpu, own_device
from .layers import CalibratedLayer, Calibration

_GROUP_SHARE = 1 / 3  # of a GPU's memory; one expert's temporaries and CuPy's pool come on top
_MAX_GROUP = 64  # more gain nothing, and an interrupt loses the group
_LINEAR_ROWS = 4096  # in a product

Squares = tuple[float, float]  # the squared norms of an error, and of what it is the error of


class Member(NamedTuple):
    expert: int
    matrices: dict[str, tuple[Weight, ...]]
    bias: np.ndarray | None  # of gate and up
    file: str


@dataclass(frozen=True)
class Task:
    layer: str
    members: list[Member]
    methods: dict[str, str]
    formats: dict[str, str]
    samples: Samples
    fitted: int  # the rows from this one on are held out
    formula: tuple[str, float | None]  # the activation and the limit
    options: Calibration
    workers: int


class Facts(NamedTuple):
    methods: dict[str, str]  # those really used
    weights: dict[str, Squares]
    outputs: Squares  # on the rows that were held out


class Solution(NamedTuple):
    arrays: dict[str, np.ndarray]  # packed, as "down:data"
    facts: Facts


Measured = tuple[dict[str, Outcome], Facts]


def tasks_of(
    checked: Checked, experts: Sequence[int], options: Calibration, workers: int
) -> Iterator[Task]:
    """Share these experts evenly among the fewest groups."""
    layer, fitted, bias, files = checked
    own_formats = {key: target.format for key, target in layer.targets.items()}
    shared = layer.methods, own_formats, layer.samples, fitted, (layer.activation, layer.limit)
    members = []
    for expert in experts:
        matrices = {key: target.stack.experts[expert] for key, target in layer.targets.items()}
        members.append(
            Member(expert, matrices, None if bias is None else bias[expert], files[expert])
        )
    count = math.ceil(len(members) / _group_size(layer, options.gpus))
    for index in range(count):
        group = members[len(members) * index // count : len(members) * (index + 1) // count]
        yield Task(layer.name, group, *shared, options, workers)


def _group_size(layer: CalibratedLayer, gpus: Sequence[Gpu]) -> int:
    if not gpus:
        return 1
    shapes = [target.stack.shape[-2:] for target in layer.targets.values()]
    # The solver holds the weights three times in float32 and a factor; the rows are in bfloat16.
    each = sum(12 * n * k + 4 * k * k for n, k in shapes) + 2 * MAX_ROWS * shapes[0][1]
    room = _GROUP_SHARE * min(gpu.memory for gpu in gpus)
    return max(1, min(int(room / each), _MAX_GROUP))


def solve(task: Task) -> list[Solution]:
    # A GPU solves an expert sooner than one core reads and packs it.
    pool = ThreadPoolExecutor(max(1, usable_cores() // task.workers))
    with own_device(task.options.gpus) as xp, pool, share_of_cores(task.workers):
        weights = _load_weights(task, xp, pool)
        try:
            measured = (_linear if "linear" in task.methods else _experts)(task, weights, xp)
        except ValueError as error:
            raise ValueError(f"{task.layer}: {error}") from None
        return _pack(measured, pool)


def _load_weights(task: Task, xp: Any, pool: ThreadPoolExecutor) -> list[dict[str, Array]]:
    def read(member: Member) -> dict[str, np.ndarray]:
        return {key: _read(matrices) for key, matrices in member.matrices.items()}

    return [{key: xp.asarray(w) for key, w in own.items()} for own in pool.map(read, task.members)]


def _read(matrices: tuple[Weight, ...]) -> np.ndarray:
    height = sum(matrix.shape[0] for matrix in matrices)
    weight, start = np.empty((height, matrices[0].shape[1]), np.float32), 0
    for rows in (rows for matrix in matrices for rows in finite_bands(matrix)):
        weight[start : start + len(rows)] = rows
        start += len(rows)
    return weight


def _load_rows(samples: Samples, tokens: np.ndarray, xp: Any) -> Take:
    """Put these rows, which are in rising order, on the device. They stay in bfloat16 there."""
    bits, start = xp.empty((len(tokens), samples.origin.shape[-1]), np.uint16), 0
    for piece in samples.pieces(tokens):
        bits[start : start + len(piece)] = xp.asarray(piece.view(np.uint16))
        start += len(piece)

    def take(wanted: np.ndarray) -> Array:
        words = bits[xp.asarray(tokens.searchsorted(wanted))].astype(np.uint32)
        words <<= 16
        return words.view(np.float32)

    return take


def _linear(task: Task, weights: list[dict[str, Array]], xp: Any) -> list[Measured]:
    weight, samples, fitted = weights[0]["linear"], task.samples, task.fitted

    def stream(start: int, stop: int) -> Iterator[Array]:
        for first in range(start, stop, _LINEAR_ROWS):
            tokens = np.arange(first, min(first + _LINEAR_ROWS, stop))
            yield _load_rows(samples, tokens, xp)(tokens)

    hessian = xp.zeros((weight.shape[1],) * 2, np.float32)
    for x in stream(0, fitted):
        hessian += x.T @ x
    members = [(weight, Inputs(fitted, hessian))]
    (outcome,) = calibrate_group(members, task.formats["linear"], task.methods["linear"])
    solved = outcome.dequantize(xp)
    squares = [_squares(x @ solved.T, x @ weight.T, xp) for x in stream(fitted, len(samples))]
    error, norm = map(sum, zip(*squares, strict=True))
    errors = {"linear": _squares(solved, weight, xp)}
    return [({"linear": outcome}, Facts({"linear": outcome.method}, errors, (error, norm)))]


def _experts(task: Task, weights: list[dict[str, Array]], xp: Any) -> list[Measured]:
    samples, fitted = task.samples, task.fitted
    ids, routing = samples.read("ids"), samples.read("weights")
    group, held_out = [], []
    for member, own in zip(task.members, weights, strict=True):
        bias = None if member.bias is None else xp.asarray(member.bias)
        expert = Expert(own.pop("gate_up"), own.pop("down"), bias, *task.formula)
        channels = max(expert.down.shape)
        rows = calibration_rows(ids[:fitted], routing[:fitted], member.expert, channels)
        group.append((expert, rows))
        last = routed_rows(ids[fitted:], routing[fitted:], member.expert)
        held_out.append(Rows(last.tokens[:MAX_ROWS] + fitted, last.weights[:MAX_ROWS]))
    needed = [rows.tokens for rows in (*(rows for _, rows in group), *held_out)]
    take = _load_rows(samples, np.unique(np.concatenate(needed)), xp)
    for place, (expert, rows) in enumerate(group):  # in place, lest the group be held twice
        group[place] = balanced(expert, rows, task.methods, take), rows
    solved = compress(group, task.formats, task.methods, take, task.options.steps)
    return [
        (outcomes, _measure(expert, outcomes, rows, take, xp))
        for (expert, _), outcomes, rows in zip(group, solved, held_out, strict=True)
    ]


def _measure(
    original: Expert, outcomes: dict[str, Outcome], rows: Rows, take: Take, xp: Any
) -> Facts:
    weights = {key: outcome.dequantize(xp) for key, outcome in outcomes.items()}
    x, scale = take(rows.tokens), xp.asarray(rows.weights)[:, None]
    return Facts(
        {key: outcome.method for key, outcome in outcomes.items()},
        {key: _squares(weight, getattr(original, key), xp) for key, weight in weights.items()},
        _squares(replace(original, **weights)(x) * scale, original(x) * scale, xp),
    )


def _squares(got: Array, wanted: Array, xp: Any) -> Squares:
    error, norm = (float(xp.square(x.astype(np.float64)).sum()) for x in (got - wanted, wanted))
    return error, norm


def _pack(measured: list[Measured], pool: ThreadPoolExecutor) -> list[Solution]:
    def pack(outcomes: dict[str, Outcome], facts: Facts) -> Solution:
        arrays = {
            f"{key}:{part}": array
            for key, outcome in outcomes.items()
            for part, array in outcome.weight.pack().items()
        }
        return Solution(arrays, facts)

    return list(pool.map(pack, *zip(*measured, strict=True)))
