"""No call lets the kernel after it start before the output is stored, even one that never waits."""

from dataclasses import replace
from functools import partial
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest

from build_support.c_interface import describe, structure
from paddle_qgemm import formats
from support import c_packing, careless_reader, variants
from support.c_blocks import Block, BlockCase
from support.c_interface import Gemm, library, needs_kernels
from support.c_linear import Linear
from support.c_steps import GRANULARITIES, SavedSteps, quantize_args
from support.careless_reader import ROUNDS, stale_reads
from support.numbers import BF16, FP16, FP32
from support.problems import FORMATS, GROUPINGS, Case, draw

pytestmark = [pytest.mark.gpu, needs_kernels]
every_format = pytest.mark.parametrize("format", FORMATS)

# Few tiles leave SMs free for the reader, and a long K keeps the others busy meanwhile.
SLOW = {"sizes": (19, 5), "n": 136, "k": 4096}


def assert_never_stale(gpu, calls):
    """`calls` has a name, a function of a stream and an output for each."""
    __tracebackhide__ = True
    counts = {name: stale_reads(gpu, enqueue, out) for name, enqueue, out in calls}
    stale = {name: count for name, count in counts.items() if count}
    assert counts and not stale, f"stale reads in {ROUNDS} rounds: {stale}"


def under_each(problem, plans):
    return [(describe(plan), partial(problem.enqueue, plan), problem.out) for plan in plans]


def test_the_reader_catches_a_kernel_that_releases_it_early(gpu):
    out = gpu.blank(1024, np.uint32)
    early = partial(careless_reader.fill, array=out, word=7, wait=5 * careless_reader.LONG_WAIT)
    assert stale_reads(gpu, early, out) > ROUNDS // 2


@every_format
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_after_a_gemm(gpu, rng, format, grouping):
    gemm = Gemm(gpu, draw(rng, Case(format, grouping, **SLOW)))
    assert_never_stale(gpu, [("matmul", partial(gemm.enqueue, None), gemm.out)])
    gemm.problem.check(gemm.out.read())


@pytest.mark.parametrize("family", variants.FAMILIES, ids=attrgetter("family"))
def test_after_each_kernel_of_a_gemm(gpu, rng, family):
    case = replace(family, grouping="offsets", **SLOW)
    plans = [variants.plan(name, 0, splits) for name in variants.names(case) for splits in (1, 2)]
    plans = [plan for plan in plans if variants.allows(case, plan, gpu.multiprocessors)]
    assert_never_stale(gpu, under_each(Gemm(gpu, draw(rng, case)), plans))


@every_format
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_after_a_linear_layer(gpu, rng, format, dtype):
    layers = {
        (rows, misalign): Linear(gpu, rng, format, rows, k=2048, dtype=dtype, misalign=misalign)
        for rows, misalign in [(1, 0), (70, 1)]
    }
    assert_never_stale(gpu, [(name, each.enqueue, each.out) for name, each in layers.items()])


@every_format
@pytest.mark.parametrize(
    "options",
    [{"tokens": 3}, {"tokens": 70, "x": "token"}, {"tokens": 20, "masked": True}],
    ids=["few", "fp8_tokens", "masked"],
)
def test_after_a_block_in_each_of_its_ways(gpu, rng, format, options):
    block = Block(gpu, rng, BlockCase(format, experts=3, hidden=264, inner=1024, **options))
    assert_never_stale(gpu, under_each(block, [structure("moe_plan"), *block.plans()]))


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize(("rows", "k"), [(1, 2**17), (300, 1024), (5, 1077)])
@pytest.mark.parametrize("masked", [False, True], ids=["whole", "masked"])
def test_after_a_quantizer(gpu, rng, granularity, rows, k, masked):
    x = rng.standard_normal((2, rows, k), FP32).astype(BF16)
    counts = [rows // 2, rows] if masked else None
    args, codes, scale = quantize_args(gpu, x, granularity, rows, k, k + -k % 16, counts)
    outputs = {"codes": codes} | ({} if granularity == "static_tensor" else {"scale": scale})
    enqueue = partial(library().call, "quantize", args)
    assert_never_stale(gpu, [(name, enqueue, out) for name, out in outputs.items()])


@pytest.mark.parametrize("format", formats.NAMES)
def test_after_packing(gpu, rng, monkeypatch, format):
    made = {}

    def call(function, args, stream):
        library().call(function, made.setdefault(function, args), stream)

    monkeypatch.setattr(c_packing, "library", lambda: SimpleNamespace(call=call))
    c_packing.run_and_check(gpu, rng.standard_normal((2, 136, 2048), FP32), format, prune=True)
    arrays = {array.value: array for array in gpu.arrays}
    outputs = [("quantize_weight", "scales"), ("quantize_weight", "values"), ("pack", "w")]
    outputs += [] if formats.get(format).row_major else [("pack", "w_scale")]
    calls = [
        (member, partial(library().call, name, made[name]), arrays[getattr(made[name], member)])
        for name, member in outputs
    ]
    assert_never_stale(gpu, calls)


@pytest.mark.parametrize("granularity", GRANULARITIES[2:])
def test_after_the_steps_that_only_saved_models_name(gpu, rng, granularity):
    steps = SavedSteps(gpu, rng, granularity, BF16, 7168)
    calls = [
        ("dispatch: offsets", steps.dispatch, steps.offsets),
        ("dispatch: codes", steps.dispatch, steps.sorted[0]),
        ("dispatch: scales", steps.dispatch, steps.sorted[1]),
        ("swiglu: codes", steps.swiglu, steps.hidden[0]),
        ("swiglu: scales", steps.swiglu, steps.hidden[1]),
        ("combine", steps.combine, steps.out),
    ]
    empty = SavedSteps(gpu, rng, granularity, BF16, 7168, tokens=0)
    assert_never_stale(gpu, [*calls, ("dispatch of nothing", empty.dispatch, empty.offsets)])
