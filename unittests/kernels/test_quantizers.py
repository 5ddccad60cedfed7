"""The activation quantizers, bit for bit against NumPy."""

import numpy as np
import pytest

import paddle_qgemm as pq
from paddle_qgemm.compat import sglang
from support import large, reference
from support.accuracy import assert_same_bits
from support.calls import quantize_and_check
from support.numbers import BF16, FP8, FP16, FP32, bits
from support.tensors import download, left_part, refusable, shifted, upload

GRANULARITIES = ("tensor", "token", "block")
every_granularity = pytest.mark.parametrize("granularity", GRANULARITIES)
every_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)


def activations(rng, shape, dtype=BF16):
    """Magnitudes spread widely enough to reach FP8's subnormals."""
    x = rng.standard_normal(shape, FP32) * np.exp2(rng.integers(-12, 4, shape, np.int8), dtype=FP32)
    return x.astype(dtype)


@every_granularity
@every_dtype
def test_any_k(rng, granularity, dtype):
    ragged = (1, 7, 15, 17, 96, 127, 129, 1076, 1368, 4097, 8200, 16385, 70_001)
    for k in (*ragged, 16, 128, 256, 512, 576, 1024, 2048, 4096, 7168, 8192, 16384, 34816):
        quantize_and_check(activations(rng, (5, k), dtype), granularity)


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize("k", [4096, 4099])
def test_the_kernel_for_blocks_of_a_large_input(rng, dtype, k):
    quantize_and_check(activations(rng, (2049, k), dtype), "block")


@every_granularity
def test_any_number_of_rows(rng, granularity):
    for shape in [
        (0, 128),
        (1, 48),
        (33, 200),
        (257, 384),
        (70_001, 16),
        (3001, 1040),
        (2, 3, 5, 160),
    ]:
        quantize_and_check(activations(rng, shape), granularity)


@every_granularity
@every_dtype
def test_power_of_two_scales(rng, granularity, dtype):
    x = activations(rng, (40, 400), dtype)
    x[:3, ::128] = np.array([[448], [450], [446]]) * 4  # at, over and under a power of two
    x[3] = 0
    for rows in (x, x[:1], x[3:]):
        quantize_and_check(rows, granularity, power_of_two=True)


@pytest.mark.parametrize("shape", [(1, 128), (37, 400), (3, 9, 300)], ids=str)
def test_column_major_scales(rng, shape):
    _, scale = quantize_and_check(activations(rng, shape), "block", scale_order="column")
    assert shape[-2] == 1 or scale.strides[-2] == 1


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("scale", [1, 0.3, -7, 1e-3, 1e-30, 1e30])
def test_a_static_scale_rounds_and_saturates_every_finite_input(dtype, scale):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        x = np.where(np.isfinite(x), x, dtype.type(0)).reshape(64, -1)
    quantize_and_check(x, "tensor", scale=np.array([scale], FP32))


@every_granularity
def test_ties_round_to_even_after_a_true_division(rng, granularity):
    """Quotients within an ulp of halfway between two codes, where a reciprocal would differ."""
    codes = np.arange(127, dtype=np.uint8).view(FP8).astype(FP32)
    halfway = np.array([448, 0, *(codes[:-1] + codes[1:]) / 2], FP32)
    for amax in rng.uniform(0.5, 1000, 8).astype(FP32):
        x = halfway * (amax / np.float32(448))
        near = np.stack([x, np.nextafter(x, FP32.type(0)), np.nextafter(x, FP32.type(np.inf)), -x])
        near[:, 0] = amax
        quantize_and_check(near, granularity)


@every_granularity
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("tiny", [0, 1e-38])
def test_zeros_give_zero_codes_and_a_finite_scale(rng, granularity, dtype, tiny):
    x = activations(rng, (3, 4, 384), dtype)
    x[0] = x[1, 2] = x[2, :, 128:256] = tiny
    for values in (x, np.full_like(x, tiny)):
        codes, scale = map(download, quantize_and_check(values, granularity))
        assert not bits(codes)[values == dtype.type(tiny)].any()
        assert np.isfinite(scale).all() and (scale > 0).all()


@every_granularity
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_value_spoils_its_own_scale_alone(rng, granularity, bad):
    x = activations(rng, (6, 384))
    _, clean = reference.quantize(x, granularity)
    x[4, 200] = bad
    scale = download(pq.quantize(upload(x), granularity)[1])
    spoiled = np.zeros(clean.shape, bool)
    spoiled[{"tensor": 0, "token": 4, "block": (4, 1)}[granularity]] = True
    np.testing.assert_array_equal(np.isfinite(scale), ~spoiled)
    assert_same_bits(scale[~spoiled], clean[~spoiled])


@every_granularity
@every_dtype
@pytest.mark.parametrize("counts", [(3, 0, 40, 1), (0, 0, 0, 0), (40, 40, 40, 40)], ids=str)
@pytest.mark.parametrize("filler", [np.nan, 60_000])
def test_masked_rows_do_not_leak_in(rng, granularity, dtype, counts, filler):
    x = activations(rng, (4, 40, 300), dtype)
    x[np.arange(40) >= np.array(counts)[:, None]] = filler
    quantize_and_check(x, granularity, counts=np.array(counts, np.int32))


BAD_COUNTS = np.array([-1, 9, 2**31 - 1, -(2**31), 3], np.int32)


@pytest.mark.cpu
@every_granularity
def test_bad_counts_raise_on_the_cpu(rng, granularity):
    with pytest.raises(ValueError, match="counts"):
        quantize_and_check(activations(rng, (5, 8, 200)), granularity, counts=BAD_COUNTS)


@pytest.mark.gpu
@every_granularity
def test_bad_counts_are_clamped_on_the_gpu(rng, granularity):
    quantize_and_check(activations(rng, (5, 8, 200)), granularity, counts=BAD_COUNTS)


@every_granularity
@every_dtype
@pytest.mark.parametrize("view", [shifted, left_part])
def test_the_input_may_be_a_view(rng, granularity, dtype, view):
    x = activations(rng, (9, 256), dtype)
    with refusable("x", view(x)):
        quantize_and_check(x, granularity, transfer=view)


@pytest.mark.parametrize("kind", ["static", "tensor", "token"])
@pytest.mark.parametrize("k", [256, 1076, 77])
@pytest.mark.parametrize("stale", [0.25, 1e30])
def test_sglangs_quantizers_write_in_place(rng, kind, k, stale):
    x = activations(rng, (19, k))
    held = np.full((19, 1) if kind == "token" else 1, stale, FP32)
    buffer, scale = upload(np.full(x.size + 129, 0xFF, np.uint8).view(FP8)), upload(held)
    codes = buffer._slice(1, 1 + x.size).reshape(x.shape)
    if kind == "token":
        sglang.sgl_per_token_quant_fp8(upload(x), codes, scale)
    else:
        sglang.sgl_per_tensor_quant_fp8(upload(x), codes, scale, kind == "static")
    expected = reference.quantize(x, kind, scale=held if kind == "static" else None)
    assert_same_bits(download(codes), expected[0], "codes")
    assert_same_bits(download(scale), expected[1], "scale")
    assert (np.delete(bits(download(buffer)), np.s_[1 : 1 + x.size]) == 0xFF).all()


def test_inputs_past_32_bit_offsets(rng, full, device):
    if device == "cpu" and not full:
        pytest.skip("6.5 GB: needs --full or --gpu")
    rows, k, period = 62_000, 34_816, 13
    x = activations(rng, (period, k))
    on_device = large.repeated(upload(x.ravel()), [rows, k])
    last = x[:1] * BF16.type(4)  # holds the largest value of all
    last[0, -1] = 1000
    on_device._slice(rows - 1, rows).copy_(upload(last), True)
    edge = (1 << 31) // k  # the row that holds element 2^31
    picked = np.array([0, edge // 2, edge // 2 + 1, edge, edge + 1, rows - 2, rows - 1])
    sample = np.concatenate([x[picked[:-1] % period], last])
    for granularity in GRANULARITIES:
        results = pq.quantize(on_device, granularity)
        for result, expected in zip(results, reference.quantize(sample, granularity), strict=True):
            parts = (
                [result] if result.ndim == 1 else [result._slice(r, r + 1) for r in picked.tolist()]
            )
            assert_same_bits(np.concatenate([*map(download, parts)]), expected, granularity)
        del results, result, parts
    del on_device
    large.release_memory()
