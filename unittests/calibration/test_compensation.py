"""Busy experts make up for one another, so the block's error falls though their own may rise."""

from dataclasses import replace

import numpy as np
import pytest

from paddle_qgemm.calibration import compensation, mixtures
from paddle_qgemm.calibration.compensation import Pair
from paddle_qgemm.calibration.routing import calibration_rows
from support.mixture import Mixture

pytestmark = pytest.mark.host

GPTQ = {"gate_up": "gptq", "down": "gptq"}


def solve(mixture, batch, format="w4a16"):
    """Return the experts as each is solved alone, and once they make up for one another."""
    (x, ids, weights), formats, alone = batch, dict.fromkeys(GPTQ, format), []
    for index, expert in enumerate(mixture.experts):
        group = [(expert, calibration_rows(ids, weights, index, mixture.hidden))]
        (own,) = mixtures.compress(group, formats, GPTQ, lambda tokens: x[tokens], 0)
        alone.append(mixtures.with_outcomes(expert, own))

    def load(index):
        return Pair(mixture.experts[index], alone[index])

    plan = compensation.schedule(ids, weights, mixture.shape, GPTQ)
    final = list(compensation.compensate(plan, ids, weights, format, load, lambda t: x[t], np))
    assert sorted(index for index, _, _ in final) == list(range(len(alone)))
    return alone, [pair.solved for _, pair, _ in sorted(final, key=lambda each: each[0])]


@pytest.mark.parametrize("format", ["w4a8", "w4a16", "w4a16_g32"])
def test_the_blocks_error_on_other_tokens_falls(rng, format):
    mixture = Mixture(rng)
    alone, together = solve(mixture, mixture.batch(rng), format)
    unseen = mixture.batch(rng)
    assert mixture.error(together, unseen) < 0.9 * mixture.error(alone, unseen)


def test_a_negative_routing_weight_keeps_its_sign(rng):
    mixture = Mixture(rng)
    seen, unseen = mixture.batch(rng), mixture.batch(rng)
    for _, ids, weights in seen, unseen:
        weights[ids % 2 == 1] *= -1
    alone, together = solve(mixture, seen)
    assert mixture.error(together, unseen) < 0.9 * mixture.error(alone, unseen)


def test_tokens_that_teach_nothing_cost_next_to_nothing(rng):
    mixture = Mixture(rng, kinds=1)
    alone, together = solve(mixture, mixture.batch(rng, noise=4))
    unseen = mixture.batch(rng, noise=4)
    assert mixture.error(together, unseen) < 1.02 * mixture.error(alone, unseen)


def test_one_experts_huge_outputs_do_not_spoil_the_others(rng):
    mixture = Mixture(rng)
    last = mixture.experts[-1]
    mixture.experts[-1] = replace(last, down=last.down * 1000)
    seen, unseen = (mixture.batch(rng, among=len(mixture.experts) - 1) for _ in range(2))
    seen[1][::256, 0] = len(mixture.experts) - 1
    alone, together = solve(mixture, seen)
    assert mixture.error(together, unseen) < 0.9 * mixture.error(alone, unseen)


@pytest.mark.filterwarnings("error")
def test_padding_and_a_dead_expert_change_nothing_else(rng):
    mixture = Mixture(rng)
    mixture.experts[0].gate_up[:] = 0
    x, ids, weights = mixture.batch(rng)
    x[::9], ids[::9], weights[::9] = np.nan, -1, np.nan
    alone, together = solve(mixture, (x, ids, weights))
    unseen = mixture.batch(rng)
    assert mixture.error(together, unseen) < 0.9 * mixture.error(alone, unseen)


def test_experts_that_were_trained_for_int4_keep_their_weights(rng):
    mixture = Mixture(rng)
    for weight in (each for e in mixture.experts for each in (e.gate_up, e.down)):
        weight[:] = rng.integers(-6, 7, weight.shape) / 32
        weight[:, ::32] = 7 / 32
    for got, wanted in zip(solve(mixture, mixture.batch(rng))[1], mixture.experts, strict=True):
        np.testing.assert_array_equal(got.down, wanted.down)


def test_the_busiest_go_first_and_rounds_cover_about_half_the_tokens():
    first = np.repeat([4, 1, 0, 2, 5], [1100, 900, 800, 700, 500])
    ids, weights = np.stack([first, np.full(4000, 3)], axis=1), np.ones((4000, 2), np.float32)
    plan = compensation.schedule(ids, weights, (7, 256, 128), GPTQ)
    assert plan == (7, 4000, [[3], [4, 1], [0, 2]])


def test_wide_rows_bound_the_tokens():
    ids, weights = np.tile([0, 1], (40_000, 1)), np.ones((40_000, 2), np.float32)
    assert compensation.schedule(ids, weights, (2, 8192, 128), GPTQ).tokens == 32768


@pytest.mark.parametrize(
    ("methods", "top_k", "inner"),
    [
        ({"gate_up": "gptq"}, 2, 128),
        ({"gate_up": "admm", "down": "gptq"}, 2, 128),
        ({"gate_up": "admm", "down": "admm"}, 2, 128),
        (GPTQ, 1, 128),
        (GPTQ, 2, 1024),
    ],
    ids=["fixed down", "pruned gate_up", "pruned", "one expert a token", "few rows"],
)
def test_other_mixtures_are_left_alone(rng, methods, top_k, inner):
    ids = rng.random((4096, 4)).argsort()[:, :top_k]
    weights = np.ones(ids.shape, np.float32)
    assert compensation.schedule(ids, weights, (4, 128, inner), methods) is None
