"""The parts of an expert's calibration, each against a reference of its own."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from paddle_qgemm.calibration import arrays, grids, mixtures, routing
from paddle_qgemm.calibration.expert import ACTIVATIONS, Expert
from paddle_qgemm.formats import e4m3, w4a8

pytestmark = pytest.mark.host


def expert_of(rng, hidden=32, inner=24, dtype=np.float32, **options):
    gate_up, down = (
        rng.normal(0, 0.2, s).astype(dtype) for s in ((2 * inner, hidden), (hidden, inner))
    )
    return Expert(gate_up, down, **options)


@pytest.mark.parametrize("limit", [None, 0.75])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_are_those_of_finite_differences(rng, activation, limit):
    options = {"activation": activation, "limit": limit, "bias": rng.normal(size=48)}
    expert, (x, wanted) = expert_of(rng, dtype=np.float64, **options), rng.normal(size=(2, 9, 32))
    for name, gradient in zip(("gate_up", "down"), expert.gradients(x, wanted), strict=True):
        step = 1e-7 * rng.normal(size=gradient.shape)
        moved = (replace(expert, **{name: getattr(expert, name) + s}) for s in (step, -step))
        ahead, behind = (np.square(each(x) - wanted).sum() / 2 for each in moved)
        assert (ahead - behind) / 2 == pytest.approx(np.vdot(gradient, step), rel=1e-5)


def test_the_grids_round_as_the_formats_do(rng):
    channels = (rng.normal(size=(128, 500)) * rng.lognormal(0, 4, 500)).astype(np.float32)
    int4 = grids.Int4Grid(channels)
    int4.begin_span(np.arange(128), channels, np.ones(128))
    np.testing.assert_array_equal(int4.result()[1][:, 0], w4a8.choose_scales(channels.T.copy()))

    numbers = np.arange(0x7F80, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    sparse = grids.SparseFp8Grid(np.full((4, len(numbers)), e4m3.MAX / 4, np.float32))
    sparse.begin_span(np.arange(4), np.ones((4, len(numbers))), np.ones(4))
    with np.errstate(over="ignore"):
        for x in numbers, -numbers, np.nextafter(numbers, np.float32(0)):
            np.testing.assert_array_equal(sparse.round(0, x), e4m3.decode(e4m3.encode(x)))


def test_a_triangle_is_inverted_by_halves(rng):
    lower = np.tril(rng.normal(0, 0.02, (301, 301))) + np.eye(301)
    np.testing.assert_allclose(arrays.invert_lower(lower.copy()) @ lower, np.eye(301), atol=1e-12)


def test_only_an_expert_with_few_rows_borrows():
    ids, weights = np.zeros((1000, 2), int), np.full((1000, 2), 0.5, np.float32)
    ids[:10, 1] = 1
    busy, rare, idle = (routing.calibration_rows(ids, weights, e, 16) for e in range(3))
    assert busy.weights.tolist() == [0.5] * 10 + [1] * 990
    assert len(rare.tokens) == len(idle.tokens) == 64
    assert rare.tokens[:10].tolist() == list(range(10)) and rare.tokens[-1] > 950
    assert rare.weights[10:].max() < rare.weights[:10].min() == 0.5


@pytest.mark.parametrize("method", ["gptq", "sparsegpt"])
def test_rows_count_by_their_routing_weight(rng, method):
    expert, methods = expert_of(rng), {"gate_up": method, "down": method}
    heavy = rng.normal(size=(400, 6)) @ rng.normal(size=(6, 32)) / 3
    light = rng.normal(size=(400, 32))  # in every direction, so no error can hide from these
    x = np.concatenate([heavy, light], dtype=np.float32)

    def error(weights):
        outcomes = mixtures.compress(expert, methods, x, np.float32(weights).repeat(400), 0)
        solved = replace(expert, **{name: each.dequantize() for name, each in outcomes.items()})
        return np.linalg.norm(solved(heavy) - expert(heavy))

    assert error([1, 0.01]) < 0.8 * error([1, 1])


def test_the_refit_undoes_a_linear_change_of_the_activations(rng):
    inner, down = rng.normal(size=(500, 24)), rng.normal(size=(32, 24))
    changed, wanted = inner @ (np.eye(24) + rng.normal(0, 0.05, (24, 24))), inner @ down.T
    refitted = mixtures._refit(down, changed, changed.T @ changed, wanted)
    before, after = (np.linalg.norm(changed @ w.T - wanted) for w in (down, refitted))
    assert after < 0.02 * before
