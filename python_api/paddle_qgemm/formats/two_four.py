"""2:4 patterns: at most two weights are kept of each quad, four neighbours along K."""

import numpy as np

from .checks import first_position
from .tiling import RowIndex, pad, round_up


def magnitude_mask(scores: np.ndarray) -> np.ndarray:
    """Keep the two largest magnitudes of each quad; of equal ones, the earlier."""
    k = scores.shape[-1]
    padded = pad(np.abs(scores), round_up(k, 4))
    a, b, c, d = padded.reshape(-1, 4).T.copy()
    ab, ac, ad, bc, bd, cd = a >= b, a >= c, a >= d, b >= c, b >= d, c >= d
    keep = [
        _two_of(ab, ac, ad),
        _two_of(~ab, bc, bd),
        _two_of(~ac, ~bc, cd),
        _two_of(~ad, ~bd, ~cd),
    ]
    return np.stack(keep, axis=-1).reshape(padded.shape)[..., :k]


def _two_of(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    return (x & y) | (z & (x | y))


def patterns(kept: np.ndarray) -> np.ndarray:
    """Return each quad of booleans as a number of four bits, the first position lowest."""
    quads = pad(kept, round_up(kept.shape[-1], 4)).view(np.uint32)
    return (quads * np.uint32(0x01020408) >> 24).astype(np.uint8)


def is_crowded(quad_patterns: np.ndarray) -> np.ndarray:
    """Return which quads keep more than two."""
    without_first = quad_patterns & (quad_patterns - 1)
    return without_first & (without_first - 1) != 0


def check_patterns(quad_patterns: np.ndarray, rows: RowIndex, complaint: str) -> None:
    """Refuse a quad that keeps more than two; `complaint` gets its position."""
    if (crowded := is_crowded(quad_patterns)).any():
        *row, quad = first_position(crowded, rows)
        raise ValueError(complaint.format([*row, 4 * quad]))
