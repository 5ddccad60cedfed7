"""QuantMoE against NumPy, on exact operands and on a real layer of Granite."""

import functools

import numpy as np
import pytest
from scipy.special import softmax

import paddle_qgemm as pq
from support import models
from support.accuracy import assert_same_bits
from support.layer_cases import (
    integer_input,
    integer_weight,
    mixture,
    relative_error,
    routing,
    through_fp8,
)
from support.numbers import BF16, FP16, FP32
from support.problems import FORMATS
from support.tensors import captured, download, overwrite, upload

every_format = pytest.mark.parametrize("format", FORMATS)

# With an exact first GEMM, what remains is the second's 0.004 and the result's own rounding.
EXACT_INPUT_ERROR = 0.006
# Rounding the hidden values to FP8 costs 0.027 on average; the GEMMs add their 0.004 each.
HIDDEN_FP8_ERROR = 0.035


class Block:
    def __init__(self, rng, format, experts=5, hidden=200, inner=136, down_format=None, **options):
        self.down_format, self.first = down_format or format, options.get("first_expert", 0)
        gate_up, self.gate_up = integer_weight(rng, format, experts, 2 * inner, hidden)
        down, self.down = integer_weight(rng, self.down_format, experts, hidden, inner)
        self.layer = pq.QuantMoE(gate_up, down, **options)

    def __call__(self, *inputs):
        return download(self.layer(*map(upload, inputs)))

    def check(self, x, ids, weights):
        out = self(x, ids, weights)
        options = {"first_expert": self.first, "down_format": self.down_format}
        expected = mixture(x, ids, weights, self.gate_up, self.down, **options)
        assert out.dtype == x.dtype
        assert relative_error(out, expected) < EXACT_INPUT_ERROR
        return out


@every_format
@pytest.mark.parametrize(("tokens", "dtype"), [(4, FP32), (37, FP16), (600, BF16)], ids=str)
def test_agrees_with_numpy(rng, format, tokens, dtype):
    ids, weights = routing(rng, tokens, 5, 3, np.int64)
    Block(rng, format).check(integer_input(rng, tokens, 200, dtype=dtype), ids, weights)


@pytest.mark.parametrize("formats", [("block_fp8", "w4a8"), ("sparse_fp8", "block_fp8")])
def test_the_two_weights_may_differ_in_format(rng, formats):
    block = Block(rng, formats[0], down_format=formats[1])
    block.check(integer_input(rng, 9, 200), *routing(rng, 9, 5, 2))


@every_format
def test_ids_outside_the_range_add_nothing(rng, format):
    block = Block(rng, format, first_expert=4, total_experts=12)
    x, (ids, weights) = integer_input(rng, 50, 200), routing(rng, 50, 12, 4)
    ids[0], ids[1], ids[2:9, 0] = -1, [0, 3, 9, 11], -1
    x[:2], weights[(ids < 4) | (ids > 8)] = np.nan, np.nan
    assert not block.check(x, ids, weights)[:2].any()
    assert not block(x, np.full_like(ids, -1), weights).any()


@every_format
def test_zero_tokens_and_then_some(rng, format):
    block = Block(rng, format)
    out = block(integer_input(rng, 0, 200), *routing(rng, 0, 5, 2))
    assert (out.shape, out.dtype) == ((0, 200), BF16)
    block.check(integer_input(rng, 6, 200), *routing(rng, 6, 5, 2))


def test_a_thousand_experts(rng):
    block = Block(rng, "fp8", experts=1024, hidden=32, inner=16)
    block.check(integer_input(rng, 90, 32), *routing(rng, 90, 1024, 8))


def test_any_leading_shape(rng):
    block = Block(rng, "block_fp8")
    inputs = integer_input(rng, 6, 200), *routing(rng, 6, 5, 2)
    out = block(*(each.reshape(2, 3, -1) for each in inputs))
    assert_same_bits(out, block.check(*inputs).reshape(2, 3, 200))


@every_format
def test_results_repeat_and_a_batch_invariant_token_ignores_the_others(rng, format):
    block = Block(rng, format, experts=3, hidden=1024, inner=256, batch_invariant=True)
    inputs = rng.standard_normal((150, 1024)).astype(BF16), *routing(rng, 150, 3, 2)
    out = block(*inputs)
    for _ in range(3):
        assert_same_bits(block(*inputs), out)
    assert_same_bits(block(*(each[77:78] for each in inputs)), out[77:78])


def test_errors_name_the_argument(rng):
    block = Block(rng, "fp8")
    gate_up, down = block.layer.gate_up.weight, block.layer.down.weight
    with pytest.raises(ValueError, match=r"gate_up must have shape \[5, 400, 272\]"):
        pq.QuantMoE(down, gate_up)
    with pytest.raises(ValueError, match="first_expert"):
        pq.QuantMoE(gate_up, down, first_expert=-1)
    with pytest.raises(ValueError, match="total_experts must be at least 8"):
        pq.QuantMoE(gate_up, down, first_expert=3, total_experts=5)

    x, (ids, weights) = integer_input(rng, 4, 200), routing(rng, 4, 5, 2)
    for error, message, inputs in [
        (ValueError, "x must have shape", (x[:, :199], ids, weights)),
        (TypeError, "topk_ids must be int32 or int64", (x, weights, ids)),
        (ValueError, "topk_ids must have at least one id for each row", (x[:3], ids, weights)),
        (ValueError, "topk_weights must have shape", (x, ids, weights.T)),
        (TypeError, "topk_weights must be bfloat16", (x, ids, weights.astype(np.float64))),
    ]:
        with pytest.raises(error, match=message):
            block(*inputs)


@functools.cache
def granite(module):
    return models.first_layer_weight(models.GRANITE, module)


def granite_inputs(rng, tokens):
    """Normalized hidden states, and the choice that the layer's own router makes for them."""
    norm = granite("post_attention_layernorm")
    x = (rng.standard_normal((tokens, len(norm))) * norm).astype(BF16)
    logits = x.astype(FP32) @ granite("block_sparse_moe.router.layer").T
    ids = np.argsort(-logits)[:, : models.config(models.GRANITE)["num_experts_per_tok"]]
    return x, ids, softmax(np.take_along_axis(logits, ids, axis=1), axis=1)


@pytest.fixture(scope="module", params=FORMATS)
def granite_layer(request):
    """The layer, and a function that checks its result."""
    format = request.param
    prune = "magnitude" if format == "sparse_fp8" else None
    packed = [
        pq.pack_weight(granite(f"block_sparse_moe.{name}"), format, prune=prune)
        for name in ("input_linear", "output_linear")
    ]
    gate_up, down = (weight.dequantize() for weight in packed)

    def check(out, x, ids, weights):
        expected = mixture(through_fp8(x, format), ids, weights, gate_up, down)
        assert relative_error(download(out), expected) < HIDDEN_FP8_ERROR

    return pq.QuantMoE(*packed), check


@pytest.mark.parametrize("tokens", [4, 150])
def test_a_granite_layer_with_its_own_router(rng, granite_layer, tokens):
    layer, check = granite_layer
    inputs = granite_inputs(rng, tokens)
    check(layer(*map(upload, inputs)), *inputs)


@pytest.mark.gpu
def test_a_granite_layer_replays_with_new_routing(rng, granite_layer):
    layer, check = granite_layer
    tensors = [upload(each) for each in granite_inputs(rng, 24)]
    with captured(lambda: layer(*tensors)) as (replay, out):
        for padding in (0, 20, 3):
            x, ids, weights = granite_inputs(rng, 24)
            ids[:padding] = -1
            for tensor, array in zip(tensors, (x, ids, weights), strict=True):
                overwrite(tensor, array)
            replay()
            check(out, x, ids, weights)
            assert_same_bits(download(out), download(layer(*tensors)))
