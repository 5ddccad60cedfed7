"""The solver that GPTQ (Frantar et al., 2022) and SparseGPT (Frantar and Alistarh, 2023) share.

With inputs X and H = X'X, replacing W by Q costs trace((W - Q) H (W - Q)') in the layer's output.
The solver fixes one input channel at a time, and moves the channels that are still free so that
they make up for it. If inverse(H) = L L' with L lower triangular, an error e in channel j costs
(e / L[j, j])², and the best move is -e L[j+1:, j] / L[j, j].

Only the diagonal blocks of L are formed. Its inverse R is a factor of H itself, and a block b has
been moved by L[b, b] R[b, :b] (W - Q)'[:b] when the solver reaches it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..formats import Format, QuantizedWeight
from ..formats.tiling import TILE, round_up
from .annealing import anneal
from .arrays import Array, add_to_diagonal, library_of, pad_to, to_host
from .grids import Grid, IntegerGrid, SparseFp8Grid, span_of

DAMPING = 0.01  # of H's mean diagonal, as in both papers


class Problem(NamedTuple):
    """A weight and its Hessian, with the channels in the order of rounding."""

    channels: Array  # [K, N]
    factor: Array  # R
    places: np.ndarray  # of the weight's own channels in that order


def pose(weight: Array, hessian: Array, span: int) -> Problem:
    """Raises `LinAlgError` for a Hessian that cannot be factored."""
    xp, (n, k) = library_of(weight), weight.shape
    padded_k = round_up(k, span)
    hessian = pad_to(hessian, padded_k, padded_k)
    energy = to_host(hessian.diagonal())
    order = _strongest_first(energy, span)
    # Factoring H with its channels reversed gives R, so H is never inverted.
    forwards, backwards = xp.asarray(order), xp.asarray(order[::-1].copy())
    damped = hessian.take(backwards, axis=0).take(backwards, axis=1).astype(np.float64)
    damped /= energy.mean(dtype=np.float64)
    factor = xp.linalg.cholesky(add_to_diagonal(damped, DAMPING))[::-1, ::-1].T
    channels = pad_to(weight.T, padded_k, n)[forwards]
    return Problem(channels, xp.ascontiguousarray(factor, np.float32), order.argsort()[:k])


def solve(problems: Sequence[Problem], format: Format) -> list[QuantizedWeight]:
    """Round weights of one shape to a format's grid.

    They go in step: a channel of one weight is far too little work for a GPU.
    """
    xp = library_of(problems[0].channels)
    channels = xp.stack([problem.channels for problem in problems])
    grid: Grid = (SparseFp8Grid if format.sparse else IntegerGrid)(format, channels)
    for start in range(0, channels.shape[1], TILE):
        block = slice(start, start + TILE)
        lower = xp.linalg.inv(xp.stack([problem.factor[block, block] for problem in problems]))
        # The channels before the block hold W - Q by now.
        pulls = [p.factor[block, :start] @ channels[e, :start] for e, p in enumerate(problems)]
        moved = channels[:, block] + lower @ xp.stack(pulls)
        channels[:, block] -= _round_block(moved, lower, start, grid, span_of(format))
    if isinstance(grid, IntegerGrid):
        anneal([problem.factor for problem in problems], channels, grid)
    return [grid.result(member, problem.places) for member, problem in enumerate(problems)]


def _strongest_first(energy: np.ndarray, span: int) -> np.ndarray:
    """Order the channels so that the costliest have the most left to make up for them.

    A span's channels stay together, so the stored weight needs no permutation.
    """
    spans = energy.reshape(-1, span)
    channels = np.argsort(-spans, kind="stable") + span * np.arange(len(spans))[:, None]
    return channels[np.argsort(-spans.max(axis=1), kind="stable")].ravel()


def _round_block(channels: Array, lower: Array, start: int, grid: Grid, size: int) -> Array:
    """Replace each channel by what it is rounded to."""
    errors = library_of(channels).empty_like(channels)
    pivots = lower.diagonal(0, 1, 2)
    for first in range(0, channels.shape[1], size):
        span = slice(first, first + size)
        channels[:, span] -= lower[:, span, :first] @ errors[:, :first]
        grid.begin_span(start + first, channels[:, span], pivots[:, span])
        for j in range(span.start, span.stop):
            wanted = channels[:, j] - (lower[:, j : j + 1, first:j] @ errors[:, first:j])[:, 0]
            channels[:, j] = rounded = grid.round(start + j, wanted)
            errors[:, j] = (wanted - rounded) / pivots[:, j : j + 1]
    return channels
