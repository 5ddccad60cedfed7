"""A layer of an FP8 format may multiply a few rows as they are, in one launch."""

from dataclasses import replace
from functools import partial
from operator import attrgetter

import numpy as np
import pytest

from build_support.c_interface import describe
from support import accuracy, variants
from support.c_interface import library, needs_kernels, sizes_of
from support.careless_reader import stale_reads
from support.numbers import BF16, FP32
from support.variants import few_rows_case, layer_of, run_each, unquantized_plans

pytestmark = [
    needs_kernels,
    pytest.mark.parametrize("family", variants.UNQUANTIZED_FAMILIES, ids=attrgetter("family")),
]


def run_every_plan(gpu, rng, case, warps=(1, 4, 7)):
    run_each(layer_of(gpu, rng, case), unquantized_plans(case, warps))


@pytest.mark.gpu
@pytest.mark.parametrize("k_blocks", [1, 5, 35])
def test_any_number_of_warps_is_exact(gpu, rng, family, k_blocks):
    for rows in 3, 13:
        run_every_plan(gpu, rng, few_rows_case(family, rows, k_blocks), range(1, 17))


@pytest.mark.gpu
def test_any_rows_and_channels_are_exact(gpu, rng, family):
    for rows, n in enumerate([1, 7, 8, 15, 16, 17, 31, 33, 47, 49, 64, 127, 128, 129, 257, 400], 1):
        run_every_plan(gpu, rng, few_rows_case(family, rows, 7, n=n))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 16])
def test_random_rows_are_rounded_only_as_a_result(gpu, rng, family, rows):
    case = replace(few_rows_case(family, rows, 9), exact=False)
    layer = layer_of(gpu, rng, case)
    for plan in unquantized_plans(case, (1, 4)):
        layer.enqueue(plan=plan)
        expected = layer.problem.evaluate(np.arange(rows), np.arange(case.n))
        accuracy.assert_close(layer.out.read(), expected, accuracy.PROMOTED, describe(plan))


@pytest.mark.gpu
def test_rows_of_any_size_keep_their_bits(gpu, rng, family):
    """bfloat16 goes far beyond the range of float16, to which FP8 widens most easily."""
    case = replace(few_rows_case(family, 3, 4), exact=False)
    layer, x = layer_of(gpu, rng, case), rng.integers(-99, 100, (case.rows, case.k))
    layer.args.weight.bias = None

    def result(factor, plan):
        layer.args.x = rows = gpu.upload((x * factor).astype(family.x_dtype))
        layer.enqueue(plan=plan)
        return layer.out.read().astype(FP32) / FP32.type(factor), rows

    for plan in unquantized_plans(case, [2]):
        for factor in (2.0**-90, 2.0**90) if family.x_dtype == BF16 else (4,):
            accuracy.assert_same_bits(result(factor, plan)[0], result(1, plan)[0], describe(plan))


@pytest.mark.gpu
def test_it_is_one_launch_and_the_next_never_starts_early(gpu, rng, family):
    case = few_rows_case(family, 5, 64)
    layer = layer_of(gpu, rng, case)
    for plan in unquantized_plans(case, [1]):
        enqueue = partial(layer.enqueue, plan=plan)
        assert len(gpu.grids(enqueue)) == 1
        assert not stale_reads(gpu, enqueue, layer.out), describe(plan)


@pytest.mark.host
def test_only_a_layer_that_allows_it_takes_them(family):
    case = few_rows_case(family, 16, 8)
    assert unquantized_plans(case, [2])
    assert not any(map(variants.is_unquantized, variants.names(case)))
    for other in {"batch_invariant": True}, {"sizes": (17,)}, {"k": 1000}:
        assert not unquantized_plans(replace(case, **other), [2]), other


@pytest.mark.host
def test_a_small_layer_takes_them_for_one_row(family):
    case = replace(family, sizes=(1,), n=2048, k=2048)
    [best, *_] = library().list_plans(sizes_of(case), 132, as_layer=True)
    assert variants.is_unquantized(best.variant.decode())
