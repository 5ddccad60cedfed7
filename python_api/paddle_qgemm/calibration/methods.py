"""The methods for one weight, and what each does when its inputs say too little."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import formats
from ..formats import Format, QuantizedWeight, sparse_fp8, two_four
from ..formats.checks import finite_rows
from . import admm
from .arrays import Array, library_of, to_host
from .grids import dequantize, span_of, to_fp8
from .solver import Problem, pose, solve

# Raise this whenever the same inputs give other weights, so that no resume mixes the two.
REVISION = 5

PRUNING = ("magnitude", "wanda", "sparsegpt")
CALIBRATED = ("wanda", "sparsegpt", "gptq")
ADMM = "admm"  # takes the place of SparseGPT in an expert
NEED_HESSIAN = ("sparsegpt", "gptq")

_ALL_ROWS = (slice(0, None),)
_DENSE_WEIGHT = (
    "weight is not 2:4 sparse: more than two of the four values from {} are non-zero. Pruning "
    "costs quality, so ask for it with prune='sparsegpt', 'wanda' or 'magnitude'"
)


class CannotPrune(ValueError):
    """The inputs say nothing, and pruning by magnitude would ruin a layer that others do reach."""


@dataclass(frozen=True)
class Inputs:
    """What calibration saw of a layer's inputs X: X'X, or for Wanda only its diagonal."""

    rows: int
    moments: Array

    @property
    def energy(self) -> np.ndarray:
        return to_host(self.moments if self.moments.ndim == 1 else self.moments.diagonal())


class Outcome(NamedTuple):
    weight: QuantizedWeight
    method: str  # the one that was used
    note: str = ""  # what the calibration lacked

    def dequantize(self, xp: Any = np) -> Array:
        """For what `calibrate` returns, which is int4 or 2:4 FP8."""
        return dequantize(self.weight, xp)


def choose(format: str, prune: str | None, calibrated: bool) -> str:
    """Name the method for a format."""
    traits = formats.get(format)
    if not traits.sparse:
        return "gptq" if calibrated and traits.value_type == "int4" else "rounding"
    return prune or "rounding"


def quantize(weight: np.ndarray, format: str, method: str) -> Outcome:
    """Quantize an [N, K] weight with no inputs: by "rounding", or by "magnitude" pruning."""
    if method == "magnitude":
        return Outcome(QuantizedWeight.prune_and_quantize(format, weight), method)
    if formats.get(format).sparse:
        two_four.check_patterns(two_four.patterns(weight != 0), _ALL_ROWS, _DENSE_WEIGHT)
    return Outcome(QuantizedWeight.quantize(format, weight), method)


def calibrate(weight: np.ndarray, format: str, method: str, inputs: Inputs) -> Outcome:
    """Quantize an [N, K] weight by a method of `CALIBRATED`, or the best that `inputs` allow."""
    weight = library_of(inputs.moments).asarray(finite_rows(weight, _ALL_ROWS))
    return calibrate_group([(weight, inputs)], format, method)[0]


def calibrate_group(
    members: Iterable[tuple[Array, Inputs]], format: str, method: str
) -> list[Outcome]:
    """The same for finite float32 weights of one shape, which lie where their inputs do."""
    traits = formats.get(format)
    started = [
        (_start(weight, traits, method, inputs), _note(inputs)) for weight, inputs in members
    ]
    problems = [state for state, _ in started if isinstance(state, Problem)]
    solved = iter(solve(problems, traits) if problems else ())
    outcomes = []
    for state, note in started:
        outcome = Outcome(next(solved), method) if isinstance(state, Problem) else state
        outcomes.append(outcome._replace(note=outcome.note or note))
    return outcomes


def _start(weight: Array, format: Format, method: str, inputs: Inputs) -> Problem | Outcome:
    """Only the solver's methods are left to be finished with the rest of the group."""
    k, energy = weight.shape[1], inputs.energy
    if not np.isfinite(energy).all():  # no other moment is larger
        raise ValueError("calibration must give finite inputs; got NaN, infinity or an overflow")
    if not energy.any():
        return _fall_back(
            weight, format, method, inputs, "saw only zeros" if inputs.rows else "saw no row"
        )
    if method == "wanda":
        return Outcome(_wanda(to_host(weight), energy), method)
    if inputs.rows < k:
        # The solver would move the error into directions that these few rows happen to miss.
        return _fall_back(
            weight, format, method, inputs, f"saw {inputs.rows} rows for {k} input channels"
        )
    try:
        if method == ADMM:
            return Outcome(to_fp8(admm.prune(weight, inputs.moments)), method)
        return pose(weight, inputs.moments, span_of(format))
    except np.linalg.LinAlgError:
        return _fall_back(weight, format, method, inputs, "could not factor the inputs' Hessian")


def _note(inputs: Inputs) -> str:
    # Unlike the papers' code, this keeps a dead channel's weights: other inputs may wake it.
    dead, k = np.count_nonzero(inputs.energy == 0), len(inputs.moments)
    return f"no calibration for {dead} of {k} input channels, which were always 0" if dead else ""


def _fall_back(weight: Array, format: Format, method: str, inputs: Inputs, reason: str) -> Outcome:
    weight = to_host(weight)
    if method == "gptq":
        outcome = quantize(weight, format.name, "rounding")
    elif inputs.energy.any():
        outcome = Outcome(_wanda(weight, inputs.energy), "wanda")
    else:
        try:
            outcome = quantize(weight, format.name, "rounding")  # it may be 2:4 already
        except ValueError:
            raise CannotPrune(f"{method} {reason}, and so cannot choose what to prune") from None
    return outcome._replace(note=f"{method} {reason}, and fell back to {outcome.method}")


def _wanda(weight: np.ndarray, energy: np.ndarray) -> QuantizedWeight:
    """Sun et al., 2023: keep the largest products of a weight and the norm of its input."""
    norms = np.sqrt(energy / energy.max()) + 1e-12  # among dead channels, magnitude decides
    return QuantizedWeight.quantize(
        sparse_fp8.FORMAT, weight, mask=two_four.magnitude_mask(weight * norms)
    )
