"""Compressing experts of a mixture, from rows of their inputs and the routing weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from .arrays import Array, add_to_diagonal, library_of, round_mantissa, to_host
from .expert import Expert
from .grids import to_fp8
from .methods import ADMM, Inputs, Outcome, calibrate_group
from .routing import Rows, Take, draw, effective_rows
from .solver import DAMPING
from .tuning import tune

_SHRINKAGE = 2  # times the channels for each row; on Granite, 1 to 3 do about equally well
_FLOOR = 0.5  # of the median diagonal; on Granite, it takes 6% off the squared error on other text
_NORM_ROWS = 1024

Solved = Mapping[str, Outcome]  # of an expert's "gate_up" and "down"


def for_experts(method: str) -> str:
    """Name what an expert gets where a linear layer gets this method."""
    return ADMM if method == "sparsegpt" else method


def compress(
    group: Sequence[tuple[Expert, Rows]],
    formats: Mapping[str, str],
    methods: Mapping[str, str],
    take: Take,
    steps: int,
) -> list[dict[str, Outcome]]:
    """Solve each expert's "gate_up", "down" or both, by a calibrated method. The other stays.

    The work is done where the experts lie, and only one expert's rows are held at a time.
    """
    outcomes: list[dict[str, Outcome]] = [{} for _ in group]

    def gate_up_problem(original: Expert, rows: Rows, _own: object) -> tuple[Array, Inputs]:
        return original.gate_up, inputs_of(
            _weigh(take(rows.tokens), rows), rows, methods["gate_up"]
        )

    def down_problem(original: Expert, rows: Rows, own: Solved) -> tuple[Array, Inputs]:
        x = take(rows.tokens)
        wanted = original.inner(x)
        inner = with_outcomes(original, own).inner(x) if own else wanted
        missing, inner = _weigh(wanted - inner, rows), _weigh(inner, rows)
        inputs = inputs_of(inner, rows, methods["down"])
        return _refit(original.down, inner, inputs.moments, missing), inputs

    for name, problem in ("gate_up", gate_up_problem), ("down", down_problem):
        if name in methods:
            members = (problem(*member, own) for member, own in zip(group, outcomes, strict=True))
            solved = calibrate_group(members, formats[name], methods[name])
            for own, outcome in zip(outcomes, solved, strict=True):
                own[name] = outcome
    for (original, rows), own in zip(group, outcomes, strict=True):
        pruned = [name for name, outcome in own.items() if outcome.method == ADMM]
        if pruned and steps:
            x = take(rows.tokens)
            tuned = tune(with_outcomes(original, own), original, pruned, x, rows.weights, steps)
            own |= {name: Outcome(to_fp8(tuned[name]), ADMM, own[name].note) for name in pruned}
        if "down" in own and own["down"].method in (ADMM, "gptq"):
            down = own.pop("down")
            own["down"] = restore_norm(original, with_outcomes(original, own), down, rows, take)
    return outcomes


def restore_norm(
    original: Expert, solved: Expert, down: Outcome, rows: Rows, take: Take
) -> Outcome:
    """Return `down`, scaled so that with it `solved` gives outputs as large as the original's.

    Clipping and least squares both shrink them. That loss has one sign in every expert and layer,
    so it costs the model more than the larger noise does, which averages out. In int4 the noise is
    small, so only the part along the original outputs counts.
    """
    x = take(rows.tokens[draw(rows.weights, _NORM_ROWS)])
    experts = original, with_outcomes(solved, {"down": down})
    wanted, got = (each(x).astype(np.float64) for each in experts)
    before, after = float((wanted * wanted).sum()), float((got * got).sum())
    size = float((wanted * got).sum()) if down.method == "gptq" else (before * after) ** 0.5
    gain = np.float32(before / size if size > 0 else 1)
    scales = down.weight.scales * gain
    if down.weight.format.group_size:  # these are stored in bfloat16
        scales = round_mantissa(scales, 7)
    return down._replace(weight=replace(down.weight, scales=scales))


def with_outcomes(original: Expert, own: Solved) -> Expert:
    xp = library_of(original.down)
    return replace(original, **{name: outcome.dequantize(xp) for name, outcome in own.items()})


def _weigh(x: Array, rows: Rows) -> Array:
    """In place. A row's error reaches the block's output times its routing weight."""
    if len(x):
        x *= library_of(x).asarray(rows.weights / rows.weights.max())[:, None]
    return x


def inputs_of(x: Array, rows: Rows, method: str) -> Inputs:
    """X'X gets a larger diagonal if few rows really count: their correlations mislead.

    Other text also wakes channels that these rows hardly use, so GPTQ may not count on any to rest.
    """
    hessian = x.T @ x
    if len(x):
        share, energy = _SHRINKAGE * len(hessian) / effective_rows(rows.weights), hessian.diagonal()
        floor = _FLOOR * float(np.median(to_host(energy))) if method == "gptq" else 0.0
        add_to_diagonal(hessian, share * energy + floor)
    return Inputs(len(x), hessian)


def _refit(down: Array, inner: Array, hessian: Array, missing: Array) -> Array:
    """Make down give the original outputs from activations that lack `missing`.

    The remedy is the damped least-squares guess of `missing` from the activations themselves.
    """
    xp, size = library_of(down), float(hessian.diagonal().mean())
    if len(inner) < len(hessian) or not 0 < size < np.inf:
        return down
    damped = add_to_diagonal(hessian.astype(np.float64), DAMPING * size)
    guess = xp.linalg.solve(damped, (inner.T @ missing).astype(np.float64))
    return down + down @ guess.astype(np.float32).T
