"""One gated expert in float32: its output, and the gradient of its squared error."""

import math
from dataclasses import dataclass

from ..storage.formula import OAI_ALPHA
from .arrays import Array, library_of

_GELU = 2 * math.sqrt(2 / math.pi)


@dataclass(frozen=True)
class Expert:
    """`QuantMoE`'s expert, less the bias of down, which no weight's error depends on."""

    gate_up: Array  # [2 I, H], gate first
    down: Array  # [H, I]
    bias: Array | None = None  # of gate_up
    activation: str = "swiglu"
    limit: float | None = None

    def __call__(self, x: Array) -> Array:
        return self.inner(x) @ self.down.T

    @property
    def is_linear_in_up(self) -> bool:
        """Whether scaling a row of up scales that input of down alike."""
        return self.bias is None and self.limit is None and self.activation != "swiglu_oai"

    def inner(self, x: Array) -> Array:
        """Return the inputs of down."""
        gate, up = self._gate_and_up(x)
        return gate * self._sigmoid(gate) * self._shifted(up)

    def gradients(self, x: Array, wanted: Array) -> dict[str, Array]:
        """Return each matrix's, of half the squared error of the output."""
        gate, up = self._gate_and_up(x)
        sigmoid, shifted = self._sigmoid(gate), self._shifted(up)
        gated = gate * sigmoid
        inner = gated * shifted
        error = inner @ self.down.T - wanted
        back = error @ self.down
        to_gate = back * shifted * (sigmoid + gated * (1 - sigmoid) * self._slope(gate))
        to_up = back * gated
        if self.limit is not None:
            to_gate *= gate < self.limit
            to_up *= abs(up) < self.limit
        to_both = library_of(x).concatenate([to_gate, to_up], axis=1)
        return {"gate_up": to_both.T @ x, "down": error.T @ inner}

    def _gate_and_up(self, x: Array) -> tuple[Array, Array]:
        both = x @ self.gate_up.T
        if self.bias is not None:
            both += self.bias
        gate, up = both[:, : self.down.shape[1]], both[:, self.down.shape[1] :]
        if self.limit is None:
            return gate, up
        return gate.clip(None, self.limit), up.clip(-self.limit, self.limit)

    def _shifted(self, up: Array) -> Array:
        return up + 1 if self.activation == "swiglu_oai" else up

    def _sigmoid(self, gate: Array) -> Array:
        """Every activation is the gate times a sigmoid. As a tanh, that cannot overflow."""
        if self.activation == "geglu_tanh":
            argument = _GELU * gate * (1 + 0.044715 * gate * gate)
        else:
            argument = self._slope(gate) * gate
        return 0.5 + 0.5 * library_of(gate).tanh(0.5 * argument)

    def _slope(self, gate: Array) -> Array:
        """The derivative of the sigmoid's argument."""
        if self.activation == "geglu_tanh":
            return _GELU * (1 + 3 * 0.044715 * gate * gate)
        return OAI_ALPHA if self.activation == "swiglu_oai" else 1.0
