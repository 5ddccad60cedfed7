"""The formats for 16-bit activations: their rounding, and what `pack_quantized` takes for them."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal

import paddle_qgemm as pq
from paddle_qgemm.formats import QuantizedWeight, e2m1
from support.numbers import BF16, FP8, FP16, FP32, bits, random_values
from support.tensors import upload

INTEGERS = {"w4a16": (4, 128), "w4a16_g64": (4, 64), "w4a16_g32": (4, 32), "w8a16": (8, 128)}
every_integer_format = pytest.mark.parametrize("format", INTEGERS)
on_either_side = pytest.mark.parametrize("place", [np.asarray, upload], ids=["numpy", "paddle"])
FP4 = np.dtype(ml_dtypes.float4_e2m1fn)


def error(format, weight):
    rounded = QuantizedWeight.quantize(format, weight).dequantize().astype(np.float64)
    return np.linalg.norm(rounded - weight) / np.linalg.norm(weight.astype(np.float64))


@every_integer_format
@pytest.mark.parametrize("magnitude", [1e-25, 1, 1e25])
@pytest.mark.parametrize("mean", [0, 2, -5])
def test_the_clipping_search_beats_the_range(rng, format, magnitude, mean):
    (width, group), weight = INTEGERS[format], rng.standard_normal((64, 512), FP32) + mean
    groups, top = weight.reshape(-1, group), 2**width - 1
    low = groups.min(axis=1, keepdims=True).clip(max=0)
    step = (groups.max(axis=1, keepdims=True).clip(0) - low) / top
    zero = np.rint(-low / step)
    by_range = ((np.rint(groups / step) + zero).clip(0, top) - zero) * step - groups
    bound = {4: 0.98, 8: 1}[width] * np.linalg.norm(by_range) / np.linalg.norm(weight)
    assert error(format, weight * np.float32(magnitude)) < bound


@pytest.mark.parametrize("magnitude", [1e-25, 1, 1e25])
def test_nvfp4_s_search_beats_the_maximum(rng, magnitude):
    weight = rng.standard_normal((64, 512), FP32)
    groups, unit = weight.reshape(-1, 16), np.abs(weight).max() / (6 * 448)
    step = (np.abs(groups).max(axis=1, keepdims=True) / 6 / unit).astype(FP8).astype(FP32) * unit
    by_maximum = (groups / step).clip(-6, 6).astype(FP4).astype(FP32) * step - groups
    bound = 0.9 * np.linalg.norm(by_maximum) / np.linalg.norm(weight)
    assert error("nvfp4", weight * np.float32(magnitude)) < bound


def test_magnitudes_round_as_codes_do():
    x = np.arange(0, 9, 1 / 128, dtype=FP32)
    assert_array_equal(e2m1.round_magnitudes(x), x.clip(0, 6).astype(FP4).astype(FP32))


@every_integer_format
def test_weights_on_a_grid_with_zero_points_are_recovered(rng, format):
    width, group = INTEGERS[format]
    codes = rng.integers(0, 2**width, (32, 3, group))
    codes[..., :2] = 0, 2**width - 1
    scales = rng.uniform(0.01, 1, (32, 3, 1)).astype(BF16).astype(FP32)
    weight = ((codes - rng.integers(0, 2**width, scales.shape)) * scales).reshape(32, -1)
    assert error(format, weight.astype(FP32)) == 0


@every_integer_format
@pytest.mark.parametrize("magnitude", [1e-6, 0.02, 1000])
def test_scales_have_the_dtype_of_the_weight(rng, format, magnitude):
    weight = rng.standard_normal((16, 256), FP32) * magnitude
    weight[0] = 0
    for dtype, expected in ((FP32, BF16), (BF16, BF16), (FP16, FP16)):
        scales = QuantizedWeight.quantize(format, weight.astype(dtype)).scales
        assert_array_equal(scales.astype(expected).astype(FP32), scales)
        assert error(format, weight.astype(dtype)) < {4: 0.11, 8: 0.007}[INTEGERS[format][0]]


@every_integer_format
@on_either_side
@pytest.mark.parametrize("kind", [np.int8, np.uint8])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_integers_are_kept_exactly(rng, format, place, kind, dtype):
    width, group = INTEGERS[format]
    low = -(2 ** (width - 1)) if kind == np.int8 else 0
    values = rng.integers(low, low + 2**width, (2, 130, 300)).astype(kind)
    for size, options in ((group, {}), (256, {"group_size": 256}), (300, {})):
        zeros = rng.integers(low, low + 2**width, (2, 130, -(-300 // size))).astype(np.int32)
        scales, own = rng.standard_normal(zeros.shape).astype(dtype), np.arange(300) // size
        for given in (zeros, None):
            points = None if given is None else place(given)
            packed = pq.pack_quantized(
                place(values), place(scales), format, zero_points=points, **options
            )
            zero = low + 2 ** (width - 1) if given is None else zeros[..., own]
            steps = (values.astype(int) - zero).astype(FP32)
            assert_array_equal(packed.dequantize(), steps * scales.astype(FP32)[..., own])
            assert packed.tensors["scale"].dtype == getattr(paddle, dtype.name)


@on_either_side
@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize("global_shape", [(), (2,), (2, 70)], ids=str)
def test_nvfp4_is_kept_exactly(rng, place, group, global_shape):
    values = random_values(rng, "e2m1", (2, 70, 160))
    pairs = bits(values)[..., ::2] | bits(values)[..., 1::2] << 4
    scales = random_values(rng, "normal", (2, 70, 160 // group))  # of either sign
    global_scale = np.asarray(rng.uniform(1e-4, 1, global_shape), FP32)
    options = {"global_scale": place(global_scale), "group_size": group}
    spread = scales.astype(FP32) * global_scale.reshape((*global_shape, 1, 1, 1)[:3])
    expected = values.astype(FP32) * spread.repeat(group, axis=-1)
    for forms in ((place(pairs), place(scales)), (values, bits(scales))):
        assert_array_equal(pq.pack_quantized(*forms, "nvfp4", **options).dequantize(), expected)


def test_joined_parts_and_experts_keep_their_global_scales(rng):
    values, scales = random_values(rng, "e2m1", (96, 32)), np.ones((96, 2), FP8)
    gate, up = (pq.pack_quantized(values, scales, "nvfp4", global_scale=g) for g in (0.1, 0.3))
    joined, expected = pq.join_weights([gate, up]), [gate.dequantize(), up.dequantize()]
    assert_array_equal(joined.dequantize(), np.vstack(expected))
    assert_array_equal(pq.stack_experts([gate, up]).dequantize(), expected)


@pytest.mark.parametrize(
    "first, second, joined", [(0.5, 1 + 2**-10, "float16"), (2**-30, 1 + 2**-10, "float32")]
)
def test_joined_scales_take_the_narrowest_dtype_that_holds_them(first, second, joined):
    values = np.ones((128, 128), np.int8)
    parts = [pq.pack_quantized(values, np.full(128, s, FP32), "w4a16") for s in (first, second)]
    for whole in (pq.join_weights(parts), pq.stack_experts(parts)):
        assert whole.tensors["scale"].dtype == getattr(paddle, joined)
        assert_array_equal(whole.dequantize().reshape(2, -1)[:, 0], [first, second])


INT8, SCALES, PAIRS = np.zeros((4, 256), np.int8), np.ones((4, 2), FP32), np.zeros((4, 16), "u1")


@on_either_side
@pytest.mark.parametrize(
    "format, values, scales, options, message",
    [
        ("w4a16", INT8 + 8, SCALES, {}, r"values must be from -8 to 7; got 8 at \[0, 0\]"),
        ("w4a16", INT8.view("u1") + 16, SCALES, {}, "values must be from 0 to 15; got 16"),
        ("w4a16", INT8.astype("i4"), SCALES, {}, "values must be int8 or uint8"),
        ("w4a16", INT8, SCALES, {"zero_points": INT8[:, :2] + 8}, "zero_points must be from -8"),
        ("w4a16", INT8, SCALES, {"zero_points": SCALES}, "zero_points must be integers"),
        ("w4a16", INT8, SCALES, {"zero_points": INT8}, r"zero_points must have shape \[4, 2\]"),
        ("w4a16", INT8, INT8[:, :2], {}, "scales must be floating point"),
        ("w4a16", INT8, np.ones((4, 8)), {}, "mean groups of 32 .* w4a16 has groups of 128"),
        ("w4a16", INT8, np.ones((4, 8)), {"group_size": 32}, "cannot hold groups of 32"),
        ("w4a16", INT8, SCALES, {"group_size": 256}, r"scales must have shape \[4, 1\]"),
        ("w4a16", INT8, SCALES, {"group_size": -1}, "group_size must be positive"),
        ("w4a16", INT8, SCALES, {"global_scale": 1.0}, "global_scale does not go with"),
        ("w4a8", INT8, SCALES, {"zero_points": INT8[:, :2]}, "zero_points does not go with"),
        ("nvfp4", PAIRS, SCALES, {}, "nvfp4 needs global_scale"),
        ("nvfp4", PAIRS, SCALES * 1.01, {"global_scale": 1.0}, "must be finite e4m3 numbers"),
        ("nvfp4", PAIRS, SCALES * np.nan, {"global_scale": 1.0}, "must be finite e4m3 numbers"),
        ("nvfp4", PAIRS, SCALES, {"global_scale": [1.0, 2.0]}, r"global_scales must have shape"),
    ],
)
def test_pack_quantized_refuses(place, format, values, scales, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pq.pack_quantized(place(values), scales, format, **options)
