"""Cases drawn from a seed, to judge the kernels on shapes that they were not tuned for."""

import itertools
import math
import random

from paddle_qgemm.cli.measure import method

from .cases import FORMATS, MOST_DECODE_ROWS, GemmCase

PUBLISHED_SEED = 1  # the cost model is fitted on another
DENSE_CASES, MOE_CASES = 4, 2  # for each format, in decode and again in prefill

SIDES = 256, 16384  # of N and K, which the peers want in multiples of 128
EXPERTS = 4, 256
REGIMES = (1, MOST_DECODE_ROWS), (MOST_DECODE_ROWS + 1, 8192)  # rows for each weight

# These bound a case's time and memory. A small matrix needs many copies to defeat the L2.
SMALLEST_MATRIX, MOST_WEIGHTS = 2**20, 5e8
MOST_ROWS, MOST_FLOP = 65536, 1e12
MOST_ACTIVATION_BYTES = 3e9  # of one contender, over all its copies


def is_affordable(case: GemmCase) -> bool:
    experts = max(case.experts, 1)
    rows, weights = experts * case.rows, experts * case.n * case.k
    if case.n * case.k < SMALLEST_MATRIX or weights > MOST_WEIGHTS:
        return False
    # A masked peer gives every expert as much room as the most popular one needs.
    room = rows / sum(1 / rank for rank in range(1, experts + 1)) + 128
    copies = method.copies_to_defeat_l2(method.weight_bytes(case.format, 1, 1, weights))
    held = copies * method.activation_bytes(round(experts * room), case.n, case.k)
    flop = 2 * case.rows * weights
    return rows <= MOST_ROWS and flop <= MOST_FLOP and held <= MOST_ACTIVATION_BYTES


def draw(rng: random.Random, format: str, moe: bool, rows: tuple[float, float]) -> GemmCase:
    def between(low: float, high: float) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    while True:
        experts = round(between(*EXPERTS)) if moe else 0
        n, k = (128 * round(between(*SIDES) / 128) for _ in range(2))
        case = GemmCase(format, experts, round(between(*rows)), n, k, drawn=True)
        if is_affordable(case):
            return case


def drawn_cases(seed: int) -> list[GemmCase]:
    """Each regime's rows are cut into equal parts on a log scale, and each part gets one case."""
    cases = []
    for format in FORMATS:
        rng = random.Random(f"{seed} {format}")  # a new format leaves the others' cases alone
        for moe, (low, high) in itertools.product((False, True), REGIMES):
            count = MOE_CASES if moe else DENSE_CASES
            edges = [low * (high / low) ** (part / count) for part in range(count + 1)]
            cases += [draw(rng, format, moe, rows) for rows in itertools.pairwise(edges)]
    return cases
