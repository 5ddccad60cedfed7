"""CuPy's rules on NumPy's arithmetic, so that the GPU's path is tested where there is none.

Its arrays mix with no NumPy array, have no small floats, and belong to one of two devices.
"""

import ctypes
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

_FUNCTIONS = """arange ascontiguousarray concatenate divide empty empty_like full_like matmul
    maximum minimum rint sqrt square stack tanh tril where zeros zeros_like"""
_METHODS = "astype clip copy diagonal max mean min repeat reshape sum take view"
_BINARY = "add and lshift matmul mul or rshift sub truediv"
_OTHERS = "abs bool eq float ge getitem gt invert len lt ne neg setitem"
_CUDA_AS_CXX = """
#include <math.h>
#include <stddef.h>
#define __device__
#define __global__
extern "C" { struct { unsigned x, y; } blockIdx, blockDim, threadIdx; }
"""

state = SimpleNamespace(device=0, linalg="ignore", memory=1 << 30, used=set())


class ndarray:
    __array_ufunc__ = None

    def __init__(self, data):
        if data.dtype.type.__module__ != "numpy":
            raise TypeError(f"CuPy has no {data.dtype}")
        self._data, self._device = data, state.device
        self.shape, self.ndim, self.dtype = data.shape, data.ndim, data.dtype
        state.used.add(state.device)

    def __array__(self, *_, **__):
        raise TypeError("a CuPy array goes to the host only by get()")

    def get(self):
        return self._data.copy("C")

    @property
    def T(self):
        return ndarray(self._data.T)


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("CuPy takes no NumPy array")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    if not isinstance(value, ndarray):
        return value
    if value._device != state.device:
        raise ValueError("the array is on another device")
    return value._data


def _on_device(function):
    def call(*args, **kwargs):
        result = function(*_unwrap(args), **{k: _unwrap(v) for k, v in kwargs.items()})
        # A reduction gives an array too, never a scalar.
        return (
            ndarray(np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result
        )

    return call


class RawKernel:
    """Compiles the source for the CPU, and runs one thread after another."""

    def __init__(self, source, name):
        with tempfile.TemporaryDirectory() as folder:
            command = ["g++", "-O2", "-shared", "-fPIC", "-xc++", "-", f"-o{folder}/kernel.so"]
            subprocess.run(command, input=_CUDA_AS_CXX + source, text=True, check=True)
            library = ctypes.CDLL(f"{folder}/kernel.so")
        self._function = library[name]
        self._block, self._size, self._thread = (
            (ctypes.c_uint * 2).in_dll(library, n) for n in ("blockIdx", "blockDim", "threadIdx")
        )

    def __call__(self, grid, block, arguments):
        arguments = [
            a.ctypes if isinstance(a, np.ndarray) else np.ctypeslib.as_ctypes_type(a.dtype)(a)
            for a in _unwrap(arguments)
        ]
        (self._size[0],) = block
        for x, y, thread in np.ndindex(*grid, *block):
            self._block[:], self._thread[0] = (x, y), thread
            self._function(*arguments)


def asarray(data):
    return data if isinstance(data, ndarray) else ndarray(np.array(data))


def _cholesky(matrix):
    assert state.linalg == "raise", "CuPy would not report a matrix that has no factor"
    return np.linalg.cholesky(matrix)


@contextmanager
def setting(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)


globals().update({name: _on_device(getattr(np, name)) for name in _FUNCTIONS.split()})
_operators = [*_OTHERS.split(), *(side + op for op in _BINARY.split() for side in ("", "r", "i"))]
for _name in *_METHODS.split(), *(f"__{operator}__" for operator in _operators):
    setattr(ndarray, _name, _on_device(getattr(np.ndarray, _name)))

linalg = SimpleNamespace(
    cholesky=_on_device(_cholesky),
    **{name: _on_device(getattr(np.linalg, name)) for name in ("inv", "norm", "solve")},
)
cuda = SimpleNamespace(
    Device=lambda number: setting("device", number),
    memory=SimpleNamespace(OutOfMemoryError=type("OutOfMemoryError", (MemoryError,), {})),
    runtime=SimpleNamespace(
        CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {}),
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda _: {"totalGlobalMem": state.memory},
    ),
)
