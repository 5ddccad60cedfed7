"""The second unit of calibrated work: a whole mixture, once each of its experts has been solved."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...calibration.arrays import Array
from ...calibration.balancing import balanced
from ...calibration.compensation import Pair, Schedule, compensate
from ...calibration.routing import MAX_ROWS, calibration_rows, routed_rows
from ...sources.weight import Weight
from .loading import load_rows, read_matrices
from .solving import Facts, Solution, Squares, Task, packed, squares, working_on


class SolvedMixture(NamedTuple):
    task: Task  # whose members are all the experts
    schedule: Schedule
    solved: Sequence[Mapping[str, Weight]]  # for each expert


class Compensated(NamedTuple):
    downs: dict[int, Solution]  # of the busy experts
    outputs: Squares  # of the whole block, on the rows that were held out


def compensate_mixture(mixture: SolvedMixture) -> Compensated:
    with working_on(mixture.task) as xp:
        return _compensate(*mixture, xp)


def _compensate(
    task: Task, plan: Schedule, solved: Sequence[Mapping[str, Weight]], xp: Any
) -> Compensated:
    samples, fitted = task.samples, task.fitted
    ids, routing = samples.read("ids"), samples.read("weights")
    held_out = np.arange(fitted, len(samples))[:MAX_ROWS]
    take = load_rows(samples, np.concatenate([np.arange(plan.tokens), held_out]), xp)

    def take_any(tokens: np.ndarray) -> Array:
        return load_rows(samples, np.unique(tokens), xp)(tokens)

    def load(expert: int) -> Pair:
        member = task.members[expert]
        weights = {key: xp.asarray(read_matrices(own)) for key, own in member.matrices.items()}
        original = task.expert(member, weights, xp)
        rows = calibration_rows(ids[:fitted], routing[:fitted], expert, max(original.down.shape))
        original = balanced(original, rows, task.methods, take_any)
        own = {key: xp.asarray(read_matrices([weight])) for key, weight in solved[expert].items()}
        return Pair(original, replace(original, **own))

    downs, shape = {}, (len(held_out), samples.origin.shape[-1])
    wanted, got = xp.zeros(shape, np.float32), xp.zeros(shape, np.float32)
    for expert, pair, down in compensate(plan, ids, routing, task.formats["down"], load, take, xp):
        rows = routed_rows(ids[held_out], routing[held_out], expert)
        x, places = take(held_out[rows.tokens]), xp.asarray(rows.tokens)
        for outputs, each in zip((wanted, got), pair, strict=True):
            outputs[places] += each(x) * xp.asarray(rows.weights)[:, None]
        if down:
            error = squares(pair.solved.down, pair.original.down, xp)
            facts = Facts({"down": down.method}, {"down": error})
            downs[expert] = Solution(packed({"down": down}), facts)
    return Compensated(downs, squares(got, wanted, xp))
