"""QuantLinear against NumPy."""

import numpy as np
import paddle
import pytest

import paddle_qgemm as pq
from support.accuracy import EXACT, PROMOTED, assert_close, assert_same_bits, bound_for
from support.layer_cases import as_operand, integer_input, integer_weight
from support.numbers import BF16, FP16, FP32
from support.problems import FORMATS, FP8_FORMATS, SUMS
from support.tensors import captured, download, left_part, overwrite, refusable, shifted, upload

every_format = pytest.mark.parametrize("format", FORMATS)


@every_format
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("leading", [(), (37,), (2, 3, 5), (0,), (2, 0)], ids=str)
def test_any_leading_shape_and_dtype(rng, format, dtype, leading):
    weight, w = integer_weight(rng, format, 136, 300)
    bias = rng.integers(-9, 9, 136).astype(dtype)
    x = integer_input(rng, *leading, 300, dtype=dtype)
    y = download(pq.QuantLinear(weight, upload(bias))(upload(x)))

    assert (y.shape, y.dtype) == ((*leading, 136), dtype)
    expected = x.astype(np.float64) @ w.T + bias.astype(np.float64)
    assert_close(y, expected.astype(FP32).astype(FP16 if dtype == FP16 else BF16), EXACT)


@pytest.mark.parametrize(("format", "promote"), SUMS)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_random_input_is_within_the_formats_bound(rng, format, promote, dtype):
    weight, w = integer_weight(rng, format, 192, 4096)
    x = rng.standard_normal((33, 4096)).astype(dtype)
    y = download(pq.QuantLinear(weight, promote=promote)(upload(x)))
    assert_close(y, as_operand(x, format) @ w.T, bound_for(format, promote))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FP8_FORMATS)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_one_row_is_not_rounded_to_fp8_unless_it_must_match_a_batch(rng, format, dtype):
    weight, w = integer_weight(rng, format, 2048, 2048)
    x = rng.standard_normal((1, 2048)).astype(dtype)
    assert_close(download(pq.QuantLinear(weight)(upload(x))), x.astype(np.float64) @ w.T, PROMOTED)
    y = download(pq.QuantLinear(weight, batch_invariant=True)(upload(x)))
    assert_close(y, as_operand(x, format) @ w.T, bound_for(format))


@every_format
@pytest.mark.parametrize("view", [shifted, left_part])
def test_x_may_be_a_view(rng, format, view):
    layer, x = pq.QuantLinear(integer_weight(rng, format, 136, 256)[0]), integer_input(rng, 19, 256)
    with refusable("x", tensor := view(x)):
        assert_same_bits(download(layer(tensor)), download(layer(upload(x))))


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("rows", [1, 70])
def test_layers_in_a_row_see_what_the_one_before_wrote(rng, format, dtype, rows):
    """Only in a graph do the launches follow each other closely enough to overlap."""
    layer = pq.QuantLinear(integer_weight(rng, format, 1024, 1024)[0])
    x = upload(np.zeros((rows, 1024), dtype))

    def chain(between):
        y = x
        for _ in range(4):
            y = layer(y)
            between()
        return y

    with captured(lambda: chain(lambda: None)) as (replay, out):
        for _ in range(3):
            overwrite(x, rng.standard_normal(x.shape))
            replay()
            assert_same_bits(download(out), download(chain(paddle.device.synchronize)))


@every_format
def test_a_batch_invariant_row_ignores_the_others(rng, format):
    layer = pq.QuantLinear(integer_weight(rng, format, 128, 2048)[0], batch_invariant=True)
    x = rng.standard_normal((200, 2048)).astype(BF16)
    assert_same_bits(download(layer(upload(x[:1]))), download(layer(upload(x)))[:1])


@every_format
def test_max_sms_may_change_between_calls(rng, format):
    weight, _ = integer_weight(rng, format, 520, 300)
    x = upload(integer_input(rng, 37, 300, dtype=BF16))
    layer = pq.QuantLinear(weight, batch_invariant=True, max_sms=3)
    expected = download(layer(x))
    for max_sms in 1, 2**40, None:
        layer.max_sms = max_sms
        assert_same_bits(download(layer(x)), expected)
    with pytest.raises(ValueError, match="max_sms must be at least 1"):
        layer.max_sms = 0


@every_format
def test_the_weight_is_shared_and_comes_back(rng, format):
    weight, w = integer_weight(rng, format, 40, 200)
    returned = pq.QuantLinear(weight).weight
    assert returned.tensors["data"].data_ptr() == weight.tensors["data"].data_ptr()
    np.testing.assert_array_equal(returned.dequantize(), w)


@pytest.mark.parametrize("format", ["sparse_fp8", "w4a16"])
def test_errors_name_the_argument(rng, format):
    weight, w = integer_weight(rng, format, 40, 200)
    layer = pq.QuantLinear(weight)
    with pytest.raises(TypeError, match="weight must be a PackedWeight"):
        pq.QuantLinear(w)
    with pytest.raises(ValueError, match=r"weight must have shape \[N, K\]"):
        pq.QuantLinear(integer_weight(rng, "fp8", 2, 40, 200)[0])
    with pytest.raises(ValueError, match=r"bias must have shape \[40\]"):
        pq.QuantLinear(weight, upload(np.zeros(200, FP32)))
    with pytest.raises(TypeError, match="bias must be float32"):
        pq.QuantLinear(weight, upload(np.zeros(40)))
    with pytest.raises(ValueError, match=r"x must have shape \[..., 200\]; got \[3, 199\]"):
        layer(upload(np.zeros((3, 199), FP32)))  # padded, it would be as wide as 200
    with pytest.raises(TypeError, match="x must be bfloat16"):
        layer(upload(np.zeros((3, 200))))
