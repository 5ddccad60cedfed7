"""Every format in every grouping, with each option, and at each boundary of the kernel."""

from dataclasses import replace
from operator import attrgetter

import numpy as np
import pytest

from support.accuracy import assert_close
from support.calls import Call, run_and_check
from support.numbers import BF16, FP8, FP16, FP32
from support.problems import (
    FAMILIES,
    FP8_FORMATS,
    GROUPED,
    GROUPINGS,
    KINDS_OF_FORMAT,
    X_SCALES,
    draw,
)
from support.tensors import download, upload


def families(chosen):
    return pytest.mark.parametrize("base", list(chosen), ids=attrgetter("family"))


every_family = families(FAMILIES)
# For what the kernels' shared skeleton does.
every_kind = families(f for f in FAMILIES if f.format in KINDS_OF_FORMAT and f.x_dtype == BF16)
every_grouping = pytest.mark.parametrize("grouping", GROUPINGS)


@every_family
@every_grouping
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "random"])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_scales_and_biases(rng, base, grouping, dtype, exact):
    biases = [(None, FP32), ("shared", dtype), ("expert", FP32), ("expert", BF16), ("expert", FP16)]
    case = replace(base, grouping=grouping, dtype=dtype, exact=exact)
    for x_scale in X_SCALES[base.format]:
        for bias, bias_dtype in biases:
            run_and_check(
                draw(rng, replace(case, x_scale=x_scale, bias=bias, bias_dtype=bias_dtype))
            )


@every_family
@pytest.mark.parametrize("k", [2048, 16384])
@pytest.mark.parametrize("sizes", [(9,), (200, 77)], ids=["decode", "prefill"])
def test_long_sums_stay_within_the_bound(rng, base, sizes, k):
    run_and_check(draw(rng, replace(base, grouping="offsets", sizes=sizes, k=k, exact=False)))


@every_kind
@every_grouping
def test_an_output_is_allocated_when_none_is_given(rng, base, grouping):
    problem = draw(rng, replace(base, grouping=grouping, dtype=FP16, bias="expert"))
    out = download(Call(problem)())
    assert (out.shape, out.dtype) == (problem.case.shape(base.n), FP16)
    used = np.flatnonzero(problem.expert_of_row >= 0)
    reference = problem.evaluate(used, np.arange(base.n))
    assert_close(out.reshape(-1, base.n)[used], reference, problem.bound)


@every_family
@pytest.mark.parametrize("grouping", ["dense", "offsets"])
def test_rows_around_every_token_tile(rng, base, grouping):
    around = [edge + step for edge in (8, *range(16, 257, 16), 384, 512) for step in (-1, 0, 1)]
    if grouping == "dense":
        cases = [replace(base, sizes=(rows,)) for rows in [1, *around]]
    else:  # the hint picks the tile, whatever the groups turn out to be
        grouped = replace(base, grouping=grouping, sizes=tuple(around), n=72, k=144)
        cases = [replace(grouped, expected_rows=rows) for rows in (1, 16, 32, 64, 128, 192, 4096)]
    for case in cases:
        run_and_check(draw(rng, case))


@every_family
@pytest.mark.parametrize("sizes", [(5, 16), (300, 33)], ids=["decode", "prefill"])
def test_channels_around_every_tile(rng, base, sizes):
    for n in (1, 2, 7, 8, 9, 63, 64, 65, 120, 127, 128, 129, 136, 255, 256, 257, 264, 384, 520):
        case = replace(base, grouping="offsets", sizes=sizes, n=n, k=144, bias="expert")
        run_and_check(draw(rng, case))


@every_family
@pytest.mark.parametrize("batch_invariant", [False, True], ids=["may_split", "unsplit"])
@pytest.mark.parametrize("rows", [3, 200])
def test_k_around_every_ring_depth_and_split(rng, base, rows, batch_invariant):
    ragged = (1, 3, 15, 16, 17, 31, 32, 33, 63, 65, 127, 129, 255, 257, 1025, 2049)
    for k in (*ragged, *range(128, 19 * 128, 128), 33 * 128, 67 * 128):
        case = replace(base, sizes=(rows,), n=72, k=k, batch_invariant=batch_invariant)
        run_and_check(draw(rng, case))


@every_kind
@pytest.mark.parametrize("grouping", GROUPED)
def test_split_k_over_ragged_groups(rng, base, grouping):
    for sizes in [(1, 0, 2), (0, 17, 0), (70, 3)]:
        case = replace(base, grouping=grouping, sizes=sizes, k=41 * 128 + 16, bias="expert")
        run_and_check(draw(rng, case))


@every_kind
@pytest.mark.parametrize("grouping", GROUPED)
def test_experts_around_every_scan_of_the_groups(rng, base, grouping):
    for experts in (1, 2, 31, 32, 33, 63, 64, 65, 97, 1025):
        sizes = rng.choice([0, 0, 1, 2, 17], experts)
        sizes[32:64] *= experts != 97  # a whole scan with no rows
        sizes[-1] = 5
        case = replace(base, grouping=grouping, sizes=tuple(sizes.tolist()), n=24, k=48, spare=1)
        run_and_check(draw(rng, case))


@every_kind
@pytest.mark.parametrize("rows", [4, 130], ids=["decode", "prefill"])
@pytest.mark.parametrize("k", [128, 400])
def test_many_tiles_for_each_multiprocessor(rng, base, rows, k):
    """A block's ring and epilogue buffers carry over from one tile to the next."""
    sizes = tuple(rng.integers(rows // 2, rows + 1, 48).tolist())
    run_and_check(draw(rng, replace(base, grouping="offsets", sizes=sizes, n=1288, k=k)))


@every_kind
@every_grouping
@pytest.mark.parametrize("misalign", [1, 4, 8])
def test_an_output_at_any_address(rng, base, grouping, misalign):
    problem = draw(rng, replace(base, grouping=grouping, sizes=(64, 35), n=256))
    problem.check(Call(problem).result(misalign=misalign))


@every_kind
@pytest.mark.parametrize("run_lengths", [(1,), (1, 2, 7), (16, 100, 300)], ids=str)
def test_an_expert_index_in_any_order(rng, base, run_lengths):
    case = replace(base, grouping="expert_index", sizes=(275,) * 4, spare=0, bias="expert")
    problem = draw(rng, case)
    runs = rng.integers(-1, case.experts, case.rows).repeat(rng.choice(run_lengths, case.rows))
    problem.groups = problem.expert_of_row = runs[: case.rows].astype(np.int32)
    run_and_check(problem)


@every_kind
@every_grouping
def test_a_wrong_hint_changes_nothing(rng, base, grouping):
    for expected_rows in (1, 128, 100_000):
        case = replace(base, grouping=grouping, sizes=(2, 290, 40), expected_rows=expected_rows)
        run_and_check(draw(rng, case))


@every_family
def test_each_weight_meets_its_own_activation(rng, base):
    """The identity as activations reads the weights back one by one, so no sum can hide a swap."""
    problem = draw(rng, replace(base, sizes=(400,), n=264, k=400))
    problem.a.values[0] = np.eye(400)
    run_and_check(problem)


@families(family for family in FAMILIES if family.format in FP8_FORMATS)
def test_every_finite_fp8_code_is_read_exactly(rng, base):
    codes = np.setdiff1d(np.arange(256, dtype=np.uint8), [0x7F, 0xFF])
    problem = draw(rng, replace(base, sizes=(len(codes),), k=len(codes)))
    problem.a.values.view(np.uint8)[0] = np.diag(codes)
    run_and_check(problem)
    if problem.w.values.dtype == FP8:
        problem.a.values[0] = np.eye(len(codes))
        weights = problem.w.values.view(np.uint8)
        weights[weights != 0] = rng.choice(codes, np.count_nonzero(weights))
        run_and_check(problem)


@every_family
def test_the_sum_is_rounded_once(rng, base):
    """257 and a bias of 1 make 258, which bfloat16 holds; 257 alone would round to 256."""
    problem = draw(rng, replace(base, sizes=(3,), k=4, bias="shared"))
    problem.a.fill([256, 1, 0, 0])
    problem.w.fill([1, 1, 0, 0])
    problem.bias[...] = 1
    assert (run_and_check(problem) == 258).all()


@every_kind
def test_leading_axes_are_rows(rng, base):
    problem = draw(rng, replace(base.with_row_scales(), sizes=(24,)))
    x, x_scale = (array.reshape(2, 3, 4, -1) for array in (problem.a.values, problem.a.scales))
    out = download(Call(problem)(x=upload(x), x_scale=upload(x_scale)))
    assert out.shape == (2, 3, 4, base.n)
    problem.check(out.reshape(24, base.n))


@every_kind
@every_grouping
@pytest.mark.parametrize(("sizes", "k"), [((3, 0, 9), 4096), ((300, 1, 170), 272)], ids=str)
def test_any_limit_on_the_sms_gives_the_same_product(rng, base, grouping, sizes, k):
    problem = draw(rng, replace(base, grouping=grouping, sizes=sizes, n=392, k=k))
    call = Call(problem)
    for max_sms in 1, 2, 7, 100, 2**40:
        problem.check(call.result(max_sms=max_sms))


@every_kind
def test_a_limit_on_the_sms_is_a_positive_integer(rng, base):
    call = Call(draw(rng, base))
    for error, max_sms in (ValueError, 0), (ValueError, -1), (TypeError, 0.5):
        with pytest.raises(error, match="max_sms must be"):
            call(max_sms=max_sms)
