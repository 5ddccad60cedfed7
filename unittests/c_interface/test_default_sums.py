"""A structure that is zeroed loses at most 1% of terms of one sign, whichever kernel runs it."""

from dataclasses import replace
from operator import attrgetter

import numpy as np
import pytest

from build_support.c_interface import dtype_code, structure
from support import variants
from support.c_blocks import Block
from support.c_interface import Gemm, needs_kernels
from support.long_sums import LENGTHS, LongExperts, draw_long_sum, fp8_magnitudes
from support.numbers import BF16
from support.problems import GROUPINGS, SGLANG, WITH_FAST_SUM, Case
from support.variants import run_each

pytestmark = [pytest.mark.gpu, needs_kernels]

DEFAULTS = [family for family in variants.FAMILIES if family.promote]
every_family = pytest.mark.parametrize("family", DEFAULTS, ids=attrgetter("family"))


def run_every_kernel(gpu, rng, case):
    """Unsplit, so that one CTA has all of the sum; and as the cost model likes."""
    plans = [variants.plan(name, splits=1) for name in variants.names(case)]
    run_each(Gemm(gpu, draw_long_sum(rng, case)), [*plans, structure("plan")])


@every_family
@pytest.mark.parametrize("k", LENGTHS)
def test_at_any_k(gpu, rng, family, k):
    sizes, n = ((21,), 72) if k == max(LENGTHS) else ((40, 3), 264)
    run_every_kernel(gpu, rng, replace(family, grouping="offsets", sizes=sizes, n=n, k=k))


@every_family
def test_in_every_grouping_and_batch_invariant(gpu, rng, family):
    for grouping in ["offsets"] if family.format == SGLANG else GROUPINGS:
        case = replace(family, grouping=grouping, sizes=(200, 3), k=16384)
        run_every_kernel(gpu, rng, case)
    # This overrides a wish for the fast sum.
    run_every_kernel(gpu, rng, replace(case, batch_invariant=True, promote=False))


@pytest.mark.parametrize("format", WITH_FAST_SUM)
def test_the_fast_sum_does_lose_more_of_this_data(gpu, rng, format):
    with pytest.raises(AssertionError, match="off by up to"):
        run_every_kernel(gpu, rng, Case(format, sizes=(200,), k=16384, promote=False))


class LongBlock(Block):
    def __init__(self, gpu, rng, experts, **options):
        self.experts = experts
        sizes = {"experts": experts.COUNT, "hidden": experts.hidden, "inner": experts.inner}
        family = replace(experts.gate_up.case, x_dtype=BF16)
        super().__init__(gpu, rng, variants.block_case(family, tokens=16, **sizes, **options))

    def _draw_projections(self, rng, hidden, inner):
        return self.experts.gate_up, self.experts.down

    def _draw_tokens(self, rng):
        self._x = fp8_magnitudes(rng, *self._shape)
        return {"x": self.gpu.upload(self._x.astype(BF16)), "x_dtype": dtype_code(BF16)}

    def check(self, out, rounding):
        rows = self._written
        unweighted = out[rows].astype(np.float64) / self._weights[rows]
        self.experts.check(unweighted, self._x[rows], self._ids[rows, 0], self.case)


@pytest.mark.slow
@pytest.mark.parametrize("long", ["gate_up", "down"])
@pytest.mark.parametrize(
    ("format", "k"),
    [(family.format, 7168) for family in DEFAULTS if family.x_dtype == BF16]
    + [("sparse_fp8", k) for k in (LENGTHS[0], 2**16, LENGTHS[-2])],
)
def test_in_every_fusion_of_a_block(gpu, rng, format, k, long):
    experts = LongExperts(rng, Case(format), long, k)
    for options in {"top_k": 1, "dtype": np.dtype("float32")}, {"masked": True, "sizes": (16, 9)}:
        block = LongBlock(gpu, rng, experts, **options)
        run_each(block, [structure("moe_plan"), *variants.in_block(block, splits=(1,))])
