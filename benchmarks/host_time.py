"""How long an eager QuantMoE call holds the host, through Paddle, in each format.

The experts are small, so that the GPU keeps up and the host never waits for it. Each block is
checked against NumPy first.
"""

import functools
import sys

import ml_dtypes
import numpy as np

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.cli.measure import timing
from paddle_qgemm.cli.measure.operands import RandomWeight, relative_error
from paddle_qgemm.operators.tensors import to_numpy, to_paddle

from .harness.tables import table, table_row

EXPERTS, TOP_K, HIDDEN, INNER = 32, 8, 2048, 768
TOKENS = [1, 16, 256, 1024]
TARGET_US = 40
ERROR_BOUND = 0.07  # rounding the activations to FP8 twice costs about 0.047


def reference(
    gate_up: RandomWeight, down: RandomWeight, x: np.ndarray, ids: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    per_slot = (x.astype(np.float32) @ gate_up.matrix.T)[:, None] * gate_up.factors[ids, None]
    gate, up = np.split(per_slot, 2, axis=-1)
    hidden = gate / (1 + np.exp(-gate)) * up
    return np.einsum("tj,tji->ti", weights * down.factors[ids], hidden) @ down.matrix.T


def measure(format: str) -> list[float]:
    rng, times = np.random.default_rng(0), []
    gate_up = RandomWeight(format, (EXPERTS, 2 * INNER, HIDDEN), rng)
    down = RandomWeight(format, (EXPERTS, HIDDEN, INNER), rng)
    layer = pq.QuantMoE(gate_up.upload(), down.upload())
    for tokens in TOKENS:
        x = rng.standard_normal((tokens, HIDDEN), np.float32).astype(ml_dtypes.bfloat16)
        ids = rng.random((tokens, EXPERTS)).argsort(axis=1)[:, :TOP_K].astype(np.int32)
        weights = rng.dirichlet(np.ones(TOP_K), tokens).astype(np.float32)
        call = functools.partial(layer.__call__, *map(to_paddle, (x, ids, weights)))
        error = relative_error(to_numpy(call()), reference(gate_up, down, x, ids, weights))
        if not error < ERROR_BOUND:
            raise ArithmeticError(f"wrong block: {format}, {tokens} tokens, error {error:.3g}")
        times.append(timing.host_us(call))
    return times


def main() -> None:
    if not timing.on_gpu():
        sys.exit("this benchmark needs a Paddle that sees a GPU")
    print(f"µs of the host for one eager call; the target is at most {TARGET_US}.\n")
    print(table(["Tokens", *(f"{tokens:,}" for tokens in TOKENS)], []))
    for format in formats.NAMES:
        print(table_row([format, *(f"{us:.0f}" for us in measure(format))]), flush=True)


if __name__ == "__main__":
    main()
