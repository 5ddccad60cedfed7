"""Turning a layer of stacked experts, in floating point, into a `QuantMoE`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import paddle
from paddle import nn

from ..calibration import methods
from ..calibration.balancing import balanced
from ..calibration.compensation import Pair, compensate, schedule
from ..calibration.expert import Expert
from ..calibration.mixtures import compress, for_experts, with_outcomes
from ..calibration.routing import Rows, calibration_rows
from ..formats import QuantizedWeight
from ..layers.moe import QuantMoE
from ..operators.tensors import to_numpy, to_paddle
from ..operators.weight import upload
from ..storage.formula import ACTIVATIONS, ROLES
from .inputs import RoutedInputs
from .moe import stacks_of

_TRIAL_ROWS = 16
_TRIAL_TOLERANCE = 0.02  # of the output's norm; bfloat16 costs about a third of that


@dataclass(frozen=True)
class Stacked:
    """A layer, and how a `QuantMoE` computes the same."""

    layer: nn.Layer
    turned: bool  # its matrices are [K, N]
    activation: str = "swiglu"

    @property
    def stacks(self) -> list[paddle.Tensor]:
        return [getattr(self.layer, name) for name in stacks_of(self.layer)]

    def expert(self, index: int) -> Expert:
        gate_up, down = (to_numpy(stack[index]).astype(np.float32) for stack in self.stacks)
        matrices = (gate_up.T, down.T) if self.turned else (gate_up, down)
        return Expert(*matrices, activation=self.activation)


def recognise(layer: nn.Layer) -> Stacked | str:
    """Run the layer to find its layout and activation, or say why no `QuantMoE` can replace it."""
    if layer._forward_pre_hooks or layer._forward_post_hooks:
        return "has forward hooks"
    for turned in (True, False):
        stacked = Stacked(layer, turned)
        first = stacked.expert(0)
        hidden, inner = first.down.shape
        if first.gate_up.shape == (2 * inner, hidden):
            break
    else:
        return "has stacks that are no gate_up and down of one another"
    if (stack := stacked.stacks[0]).dtype not in (paddle.float32, paddle.bfloat16, paddle.float16):
        return f"is {stack.dtype}"

    # Small inputs tell the activations apart, and large ones show a clamp.
    rng, unit = np.random.default_rng(0), np.linalg.norm(first.gate_up, axis=1).mean() or 1
    x = rng.normal(size=(_TRIAL_ROWS, hidden)) * np.geomspace(1, 16, _TRIAL_ROWS)[:, None] / unit
    rows = to_paddle(x.astype(np.float32), stack.place).astype(stack.dtype)
    experts = sorted({0, stack.shape[0] - 1})
    ids = np.tile(experts, (_TRIAL_ROWS, 1))
    weights = np.resize(np.array([0.25, 0.5, 0.125], np.float32), ids.shape)
    routing = to_paddle(ids, stack.place), to_paddle(weights, stack.place).astype(stack.dtype)
    x = to_numpy(rows).astype(np.float32)
    try:
        with paddle.no_grad():
            got = to_numpy(layer(rows, *routing).astype("float32"))
    except Exception as error:
        return f"cannot be called with x, expert ids and weights ({type(error).__name__})"
    for activation in ACTIVATIONS if got.shape == x.shape else ():
        guess = replace(stacked, activation=activation)
        wanted = sum(guess.expert(e)(x) * weights[:, [j]] for j, e in enumerate(experts))
        miss, norm = (np.linalg.norm(rows, axis=1) for rows in (got - wanted, wanted))
        if (miss <= _TRIAL_TOLERANCE * norm).all():
            return guess
    return "computes something that QuantMoE does not"


def quantize(
    stacked: Stacked,
    formats: Mapping[str, str],
    plan: Mapping[str, str],
    inputs: RoutedInputs | None,
    steps: int,
) -> tuple[QuantMoE, dict[str, tuple[str, str]]]:
    """Return the block, and the method and note of each of its two weights."""
    calibrated = {role: for_experts(m) for role, m in plan.items() if m in methods.CALIBRATED}
    count = stacked.stacks[0].shape[0]
    outcomes: list[dict[str, methods.Outcome]] = [{} for _ in range(count)]
    if inputs is not None:
        outcomes = _solve(stacked, formats, calibrated, inputs, steps)
    for index, own in enumerate(outcomes):
        if left := [role for role in ROLES if role not in own]:
            expert = stacked.expert(index)
            for role in left:
                own[role] = methods.quantize(getattr(expert, role), formats[role], plan[role])
    weights, facts = [], {}
    for role in ROLES:
        experts, used, notes = zip(*(own[role] for own in outcomes), strict=True)
        place = stacked.stacks[0].place
        weights.append(upload(QuantizedWeight.stack(experts), place))
        facts[role] = "+".join(sorted(set(used))), next(filter(None, notes), "")
        weights[-1] = weights[-1].with_entry(method=facts[role][0])
    return QuantMoE(*weights, activation=stacked.activation), facts


def _solve(
    stacked: Stacked,
    formats: Mapping[str, str],
    solvers: Mapping[str, str],
    inputs: RoutedInputs,
    steps: int,
) -> list[dict[str, methods.Outcome]]:
    """Return each expert's calibrated weights."""
    ids, weights, take = inputs.ids, inputs.weights, inputs.take
    shape = stacked.stacks[0].shape[0], *stacked.expert(0).down.shape

    def member(index: int) -> tuple[Expert, Rows]:
        rows = calibration_rows(ids, weights, index, max(shape[1:]))
        return balanced(stacked.expert(index), rows, solvers, take), rows

    def load(index: int) -> Pair:
        original, _ = member(index)
        return Pair(original, with_outcomes(original, solved[index]))

    solved = [compress([member(e)], formats, solvers, take, steps)[0] for e in range(shape[0])]
    if plan := schedule(ids, weights, shape, solvers):
        for index, _, down in compensate(plan, ids, weights, formats["down"], load, take, np):
            if down:
                solved[index]["down"] = down
    return solved
