"""QuantMoE against NumPy, on exact operands and on a real layer of Granite."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

import paddle_qgemm as pq
from paddle_qgemm.operators import native
from support import models
from support.accuracy import assert_same_bits
from support.layer_cases import as_operand, granularity, mixture, relative_error
from support.moe_problems import CROWDED, FEW, MANY, ONE, RAGGED, SIZES, SOME, Block, Size
from support.numbers import BF16, FP16, FP32
from support.problems import FORMATS, FP8_FORMATS, KINDS_OF_FORMAT, WEIGHT_ONLY
from support.tensors import captured, download, overwrite, upload

every_format = pytest.mark.parametrize("format", FORMATS)

# Rounding the hidden values to FP8 costs 0.027 on average; the GEMMs add their 0.004 each.
HIDDEN_FP8_ERROR = 0.035
# Two weights, gate, up, the hidden values, their product and the sum each lose 0.0017 to bfloat16.
HIDDEN_16_BIT_ERROR = 0.007

# Any two FP8 formats; each weight-only one before and after an FP8 one, and before another.
MIXED = list(itertools.permutations(FP8_FORMATS, 2))
MIXED += [pair[::step] for pair in zip(WEIGHT_ONLY, FP8_FORMATS, strict=True) for step in (1, -1)]
MIXED += itertools.pairwise((*WEIGHT_ONLY, WEIGHT_ONLY[0]))


@every_format
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_every_dtype(rng, format, size):
    block = Block(rng, format, size)
    for dtype, id_dtype, weights_dtype in [
        (BF16, np.int32, FP16),
        (FP16, np.int64, FP32),
        (FP32, np.int64, BF16),
    ]:
        x, ids, weights = block.inputs(dtype, id_dtype)
        block.run_and_check(x, ids, weights.astype(weights_dtype))


@every_format
@pytest.mark.parametrize(("hidden", "inner"), [(384, 256), (200, 136)])
def test_one_to_thousands_of_tokens(rng, format, hidden, inner):
    block = Block(rng, format, Size(0, 2, 6, hidden, inner))
    for tokens in 1, 2, 4, 5, 8, 9, 16, 17, 33, 64, 129, 257, 400, 1025, 3000:
        block.size = replace(block.size, tokens=tokens)
        block.run_and_check(*block.inputs())


@every_format
@pytest.mark.parametrize("tokens", [1, 4, 150])
def test_any_top_k(rng, format, tokens):
    block = Block(rng, format, Size(tokens, 0, 12, 128, 128))
    for top_k in 1, 2, 3, 4, 6, 8, 9, 16, 33:
        block.size = replace(block.size, top_k=top_k)
        block.run_and_check(*block.inputs())


@every_format
@pytest.mark.parametrize(
    ("hidden", "inner"),
    [(48, 1), (67, 13), (129, 127), (576, 192), (256, 96), (130, 256), (2048, 128), (128, 1536)],
)
def test_any_h_and_i(rng, format, hidden, inner):
    block = Block(rng, format, Size(0, 2, 3, hidden, inner))
    for tokens in 1, 20, 300:
        block.size = replace(block.size, tokens=tokens)
        block.run_and_check(*block.inputs())


@pytest.mark.parametrize("formats", MIXED, ids="-".join)
@pytest.mark.parametrize("size", [ONE, FEW, CROWDED, RAGGED], ids=str)
def test_the_two_weights_may_differ_in_format(rng, formats, size):
    block = Block(rng, formats[0], size, down_format=formats[1])
    block.run_and_check(*block.inputs())
    x, counts = block.masked_inputs()
    block.check_masked(block.masked(x, counts), x, counts)


@every_format
def test_skewed_routing(rng, format):
    block = Block(rng, format, Size(1000, 2, 12, 256, 128))
    x, ids, weights = block.inputs()
    block.run_and_check(x, rng.geometric(0.5, ids.shape) - 1, weights)


@every_format
def test_ids_outside_the_range_add_nothing(rng, format):
    block = Block(rng, format, replace(RAGGED, top_k=4), first_expert=4, total_experts=12)
    x, ids, weights = block.inputs()
    ids[0], ids[1], ids[2:9, 0] = -1, [0, 3, 9, 11], -1
    x[:2], weights[(ids < 4) | (ids > 8)] = np.nan, np.nan
    assert not block.run_and_check(x, ids, weights)[:2].any()
    assert not block(x, np.full_like(ids, -1), weights).any()


@every_format
def test_zero_tokens_and_then_some(rng, format):
    block = Block(rng, format)
    inputs = block.inputs()
    out = block(*(each[:0] for each in inputs))
    assert (out.shape, out.dtype) == ((0, 200), BF16)
    block.run_and_check(*inputs)


@pytest.mark.parametrize("tokens", [1, 90])
def test_a_thousand_experts(rng, tokens):
    block = Block(rng, "fp8", Size(tokens, 8, 1024, 48, 16))
    block.run_and_check(*block.inputs())


def test_any_leading_shape(rng):
    block = Block(rng, "block_fp8", replace(RAGGED, tokens=6))
    inputs = block.inputs()
    out = block(*(each.reshape(2, 3, -1) for each in inputs))
    assert_same_bits(out, block.run_and_check(*inputs).reshape(2, 3, 200))
    first = block(*(each[0] for each in inputs))
    block.check(first[None], *(each[:1] for each in inputs))


@pytest.mark.cpu
@pytest.mark.parametrize("format", FP8_FORMATS)
def test_the_cpu_gives_the_bits_of_the_unfused_operators(rng, format):
    block = Block(rng, format)
    x, ids, weights = map(upload, (rng.standard_normal((37, 200), FP32), *block.routing()))
    blocks = granularity(format) == "block"

    def multiply(q, scale, weight):
        return pq.matmul(q, scale.T if blocks else scale, weight, offsets=offsets)

    q, scale, offsets, rows = native.run("qgemm_dispatch", x, ids, 0, 5, blocks)
    y = multiply(q, scale, block.weights[0])
    y = multiply(*native.run("qgemm_swiglu", y, offsets, blocks), block.weights[1])
    (expected,) = native.run("qgemm_combine", x, y, rows, weights)
    assert_same_bits(download(block.layer(x, ids, weights)), download(expected))


def test_the_check_finds_one_wrong_slot_and_another_rounding(rng):
    block = Block(rng, "fp8", replace(MANY, top_k=8, hidden=128, inner=128))
    x, ids, weights = block.inputs()
    weights[5] = 1
    out, weights[5, 0] = block.run_and_check(x, ids, weights), 0
    with pytest.raises(AssertionError, match=r"1 wrong: \[5\]"):
        block.check(out, x, ids, weights)

    block = Block(rng, "fp8", SOME)
    inputs = block.inputs()
    with pytest.raises(AssertionError, match="0 wrong"):
        block.check(mixture(*inputs, block.gate_up, block.down), *inputs)


def test_errors_name_the_argument(rng):
    block = Block(rng, "fp8")
    gate_up, down = block.layer.gate_up.weight, block.layer.down.weight
    with pytest.raises(ValueError, match=r"gate_up must have shape \[5, 400, 272\]"):
        pq.QuantMoE(down, gate_up)
    with pytest.raises(ValueError, match="first_expert"):
        pq.QuantMoE(gate_up, down, first_expert=-1)
    with pytest.raises(ValueError, match="total_experts must be at least 8"):
        pq.QuantMoE(gate_up, down, first_expert=3, total_experts=5)

    x, ids, weights = block.inputs()
    for error, message, inputs in [
        (ValueError, "x must have shape", (x[:, :199], ids, weights)),
        (ValueError, "x must have shape", (np.zeros((37, 208), BF16), ids, weights)),
        (TypeError, "x must be a Paddle tensor; got NoneType", (None, ids, weights)),
        (TypeError, "topk_ids must be a Paddle tensor; got NoneType", (x, None, weights)),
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


@pytest.fixture(scope="module", params=KINDS_OF_FORMAT)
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
        expected = mixture(as_operand(x, format), ids, weights, gate_up, down)
        bound = HIDDEN_16_BIT_ERROR if format in WEIGHT_ONLY else HIDDEN_FP8_ERROR
        assert relative_error(download(out), expected) < bound

    return pq.QuantMoE(*packed), check


def test_a_granite_layer_with_its_own_router(rng, granite_layer):
    layer, check = granite_layer
    for tokens in 1, 4, 150:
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
