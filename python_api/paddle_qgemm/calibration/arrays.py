"""What the solvers need beyond the functions that NumPy and CuPy share."""

import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # of NumPy or of CuPy

_LEAF = 128


def library_of(array: Array) -> Any:
    return sys.modules[type(array).__module__.partition(".")[0]]


def to_host(array: Array) -> np.ndarray:
    return array if library_of(array) is np else array.get()


def round_mantissa(x: Array, bits: int) -> Array:
    """Round float32 to this many bits after the point, ties to even. CuPy has no small floats."""
    dropped, words = 23 - bits, x.view(np.uint32)
    words = words + ((1 << dropped - 1) - 1) + (words >> dropped & 1)
    return (words >> dropped << dropped).view(np.float32)


def invert_lower(lower: Array) -> Array:
    """Invert a lower triangle in place, by halves, so that the work is in matrix products."""
    xp, half = library_of(lower), len(lower) // 2
    if len(lower) <= _LEAF:
        lower[:] = xp.tril(xp.linalg.inv(lower))
    else:
        top, bottom = invert_lower(lower[:half, :half]), invert_lower(lower[half:, half:])
        lower[half:, :half] = -(bottom @ (lower[half:, :half] @ top))
    return lower
