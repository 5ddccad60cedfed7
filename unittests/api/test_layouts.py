"""The packed bytes, against the formulas of docs/layouts.md applied to each element."""

import zlib

import numpy as np
import paddle
import pytest

from paddle_qgemm.compat.fastdeploy import wfp8afp8_gemm_sparse_idx_convert
from paddle_qgemm.formats import QuantizedWeight, block_fp8, fp8, mxfp4, sparse_fp8, w4a8
from support.numbers import FP8, FP32, bits, random_values

pytestmark = pytest.mark.host

KEPT = np.array([(2, 3), (1, 3), (1, 2), (0, 3), (0, 2), (0, 1)])


def known_codes():
    e, n, g = np.ogrid[:2, :256, :96]
    return ((5 * e + n * n + 3 * g + n * g // 7) % 6).astype(np.uint8)


def spread(kept, codes):
    quads = np.zeros((*codes.shape, 4), FP8)
    np.put_along_axis(quads, KEPT[codes], kept.reshape(*codes.shape, 2), axis=-1)
    return quads.reshape(*codes.shape[:-1], -1)


def converted_by_fastdeploys_call(codes):
    tiled = paddle.to_tensor(codes.reshape(2, 2, 128, 3, 32).swapaxes(2, 3), place="cpu")
    words = wfp8afp8_gemm_sparse_idx_convert(tiled, 2, 256, 384)
    assert words.place.is_cpu_place()
    return words.numpy()


def converted_by_packing(codes):
    values = spread(np.ones((2, 256, 192), FP8), codes)
    return sparse_fp8.pack(values, np.ones((2, 256), FP32))["meta"]


@pytest.mark.parametrize("convert", [converted_by_fastdeploys_call, converted_by_packing])
def test_sparse_metadata_is_fastdeploys(convert):
    words = convert(known_codes())
    assert (words.dtype, words.shape) == (np.int32, (2, 256, 12))
    assert bits(words).ravel()[:4].tolist() == [0xCECECECE, 0xC8E98E98, 0xCECECECE, 0xE9C4DC4D]
    assert zlib.crc32(words.tobytes()) == 0x711A73C2


def test_sparse_data_and_scales(rng):
    kept = rng.integers(1, 0x7F, (2, 256, 192), np.uint8)
    scales = rng.standard_normal((2, 256), FP32)
    arrays = sparse_fp8.pack(spread(kept.view(FP8), known_codes()), scales)
    e, n_tile, k_tile, j, byte = np.indices((2, 2, 3, 128, 64))
    expected = kept[e, 128 * n_tile + j // 2 + 64 * (j % 2), 64 * k_tile + byte]
    np.testing.assert_array_equal(bits(arrays["data"]), expected.reshape(2, 256, 192))
    i = np.arange(256)
    channel = i // 16 * 16 + i % 16 // 2 + 8 * (i % 2)
    np.testing.assert_array_equal(arrays["scale"], scales[:, channel])


def test_sparse_padding_is_zeros_with_valid_codes():
    arrays = sparse_fp8.pack(np.array([[1, 0, 2]], FP8), np.ones(1, FP32))
    assert np.count_nonzero(bits(arrays["data"])) == 2
    assert np.count_nonzero(arrays["scale"]) == 1
    pairs = arrays["meta"].view(np.uint8)
    assert np.isin([pairs & 15, pairs >> 4], KEPT @ [1, 4]).all()


@pytest.mark.parametrize("codec", [fp8, block_fp8], ids=["fp8", "block_fp8"])
def test_fp8_rows_are_padded_to_16(rng, codec):
    values = random_values(rng, "normal", (2, 130, 129))
    scales = rng.standard_normal(codec.scale_shape(values.shape), FP32)
    arrays = codec.pack(values, scales)
    padded = np.pad(bits(values), [(0, 0), (0, 0), (0, 15)])
    np.testing.assert_array_equal(bits(arrays["data"]), padded)
    np.testing.assert_array_equal(arrays["scale"], scales)


def test_int4_fragments(rng):
    values = rng.integers(-8, 8, (2, 200, 300), np.int8)
    scales = rng.standard_normal((2, 200, 3), FP32)
    arrays = w4a8.pack(values, scales)

    v = np.pad(values, [(0, 0), (0, 56), (0, 84)])
    zigzag = np.where(v >= 0, 2 * v, -2 * v - 1).astype(np.uint8)
    e, n_tile, k_tile, half, pair, warp, g, q, word, b = np.indices((2, 2, 3, 2, 2, 4, 8, 4, 4, 4))
    channel = 128 * n_tile + 64 * half + 16 * warp + g
    k = 128 * k_tile + 64 * pair + 16 * word + 4 * q + b
    expected = zigzag[e, channel, k] | zigzag[e, channel + 8, k] << 4
    np.testing.assert_array_equal(arrays["data"], expected.reshape(2, 2, 3, 8192))

    e, n_tile, k_tile, channel = np.indices((2, 2, 3, 128))
    padded = np.pad(scales, [(0, 0), (0, 56), (0, 0)])
    np.testing.assert_array_equal(arrays["scale"], padded[e, 128 * n_tile + channel, k_tile])


def test_mxfp4_fragments(rng):
    values = random_values(rng, "e2m1", (2, 200, 300))
    exponents = rng.integers(0, 15, (2, 200, 10))
    exponents[..., 3] = 14
    units = np.exp2(rng.integers(-30, 30, (2, 200))).astype(FP32)
    arrays = mxfp4.pack(values, np.exp2(exponents - 8, dtype=FP32) * units[..., None])
    np.testing.assert_array_equal(arrays["scale"], np.pad(units, [(0, 0), (0, 56)]))
    words = arrays["data"].view("<u4")

    codes = np.pad(bits(values), [(0, 0), (0, 56), (0, 84)]).astype(np.uint32)
    e, n_tile, k_tile, slab, pair, thread, odd, h = np.indices((2, 2, 3, 2, 2, 128, 2, 2))
    channel = 128 * n_tile + 64 * slab + 16 * (thread // 32) + thread % 32 // 4 + 8 * h
    k = 128 * k_tile + 32 * (2 * pair + odd) + 4 * (thread % 4)
    expected = 0
    for i in range(4):
        low, high = codes[e, channel, k + i], codes[e, channel, k + 16 + i]
        expected |= (low & 7) << 4 * i | (high & 7) << 4 * (4 + i)
        expected |= low >> 3 << 8 * i + 7 | high >> 3 << 8 * i + 3
    np.testing.assert_array_equal(words[..., :2048], expected.reshape(2, 2, 3, 2048))

    padded = np.pad(exponents, [(0, 0), (0, 56), (0, 2)])
    e, n_tile, k_tile, slab, quad, step, h = np.indices((2, 2, 3, 2, 32, 4, 2))
    channel = 128 * n_tile + 64 * slab + 16 * (quad // 8) + quad % 8 + 8 * h
    nibbles = padded[e, channel, 4 * k_tile + step] << 4 * (2 * step + h)
    np.testing.assert_array_equal(words[..., 2048:], nibbles.sum((-1, -2)).reshape(2, 2, 3, 64))


def in_fragment_order(values):
    """[2, 256, 384] -> [e, n tile, k tile, slab, thread, step, j, c, h]."""
    e, n_tile, k_tile, slab, thread, step, j, c, h = np.indices(
        (2, 2, 3, 2, 128, 8, 2, 2, 2), sparse=True
    )
    channel = 128 * n_tile + 64 * slab + 16 * (thread // 32) + 8 * h + thread % 32 // 4
    k = 128 * k_tile + 16 * step + 8 * j + 2 * (thread % 4) + c
    return values[e, channel, k].astype(np.uint32), j, c, h


def by_quad(groups):
    """[2, 200, groups] -> [e, n tile, k tile, slab, quad, group, h]."""
    count = -(-groups.shape[-1] // 3)
    padded = np.pad(groups, [(0, 0), (0, 56), (0, 3 * count - groups.shape[-1])])
    e, n_tile, k_tile, slab, quad, group, h = np.indices((2, 2, 3, 2, 32, count, 2), sparse=True)
    channel = 128 * n_tile + 64 * slab + 16 * (quad // 8) + 8 * h + quad % 8
    return padded[e, channel, count * k_tile + group]


def words_of_four_steps(fields):
    """[..., thread, step, j, c, h] -> the bytes of words [slab, step / 4, thread, step % 4]."""
    words = fields.sum((-1, -2, -3)).reshape(2, 2, 3, 2, 128, 2, 4).swapaxes(-2, -3)
    return np.ascontiguousarray(words, "<u4").view(np.uint8).reshape(2, 2, 3, -1)


@pytest.mark.parametrize(
    "format, width, group",
    [("w4a16", 4, 128), ("w4a16_g64", 4, 64), ("w4a16_g32", 4, 32), ("w8a16", 8, 128)],
)
def test_weight_only_integer_fragments(rng, format, width, group):
    half, groups = 1 << width - 1, -(-370 // group)
    values, zeros = (rng.integers(-half, half, (2, 200, k), np.int8) for k in (370, groups))
    scales = rng.standard_normal(zeros.shape, FP32)
    arrays = QuantizedWeight.of(format, values, scales, zeros).pack()

    padded = np.pad(zeros.repeat(group, axis=-1), [(0, 0), (0, 56), (0, 0)]).astype(int)
    padded[:, :200, :370] = values
    u, j, c, h = in_fragment_order(padded + half)
    z = by_quad(zeros.astype(int)) + half
    if width == 4:
        expected = words_of_four_steps(u << 16 * c + 8 * j + 4 * h), z[..., 0] | z[..., 1] << 4
    else:
        expected = u.reshape(2, 2, 3, 2, 128, 4, 16).swapaxes(-2, -3), z
    data = np.concatenate([part.reshape(2, 2, 3, -1) for part in expected], axis=-1)
    np.testing.assert_array_equal(arrays["data"], data)
    np.testing.assert_array_equal(arrays["scale"], by_quad(scales).reshape(2, 2, 3, -1))


def test_nvfp4_fragments(rng):
    values = random_values(rng, "e2m1", (2, 200, 370))
    scales = rng.integers(0, 0x7F, (2, 200, 24), np.uint8)
    channels = rng.standard_normal((2, 200), FP32)
    arrays = QuantizedWeight.of("nvfp4", values, scales.view(FP8), None, channels).pack()
    np.testing.assert_array_equal(arrays["scale"], np.pad(channels, [(0, 0), (0, 56)]))

    codes, j, c, h = in_fragment_order(np.pad(bits(values), [(0, 0), (0, 56), (0, 14)]))
    r = 2 * j + h
    fields = (codes & 7) << 16 * c + 3 * r | codes >> 3 << 16 * c + np.array([13, 12, 15, 14])[r]
    np.testing.assert_array_equal(arrays["data"][..., :8192], words_of_four_steps(fields))
    expected = by_quad(scales).reshape(2, 2, 3, 64, 4, 2, 2).swapaxes(-1, -2)
    np.testing.assert_array_equal(arrays["data"][..., 8192:], expected.reshape(2, 2, 3, 1024))
