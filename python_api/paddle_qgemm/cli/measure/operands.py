"""Random operands of production size, made in about a second, and what their product must be."""

import functools

import ml_dtypes
import numpy as np
import paddle

from ... import formats
from ...formats import QuantizedWeight, e4m3
from ...formats.tiling import TILE, Shape, tiles
from ...operators.matmul import matmul
from ...operators.tensors import to_numpy, to_paddle
from ...operators.weight import PackedWeight
from . import method

_DISTINCT_ROWS = 256  # drawing and rounding every value would take far longer than the benchmark
_CHECKED_ROWS = 64


def _spread(distinct: np.ndarray, rows: int, rng: np.random.Generator) -> np.ndarray:
    return distinct[rng.integers(len(distinct), size=rows)]


def _normal(k: int, rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal((_DISTINCT_ROWS, k), np.float32)


def relative_error(result: np.ndarray, reference: np.ndarray) -> float:
    return float(np.linalg.norm(result.astype(np.float32) - reference) / np.linalg.norm(reference))


class RandomWeight:
    """Expert e is `factors[e] * matrix`, so only one is packed. It keeps its input's variance."""

    def __init__(self, format: str, shape: Shape, rng: np.random.Generator) -> None:
        self.format, self.shape, traits = format, shape, formats.get(format)
        *experts, n, k = shape
        gains = rng.choice([0.5, 1, 1, 1, 1, 2], (_DISTINCT_ROWS, tiles(k))).repeat(TILE, 1)[:, :k]
        gains *= rng.uniform(0.5, 1.25, (_DISTINCT_ROWS, 1)) / np.sqrt(k)
        floats = (_normal(k, rng) * gains).astype(np.float32)
        distinct = QuantizedWeight.prune_and_quantize(traits, floats)
        rows, height = rng.integers(_DISTINCT_ROWS, size=n), traits.scale_block.rows
        beside = (array[rows[::height] // height] for array in distinct.arrays[1:])
        weight = QuantizedWeight.from_arrays(traits, [distinct.values[rows], *beside])
        self.matrix, self._arrays = weight.dequantize(), weight.pack()
        self.factors = np.ones(1, np.float32)
        if experts:
            self.factors = rng.choice(np.array([-2, -1, -0.5, 0.5, 1, 2], np.float32), experts)

    def upload(self) -> PackedWeight:
        """Returns a new copy on the current device."""
        arrays = self._arrays
        if len(self.shape) == 3:
            scale = np.multiply.outer(self.factors, arrays["scale"].astype(np.float32))
            arrays = {key: array[None].repeat(self.shape[0], 0) for key, array in arrays.items()}
            arrays["scale"] = scale.astype(arrays["scale"].dtype)
        return PackedWeight(self.format, self.shape, {k: to_paddle(a) for k, a in arrays.items()})


class RandomGemm:
    """Activations for `weight`, of which expert e has `counts[e]` rows."""

    def __init__(self, weight: RandomWeight, counts: np.ndarray, rng: np.random.Generator) -> None:
        self._weight, self._counts, self._rows = weight, counts, int(counts.sum())
        self._n, self._k = weight.shape[-2:]
        self._granularity = formats.get(weight.format).x_granularity
        normal = _normal(self._k, rng)
        if self._granularity is None:
            self._values = _spread(normal.astype(ml_dtypes.bfloat16), self._rows, rng)
            self._scales, self._x_scale = np.ones((self._rows, 1), np.float32), None
        else:
            blocks = tiles(self._k) if self._granularity == "block" else 1
            self._values = _spread(e4m3.encode(normal), self._rows, rng)
            self._scales = rng.uniform(0.5, 1.5, (self._rows, blocks)).astype(np.float32)
            self._x_scale = to_paddle(self._scales)
        if self._granularity == "block":  # column-major, as in benchmarks.gemms
            self._x_scale = to_paddle(self._scales.T.copy()).transpose([1, 0])
        self._x = to_paddle(self._values)
        offsets = np.cumsum([0, *counts], dtype=np.int32)
        self._offsets = to_paddle(offsets) if len(weight.shape) == 3 else None

    def __call__(self, packed: PackedWeight, out: paddle.Tensor | None = None) -> paddle.Tensor:
        return matmul(self._x, self._x_scale, packed, offsets=self._offsets, out=out)

    def bound_to(self, packed: PackedWeight) -> "functools.partial[paddle.Tensor]":
        """Returns the call with an output of its own."""
        return functools.partial(self, packed, self(packed))

    def check(self, out: paddle.Tensor) -> float:
        """Returns the relative error over rows from first to last; raises if it is too large."""
        rows = np.linspace(0, self._rows - 1, min(self._rows, _CHECKED_ROWS)).astype(int)
        scales = self._scales[rows]
        if scales.shape[1] > 1:
            scales = scales.repeat(TILE, axis=1)[:, : self._k]
        factors = self._weight.factors.repeat(self._counts)[rows, None]
        x = self._values[rows].astype(np.float32)
        reference = (x * scales * factors) @ self._weight.matrix.T
        error = relative_error(to_numpy(out)[rows], reference)
        # Any shape may come here: a few outputs can all round badly, and a long sum drifts further.
        bound = 2**-8 + method.ERROR_BOUND[self._weight.format] * max(1, self._k / 16384)
        if not error < bound:
            raise ArithmeticError(
                f"wrong result for {self._rows} rows by a {self._weight.format} weight of shape "
                f"{list(self._weight.shape)}: relative error {error:.3g}, above {bound:.3g}"
            )
        return error

    @property
    def weight_bytes(self) -> float:
        used = int(np.count_nonzero(self._counts))
        return method.weight_bytes(self._weight.format, used, self._n, self._k)

    @property
    def limit_us(self) -> float:
        moved = self.weight_bytes + method.activation_bytes(self._rows, self._n, self._k)
        moved += 0 if self._granularity else self._rows * self._k  # an input's second byte
        return method.limit_us(self._weight.format, moved, 2 * self._rows * self._n * self._k)
