"""Moving scale between an expert's up and down, which changes none of its outputs.

One int4 step serves a whole group of down's columns, though they differ in size and in the energy
of their inputs. A row of up has steps of its own, so it takes any factor for nothing.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .arrays import Array, library_of, to_host
from .expert import Expert
from .routing import Rows, Take, draw

_ROWS = 4096
_RANGE_NORM = 8  # a group's range grows about as this norm of its weights does
_MAX_GAIN = 2  # either way, so that down's inputs keep nearly all their room in float16
_LEVELS, _LEAST_GROUP = 16, 32


def balanced(expert: Expert, rows: Rows, methods: Mapping[str, str], take: Take) -> Expert:
    """Return the expert of the same outputs that `compress` should get in this one's place."""
    is_int4 = methods.get("gate_up") == methods.get("down") == "gptq"
    if not (is_int4 and len(rows.tokens) and expert.is_linear_in_up) or _is_on_grids(expert.down):
        return expert
    xp, inner = library_of(expert.down), expert.inner(take(rows.tokens[draw(rows.weights, _ROWS)]))
    gains = xp.asarray(_gains(_mean_squares(expert.down), _mean_squares(inner)))
    gate_up = expert.gate_up.copy()
    gate_up[len(gains) :] /= gains[:, None]
    return replace(expert, gate_up=gate_up, down=expert.down * gains)


def _is_on_grids(down: Array) -> bool:
    """Weights that were trained for int4 round with no error, unless their columns move."""
    levels = np.sort(to_host(down[:, :_LEAST_GROUP]))
    return np.count_nonzero(np.diff(levels), axis=1).max() < _LEVELS


def _mean_squares(columns: Array) -> np.ndarray:
    return to_host(library_of(columns).square(columns.astype(np.float64)).mean(axis=0))


def _gains(sizes: np.ndarray, energy: np.ndarray) -> np.ndarray:
    """Return a factor for each column, from the mean squares of its weights and of its inputs.

    A gain g divides the cost of a column's errors by g², but widens the step of its whole group.
    For the p-norm, their product is least where g ** (p + 2) goes as energy / size ** (p / 2).
    """
    logs, live = np.zeros(len(sizes)), (sizes > 0) & (energy > 0) & np.isfinite(energy)
    if live.any():
        energy = energy[live] + np.median(energy[live]) / 2  # other text wakes the quiet ones
        logs[live] = (np.log(energy) - _RANGE_NORM / 2 * np.log(sizes[live])) / (_RANGE_NORM + 2)
        logs[live] -= np.median(logs[live])
    return np.exp(logs).clip(1 / _MAX_GAIN, _MAX_GAIN).astype(np.float32)
