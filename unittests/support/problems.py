"""A GEMM described by a few sizes and choices, and random operands for it. NumPy only."""

import textwrap
from dataclasses import dataclass, replace

import numpy as np

from paddle_qgemm import formats

from . import accuracy
from .numbers import (
    BF16,
    BLOCK,
    FP8,
    FP16,
    FP32,
    MX_GROUP,
    NV_GROUP,
    bits,
    blocks,
    exact_scales,
    in_mx_groups,
    random_scales,
    random_values,
)
from .reference import KEPT_POSITIONS, Operand, Product, experts_of_spans, sglang_scales

FP8_FORMATS = ("sparse_fp8", "fp8", "block_fp8", "w4a8", "mxfp4")  # by their activations
# The bits of a value, and how many along K share a scale and a zero point.
WITH_ZERO_POINTS = {
    "w4a16": (4, 128),
    "w4a16_g64": (4, 64),
    "w4a16_g32": (4, 32),
    "w8a16": (8, 128),
}
WEIGHT_ONLY = (*WITH_ZERO_POINTS, "nvfp4")
FORMATS = (*FP8_FORMATS, *WEIGHT_ONLY)
# For the tests of what lies around the decoding, in which alone w4a16's finer groups differ.
KINDS_OF_FORMAT = (*FP8_FORMATS, "w4a16", "w8a16", "nvfp4")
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
    **dict.fromkeys(WEIGHT_ONLY, ("none", "token", "tensor")),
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
    x_dtype: np.dtype = BF16  # in a weight-only format
    scale_dtype: np.dtype | None = None  # of scales beside zero points; by default x's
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
    def family(self):
        """A name for the kernels that may run it."""
        return self.format + "_fast" * (not self.promote) + "_fp16" * (self.x_dtype == FP16)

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

    @property
    def weight_shape(self):
        return (self.n, self.k) if self.grouping == "dense" else (self.experts, self.n, self.k)

    def with_row_scales(self):
        """The weight-only formats have none by default."""
        return replace(self, x_scale="token") if self.format in WEIGHT_ONLY else self

    def shape(self, width):
        """The shape of activations, scales or outputs that have `width` values in a row."""
        masked = self.grouping == "masked"
        return (self.experts, self.rows // self.experts, width) if masked else (self.rows, width)

    def __repr__(self):
        changed = (f"{k}={v}" for k, v in vars(self).items() if v != getattr(Case, k, ""))
        return f"Case({', '.join(textwrap.shorten(text, 200) for text in changed)})"


# Each has kernels of its own.
FAMILIES = [
    *(Case(format, promote=promote) for format, promote in SUMS),
    *(Case(format, x_dtype=FP16) for format in WEIGHT_ONLY),
]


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

    def zeros_or_global_scale(self):
        """What packing takes beside values and scales, by its keyword."""
        expert = 0 if self.case.grouping == "dense" else slice(None)
        if self.w.zeros is not None:
            return {"zero_points": self.w.zeros[expert]}
        if self.w.global_scales is not None:
            return {"global_scale": self.w.global_scales[expert, :, 0]}
        return {}

    def stored_scales(self, scales):
        """Packing picks the narrowest dtype, but the kernels have a way for each."""
        if self.case.format not in WITH_ZERO_POINTS:
            return scales
        return scales.astype(FP32).astype(self.case.scale_dtype or self.case.x_dtype)

    def packed(self):
        """The weight's arrays, by name."""
        if self.case.format == SGLANG:
            values = self.w.values
            data = values[..., ::2] & 0xF | values[..., 1::2] << 4
            return {"data": data, "scale": sglang_scales(self.w.scales)}
        pack = formats.get(self.case.format).pack
        arrays = pack(*self.quantized_weight(), *self.zeros_or_global_scale().values())
        return arrays | {"scale": self.stored_scales(arrays["scale"])}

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


def _draw_scales(rng, case, shape):
    return (exact_scales if case.exact else random_scales)(rng, shape)


def _draw_activations(rng, case):
    kind, rows, x_scale = "integers" if case.exact else "normal", case.rows, case.x_scale_kind
    shapes = {"token": (1, rows, 1), "block": (1, rows, blocks(case.k)), "tensor": (1, 1, 1)}
    ones = np.ones((1, 1, 1), FP32)
    scales = ones if x_scale == "none" else _draw_scales(rng, case, shapes[x_scale])
    kind += f"_{case.x_dtype}" * (case.format in WEIGHT_ONLY)
    return Operand(random_values(rng, kind, (1, rows, case.k)), scales)


def _draw_integers_with_zero_points(rng, case):
    """Eight bits get smaller scales, so that their sums are no larger than those of four."""
    (width, group), channels = WITH_ZERO_POINTS[case.format], (case.experts, case.n)
    kind, groups = "int4" if width == 4 else "bytes", (*channels, -(-case.k // group))
    scales = _draw_scales(rng, case, groups) / FP32.type(2 ** (width - 3))
    scales = scales.astype(case.scale_dtype or case.x_dtype).astype(FP32)
    values, zeros = (random_values(rng, kind, shape) for shape in ((*channels, case.k), groups))
    return Operand(values, scales, columns_per_scale=group, zeros=zeros)


def _draw_nvfp4(rng, case):
    channels = case.experts, case.n
    scales = _draw_scales(rng, case, (*channels, -(-case.k // NV_GROUP))).astype(FP8).astype(FP32)
    return Operand(
        random_values(rng, "e2m1", (*channels, case.k)),
        scales,
        columns_per_scale=NV_GROUP,
        global_scales=_draw_scales(rng, case, (*channels, 1)),
    )


def _draw_weight(rng, case):
    if case.format in WITH_ZERO_POINTS:
        return _draw_integers_with_zero_points(rng, case)
    if case.format == "nvfp4":
        return _draw_nvfp4(rng, case)

    experts, n, k = shape = case.experts, case.n, case.k
    if case.format in ("w4a8", SGLANG):
        values = random_values(rng, "int4", shape)
        return Operand(values, _draw_scales(rng, case, (experts, n, blocks(k))))
    values = random_values(rng, "integers" if case.exact else "normal", shape)
    if case.format == "block_fp8":
        return Operand(values, _draw_scales(rng, case, (experts, blocks(n), blocks(k))), BLOCK)
    if case.format == "mxfp4":
        if case.exact:
            values, factors = in_mx_groups(rng, values)
        else:
            values = random_values(rng, "e2m1", shape)
            factors = rng.choice(FP32.type([1, 2, 4, 8]) / 16, (experts, n, -(-k // MX_GROUP)))
        scales = factors * _draw_scales(rng, case, (experts, n, 1))
        return Operand(values, scales, columns_per_scale=MX_GROUP)
    scales = _draw_scales(rng, case, (experts, n, 1))
    if case.format == "sparse_fp8":
        kept = _KEPT_OF_CODE.take(random_values(rng, "sparse_codes", (experts, n, -(-k // 4))), 0)
        bits(values)[...] *= kept.reshape(experts, n, -1)[..., :k]
    return Operand(values, scales)


def draw(rng, case):
    experts, rows, n = case.experts, case.rows, case.n
    a, w = _draw_activations(rng, case), _draw_weight(rng, case)

    bias = None
    if case.bias:
        shape = (experts, n) if case.bias == "expert" and case.grouping != "dense" else (n,)
        bias = rng.integers(-9, 10, shape) if case.exact else rng.standard_normal(shape)
        bias = bias.astype(case.bias_dtype)

    sizes = (rows,) if case.grouping == "dense" else case.sizes
    return Problem(a, w, None, bias, case).regrouped(sizes)
