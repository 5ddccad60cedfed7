"""The yardstick's constants: what the hardware allows, what a result must meet, what is timed."""

from ... import formats

ROUNDS = 7  # a time is the median of so many measurements

# Measured on an H100 80GB HBM3: reading 2 GB, and a bare wgmma main loop with its loads.
BYTES_PER_US = 3.13e6
_DENSE_FLOP_PER_US, _SPARSE_FLOP_PER_US = 1620e6, 2600e6

# The relative norm of the error that a bf16 result may have.
# Weight-only integers are themselves rounded to the activations' dtype.
ERROR_BOUND = {
    format.name: 0.004 if format.has_fast_sum else 0.003 if format.zero_points else 0.002
    for format in formats.ALL
}


def weight_bytes(format: str, experts_with_rows: int, n: int, k: int) -> float:
    return experts_with_rows * n * k * formats.get(format).bytes_per_weight


def activation_bytes(rows: int, n: int, k: int) -> int:
    return rows * (k + 2 * n)


def limit_us(format: str, moved_bytes: float, flop: float) -> float:
    """The least time that a GEMM can take: its bytes' or its arithmetic's, whichever is longer."""
    flop_per_us = _SPARSE_FLOP_PER_US if formats.get(format).sparse else _DENSE_FLOP_PER_US
    if formats.get(format).weight_only:
        flop_per_us /= 2  # a 16-bit wgmma covers half as much of K
    return max(moved_bytes / BYTES_PER_US, flop / flop_per_us)


def copies_to_defeat_l2(read_bytes: float) -> int:
    """How many copies of the weights the calls rotate over, so that none is still in the cache."""
    return int(160e6 // read_bytes) + 1


def rotation(read_bytes: float) -> int:
    """The same, for `bench`, which takes any size: a weight under 0.6 MB stays partly in the L2."""
    return min(copies_to_defeat_l2(read_bytes), 256)


def laps_per_graph(copies: int) -> int:
    """How often a graph goes round the copies: eight calls or more hide the cost of its launch."""
    return -(-8 // copies)
