"""qgemm_moe gives the right result under every plan that it allows."""

from operator import attrgetter

import numpy as np
import pytest

from build_support.c_interface import describe, enumerator, members
from support import variants
from support.accuracy import assert_same_bits
from support.c_blocks import GATED, UNFUSED, Block, BlockCase
from support.c_interface import library, needs_kernels
from support.driver import NoGpu
from support.numbers import BF16, FP16, FP32
from support.problems import FORMATS, SGLANG, WITH_ZERO_POINTS
from support.variants import EVERY_HEIGHT, SPACINGS, SPLITS, run_each

pytestmark = needs_kernels
every_format = pytest.mark.parametrize("format", [*FORMATS, SGLANG])
every_family = pytest.mark.parametrize("family", variants.FAMILIES, ids=attrgetter("family"))

ALWAYS = enumerator("always")
GEMM_SHARED_BYTES = 48 << 10  # only a GEMM asks for more

SIZES = {
    "one token": {"tokens": 1, "top_k": 8, "experts": 9},
    "few": {"tokens": 3},
    "some": {"tokens": 37, "top_k": 3},
    "many": {"tokens": 600, "experts": 3},
    "masked": {"masked": True, "tokens": 70},
}
# A round limit would put many clamped values on ties between FP8 codes.
OPTIONS = [
    {},
    {"hidden": 200, "inner": 136, "bias": FP32, "foreign": True},
    {"hidden": 131, "inner": 77, "x": FP16, "dtype": FP16},
    {"hidden": 131, "inner": 128, "x": FP32, "foreign": True, "id_dtype": np.int64},
    {"activation": "swiglu_oai", "limit": 1.3, "bias": BF16, "weights_dtype": BF16},
    {"activation": "geglu_tanh", "bias": FP16, "dtype": FP16, "weights_dtype": FP16},
    {"limit": 1.3, "x": "token", "foreign": True},
    {"x": "block", "hidden": 2312, "inner": 128},
    {"x": "token", "hidden": 131, "inner": 128},
    {"batch_invariant": True, "inner": 384},
    {"misalign": 1, "inner": 128},
    {"x": FP16, "inner": 128},
]
MIXED = [
    ("block_fp8", "w4a8"),
    ("sparse_fp8", "block_fp8"),
    ("w4a8", "fp8"),
    ("fp8", "block_fp8"),
    ("block_fp8", "fp8"),
    ("w4a16", "fp8"),
    ("nvfp4", "block_fp8"),
    ("mxfp4", "w4a16_g32"),
    ("block_fp8", "w8a16"),
    ("w4a16_g64", "nvfp4"),
]
# The sizes at which each kernel is forced, and the spacings and splits that are tried there.
FORCED = {
    "splits": ({"experts": 3, "hidden": 1160, "inner": 1024, "bias": FP32}, (0,), SPLITS),
    "few, with a deep ring": ({"tokens": 5, "hidden": 2312, "inner": 384}, (0, 16), (1,)),
    "many tiles for a CTA": ({"tokens": 200, "experts": 3, "inner": 384, "max_sms": 2}, (0,), (1,)),
    "heights": (
        {"tokens": 1200, "experts": len(EVERY_HEIGHT), "sizes": EVERY_HEIGHT, "inner": 384},
        SPACINGS[::-3],
        (1,),
    ),
}


def forced_block(gpu, rng, family, name):
    sizes, spacings, splits = FORCED[name]
    block = Block(gpu, rng, variants.block_case(family, **sizes))
    return block, variants.in_block(block, spacings, splits)


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_each_combination_of_choices(gpu, rng, format, size, options):
    block = Block(gpu, rng, BlockCase(format, **SIZES[size], **options))
    run_each(block, block.plans())


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize(("tokens", "top_k"), [(13, 5), (29, 7), (32, 8)])
def test_going_by_slot_finds_the_held_slots_among_many(gpu, rng, format, foreign, tokens, top_k):
    slots = tokens * top_k
    if slots > gpu.multiprocessors * 2:
        pytest.skip("the GPU cannot hold a CTA for each slot")
    for sizes, id_dtype in (
        ((1, 0, 0), np.int32),
        ((3, 0, 9), np.int64),
        ((slots - 9, 4, 5), np.int32),
    ):
        routing = {"tokens": tokens, "top_k": top_k, "sizes": sizes, "id_dtype": id_dtype}
        block = Block(gpu, rng, BlockCase(format, experts=3, foreign=foreign, **routing))
        block.run_and_check(block.complete_plan(by_slot=ALWAYS))


@pytest.mark.gpu
@pytest.mark.parametrize("size", ["few", "many", "masked"])
@pytest.mark.parametrize("formats", MIXED, ids="-".join)
def test_the_projections_may_differ_in_format(gpu, rng, formats, size):
    for x in (BF16, FP16):
        block = Block(gpu, rng, BlockCase(*formats, **SIZES[size], x=x))
        run_each(block, block.plans())


@pytest.mark.gpu
@pytest.mark.parametrize("format", WITH_ZERO_POINTS)
@pytest.mark.parametrize("scale_dtype", [FP16, FP32], ids=str)
@pytest.mark.parametrize("x", [BF16, FP16], ids=str)
def test_scales_beside_zero_points_may_have_any_dtype(gpu, rng, format, scale_dtype, x):
    for size in ("few", "some"):
        block = Block(gpu, rng, BlockCase(format, **SIZES[size], x=x, scale_dtype=scale_dtype))
        run_each(block, block.plans())


@pytest.mark.gpu
@pytest.mark.slow
@every_family
@pytest.mark.parametrize("name", FORCED)
def test_each_kernel_in_each_place_of_a_block(gpu, rng, family, name):
    run_each(*forced_block(gpu, rng, family, name))


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("size", SIZES)
def test_the_default_is_its_completed_plan_and_every_plan_repeats(gpu, rng, format, size):
    block = Block(
        gpu, rng, BlockCase(format, **SIZES[size], dtype=BF16 if size == "masked" else FP32)
    )
    assert_same_bits(block.run_and_check(), block.run_and_check(block.complete_plan()))
    for plan in block.plans():
        assert_same_bits(block.run_and_check(plan), block.run_and_check(plan), describe(plan))


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("size", ["few", "many", "masked"])
@pytest.mark.parametrize("most", [1, 7])
def test_a_blocks_gemms_keep_to_its_limit_on_sms(gpu, rng, format, size, most):
    block = Block(gpu, rng, BlockCase(format, **SIZES[size], hidden=1160, max_sms=most))
    run_each(block, block.plans())
    for plan in (None, *block.plans()):
        grids = gpu.grids(lambda stream, plan=plan: block.enqueue(plan, stream))
        gemms = [ctas for ctas, shared_bytes in grids if shared_bytes > GEMM_SHARED_BYTES]
        assert len(gemms) >= 2 and max(gemms) <= most


@pytest.mark.host
def test_every_kernel_is_forced_in_a_gemm_or_in_a_block(rng):
    alone = {name for family in variants.FAMILIES for name in variants.names_in(family)}
    alone |= set(variants.names(variants.VERY_LONG))
    for family in variants.FEW_ROWS_FAMILIES:
        alone |= set(variants.names(variants.few_rows_case(family, 3, 5)))
    for family in variants.UNQUANTIZED_FAMILIES:
        plans = variants.unquantized_plans(variants.few_rows_case(family, 3, 5), [2])
        alone |= {plan.variant.decode() for plan in plans}
    in_blocks = {
        getattr(plan, gemm).variant.decode()
        for family in variants.FAMILIES
        for name in FORCED
        for plan in forced_block(NoGpu(), rng, family, name)[1]
        for gemm in members("moe_plan", "qgemm_plan")
    }
    assert in_blocks - alone  # the fused ones
    assert alone | in_blocks == set(library().variant_names)


@pytest.mark.host
@pytest.mark.parametrize("format", FORMATS)
def test_the_sizes_reach_every_choice(rng, format):
    blocks = (Block(NoGpu(), rng, BlockCase(format, **size)) for size in SIZES.values())
    plans = [plan for block in blocks for plan in block.plans()]
    for choice in members("moe_plan", "qgemm_choice"):
        assert {getattr(plan, choice) for plan in plans} == {ALWAYS, enumerator("never")}, choice


@pytest.mark.host
def test_the_check_tells_one_wrong_slot_and_one_rounding_from_another(rng):
    block = Block(NoGpu(), rng, BlockCase("fp8", **SIZES["many"]))
    right = block.expected(GATED).astype(BF16)
    block.check(right, GATED)
    with pytest.raises(AssertionError, match="relative error"):
        block.check(right, UNFUSED)
    right[77] *= 1.05
    with pytest.raises(AssertionError, match=r"1 wrong rows \[77\]"):
        block.check(right, GATED)
