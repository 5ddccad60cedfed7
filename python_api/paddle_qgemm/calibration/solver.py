"""The solver that GPTQ (Frantar et al., 2022) and SparseGPT (Frantar and Alistarh, 2023) share.

With inputs X and H = X'X, replacing W by Q costs trace((W - Q) H (W - Q)') in the layer's output.
The solver fixes one input channel at a time, and moves the channels that are still free so that
they make up for it. If inverse(H) = U'U with U upper triangular, an error e in channel j costs
(e / U[j, j])², and the best move is -e U[j, j+1:] / U[j, j].
"""

import numpy as np

from ..formats.tiling import TILE, pad, round_up
from .arrays import Array, invert_lower, library_of, to_host
from .grids import Grid

DAMPING = 0.01  # of H's mean diagonal, as in both papers


def solve(
    weight: np.ndarray, hessian: Array, grid_type: type[Grid]
) -> tuple[np.ndarray, np.ndarray]:
    """Round an [N, K] weight to a grid where the Hessian lies; return values and scales."""
    xp, k, span = library_of(hessian), weight.shape[1], grid_type.span
    padded_k = round_up(k, span)
    hessian = xp.pad(hessian, (0, padded_k - k))
    order = _strongest_first(to_host(hessian.diagonal()), span)
    places = xp.asarray(order)
    factor = _inverse_factor(hessian[places[:, None], places])
    channels = xp.ascontiguousarray(xp.asarray(pad(weight, padded_k)).T[places])
    grid = grid_type(channels)

    for start in range(0, padded_k, TILE):
        batch, later = slice(start, start + TILE), slice(start + TILE, None)
        errors = _round_batch(channels[batch], factor[batch, batch], order[batch], grid)
        channels[later] -= factor[batch, later].T @ errors

    values, scales = grid.result()
    return np.ascontiguousarray(values[:k].T), scales


def _strongest_first(energy: np.ndarray, span: int) -> np.ndarray:
    """Order the channels so that the costliest have the most left to make up for them.

    A span's channels stay together, so the stored weight needs no permutation.
    """
    spans = energy.reshape(-1, span)
    channels = np.argsort(-spans, kind="stable") + span * np.arange(len(spans))[:, None]
    return channels[np.argsort(-spans.max(axis=1), kind="stable")].ravel()


def _inverse_factor(hessian: Array) -> Array:
    """Return U. Factoring H with its channels reversed gives inverse(U), so H is never inverted."""
    xp, backwards = library_of(hessian), hessian[::-1, ::-1].astype(np.float64)
    backwards /= backwards.diagonal().mean()
    backwards[xp.diag_indices_from(backwards)] += DAMPING
    lower = xp.linalg.cholesky(backwards)
    if not xp.isfinite(lower).all():  # CuPy does not raise by itself
        raise np.linalg.LinAlgError("the Hessian is not positive definite")
    return xp.ascontiguousarray(invert_lower(lower)[::-1, ::-1], np.float32)


def _round_batch(channels: Array, factor: Array, indices: np.ndarray, grid: Grid) -> Array:
    """Round a few channels; return their errors, for one product to pass on to all the others."""
    errors = library_of(channels).empty_like(channels)
    pivots = factor.diagonal()
    for first in range(0, len(channels), grid.span):
        span = slice(first, first + grid.span)
        channels[span] -= factor[:first, span].T @ errors[:first]
        grid.begin_span(indices[span], channels[span], pivots[span])
        for j in range(span.start, span.stop):
            wanted = channels[j] - factor[first:j, j] @ errors[first:j]
            errors[j] = (wanted - grid.round(indices[j], wanted)) / pivots[j]
    return errors
