"""The comparison that the other tests rely on notices each kind of wrong output."""

import numpy as np
import pytest

from support import accuracy
from support.numbers import BF16, bits
from support.problems import Case, draw

pytestmark = pytest.mark.host


def test_a_sample_notices_one_wrong_tile_or_one_wrong_store(rng):
    problem = draw(rng, Case("block_fp8", "offsets", (700, 0, 90), n=1024, k=8192, exact=False))
    used = np.flatnonzero(problem.expert_of_row >= 0)
    out = np.full(problem.case.shape(1024), accuracy.BLANK, np.uint16).view(BF16)
    out[used] = problem.evaluate(used, np.arange(1024))

    def check(candidate):
        accuracy.assert_product([(0, candidate)], problem, problem.bound, sample_with=rng)

    check(out)
    for where, value, complaint in [
        (np.s_[355:371, 512:640], 0, "values are wrong"),
        (np.s_[100, 77], accuracy.BLANK, r"unwritten: \[100\] x \[77\]"),
        (np.s_[2, 5:9], 0, r"stray stores: \[2\] x \[5-8\]"),
    ]:
        spoiled = out.copy()
        bits(spoiled)[where] = value
        with pytest.raises(AssertionError, match=complaint):
            check(spoiled)


@pytest.mark.parametrize(
    ("bound", "where", "factor", "complaint"),
    [
        (accuracy.EXACT, 7, 1.01, r"1 of 4096 .* at \[7\]"),
        (accuracy.PROMOTED, 7, 1.02, r"over 0.002; 1 of 4096"),
        (accuracy.TENSOR_CORE, 7, np.nan, r"over 0.06; 1 of 4096"),
        (accuracy.PROMOTED, ..., 1.002, "relative norm"),
        (accuracy.TENSOR_CORE, ..., 1.004, "relative norm"),
    ],
)
def test_each_bound_can_fail(rng, bound, where, factor, complaint):
    reference = rng.uniform(1, 2, 4096)
    accuracy.assert_close(reference.astype(BF16), reference, bound)
    actual = reference.copy()
    actual[where] *= factor
    with pytest.raises(AssertionError, match=complaint):
        accuracy.assert_close(actual.astype(BF16), reference, bound)
