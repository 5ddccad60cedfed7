"""Quantizing, packing and unpacking in NumPy."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_qgemm import formats
from paddle_qgemm.formats import (
    QuantizedWeight,
    block_fp8,
    checks,
    e4m3,
    fp8,
    sparse_fp8,
    two_four,
    w4a8,
)
from support.numbers import BF16, FP8, FP16, FP32, bits

pytestmark = pytest.mark.host
every_format = pytest.mark.parametrize("format", formats.NAMES)


def quantize(format, weight):
    pruning = {"prune": "magnitude"} if format == "sparse_fp8" else {}
    return QuantizedWeight.quantize(format, weight, **pruning)


def rounded(format, weight):
    return quantize(format, weight).dequantize()


def test_the_limits_are_the_kernels():
    header = (Path(__file__).parents[2] / "gpu_kernels/qgemm.h").read_text()
    limits = {name: 1 << int(n) for name, n in re.findall(r"QGEMM_(MAX_\w+) = 1 << (\d+)", header)}
    assert limits == {name: value for name, value in vars(checks).items() if name[:4] == "MAX_"}


def test_e4m3_rounds_as_ml_dtypes_on_and_around_every_tie():
    upper_halves = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    x = (upper_halves | np.array([0, 1, 0x8000, 0xFFFF], np.uint32)).view(FP32).ravel()
    x = x[~np.isnan(x)]
    np.testing.assert_array_equal(bits(e4m3.encode(x)), bits(x.clip(-448, 448).astype(FP8)))
    codes = np.arange(256, dtype=np.uint8).view(FP8)
    np.testing.assert_array_equal(e4m3.decode(codes), codes.astype(FP32))


@every_format
@settings(max_examples=25)
@given(
    experts=st.sampled_from([(), (1,), (3,)]),
    n=st.integers(1, 300),
    k=st.integers(1, 400) | st.sampled_from([128, 256]),
)
def test_packing_is_lossless(format, experts, n, k):
    shape = (*experts, n, k)
    weight = quantize(format, np.random.default_rng(k).standard_normal(shape, FP32))
    arrays = weight.pack()
    assert all(array.flags.c_contiguous for array in arrays.values())
    again = QuantizedWeight.unpack(format, arrays, shape)  # which checks them against the layout
    for array, expected in zip(again.arrays, weight.arrays, strict=True):
        np.testing.assert_array_equal(bits(array), bits(expected))


def test_fp8_scales_each_channel_to_448(rng):
    weight = rng.standard_normal((2, 700, 130), FP32)
    values, scales = fp8.quantize(weight)
    np.testing.assert_array_equal(scales, np.abs(weight).max(axis=-1) / np.float32(448))
    np.testing.assert_array_equal(bits(values), bits((weight / scales[..., None]).astype(FP8)))
    np.testing.assert_array_equal(
        fp8.dequantize(values, scales), values.astype(FP32) * scales[..., None]
    )


def test_block_fp8_scales_each_block_to_448(rng):
    weight = rng.standard_normal((2, 200, 300), FP32)
    values, scales = block_fp8.quantize(weight)
    restored = block_fp8.dequantize(values, scales)
    assert scales.shape == (2, 2, 3)
    for e, i, j in np.ndindex(scales.shape):
        block = np.s_[e, 128 * i : 128 * i + 128, 128 * j : 128 * j + 128]
        assert scales[e, i, j] == np.abs(weight[block]).max() / np.float32(448)
        expected = (weight[block] / scales[e, i, j]).astype(FP8)
        np.testing.assert_array_equal(bits(values[block]), bits(expected))
        np.testing.assert_array_equal(restored[block], expected.astype(FP32) * scales[e, i, j])


@pytest.mark.parametrize("magnitude", [1e-25, 1, 1e25])
def test_the_clipping_search_beats_the_maximum(rng, magnitude):
    weight = rng.standard_normal((64, 512), FP32)
    groups = weight.reshape(-1, 128)
    step = np.abs(groups).max(axis=1, keepdims=True) / 7
    by_maximum = np.linalg.norm(np.rint(groups / step) * step - groups)
    searched = np.linalg.norm(rounded("w4a8", weight * magnitude) / magnitude - weight)
    assert searched < 0.85 * by_maximum


@pytest.mark.parametrize("format", ["w4a8", "w4a16"])
@pytest.mark.parametrize("lowest", [-8, -7])
def test_weights_on_an_int4_grid_are_recovered(rng, format, lowest):
    values = rng.integers(lowest, 8, (32, 3, 128))
    values[..., 0] = lowest
    weight = (values * rng.standard_normal((32, 3, 1)).astype(BF16).astype(FP32)).reshape(32, -1)
    np.testing.assert_array_equal(rounded(format, weight), weight)


def test_int4_scales_are_bfloat16_only_when_that_is_exact(rng):
    values, scales = w4a8.quantize(rng.standard_normal((5, 200), FP32))
    assert w4a8.pack(values, scales)["scale"].dtype == BF16
    scales[4, 1] = 1.001
    arrays = w4a8.pack(values, scales)
    np.testing.assert_array_equal(w4a8.unpack(arrays, values.shape)[1], scales)


@every_format
@pytest.mark.parametrize("value", [0, -0.0, 1e-38])
def test_zeros_give_zeros_and_finite_scales(format, value):
    weight = quantize(format, np.full((3, 130), value, FP32))
    assert not weight.dequantize().any()
    assert np.isfinite(weight.scales).all()


@every_format
@pytest.mark.parametrize("dtype", [BF16, FP16, np.dtype(np.float64)], ids=str)
def test_the_dtype_and_order_of_a_weight_do_not_matter(rng, format, dtype):
    transposed = rng.standard_normal((140, 130)).astype(dtype).T
    transposed.flags.writeable = False
    suits_scales_to_dtype = dtype == FP16 and formats.get(format).zero_points
    clean = np.ascontiguousarray(transposed, FP16 if suits_scales_to_dtype else FP32)
    np.testing.assert_array_equal(rounded(format, transposed), rounded(format, clean))


@every_format
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
def test_a_weight_that_is_not_finite_is_refused(format, bad):
    weight = np.zeros((2, 600, 130))
    weight[1, 599, 7] = bad
    with pytest.raises(ValueError, match=r"weight must be finite.* at \[1, 599, 7\]"):
        quantize(format, weight)


@every_format
@pytest.mark.parametrize(
    "shape, complaint",
    [
        ((8,), r"\[N, K\] or \[E, N, K\]"),
        ((1, 1, 8, 8), r"\[N, K\] or \[E, N, K\]"),
        ((8, 0), "K must be from 1"),
        ((1 << 20, (1 << 20) + 1), "K must be from 1 to 1048576"),
        (((1 << 20) + 1, 1 << 20), "N must be from 1 to 1048576"),
        ((65537, 4096, 4096), "E must be from 1 to 65536"),
    ],
)
def test_a_shape_past_the_limits_is_refused_at_once(format, shape, complaint):
    with pytest.raises(ValueError, match=f"weight .*{complaint}"):
        quantize(format, np.broadcast_to(np.float32(0), shape))


@every_format
def test_memory_stays_near_the_size_of_the_result(format):
    weight = np.ones((2, 2048, 1024), BF16)
    tracemalloc.start()
    quantize(format, weight).pack()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * weight.nbytes


def test_magnitude_keeps_the_two_largest_and_the_earlier_of_equals():
    quads = np.array(list(np.ndindex(5, 5, 5, 5)), FP32) - 2
    expected = np.zeros(quads.shape, bool)
    np.put_along_axis(expected, np.argsort(-np.abs(quads), kind="stable")[:, :2], True, axis=1)
    np.testing.assert_array_equal(two_four.magnitude_mask(quads), expected)
    assert two_four.magnitude_mask(np.array([4, 3, 2, 1, 1, 2, 3.0])).nonzero()[0].tolist() == [
        *(0, 1),
        *(5, 6),
    ]


@pytest.mark.parametrize("mask_dtype", [bool, np.uint8, FP32])
def test_a_mask_says_what_is_kept_and_sets_the_scale(mask_dtype):
    weight = np.array([[100, 7, -3.5, 100, 1.75, 100]], FP32)
    mask = np.array([[0, 1, 1, 0, 1, 0]], mask_dtype)
    values, scales = sparse_fp8.quantize(weight, mask=mask)
    assert values.astype(FP32).tolist() == [[0, 448, -224, 0, 112, 0]]
    assert scales.tolist() == [1 / 64]


@pytest.mark.parametrize("pattern", range(16))
def test_a_quad_holds_at_most_two_without_pruning(pattern):
    weight = np.full((130, 12), -0.0, FP32)
    weight[129, 8:] = [-7 * (pattern >> position & 1) for position in range(4)]
    if pattern.bit_count() <= 2:
        arrays = sparse_fp8.pack(*sparse_fp8.quantize(weight))
        restored = sparse_fp8.dequantize(*sparse_fp8.unpack(arrays, weight.shape))
        np.testing.assert_array_equal(restored, weight)
        return
    with pytest.raises(ValueError, match=r"weight is not 2:4.*\[129, 8\].*prune="):
        sparse_fp8.quantize(weight)
    with pytest.raises(ValueError, match=r"mask must keep at most two.*\[129, 8\]"):
        sparse_fp8.quantize(weight, mask=weight != 0)
    with pytest.raises(ValueError, match=r"values are not 2:4.*\[129, 8\]"):
        sparse_fp8.pack(weight.astype(FP8), np.ones(130, FP32))


def test_a_third_weight_counts_even_if_it_would_round_to_zero():
    with pytest.raises(ValueError, match="not 2:4"):
        sparse_fp8.quantize(np.array([[1, 1, 1e-20, 0]], FP32))
