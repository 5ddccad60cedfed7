"""Sums whose terms all have one sign, of which the FP8 tensor core loses most. NumPy only.

The operands repeat along K, so even the longest is quick to draw, pack and multiply.
"""

from dataclasses import dataclass, replace

import numpy as np

from paddle_qgemm import formats

from .numbers import BF16, BLOCK, FP4, FP8, FP16, FP32, bits, blocks, random_values
from .problems import SGLANG, WITH_ZERO_POINTS, Problem, draw

MOST_ERROR = 0.01
PERIOD = 1024
# The longest sum that sparse_fp8 leaves in the tensor core, DeepSeek's two, the longest that
# sparse_fp8 carries out of it and one that it does not, and the longest of all.
LENGTHS = (PERIOD, 7168, 16384, 2**16, 2**16 + PERIOD, 2**20)


def assert_within_bound(actual, expected, label=""):
    """In each row and in each channel."""
    __tracebackhide__ = True
    error = actual.astype(np.float64) - expected
    norms = [np.linalg.norm(error, axis=a) / np.linalg.norm(expected, axis=a) for a in (0, 1)]
    worst, mean = np.concatenate(norms).max(), (error / expected).mean()
    assert worst <= MOST_ERROR, f"{label}: off by up to {worst:.2%}, and {mean:+.2%} on average"


def _make_positive(operand):
    values = operand.values
    if values.dtype != np.int8:
        bits(values)[...] &= {FP4: 0x7, FP8: 0x7F}.get(values.dtype, 0x7FFF)
    elif operand.zeros is None:
        values &= 7
    for scales in operand.scales, operand.free_scales:
        np.abs(scales, out=scales)


@dataclass
class LongSum(Problem):
    """`a` and `case` have the whole K, and `w` is that of one period."""

    period: Problem = None

    @property
    def repeats(self):
        return self.case.k // PERIOD

    def packed(self):
        arrays, times = self.period.packed(), self.repeats
        if self.case.format == SGLANG:
            data, scale = arrays.values()
            return {"data": np.tile(data, times), "scale": np.tile(scale, (times, 1))}
        format = formats.get(self.case.format)
        for name, spec in format.layout(self.case.weight_shape).items():
            if arrays[name].shape != spec.shape:  # scales of whole channels have no K
                bands = self.case.experts * blocks(self.case.n)
                runs = arrays[name] if format.row_major else arrays[name].reshape(bands, -1)
                arrays[name] = np.tile(runs, times).reshape(spec.shape)
        return arrays

    def times(self, rows, expert):
        """The product with rows that repeat as the weight does."""
        weight = self.w.dequantize(expert, np.arange(self.case.n))
        return self.repeats * rows[..., :PERIOD].astype(np.float64) @ weight.T

    def check(self, out):
        __tracebackhide__ = True
        used, n = np.flatnonzero(self.expert_of_row >= 0), self.case.n
        expected = self.repeats * self.period.evaluate(used, np.arange(n))
        assert_within_bound(out.reshape(-1, n)[used], expected, self.case)


def draw_long_sum(rng, case):
    """The result is in float16, whose own rounding costs next to nothing."""
    case = replace(case.with_row_scales(), exact=False, dtype=FP16)
    period = draw(rng, replace(case, k=PERIOD))
    a, w, repeats = period.a, period.w, case.k // PERIOD
    for operand in a, w:
        _make_positive(operand)
    if case.format in WITH_ZERO_POINTS:
        w.zeros[...] = -(2 ** (WITH_ZERO_POINTS[case.format][0] - 1))
    if case.format == SGLANG:
        w.scales[...] = w.scales.astype(BF16)
    if case.x_scale_kind != "none":
        a.scales /= FP32.type(repeats)
    scales = np.tile(a.scales, repeats if case.x_scale_kind == "block" else 1)
    whole = replace(a, values=np.tile(a.values, repeats), scales=scales)
    return LongSum(whole, w, period.expert_of_row, None, case, period.groups, period)


def fp8_magnitudes(rng, rows, k):
    """Positive rows that quantizing does not change, since every scale is a power of two."""
    period = np.abs(random_values(rng, "normal", (rows, PERIOD)).astype(FP32)).clip(max=448 / 128)
    period[:, ::BLOCK] = 448 / 128
    return np.tile(period, -(-k // PERIOD))[:, :k]


class LongExperts:
    """Experts in which one projection, `long`, has such a sum, and the other is exact.

    The gate is a constant. Up is either the long sum, the same in all channels so that FP8 holds
    it, or a bias that FP8 holds.
    """

    COUNT, GATE = 2, 16

    def __init__(self, rng, family, long, k):
        self.long = long
        self.hidden, self.inner = hidden, inner = (k, BLOCK) if long == "gate_up" else (BLOCK, k)
        stack = replace(family, grouping="offsets", sizes=(1,) * self.COUNT)
        first, second = replace(stack, n=2 * inner, k=hidden), replace(stack, n=hidden, k=inner)
        bias = np.zeros((self.COUNT, 2 * inner), FP32)
        bias[:, :inner] = self.GATE
        if long == "gate_up":
            self.gate_up, self.down = draw_long_sum(rng, first), draw(rng, second)
            for array in self.gate_up.w.arrays:
                array[...] = array[:, :1].copy()
            scales = self.gate_up.w.free_scales
            scales[:, : scales.shape[1] // 2] = 0
            self.down.w.fill(np.eye(1, inner))
        else:
            self.gate_up, self.down = draw(rng, first), draw_long_sum(rng, second)
            self.gate_up.w.fill(0)
            bias[:, inner:] = fp8_magnitudes(rng, self.COUNT, inner)
        self.gate_up.bias, self.gate_up.case = bias, replace(self.gate_up.case, bias="expert")

    def check(self, out, x, ids, label=""):
        """Each row of `out` is its expert's for that row of `x`, and was rounded to bfloat16."""
        __tracebackhide__ = True
        if self.long == "gate_up":
            sums = [self.gate_up.times(row, e)[-1:] for row, e in zip(x, ids, strict=True)]
        else:
            sums = [self.down.times(self.gate_up.bias[e, self.inner :], e) for e in ids]
        errors = out.astype(np.float64) / (self.GATE * np.array(sums)) - 1
        worst, mean = np.abs(errors).max(), errors.mean()
        assert abs(mean) <= MOST_ERROR and worst <= MOST_ERROR + 2**-8, (
            f"{label}: off by {mean:+.2%} on average, and by up to {worst:.2%}"
        )
