"""Every compiled kernel runs, with K split in every way that the cost model may split it."""

import numpy as np
import pytest

from paddle_qgemm.operators.native import KERNEL_LIBRARY
from support import variants
from support.calls import run_and_check
from support.problems import GROUPINGS, SGLANG, Case, draw

pytestmark = pytest.mark.skipif(not KERNEL_LIBRARY.exists(), reason="built without nvcc")
every_family = pytest.mark.parametrize(("format", "promote"), variants.FAMILIES)


@pytest.mark.gpu
@pytest.mark.slow
@every_family
def test_each_kernel_is_exact(rng, format, promote):
    cases = {
        case: kernel
        for least_k in (1, variants.LONGER_THAN_ANY_RING)
        for kernel, case in variants.cheapest_cases(format, promote, least_k).items()
    }
    failures = []
    for case, kernel in cases.items():
        try:
            run_and_check(draw(rng, case))
        except AssertionError as failure:
            failures.append(f"{kernel}: {failure}")
    assert not failures, "\n".join(failures)


@pytest.mark.gpu
@pytest.mark.slow
@every_family
def test_each_kernel_is_exact_at_each_tile_height(rng, format, promote):
    for case in variants.ragged_cases(format, promote).values():
        run_and_check(draw(rng, case))


@pytest.mark.host
def test_the_ragged_cases_reach_every_kernel():
    reached = {name for family in variants.FAMILIES for name in variants.ragged_cases(*family)}
    assert reached == set(variants.names())


@pytest.mark.host
def test_the_cases_reach_every_kernel_unsplit():
    reached = {
        choice for family in variants.FAMILIES for choice in variants.cheapest_cases(*family)
    }
    assert {name for name, splits in reached if splits == 1} == set(variants.names())


@pytest.mark.host
@every_family
def test_the_cases_split_every_kernel_that_other_shapes_split(rng, format, promote):
    def split_kernels(choices):
        return {name for name, splits in choices if splits > 1}

    def random_case():
        experts, rows, n, k = np.exp2(rng.uniform(0, [6, 12, 8, 8])).astype(int).tolist()
        grouping = "offsets" if format == SGLANG else rng.choice(GROUPINGS)
        return Case(format, grouping, (rows,) * experts, 128 * n, 128 * k, 0, promote=promote)

    met = split_kernels(variants.choice(random_case()) for _ in range(3000))
    assert met and met <= split_kernels(variants.cheapest_cases(format, promote))
