"""QuantMoE's other forms and options: FP8 tokens, masked rows, activations, biases and max_sms."""

from dataclasses import replace

import numpy as np
import paddle
import pytest

import paddle_qgemm as pq
from support import reference
from support.accuracy import assert_same_bits
from support.layer_cases import granularity, mixture, relative_error
from support.moe_problems import (
    ACTIVATIONS,
    FEW,
    LIMIT,
    MANY,
    ONE,
    RAGGED,
    SIZES,
    SOME,
    Block,
    fp8_tokens,
)
from support.numbers import BF16, BLOCK, FP8, FP16, FP32
from support.problems import FP8_FORMATS, KINDS_OF_FORMAT, WEIGHT_ONLY, WITH_FAST_SUM
from support.reference import activate
from support.tensors import download, left_part, upload

every_format = pytest.mark.parametrize("format", KINDS_OF_FORMAT)
every_size = pytest.mark.parametrize("size", SIZES, ids=str)
every_scale = pytest.mark.parametrize("scale_per", ["token", "block"])
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def column_major(scales):
    """Uploads to a view whose last two axes lie swapped in memory."""
    swapped = np.ascontiguousarray(scales.swapaxes(-1, -2))
    strides = [stride // swapped.itemsize for stride in swapped.swapaxes(-1, -2).strides]
    return paddle.as_strided(upload(swapped), list(scales.shape), strides)


@every_format
@every_size
@every_scale
def test_fp8_tokens_with_scales_in_any_strides(rng, format, size, scale_per):
    block = Block(rng, format, size)
    codes, scales, x = fp8_tokens(rng, (size.tokens, size.hidden), scale_per)
    routing = block.routing()
    out = block(codes, *routing, scales)
    assert out.dtype == BF16
    block.check(out, x, *routing)

    views = [column_major(scales), left_part(scales)]
    if scale_per == "token":
        views.append(upload(scales[:, 0]))
    for view in views:
        assert_same_bits(download(block.layer(*map(upload, (codes, *routing)), x_scale=view)), out)


@every_format
@pytest.mark.parametrize("size", [FEW, MANY], ids=str)
def test_one_scale_may_be_broadcast_to_all_tokens(rng, format, size):
    block = Block(rng, format, size)
    codes, routing = fp8_tokens(rng, (size.tokens, size.hidden), "token")[0], block.routing()
    scale = paddle.as_strided(upload(FP32.type([0.5])), [size.tokens, 2], [0, 0])
    out = block.layer(*map(upload, (codes, *routing)), x_scale=scale)
    block.check(download(out), codes.astype(FP32) / 2, *routing)


@pytest.mark.parametrize("format", FP8_FORMATS)
@every_size
def test_tokens_from_quantize_give_the_bits_of_the_floats(rng, format, size):
    block = Block(rng, format, size, batch_invariant=True)
    x, routing = rng.standard_normal((size.tokens, size.hidden)).astype(BF16), block.routing()
    xq, xs = pq.quantize(upload(x), granularity(format))  # it pads a ragged H
    out = block.layer(xq, *map(upload, routing), x_scale=xs)
    assert_same_bits(download(out), block(x, *routing))


@pytest.mark.parametrize("format", [each for each in FP8_FORMATS if granularity(each) == "token"])
@every_size
def test_block_scales_that_a_format_lacks_become_a_power_of_two_for_each_token(rng, format, size):
    block = Block(rng, format, size, batch_invariant=True)
    x, routing = rng.standard_normal((size.tokens, size.hidden), FP32), block.routing()
    codes, scales = reference.quantize(x, "block")
    values = codes.astype(FP32) * scales.repeat(BLOCK, axis=1)[:, : size.hidden]
    again, token_scales = reference.quantize(values, "token", power_of_two=True)
    assert_same_bits(block(codes, *routing, scales), block(again, *routing, token_scales))


@pytest.mark.parametrize("format", WEIGHT_ONLY)
@pytest.mark.parametrize("size", [FEW, SOME, RAGGED], ids=str)
def test_16_bit_experts_get_the_products_of_codes_and_block_scales_in_bfloat16(rng, format, size):
    block = Block(rng, format, size, batch_invariant=True)
    x, routing = rng.standard_normal((size.tokens, size.hidden), FP32), block.routing()
    codes, scales = reference.quantize(x, "block")
    values = codes.astype(FP32) * scales.repeat(BLOCK, axis=1)[:, : size.hidden]
    assert_same_bits(block(codes, *routing, scales), block(values.astype(BF16), *routing))


@pytest.mark.parametrize("format", WEIGHT_ONLY)
def test_16_bit_experts_do_not_round_the_products_of_codes_and_token_scales(rng, format):
    block = Block(rng, format, SOME, batch_invariant=True)
    x, routing = rng.standard_normal((SOME.tokens, SOME.hidden), FP32), block.routing()
    codes, scales = reference.quantize(x, "token")
    out, values = block(codes, *routing, scales, out_dtype="float32"), codes.astype(FP32) * scales
    to_exact, to_rounded = (
        relative_error(out, mixture(each, *routing, block.gate_up, block.down, down_format=format))
        for each in (values, values.astype(BF16))
    )
    assert to_exact < 0.002 < to_rounded


@every_scale
@pytest.mark.parametrize("leading", [(), (2, 3)], ids=str)
def test_fp8_tokens_of_any_leading_shape(rng, scale_per, leading):
    block = Block(rng, "block_fp8", replace(RAGGED, tokens=int(np.prod(leading))))
    codes, scales, x = fp8_tokens(rng, (block.size.tokens, RAGGED.hidden), scale_per)
    routing = block.routing()
    out = block(*(each.reshape(*leading, -1) for each in (codes, *routing, scales)))
    assert out.shape == (*leading, RAGGED.hidden)
    block.check(out.reshape(x.shape), x, *routing)


@pytest.mark.parametrize("size", [ONE, MANY], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_the_result_has_out_dtype(rng, size, dtype):
    block = Block(rng, "fp8", size)
    codes, scales, x = fp8_tokens(rng, (size.tokens, size.hidden), "token")
    floats, *routing = block.inputs(FP16)
    for values, out in [
        (x, block(codes, *routing, scales, out_dtype=dtype.name)),
        (floats, block(floats, *routing, out_dtype=getattr(paddle, dtype.name))),
    ]:
        assert out.dtype == dtype
        block.check(out, values, *routing)


@every_format
@every_size
def test_masked_rows(rng, format, size):
    block = Block(rng, format, size, first_expert=3)
    for dtype, result, hint in (BF16, BF16, None), (FP16, FP16, 1), (FP32, BF16, 1000):
        x, counts = block.masked_inputs(dtype)
        out = block.masked(x, counts, expected_rows=hint)
        assert out.dtype == result
        block.check_masked(out, x, counts)


@every_format
@every_size
@every_scale
def test_masked_fp8_rows_with_scales_in_any_strides(rng, format, size, scale_per):
    block = Block(rng, format, size, biases=FP32)
    counts = block.masked_inputs()[1]
    codes, scales, x = fp8_tokens(rng, (size.experts, size.tokens, size.hidden), scale_per)
    out = block.masked(codes, counts, scales, out_dtype="float16")
    assert out.dtype == FP16
    block.check_masked(out, x, counts)

    used = np.arange(size.tokens) < counts[:, None]
    views = [column_major(scales), left_part(scales)]
    if scale_per == "token":
        views.append(upload(scales[..., 0]))
    for view in views:
        again = block.layer.masked(upload(codes), upload(counts), view, out_dtype="float16")
        assert_same_bits(download(again)[used], out[used])


@every_format
def test_a_batch_invariant_row_is_the_same_masked_as_routed(rng, format):
    block = Block(rng, format, SOME, biases=BF16, limit=LIMIT, batch_invariant=True)
    x, counts = block.masked_inputs()
    x = rng.standard_normal(x.shape).astype(BF16)
    used = np.arange(SOME.tokens) < counts[:, None]
    ids = np.nonzero(used)[0][:, None]
    routed = block(x[used], ids, np.ones(ids.shape, FP32))
    np.testing.assert_array_equal(block.masked(x, counts)[used].astype(FP32), routed.astype(FP32))


@every_format
def test_masked_calls_with_nothing_to_do(rng, format):
    block = Block(rng, format, SOME)
    x, counts = block.masked_inputs()
    assert block.masked(x, 0 * counts).shape == x.shape
    assert block.masked(x[:, :0], 0 * counts).shape == (SOME.experts, 0, SOME.hidden)
    block.check_masked(block.masked(x, counts), x, counts)


def test_the_reference_follows_the_published_formulas():
    gate, up = np.meshgrid(np.linspace(-9, 9, 37), np.linspace(-9, 9, 7))
    y, g, u = np.hstack([gate, up]), gate.clip(max=7), up.clip(-7, 7)
    gelu = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    for activation, limit, expected in [
        ("swiglu", 7, g / (1 + np.exp(-g)) * u),
        ("swiglu_oai", 7, g / (1 + np.exp(-1.702 * g)) * (u + 1)),
        ("geglu_tanh", None, gelu * up),
    ]:
        np.testing.assert_allclose(activate(y, activation, limit), expected, atol=1e-12)


@every_format
@every_size
@every_activation
def test_activations_with_and_without_a_limit(rng, format, size, activation):
    block = Block(rng, format, size, activation=activation)
    inputs = block.inputs()
    free = block.run_and_check(*inputs)
    block.rebuild(limit=LIMIT)
    assert relative_error(block.run_and_check(*inputs), free) > 0.1
    x, counts = block.masked_inputs()
    block.check_masked(block.masked(x, counts), x, counts)


@every_format
@every_size
def test_either_bias_or_both(rng, format, size):
    block = Block(rng, format, size, biases=FP32, first_expert=1, total_experts=size.experts + 2)
    gate_up, down = block.options["gate_up_bias"], block.options["down_bias"]
    for biases in [
        {"gate_up_bias": gate_up.astype(BF16)},
        {"down_bias": down.astype(FP16)},
        {"gate_up_bias": gate_up.astype(FP16), "down_bias": down},
    ]:
        block.options = {name: v for name, v in block.options.items() if "bias" not in name}
        block.rebuild(**biases)
        block.run_and_check(*block.inputs())


@every_format
def test_gpt_oss_experts(rng, format):
    """Its H and I, 2880, are also 64 past a multiple of 128."""
    size = replace(MANY, top_k=4, hidden=320, inner=320)
    block = Block(rng, format, size, biases=BF16, activation="swiglu_oai", limit=LIMIT)
    block.run_and_check(*block.inputs())


@every_size
@pytest.mark.parametrize("format", WITH_FAST_SUM)
def test_the_fast_sum(rng, format, size):
    block = Block(rng, format, size, promote=False)
    block.run_and_check(*block.inputs())


@every_format
@every_size
def test_max_sms_may_change_between_calls(rng, format, size):
    block = Block(rng, format, size, max_sms=3)
    inputs, (x, counts) = block.inputs(), block.masked_inputs()
    assert block.layer.max_sms == 3
    block.run_and_check(*inputs)
    for max_sms in 1, 2**40, None:
        block.layer.max_sms = max_sms
        block.run_and_check(*inputs)
        block.check_masked(block.masked(x, counts), x, counts)


@every_format
def test_max_sms_leaves_batch_invariant_bits_alone(rng, format):
    block = Block(rng, format, replace(SOME, hidden=1024), batch_invariant=True)
    inputs = rng.standard_normal((SOME.tokens, 1024)).astype(BF16), *block.routing()
    out = block(*inputs)
    for max_sms in 1, 7, 64:
        block.layer.max_sms = max_sms
        assert_same_bits(block(*inputs), out)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "relu"}, ValueError, "activation must be swiglu or .*; got 'relu'"),
        ({"activation": "swiglu limit=1"}, ValueError, "activation must be"),
        ({"limit": 0}, ValueError, "limit must be positive"),
        ({"limit": -7.0}, ValueError, "limit must be positive"),
        ({"limit": np.nan}, ValueError, "limit must be positive"),
        ({"limit": 1e39}, ValueError, "limit must be positive"),
        ({"limit": "7"}, TypeError, "limit must be a Python number"),
        ({"max_sms": 0}, ValueError, "max_sms must be at least 1"),
        ({"max_sms": 0.5}, TypeError, "max_sms must be a Python integer"),
        ({"gate_up_bias": np.ones((5, 136), FP32)}, ValueError, r"gate_up_bias .* \[5, 272\]"),
        ({"down_bias": np.ones(200, FP32)}, ValueError, r"down_bias must have shape \[5, 200\]"),
        ({"down_bias": np.ones((5, 200))}, TypeError, "down_bias must be float32 or"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_refused_when_the_layer_is_built(rng, options, error, message):
    with pytest.raises(error, match=message):
        Block(rng, "fp8", **options)


def test_a_bad_max_sms_leaves_the_layer_as_it_was(rng):
    block = Block(rng, "fp8", max_sms=5)
    with pytest.raises(ValueError, match="max_sms must be at least 1"):
        block.layer.max_sms = -1
    assert block.layer.max_sms == 5
    block.run_and_check(*block.inputs())


@pytest.mark.parametrize("format", ["fp8", "w4a16"])
def test_bad_fp8_tokens_are_refused_by_name(rng, format):
    block = Block(rng, format)
    (codes, scales, _), (x, *routing) = fp8_tokens(rng, (37, 200), "block"), block.inputs()
    for error, message, tokens, x_scale in [
        (TypeError, "x_scale must be given with an FP8 x", codes, None),
        (TypeError, "x, when x_scale is given, must be float8_e4m3fn", x, scales),
        (TypeError, "x_scale must be float32", codes, scales.astype(BF16)),
        (ValueError, r"x must have shape \[\.\.\., 200\]", np.zeros((37, 224), FP8), scales),
        (ValueError, "x_scale must have the leading axes of x", codes, scales[:-1]),
        (ValueError, "x_scale must have the leading axes of x", codes, scales.T),
        (ValueError, "x_scale must have the leading axes of x", codes, scales[:1]),
        (ValueError, r"1 \(per token\) or 2 \(per 1x128", codes, scales.repeat(2, axis=1)),
    ]:
        with pytest.raises(error, match=message):
            block(tokens, *routing, x_scale)
    with pytest.raises(TypeError, match="out_dtype must be bfloat16 or float16 or float32"):
        block(x, *routing, out_dtype="int8")
    with pytest.raises(TypeError, match="x_scale must be a Paddle tensor; got ndarray"):
        block.layer(*map(upload, (codes, *routing)), x_scale=scales)


def test_bad_masked_calls_are_refused_by_name(rng):
    block = Block(rng, "fp8")
    x, counts = block.masked_inputs()
    for error, message, arguments, options in [
        (ValueError, r"x must have shape \[5, capacity, 200\]", (x[0], counts), {}),
        (ValueError, r"x must have shape \[5, capacity, 200\]", (x[:4], counts[:4]), {}),
        (ValueError, "counts must hold 5 values", (x, counts[:4]), {}),
        (TypeError, "counts must be int32", (x, counts.astype(np.int64)), {}),
        (TypeError, "counts must be a Paddle tensor", (x, None), {}),
        (TypeError, "out_dtype must be bfloat16 or float16", (x, counts), {"out_dtype": "float32"}),
        (TypeError, "expected_rows must be a Python integer", (x, counts), {"expected_rows": 2.5}),
    ]:
        with pytest.raises(error, match=message):
            block.masked(*arguments, **options)
