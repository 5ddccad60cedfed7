"""Wanda, SparseGPT and GPTQ on single weights, against references that follow the papers."""

import ml_dtypes
import numpy as np
import pytest

from paddle_qgemm import formats
from paddle_qgemm.calibration import annealing, methods, solver
from paddle_qgemm.formats import QuantizedWeight, w4a8, wna16
from support.numbers import correlated

pytestmark = pytest.mark.host

WEIGHT_ONLY = "w4a16", "w4a16_g64", "w4a16_g32"
FORMAT_OF = {"gptq": "w4a8", "sparsegpt": "sparse_fp8", "wanda": "sparse_fp8"}


def inputs_of(x):
    return methods.Inputs(len(x), x.T @ x)


def through_the_bytes(outcome, format):
    weight = outcome.weight
    return QuantizedWeight.unpack(format, weight.pack(), weight.shape).dequantize()


def calibrated(weight, method, x, format=None):
    format = format or FORMAT_OF[method]
    outcome = methods.calibrate(weight, format, method, inputs_of(x))
    return through_the_bytes(outcome, format), outcome


def uncalibrated(weight, format):
    method = "magnitude" if format == "sparse_fp8" else "rounding"
    return through_the_bytes(methods.quantize(weight, format, method), format)


def cheapest_grid(group, costs, format):
    """Try each of plain rounding's scales and zero points on the rows of a group, in float64."""
    rows = group.astype(np.float32)
    if format == "w4a8":
        extremes = np.take_along_axis(rows, np.abs(rows).argmax(axis=1)[:, None], 1)[:, 0]
        scales = ((-extremes / reach).astype(ml_dtypes.bfloat16) for reach in w4a8.REACHES)
        grids = [(scale.astype(np.float32), np.zeros(len(rows))) for scale in scales]
    else:
        grids = list(wna16.IntegerCodec(4, len(costs)).candidates(rows.T, "bfloat16", np))
    scales, zeros = np.stack(grids, axis=1)[..., None]
    rounded = (np.clip(np.rint(group / scales) + zeros, -8, 7) - zeros) * scales
    best = (np.square(rounded - group) @ costs).argmin(axis=0), np.arange(len(group)), 0
    return scales[best], zeros[best]


def optimal_brain_surgeon(weight, x, format):
    """Fix one channel at a time in float64, inverting the Hessian of the rest at every step."""
    weight, hessian = weight.astype(np.float64), x.T.astype(np.float64) @ x
    k, span = len(hessian), formats.get(format).group_size or 4
    hessian += 0.01 * hessian.diagonal().mean() * np.eye(k)
    inverse_rows = [np.linalg.inv(hessian[j:, j:])[0] for j in range(k)]
    scale = 4 * np.abs(weight).max(axis=1) / 448
    for j, row in enumerate(inverse_rows):
        if format != "sparse_fp8":
            if j % span == 0:
                costs = [1 / row[0] for row in inverse_rows[j : j + span]]
                scale, zero = cheapest_grid(weight[:, j : j + span], costs, format)
            fixed = (np.clip(np.rint(weight[:, j] / scale) + zero, -8, 7) - zero) * scale
        else:
            if j % span == 0:
                cost = weight[:, j : j + 4] ** 2 / [row[0] for row in inverse_rows[j : j + 4]]
                keep = cost.argsort().argsort() >= 2
            rounded = (weight[:, j] / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)
            fixed = rounded * scale * keep[:, j % 4]
        weight[:, j:] -= np.outer((weight[:, j] - fixed) / row[0], row)
    return weight


@pytest.mark.parametrize("format", ["w4a8", "sparse_fp8", *WEIGHT_ONLY])
def test_the_solver_is_the_optimal_brain_surgeon_with_the_strongest_channels_first(
    rng, monkeypatch, format
):
    monkeypatch.setattr(annealing, "SOFTNESS", ())
    k, span = 256, formats.get(format).group_size or 4
    method = "sparsegpt" if format == "sparse_fp8" else "gptq"
    x = correlated(rng, 1024, k)
    x *= np.linspace(3, 1, k, dtype=np.float32) / np.linalg.norm(x, axis=0)
    weight = rng.normal(size=(40, k)).astype(np.float32)
    shuffle = rng.permuted(rng.permutation(np.arange(k).reshape(-1, span)), axis=1).ravel()

    got, _ = calibrated(weight[:, shuffle], method, x[:, shuffle], format)

    wanted = optimal_brain_surgeon(weight, x, format)[:, shuffle]
    # A near tie may round the other way in float32, and then the rest of that row differs too.
    assert np.isclose(got, wanted, rtol=1e-5, atol=1e-7).all(axis=1).mean() >= 0.9


def damped_hessian(x, format):
    hessian, k = x.T.astype(np.float64) @ x, x.shape[1]
    padded = k + -k % formats.get(format).group_size
    return hessian + solver.DAMPING * hessian.trace() / padded * np.eye(k)


@pytest.mark.parametrize("format", ["w4a8", *WEIGHT_ONLY])
def test_hard_passes_end_where_no_single_value_can_do_better(rng, monkeypatch, format):
    x, weight = correlated(rng, 512, 200), rng.normal(size=(8, 200)).astype(np.float32)
    monkeypatch.setattr(annealing, "SOFTNESS", annealing.SOFTNESS + (0,) * 12)
    got, outcome = calibrated(weight, "gptq", x, format)
    solved, hessian = outcome.weight, damped_hessian(x, format)
    steps = solved.scales.repeat(solved.format.group_size, axis=1)[:, :200]
    wanted = solved.values + (weight - got) @ hessian / hessian.diagonal() / steps
    assert (np.abs(wanted.clip(-8, 7) - solved.values) < 0.501).all()


@pytest.mark.parametrize("format", ["w4a8", *WEIGHT_ONLY])
def test_annealing_beats_as_many_hard_passes_which_beat_fewer(rng, monkeypatch, format):
    x, weight = correlated(rng, 512, 200), rng.normal(size=(64, 200)).astype(np.float32)
    hessian, costs = damped_hessian(x, format), []
    for softness in annealing.SOFTNESS, (0,) * len(annealing.SOFTNESS), (0,), ():
        monkeypatch.setattr(annealing, "SOFTNESS", softness)
        error = weight - calibrated(weight, "gptq", x, format)[0]
        costs.append(np.vdot(error @ hessian, error))
    assert costs[0] < 0.99 * costs[1] and costs[1] <= costs[2] < costs[3]


@pytest.mark.parametrize("format", ["w4a8", *WEIGHT_ONLY])
def test_no_neighbouring_scale_suits_the_final_values_much_better(rng, format):
    x, weight = correlated(rng, 512, 256), rng.normal(size=(16, 256)).astype(np.float32)
    got, hessian = calibrated(weight, "gptq", x, format)[0], damped_hessian(x, format)
    size = formats.get(format).group_size
    group, pulls = got[:, :size], (weight - got) @ hessian[:, :size]
    gains = (group * pulls).sum(axis=1) / (group @ hessian[:size, :size] * group).sum(axis=1)
    assert np.abs(gains).max() < 2**-7  # a step of bfloat16


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("format", ["w4a8", *WEIGHT_ONLY])
@pytest.mark.parametrize("size", [1e-20, 1, 1e10, 1e20])
def test_a_group_of_zeros_is_solved_beside_weights_of_any_size(rng, format, size):
    x, weight = correlated(rng, 512, 256), rng.normal(size=(8, 256))
    x[:, :128] *= 10  # so that the zeros come first, and get the least scale
    weight[:, :128] = 0
    got = calibrated((weight * size).astype(np.float32), "gptq", x, format)[0] / size
    assert np.linalg.norm(got - weight) < 0.2 * np.linalg.norm(weight)


@pytest.mark.parametrize("format", ["w4a8", *WEIGHT_ONLY])
def test_a_group_gets_the_grid_that_suits_its_largest_inputs(rng, format):
    weight, energy = rng.normal(size=(64, 128)).astype(np.float32), np.ones(128, np.float32)
    energy[::32] = 400
    # With no correlations, only the grids can differ from those of plain rounding.
    got = methods.calibrate(weight, format, "gptq", methods.Inputs(128, np.diag(energy)))
    after, before = (
        (np.square(w - weight) @ energy).sum()
        for w in (got.dequantize(), uncalibrated(weight, format))
    )
    assert after < 0.7 * before


def test_wanda_weighs_each_weight_by_the_norm_of_its_input():
    weight = np.array([[4, 3, 2, 1], [64, -1, 1, -8]], np.float32)
    outcome = methods.calibrate(
        weight, "sparse_fp8", "wanda", methods.Inputs(1, np.float32([1, 1, 4, 25]) ** 2)
    )
    assert (through_the_bytes(outcome, "sparse_fp8") != 0).tolist() == [[0, 0, 1, 1], [1, 0, 0, 1]]


@pytest.mark.parametrize("k", [96, 190, 576])
def test_on_unseen_inputs_each_method_beats_the_simpler_one(rng, k):
    seen, unseen = np.split(correlated(rng, 8 * k, k), 2)
    weight = rng.normal(size=(48, k)).astype(np.float32)

    def error(quantized):
        return np.linalg.norm(unseen @ (quantized - weight).T)

    gptq, sparsegpt, wanda = (error(calibrated(weight, method, seen)[0]) for method in FORMAT_OF)
    assert gptq < 0.7 * error(uncalibrated(weight, "w4a8"))
    assert sparsegpt < 0.8 * wanda
    assert wanda < 0.9 * error(uncalibrated(weight, "sparse_fp8"))


@pytest.mark.parametrize("format", WEIGHT_ONLY)
@pytest.mark.parametrize("k", [96, 190, 576])
def test_gptq_with_zero_points_beats_rounding_on_unseen_inputs(rng, format, k):
    seen, unseen = np.split(correlated(rng, 8 * k, k), 2)
    weight = rng.normal(0.5, 1, (48, k)).astype(np.float32)
    solved, outcome = calibrated(weight, "gptq", seen, format)
    np.testing.assert_array_equal(outcome.dequantize(), solved)
    after, before = (
        np.linalg.norm(unseen @ (w - weight).T) for w in (solved, uncalibrated(weight, format))
    )
    assert after < 0.7 * before


@pytest.mark.parametrize("method", FORMAT_OF)
@pytest.mark.parametrize("k", [1, 3, 129])
def test_zero_weights_stay_zero_at_any_width(rng, method, k):
    weight = rng.normal(size=(3, k)).astype(np.float32)
    weight[1] = 0
    original = weight.copy()
    got, outcome = calibrated(weight, method, correlated(rng, 512, k))
    assert np.isfinite(outcome.weight.scales).all()
    assert got.any(axis=1).tolist() == [True, False, True]
    np.testing.assert_array_equal(weight, original)


@pytest.mark.parametrize("method", FORMAT_OF)
def test_the_size_of_the_inputs_does_not_matter(rng, method):
    x, weight = correlated(rng, 512, 128), rng.normal(size=(8, 128)).astype(np.float32)
    small, large = (calibrated(weight, method, x * np.float32(2.0**e))[0] for e in (-40, 40))
    np.testing.assert_array_equal(small, large)


@pytest.mark.parametrize(("method", "fallback"), [("gptq", "rounding"), ("sparsegpt", "wanda")])
def test_eight_rows_for_256_channels_fall_back(rng, method, fallback):
    x, weight = correlated(rng, 8, 256), rng.normal(size=(16, 256)).astype(np.float32)
    got, outcome = calibrated(weight, method, x)
    wanted = uncalibrated(weight, "w4a8") if method == "gptq" else calibrated(weight, "wanda", x)[0]
    np.testing.assert_array_equal(got, wanted)
    assert outcome.method == fallback
    assert (
        outcome.note == f"{method} saw 8 rows for 256 input channels, and fell back to {fallback}"
    )


@pytest.mark.parametrize("method", FORMAT_OF)
@pytest.mark.parametrize(("rows", "reason"), [(0, "saw no row"), (300, "saw only zeros")])
def test_a_layer_that_saw_nothing_is_rounded_and_never_pruned(rng, method, rows, reason):
    weight, x = rng.normal(size=(16, 256)).astype(np.float32), np.zeros((rows, 256), np.float32)
    if method != "gptq":
        with pytest.raises(methods.CannotPrune, match=reason):
            calibrated(weight, method, x)
        weight[:, ::2] = 0
    got, outcome = calibrated(weight, method, x)
    np.testing.assert_array_equal(got, uncalibrated(weight, FORMAT_OF[method]))
    assert outcome.method == "rounding" and reason in outcome.note


@pytest.mark.parametrize("method", FORMAT_OF)
def test_dead_channels_are_reported_and_keep_their_weights(rng, method):
    x, weight = correlated(rng, 1024, 256), rng.normal(size=(16, 256)).astype(np.float32)
    x[:, 8:12] = 0
    weight[:, 8:12] = [0.5, -2, 1, 1.5]
    got, outcome = calibrated(weight, method, x)
    assert outcome.method == method
    assert "4 of 256 input channels" in outcome.note
    if method == "gptq":
        half_a_step = np.abs(outcome.weight.scales[:, :1]) / 2
        assert (np.abs(got - weight)[:, 8:12] <= half_a_step).all()
    else:
        np.testing.assert_allclose(got[:, 8:12], [[0, -2, 0, 1.5]] * 16, rtol=1 / 16)


def test_a_hessian_that_cannot_be_factored_falls_back(rng):
    indefinite = methods.Inputs(100, np.float32([[1, 2], [2, 1]]))
    outcome = methods.calibrate(rng.normal(size=(4, 2)), "w4a8", "gptq", indefinite)
    assert outcome.note == "gptq could not factor the inputs' Hessian, and fell back to rounding"
