"""The parts of an expert's calibration, each against a reference of its own."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from paddle_qgemm.calibration import arrays, grids, methods, mixtures, routing
from paddle_qgemm.calibration.expert import Expert
from paddle_qgemm.formats import e4m3, fp8, sparse_fp8, two_four, w4a8
from paddle_qgemm.storage.formula import ACTIVATIONS
from support.numbers import correlated

pytestmark = pytest.mark.host


FORMAT_OF = {"gptq": "w4a8", "sparsegpt": "sparse_fp8", "admm": "sparse_fp8"}


def formats_of(chosen):
    return {name: FORMAT_OF[method] for name, method in chosen.items()}


def expert_of(rng, hidden=32, inner=24, dtype=np.float32, **options):
    gate_up, down = (
        rng.normal(0, 0.2, s).astype(dtype) for s in ((2 * inner, hidden), (hidden, inner))
    )
    return Expert(gate_up, down, **options)


@pytest.mark.parametrize("limit", [None, 0.75])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_gradient_is_that_of_finite_differences(rng, activation, limit):
    options = {"activation": activation, "limit": limit, "bias": rng.normal(size=48)}
    expert = expert_of(rng, dtype=np.float64, **options)
    x, wanted = rng.normal(size=(2, 9, 32))
    gradients = expert.gradients(x, wanted)
    for name in "gate_up", "down":
        weight = getattr(expert, name)
        step = rng.normal(size=weight.shape)
        moved = (replace(expert, **{name: weight + size * step}) for size in (1e-7, -1e-7))
        ahead, behind = (np.square(each(x) - wanted).sum() / 2 for each in moved)
        assert (ahead - behind) / 2e-7 == pytest.approx(np.vdot(gradients[name], step), rel=1e-5)


def test_the_grids_round_as_the_formats_do(rng):
    weight = (rng.normal(size=(500, 128)) * rng.lognormal(0, 4, (500, 1))).astype(np.float32)
    int4 = grids.IntegerGrid(w4a8.FORMAT, weight.T[None])
    int4.begin_span(0, weight.T[None], np.ones((1, 128)))
    np.testing.assert_array_equal(
        int4.result(0, np.arange(128)).scales[:, 0], w4a8.choose_scales(weight)
    )

    np.testing.assert_array_equal(
        grids.dequantize(grids.to_fp8(weight), np), fp8.dequantize(*fp8.quantize(weight))
    )

    numbers = np.arange(0x7F80, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    sparse = grids.SparseFp8Grid(
        sparse_fp8.FORMAT, np.full((1, 4, len(numbers)), e4m3.MAX / 4, np.float32)
    )
    sparse.begin_span(0, np.ones((1, 4, len(numbers))), np.ones((1, 4)))
    with np.errstate(over="ignore"):
        for x in numbers, -numbers, np.nextafter(numbers, np.float32(0)):
            np.testing.assert_array_equal(sparse.round(0, x[None])[0], e4m3.decode(e4m3.encode(x)))


def test_ties_in_a_quad_go_as_in_the_format(rng):
    quads = rng.integers(-2, 3, (500, 4))
    np.testing.assert_array_equal(grids.two_largest(quads), two_four.magnitude_mask(quads))


def test_a_matrix_is_inverted_by_halves_though_one_direction_dominates(rng):
    x = rng.normal(size=(900, 1)) + 0.1 * rng.normal(size=(900, 601))
    matrix = (x.T @ x / 300 + np.eye(601)).astype(np.float32)
    inverse = arrays.invert_definite(matrix.copy())
    np.testing.assert_allclose(inverse, np.linalg.inv(matrix), atol=1e-3)


@pytest.mark.parametrize("k", [190, 256])
def test_admm_beats_sparsegpt(rng, k):
    x, weight = correlated(rng, 2048, k), rng.normal(size=(48, k)).astype(np.float32)
    weight[1] = 0
    inputs = mixtures.inputs_of(x, routing.Rows(np.arange(2048), np.ones(2048)), "admm")
    ours, theirs = (
        methods.calibrate(weight, FORMAT_OF[method], method, inputs)
        for method in ("admm", "sparsegpt")
    )
    ours.weight.pack()  # refuses what is not 2:4
    assert not ours.dequantize()[1].any()
    ours, theirs = (np.linalg.norm(x @ (each.dequantize() - weight).T) for each in (ours, theirs))
    assert ours < 0.97 * theirs


@pytest.mark.parametrize("method", ["gptq", "sparsegpt", "admm"])
def test_a_group_is_solved_as_its_members_are_alone(rng, method):
    samples = [correlated(rng, rows, 200) for rows in (400, 8, 600, 500)]
    group = [
        (rng.normal(size=(24, 200)).astype(np.float32), methods.Inputs(len(x), x.T @ x))
        for x in samples
    ]
    together = methods.calibrate_group(group, FORMAT_OF[method], method)
    assert [outcome.method == method for outcome in together] == [True, False, True, True]
    for (weight, inputs), outcome in zip(group, together, strict=True):
        alone = methods.calibrate(weight, FORMAT_OF[method], method, inputs)
        np.testing.assert_array_equal(outcome.dequantize(), alone.dequantize())


def test_rows_are_drawn_by_their_squared_weight():
    drawn = routing.draw(np.float32([1, 0, 2, 3]), 140)
    assert np.bincount(drawn).tolist() == [10, 0, 40, 90]
    assert set(drawn[:70]) == {0, 2, 3}


def test_only_an_expert_with_few_rows_borrows():
    ids, weights = np.zeros((1000, 2), int), np.full((1000, 2), 0.5, np.float32)
    ids[:10, 1] = 1
    busy, rare, idle = (routing.calibration_rows(ids, weights, e, 16) for e in range(3))
    assert busy.weights.tolist() == [0.5] * 10 + [1] * 990
    assert len(rare.tokens) == len(idle.tokens) == 64
    assert rare.tokens[:10].tolist() == list(range(10)) and rare.tokens[-1] > 950
    assert rare.weights[10:].max() < rare.weights[:10].min() == 0.5


def test_a_busy_expert_keeps_each_kind_of_token_at_its_share(rng):
    kinds = rng.integers(3, size=8 * routing.MAX_ROWS)
    weights = np.float32([0.05, 0.1, 0.4])[kinds, None]
    rows = routing.calibration_rows(np.zeros(weights.shape, int), weights, 0, 16)
    assert len(rows.tokens) == routing.MAX_ROWS
    np.testing.assert_allclose(
        np.bincount(kinds[rows.tokens], np.square(rows.weights), minlength=3),
        np.bincount(kinds, np.square(weights[:, 0])),
        rtol=0.15,  # three standard deviations of the lightest kind's 450 rows
    )


@pytest.mark.parametrize("method", ["gptq", "admm"])
def test_rows_count_by_their_routing_weight(rng, method):
    expert, chosen = expert_of(rng), {"gate_up": method, "down": method}
    heavy = rng.normal(size=(400, 6)) @ rng.normal(size=(6, 32)) / 3
    light = rng.normal(size=(400, 32))  # in every direction, so no error can hide from these
    x = np.concatenate([heavy, light], dtype=np.float32)

    def error(weights):
        rows = routing.Rows(np.arange(800), np.float32(weights).repeat(400))
        (outcomes,) = mixtures.compress(
            [(expert, rows)], formats_of(chosen), chosen, lambda tokens: x[tokens], 0
        )
        solved = replace(expert, **{name: each.dequantize() for name, each in outcomes.items()})
        return np.linalg.norm(solved(heavy) - expert(heavy))

    assert error([1, 0.01]) < 0.8 * error([1, 1])


def test_a_pruned_expert_keeps_the_norm_of_its_outputs(rng):
    expert, (x, unseen) = expert_of(rng), rng.normal(size=(2, 4096, 32)).astype(np.float32)
    group = [(expert, routing.Rows(np.arange(len(x)), np.ones(len(x), np.float32)))]
    chosen = {"gate_up": "admm", "down": "admm"}
    (outcomes,) = mixtures.compress(group, formats_of(chosen), chosen, lambda tokens: x[tokens], 0)
    got = replace(expert, **{name: each.dequantize() for name, each in outcomes.items()})(unseen)
    norm = np.linalg.norm(expert(unseen))
    assert np.linalg.norm(got - expert(unseen)) > 0.4 * norm  # least squares would lose 8% or more
    assert np.linalg.norm(got) == pytest.approx(norm, rel=0.02)


@pytest.mark.parametrize(
    "chosen",
    [{"gate_up": "admm", "down": "admm"}, {"gate_up": "admm", "down": "gptq"}, {"down": "admm"}],
    ids=lambda chosen: "-".join(chosen.values()),
)
def test_the_steps_move_only_the_weights_that_pruning_kept(rng, chosen):
    expert, x = expert_of(rng), correlated(rng, 8192, 32)
    group = [(expert, routing.Rows(np.arange(4096), np.ones(4096, np.float32)))]
    outcomes = [
        mixtures.compress(group, formats_of(chosen), chosen, lambda rows: x[rows], steps)[0]
        for steps in (0, 100)
    ]
    before, after = (mixtures.with_outcomes(expert, each) for each in outcomes)
    for name, method in chosen.items():
        old, new = getattr(before, name), getattr(after, name)
        assert not new[old == 0].any()
        assert np.array_equal(*(each[name].weight.values for each in outcomes)) == (
            method != "admm"
        )
    if "gate_up" in chosen:  # down alone is a linear problem, which ADMM has nearly solved
        old, new = (np.linalg.norm(e(x[4096:]) - expert(x[4096:])) for e in (before, after))
        assert new < 0.97 * old


def test_the_refit_undoes_a_linear_change_of_the_activations(rng):
    inner, down = rng.normal(size=(500, 24)), rng.normal(size=(32, 24))
    changed, wanted = inner @ (np.eye(24) + rng.normal(0, 0.05, (24, 24))), inner @ down.T
    refitted = mixtures._refit(down, changed, changed.T @ changed, inner - changed)
    before, after = (np.linalg.norm(changed @ w.T - wanted) for w in (down, refitted))
    assert after < 0.02 * before


@pytest.mark.parametrize("format", ["w4a8", "w4a16", "w4a16_g32"])
def test_an_integer_expert_keeps_the_size_of_its_outputs_in_scales_of_16_bits(rng, format):
    expert, x = expert_of(rng, 128, 128), rng.normal(size=(1024, 128)).astype(np.float32)
    group = [(expert, routing.Rows(np.arange(len(x)), np.ones(len(x), np.float32)))]
    own, chosen = (dict.fromkeys(("gate_up", "down"), each) for each in (format, "gptq"))
    (outcomes,) = mixtures.compress(group, own, chosen, lambda tokens: x[tokens], 0)
    got, wanted = mixtures.with_outcomes(expert, outcomes)(x), expert(x)
    assert np.vdot(got, wanted) == pytest.approx(np.vdot(wanted, wanted), rel=2**-9)  # bfloat16
    assert outcomes["down"].weight.pack()["scale"].itemsize == 2
