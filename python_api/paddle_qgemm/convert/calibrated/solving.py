"""The unit of calibrated work: a linear layer or a few experts, read, solved, measured and packed.

Arrays go to the device here, and come back as small values and scales.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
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
from .checks import Checked
from .devices import Gpu, own_device
from .layers import CalibratedLayer, Calibration
from .loading import load_rows, read_matrices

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

    def expert(self, member: Member, weights: dict[str, Array], xp: Any) -> Expert:
        """Take the weights out of `weights`, so that balancing can free them."""
        bias = None if member.bias is None else xp.asarray(member.bias)
        return Expert(weights.pop("gate_up"), weights.pop("down"), bias, *self.formula)


class Facts(NamedTuple):
    methods: dict[str, str]  # those really used
    weights: dict[str, Squares]
    outputs: Squares = (0, 0)  # on the rows that were held out


class Solution(NamedTuple):
    arrays: dict[str, np.ndarray]  # packed, as "down:data"
    facts: Facts


Measured = tuple[dict[str, Outcome], Facts]


def task_of(checked: Checked, experts: Iterable[int], options: Calibration, workers: int) -> Task:
    layer, members = checked.layer, []
    for expert in experts:
        matrices = {key: target.stack.experts[expert] for key, target in layer.targets.items()}
        bias = None if checked.bias is None else checked.bias[expert]
        members.append(Member(expert, matrices, bias, checked.files[expert]))
    formats = {key: target.format for key, target in layer.targets.items()}
    shared = layer.methods, formats, layer.samples, checked.fitted, (layer.activation, layer.limit)
    return Task(layer.name, members, *shared, options, workers)


def in_groups(layer: CalibratedLayer, experts: list[int], gpus: Sequence[Gpu]) -> list[list[int]]:
    """Share these experts evenly among the fewest groups."""
    size, count = len(experts), math.ceil(len(experts) / _group_size(layer, gpus))
    return [experts[size * index // count : size * (index + 1) // count] for index in range(count)]


def _group_size(layer: CalibratedLayer, gpus: Sequence[Gpu]) -> int:
    if not gpus:
        return 1
    shapes = [target.stack.shape[-2:] for target in layer.targets.values()]
    # The solver holds four copies of a weight, a Hessian and its factor; the rows are in bfloat16.
    each = sum(16 * n * k + 8 * k * k for n, k in shapes) + 2 * MAX_ROWS * shapes[0][1]
    room = _GROUP_SHARE * min(gpu.memory for gpu in gpus)
    return max(1, min(int(room / each), _MAX_GROUP))


@contextmanager
def working_on(task: Task) -> Iterator[Any]:
    """Yield the array library, with this worker's device and cores. Errors name the layer."""
    with own_device(task.options.gpus) as xp, share_of_cores(task.workers):
        try:
            yield xp
        except ValueError as error:
            raise ValueError(f"{task.layer}: {error}") from None


def solve(task: Task) -> list[Solution]:
    # A GPU solves an expert sooner than one core reads and packs it.
    pool = ThreadPoolExecutor(max(1, usable_cores() // task.workers))
    with working_on(task) as xp, pool:
        weights = _load_weights(task, xp, pool)
        return _pack((_linear if "linear" in task.methods else _experts)(task, weights, xp), pool)


def _load_weights(task: Task, xp: Any, pool: ThreadPoolExecutor) -> list[dict[str, Array]]:
    def read(member: Member) -> dict[str, np.ndarray]:
        return {key: read_matrices(matrices) for key, matrices in member.matrices.items()}

    return [{key: xp.asarray(w) for key, w in own.items()} for own in pool.map(read, task.members)]


def _linear(task: Task, weights: list[dict[str, Array]], xp: Any) -> list[Measured]:
    weight, samples, fitted = weights[0]["linear"], task.samples, task.fitted

    def stream(start: int, stop: int) -> Iterator[Array]:
        for first in range(start, stop, _LINEAR_ROWS):
            tokens = np.arange(first, min(first + _LINEAR_ROWS, stop))
            yield load_rows(samples, tokens, xp)(tokens)

    hessian = xp.zeros((weight.shape[1],) * 2, np.float32)
    for x in stream(0, fitted):
        hessian += x.T @ x
    members = [(weight, Inputs(fitted, hessian))]
    (outcome,) = calibrate_group(members, task.formats["linear"], task.methods["linear"])
    solved = outcome.dequantize(xp)
    outputs = [squares(x @ solved.T, x @ weight.T, xp) for x in stream(fitted, len(samples))]
    error, norm = map(sum, zip(*outputs, strict=True))
    errors = {"linear": squares(solved, weight, xp)}
    return [({"linear": outcome}, Facts({"linear": outcome.method}, errors, (error, norm)))]


def _experts(task: Task, weights: list[dict[str, Array]], xp: Any) -> list[Measured]:
    samples, fitted = task.samples, task.fitted
    ids, routing = samples.read("ids"), samples.read("weights")
    group, held_out = [], []
    for member, own in zip(task.members, weights, strict=True):
        expert = task.expert(member, own, xp)
        channels = max(expert.down.shape)
        rows = calibration_rows(ids[:fitted], routing[:fitted], member.expert, channels)
        group.append((expert, rows))
        last = routed_rows(ids[fitted:], routing[fitted:], member.expert)
        held_out.append(Rows(last.tokens[:MAX_ROWS] + fitted, last.weights[:MAX_ROWS]))
    needed = [rows.tokens for rows in (*(rows for _, rows in group), *held_out)]
    take = load_rows(samples, np.unique(np.concatenate(needed)), xp)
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
        {key: squares(weight, getattr(original, key), xp) for key, weight in weights.items()},
        squares(replace(original, **weights)(x) * scale, original(x) * scale, xp),
    )


def squares(got: Array, wanted: Array, xp: Any) -> Squares:
    error, norm = (float(xp.square(x.astype(np.float64)).sum()) for x in (got - wanted, wanted))
    return error, norm


def _pack(measured: list[Measured], pool: ThreadPoolExecutor) -> list[Solution]:
    outcomes, facts = zip(*measured, strict=True)
    return list(map(Solution, pool.map(packed, outcomes), facts))


def packed(outcomes: dict[str, Outcome]) -> dict[str, np.ndarray]:
    return {
        f"{key}:{part}": array
        for key, outcome in outcomes.items()
        for part, array in outcome.weight.pack().items()
    }
