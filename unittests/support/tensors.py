"""Moves NumPy arrays to and from the device under test, by plain copies alone.

Paddle's own operators lack FP8 kernels on some devices, so the tests compute nothing with them.
"""

import contextlib

import ml_dtypes
import numpy as np
import paddle

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
BF16 = np.dtype(ml_dtypes.bfloat16)
FP16 = np.dtype(np.float16)
FP32 = np.dtype(np.float32)


def paddle_dtype(dtype):
    return getattr(paddle, np.dtype(dtype).name)


def numpy_dtype(tensor):
    return np.dtype(str(tensor.dtype).removeprefix("paddle."))


def bits(array):
    """The same memory as unsigned integers, in which NaNs and signed zeros compare exactly."""
    return array.view(f"u{array.itemsize}")


def current_place():
    return paddle.framework._current_expected_place()


def borrow(array):
    """A CPU tensor over the memory of a contiguous array."""
    if array.dtype in (FP8, BF16):
        return borrow(array.view(f"i{array.itemsize}")).view(paddle_dtype(array.dtype))
    return paddle.Tensor(value=array, place=paddle.CPUPlace(), zero_copy=True)


def upload(array):
    """A tensor on the current device with the array's dtype, FP8 and bfloat16 included."""
    if array is None:
        return None
    host = borrow(np.array(array, order="C"))
    return host if current_place().is_cpu_place() else host._copy_to(current_place(), True)


def download(tensor):
    return tensor.numpy().view(numpy_dtype(tensor))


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
