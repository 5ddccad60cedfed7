"""What MXFP4 has that no other format has: nibbles, E8M0, and 15 exponents to a channel."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import paddle_qgemm as pq
from paddle_qgemm.formats import e2m1, mxfp4
from support.accuracy import assert_same_bits
from support.numbers import FP4, FP8, FP32, bits, random_values
from support.tensors import download, upload

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PAIRS, EXPONENTS = np.full((4, 32), 0x77, np.uint8), np.full((4, 2), 127, np.uint8)


@pytest.fixture(autouse=True)
def nothing_is_rounded_unless_a_test_says_so():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* were rounded")
        yield


def meaning(pairs, exponents):
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1)
    scales = np.where(exponents == 255, np.nan, np.exp2(exponents - 127.0))
    return E2M1[codes] * scales.repeat(32, axis=-1)[..., : codes.shape[-1]]


@pytest.mark.host
def test_e2m1_rounds_as_ml_dtypes_on_and_around_every_tie():
    x = np.arange(-40, 41, dtype=FP32) / 4
    x = np.concatenate([x, np.nextafter(x, FP32.type(99)), np.nextafter(x, FP32.type(-99)), -x])
    np.testing.assert_array_equal(bits(e2m1.encode(x)), bits(x.clip(-6, 6).astype(FP4)))
    assert_same_bits(e2m1.decode(np.arange(16, dtype=np.uint8).view(FP4)), E2M1.astype(FP32))


@pytest.mark.parametrize("shape", [(1, 1), (130, 21), (2, 70, 1440)], ids=str)
def test_a_checkpoints_arrays_lose_nothing(rng, shape):
    pairs = rng.integers(0, 256, shape, np.uint8)
    exponents = rng.integers(0, 15, (*shape[:-1], -(-shape[-1] // 16)), np.uint8)
    exponents += rng.integers(0, 238, (*shape[:-1], 1), np.uint8)
    forms = [
        (pairs, exponents),
        (upload(pairs), upload(exponents)),
        (np.asfortranarray(pairs), np.asfortranarray(exponents)),
        (pairs.view(np.int8), exponents.view(ml_dtypes.float8_e8m0fnu)),
        (pairs, np.exp2(exponents - 127.0)),
    ]
    if shape[-1] % 16 == 0:
        blocks = pairs.reshape(*exponents.shape, 16)
        forms += [(blocks, exponents), (upload(blocks), exponents)]
    for form in forms:
        restored = pq.pack_quantized(*form, "mxfp4").dequantize()
        np.testing.assert_array_equal(restored, meaning(pairs, exponents))


@pytest.mark.parametrize("promote", [False, True])
@pytest.mark.parametrize("rows", [8, 480])
def test_every_code_is_multiplied_exactly_at_every_exponent(rng, promote, rows):
    """Rows of the identity read the weights back one by one."""
    pairs = rng.integers(0, 256, (136, 15 * 16), np.uint8)
    exponents = rng.permuted(np.tile(np.arange(15, dtype=np.uint8), (136, 1)), axis=1)
    exponents += rng.integers(80, 160, (136, 1), np.uint8)
    weight, one = pq.pack_quantized(pairs, exponents, "mxfp4"), upload(np.ones(1, FP32))
    parts = np.split(np.eye(480, dtype=FP8), 480 // rows)
    out = np.vstack([download(pq.matmul(upload(x), one, weight, promote=promote)) for x in parts])
    np.testing.assert_array_equal(out.astype(np.float64), meaning(pairs, exponents).T)


@pytest.mark.parametrize("byte", [0, 0x77])
def test_a_nan_scale_spoils_its_group_alone(byte):
    pairs, exponents = PAIRS.copy(), EXPONENTS.copy()
    pairs[2, 16:], exponents[2, 1] = byte, 255
    weight = pq.pack_quantized(pairs, exponents, "mxfp4")
    np.testing.assert_array_equal(weight.dequantize(), meaning(pairs, exponents))
    out = pq.matmul(upload(np.ones((1, 64), FP8)), upload(np.ones(1, FP32)), weight)
    np.testing.assert_array_equal(download(out).astype(FP32), [[384, 384, np.nan, 384]])


def test_groups_below_a_channels_exponents_are_rounded_and_counted():
    pairs = np.tile(np.arange(16, dtype=np.uint8) * 0x11, (2, 3, 6))
    exponents = np.full((2, 3, 6), 200, np.uint8)
    exponents[1, 2] = [186, 185, 200, 184, 182, 0]
    expected = meaning(pairs, exponents)
    low = (exponents[1, 2] < 186).repeat(32)
    expected[1, 2, low] = (expected[1, 2, low] / 2.0**59).astype(FP4).astype(float) * 2.0**59
    assert (expected != meaning(pairs, exponents)).any()
    with pytest.warns(UserWarning, match="4 of 36 groups .* were rounded"):
        weight = pq.pack_quantized(pairs, exponents, "mxfp4")
    np.testing.assert_array_equal(weight.dequantize(), expected)

    values, scales = e2m1.from_nibbles(pairs), e2m1.from_e8m0(exponents)
    *fitted, count = mxfp4.fit(values, scales)
    assert (count, mxfp4.fit(*fitted)[2]) == (4, 0)
    np.testing.assert_array_equal(mxfp4.dequantize(*fitted), expected)
    np.testing.assert_array_equal(mxfp4.dequantize(values, scales), meaning(pairs, exponents))
    for key, array in mxfp4.pack(values, scales).items():
        assert_same_bits(array, download(weight.tensors[key]), key)


@pytest.mark.parametrize("zeros", [0, 0x88])
@pytest.mark.parametrize("exponent", [0, 254])
def test_a_group_of_zeros_sets_no_exponents_and_is_not_counted(zeros, exponent):
    pairs, exponents = PAIRS.copy(), EXPONENTS.copy()
    pairs[:, :16], pairs[3], exponents[:, 0] = zeros, zeros, exponent
    weight = pq.pack_quantized(pairs, exponents, "mxfp4")
    np.testing.assert_array_equal(weight.dequantize(), meaning(pairs, exponents))


def test_a_channel_may_have_any_factor_and_a_group_none(rng):
    values = random_values(rng, "e2m1", (40, 101))
    scales = rng.choice(FP32.type([0, 1, 2, 64]), (40, 4)) * rng.standard_normal((40, 1), FP32)
    expected = values.astype(FP32) * scales.repeat(32, axis=1)[:, :101]
    weight = pq.pack_quantized(values, scales, "mxfp4")
    np.testing.assert_array_equal(weight.dequantize(), expected)
    np.testing.assert_array_equal(pq.join_weights([weight] * 2).dequantize()[40:], expected)


@pytest.mark.host
def test_weights_on_the_grid_are_recovered(rng):
    largest = rng.integers(0, 8, (64, 9, 1))
    values = E2M1[rng.integers(0, largest + 1, (64, 9, 32)) + 8 * rng.integers(0, 2, (64, 9, 32))]
    weight = (values * np.exp2(rng.integers(-14, 1, (64, 9, 1)))).reshape(64, -1)
    np.testing.assert_array_equal(mxfp4.dequantize(*mxfp4.quantize(weight)), weight)


@pytest.mark.host
@pytest.mark.parametrize("magnitude", [1e-25, 1, 1e25])
def test_clipping_below_7_beats_both_clipping_below_8_and_none(rng, magnitude):
    groups = rng.standard_normal((64, 16, 32)) * np.exp2(rng.random((64, 1, 1))) * magnitude
    amax, weight = np.abs(groups).max(axis=-1, keepdims=True), groups.reshape(64, -1)
    error = np.linalg.norm(mxfp4.dequantize(*mxfp4.quantize(weight)) - weight)
    for scales in np.exp2([np.floor(np.log2(amax / 4)), np.ceil(np.log2(amax / 6))]):
        rounded = (groups / scales).clip(-6, 6).astype(FP4).astype(float) * scales
        assert error < np.linalg.norm(rounded - groups)


@pytest.mark.host
def test_what_is_quantized_fits_and_is_finite(rng):
    weight = rng.standard_normal((8, 40, 32)) * np.exp2(-np.arange(40.0))[:, None]
    weight[0, 0, 0] = np.finfo(FP32).max
    values, scales = mxfp4.quantize(weight.reshape(8, -1))
    assert mxfp4.fit(values, scales)[2] == 0
    assert np.isfinite(mxfp4.dequantize(values, scales)).all()


@pytest.mark.parametrize(
    "values, scales, error, message",
    [
        (PAIRS.astype(FP32), EXPONENTS, TypeError, "values must be uint8 or int8.*got float32"),
        (PAIRS[0], EXPONENTS[0], ValueError, r"values must be \[N, K\] or"),
        (PAIRS, EXPONENTS.astype(np.int32), TypeError, r"scales must be uint8 \(E8M0\) or"),
        (PAIRS, EXPONENTS[:, :1], ValueError, "mean groups of 64 .* mxfp4 has groups of 32"),
        (PAIRS, 1.0, ValueError, r"scales must have shape \[4, 2\]"),
        (PAIRS, np.tile([1.0, 3], (4, 1)), ValueError, r"powers of two; got 1.0 at \[0, 0\]"),
        (PAIRS, np.tile([2.0, -1], (4, 1)), ValueError, r"powers of two; got -1.0 at \[0, 1\]"),
        (PAIRS, np.tile([1, np.inf], (4, 1)), ValueError, r"finite.* got inf at \[0, 1\]"),
        (PAIRS.view(FP4), EXPONENTS[:, :1], ValueError, r"one e2m1 value in a byte.* \[0, 0\]"),
    ],
)
def test_pack_quantized_refuses(values, scales, error, message):
    with pytest.raises(error, match=message):
        pq.pack_quantized(values, scales, "mxfp4")
