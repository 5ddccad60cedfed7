"""Solving the down of a mixture's busy experts again, to make up for the other experts' errors.

A token's output is a sum over several experts. What one of them gets wrong depends on the token,
so another that sees the same tokens can learn a part of it, and take that off its own output.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array, add_to_diagonal, to_host
from .expert import Expert
from .methods import Inputs, Outcome, calibrate_group
from .mixtures import inputs_of, restore_norm
from .routing import Rows, Take, effective_rows, routed_rows

_MAX_VALUES = 1 << 28  # in the rows of all the tokens, which bounds the memory
_ROWS_PER_CHANNEL = 4  # an expert with fewer would only learn them by heart
_SHRINKAGE = 6  # on top of the Hessian's own, since most of the errors cannot be learnt
_OUTLIER = 3  # times the median norm; an attention sink's error would drown all the others
_CHUNK_ROWS = 4096


class Schedule(NamedTuple):
    experts: int
    tokens: int  # how many of the first are used
    rounds: list[list[int]]  # the busy experts; those of a round are solved together


class Pair(NamedTuple):
    original: Expert  # balanced, if it was solved so
    solved: Expert


def schedule(
    ids: np.ndarray, weights: np.ndarray, shape: Sequence[int], methods: Mapping[str, str]
) -> Schedule | None:
    """Return None where too little would be gained. `shape` is that of down, [E, H, I]."""
    if methods.get("down") != "gptq" or set(methods.values()) != {"gptq"} or ids.shape[1] == 1:
        return None
    experts, hidden, inner = shape
    tokens = min(len(ids), _MAX_VALUES // max(hidden, inner))
    routed = [routed_rows(ids[:tokens], weights[:tokens], e).weights for e in range(experts)]
    loads = np.array([np.square(own, dtype=np.float64).sum() for own in routed])
    # The busiest go first: their errors are the largest, and all the others can make up for them.
    order = (e for e in np.argsort(-loads, kind="stable").tolist() if loads[e])
    busy = [e for e in order if effective_rows(routed[e]) >= _ROWS_PER_CHANNEL * inner]
    if 2 * loads[busy].sum() <= loads.sum():
        return None
    # A round's experts miss each other's new errors, so they may share only a few tokens.
    rounds: list[list[int]] = []
    for expert in busy:
        if not rounds or 2 * sum(len(routed[e]) for e in rounds[-1]) >= tokens:
            rounds.append([])
        rounds[-1].append(expert)
    return Schedule(experts, tokens, rounds)


def compensate(
    plan: Schedule,
    ids: np.ndarray,
    weights: np.ndarray,
    format: str,
    load: Callable[[int], Pair],
    take: Take,
    xp: Any,
) -> Iterator[tuple[int, Pair, Outcome | None]]:
    """Yield every expert once it is final, with its new down if it has one.

    Only one round's experts are held at a time, so a busy one is loaded twice.
    """

    def rows_of(expert: int) -> Rows:
        return routed_rows(ids[: plan.tokens], weights[: plan.tokens], expert)

    residual, busy = _Residual(plan.tokens, take, xp), {e for each in plan.rounds for e in each}
    for expert in range(plan.experts):
        residual.add_errors(pair := load(expert), rows_of(expert))
        if expert not in busy:
            yield expert, pair, None
    residual.find_outliers()

    for experts in plan.rounds:
        pairs, rows = list(map(load, experts)), list(map(rows_of, experts))
        inners = [residual.inner(pair.solved, own) for pair, own in zip(pairs, rows, strict=True)]
        members = list(zip(experts, pairs, rows, inners, strict=True))
        problems = (residual.refit(pair, inner, own) for _, pair, own, inner in members)
        outcomes = calibrate_group(problems, format, "gptq")
        for (expert, (original, solved), own, inner), down in zip(members, outcomes, strict=True):
            down = restore_norm(original, solved, down, own, take)
            revised = replace(solved, down=down.dequantize(xp))
            residual.subtract(inner, revised.down - solved.down, own)
            yield expert, Pair(original, revised), down


class _Residual:
    """What the block's output lacks, for each token."""

    def __init__(self, tokens: int, take: Take, xp: Any) -> None:
        self._take, self._xp, self._most = take, xp, np.inf
        self._values = xp.zeros((tokens, take(np.arange(1)).shape[1]), np.float32)

    def add_errors(self, pair: Pair, rows: Rows) -> None:
        for _, tokens, weights in self._chunks(rows):
            x = self._take(tokens)
            self._values[self._xp.asarray(tokens)] += (pair.original(x) - pair.solved(x)) * weights

    def find_outliers(self) -> None:
        norms = to_host(self._xp.linalg.norm(self._values, axis=1))
        if norms.any():
            self._most = _OUTLIER * float(np.median(norms[norms > 0]))

    def inner(self, expert: Expert, rows: Rows) -> Array:
        """Return the inputs of down, times their routing weights."""
        inner = self._xp.empty((len(rows.tokens), expert.down.shape[1]), np.float32)
        for chunk, tokens, weights in self._chunks(rows):
            inner[chunk] = expert.inner(self._take(tokens)) * weights
        return inner

    def refit(self, pair: Pair, inner: Array, rows: Rows) -> tuple[Array, Inputs]:
        """Return the original down plus a damped least-squares guess of what it leaves lacking."""
        down, rounding = pair.original.down, pair.solved.down - pair.original.down
        xp, inputs = self._xp, inputs_of(inner, rows, "gptq")
        pull = xp.zeros(down.shape[::-1], np.float32)
        for chunk, tokens, _ in self._chunks(rows):
            lacking = self._values[xp.asarray(tokens)] + inner[chunk] @ rounding.T
            lacking /= xp.maximum(xp.linalg.norm(lacking, axis=1) / self._most, 1)[:, None]
            pull += inner[chunk].T @ lacking
        damped = inputs.moments.astype(np.float64)
        share = _SHRINKAGE * len(damped) / effective_rows(rows.weights)
        add_to_diagonal(damped, share * damped.diagonal() + np.finfo(np.float32).tiny)
        return down + xp.linalg.solve(damped, pull.astype(np.float64)).astype(np.float32).T, inputs

    def subtract(self, inner: Array, move: Array, rows: Rows) -> None:
        for chunk, tokens, _ in self._chunks(rows):
            self._values[self._xp.asarray(tokens)] -= inner[chunk] @ move.T

    def _chunks(self, rows: Rows) -> Iterator[tuple[slice, np.ndarray, Array]]:
        for start in range(0, len(rows.tokens), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            yield chunk, rows.tokens[chunk], self._xp.asarray(rows.weights[chunk])[:, None]
