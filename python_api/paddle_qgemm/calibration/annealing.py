"""Rounding GPTQ's channels again, each to what suits all the others best.

The first pass chose a channel before the later ones were known. Plain descent mends little of that,
since most better roundings need several weights to move at once. So a weight near the middle of a
step may at first stay between its two integers, and the stretch where it may narrows to nothing.
"""

from collections.abc import Sequence

import numpy as np

from .arrays import Array, library_of, round_mantissa
from .grids import IntegerGrid

# The width of that stretch in each pass, in steps. Thirty passes would gain 1% of the error more.
SOFTNESS = (0.6, 0.54, 0.48, 0.42, 0.36, 0.3, 0.24, 0.18, 0.12, 0.06, 0, 0)
_MAX_STRETCH = 1 / 32  # of a scale in one pass, so that a faint group cannot grow far


def anneal(factors: Sequence[Array], errors: Array, grid: IntegerGrid) -> None:
    """`errors` is W - Q, as [E, K, N]. Each factor R gives a Hessian, R'R."""
    xp, (members, k, _) = library_of(errors), errors.shape
    hessians = xp.empty((members, k, k), np.float32)
    for hessian, factor in zip(hessians, factors, strict=True):
        xp.matmul(factor.T, factor, out=hessian)
    for softness in SOFTNESS:
        for span, values, scales, zeros in grid.groups():
            near, pulls = hessians[:, span, span], hessians[:, span] @ errors
            errors[:, span] += (values - zeros) * scales
            _stretch(scales, values - zeros, near, pulls)
            _sweep(values, near, pulls / scales, softness, grid)
            errors[:, span] -= (values - zeros) * scales


def _stretch(scales: Array, steps: Array, near: Array, pulls: Array) -> None:
    """Fit a group's scales to its steps by least squares, and update the pulls. In place."""
    xp, slopes, most = library_of(steps), near @ steps, _MAX_STRETCH * abs(scales)
    curvatures = (steps * slopes).sum(axis=1, keepdims=True)
    moves = (steps * pulls).sum(axis=1, keepdims=True) / xp.where(curvatures > 0, curvatures, 1)
    fitted = round_mantissa(scales + moves.clip(-most, most), 7)  # they are stored in bfloat16
    pulls -= slopes * (fitted - scales)
    scales[:] = fitted


def _sweep(values: Array, near: Array, pulls: Array, softness: float, grid: IntegerGrid) -> None:
    """Move a group's channels one by one, in place. `pulls` is in steps."""
    xp, diagonal = library_of(values), near.diagonal(0, 1, 2)[:, :, None]
    earlier = xp.tril(near, -1) / diagonal
    # With their old values taken out, each channel needs one product with the new ones.
    wanted = values + pulls / diagonal + earlier @ values
    for j in range(values.shape[1]):
        best = wanted[:, j] - (earlier[:, j : j + 1, :j] @ values[:, :j])[:, 0]
        values[:, j] = _round_softly(best.clip(*grid.limits), softness)


def _round_softly(x: Array, softness: float) -> Array:
    """A staircase whose risers lean over that much of a step."""
    xp = library_of(x)
    if not softness:
        return xp.rint(x)
    below = xp.floor(x)
    return below + ((x - below - (1 - softness) / 2) / softness).clip(0, 1)
