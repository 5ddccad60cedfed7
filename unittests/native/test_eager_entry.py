"""An eager call goes round Paddle's dispatcher, so it must do that dispatcher's duties itself."""

import sys
import threading
import weakref

import numpy as np
import paddle
import pytest

import paddle_qgemm as pq
from paddle_qgemm.operators import eager, gemm, linear, moe, native
from support.accuracy import assert_same_bits
from support.moe_problems import Block
from support.numbers import BF16, FP8, FP32
from support.tensors import download, left_part, upload

ROWS, N, K = 4, 8, 256


@pytest.fixture
def x():
    return upload(np.ones((ROWS, K), FP8))


@pytest.fixture
def scale():
    return upload(np.ones(ROWS, FP32))


@pytest.fixture
def weight():
    return pq.pack_quantized(np.ones((N, K), FP8), 1.0, "fp8")


def test_no_reference_is_gained_or_lost(x, scale, weight):
    out, wrong = upload(np.zeros((ROWS, N), BF16)), upload(np.zeros(N + 1, FP32))
    held = [x, scale, out, wrong, *weight.tensors.values()]
    before = [sys.getrefcount(each) for each in held]
    result = weakref.ref(pq.matmul(x, scale, weight))
    pq.matmul(x, scale, weight, out=out)
    with pytest.raises(ValueError, match="bias must have shape"):
        pq.matmul(x, scale, weight, bias=wrong)
    assert result() is None
    assert [sys.getrefcount(each) for each in held] == before


def test_a_mixture_of_experts_neither_gains_nor_loses_a_reference(rng):
    block = Block(rng, "sparse_fp8", biases=FP32)
    x, ids, weights = map(upload, block.inputs())
    held = [x, ids, weights, *block.layer.buffers()]
    before = [sys.getrefcount(each) for each in held]
    result = weakref.ref(block.layer(x, ids, weights))
    with pytest.raises(TypeError, match="topk_ids must be int32"):
        block.layer(x, weights, ids)
    assert result() is None
    assert [sys.getrefcount(each) for each in held] == before


def test_a_linear_layer_neither_gains_nor_loses_a_reference(weight):
    layer = pq.QuantLinear(weight, upload(np.ones(N, FP32)))
    x, wrong = upload(np.ones((ROWS, K), BF16)), upload(np.ones((ROWS, K)))
    held = [x, wrong, *layer.buffers()]
    before = [sys.getrefcount(each) for each in held]
    result = weakref.ref(layer(x))
    with pytest.raises(TypeError, match="x must be bfloat16"):
        layer(wrong)
    assert result() is None
    assert [sys.getrefcount(each) for each in held] == before


@pytest.mark.cpu
def test_the_result_is_a_constant_to_autograd(x, scale, weight):
    y = pq.matmul(x, scale, weight, out_dtype="float16")
    factor = paddle.to_tensor(np.ones((ROWS, N), FP32), stop_gradient=False)
    (y.astype("float32") * factor).sum().backward()
    assert y.stop_gradient and y.name != pq.matmul(x, scale, weight).name
    assert (factor.grad.numpy() == K).all()


def test_writing_out_counts_as_a_change_in_place(x, scale, weight):
    out = upload(np.zeros((ROWS, N), BF16))
    version = out.inplace_version
    pq.matmul(x, scale, weight, out=out)
    assert out.inplace_version == version + 1


@pytest.mark.cpu
def test_other_threads_run_during_a_call(x, scale, weight):
    interval, stop, calling = sys.getswitchinterval(), threading.Event(), threading.Event()

    def multiply():
        calling.set()
        for _ in range(100_000):
            if stop.is_set():
                return
            pq.matmul(x, scale, weight)
        calling.clear()

    worker = threading.Thread(target=multiply)
    sys.setswitchinterval(1000)  # so only the call itself can hand the interpreter over
    try:
        worker.start()
        calling.wait(1)
        overlapped = calling.is_set()
        stop.set()
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert overlapped


@pytest.mark.parametrize("key, name", [("data", "w"), ("meta", "w_meta"), ("scale", "w_scale")])
def test_a_weight_swapped_for_something_unreadable_is_refused(x, key, name):
    weight = pq.pack_weight(np.ones((2, N, K), FP32), "sparse_fp8", prune="magnitude")
    offsets, array = upload(np.int32([0, 2, ROWS])), download(weight.tensors[key])
    weight.tensors[key] = left_part(array)
    with pytest.raises(ValueError, match=f"{name} must be contiguous"):
        pq.matmul(x, None, weight, offsets=offsets)
    weight.tensors[key] = array
    with pytest.raises(TypeError, match=f"{name} must be a dense Paddle tensor"):
        pq.matmul(x, None, weight, offsets=offsets)


def test_a_freed_tensor_is_an_error(x, scale, weight):
    weight.tensors["data"]._clear_data()
    with pytest.raises((ValueError, TypeError, RuntimeError), match=r"\bw must|holds no memory"):
        pq.matmul(x, scale, weight)


def test_scales_may_be_broadcast_but_not_leave_their_buffer(x, weight):
    buffer = upload(np.full(ROWS, 2, FP32))
    last_for_all = paddle.as_strided(buffer, [ROWS], [0], (ROWS - 1) * FP32.itemsize)
    assert (download(pq.matmul(x, last_for_all, weight)) == 2 * K).all()
    with pytest.raises(ValueError, match="x_scale must lie inside its buffer"):
        pq.matmul(x, paddle.as_strided(buffer, [ROWS], [1 << 20]), weight)


@pytest.mark.cpu
def test_scales_that_strides_cannot_describe_are_copied(rng, x, weight):
    scales = rng.integers(1, 9, ROWS).astype(FP32)
    backwards = upload(scales[::-1])[::-1]
    two_row_axes = upload(scales.reshape(2, 2).T).T
    for rows, view in ((x, backwards), (x.reshape([2, 2, K]), two_row_axes)):
        assert not view.is_contiguous()
        assert (scales * K == download(pq.matmul(rows, view, weight)).reshape(ROWS, N).T).all()


def test_without_the_entry_the_registered_operators_serve(rng, monkeypatch, x, scale, weight):
    block = Block(rng, "w4a8", biases=FP32)
    inputs = [*map(upload, block.inputs())]
    product, mixture = download(pq.matmul(x, scale, weight)), download(block.layer(*inputs))

    monkeypatch.setattr(native, "has_eager_entry", lambda: False)
    monkeypatch.setattr(gemm, "_eager_matmul", eager.entry("matmul"))
    monkeypatch.setattr(moe, "_eager_moe", eager.entry("moe"))
    monkeypatch.setattr(linear, "_eager_linear", eager.entry("linear"))
    called, run = [], native.run
    monkeypatch.setattr(native, "run", lambda name, *rest: called.append(name) or run(name, *rest))
    out = upload(np.zeros((ROWS, N), BF16))
    assert pq.matmul(x, scale, weight, out=out) is out
    assert_same_bits(download(out), product)
    assert_same_bits(download(pq.matmul(x, scale, weight)), product)
    assert_same_bits(download(block.layer(*inputs)), mixture)
    assert_same_bits(download(pq.QuantLinear(weight)(upload(np.ones((ROWS, K), BF16)))), product)
    assert called == ["qgemm_matmul_out", "qgemm_matmul", "qgemm_moe", "qgemm_linear"]
    with pytest.raises(ValueError, match="out must be contiguous"):
        pq.matmul(x, scale, weight, out=left_part(product))
