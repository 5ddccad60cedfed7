"""Gradient steps on the weights that pruning kept, against the original expert's outputs."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from .arrays import Array, library_of, to_host
from .expert import Expert
from .routing import effective_rows

STEPS = 300
_ROWS = 1024  # in a step
_MAX_PASSES = 64  # over an expert's rows; more would only learn them by heart
_RATE = 0.01  # of a matrix's root mean square weight
_WARM_UP = 10
_BETAS = 0.9, 0.95


class _Adam:
    """Moves a copy of a matrix, and leaves its zeros alone."""

    def __init__(self, weight: Array) -> None:
        xp = library_of(weight)
        self.weight = weight.copy()
        self._rates = (weight != 0) * (_RATE * xp.sqrt(xp.square(weight).mean()))
        self._mean, self._square = xp.zeros_like(weight), xp.zeros_like(weight)

    def step(self, gradient: Array, number: int, share: float) -> None:
        first, second = _BETAS
        self._mean += (1 - first) * (gradient - self._mean)
        self._square += (1 - second) * (gradient * gradient - self._square)
        share *= (1 - second**number) ** 0.5 / (1 - first**number)
        spread = library_of(gradient).sqrt(self._square) + 1e-20
        self.weight -= share * self._rates * self._mean / spread


def tune(
    expert: Expert, names: Collection[str], x: Array, weights: Array, wanted: Array, steps: int
) -> Expert:
    """Tune the matrices `names`, of "gate_up" and "down", so that `expert(x)` nears `wanted`.

    A row is drawn as often as its squared routing weight says, so no step is spent on rows that
    hardly count.
    """
    xp, rng = library_of(x), np.random.default_rng(0)
    chances = np.square(to_host(weights), dtype=np.float64)
    size = min(_ROWS, len(x))
    steps = min(steps, round(_MAX_PASSES * effective_rows(to_host(weights)) / size))
    draws = rng.choice(len(x), (steps, size), p=chances / chances.sum())
    optimizers = {name: _Adam(getattr(expert, name)) for name in names}
    expert = replace(expert, **{name: adam.weight for name, adam in optimizers.items()})
    for step, rows in enumerate(xp.asarray(draws)):
        gradients = expert.gradients(x[rows], wanted[rows])
        share = min(1, (step + 1) / _WARM_UP) * (1 - step / steps)
        for name, gradient in zip(("gate_up", "down"), gradients, strict=True):
            if name in optimizers:
                optimizers[name].step(gradient, step + 1, share)
    return expert
