"""What the operators must compute, in NumPy and float64. Nothing here comes from the package."""

from dataclasses import dataclass

import numpy as np

from .numbers import BF16, BLOCK, FP8, bits, blocks

_FP8_VALUES = np.arange(256, dtype=np.uint8).view(FP8).astype(np.float64)

# FastDeploy's codes 0 to 5: which two of four weights are kept.
KEPT_POSITIONS = np.array([(2, 3), (1, 3), (1, 2), (0, 3), (0, 2), (0, 1)])


@dataclass
class Operand:
    """Quantized matrices [E, rows, K]. Activations have E = 1.

    `scales` is [E, rows / rows_per_scale, K / columns_per_scale]; any axis may be 1 instead.
    """

    values: np.ndarray  # or anything with a shape that `values[expert, rows]` can index
    scales: np.ndarray
    rows_per_scale: int = 1
    columns_per_scale: int = BLOCK
    zeros: np.ndarray | None = None  # beside the scales
    global_scales: np.ndarray | None = None  # [E, rows, 1]

    @property
    def arrays(self):
        every = self.values, self.scales, self.zeros, self.global_scales
        return [array for array in every if array is not None]

    @property
    def free_scales(self):
        """The scales that may be any float. Those under a global scale must be e4m3 numbers."""
        return self.scales if self.global_scales is None else self.global_scales

    def fill(self, values):
        """Makes it just these numbers."""
        self.values[...] = values
        self.scales[...] = self.free_scales[...] = 1
        if self.zeros is not None:
            self.zeros[...] = 0

    def fill_experts(self, other, expert=0):
        """Makes every expert a copy of one of `other`'s."""
        for mine, theirs in zip(self.arrays, other.arrays, strict=True):
            mine[...] = theirs[expert]

    def dequantize(self, expert, rows):
        values = self.values[expert, rows]
        real = _FP8_VALUES.take(bits(values)) if values.dtype == FP8 else values.astype(np.float64)

        def spread(array):
            array = array[expert if len(array) > 1 else 0]
            array = array.take(rows // self.rows_per_scale, axis=0, mode="clip")
            if array.shape[1] == 1:
                return array
            return array.repeat(self.columns_per_scale, axis=1)[:, : real.shape[1]]

        if self.zeros is not None:
            real -= spread(self.zeros)
        real *= spread(self.scales)
        if self.global_scales is not None:
            real *= spread(self.global_scales)
        return real


def unquantized(weight):
    """A float weight [N, K] or [E, N, K] as an operand."""
    return Operand(weight.reshape(-1, *weight.shape[-2:]), np.ones((1, 1, 1)))


@dataclass
class Product:
    """A grouped GEMM: row r of `a` times expert `expert_of_row[r]` of `w`, or unused for -1."""

    a: Operand
    w: Operand
    expert_of_row: np.ndarray
    bias: np.ndarray | None = None  # [N] or [E, N]

    def evaluate(self, rows, columns):
        result = np.empty((len(rows), len(columns)))
        experts = self.expert_of_row[rows]
        for expert in np.unique(experts):
            mine = experts == expert
            part = self.a.dequantize(0, rows[mine]) @ self.w.dequantize(expert, columns).T
            if self.bias is not None:
                bias = self.bias if self.bias.ndim == 1 else self.bias[expert]
                part += bias[columns].astype(np.float64)
            result[mine] = part
        return result


def experts_of_spans(rows, starts, sizes):
    """Each row's expert, when expert e has `sizes[e]` rows from `starts[e]`."""
    expert_of_row = np.full(rows, -1, np.int32)
    for expert, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        expert_of_row[start : start + size] = expert
    return expert_of_row


def activate(y, activation="swiglu", limit=None):
    """`y` is gate and then up, along its last axis. A limit of 0 is none, as in the C interface."""
    gate, up = np.split(y.astype(np.float64), 2, axis=-1)
    if limit:
        limit = float(np.float32(limit))
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    if activation == "swiglu_oai":
        return gate * _sigmoid(1.702 * gate) * (up + 1)
    if activation == "geglu_tanh":  # (1 + tanh(v)) / 2 = sigmoid(2 v)
        return gate * _sigmoid(2 * np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)) * up
    return gate * _sigmoid(gate) * up


def _sigmoid(x):
    """Accurate at both ends, with no overflow."""
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def sglang_scales(scales):
    """Int4 group scales [E, N, K / 128] in SGLang's order."""
    experts, n, groups = scales.shape
    together = 1 if groups % 4 else 4
    interleaved = scales.reshape(experts, n, -1, together).swapaxes(1, 2)
    return interleaved.reshape(experts, -1, n * together).astype(BF16)


def quantize(x, granularity, *, scale=None, power_of_two=False):
    """FP8 codes and float32 scales of x [..., K]: [1], [..., 1] or [..., K / 128]."""
    x = x.astype(np.float32)
    k = x.shape[-1]
    if scale is None:
        if granularity == "tensor":
            amax = np.abs(x).max(initial=0).reshape(1)
        else:
            width = BLOCK if granularity == "block" else k
            amax = np.maximum.reduceat(np.abs(x), np.arange(0, k, width), axis=-1)
        scale = np.maximum(amax, np.float32(1e-30)) / np.float32(448)
        if power_of_two:
            scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(np.float32)
    divisor = scale.repeat(BLOCK, axis=-1)[..., :k] if scale.shape[-1] == blocks(k) else scale
    with np.errstate(over="ignore"):
        return (x / divisor).clip(-448, 448).astype(FP8), scale
