"""Device arrays of exactly their size, from the driver. Paddle's allocator would hide overruns."""

import ctypes
import functools

import numpy as np


def _call(name, *arguments):
    if status := _driver()[name](*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


@functools.cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def use_first_gpu():
    context = ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call("cuCtxSetCurrent", context)


def synchronize():
    _call("cuCtxSynchronize")


class DeviceArray(ctypes.c_void_p):
    """Lives as long as the process, so that no later array takes its address."""

    def __init__(self, array):
        self.host = np.array(array, order="C")
        _call("cuMemAlloc_v2", ctypes.byref(self), ctypes.c_size_t(self.host.nbytes))
        _call("cuMemcpyHtoD_v2", self, *self._host_span())

    def _host_span(self):
        return ctypes.c_void_p(self.host.ctypes.data), ctypes.c_size_t(self.host.nbytes)

    def read(self):
        address, size = self._host_span()
        _call("cuMemcpyDtoH_v2", address, self, size)
        return self.host


def blank(shape, dtype):
    """Filled with 0xFF bytes."""
    return DeviceArray(np.full(shape, -1, f"i{np.dtype(dtype).itemsize}").view(dtype))
