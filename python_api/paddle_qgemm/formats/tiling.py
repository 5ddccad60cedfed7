"""Shapes, padding, and walking a weight in pieces that stay in the cache."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

TILE = 128
ALIGNMENT = 16
_CHUNK_ELEMENTS = 1 << 16

Shape = tuple[int, ...]
Rows = tuple[Any, ...]


class ArraySpec(NamedTuple):
    """One packed array: its shape, and the NumPy names of the dtypes that it may have."""

    shape: Shape
    dtypes: tuple[str, ...]


def tiles(size: int) -> int:
    return -(-size // TILE)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad(array: np.ndarray, *sizes: int) -> np.ndarray:
    """Return a contiguous array whose last axes are filled up to `sizes` with zeros."""
    shape = array.shape[: -len(sizes)] + sizes
    if shape == array.shape:
        return np.ascontiguousarray(array)
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def in_groups(rows: np.ndarray, size: int) -> np.ndarray:
    """[rows, K] -> [rows, groups, size], with the last group filled up with zeros."""
    return pad(rows, round_up(rows.shape[-1], size)).reshape(len(rows), -1, size)


def to_tiles(array: np.ndarray, width: int) -> np.ndarray:
    """[..., N, columns] -> [..., T(N), tiles, 128, width], filled up with zeros."""
    *experts, n, columns = array.shape
    padded = pad(array, round_up(n, TILE), round_up(columns, width))
    return np.ascontiguousarray(
        padded.reshape(*experts, tiles(n), TILE, -1, width).swapaxes(-2, -3)
    )


def from_tiles(tiled: np.ndarray, shape: Shape) -> np.ndarray:
    """The inverse of `to_tiles`, given the array's shape."""
    *experts, n, columns = shape
    return tiled.swapaxes(-2, -3).reshape(*experts, round_up(n, TILE), -1)[..., :n, :columns]


def row_chunks(shape: Shape) -> Iterator[Rows]:
    """Yield indices that cut a weight into a few rows of one expert each."""
    *experts, n, k = shape
    step = max(1, _CHUNK_ELEMENTS // k)
    for expert in np.ndindex(*experts):
        for start in range(0, n, step):
            yield (*expert, slice(start, start + step))


def bands(shape: Shape) -> Iterator[tuple[Rows, Rows]]:
    """Yield each band of 128 rows: its index among the bands, and the index of its rows."""
    for *expert, band in np.ndindex(*shape[:-2], tiles(shape[-2])):
        yield (*expert, band), (*expert, slice(band * TILE, (band + 1) * TILE))
