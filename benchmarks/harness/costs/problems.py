"""Seeded random GEMMs, over the sizes that models have, on which the cost model is fitted."""

import dataclasses
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from build_support.c_interface import enumerator, structure

from ..cases import WITH_FAST_SUM, gemm_cases
from ..drawn import PUBLISHED_SEED, drawn_cases

GROUPINGS = "dense", "offsets", "dense", "masked", "dense", "offsets"  # each kind's, in turn
ROW_COUNTS = 6  # for each weight, since drawing one takes longer than timing it
SKEWED_SHARE = 0.3
FEWEST_WEIGHTS, MOST_WEIGHTS = 2e6, 1e9  # a small weight needs many copies to defeat the L2
MOST_FLOP = 6e11  # about 0.5 ms; longer GEMMs only repeat the same waves


@dataclasses.dataclass(frozen=True)
class Shape:
    """One weight, and the numbers of rows, over all its experts, that it is timed with."""

    format: str
    layout: str
    fast_sum: bool
    grouping: str
    skewed: bool
    experts: int
    n: int
    k: int
    rows: tuple[int, ...]


def kinds(formats: Sequence[str]) -> Iterator[tuple[str, str, bool]]:
    """Each has constants of its own: the format, the weights' layout, and the way of summing."""
    for format in formats:
        yield format, format, False
        if format in WITH_FAST_SUM:
            yield format, format, True
        if format == "block_fp8":  # it has the most variants
            yield format, format, False
        if format == "w4a8":
            yield format, "w4a8_sglang", False


def shapes(seed: int, formats: Sequence[str]) -> Iterator[Shape]:
    """Without end, and each kind in turn, but for the weights of the published cases."""
    rng = random.Random(seed)
    judged = [*gemm_cases(), *drawn_cases(PUBLISHED_SEED)]
    published = {(case.format, max(case.experts, 1), case.n, case.k) for case in judged}

    def between(low: float, high: float) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    rounds = itertools.product(GROUPINGS, kinds(formats))
    for grouping, (format, layout, fast_sum) in itertools.cycle(rounds):
        grouping = "spans" if layout == "w4a8_sglang" else grouping
        experts = n = k = 0
        while not FEWEST_WEIGHTS <= experts * n * k <= MOST_WEIGHTS:
            experts = 1 if grouping == "dense" else between(4, 256)
            n, k = 128 * between(4, 192), 128 * between(2, 128)
        most = min(MOST_FLOP / (2 * n * k), 8192 if experts == 1 else 1024 * experts, 65536)
        rows = {between(max(experts / 16, 1), most) for _ in range(ROW_COUNTS)}
        if grouping == "dense":  # for the kernels of up to 8 and up to 16 rows
            rows |= {between(1, 8), rng.randint(9, 16)}
        skewed = rng.random() < SKEWED_SHARE
        if (format, experts, n, k) not in published:
            yield Shape(
                format, layout, fast_sum, grouping, skewed, experts, n, k, tuple(sorted(rows))
            )


def sizes_of(shape: Shape, rows: int, expected_rows: int = 0) -> dict[str, Any]:
    """What a plan depends on, as it is kept in the JSON."""
    sizes = {"format": shape.layout, "grouping": shape.grouping, "experts": shape.experts}
    sizes |= {"rows": rows, "n": shape.n, "k": shape.k}
    return sizes | {"expected_rows": expected_rows, "fast_sum": shape.fast_sum}


def is_layer(sizes: dict[str, Any]) -> bool:
    """Most dense GEMMs are those of linear layers, so they are timed with their quantizer."""
    return bool(sizes["grouping"] == "dense")


def arguments(sizes: dict[str, Any]) -> Any:
    named = {name: enumerator(sizes[name]) for name in ("format", "grouping")}
    return structure("matmul_args", **sizes | named)


def plan_members(plan: Any) -> dict[str, Any]:
    return {
        "variant": plan.variant.decode(),
        "row_spacing": plan.row_spacing,
        "splits": plan.splits,
    }
