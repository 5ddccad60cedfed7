"""Compressing one expert of a mixture, from rows of its inputs and their routing weights."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..formats import sparse_fp8
from .arrays import Array, library_of, to_host
from .expert import Expert
from .methods import Inputs, Outcome, calibrate
from .routing import effective_rows
from .solver import DAMPING
from .tuning import tune

_SHRINKAGE = 2  # times the channels for each row; on Granite, 1 to 3 do about equally well


def compress(
    original: Expert, methods: Mapping[str, str], x: Array, weights: Array, steps: int
) -> dict[str, Outcome]:
    """Solve "gate_up", "down" or both, each by its calibrated method. The other stays as it is.

    The work is done where `x` and the expert lie. Matrices that SparseGPT pruned are then tuned.
    """
    xp, expert, outcomes = library_of(x), original, {}
    # A row's error reaches the block's output times its routing weight.
    scale = (weights / weights.max())[:, None] if len(x) else 1
    wanted = original(x)

    def solve(name: str, weight: Array, hessian: Array) -> Expert:
        outcomes[name] = calibrate(to_host(weight), methods[name], Inputs(len(x), hessian))
        return replace(expert, **{name: xp.asarray(outcomes[name].dequantize())})

    if "gate_up" in methods:
        rows = x * scale
        expert = solve("gate_up", original.gate_up, _hessian(rows, weights))
    if "down" in methods:
        rows = expert.inner(x) * scale
        hessian = _hessian(rows, weights)
        expert = solve("down", _refit(original.down, rows, hessian, wanted * scale), hessian)

    pruned = [name for name, outcome in outcomes.items() if outcome.method == "sparsegpt"]
    if pruned and steps:
        expert = tune(expert, pruned, x, weights, wanted, steps)
        for name in pruned:
            values, scales = sparse_fp8.quantize(to_host(getattr(expert, name)))
            outcomes[name] = outcomes[name]._replace(values=values, scales=scales)
    return outcomes


def _hessian(rows: Array, weights: Array) -> Array:
    """Return X'X, with a larger diagonal if few rows really count: their correlations mislead."""
    hessian = rows.T @ rows
    if len(rows):
        diagonal = library_of(rows).diag_indices_from(hessian)
        hessian[diagonal] *= 1 + _SHRINKAGE * len(hessian) / effective_rows(to_host(weights))
    return hessian


def _refit(down: Array, inner: Array, hessian: Array, wanted: Array) -> Array:
    """Make down give the original outputs from the new activations, by damped least squares."""
    xp, size = library_of(down), float(hessian.diagonal().mean())
    if len(inner) < len(hessian) or not 0 < size < np.inf:
        return down
    damped = hessian.astype(np.float64) + DAMPING * size * xp.eye(len(hessian))
    change = xp.linalg.solve(damped, (inner.T @ (wanted - inner @ down.T)).astype(np.float64))
    return down + change.T.astype(np.float32)
