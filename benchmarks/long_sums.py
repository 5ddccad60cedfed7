"""What a GEMM loses when all the terms of its sums have one sign, through Paddle, in each format.

The reference is the float64 product of the very values that the kernel reads, so quantization
plays no part. The output is float16, whose own rounding costs 0.02%. One SM sums all of K, as in a
large GEMM. The exit status is 1 if a format's default loses more than 1%.
"""

import sys
from typing import Any

import ml_dtypes
import numpy as np
import paddle

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.operators.tensors import to_numpy, to_paddle

from .harness.tables import table, table_row

ROWS, CHANNELS = 128, 256
LENGTHS = 1024, 4096, 16384, 65536
MOST_ERROR = 0.01


def error(format: formats.Format, k: int, one_sign: bool, **options: Any) -> float:
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal((n, k), np.float32) for n in (ROWS, CHANNELS))
    x, w = (abs(x), abs(w)) if one_sign else (x, w)
    pruning = "magnitude" if format.sparse else None
    weight = pq.pack_weight(w / np.float32(k**0.5), format.name, prune=pruning)
    values, scales, steps = to_paddle(x.astype(ml_dtypes.bfloat16)), None, np.ones((ROWS, 1))
    if format.x_granularity:
        values, scales = pq.quantize(values, format.x_granularity)
        steps = to_numpy(scales).reshape(ROWS, -1)
    got = to_numpy(pq.matmul(values, scales, weight, out_dtype="float16", max_sms=1, **options))
    read = to_numpy(values).astype(np.float64) * steps.repeat(k // steps.shape[1], axis=1)
    wanted = read @ weight.dequantize().T
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))


def main() -> None:
    columns = {f"Zero mean, K = {LENGTHS[-2]:,}": (LENGTHS[-2], False)}
    columns |= {f"One sign, K = {k:,}": (k, True) for k in LENGTHS}
    print(f"The relative error of the output, on {paddle.get_device()}.\n")
    print(table(["Format", *columns], []))
    wrong = []
    for format in formats.ALL:
        for options in [{}, {"promote": False}] if format.has_fast_sum else [{}]:
            errors = [error(format, *case, **options) for case in columns.values()]
            name = f"`{format.name}`" + (", `promote=False`" if options else "")
            print(table_row([name, *(f"{each:.2%}" for each in errors)]), flush=True)
            if not options and not all(each < MOST_ERROR for each in errors):
                wrong.append(format.name)
    if wrong:
        sys.exit(f"more than {MOST_ERROR:.0%} off by default: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
