"""QuantLinear against NumPy."""

import numpy as np
import pytest

import paddle_qgemm as pq
from support.accuracy import EXACT, assert_close, assert_same_bits, bound_for
from support.layer_cases import integer_input, integer_weight, through_fp8
from support.numbers import BF16, FP16, FP32
from support.problems import FORMATS, SUMS
from support.tensors import download, upload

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
def test_random_input_is_within_the_formats_bound(rng, format, promote):
    weight, w = integer_weight(rng, format, 192, 4096)
    x = rng.standard_normal((33, 4096)).astype(BF16)
    y = download(pq.QuantLinear(weight, promote=promote)(upload(x)))
    assert_close(y, through_fp8(x, format) @ w.T, bound_for(format, promote))


@every_format
def test_a_batch_invariant_row_ignores_the_others(rng, format):
    layer = pq.QuantLinear(integer_weight(rng, format, 128, 2048)[0], batch_invariant=True)
    x = rng.standard_normal((200, 2048)).astype(BF16)
    assert_same_bits(download(layer(upload(x[:1]))), download(layer(upload(x)))[:1])


@every_format
def test_the_weight_is_shared_and_comes_back(rng, format):
    weight, w = integer_weight(rng, format, 40, 200)
    returned = pq.QuantLinear(weight).weight
    assert returned.tensors["data"].data_ptr() == weight.tensors["data"].data_ptr()
    np.testing.assert_array_equal(returned.dequantize(), w)


def test_errors_name_the_argument(rng):
    weight, w = integer_weight(rng, "sparse_fp8", 40, 200)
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
