"""Random shapes, groupings, scales and dtypes. Each format and grouping is a test of its own."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from support.calls import quantize_and_check, run_and_check
from support.moe_problems import ACTIVATIONS, LIMIT, Block, Size, fp8_tokens
from support.numbers import BF16, FP16, FP32
from support.problems import FORMATS, GROUPINGS, X_SCALES, Case, draw

generators = st.integers(0, 2**32).map(np.random.default_rng)


def for_examples(request, full, *strategies):
    """40 GEMM tests of 150 examples make 6,000 cases."""

    def decorate(test):
        settings = hypothesis.settings(
            max_examples=150 if full else 15, phases=[hypothesis.Phase.generate]
        )
        hypothesis.seed(request.node.name)(settings(hypothesis.given(*strategies)(test)))()

    return decorate


def lengths(step, most):
    """Any length, and more often one at or beside a multiple of `step`."""
    edges = st.builds(lambda i, d: i * step + d, st.integers(1, most // step), st.integers(-1, 1))
    return st.integers(1, 2 * step) | st.integers(1, most) | edges


def cases(format, grouping):
    few_long = st.lists(st.just(0) | lengths(16, 300), min_size=1, max_size=4)
    many_short = st.lists(st.integers(0, 20), min_size=1, max_size=70)
    shapes = (
        st.tuples(few_long, lengths(128, 640), lengths(128, 1280))
        | st.tuples(few_long, lengths(64, 192), lengths(128, 6144))
        | st.tuples(many_short, lengths(64, 192), lengths(128, 384))
    )
    return shapes.flatmap(
        lambda shape: st.builds(
            Case,
            *map(st.just, (format, grouping, tuple(shape[0]), *shape[1:])),
            spare=st.integers(0, 20),
            x_scale=st.sampled_from(X_SCALES[format]),
            bias=st.sampled_from([None, "shared", "expert"]),
            bias_dtype=st.sampled_from([FP32, BF16, FP16]),
            dtype=st.sampled_from([BF16, FP16]),
            x_dtype=st.sampled_from([BF16, FP16]),
            scale_dtype=st.sampled_from([FP32, BF16, FP16]),
            promote=st.booleans(),
            batch_invariant=st.booleans(),
            expected_rows=st.none() | st.integers(1, 1000),
        )
    )


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_any_gemm_of_small_integers_is_exact(request, full, format, grouping):
    @for_examples(request, full, cases(format, grouping), generators, st.sampled_from([0, 0, 1]))
    def _(case, rng, misalign):
        run_and_check(draw(rng, case), misalign=misalign)


def moe_sizes():
    """H is at least 48, since the bound on the error speaks of an average."""
    whole, hidden = st.sampled_from([128, 256, 384]), lengths(128, 512).map(lambda h: max(h, 48))
    few, some, many = st.integers(1, 8), lengths(16, 100), st.integers(200, 700)
    return (
        st.builds(Size, few | some, st.integers(1, 10), st.integers(1, 9), hidden, lengths(64, 320))
        | st.builds(Size, few | some, st.integers(1, 10), st.integers(1, 9), whole, whole)
        | st.builds(Size, many, st.integers(1, 3), st.integers(1, 4), whole | hidden, whole)
    )


def moe_options(format):
    optional = {
        "down_format": st.sampled_from(FORMATS),
        "biases": st.sampled_from([FP32, BF16, FP16]),
        "activation": st.sampled_from(ACTIVATIONS),
        "limit": st.just(LIMIT),
        "first_expert": st.integers(0, 3),
        "promote": st.booleans(),
        "batch_invariant": st.booleans(),
        "max_sms": st.integers(1, 140),
    }
    return st.fixed_dictionaries({"format": st.just(format)}, optional=optional)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("form", ["routed", "masked"])
def test_any_mixture_of_experts_agrees_with_numpy(request, full, format, form):
    tokens = st.sampled_from([BF16, FP16, FP32, "token", "block"])

    @for_examples(request, full, moe_sizes(), moe_options(format), tokens, generators)
    def _(size, options, kind, rng):
        block, is_fp8 = Block(rng, size=size, **options), isinstance(kind, str)
        x, *grouping = (block.inputs if form == "routed" else block.masked_inputs)(FP32)
        given, scales, x = fp8_tokens(rng, x.shape, kind) if is_fp8 else (x.astype(kind), None, x)
        if form == "routed":
            block.check(block(given, *grouping, scales), x, *grouping)
        else:
            out = block.masked(given, *grouping, scales, expected_rows=rng.integers(0, 300))
            block.check_masked(out, x, *grouping)


@pytest.mark.parametrize("granularity", ["tensor", "token", "block"])
def test_any_quantizer_call_matches_numpy(request, full, granularity):
    shapes = st.tuples(st.integers(1, 5), lengths(8, 40), lengths(128, 3000))
    dtypes = st.sampled_from([BF16, FP16, FP32])

    @for_examples(request, full, shapes, dtypes, st.integers(-30, 10), st.booleans(), generators)
    def _(shape, dtype, exponent, power_of_two, rng):
        x = np.ldexp(rng.standard_normal(shape, FP32), exponent).astype(dtype)
        counts = rng.integers(0, shape[1] + 1, shape[0], np.int32) if rng.random() < 0.5 else None
        order = rng.choice(["row", "column"]).item() if granularity == "block" else "row"
        quantize_and_check(
            x, granularity, counts=counts, power_of_two=power_of_two, scale_order=order
        )
