"""Device memory from the CUDA driver, for calls of the C interface.

Paddle's allocator would hide an overrun, and compute-sanitizer is slow to start Paddle.
"""

import contextlib
from ctypes import c_void_p

import numpy as np
from cuda.bindings import driver


def checked(returned):
    """What a driver function returned after its status: nothing, one value or several."""
    status, *values = returned
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver returned {status.name}")
    return values[0] if len(values) == 1 else values


class Array(c_void_p):
    """An address on the device, with `guard` bytes of 0xFF before and after the values."""

    def __init__(self, array, guard):
        self._like, self._guard, self.nbytes = array, guard, array.nbytes
        padded = np.pad(np.ravel(array).view(np.uint8), guard, constant_values=0xFF)
        self._size = padded.size
        self._base = checked(driver.cuMemAlloc(self._size))
        checked(driver.cuMemcpyHtoD(self._base, padded.ctypes.data, self._size))
        self.value = int(self._base) + guard

    def read(self):
        __tracebackhide__ = True
        padded = np.empty(self._size, np.uint8)
        checked(driver.cuMemcpyDtoH(padded.ctypes.data, self._base, self._size))
        before, values, after = np.split(padded, [self._guard, padded.size - self._guard])
        assert (before == 0xFF).all() and (after == 0xFF).all(), "stores outside an array"
        return values.view(self._like.dtype).reshape(self._like.shape)

    def free(self):
        checked(driver.cuMemFree(self._base))


class Gpu:
    """The first GPU. Its arrays live until `close`, so that none takes another's address.

    The default guard leaves an array no better aligned than the 16 bytes that the interface needs.
    """

    def __init__(self, guard=256 + 16):
        self._guard, self.arrays = guard, []
        checked(driver.cuInit(0))
        device = checked(driver.cuDeviceGet(0))
        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))
        count = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.multiprocessors = checked(driver.cuDeviceGetAttribute(count, device))

    def upload(self, array):
        if array is None:
            return None
        self.arrays.append(Array(np.asarray(array), self._guard))
        return self.arrays[-1]

    def blank(self, shape, dtype):
        """Filled with 0xFF bytes."""
        return self.upload(np.full(shape, -1, f"i{np.dtype(dtype).itemsize}").view(dtype))

    def synchronize(self):
        checked(driver.cuCtxSynchronize())

    def close(self):
        while self.arrays:
            self.arrays.pop().free()

    def grids(self, enqueue):
        """The CTAs and dynamic shared bytes of each kernel of `enqueue(stream)`. None is run."""
        kernel, found = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL, []
        with _captured(enqueue) as (graph, _):
            _, count = checked(driver.cuGraphGetNodes(graph))
            nodes, _ = checked(driver.cuGraphGetNodes(graph, count))
            for node in nodes:
                if checked(driver.cuGraphNodeGetType(node)) == kernel:
                    launch = checked(driver.cuGraphKernelNodeGetParams(node))
                    ctas = launch.gridDimX * launch.gridDimY * launch.gridDimZ
                    found.append((ctas, launch.sharedMemBytes))
        return found

    def run_as_graph(self, enqueue):
        self.synchronize()
        with _captured(enqueue) as (graph, stream):
            executable = checked(driver.cuGraphInstantiate(graph, 0))
            checked(driver.cuGraphLaunch(executable, stream))
            self.synchronize()
            checked(driver.cuGraphExecDestroy(executable))


@contextlib.contextmanager
def _captured(enqueue):
    """The graph of `enqueue(stream)`, and that stream."""
    stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    checked(driver.cuStreamBeginCapture(stream, relaxed))
    try:
        enqueue(c_void_p(int(stream)))
    finally:
        graph = checked(driver.cuStreamEndCapture(stream))
    yield graph, stream
    checked(driver.cuGraphDestroy(graph))
    checked(driver.cuStreamDestroy(stream))


class NoGpu:
    """Stands in where a call follows no pointer: a plan, or a refusal."""

    multiprocessors = 132  # an H100's

    def upload(self, array):
        return None if array is None else c_void_p(256)

    def blank(self, shape, dtype):
        return c_void_p(256)
