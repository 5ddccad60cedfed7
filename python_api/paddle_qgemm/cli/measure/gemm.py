"""Measures `matmul` as a Paddle user calls it, by the method of benchmarks.gemms."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...formats.tiling import Shape
from ...operators.weight import PackedWeight
from . import method, timing
from .operands import RandomGemm, RandomWeight


def measure(format: str, shape: Shape, row_counts: Sequence[int]) -> Iterator[dict[str, Any]]:
    """Gives a checked result for each mean number of rows an expert. Routing is uniform."""
    rng = np.random.default_rng(0)
    weight = RandomWeight(format, shape, rng)
    experts, on_gpu = len(weight.factors), timing.on_gpu()
    uploaded: list[PackedWeight] = []
    for rows in row_counts:
        gemm = RandomGemm(weight, rng.multinomial(rows * experts, [1 / experts] * experts), rng)
        copies = method.rotation(gemm.weight_bytes) if on_gpu else 1
        uploaded += [weight.upload() for _ in range(len(uploaded), copies)]
        calls = [gemm.bound_to(packed) for packed in uploaded[:copies]]
        error = gemm.check(calls[0]())
        [us] = timing.median_us(calls)
        yield {
            "format": format,
            "shape": list(shape),
            "rows": rows,
            "us": us,
            "share_of_limit": gemm.limit_us / us if on_gpu else None,
            "host_us": timing.host_us(functools.partial(gemm, uploaded[0])) if on_gpu else None,
            "error": error,
        }
