"""The benchmarks' cases, and the random weights that they run on."""

import itertools
from collections import Counter

import numpy as np
import pytest

from benchmarks.harness.cases import FORMATS
from benchmarks.harness.costs.problems import shapes
from benchmarks.harness.drawn import PUBLISHED_SEED, drawn_cases
from benchmarks.harness.suites import SUITES
from paddle_qgemm import formats

pytestmark = pytest.mark.host


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_times_every_format_of_the_package_and_no_two_cases_share_a_name(suite):
    cases = SUITES[suite].cases
    assert {case.format for case in cases} >= set(formats.NAMES)
    assert len(set(map(str, cases))) == len(cases)


@pytest.mark.parametrize("seed", range(5))
def test_every_seed_fills_each_column_with_sizes_that_the_peers_take(seed):
    cases = drawn_cases(seed)
    counts = {"dense decode": 4, "dense prefill": 4, "MoE decode": 2, "MoE prefill": 2}
    assert Counter((case.format, case.column) for case in cases) == {
        (format, column): count for format in FORMATS for column, count in counts.items()
    }
    for case in cases:
        assert all(256 <= side <= 16384 and side % 128 == 0 for side in (case.n, case.k))
        assert 1 <= case.rows <= 8192
    assert cases == drawn_cases(seed) != drawn_cases(seed + 1)


def test_the_fit_skips_a_weight_once_it_is_published(monkeypatch):
    def first_weights():
        return [(s.format, s.experts, s.n, s.k) for s in itertools.islice(shapes(0, FORMATS), 50)]

    format, experts, n, k = weight = first_weights()[7]
    published = drawn_cases(PUBLISHED_SEED)[0]._replace(format=format, experts=experts, n=n, k=k)
    monkeypatch.setattr("benchmarks.harness.costs.problems.drawn_cases", lambda _: [published])
    assert weight not in first_weights()


@pytest.mark.parametrize("format", FORMATS)
def test_our_bytes_of_a_random_weight_are_the_references_numbers(format):
    torch = pytest.importorskip("torch")
    from benchmarks.harness.weights import BandedWeight, scaled

    w = BandedWeight(format, 3, 256, 384)
    real = torch.stack([w.real(expert) for expert in range(3)])
    arrays = {
        name: part.view(torch.uint8).numpy().view(str(part.dtype).removeprefix("torch."))
        for name, part in w.packed.items()
    }
    ours = formats.QuantizedWeight.unpack(format, arrays, w.shape).dequantize()
    np.testing.assert_allclose(ours, real, rtol=1e-6)
    peers = scaled(w.values[2], w.scale[2], None if w.zeros is None else w.zeros[2])
    np.testing.assert_array_equal(peers * w.global_scale, real[2])


def test_the_cutlass_peers_scales_are_the_weights_rounded_once_and_cannot_overflow():
    torch = pytest.importorskip("torch")
    from benchmarks.harness.libraries import two_level_scales
    from benchmarks.harness.weights import FP8, BandedWeight

    w = BandedWeight("w4a8", 3, 256, 512)
    group_scale, channel_scale = two_level_scales(w)
    assert group_scale.is_contiguous() and channel_scale.is_contiguous()
    assert 8 * group_scale.float().max() == torch.finfo(FP8).max
    rounded = group_scale.float().mT * channel_scale[..., None]
    np.testing.assert_allclose(rounded, w.scale.float(), rtol=2**-4)


def test_every_layer_has_a_peer_and_flashinfer_enters_only_with_few_rows():
    pytest.importorskip("torch")
    from benchmarks.harness.linear.peers import flashinfer, peers_in

    cases = SUITES["linears"].cases
    assert all(map(peers_in, cases))
    entered = {(case.format, case.rows) for case in cases if flashinfer in peers_in(case)}
    assert entered == {("block_fp8", 1), ("block_fp8", 16)}
