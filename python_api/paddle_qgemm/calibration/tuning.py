"""Gradient steps on the weights that pruning kept, against the expert's original outputs.

A Hessian treats all tokens alike, and sees one matrix. These steps let each channel favour the
tokens that it fires on, and each matrix make up for the other.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from .arrays import Array, library_of
from .expert import Expert
from .routing import draw, effective_rows

STEPS = 100  # on Granite, four times the work gains nothing more
_ROWS = 512  # in a step
_MAX_PASSES = 16  # over an expert's rows; more would only learn them by heart
_RATE = 0.02  # of the root mean square weight
_WARM_UP = 5
_BETAS = 0.9, 0.95


class _Adam:
    """Moves a weight but not its zeros. All is done in place, as memory bounds a step's speed."""

    def __init__(self, weight: Array) -> None:
        xp = library_of(weight)
        self.weight = weight
        self.rates = (weight != 0) * (_RATE * xp.sqrt(xp.square(weight).mean()))
        self.mean, self.square = xp.zeros_like(weight), xp.zeros_like(weight)  # both unscaled

    def move(self, gradient: Array, step: int, share: float) -> None:
        """Take step number `step`, at this share of the rate. The gradient is overwritten."""
        xp, (first, second) = library_of(gradient), _BETAS
        self.mean *= first
        self.mean += gradient
        gradient *= gradient
        self.square *= second
        self.square += gradient
        unbiased = (1 - first) / (1 - first**step) * ((1 - second**step) / (1 - second)) ** 0.5
        move = xp.sqrt(self.square, out=gradient)
        move += 1e-20
        xp.divide(self.mean, move, out=move)
        move *= self.rates
        move *= share * unbiased
        self.weight -= move


def tune(
    expert: Expert,
    original: Expert,
    names: Collection[str],
    x: Array,
    weights: np.ndarray,
    steps: int,
) -> dict[str, Array]:
    """Return the named matrices, with the same zeros and with outputs nearer to the original's."""
    xp, size = library_of(x), min(_ROWS, len(x))
    steps = min(steps, round(_MAX_PASSES * effective_rows(weights) / size))
    tuned = {name: getattr(expert, name).copy() for name in names}
    expert, wanted = replace(expert, **tuned), original(x)
    optimizers = {name: _Adam(weight) for name, weight in tuned.items()}
    draws = xp.asarray(draw(weights, steps * size).reshape(steps, size))
    for step, rows in enumerate(draws, 1):
        gradients = expert.gradients(x[rows], wanted[rows])
        share = min(1, step / _WARM_UP) * (1 - (step - 1) / steps)
        for name, optimizer in optimizers.items():
            optimizer.move(gradients[name], step, share)
    return tuned
