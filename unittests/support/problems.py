"""A GEMM described by a few sizes and choices, and random operands for it. NumPy only."""

import textwrap
from dataclasses import dataclass, replace

import numpy as np

from . import accuracy
from .numbers import (
    BF16,
    BLOCK,
    FP32,
    MX_GROUP,
    bits,
    blocks,
    exact_scales,
    in_mx_groups,
    random_scales,
    random_values,
)
from .reference import KEPT_POSITIONS, Operand, Product, experts_of_spans, sglang_scales

FORMATS = ("sparse_fp8", "fp8", "block_fp8", "w4a8", "mxfp4")
WITH_FAST_SUM = ("sparse_fp8", "fp8", "mxfp4")
# Each way to sum: (format, promote).
SUMS = [*((format, True) for format in FORMATS), *((format, False) for format in WITH_FAST_SUM)]
SGLANG = "w4a8_sglang"  # w4a8 in SGLang's layout: "offsets" only, 8 | N and 128 | K
GROUPED = ("offsets", "masked", "expert_index")
GROUPINGS = ("dense", *GROUPED)

# The kinds of activation scales that each format takes, the usual one first.
X_SCALES = {
    "sparse_fp8": ("token", "tensor", "none"),
    "fp8": ("token", "tensor"),
    "block_fp8": ("block",),
    "w4a8": ("token", "tensor"),
    "mxfp4": ("token", "tensor"),
    SGLANG: ("tensor",),
}

_KEPT_OF_CODE = (np.arange(4) == KEPT_POSITIONS[..., None]).any(axis=1)


@dataclass(frozen=True)
class Case:
    format: str
    grouping: str = "dense"
    sizes: tuple = (19, 0, 45, 1)  # rows of each expert; "dense" gives them all to one
    n: int = 136
    k: int = 272
    spare: int = 3  # unused rows: around the offsets, after each run, or in the largest capacity
    x_scale: str | None = None
    bias: str | None = None  # "shared" or "expert"
    bias_dtype: np.dtype = FP32
    dtype: np.dtype = BF16
    promote: bool = True
    batch_invariant: bool = False
    expected_rows: int | None = None
    exact: bool = True  # small integers and powers of two, or normal values

    @property
    def experts(self):
        return 1 if self.grouping == "dense" else len(self.sizes)

    @property
    def x_scale_kind(self):
        return self.x_scale or X_SCALES[self.format][0]

    @property
    def starts(self):
        """Each expert's first row, and then the number of rows."""
        sizes = np.array(self.sizes)
        if self.grouping == "dense":
            return np.array([0, sizes.sum()])
        if self.grouping == "masked":
            return np.arange(len(sizes) + 1) * (sizes.max() + self.spare)
        if self.grouping == "expert_index":
            return np.array([0, *np.cumsum(sizes + self.spare)])
        return np.array([0, *np.cumsum(sizes[:-1]), sizes.sum() + self.spare]) + self.spare

    @property
    def rows(self):
        return int(self.starts[-1])

    def shape(self, width):
        """The shape of activations, scales or outputs that have `width` values in a row."""
        masked = self.grouping == "masked"
        return (self.experts, self.rows // self.experts, width) if masked else (self.rows, width)

    def __repr__(self):
        changed = (f"{k}={v}" for k, v in vars(self).items() if v != getattr(Case, k, ""))
        return f"Case({', '.join(textwrap.shorten(text, 200) for text in changed)})"


@dataclass
class Problem(Product):
    """The operands of a case. Tests may edit them before the run."""

    case: Case = None
    groups: np.ndarray | None = None  # the offsets, counts or expert index

    @property
    def bound(self):
        case = self.case
        return accuracy.EXACT if case.exact else accuracy.bound_for(case.format, case.promote)

    def quantized_weight(self):
        """Values and scales in the shapes that packing takes."""
        per_channel = self.case.format in ("sparse_fp8", "fp8")
        pair = self.w.values, self.w.scales[..., 0] if per_channel else self.w.scales
        return tuple(part[0] for part in pair) if self.case.grouping == "dense" else pair

    def sglang_weight(self):
        values = self.w.values
        return values[..., ::2] & 0xF | values[..., 1::2] << 4, sglang_scales(self.w.scales)

    def sglang_groups(self):
        sizes = [(self.case.n, rows, self.case.k) for rows in np.diff(self.groups)]
        return self.groups[:-1], np.array(sizes, np.int32)

    def regrouped(self, sizes):
        """The same operands with other group sizes, which must fit the same rows."""
        case = self.case
        starts = (case if case.grouping == "masked" else replace(case, sizes=sizes)).starts[:-1]
        expert_of_row = experts_of_spans(case.rows, starts, sizes)
        groups = {
            "dense": None,
            "offsets": np.array([*starts, starts[-1] + sizes[-1]], np.int32),
            "masked": np.array(sizes, np.int32),
            "expert_index": expert_of_row,
        }
        return replace(self, expert_of_row=expert_of_row, groups=groups[case.grouping])

    def check(self, out):
        """`out` is a NumPy array that was blank before the call."""
        __tracebackhide__ = True
        case = self.case
        assert (out.shape, out.dtype) == (case.shape(case.n), case.dtype)
        accuracy.assert_product([(0, out.reshape(-1, case.n))], self, self.bound, case)


def draw(rng, case):
    scales = exact_scales if case.exact else random_scales
    kind = "integers" if case.exact else "normal"
    experts, rows, n, k = case.experts, case.rows, case.n, case.k

    x_scale = case.x_scale_kind
    shapes = {"token": (1, rows, 1), "block": (1, rows, blocks(k)), "tensor": (1, 1, 1)}
    a_scales = np.ones((1, 1, 1), FP32) if x_scale == "none" else scales(rng, shapes[x_scale])
    a = Operand(random_values(rng, kind, (1, rows, k)), a_scales)

    is_int4 = case.format in ("w4a8", SGLANG)
    values = random_values(rng, "int4" if is_int4 else kind, (experts, n, k))
    if case.format == "block_fp8":
        w = Operand(values, scales(rng, (experts, blocks(n), blocks(k))), BLOCK)
    elif is_int4:
        w = Operand(values, scales(rng, (experts, n, blocks(k))))
    elif case.format == "mxfp4":
        if case.exact:
            values, factors = in_mx_groups(rng, values)
        else:
            values = random_values(rng, "e2m1", values.shape)
            factors = rng.choice(FP32.type([1, 2, 4, 8]) / 16, (experts, n, -(-k // MX_GROUP)))
        w = Operand(values, factors * scales(rng, (experts, n, 1)), columns_per_scale=MX_GROUP)
    else:
        w = Operand(values, scales(rng, (experts, n, 1)))
    if case.format == "sparse_fp8":
        kept = _KEPT_OF_CODE.take(random_values(rng, "sparse_codes", (experts, n, -(-k // 4))), 0)
        bits(values)[...] *= kept.reshape(experts, n, -1)[..., :k]

    bias = None
    if case.bias:
        shape = (experts, n) if case.bias == "expert" and case.grouping != "dense" else (n,)
        bias = rng.integers(-9, 10, shape) if case.exact else rng.standard_normal(shape)
        bias = bias.astype(case.bias_dtype)

    sizes = (rows,) if case.grouping == "dense" else case.sizes
    return Problem(a, w, None, bias, case).regrouped(sizes)
