"""A whole QuantMoE block against its two GEMMs, through Paddle, in CUDA graphs.

The shapes are DeepSeek-V3's, with 32 local experts that take all 8 of every token's choices. The
GEMMs alone get the same weights and the same number of rows for each expert.
"""

import sys
from collections.abc import Iterator

import ml_dtypes
import numpy as np

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.cli.measure import timing
from paddle_qgemm.cli.measure.operands import RandomGemm, RandomWeight, relative_error
from paddle_qgemm.formats import e4m3
from paddle_qgemm.operators.tensors import to_numpy, to_paddle

from .harness.tables import table, table_row

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 32, 8, 7168, 2048
TARGETS = {16: 1.15, 256: 1.15, 2048: 1.35}  # tokens: the most time, as a multiple of the GEMMs'
CHECKED_TOKENS = 16
ERROR_BOUND = 0.03  # the first GEMM's error moves some of its results to the next FP8 code


def through_fp8(x: np.ndarray, format: str) -> np.ndarray:
    groups = x.reshape(-1, 128 if format == "block_fp8" else x.shape[-1])
    scale = e4m3.scale_for(np.abs(groups).max(axis=1, keepdims=True))
    return (e4m3.decode(e4m3.encode(groups / scale)) * scale).reshape(x.shape)


def reference(
    gate_up: RandomWeight, down: RandomWeight, x: np.ndarray, ids: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    projected = through_fp8(x.astype(np.float32), gate_up.format) @ gate_up.matrix.T
    per_slot = projected[:, None] * gate_up.factors[ids, None]
    gate, up = np.split(per_slot.astype(ml_dtypes.bfloat16).astype(np.float32), 2, axis=-1)
    hidden = through_fp8(gate / (1 + np.exp(-gate)) * up, down.format)
    return np.einsum("tj,tji->ti", weights * down.factors[ids], hidden) @ down.matrix.T


class Block:
    """The layer in one format. Its weights are many times the L2, so one copy of them will do."""

    def __init__(self, format: str) -> None:
        self.format, self.rng = format, np.random.default_rng(0)
        shapes = (EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE)
        self.gate_up, self.down = (RandomWeight(format, shape, self.rng) for shape in shapes)
        self.packed = self.gate_up.upload(), self.down.upload()
        self.layer = pq.QuantMoE(*self.packed)

    def measure(self, tokens: int) -> list[float]:
        """Checks both, and returns the µs of the block and of its GEMMs."""
        x = self.rng.standard_normal((tokens, HIDDEN), np.float32).astype(ml_dtypes.bfloat16)
        ids = self.rng.random((tokens, EXPERTS)).argsort(axis=1)[:, :TOP_K].astype(np.int32)
        weights = self.rng.dirichlet(np.ones(TOP_K), tokens).astype(np.float32)
        inputs = [to_paddle(array) for array in (x, ids, weights)]

        some = np.linspace(0, tokens - 1, CHECKED_TOKENS).astype(int)
        expected = reference(self.gate_up, self.down, x[some], ids[some], weights[some])
        error = relative_error(to_numpy(self.layer(*inputs))[some], expected)
        if not error < ERROR_BOUND:
            raise ArithmeticError(f"wrong block: {self.format}, {tokens} tokens, error {error:.3g}")

        counts, gemms = np.bincount(ids.ravel(), minlength=EXPERTS), []
        for weight, packed in zip((self.gate_up, self.down), self.packed, strict=True):
            gemm = RandomGemm(weight, counts, self.rng)
            gemms.append(gemm.bound_to(packed))
            gemm.check(gemms[-1]())
        return timing.median_us([lambda: self.layer(*inputs)], [lambda: [run() for run in gemms]])


def lines(format: str) -> Iterator[list[object]]:
    block = Block(format)
    for tokens, target in TARGETS.items():
        whole, gemms = block.measure(tokens)
        yield [format, tokens, f"{whole:.0f}", f"{gemms:.0f}", f"{whole / gemms:.2f}", target]


def main() -> None:
    if not timing.on_gpu():
        sys.exit("this benchmark needs a Paddle that sees a GPU")
    header = ["Format", "Tokens", "QuantMoE, µs", "Its two GEMMs, µs", "Ratio", "Target"]
    print(table(header, []))
    for format in formats.NAMES:
        for line in lines(format):
            print(table_row(line), flush=True)


if __name__ == "__main__":
    main()
