"""Every compiled GEMM kernel is exact under each plan that can be forced on it."""

from dataclasses import replace
from operator import attrgetter

import pytest

from build_support.c_interface import structure
from support import variants
from support.c_interface import Gemm, library, needs_kernels, sizes_of
from support.numbers import BF16, FP16, FP32
from support.problems import WEIGHT_ONLY, WITH_ZERO_POINTS, draw
from support.variants import EVERY_HEIGHT, LONGER_THAN_ANY_RING, ragged_case, run_each

pytestmark = needs_kernels


def families(*formats):
    chosen = [family for family in variants.FAMILIES if family.format in formats or not formats]
    return pytest.mark.parametrize("family", chosen, ids=attrgetter("family"))


SPLIT_CASES = [
    ("offsets", (19, 0, 261), LONGER_THAN_ANY_RING),
    ("dense", (150,), 2 * LONGER_THAN_ANY_RING),  # half of this K still goes round the ring
    ("masked", (45, 1), 8),  # the widest split leaves each CTA one block
]


def forced(plans_of, case, multiprocessors=132):
    return [p for name in variants.names(case) for p in plans_of(case, name, multiprocessors)]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("shape", SPLIT_CASES, ids=lambda shape: shape[0])
@families()
def test_each_kernel_is_exact_at_each_split(gpu, rng, family, shape):
    case = ragged_case(family, *shape)
    plans = forced(variants.at_each_split, case, gpu.multiprocessors)
    run_each(Gemm(gpu, draw(rng, case)), plans)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("grouping", ["offsets", "dense"])
@families()
def test_each_kernel_is_exact_at_each_tile_height(gpu, rng, family, grouping):
    case = ragged_case(family, grouping, EVERY_HEIGHT, 3)
    plans = forced(variants.at_each_spacing, case, gpu.multiprocessors)
    run_each(Gemm(gpu, draw(rng, case)), plans)


@pytest.mark.gpu
@pytest.mark.parametrize("k_blocks", [1, 2, 5, LONGER_THAN_ANY_RING])
@families()
def test_each_kernel_is_exact_over_many_tiles_of_one_cta(gpu, rng, family, k_blocks):
    case = ragged_case(family, "offsets", (261, 0, 1, 70), k_blocks)
    plans = [variants.plan(name, max_sms=sms) for name in variants.names(case) for sms in (1, 2)]
    run_each(Gemm(gpu, draw(rng, case)), plans)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 130, 545, 1111])
@families()
def test_each_kernel_covers_a_dense_gemm_in_bands_of_any_size(gpu, rng, family, rows):
    case = ragged_case(family, "dense", (rows,), 1, n=1416)
    plans = [variants.plan(name, gap, 1) for name in variants.names(case) for gap in (0, 32)]
    run_each(Gemm(gpu, draw(rng, case)), [each for each in plans if variants.allows(case, each)])


@pytest.mark.gpu
@pytest.mark.parametrize(("grouping", "sizes"), [("dense", (3,)), ("offsets", (700, 0, 90, 300))])
@families()
def test_a_gemm_keeps_to_its_limit_on_sms(gpu, rng, family, grouping, sizes):
    gemm = Gemm(gpu, draw(rng, ragged_case(family, grouping, sizes, 8, n=1544)))
    for most in (1, 7, 64, gpu.multiprocessors - 1):
        plan = structure("plan", max_sms=most)
        gemm.run_and_check(plan)
        [(ctas, _)] = gpu.grids(lambda stream, plan=plan: gemm.enqueue(plan, stream))
        assert 0 < ctas <= most
    unlimited = structure("plan", max_sms=10_000)
    assert gpu.grids(lambda stream: gemm.enqueue(unlimited, stream)) == gpu.grids(
        lambda stream: gemm.enqueue(None, stream)
    )


@pytest.mark.gpu
@pytest.mark.slow
def test_the_kernel_for_a_very_long_k_is_exact(gpu, rng):
    case = variants.VERY_LONG
    each = variants.at_each_split, variants.at_each_spacing
    plans = [plan for plans_of in each for plan in forced(plans_of, case, gpu.multiprocessors)]
    plans += [variants.plan(name, max_sms=1) for name in variants.names(case)]
    run_each(Gemm(gpu, draw(rng, case)), plans)


@pytest.mark.gpu
@families(*WITH_ZERO_POINTS)
@pytest.mark.parametrize("scale_dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "random"])
def test_each_kernel_takes_scales_of_each_dtype(gpu, rng, family, scale_dtype, exact):
    options = {"scale_dtype": scale_dtype, "exact": exact}
    case = ragged_case(family, "offsets", (5, 210), LONGER_THAN_ANY_RING, **options)
    plans = [variants.plan(name, 0, splits) for name in variants.names(case) for splits in (1, 3)]
    run_each(Gemm(gpu, draw(rng, case)), [each for each in plans if variants.allows(case, each)])


@pytest.mark.gpu
@families(*WEIGHT_ONLY)
@pytest.mark.parametrize("k", [1, 7, 9, 63, 65, 129, 200])
def test_each_kernel_ends_16_bit_rows_anywhere_and_scales_them(gpu, rng, family, k):
    """A block of K is two lines of such a row, and the second may be all padding."""
    case = replace(family, grouping="masked", n=264, k=k, x_scale="token", dtype=FP16)
    run_each(Gemm(gpu, draw(rng, case)), [variants.plan(name) for name in variants.names(case)])


@pytest.mark.host
@families()
def test_the_forced_plans_cover_all_that_the_cost_model_weighs(rng, family):
    plans = [
        plan
        for shape in SPLIT_CASES
        for plan in forced(variants.at_each_split, ragged_case(family, *shape))
    ]
    if family.format == variants.VERY_LONG.format:
        plans += forced(variants.at_each_split, variants.VERY_LONG)
    weighed = set()
    for experts, rows, n, k in (2 ** rng.uniform(0, [6, 12, 8, 11], (500, 4))).astype(int).tolist():
        case = ragged_case(family, "offsets", (rows,) * experts, k, n=128 * n)
        weighed |= {(p.variant, p.splits) for p in library().list_plans(sizes_of(case), 132)}
    assert any(splits > 1 for _, splits in weighed)
    assert weighed <= {(plan.variant, plan.splits) for plan in plans}
