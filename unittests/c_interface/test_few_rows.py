"""The kernels for few rows are right with any number of warps, alone and in a linear layer."""

from dataclasses import replace
from functools import partial
from operator import attrgetter

import pytest

from build_support.c_interface import describe
from support import variants
from support.c_interface import Gemm, library, needs_kernels, sizes_of
from support.c_linear import Linear
from support.careless_reader import stale_reads
from support.long_sums import draw_long_sum
from support.numbers import BF16, FP16, FP32
from support.problems import WITH_ZERO_POINTS, X_SCALES, draw
from support.variants import FEW_ROWS_FAMILIES, few_rows_case, few_rows_plans, run_each

pytestmark = needs_kernels
every_family = pytest.mark.parametrize("family", FEW_ROWS_FAMILIES, ids=attrgetter("family"))


def run_every_plan(gpu, rng, case, warps=(1, 4, 7)):
    run_each(Gemm(gpu, draw(rng, case)), few_rows_plans(case, warps))


@pytest.mark.gpu
@every_family
@pytest.mark.parametrize("k_blocks", [1, 5, 35])
def test_any_number_of_warps_is_exact(gpu, rng, family, k_blocks):
    for rows in 3, 13:
        run_every_plan(gpu, rng, few_rows_case(family, rows, k_blocks), range(1, 17))


@pytest.mark.gpu
@every_family
def test_any_rows_and_channels_are_exact(gpu, rng, family):
    for rows, n in enumerate([1, 7, 8, 15, 16, 17, 31, 33, 47, 49, 64, 127, 128, 129, 257, 400], 1):
        run_every_plan(gpu, rng, few_rows_case(family, rows, 7, n=n))


@pytest.mark.gpu
@every_family
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "random"])
def test_each_kind_of_scale_bias_and_output(gpu, rng, family, exact):
    kinds = [{"x_scale": kind} for kind in X_SCALES[family.format]]
    kinds += [{"bias": None, "dtype": FP16}, {"bias_dtype": BF16}, {"bias_dtype": FP16}]
    if family.format in WITH_ZERO_POINTS:
        kinds += [{"scale_dtype": dtype} for dtype in (BF16, FP16, FP32)]
    for rows, kind in ((rows, kind) for rows in (8, 16) for kind in kinds):
        run_every_plan(gpu, rng, replace(few_rows_case(family, rows, 9), exact=exact, **kind))


@pytest.mark.gpu
@every_family
def test_terms_of_one_sign_lose_at_most_a_percent(gpu, rng, family):
    case = replace(family, sizes=(5,), n=24, k=2**17)
    run_each(Gemm(gpu, draw_long_sum(rng, case)), few_rows_plans(case, [1]))


@pytest.mark.gpu
@every_family
def test_the_next_kernel_never_starts_early(gpu, rng, family):
    case = few_rows_case(family, 5, 64)
    gemm = Gemm(gpu, draw(rng, case))
    for plan in few_rows_plans(case, [1]):
        assert not stale_reads(gpu, partial(gemm.enqueue, plan), gemm.out), describe(plan)


@pytest.mark.gpu
@every_family
@pytest.mark.parametrize("rows", [1, 7, 16])
def test_a_linear_layer_is_exact_with_x_as_it_comes(gpu, rng, family, rows):
    for dtype, misalign in (family.x_dtype, 0), (family.x_dtype, 1), (FP32, 0):
        layer = Linear(gpu, rng, family.format, rows, 1032, 2048, dtype, misalign)
        layer.run_and_check()
        assert not stale_reads(gpu, layer.enqueue, layer.out)


@pytest.mark.host
@every_family
def test_they_take_only_what_they_can_keep_their_promises_on(family):
    def taken(case, **wish):
        names = filter(variants.is_for_few_rows, library().variant_names)
        return any(variants.allows(case, variants.plan(name, **wish)) for name in names)

    case = few_rows_case(family, 16, 8)
    assert taken(case) and not taken(case, max_sms=7)
    for other in {"batch_invariant": True}, {"sizes": (17,)}, {"k": 1000}, {"grouping": "offsets"}:
        assert not taken(replace(case, **other)), other


@pytest.mark.host
@every_family
def test_a_small_layer_takes_them_for_one_row(family):
    case = replace(family, sizes=(1,), n=4096, k=2048)
    assert variants.is_for_few_rows(library().list_plans(sizes_of(case), 132)[0].variant.decode())
