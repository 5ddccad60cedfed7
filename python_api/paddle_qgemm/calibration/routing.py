"""Which tokens an expert is calibrated on, and how much each of them counts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arrays import Array

MAX_ROWS = 1 << 15  # bounds the memory of an expert that most tokens choose
_ROWS_PER_CHANNEL = 4  # an expert with fewer borrows
_BORROWED_WEIGHT = 0.25  # of the root mean square routing weight

Take = Callable[[np.ndarray], Array]  # returns these tokens' inputs, in a new float32 array


class Rows(NamedTuple):
    tokens: np.ndarray  # in rising order
    weights: np.ndarray


def effective_rows(weights: np.ndarray) -> float:
    """How many rows of equal weight would say as much as these."""
    squares = np.square(weights, dtype=np.float64)
    return float(squares.sum() ** 2 / np.square(squares).sum())


def draw(weights: np.ndarray, count: int) -> np.ndarray:
    """Return shuffled rows, each as often as its squared weight says, so that all count alike."""
    ends = np.square(weights, dtype=np.float64).cumsum()
    rows = ends.searchsorted((np.arange(count) + 0.5) / count * ends[-1])
    return np.random.default_rng(0).permutation(rows)


def is_routed(ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Mark the tokens that chose an expert. The others are padding, and may hold anything."""
    return ((ids >= 0) & (weights != 0)).any(axis=1)


def routed_rows(ids: np.ndarray, weights: np.ndarray, expert: int) -> Rows:
    """`ids` and `weights` are [tokens, top_k]. A token that chose the expert twice counts once."""
    own = np.where(ids == expert, weights, 0).sum(axis=1, dtype=np.float32)
    tokens = np.flatnonzero(own)
    return Rows(tokens, own[tokens])


def calibration_rows(ids: np.ndarray, weights: np.ndarray, expert: int, channels: int) -> Rows:
    """Return the expert's own rows, filled up with others of the layer if they are few.

    From few rows, the solver would move its error into the directions that they happen to miss.
    """
    tokens, signed = routed_rows(ids, weights, expert)
    own = _thin(Rows(tokens, np.abs(signed)))
    counts = np.zeros(len(ids), np.float32)
    counts[own.tokens] = own.weights
    others = np.flatnonzero((counts == 0) & is_routed(ids, weights))
    lacking = min(min(_ROWS_PER_CHANNEL * channels, MAX_ROWS) - len(own.tokens), len(others))
    if lacking > 0:
        usual = np.sqrt(np.square(own.weights).mean()) if len(own.tokens) else 1
        counts[others[np.arange(lacking) * len(others) // lacking]] = _BORROWED_WEIGHT * usual
    tokens = np.flatnonzero(counts)
    return Rows(tokens, counts[tokens])


def _thin(rows: Rows) -> Rows:
    """Keep MAX_ROWS by priority sampling (Duffield et al., 2007), which leaves X'X unbiased.

    The heaviest rows alone would not do: a busy expert would never meet the kinds of token that
    choose it weakly. A light row that is kept stands in for those that are dropped.
    """
    if len(rows.tokens) <= MAX_ROWS:
        return rows
    priorities = rows.weights / np.sqrt(1 - np.random.default_rng(0).random(len(rows.tokens)))
    order = np.argsort(-priorities)
    kept, threshold = np.sort(order[:MAX_ROWS]), priorities[order[MAX_ROWS]]
    return Rows(rows.tokens[kept], np.maximum(rows.weights[kept], np.float32(threshold)))
