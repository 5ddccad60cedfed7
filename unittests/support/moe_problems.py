"""A mixture of experts described by a few sizes and choices, with its NumPy reference.

The first GEMM is exact, since tokens and weights are small integers times powers of two. So the
reference can round the hidden values just as the layer does, and the bound can be tight.
"""

from dataclasses import dataclass

import numpy as np

import paddle_qgemm as pq

from . import reference
from .layer_cases import granularity, integer_input, integer_weight
from .numbers import BF16, BLOCK, FP8, FP32, blocks
from .problems import WEIGHT_ONLY
from .reference import activate
from .tensors import current_place, download, upload

ACTIVATIONS = ("swiglu", "swiglu_oai", "geglu_tanh")

# With an exact first GEMM, what remains is the second's 0.004 and the result's own rounding.
EXACT_INPUT_ERROR = 0.006
# The norm over thousands of tokens would hide one wrong slot, so each token is bounded too. If its
# largest hidden value rounds the other way, its scale moves, and all its roundings are new.
TOKEN_ERROR = 0.06
TOKEN_ERROR_IN_16_BITS = 0.02  # where the hidden values have no scale
# The activation is computed in float32, so a value this near a tie may get either FP8 code.
TIE_WIDTH = 2e-5
# A round limit would put many clamped values exactly on ties between FP8 codes.
LIMIT = 1.3


@dataclass(frozen=True)
class Size:
    tokens: int
    top_k: int
    experts: int
    hidden: int
    inner: int
    max_sms: int | None = None

    def __str__(self):
        sms = f"_on{self.max_sms}" if self.max_sms else ""
        return f"{self.tokens}x{self.top_k}of{self.experts}_H{self.hidden}_I{self.inner}{sms}"


# The GPU runs one token, and few, some and many rows an expert, in different ways. It fuses most
# where H and I are multiples of 128.
ONE, FEW = Size(1, 4, 5, 384, 128), Size(3, 2, 5, 256, 128)
SOME, MANY = Size(40, 3, 5, 256, 128), Size(600, 2, 4, 256, 256)
RAGGED = Size(37, 3, 5, 200, 136)
# On three SMs this is a large batch, for which every format applies the activation in the epilogue.
CROWDED = Size(200, 2, 4, 256, 256, max_sms=3)
SIZES = ONE, FEW, SOME, MANY, RAGGED, CROWDED


def round_for(format, hidden):
    """Returns the rounded values twice: with those on an FP8 tie rounded toward zero, and away."""
    if format in WEIGHT_ONLY:
        return [hidden.astype(BF16).astype(np.float64)] * 2
    _, scales = reference.quantize(hidden, granularity(format))
    if granularity(format) == "block":
        scales = scales.repeat(BLOCK, axis=1)[:, : hidden.shape[1]]
    ratios = hidden.astype(FP32) / scales
    sides = FP32.type([1 - TIE_WIDTH, 1 + TIE_WIDTH])
    return [(ratios * side).astype(FP8).astype(np.float64) * scales for side in sides]


def fp8_tokens(rng, shape, scale_per):
    """Returns codes, their scales for each "token" or "block", and the tokens' values."""
    codes = rng.integers(-3, 4, shape).astype(FP8)
    width = blocks(shape[-1]) if scale_per == "block" else 1
    scales = rng.choice(FP32.type([0.5, 1, 2, -1]), (*shape[:-1], width))
    spread = scales.repeat(BLOCK, axis=-1)[..., : shape[-1]] if scale_per == "block" else scales
    return codes, scales, codes.astype(np.float64) * spread


class Block:
    """A QuantMoE with random weights. `options` are the layer's, with biases as NumPy arrays."""

    def __init__(self, rng, format, size=RAGGED, *, down_format=None, biases=None, **options):
        self.rng, self.size, self.formats = rng, size, (format, down_format or format)
        experts, hidden, inner = size.experts, size.hidden, size.inner
        gate_up, self.gate_up = integer_weight(rng, format, experts, 2 * inner, hidden)
        down, self.down = integer_weight(rng, self.formats[1], experts, hidden, inner)
        self.weights, self.options = (gate_up, down), {"max_sms": size.max_sms}
        if biases is not None:
            for name, n in ("gate_up_bias", 2 * inner), ("down_bias", hidden):
                options[name] = (rng.integers(-16, 17, (experts, n)) / 16).astype(biases)
        self.rebuild(**options)

    def rebuild(self, **changes):
        self.options |= changes
        options = {
            name: upload(value) if isinstance(value, np.ndarray) else value
            for name, value in self.options.items()
        }
        self.layer = pq.QuantMoE(*self.weights, **options)

    def routing(self, id_dtype=np.int32):
        """Ids among all that the router has, which a token may repeat, and their weights."""
        first, size = self.options.get("first_expert", 0), self.size
        total = self.options.get("total_experts", first + size.experts)
        ids = self.rng.integers(0, total, (size.tokens, size.top_k), id_dtype)
        return ids, self.rng.uniform(0.25, 1, ids.shape).astype(FP32)

    def inputs(self, dtype=BF16, id_dtype=np.int32):
        x = integer_input(self.rng, self.size.tokens, self.size.hidden, dtype=dtype)
        return x, *self.routing(id_dtype)

    def masked_inputs(self, dtype=BF16):
        """The size's tokens are the capacity. The first expert is full, and the second empty."""
        size = self.size
        counts = self.rng.integers(0, size.tokens + 1, size.experts, np.int32)
        counts[:2] = [size.tokens, 0][: size.experts]
        return integer_input(self.rng, size.experts, size.tokens, size.hidden, dtype=dtype), counts

    def __call__(self, x, ids, weights, x_scale=None, **options):
        tensors = map(upload, (x, ids, weights))
        return download(self.layer(*tensors, x_scale=upload(x_scale), **options))

    def masked(self, x, counts, x_scale=None, **options):
        return download(self.layer.masked(*map(upload, (x, counts, x_scale)), **options))

    def run_and_check(self, x, ids, weights):
        __tracebackhide__ = True
        out = self(x, ids, weights)
        assert out.dtype == x.dtype
        self.check(out, x, ids, weights)
        return out

    def check(self, out, x, ids, weights):
        """`x` holds the tokens' values, however they were given."""
        __tracebackhide__ = True
        assert out.shape == x.shape
        errors = {}
        token_error = TOKEN_ERROR_IN_16_BITS if self.formats[1] in WEIGHT_ONLY else TOKEN_ERROR
        for name, rounding in self._roundings().items():
            expected, alternatives = self._evaluate(x, ids, weights, *rounding)
            for token, change in alternatives:
                if (out[token] - expected[token]) @ change > change @ change / 2:
                    expected[token] += change
            error, norm = (np.linalg.norm(each, axis=1) for each in (out - expected, expected))
            wrong = np.flatnonzero(~(error <= token_error * norm))
            error, norm = np.linalg.norm(error), np.linalg.norm(norm)
            if error <= EXACT_INPUT_ERROR * norm and not len(wrong):
                return
            errors[name] = f"error {error:.3g} in {norm:.3g}, {len(wrong)} wrong: {wrong[:8]}"
        raise AssertionError(f"{self.formats}, {self.size}, {list(self.options)}: {errors}")

    def check_masked(self, out, x, counts):
        __tracebackhide__ = True
        assert out.shape == x.shape
        used = np.arange(x.shape[1]) < counts[:, None]
        ids = np.nonzero(used)[0][:, None] + self.options.get("first_expert", 0)
        self.check(out[used], x[used], ids, np.ones(ids.shape))

    def _roundings(self):
        """The layer's ways: the types before and after the activation, and whose input it is."""
        first, second = self.formats
        ways = {"gate and up in bfloat16": (BF16, np.float64, second)}
        if current_place().is_cpu_place() or self.options.get("batch_invariant"):
            return ways
        if first != "block_fp8":
            ways["in the epilogue"] = np.float64, BF16, second
        if {first, second} <= {"fp8", "block_fp8"}:
            ways["straight to FP8"] = np.float64, np.float64, "block_fp8"
        return ways

    def _evaluate(self, x, ids, weights, before, after, as_for):
        """Returns the result, and for each tie its token and what the other code would add."""
        options, out, alternatives = self.options, np.zeros(x.shape), []

        def project(rows, name, expert):
            bias = options[f"{name}_bias"][expert] if f"{name}_bias" in options else np.zeros(1)
            return rows @ getattr(self, name)[expert].T + bias.astype(np.float64)

        for expert in range(self.size.experts):
            tokens, slots = np.nonzero(ids == options.get("first_expert", 0) + expert)
            if not len(tokens):
                continue
            y = project(x[tokens].astype(np.float64), "gate_up", expert).astype(before)
            hidden = activate(y, options.get("activation", "swiglu"), options.get("limit"))
            low, high = round_for(as_for, hidden.astype(after))
            weight = weights[tokens, slots, None].astype(np.float64)
            np.add.at(out, tokens, weight * project(low, "down", expert))
            rows, channels = np.nonzero(np.abs(high) > np.abs(low))
            steps = weight[rows] * (high - low)[rows, channels, None]
            alternatives += zip(tokens[rows], steps * self.down[expert].T[channels], strict=True)
        return out, alternatives
