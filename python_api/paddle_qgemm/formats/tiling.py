"""Shapes, padding, and walking a weight in pieces that stay in the cache."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

TILE = 128
ALIGNMENT = 16
_CHUNK_ELEMENTS = 1 << 16

Shape = tuple[int, ...]
RowIndex = tuple[Any, ...]  # the expert, if there are any, and then the rows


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


def pad_groups(values: np.ndarray, zeros: np.ndarray, group: int, n: int, k: int) -> np.ndarray:
    """Pad values that have zero points. In their last group, zero is that group's zero point."""
    *_, rows, columns = values.shape
    padded = pad(values, n, k)
    if k > columns:
        padded[..., :rows, columns : round_up(columns, group)] = zeros[..., -1:]
    return padded


def in_groups(rows: np.ndarray, size: int) -> np.ndarray:
    """[rows, K] -> [rows, groups, size], with the last group filled up with zeros."""
    return pad(rows, round_up(rows.shape[-1], size)).reshape(len(rows), -1, size)


def row_chunks(shape: Shape) -> Iterator[RowIndex]:
    """Yield indices that cut a weight into a few rows of one expert each."""
    *experts, n, k = shape
    step = max(1, _CHUNK_ELEMENTS // k)
    for expert in np.ndindex(*experts):
        for start in range(0, n, step):
            yield (*expert, slice(start, start + step))


def bands(shape: Shape) -> Iterator[tuple[RowIndex, RowIndex]]:
    """Yield each band of 128 rows: its index among the bands, and the index of its rows."""
    for *expert, band in np.ndindex(*shape[:-2], tiles(shape[-2])):
        yield (*expert, band), (*expert, slice(band * TILE, (band + 1) * TILE))
