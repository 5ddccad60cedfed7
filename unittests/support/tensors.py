"""Moves NumPy arrays to and from the device under test, by plain copies alone.

Paddle's own operators lack FP8 kernels on some devices, so the tests compute nothing with them.
"""

import contextlib

import numpy as np
import paddle

from .numbers import BF16, FP8, bits


def paddle_dtype(dtype):
    return getattr(paddle, np.dtype(dtype).name)


def numpy_dtype(tensor):
    return np.dtype(str(tensor.dtype).removeprefix("paddle."))


def current_place():
    return paddle.framework._current_expected_place()


def borrow(array):
    """A CPU tensor over the memory of a contiguous array."""
    raw = bits(array) if array.dtype in (FP8, BF16) else array  # Paddle reads uint16 as bfloat16
    tensor = paddle.Tensor(value=raw, place=paddle.CPUPlace(), zero_copy=True)
    return tensor.view(paddle.float8_e4m3fn) if array.dtype == FP8 else tensor


def upload(array):
    """A tensor on the current device with the array's dtype, FP8 and bfloat16 included."""
    if array is None:
        return None
    host = borrow(np.array(array, order="C"))
    return host if current_place().is_cpu_place() else host._copy_to(current_place(), True)


def download(tensor):
    if not tensor.is_contiguous() or 0 in tensor.shape:
        return tensor.numpy().view(numpy_dtype(tensor))
    array = np.empty(tensor.shape, numpy_dtype(tensor))
    # numpy() would copy the whole buffer that a slice is cut from.
    borrow(array).copy_(tensor, True)
    return array


def shifted(array):
    """Uploads to a contiguous tensor that starts one element into its buffer."""
    buffer = upload(np.concatenate([array.ravel()[:1], array.ravel()]))
    return buffer._slice(1, 1 + array.size).reshape(array.shape)


def left_part(array):
    """Uploads to `wide[..., :width]`, where the rest of `wide` is 0xFF bytes."""
    wide = np.concatenate([array, (~np.zeros_like(bits(array))).view(array.dtype)], axis=-1)
    strides = [stride // wide.itemsize for stride in wide.strides]
    return paddle.as_strided(upload(wide), list(array.shape), strides)


@contextlib.contextmanager
def refusable(name, tensor):
    """A plug-in device cannot copy a strided input, so there an error that names it is right."""
    try:
        yield
    except ValueError as error:
        if tensor.is_contiguous() or not tensor.place.is_custom_place():
            raise
        assert f"{name} must be contiguous" in str(error)


def overwrite(tensor, array):
    """Changes a tensor's contents and keeps its address, as a captured graph needs."""
    address = tensor.data_ptr()
    tensor.copy_(upload(np.asarray(array, numpy_dtype(tensor)).reshape(tensor.shape)), True)
    if not tensor.place.is_cpu_place():
        paddle.device.synchronize()
    assert tensor.data_ptr() == address


@contextlib.contextmanager
def captured(call):
    """Captures `call()` in a CUDA graph. Gives the replay function and the call's result."""
    from paddle.device.cuda.graphs import CUDAGraph

    def replay():
        graph.replay()
        paddle.device.synchronize()

    graph = CUDAGraph()
    paddle.device.synchronize()
    graph.capture_begin()
    try:
        result = call()
    finally:
        graph.capture_end()
    try:
        yield replay, result
    finally:
        graph.reset()
