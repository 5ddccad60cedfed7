"""An MoE block as a call of the C interface, with its NumPy reference.

Tokens and weights are small integers times powers of two, so the first GEMM is exact. The reference
can then round the hidden values just as a plan does, and the bound can be tight.
"""

import functools
from dataclasses import dataclass

import numpy as np

from build_support.c_interface import dtype_code, enumerator, structure

from . import reference
from .accuracy import ranges
from .c_interface import library, padded, scales, shifted, weight_members
from .numbers import BF16, BLOCK, FP8, FP32, bits, blocks
from .problems import SGLANG, WEIGHT_ONLY, Case, draw

# What remains is the second GEMM's 0.004, and the rounding of its rows and of their sum.
ERROR = 0.006
ROW_ERROR = 2 * ERROR  # one row's error is an average over fewer values
# The GPU's activation may be off by so much, which moves a value that lies near a tie.
ACTIVATION_ERROR = 2**-17

# What gate and up, and then the activation, are rounded to before they become down's input. The
# last has a scale for each 128 values, in any format.
UNFUSED, GATED, GATED_TO_FP8 = (BF16, FP32), (FP32, BF16), (FP32, FP32)


@dataclass(frozen=True)
class BlockCase:
    format: str
    down_format: str | None = None
    tokens: int = 3  # if masked, the capacity
    top_k: int = 2
    experts: int = 5
    hidden: int = 392  # SGLang's layout rounds this and `inner` up to whole blocks
    inner: int = 256
    masked: bool = False
    sizes: tuple | None = None  # each expert's rows, if they are not left to chance
    foreign: bool = False  # ids on both sides of the range that is held
    x: np.dtype | str = BF16  # or FP8 with a scale for each "token" or "block"
    misalign: int = 0  # elements, of an x that is not FP8
    scale_dtype: np.dtype = BF16  # of scales beside zero points
    bias: np.dtype | None = None
    activation: str = "swiglu"
    limit: float = 0
    id_dtype: type = np.int32
    weights_dtype: np.dtype = FP32
    dtype: np.dtype = BF16
    promote: bool = True
    batch_invariant: bool = False
    max_sms: int = 0

    def __repr__(self):
        changed = (f"{k}={v}" for k, v in vars(self).items() if v is not getattr(BlockCase, k, ""))
        return f"BlockCase({', '.join(changed)})"


def _spread(scale, k):
    return scale.repeat(BLOCK, axis=-1)[..., :k] if scale.shape[-1] > 1 else scale


def _projection(rng, case, format, n, k):
    """Its results are near 1, where the activations differ from each other."""
    bias = {"bias": "expert", "bias_dtype": case.bias} if case.bias is not None else {}
    sizes = (1,) * case.experts
    problem = draw(rng, Case(format, "offsets", sizes, n, k, scale_dtype=case.scale_dtype, **bias))
    spread = 8 if format in WEIGHT_ONLY else 4
    problem.w.free_scales[...] /= FP32.type(2 ** np.round(np.log2(spread * k**0.5)))
    if bias:
        problem.bias = (problem.bias.astype(FP32) / 8).astype(case.bias)
    return problem


class Block:
    """A case's operands on the device, which can be run under any plan."""

    def __init__(self, gpu, rng, case):
        self.gpu, self.case = gpu, case
        self.formats = case.format, case.down_format or case.format
        step = BLOCK if SGLANG in self.formats else 1
        hidden, inner = (size + -size % step for size in (case.hidden, case.inner))
        self._gate_up, self._down = self._draw_projections(rng, hidden, inner)
        self._shape = case.tokens * (case.experts if case.masked else 1), hidden
        self.args = structure(
            "moe_args",
            tokens=self._shape[0],
            hidden=hidden,
            inner=inner,
            experts=case.experts,
            **(self._draw_counts(rng) if case.masked else self._draw_routing(rng)),
            **self._draw_tokens(rng),
            gate_up=structure("projection", **weight_members(gpu, self._gate_up)),
            down=structure("projection", **weight_members(gpu, self._down)),
            activation=enumerator(case.activation),
            limit=case.limit,
            out_dtype=dtype_code(case.dtype),
            fast_sum=not case.promote,
            batch_invariant=case.batch_invariant,
            max_sms=case.max_sms,
        )
        self.args.workspace_bytes = library().moe_workspace_bytes(self.args)
        self._reference = functools.cache(self._evaluate)
        self.clear()

    def _draw_projections(self, rng, hidden, inner):
        gate_up = _projection(rng, self.case, self.formats[0], 2 * inner, hidden)
        return gate_up, _projection(rng, self.case, self.formats[1], hidden, inner)

    def _draw_routing(self, rng):
        """A token may choose an expert twice. A foreign id's weight is NaN: it adds nothing."""
        case, shape = self.case, (self.case.tokens, self.case.top_k)
        first = 2 * case.foreign
        ids = rng.integers(-3 * case.foreign, case.experts + 3 * case.foreign, shape)
        ids[0, 0] = 0
        if case.sizes:
            ids = np.arange(case.experts).repeat(case.sizes)
            ids = np.pad(ids, (0, np.prod(shape) - len(ids)), constant_values=-1)
            ids = rng.permutation(ids).reshape(shape)
        held = (ids >= 0) & (ids < case.experts)
        weights = np.where(held, rng.uniform(0.25, 1, shape), np.nan).astype(case.weights_dtype)
        self._ids, self._weights, self._written = ids, weights, np.ones(case.tokens, bool)
        return {
            "first_expert": first,
            "total_experts": case.experts + 6 * case.foreign,
            "top_k": case.top_k,
            "ids": self.gpu.upload((ids + first).astype(case.id_dtype)),
            "id_bytes": np.dtype(case.id_dtype).itemsize,
            "weights": self.gpu.upload(weights),
            "weights_dtype": dtype_code(weights.dtype),
        }

    def _draw_counts(self, rng):
        """Unless the case has sizes, the first expert is full and the second is empty."""
        case = self.case
        counts = case.sizes or [case.tokens, 0, *rng.integers(0, case.tokens, case.experts - 2)]
        self._written = (np.arange(case.tokens) < np.array(counts)[:, None]).ravel()
        self._ids = np.where(self._written, np.arange(case.experts).repeat(case.tokens), -1)[
            :, None
        ]
        self._weights = np.ones(self._ids.shape)
        return {"counts": self.gpu.upload(np.array(counts, np.int32))}

    def _draw_tokens(self, rng):
        """Tokens that no expert takes are NaN."""
        case, (tokens, hidden) = self.case, self._shape
        x = rng.integers(-3, 4, self._shape).astype(FP32)
        x[:, ::BLOCK] = 448 / 128  # so that every scale comes out as a power of two
        x[~((self._ids >= 0) & (self._ids < case.experts)).any(axis=1)] = np.nan
        by_block = isinstance(case.x, str) and case.x == "block"
        scale = rng.choice(FP32.type([0.5, 1, 2]), (tokens, blocks(hidden) if by_block else 1))
        self._x = x.astype(np.float64) * _spread(scale, hidden)
        if not isinstance(case.x, str):
            x = shifted(self.gpu, self._x.astype(case.x), case.misalign)
            return {"x": x, "x_dtype": dtype_code(case.x)}
        codes, scale = padded(x.astype(FP8)), scale.reshape(-1, case.tokens, scale.shape[1])
        pitch = codes.shape[1]
        return {"x": self.gpu.upload(codes), "x_pitch": pitch, "x_scale": scales(self.gpu, scale)}

    def plans(self):
        """One for each combination of choices that the library allows."""
        return library().moe_plans(self.args, self.gpu.multiprocessors)

    def complete_plan(self, **given):
        return library().complete_moe_plan(self.args, self.gpu.multiprocessors, **given)

    def clear(self):
        self.args.out = self.out = self.gpu.blank(self._shape, self.case.dtype)
        self.args.workspace = self._workspace = self.gpu.blank(self.args.workspace_bytes, np.uint8)

    def enqueue(self, plan=None, stream=None):
        if plan is None:
            library().call("moe", self.args, stream)
        else:
            library().call("moe_planned", self.args, plan, stream)

    def run_and_check(self, plan=None):
        __tracebackhide__ = True
        self.enqueue(plan)
        out = self.out.read()
        self._workspace.read()  # this checks its guards
        self.clear()
        self.check(out, self.rounding_of(plan or self.complete_plan()))
        return out

    def rounding_of(self, plan):
        if plan.gated_epilogue != enumerator("always"):
            return UNFUSED
        return GATED_TO_FP8 if b"block_fp8" in plan.gate_up.variant else GATED

    def expected(self, rounding):
        return self._reference(rounding)[0]

    def check(self, out, rounding):
        __tracebackhide__ = True
        stray = np.flatnonzero(~self._written & (bits(out) != np.iinfo(bits(out).dtype).max).any(1))
        assert not len(stray), f"{self.case}: stores to rows past the counts: [{ranges(stray)}]"
        error, wrong = self._compare(out, rounding)
        if not error <= ERROR or len(wrong):
            each = [f"{self._compare(out, r)[0]:.3g}" for r in (UNFUSED, GATED, GATED_TO_FP8)]
            raise AssertionError(
                f"{self.case}: relative error {error:.3g}, and {len(wrong)} wrong rows "
                f"[{ranges(wrong) if len(wrong) else ''}]; unfused, gated, gated to FP8: {each}"
            )

    def _compare(self, out, rounding):
        """The relative error beyond what ties explain, and the rows that are wrong."""
        expected, slack = self._reference(rounding)
        out = np.where(self._written[:, None], out.astype(np.float64), 0)
        excess = np.maximum(np.linalg.norm(out - expected, axis=1) - slack, 0)
        wrong = ~(excess <= ROW_ERROR * np.linalg.norm(expected, axis=1))
        return np.linalg.norm(excess) / np.linalg.norm(expected), np.flatnonzero(wrong)

    def _evaluate(self, rounding):
        """The result, and for each row how far the values that lie near a tie can move it."""
        case, (before, _) = self.case, rounding
        out, slack = np.zeros(self._shape), np.zeros(self._shape[0])

        def project(problem, expert, rows):
            bias = 0 if problem.bias is None else problem.bias[expert].astype(np.float64)
            return rows @ problem.w.dequantize(expert, np.arange(problem.case.n)).T + bias

        for expert in range(case.experts):
            tokens, slots = np.nonzero(self._ids == expert)
            if not len(tokens):
                continue
            y = project(self._gate_up, expert, self._x[tokens]).astype(before).astype(np.float64)
            hidden = reference.activate(y, case.activation, case.limit)
            rows, low, high = project(self._down, expert, self._as_operand(hidden, rounding))
            weights = self._weights[tokens, slots].astype(np.float64)
            np.add.at(out, tokens, weights[:, None] * rows)
            np.add.at(slack, tokens, weights * np.linalg.norm(high - low, axis=1))
        return out, slack

    def _as_operand(self, hidden, rounding):
        """As they are; and with the values nudged both ways, against those that set the scales."""
        by_block = self.formats[1] == "block_fp8" or rounding == GATED_TO_FP8
        granularity, k, (_, dtype) = "block" if by_block else "token", hidden.shape[1], rounding
        largest = 448 * _spread(reference.quantize(hidden, granularity)[1], k)
        nudge = np.where(np.abs(hidden) < largest * (1 - 2**-20), 1, -1) * ACTIVATION_ERROR
        each = hidden * (1 + np.array([0, -1, 1])[:, None, None] * nudge)
        each = each.astype(FP32).astype(dtype)
        if self.formats[1] in WEIGHT_ONLY:
            return each.astype(BF16).astype(np.float64)
        codes, scale = reference.quantize(each, granularity)
        return codes.astype(np.float64) * _spread(scale, k)
