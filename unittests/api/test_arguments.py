"""What `quantize` and `matmul` accept, and how they refuse the rest."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_qgemm as pq
from support.accuracy import assert_same_bits
from support.numbers import BF16, FP8, FP16, FP32, random_values
from support.tensors import download, left_part, upload

N, K = 24, 300


def ones(*shape, dtype=FP32):
    return np.ones(shape, dtype)


def on_device(arguments):
    return {k: upload(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}


def weight_of(format, *experts):
    rng = np.random.default_rng(0)
    return pq.pack_weight(rng.standard_normal((*experts, N, K)) * (np.arange(K) % 2), format)


@pytest.mark.parametrize(
    "format, changes, error, message",
    [
        ("fp8", {"weight": ones(N, K)}, TypeError, "weight must be a PackedWeight"),
        ("fp8", {"x": [[1.0]]}, TypeError, "x must be a Paddle tensor; got list"),
        ("fp8", {"x": ones(5, K, dtype=BF16)}, TypeError, "x must be float8_e4m3fn"),
        ("fp8", {"x": ones(5, 320, dtype=FP8)}, ValueError, "x must have the weight's K, 300"),
        ("fp8", {"x": ones(K, 5, dtype=FP8)}, ValueError, "x must have the weight's K, 300"),
        ("fp8", {"x": ones(dtype=FP8)}, ValueError, "x must have the weight's K, 300"),
        ("fp8", {"x_scale": 1.0}, TypeError, "x_scale must be a Paddle tensor; got float"),
        ("fp8", {"x_scale": None}, TypeError, "x_scale must be .* got None"),
        ("fp8", {"x_scale": ones(5, 1, dtype=BF16)}, TypeError, "x_scale must be float32"),
        ("fp8", {"x_scale": ones(4, 1)}, ValueError, r"x_scale .* \[5, 1\]; got \[4, 1\]"),
        ("w4a8", {"x_scale": ones(5, 3)}, ValueError, r"x_scale .* \[5, 1\]; got \[5, 3\]"),
        ("block_fp8", {}, ValueError, r"x_scale .* \[5, 3\] .* \[1, 3\] .* got \[5, 1\]"),
        ("block_fp8", {"x_scale": ones(3, 5)}, ValueError, r"x_scale .* got \[3, 5\]"),
        ("block_fp8", {"x": ones(K, dtype=FP8)}, ValueError, r"x_scale .* shape \[3\]"),
        ("fp8", {"bias": ones(N + 1)}, ValueError, r"bias must have shape \[24\]"),
        ("fp8", {"bias": ones(N, dtype=np.int32)}, TypeError, "bias must be"),
        ("fp8", {"bias": 0}, TypeError, "bias must be a Paddle tensor"),
        ("fp8", {"out": ones(N, 5, dtype=BF16)}, ValueError, r"out must have shape \[5, 24\]"),
        ("fp8", {"out": ones(5, N)}, TypeError, "out must be bfloat16 or float16; got float32"),
        ("fp8", {"out": ones(5, N, dtype=BF16), "out_dtype": FP16}, TypeError, "out must be"),
        ("fp8", {"out_dtype": paddle.float32}, TypeError, "out_dtype must be .* got float32"),
        ("fp8", {"expected_rows": ones(1)}, TypeError, "expected_rows must be a Python integer"),
    ],
)
def test_matmul_refuses(format, changes, error, message):
    good = {"x": ones(5, K, dtype=FP8), "x_scale": ones(5, 1), "weight": weight_of(format)}
    with pytest.raises(error, match=message):
        pq.matmul(**on_device(good | changes))


@pytest.mark.parametrize(
    "groups, error, message",
    [
        ({}, ValueError, "2 experts needs offsets, counts or expert_index"),
        ({"offsets": [0, 2, 5]}, TypeError, "offsets must be a Paddle tensor"),
        ({"offsets": np.int64([0, 2, 5])}, TypeError, "offsets must be int32"),
        ({"offsets": np.int32([0, 5])}, ValueError, "offsets must hold 3 values"),
        ({"counts": np.int32([2, 3])}, ValueError, r"counts, x must have shape \[2, capacity"),
        ({"expert_index": np.int32([0, 1])}, ValueError, "expert_index must hold 5 values"),
        ({"offsets": np.int32([0, 2, 5]), "counts": np.int32([2, 3])}, ValueError, "only one"),
    ],
)
def test_matmul_refuses_groups(groups, error, message):
    x, x_scale = upload(ones(5, K, dtype=FP8)), upload(ones(1))
    with pytest.raises(error, match=message):
        pq.matmul(x, x_scale, weight_of("fp8", 2), **on_device(groups))


def test_counts_are_refused_for_rows_that_lie_end_to_end():
    """Six rows would also pass for two experts with a capacity of three."""
    x, x_scale = upload(ones(6, K, dtype=FP8)), upload(ones(6, 1))
    with pytest.raises(ValueError, match=r"\[2, capacity, K\]; got \[6, 300\].* give offsets"):
        pq.matmul(x, x_scale, weight_of("fp8", 2), counts=upload(np.int32([2, 3])))


@pytest.mark.parametrize("format", ["sparse_fp8", "fp8", "block_fp8", "w4a8", "mxfp4"])
def test_a_vector_is_one_row(rng, format):
    x, weight = rng.standard_normal((1, K), FP32), weight_of(format)
    granularity = "block" if format == "block_fp8" else "token"
    as_row, as_vector = (pq.matmul(*pq.quantize(upload(a), granularity), weight) for a in (x, x[0]))
    assert_same_bits(download(as_vector), download(as_row)[0])


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"x": [1.0]}, TypeError, "x must be a Paddle tensor"),
        ({"x": ones(2, 8, dtype=np.int32)}, TypeError, "x must be bfloat16 or"),
        ({"x": ones(2, 0)}, ValueError, "last axis of x"),
        ({"granularity": "static"}, ValueError, "granularity must be 'tensor', 'token' or 'block'"),
        ({"scale_order": "MN"}, ValueError, "scale_order must be 'row' or 'column'"),
        ({"scale": 0.5}, TypeError, "scale must be a Paddle tensor"),
        ({"scale": ones(0)}, ValueError, r"\) scale must hold 1 value"),
        ({"scale": ones(2)}, ValueError, "scale must hold 1 value"),
        ({"scale": ones(1), "granularity": "token"}, ValueError, "scale goes with"),
        ({"scale": ones(1), "power_of_two": True}, ValueError, "power_of_two"),
        ({"counts": np.int32([1, 1])}, ValueError, r"counts, x must have shape \[E, capacity"),
    ],
)
def test_quantize_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        pq.quantize(**on_device({"x": ones(2, 8), "granularity": "tensor"} | changes))


@pytest.mark.cpu
def test_sparse_and_distributed_tensors_are_refused():
    """Paddle itself would crash on them."""
    dense, weight = upload(ones(5, K)), weight_of("fp8")
    mesh = dist.ProcessMesh([0], dim_names=["rank"])
    for other in (dense.to_sparse_coo(2), dist.shard_tensor(dense, mesh, [dist.Replicate()])):
        with pytest.raises(TypeError, match="x must be a dense Paddle tensor"):
            pq.quantize(other, "token")
        with pytest.raises(TypeError, match="x must be a dense Paddle tensor"):
            pq.QuantLinear(weight)(other)
        with pytest.raises(TypeError, match="bias must be a dense Paddle tensor"):
            pq.matmul(*pq.quantize(dense, "token"), weight, bias=other)


@pytest.mark.parametrize("out_dtype", [paddle.float16, "float16", np.float16, FP16], ids=repr)
def test_a_dtype_may_be_given_in_any_usual_way(out_dtype):
    x, weight = upload(ones(5, K, dtype=FP8)), weight_of("sparse_fp8")
    assert pq.matmul(x, None, weight, out_dtype=out_dtype).dtype == paddle.float16


def test_out_is_returned_and_any_hint_will_do():
    x, weight = upload(ones(5, K, dtype=FP8)), weight_of("sparse_fp8")
    expected = download(pq.matmul(x, None, weight, batch_invariant=True))
    for hint in (-1, np.int64(3), 1 << 40):
        out = upload(ones(5, N, dtype=BF16))
        assert pq.matmul(x, None, weight, out=out, expected_rows=hint, batch_invariant=True) is out
        assert_same_bits(download(out), expected)


def column_major(scales):
    """A view that starts inside a buffer of NaN, whose columns are longer than the view's."""
    *experts, rows, blocks = scales.shape
    buffer = np.full((*experts, blocks, rows + 5), np.nan, FP32)
    buffer[..., 2 : 2 + rows] = scales.swapaxes(-1, -2)
    strides = [stride // FP32.itemsize for stride in buffer.swapaxes(-1, -2).strides]
    return paddle.as_strided(upload(buffer), list(scales.shape), strides, 2 * FP32.itemsize)


@pytest.mark.parametrize("place", [upload, column_major, left_part])
@pytest.mark.parametrize("shared_rows", [1, 128])
@pytest.mark.parametrize("rows", [(0,), (1,), (3,), (200,), (2, 200)], ids=str)
def test_block_scales_are_read_where_they_lie(rng, monkeypatch, place, shared_rows, rows):
    *experts, m = rows
    weight, x = weight_of("block_fp8", *experts), upload(random_values(rng, "normal", (*rows, K)))
    groups = {"counts": upload(np.int32([m, m]))} if experts else {}
    scales = rng.standard_normal((*experts, -(-m // shared_rows), 3), FP32)
    per_row = upload(scales.repeat(shared_rows, axis=-2)[..., :m, :])
    expected = download(pq.matmul(x, per_row, weight, **groups))

    view = place(scales) if m else upload(scales.T).T
    monkeypatch.setattr(paddle.Tensor, "contiguous", None)
    assert_same_bits(download(pq.matmul(x, view, weight, **groups)), expected)


@pytest.mark.parametrize("shape", [(7,), (7, 1)], ids=str)
def test_token_scales_may_be_a_column_of_something_wider(rng, shape):
    weight, x = weight_of("fp8"), upload(random_values(rng, "normal", (7, K)))
    wide = rng.standard_normal((7, 4), FP32)
    column = paddle.as_strided(upload(wide), list(shape), [4, 1][: len(shape)], FP32.itemsize)
    expected = download(pq.matmul(x, upload(wide[:, 1]), weight))
    assert_same_bits(download(pq.matmul(x, column, weight)), expected)


@pytest.mark.cpu
def test_strided_inputs_are_copied_and_left_as_they_were(rng):
    weight, x = weight_of("sparse_fp8"), random_values(rng, "normal", (7, K))
    view = upload(x.T).T
    expected = download(pq.matmul(upload(x), None, weight))
    assert_same_bits(download(pq.matmul(view, None, weight)), expected)
    assert view.strides == [1, 7]


@pytest.mark.cpu
def test_a_strided_bias_is_copied_and_out_is_still_written():
    x, weight = upload(np.zeros((2, K), FP8)), weight_of("sparse_fp8")
    bias, out = upload(np.arange(2 * N, dtype=FP32))[::2], upload(ones(2, N, dtype=BF16))
    assert not bias.is_contiguous()
    assert pq.matmul(x, None, weight, bias=bias, out=out) is out
    assert (download(out) == np.arange(0, 2 * N, 2)).all()


def test_a_strided_out_is_refused_under_the_bytecode_tracer():
    x, weight = upload(ones(5, K, dtype=FP8)), weight_of("sparse_fp8")

    @paddle.jit.to_static(full_graph=False)
    def into(x, out):
        return pq.matmul(x, None, weight, out=out)

    into(x, upload(ones(5, N, dtype=BF16)))
    with pytest.raises(ValueError, match="out must be contiguous"):
        into(x, left_part(ones(5, N, dtype=BF16)))


def test_inputs_may_ask_for_gradients():
    x, bias = upload(np.zeros((2, K), FP32)), upload(np.arange(N, dtype=FP32))
    x.stop_gradient = bias.stop_gradient = False
    out = pq.matmul(*pq.quantize(x, "token"), weight_of("fp8"), bias=bias)
    assert (download(out) == np.arange(N)).all()


@pytest.mark.parametrize("format, granularity", [("fp8", "token"), ("block_fp8", "block")])
def test_empty_slices_of_buffers_are_no_work(format, granularity):
    """Paddle calls such a slice non-contiguous."""
    x, out, index = ones(4, K), ones(4, N, dtype=BF16), np.int32([0, 0, 1, 1])
    x, out, index = (upload(array) for array in (x, out, index))
    xq, xs = pq.quantize(x, granularity)
    assert pq.quantize(x[:0], granularity)[0].shape == [0, 304]
    result = pq.matmul(xq[:0], xs[:0], weight_of(format, 2), expert_index=index[:0], out=out[:0])
    assert result.shape == [0, N]
    assert (download(out) == 1).all()
