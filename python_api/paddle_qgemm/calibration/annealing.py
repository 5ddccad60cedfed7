"""Rounding GPTQ's channels again, each to what suits all the others best.

The first pass chose a channel before the later ones were known. Plain descent mends little of that,
since most better roundings need several weights to move at once. So a weight near the middle of a
step may at first stay between its two integers, and the stretch where it may narrows to nothing.
"""

from collections.abc import Sequence

import numpy as np

from .arrays import Array, library_of, round_mantissa
from .grids import IntegerGrid
from .sweep import sweep

# The width of that stretch in each pass, in steps. Thirty passes would gain 1% of the error more.
SOFTNESS = (0.6, 0.54, 0.48, 0.42, 0.36, 0.3, 0.24, 0.18, 0.12, 0.06, 0, 0)
_MAX_MOVE = 1 / 32  # of a scale in one pass, so that a faint group cannot grow far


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
            _fit_scales(scales, values - zeros, near, pulls)
            values[:] = _round_again(values, near, pulls / scales, softness, grid.limits)
            errors[:, span] -= (values - zeros) * scales


def _fit_scales(scales: Array, steps: Array, near: Array, pulls: Array) -> None:
    """Fit a group's scales to its steps by least squares, and update the pulls. In place."""
    xp, slopes, most = library_of(steps), near @ steps, _MAX_MOVE * abs(scales)
    curvatures = (steps * slopes).sum(axis=1, keepdims=True)
    moves = (steps * pulls).sum(axis=1, keepdims=True) / xp.where(curvatures > 0, curvatures, 1)
    fitted = round_mantissa(scales + moves.clip(-most, most), 7)  # they are stored in bfloat16
    pulls -= slopes * (fitted - scales)
    scales[:] = fitted


def _round_again(
    values: Array, near: Array, pulls: Array, softness: float, limits: tuple[int, int]
) -> Array:
    """Move a group's channels one by one. `pulls` is in steps."""
    diagonal = near.diagonal(0, 1, 2)[:, :, None]
    earlier = library_of(near).tril(near, -1) / diagonal
    # With their old values taken out, each channel needs one product with the new ones.
    return sweep(values + pulls / diagonal + earlier @ values, earlier, softness, limits)
