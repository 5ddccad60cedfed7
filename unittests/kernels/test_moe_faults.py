"""Faults that fused mixtures of experts are prone to, in each way that the GPU runs one."""

from dataclasses import replace

import numpy as np
import pytest

import paddle_qgemm as pq
from support.accuracy import assert_same_bits
from support.moe_problems import (
    ACTIVATIONS,
    CROWDED,
    FEW,
    LIMIT,
    MANY,
    ONE,
    SIZES,
    SOME,
    Block,
    fp8_tokens,
)
from support.numbers import BF16, FP8, FP32, bits
from support.problems import KINDS_OF_FORMAT
from support.tensors import download, left_part, refusable, shifted, upload

every_format = pytest.mark.parametrize("format", KINDS_OF_FORMAT)
every_size = pytest.mark.parametrize("size", SIZES, ids=str)
few_and_many = pytest.mark.parametrize("size", [FEW, CROWDED], ids=str)
one_few_and_many = pytest.mark.parametrize("size", [ONE, FEW, CROWDED], ids=str)

INT32 = np.iinfo(np.int32)


def is_nan(rows):
    return np.isnan(rows.astype(FP32)).all()


@every_format
@every_size
def test_hostile_ids_add_nothing(rng, format, size):
    block = Block(rng, format, size, first_expert=2, biases=FP32)
    beside = [-1, 1, 2 + size.experts, 2**16 + 2, INT32.min, INT32.max, INT32.min + 2]
    wide = [2**32 + 2, -(2**32) + 3, 2**63 - 1, -(2**63), -(2**63) + 2]
    for dtype, strays in (np.int32, beside), (np.int64, beside + wide):
        x, ids, weights = block.inputs(id_dtype=dtype)
        foreign = rng.random(ids.shape) < 0.3
        ids[0, 0], foreign[0, :2] = 2, [False, True]
        ids[foreign], weights[foreign] = rng.choice(strays, foreign.sum()), np.nan
        block.run_and_check(x, ids, weights)
        ids[0], weights[0], x[0] = rng.choice(strays, size.top_k), np.nan, np.nan
        assert not block.run_and_check(x, ids, weights)[0].any()


@every_format
@every_size
def test_every_slot_may_name_one_expert(rng, format, size):
    block = Block(rng, format, size)
    x, ids, weights = block.inputs()
    for only in 0, size.experts - 1, -1:
        block.run_and_check(x, np.full_like(ids, only), weights)


@every_format
@pytest.mark.parametrize("tokens", [1, 16, 2000])
def test_seven_ids_in_eight_belong_to_other_ranks(rng, format, tokens):
    size = replace(MANY, tokens=tokens, top_k=8, inner=128)
    block = Block(rng, format, size, first_expert=8, total_experts=32)
    x, ids, weights = block.inputs()
    ids[0, 5] = 9
    block.run_and_check(x, ids, weights)


@every_format
@every_size
@pytest.mark.parametrize("limit", [None, LIMIT])
def test_nan_and_infinity_stay_in_their_token(rng, format, size, limit):
    block = Block(rng, format, size, limit=limit)
    x, ids, weights = block.inputs()
    clean, victim = block.run_and_check(x, ids, weights), size.tokens // 2
    others = np.arange(size.tokens) != victim
    for poison in np.nan, np.inf, -np.inf:
        spoiled = x.copy()
        spoiled[victim, -1] = poison
        out = block(spoiled, ids, weights)
        assert is_nan(out[victim]), poison
        assert_same_bits(out[others], clean[others], poison)

    weights[victim, 0] = np.inf
    out = block(x, ids, weights)
    assert not np.isfinite(out[victim].astype(FP32)).any()
    assert_same_bits(out[others], clean[others])


@every_format
@few_and_many
@pytest.mark.parametrize("scale_per", ["token", "block"])
def test_a_nan_in_fp8_tokens_stays_in_its_token(rng, format, size, scale_per):
    block = Block(rng, format, size, limit=LIMIT)
    codes, scales, _ = fp8_tokens(rng, (size.tokens, size.hidden), scale_per)
    routing = block.routing()
    clean = block(codes, *routing, scales)
    codes[0, 130], scales[1, -1] = np.nan, np.nan
    out = block(codes, *routing, scales)
    assert is_nan(out[:2])
    assert_same_bits(out[2:], clean[2:])


@every_format
@one_few_and_many
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_clamps_keep_a_nan_and_cut_an_infinity(rng, format, size, activation):
    block = Block(rng, format, size, biases=FP32, activation=activation, limit=LIMIT)
    x, ids, weights = block.inputs()
    ids[0], ids[-1, -1] = 0, 1
    bias, reached = block.options["gate_up_bias"], (ids == 1).any(axis=1)
    bias[:, [3, size.inner + 4, size.inner + 5]] = np.inf, np.inf, -np.inf
    block.rebuild()
    clean = block.run_and_check(x, ids, weights)
    for channel in 7, size.inner + 7:  # of the gate, and of up
        spoiled = bias.copy()
        spoiled[1, channel] = np.nan
        block.rebuild(gate_up_bias=spoiled)
        out = block(x, ids, weights)
        assert is_nan(out[reached]), channel
        assert_same_bits(out[~reached], clean[~reached], channel)


@every_format
@one_few_and_many
@pytest.mark.parametrize(
    ("activation", "gate"), [("swiglu", -14), ("swiglu_oai", -9), ("geglu_tanh", -5.5)]
)
def test_gates_that_are_all_very_negative(rng, format, size, activation, gate):
    """The scale makes such tiny values count in full, and 1 + tanh has no digits left for them."""

    def shift_gates(by):
        bias = np.tile(np.repeat(FP32.type([by, 0]), size.inner), (size.experts, 1))
        block.rebuild(gate_up_bias=bias)

    block = Block(rng, format, size, activation=activation)
    x, *routing = block.inputs()
    x = (x.astype(FP32) / 4).astype(BF16)
    shift_gates(gate)
    assert 0 < np.median(np.abs(block.run_and_check(x, *routing).astype(FP32))) < 1e-3
    for overflowing in -88, -200, -1e4, -1e30:  # the exponential, and then the cube
        shift_gates(overflowing)
        assert (np.abs(block(x, *routing).astype(FP32)) < 1e-30).all(), overflowing


@every_format
@every_size
def test_zero_tokens_give_zeros_and_never_nan(rng, format, size):
    block = Block(rng, format, size)
    x, *routing = block.inputs()
    x[::2] = 0
    assert not block.run_and_check(x, *routing)[::2].any()


@every_format
@every_size
def test_what_an_earlier_call_left_in_the_scratch_memory_does_not_leak_in(rng, format, size):
    """The allocator hands the same memory to calls of the same size."""
    block = Block(rng, format, size)
    x, ids, weights = block.inputs()
    sparse = np.where(rng.random(ids.shape) < 0.5, ids, -1)
    clean = block.run_and_check(x, sparse, weights)
    assert is_nan(block(np.full_like(x, np.nan), ids, weights))
    assert_same_bits(block(x, sparse, weights), clean)


@every_format
@every_size
def test_rows_past_the_counts_do_not_leak_in(rng, format, size):
    block = Block(rng, format, size)
    x, counts = block.masked_inputs()
    used = np.arange(size.tokens) < counts[:, None]
    codes, scales, values = fp8_tokens(rng, x.shape, "block")
    for array in x, codes, scales:
        array.view(np.uint8)[~used] = 0xFF
    block.check_masked(block.masked(x, counts), x, counts)
    block.check_masked(block.masked(codes, counts, scales), values, counts)


def bad_counts(capacity):
    return np.int32([[2, -1, 0, 1], [capacity + 1, 1, 0, 10**6], [INT32.max, INT32.min] * 2])


@pytest.mark.cpu
@every_format
def test_bad_counts_raise_on_the_cpu(rng, format):
    block = Block(rng, format, replace(FEW, experts=4))
    for counts in bad_counts(FEW.tokens):
        with pytest.raises(ValueError, match="counts must be from 0 to the capacity, 3"):
            block.masked(block.masked_inputs()[0], counts)


@pytest.mark.gpu
@every_format
@every_size
def test_bad_counts_are_clamped_on_the_gpu(rng, format, size):
    block = Block(rng, format, replace(size, experts=4))
    x = block.masked_inputs()[0]
    codes, scales, values = fp8_tokens(rng, x.shape, "block")
    for counts in bad_counts(size.tokens):
        clamped = counts.clip(0, size.tokens)
        block.check_masked(block.masked(x, counts), x, clamped)
        block.check_masked(block.masked(codes, counts, scales), values, clamped)


class Guarded:
    """Uploads arrays between bands of 0xFF bytes, which are NaN in every float type."""

    BAND = 1 << 12

    def __init__(self):
        self.buffers = []

    def __call__(self, array):
        band = np.full(self.BAND, 0xFF, np.uint8).view(array.dtype)
        whole = np.concatenate([band, array.ravel(), band])
        self.buffers.append((buffer := upload(whole), whole))
        return buffer._slice(band.size, band.size + array.size).reshape(array.shape)

    def assert_untouched(self):
        for buffer, before in self.buffers:
            assert_same_bits(download(buffer), before)


def layer_with(block, transfer):
    """The block's layer, with each of its tensors put on the device by `transfer`."""
    weights = [
        pq.PackedWeight(w.format, w.shape, {k: transfer(download(t)) for k, t in w.tensors.items()})
        for w in block.weights
    ]
    biases = {name: transfer(block.options[name]) for name in ("gate_up_bias", "down_bias")}
    return pq.QuantMoE(*weights, **biases, max_sms=block.size.max_sms)


def check_every_form(rng, block, layer, transfer):
    x, ids, weights = block.inputs()
    block.check(download(layer(*map(transfer, (x, ids, weights)))), x, ids, weights)
    codes, scales, x = fp8_tokens(rng, x.shape, "block")
    out = layer(*map(transfer, (codes, ids, weights)), x_scale=transfer(scales))
    block.check(download(out), x, ids, weights)

    x, counts = block.masked_inputs()
    counts[-1] = block.size.tokens
    block.check_masked(download(layer.masked(*map(transfer, (x, counts)))), x, counts)
    codes, scales, x = fp8_tokens(rng, x.shape, "token")
    block.check_masked(download(layer.masked(*map(transfer, (codes, counts, scales)))), x, counts)


@every_format
@every_size
def test_nothing_beside_an_input_is_used_and_no_input_is_written(rng, format, size):
    block, guarded = Block(rng, format, size, biases=BF16), Guarded()
    check_every_form(rng, block, layer_with(block, guarded), guarded)
    guarded.assert_untouched()


@every_format
@every_size
def test_every_tensor_may_be_misaligned(rng, format, size):
    block = Block(rng, format, size, biases=BF16)
    check_every_form(rng, block, layer_with(block, shifted), shifted)


@every_format
@pytest.mark.parametrize("scale_per", ["token", "block"])
@few_and_many
def test_bytes_past_h_do_not_leak_in(rng, format, scale_per, size):
    block = Block(rng, format, replace(size, hidden=196))
    codes, scales, x = fp8_tokens(rng, (size.tokens, 196), scale_per)
    padded = np.pad(bits(codes), [(0, 0), (0, 12)], constant_values=0xFF).view(FP8)
    routing = block.routing()
    block.check(block(padded, *routing, scales), x, *routing)


def test_inputs_may_be_strided_views(rng):
    block = Block(rng, "fp8", SOME)
    arrays = dict(zip(("x", "topk_ids", "topk_weights"), block.inputs(), strict=True))
    tensors = {name: upload(array) for name, array in arrays.items()}
    for name, array in arrays.items():
        with refusable(name, view := left_part(array)):
            block.check(download(block.layer(**tensors | {name: view})), *arrays.values())

    x, counts = block.masked_inputs()
    with refusable("x", view := left_part(x)):
        block.check_masked(download(block.layer.masked(view, upload(counts))), x, counts)
