"""The solver that GPTQ (Frantar et al., 2022) and SparseGPT (Frantar and Alistarh, 2023) share.

With inputs X and H = X'X, replacing W by Q costs trace((W - Q) H (W - Q)') in the layer's output.
The solver fixes one input channel at a time, and moves the channels that are still free so that
they make up for it. If inverse(H) = U'U with U upper triangular, an error e in channel j costs
(e / U[j, j])², and the best move is -e U[j, j+1:] / U[j, j].
"""

import numpy as np
import scipy.linalg

from ..formats.tiling import TILE, pad, round_up
from .grids import Grid

_DAMPING = 0.01  # of H's mean diagonal, as in both papers


def solve(
    weight: np.ndarray, hessian: np.ndarray, grid_type: type[Grid]
) -> tuple[np.ndarray, np.ndarray]:
    """Round an [N, K] weight to a grid, and return the format's values and scales."""
    k, span = weight.shape[1], grid_type.span
    padded_k = round_up(k, span)
    hessian = pad(hessian, padded_k, padded_k)
    order = _strongest_first(hessian.diagonal(), span)
    factor = _inverse_factor(hessian[np.ix_(order, order)])
    channels = pad(weight, padded_k).T[order]  # a copy, in which a channel is a contiguous row
    grid = grid_type(channels)

    for start in range(0, padded_k, TILE):
        batch, later = slice(start, start + TILE), slice(start + TILE, None)
        errors = _round_batch(channels[batch], factor[batch, batch], order[batch], grid)
        channels[later] -= factor[batch, later].T @ errors

    return np.ascontiguousarray(grid.values[:k].T), grid.scales


def _strongest_first(energy: np.ndarray, span: int) -> np.ndarray:
    """Order the channels so that the costliest have the most left to make up for them.

    A span's channels stay together, so the stored weight needs no permutation.
    """
    spans = energy.reshape(-1, span)
    channels = np.argsort(-spans, kind="stable") + span * np.arange(len(spans))[:, None]
    return channels[np.argsort(-spans.max(axis=1), kind="stable")].ravel()


def _inverse_factor(hessian: np.ndarray) -> np.ndarray:
    """Return U. Factoring H with its channels reversed gives inverse(U), so H is never inverted."""
    backwards = hessian[::-1, ::-1].astype(np.float64)
    backwards /= backwards.diagonal().mean()
    backwards[np.diag_indices_from(backwards)] += _DAMPING
    lower = scipy.linalg.cholesky(backwards, lower=True, overwrite_a=True)
    inverse, _ = scipy.linalg.lapack.dtrtri(lower, lower=True, overwrite_c=True)
    return np.ascontiguousarray(inverse[::-1, ::-1], np.float32)


def _round_batch(
    channels: np.ndarray, factor: np.ndarray, indices: np.ndarray, grid: Grid
) -> np.ndarray:
    """Round a few channels; return their errors, for one product to pass on to all the others."""
    errors = np.empty_like(channels)
    pivots = factor.diagonal()
    for first in range(0, len(channels), grid.span):
        span = slice(first, first + grid.span)
        channels[span] -= factor[:first, span].T @ errors[:first]
        grid.begin_span(indices[span], channels[span], pivots[span])
        for j in range(span.start, span.stop):
            wanted = channels[j] - factor[first:j, j] @ errors[first:j]
            errors[j] = (wanted - grid.round(indices[j], wanted)) / pivots[j]
    return errors
