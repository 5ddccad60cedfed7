"""Scale moves between up and down only where that keeps the outputs and lowers the error."""

from dataclasses import replace

import numpy as np
import pytest

from paddle_qgemm.calibration import mixtures
from paddle_qgemm.calibration.balancing import balanced
from paddle_qgemm.calibration.expert import Expert
from paddle_qgemm.calibration.routing import Rows

pytestmark = pytest.mark.host

SIZE = 128
GPTQ = {"gate_up": "gptq", "down": "gptq"}
INT4 = ["w4a8", "w4a16", "w4a16_g32"]


def uneven(rng, **options):
    """The columns of its down differ in size."""
    down = rng.normal(0, 0.2, (SIZE, SIZE)) * rng.lognormal(0, 0.4, SIZE)
    gate_up = rng.normal(0, 0.2, (2 * SIZE, SIZE))
    return Expert(gate_up.astype(np.float32), down.astype(np.float32), **options)


def inputs(rng, count=2048):
    return rng.normal(size=(count, SIZE)).astype(np.float32)


def rows_of(x):
    return Rows(np.arange(len(x)), np.ones(len(x), np.float32))


def balance(expert, x, methods=GPTQ):
    return balanced(expert, rows_of(x), methods, lambda tokens: x[tokens])


def solve(expert, x, format):
    formats = dict.fromkeys(GPTQ, format)
    (own,) = mixtures.compress([(expert, rows_of(x))], formats, GPTQ, lambda tokens: x[tokens], 0)
    return replace(expert, **{name: outcome.dequantize() for name, outcome in own.items()})


@pytest.mark.parametrize("activation", ["swiglu", "geglu_tanh"])
def test_the_outputs_and_the_source_stay_as_they_were(rng, activation):
    expert, x = uneven(rng, activation=activation), inputs(rng)
    wanted = expert(x)
    moved = balance(expert, x)
    np.testing.assert_array_equal(expert(x), wanted)
    assert np.linalg.norm(moved(x) - wanted) < 1e-5 * np.linalg.norm(wanted)
    np.testing.assert_array_equal(moved.gate_up[:SIZE], expert.gate_up[:SIZE])
    gains = moved.down[0] / expert.down[0]
    assert (gains.min(), gains.max()) == pytest.approx((0.5, 2), rel=0.2)


@pytest.mark.parametrize("format", INT4)
def test_the_error_on_other_inputs_falls(rng, format):
    expert, seen, unseen = uneven(rng), inputs(rng), inputs(rng)
    after, before = (
        np.linalg.norm(solve(each, seen, format)(unseen) - expert(unseen))
        for each in (balance(expert, seen), expert)
    )
    assert after < 0.97 * before


@pytest.mark.parametrize(
    ("options", "methods", "count"),
    [
        ({"bias": np.ones(2 * SIZE, np.float32)}, GPTQ, 512),
        ({"limit": 1.0}, GPTQ, 512),
        ({"activation": "swiglu_oai"}, GPTQ, 512),
        ({}, {"down": "gptq"}, 512),
        ({}, {"gate_up": "gptq"}, 512),
        ({}, {"gate_up": "admm", "down": "admm"}, 512),
        ({}, GPTQ, 0),
    ],
    ids=["bias", "limit", "shift", "fixed up", "fixed down", "pruned", "no rows"],
)
def test_other_experts_are_left_alone(rng, options, methods, count):
    expert = uneven(rng, **options)
    assert balance(expert, inputs(rng, count), methods) is expert


@pytest.mark.parametrize("format", INT4)
def test_an_expert_that_was_trained_for_int4_keeps_its_weights(rng, format):
    gate_up, down = (rng.integers(-6, 7, (n, SIZE)).astype(np.float32) / 32 for n in (256, SIZE))
    gate_up[:, ::32] = down[:, ::32] = 7 / 32
    x = inputs(rng)
    solved = solve(balance(Expert(gate_up, down), x), x, format)
    np.testing.assert_array_equal(solved.gate_up, gate_up)
    np.testing.assert_array_equal(solved.down, down)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dead", [slice(100, None), slice(None)], ids=["some", "all"])
@pytest.mark.parametrize("in_down_too", [False, True])
def test_channels_of_padding_stay_zero(rng, dead, in_down_too):
    expert, x = uneven(rng), inputs(rng)
    expert.gate_up.reshape(2, SIZE, SIZE)[:, dead] = 0
    expert.down[:, dead] *= not in_down_too
    moved = balance(expert, x)
    assert not moved.gate_up.reshape(2, SIZE, SIZE)[:, dead].any()
    np.testing.assert_array_equal(moved.down[:, dead], expert.down[:, dead])
    assert np.linalg.norm(moved(x) - expert(x)) <= 1e-5 * np.linalg.norm(expert(x))
