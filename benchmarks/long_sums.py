"""What a GEMM loses when all the terms of its sums have one sign, through Paddle, in each format.

The reference is the float64 product of the very values that the kernel reads, so quantization
plays no part. The output is float16, whose own rounding costs 0.02%. On zero-mean data each format
must meet its usual bound, or the exit status is 1.
"""

import sys

import numpy as np
import paddle

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.cli.measure.method import ERROR_BOUND
from paddle_qgemm.operators.tensors import to_numpy, to_paddle

from .harness.tables import table, table_row

ROWS, CHANNELS = 128, 256
LENGTHS = 1024, 4096, 16384


def error(
    format: str, promote: bool, whole: bool, k: int, positive_x: bool, positive_w: bool
) -> float:
    traits, rng = formats.get(format), np.random.default_rng(0)
    x, w = (rng.standard_normal((n, k), np.float32) for n in (ROWS, CHANNELS))
    x, w = abs(x) if positive_x else x, (abs(w) if positive_w else w) / np.float32(k**0.5)
    weight = pq.pack_weight(w, format, **({"prune": "magnitude"} if traits.sparse else {}))
    assert traits.x_granularity
    values, scales = pq.quantize(to_paddle(x), traits.x_granularity)
    options = {"promote": promote, "batch_invariant": whole, "out_dtype": "float16"}
    got = to_numpy(pq.matmul(values, scales, weight, **options))  # type: ignore[arg-type]
    steps = to_numpy(scales.contiguous()).astype(np.float64).reshape(ROWS, -1)
    read = to_numpy(values).astype(np.float64) * steps.repeat(k // steps.shape[1], axis=1)
    wanted = read @ weight.dequantize().T
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))


def print_table(whole: bool) -> list[str]:
    """Return the formats that are wrong on zero-mean data."""
    longest, wrong = max(LENGTHS), []
    columns = {
        f"Zero mean, K = {longest:,}": (longest, False, False),
        f"Positive inputs, K = {longest:,}": (longest, True, False),
        **{f"One sign, K = {k:,}": (k, True, True) for k in LENGTHS},
    }
    print(
        "\nK is summed whole, as in a large GEMM.\n" if whole else "\nK may be split among SMs.\n"
    )
    print(table(["Format", *columns], []))
    for format in formats.NAMES:
        traits = formats.get(format)
        for promote in (False, True) if traits.can_promote and traits.has_fast_sum else (False,):
            errors = [error(format, promote, whole, *case) for case in columns.values()]
            name = f"`{format}`" + (" with `promote`" if promote else "")
            print(table_row([name, *(f"{each:.2%}" for each in errors)]), flush=True)
            wrong += [] if errors[0] < ERROR_BOUND[format] else [name]
    return wrong


def main() -> None:
    print(f"The relative error of the output, on {paddle.get_device()}.")
    if wrong := print_table(whole=False) + print_table(whole=True):
        sys.exit(f"wrong on zero-mean data: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
