"""How long `pack_weight` takes on the GPU for 32 of DeepSeek-V3's experts, in each format.

A band of 128 rows is packed on its own. So the weights are made of a few random bands in a random
order, and NumPy can say at once what every packed byte must be.
"""

import math
import statistics
import sys
import time
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import paddle

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.cli.measure import timing
from paddle_qgemm.formats.tiling import TILE, Shape
from paddle_qgemm.operators.tensors import to_numpy, to_paddle

from .harness.tables import table, table_row

SHAPES = [(32, 4096, 7168), (32, 7168, 2048)]
DISTINCT_BANDS, ROUNDS = 5, 3
TARGET_S = 0.5


class FloatWeight:
    """Random bfloat16 of [E, N, K], row-major and as the transpose of a Paddle layer's."""

    def __init__(self, shape: Shape, rng: np.random.Generator) -> None:
        experts, n, k = shape
        normal = rng.standard_normal((DISTINCT_BANDS, TILE, k), np.float32)
        self._bands = (0.02 * normal).astype(ml_dtypes.bfloat16)
        self._order = rng.integers(DISTINCT_BANDS, size=(experts, n // TILE))

        bits = self._bands.view(np.uint16)  # which NumPy moves faster, and Paddle reads as bfloat16
        by_column = np.ascontiguousarray(bits.transpose(2, 0, 1))
        stored = np.stack([by_column.take(order, axis=1) for order in self._order])
        self.views = [
            to_paddle(bits[self._order].reshape(shape)),
            to_paddle(stored.reshape(experts, k, n)).transpose([0, 2, 1]),
        ]

    def check(self, results: Sequence[pq.PackedWeight], format: formats.Format) -> None:
        for key, array in format.pack(*format.prune_and_quantize(self._bands)).items():
            expected = array.reshape(DISTINCT_BANDS, -1).view(np.uint8)[self._order].ravel()
            for packed in results:
                if not np.array_equal(
                    to_numpy(packed.tensors[key]).view(np.uint8).ravel(), expected
                ):
                    raise ArithmeticError(f"the {key} of {packed} differs from NumPy's")


def measure(weight: FloatWeight, format: formats.Format) -> list[float]:
    """The seconds for each view."""
    results, medians = [], []
    for view in weight.views:
        times = []
        for _ in range(ROUNDS):
            paddle.device.synchronize()
            start = time.perf_counter()
            packed = pq.pack_weight(view, format.name, prune="magnitude" if format.sparse else None)
            paddle.device.synchronize()
            times.append(time.perf_counter() - start)
        results.append(packed)
        medians.append(statistics.median(times))
    weight.check(results, format)
    return medians


def main() -> None:
    if not timing.on_gpu():
        sys.exit("this benchmark needs a Paddle that sees a GPU")
    rng = np.random.default_rng(0)
    weights = [FloatWeight(shape, rng) for shape in SHAPES]
    billions = sum(map(math.prod, SHAPES)) / 1e9
    print(f"Seconds to pack {billions:.1f} billion weights; the target is under {TARGET_S}.\n")
    print(table(["Format", "Row-major", "Transposed view"], []))
    for format in formats.ALL:
        seconds = np.sum([measure(weight, format) for weight in weights], axis=0)
        print(table_row([format.name, *(f"{each:.3f}" for each in seconds)]), flush=True)


if __name__ == "__main__":
    main()
