"""Launches every kernel through the C interface. Arguments: the tool, a share, of how many."""

import itertools
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np

from build_support import for_racecheck
from build_support.c_interface import describe, members
from paddle_qgemm import formats
from support import c_interface, c_packing, reference, variants
from support.accuracy import assert_same_bits
from support.c_blocks import Block, BlockCase
from support.c_interface import Gemm, library
from support.c_linear import Linear
from support.c_steps import GRANULARITIES, SavedSteps, quantize_args
from support.driver import Gpu
from support.numbers import BF16, FP16, FP32
from support.problems import FORMATS, GROUPINGS, SGLANG, WEIGHT_ONLY, WITH_ZERO_POINTS, Case, draw

BLOCKS = [
    {"experts": 3, "hidden": 136, "inner": 128, "foreign": True, "bias": BF16},
    {"experts": 2, "hidden": 136, "inner": 128, "tokens": 37, "x": "block"},
    {"experts": 3, "hidden": 131, "inner": 77, "tokens": 2, "id_dtype": np.int64},
    {"experts": 2, "hidden": 136, "inner": 128, "tokens": 67, "sizes": (2, 3), "foreign": True},
    {"experts": 3, "hidden": 136, "inner": 128, "tokens": 19, "masked": True, "x": "token"},
]


def call(name, args):
    library().call(name, args, None)


def gemm(gpu, rng, case, bad_groups=None):
    problem = draw(rng, case)
    if bad_groups:
        problem.groups = np.array(bad_groups, np.int32)
        Gemm(gpu, problem).enqueue()
    else:
        Gemm(gpu, problem).run_and_check()


def kernel(gpu, rng, case, name):
    """Unsplit, at its widest split and in one CTA."""
    plans = variants.at_each_split(case, name, gpu.multiprocessors)
    unsplit = [plan for plan in plans if plan.splits == 1]
    variants.run_each(
        Gemm(gpu, draw(rng, case)), [unsplit[-1], plans[-1], variants.plan(name, max_sms=1)]
    )


def few_rows(gpu, rng, family):
    """With ragged channels, and K blocks that go round a warp's stages."""
    for rows in 3, 9:
        case = replace(variants.few_rows_case(family, rows, 11, n=41), spare=0)
        variants.run_each(Gemm(gpu, draw(rng, case)), variants.few_rows_plans(case, (2, 11)))


def unquantized(gpu, rng, family):
    for rows in 3, 9:
        case = variants.few_rows_case(family, rows, 11, n=41)
        plans = variants.unquantized_plans(case, (2, 11))
        variants.run_each(variants.layer_of(gpu, rng, case), plans)


def scale_columns(gpu, rng):
    problem = Gemm(gpu, draw(rng, variants.WORTH_SCRATCH))
    problem.run_and_check(problem.plan_with_scratch())


def block(gpu, rng, case):
    """Under each combination of choices."""
    problem = Block(gpu, rng, case)
    variants.run_each(problem, problem.plans())


def kernels_of_blocks(gpu, rng, family):
    """Each kernel that a plain GEMM cannot be forced to, unsplit and split."""
    case = variants.block_case(family, experts=2, hidden=264, inner=256)
    problem, plans, plain = Block(gpu, rng, case), {}, variants.names_in(family)
    for plan in variants.in_block(problem, splits=(1, 2)):
        for each in (getattr(plan, gemm) for gemm in members("moe_plan", "qgemm_plan")):
            if each.variant.decode() not in plain:
                plans.setdefault((each.variant, each.splits > 1), plan)
    for plan in {describe(plan): plan for plan in plans.values()}.values():
        problem.run_and_check(plan)


def linear(gpu, rng, **options):
    Linear(gpu, rng, **options).run_and_check()


def quantize(gpu, rng, granularity, dtype, k, counts):
    x = rng.standard_normal((2, 3, k)).astype(dtype)
    args, codes, _ = quantize_args(gpu, x, granularity, 3, k, k, counts)
    call("quantize", args)
    used = np.arange(3) < np.array(counts or [3, 3])[:, None]
    static = np.ones(1, FP32) if granularity == "static_tensor" else None
    expected, _ = reference.quantize(x[used], granularity.split("_")[1], scale=static)
    assert_same_bits(codes.read()[used], expected)


def saved_steps(gpu, rng, granularity, dtype, k, id_dtype):
    steps = SavedSteps(gpu, rng, granularity, dtype, k, id_dtype)
    steps.dispatch(), steps.swiglu(), steps.combine()
    assert sorted(steps.rows.read()[steps.held]) == list(range(steps.held.sum()))
    slots = steps.held.reshape(-1, steps.TOP_K).sum(axis=1, keepdims=True)
    assert (steps.out.read().astype(FP32) == slots).all()


def packing(gpu, rng, format, shape, dtype, transposed):
    weight = rng.standard_normal(shape).astype(dtype)
    c_packing.run_and_check(gpu, weight, format, transposed=transposed, prune=True)
    if formats.get(format).sparse:
        mask = np.broadcast_to(np.arange(shape[-1]) % 2 == 0, shape)
        c_packing.run_and_check(gpu, weight, format, transposed=transposed, mask=mask)


def steps(tool):
    """Every GEMM kernel; the block's paths; the edges of every buffer; then the small kernels."""
    rows = 45 if tool == "racecheck" else 261  # racecheck records every access, which is slow
    k_blocks = variants.LONGER_THAN_ANY_RING
    cases = [
        variants.ragged_case(family, "offsets", (rows,), k_blocks, n=136, spare=0)
        for family in variants.FAMILIES
    ]
    cases.append(replace(variants.VERY_LONG, sizes=(9,), n=72, spare=0))
    first_cases = {name: case for case in reversed(cases) for name in variants.names(case)}
    for name, case in first_cases.items():
        yield partial(kernel, case=case, name=name)

    for family in variants.FEW_ROWS_FAMILIES:
        yield partial(few_rows, family=family)
    for family in variants.UNQUANTIZED_FAMILIES:
        yield partial(unquantized, family=family)
    for family in variants.FAMILIES:
        yield partial(kernels_of_blocks, family=family)
    for format, options in itertools.product((*FORMATS, SGLANG), BLOCKS):
        yield partial(block, case=BlockCase(format, **options))

    for format in FORMATS:
        # Rows are the skeleton's business, so the weight-only formats share them out.
        edges = list(itertools.product(GROUPINGS, (1, 17, 129, 257)))
        if format in WEIGHT_ONLY:
            edges = edges[WEIGHT_ONLY.index(format) % 3 :: 3]
        for grouping, rows in edges:
            n = 72 if rows == 17 or grouping == "dense" else 131
            case = Case(format, grouping, (0, rows), n, k=133, spare=0, bias="expert")
            yield partial(gemm, case=case)
        for grouping, groups in [("offsets", [-9, 99, 5, 1 << 30]), ("masked", [-9, 21, 1 << 30])]:
            yield partial(gemm, case=Case(format, grouping, (20,) * 3, spare=0), bad_groups=groups)

    for format, dtype in itertools.product(WITH_ZERO_POINTS, (FP16, FP32)):
        yield partial(gemm, case=Case(format, n=131, k=133, scale_dtype=dtype))
    for format in FORMATS:
        for dtype, k, misalign in (BF16, 136, 0), (FP16, 136, 1), (FP32, 77, 0):
            yield partial(linear, format=format, n=131, k=k, dtype=dtype, misalign=misalign)

    for granularity, dtype in itertools.product(GRANULARITIES, (BF16, FP16, FP32)):
        for k, counts in [(272, None), (77, None), (40_000, [-1, 9]), (1077, [2, 3])]:
            yield partial(quantize, granularity=granularity, dtype=dtype, k=k, counts=counts)
    for granularity, dtype in itertools.product(GRANULARITIES[2:], (BF16, FP16, FP32)):
        for k, id_dtype in [(272, np.int32), (77, np.int64)]:
            yield partial(saved_steps, granularity=granularity, dtype=dtype, k=k, id_dtype=id_dtype)

    for format, dtype in itertools.product(formats.NAMES, (BF16, FP16, FP32)):
        for shape, transposed in [((2, 131, 133), False), ((1, 7, 257), True)]:
            yield partial(packing, format=format, shape=shape, dtype=dtype, transposed=transposed)

    if tool != "racecheck":
        yield partial(scale_columns)

    for format in FORMATS:  # several tiles for a CTA
        yield partial(gemm, case=Case(format, "offsets", (17,) * 300, n=64, k=16, spare=0))


def main():
    tool, share, shares = sys.argv[1], *map(int, sys.argv[2:])
    if tool == "racecheck":
        c_interface.KERNEL_LIBRARY = for_racecheck.LIBRARY
    start = time.monotonic()
    gpu = Gpu(guard=0)  # the tools see an overrun only past the end of an allocation
    for index, step in list(enumerate(steps(tool)))[share::shares]:
        print(f"{time.monotonic() - start:5.1f} s", step.func.__name__, step.keywords, flush=True)
        step(gpu, np.random.default_rng(index))
        gpu.synchronize()


if __name__ == "__main__":
    main()
