"""Device memory from the CUDA driver, for calls of the C interface.

Paddle's allocator would hide an overrun, and compute-sanitizer is slow to start Paddle.
"""

import ctypes
import functools
from ctypes import byref, c_size_t, c_void_p

import numpy as np

_MULTIPROCESSOR_COUNT, _NON_BLOCKING, _RELAXED_CAPTURE, _KERNEL_NODE = 16, 1, 2, 0  # from cuda.h


@functools.cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def _call(name, *arguments):
    if status := _driver()[name](*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def _result(kind, name, *arguments):
    """Calls a function whose first parameter is where it writes."""
    result = kind()
    _call(name, byref(result), *arguments)
    return result


class Array(c_void_p):
    """An address on the device, with `guard` bytes of 0xFF before and after the values."""

    def __init__(self, array, guard):
        self._like, self._guard = array, guard
        padded = np.pad(np.ravel(array).view(np.uint8), guard, constant_values=0xFF)
        self._size = c_size_t(padded.size)
        self._base = _result(c_void_p, "cuMemAlloc_v2", self._size)
        _call("cuMemcpyHtoD_v2", self._base, c_void_p(padded.ctypes.data), self._size)
        self.value = self._base.value + guard

    def read(self):
        __tracebackhide__ = True
        padded = np.empty(self._size.value, np.uint8)
        _call("cuMemcpyDtoH_v2", c_void_p(padded.ctypes.data), self._base, self._size)
        before, values, after = np.split(padded, [self._guard, padded.size - self._guard])
        assert (before == 0xFF).all() and (after == 0xFF).all(), "stores outside an array"
        return values.view(self._like.dtype).reshape(self._like.shape)

    def free(self):
        _call("cuMemFree_v2", self._base)


class Gpu:
    """The first GPU. Its arrays live until `close`, so that none takes another's address.

    The default guard leaves an array no better aligned than the 16 bytes that the interface needs.
    """

    def __init__(self, guard=256 + 16):
        self._guard, self._arrays = guard, []
        _call("cuInit", 0)
        _call("cuCtxSetCurrent", _result(c_void_p, "cuDevicePrimaryCtxRetain", 0))
        count = _result(ctypes.c_int, "cuDeviceGetAttribute", _MULTIPROCESSOR_COUNT, 0)
        self.multiprocessors = count.value

    def upload(self, array):
        if array is None:
            return None
        self._arrays.append(Array(np.asarray(array), self._guard))
        return self._arrays[-1]

    def blank(self, shape, dtype):
        """Filled with 0xFF bytes."""
        return self.upload(np.full(shape, -1, f"i{np.dtype(dtype).itemsize}").view(dtype))

    def synchronize(self):
        _call("cuCtxSynchronize")

    def close(self):
        while self._arrays:
            self._arrays.pop().free()

    def grids(self, enqueue):
        """The CTAs and dynamic shared bytes of each kernel of `enqueue(stream)`. None is run."""
        stream, graph = _result(c_void_p, "cuStreamCreate", _NON_BLOCKING), c_void_p()
        _call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
        try:
            enqueue(stream)
        finally:
            _call("cuStreamEndCapture", stream, byref(graph))
        nodes, count, found = (c_void_p * 256)(), c_size_t(256), []
        _call("cuGraphGetNodes", graph, nodes, byref(count))
        for node in map(c_void_p, nodes[: count.value]):
            kind, words = ctypes.c_int(), (ctypes.c_uint32 * 32)()
            _call("cuGraphNodeGetType", node, byref(kind))
            if kind.value == _KERNEL_NODE:
                # These parameters begin with a pointer, the grid, the block and the shared bytes.
                _call("cuGraphKernelNodeGetParams_v2", node, words)
                found.append((words[2] * words[3] * words[4], words[8]))
        _call("cuGraphDestroy", graph)
        _call("cuStreamDestroy_v2", stream)
        return found


class NoGpu:
    """Stands in where a call follows no pointer: a plan, or a refusal."""

    multiprocessors = 132  # an H100's

    def upload(self, array):
        return None if array is None else c_void_p(256)

    def blank(self, shape, dtype):
        return c_void_p(256)
