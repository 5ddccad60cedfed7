"""`pack_weight`, `pack_quantized` and `PackedWeight`."""

import numpy as np
import paddle
import pytest

import paddle_qgemm as pq
from paddle_qgemm import formats
from support.numbers import BF16, FP8, FP16, FP32, random_values
from support.tensors import current_place, upload

ONES = np.ones((4, 256), FP32)


@pytest.mark.parametrize("format", formats.NAMES)
@pytest.mark.parametrize("shape", [(70, 200), (2, 130, 128)], ids=str)
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
def test_arrays_and_tensors_pack_alike(rng, format, shape, dtype):
    weight = rng.standard_normal(shape).astype(dtype)
    weight[..., ::2] = 0
    packed, from_tensor = pq.pack_weight(weight, format), pq.pack_weight(upload(weight), format)
    assert (packed.format, packed.shape) == (format, shape)
    assert all(tensor.place == current_place() for tensor in packed.tensors.values())
    restored, exact = packed.dequantize(), weight.astype(FP32)
    assert (restored.dtype, restored.shape) == (FP32, shape)
    np.testing.assert_array_equal(from_tensor.dequantize(), restored)
    bound = {"int4": 0.1, "e2m1": 0.12, "int8": 0.006, "e4m3": 0.03}[formats.get(format).value_type]
    assert np.linalg.norm(restored - exact) < bound * np.linalg.norm(exact)


def test_a_parameter_packs_through_its_transpose():
    linear = paddle.nn.Linear(40, 24)
    expected = pq.pack_weight(linear.weight.numpy().T, "fp8").dequantize()
    np.testing.assert_array_equal(pq.pack_weight(linear.weight.T, "fp8").dequantize(), expected)


def test_a_mask_may_be_a_tensor():
    mask = np.broadcast_to(np.arange(256) % 4 > 1, ONES.shape)
    packed = pq.pack_weight(7 * ONES, "sparse_fp8", mask=upload(mask))
    np.testing.assert_array_equal(packed.dequantize(), 7 * mask)


@pytest.mark.parametrize("format", ["fp8", "sparse_fp8"])
@pytest.mark.parametrize("place", [np.asarray, upload], ids=["numpy", "paddle"])
@pytest.mark.parametrize("scale_shape", [(), (1,), (3,), (3, 1), (3, 1, 1), (3, 5), (3, 5, 1)])
def test_scales_per_tensor_expert_or_channel(rng, format, place, scale_shape):
    values = random_values(rng, "normal", (3, 5, 32))
    values[..., ::2] = 0
    scales = np.asarray(rng.standard_normal(scale_shape)).astype(BF16)
    packed = pq.pack_quantized(place(values), place(scales), format)
    spread = scales.astype(FP32).reshape(scale_shape + (1,) * (3 - len(scale_shape)))
    np.testing.assert_array_equal(packed.dequantize(), values.astype(FP32) * spread)


@pytest.mark.parametrize("format, scale_shape", [("fp8", (130,)), ("block_fp8", (2, 2))])
def test_tensors_in_the_native_layout_are_shared(rng, format, scale_shape):
    values = upload(random_values(rng, "normal", (130, 144)))
    scales = upload(rng.standard_normal(scale_shape, FP32))
    tensors = pq.pack_quantized(values, scales, format).tensors
    assert tensors["data"].data_ptr() == values.data_ptr()
    assert tensors["scale"].data_ptr() == scales.data_ptr()


def test_transposed_tensors_are_repacked(rng):
    values, scales = random_values(rng, "normal", (256, 256)), rng.standard_normal((2, 2), FP32)
    expected = pq.pack_quantized(values, scales, "block_fp8").dequantize()
    for views in [(upload(values.T).T, upload(scales)), (upload(values), upload(scales.T).T)]:
        np.testing.assert_array_equal(pq.pack_quantized(*views, "block_fp8").dequantize(), expected)


@pytest.mark.parametrize(
    "weight, format, options, error, message",
    [
        (ONES, "int8", {}, ValueError, "format must be one of sparse_fp8, .*'int8'"),
        (ONES.astype(np.uint16), "fp8", {}, TypeError, "weight must be float32.*got uint16"),
        (ONES.astype(FP8), "fp8", {}, TypeError, "pack_quantized"),
        (ONES.astype(BF16).view(np.uint16), "fp8", {}, TypeError, "pass the tensor itself"),
        (None, "fp8", {}, TypeError, "weight must be .* Pass a NumPy array"),
        ("fp8", ONES, {}, TypeError, "format must be one of .* got ndarray"),
        (ONES, "sparse_fp8", {}, ValueError, "weight is not 2:4"),
        (ONES, "sparse_fp8", {"prune": "wanda"}, ValueError, "prune must be 'magnitude'"),
        (ONES, "sparse_fp8", {"prune": "magnitude", "mask": ONES}, ValueError, "prune and mask"),
        (ONES, "sparse_fp8", {"mask": ONES.T}, ValueError, r"mask must have .* \[4, 256\]"),
        (ONES, "sparse_fp8", {"mask": ONES / 2}, ValueError, "mask must hold only"),
        (ONES, "w4a8", {"prune": "magnitude"}, ValueError, "prune and mask go with"),
    ],
)
def test_pack_weight_refuses(weight, format, options, error, message):
    with pytest.raises(error, match=message):
        pq.pack_weight(weight, format, **options)


@pytest.mark.parametrize(
    "values, scales, format, error, message",
    [
        (ONES, 1.0, "fp8", TypeError, "values must be float8_e4m3fn; got float32"),
        ((ONES * np.nan).astype(FP8), 1.0, "fp8", ValueError, "values must be finite"),
        (ONES.astype(FP8), 1, "fp8", TypeError, "scales must be floating point"),
        (ONES.astype(FP8), ONES[0], "fp8", ValueError, r"scales must have shape \[4\]"),
        (ONES.astype(FP8), ONES[:2, :1], "block_fp8", ValueError, r"scales .* shape \[1, 2\]"),
        (ONES.astype(np.uint8), ONES[:, :2], "w4a8", TypeError, "values must be int8"),
        (ONES.astype(np.int8), ONES[:, :4], "w4a8", ValueError, "groups of 64"),
        *[
            (np.full((4, 256), value, np.int8), ONES[:, :2], "w4a8", ValueError, "from -8 to 7")
            for value in (8, -9, 127, -128)
        ],
    ],
)
def test_pack_quantized_refuses(values, scales, format, error, message):
    with pytest.raises(error, match=message):
        pq.pack_quantized(values, scales, format)


@pytest.mark.cpu
def test_a_weight_may_be_one_of_paddles_sparse_tensors():
    weight = ONES * 448 * (np.arange(256) % 2).astype(FP32)
    for sparse in (upload(weight).to_sparse_coo(2), upload(weight).to_sparse_csr()):
        np.testing.assert_array_equal(pq.pack_weight(sparse, "sparse_fp8").dequantize(), weight)


def test_a_packed_weight_checks_its_tensors():
    good = pq.pack_weight(ONES, "fp8").tensors
    for shape, tensors, error, message in [
        ((4, 256), {"data": good["data"]}, ValueError, r"must be \['data', 'scale'\]"),
        ((4, 128), good, ValueError, r"tensors\['data'\] must have shape \[4, 128\]"),
        (256, good, TypeError, "shape must be"),
        ((4, 256), None, TypeError, "tensors must be a dict"),
        ((256,), good, ValueError, "shape must be"),
        ((4, 256), good | {"data": upload(ONES)}, TypeError, r"\['data'\] must be float8_e4m3fn"),
        ((4, 256), good | {"scale": ONES[:, 0]}, TypeError, r"\['scale'\] must be a Paddle tensor"),
        ((4, 256), good | {"data": upload(ONES.T.astype(FP8)).T}, ValueError, "contiguous"),
    ]:
        with pytest.raises(error, match=message):
            pq.PackedWeight("fp8", shape, tensors)
