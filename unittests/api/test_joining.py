"""Joined and stacked weights have the bytes that packing the whole would have given."""

import numpy as np
import pytest

import paddle_qgemm as pq
from paddle_qgemm import formats
from support.accuracy import assert_same_bits
from support.numbers import FP32
from support.tensors import current_place, download

every_format = pytest.mark.parametrize("format", formats.NAMES)


def pack(weight, format):
    return pq.pack_weight(weight, format, prune="magnitude" if format == "sparse_fp8" else None)


def ones(*shape, format="fp8"):
    return pack(np.ones(shape, FP32), format)


def assert_same_weight(actual, expected):
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    for key, tensor in expected.tensors.items():
        assert actual.tensors[key].place == current_place()
        assert_same_bits(download(actual.tensors[key]), download(tensor), key)


@every_format
@pytest.mark.parametrize("experts", [(), (3,)], ids=["dense", "experts"])
@pytest.mark.parametrize("sizes", [(200,), (128, 128), (256, 128, 72), (96, 1, 200)], ids=str)
def test_joining_equals_packing_the_whole(rng, format, experts, sizes):
    floats = [rng.standard_normal((*experts, n, 200), FP32) * n for n in sizes]
    parts = [pack(weight, format) for weight in floats]
    if format == "block_fp8" and sizes[0] == 96:
        with pytest.raises(ValueError, match="every N but the last must be a multiple"):
            pq.join_weights(parts)
    else:
        assert_same_weight(pq.join_weights(parts), pack(np.concatenate(floats, -2), format))


@every_format
@pytest.mark.parametrize("shape", [(1, 128, 128), (5, 200, 328)], ids=str)
def test_stacking_equals_packing_the_whole(rng, format, shape):
    floats = rng.standard_normal(shape, FP32)
    assert_same_weight(pq.stack_experts(pack(w, format) for w in floats), pack(floats, format))


@pytest.mark.parametrize("n", [128, 40])
def test_float32_scales_beside_bfloat16_ones_lose_nothing(rng, n):
    values = rng.integers(-8, 8, (2, n, 128), np.int8)
    scales = np.stack([np.full((n, 1), scale, FP32) for scale in (0.5, 0.1)])
    parts = [pq.pack_quantized(v, s, "w4a8") for v, s in zip(values, scales, strict=True)]
    assert parts[0].tensors["scale"].dtype != parts[1].tensors["scale"].dtype
    assert_same_bits(pq.stack_experts(parts).dequantize(), values * scales)
    assert_same_bits(pq.join_weights(parts).dequantize(), np.vstack(values * scales))


@pytest.mark.parametrize("call", ["join_weights", "stack_experts"])
def test_weights_that_do_not_go_together_are_refused(call):
    for weights, error, message in [
        ([], ValueError, "at least one"),
        (ones(8, 16), TypeError, "a list of PackedWeight; got PackedWeight"),
        ([ones(8, 16), np.ones((8, 16))], TypeError, "must be a PackedWeight; got ndarray"),
        ([ones(8, 16), ones(8, 16, format="w4a8")], ValueError, "one format; got fp8 and w4a8"),
        ([ones(8, 16), ones(8, 12)], ValueError, r"got \[8, 16\], \[8, 12\]"),
        ([ones(2, 8, 16), ones(3, 8, 16)], ValueError, r"got \[2, 8, 16\], \[3, 8, 16\]"),
        ([ones(1, 8, 16), ones(8, 16)], ValueError, r"got \[1, 8, 16\], \[8, 16\]"),
        ([ones(32, 16)] * 65537, ValueError, "must be from 1 to"),
    ]:
        with pytest.raises(error, match=message):
            getattr(pq, call)(weights)


@every_format
def test_slices_of_larger_tensors_join_as_copies_do(rng, format):
    floats = rng.standard_normal((3, 128, 256), FP32) * np.array([1, 10, 100], FP32)[:, None, None]
    whole = pack(floats, format)
    parts = [
        pq.PackedWeight(format, (128, 256), {key: t[expert] for key, t in whole.tensors.items()})
        for expert in range(3)
    ]
    assert_same_weight(pq.stack_experts(parts), whole)
    assert_same_weight(pq.join_weights(parts), pack(floats.reshape(-1, 256), format))
