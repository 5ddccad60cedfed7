"""Reading what a layer is solved from: its weights as floats, and rows of its samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...calibration.arrays import Array
from ...calibration.routing import Take
from ...sources.weight import Weight
from ...storage.samples import Samples
from .checks import finite_bands


def read_matrices(matrices: Sequence[Weight]) -> np.ndarray:
    height = sum(matrix.shape[0] for matrix in matrices)
    weight, start = np.empty((height, matrices[0].shape[1]), np.float32), 0
    for rows in (rows for matrix in matrices for rows in finite_bands(matrix)):
        weight[start : start + len(rows)] = rows
        start += len(rows)
    return weight


def load_rows(samples: Samples, tokens: np.ndarray, xp: Any) -> Take:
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
