"""Operands and outputs of gigabytes, which the host never holds whole."""

import functools
import math
import zlib

import numpy as np
import paddle

from . import accuracy
from .numbers import random_values
from .tensors import borrow, current_place, numpy_dtype, paddle_dtype, upload

# A prime, so that no row, tile or expert repeats, and an offset that wraps reads other values.
_PERIOD = 4_194_301
_CHUNK_BYTES = 16 << 20


def empty(shape, dtype):
    """Untouched memory. On a plug-in device, paddle.empty would copy it over from the host."""
    raw = paddle.base.core.DenseTensor()
    raw._set_dims([math.prod(shape) * np.dtype(dtype).itemsize])
    raw._mutable_data(current_place(), paddle.base.core.VarDesc.VarType.INT8)
    return paddle.Tensor(raw, current_place()).view(paddle_dtype(dtype)).reshape(shape)


def repeated(period, shape):
    """A tensor that repeats the flat tensor `period`, built by a few doubling copies."""
    size = math.prod(shape)
    flat = empty([size], numpy_dtype(period))
    filled = min(period.shape[0], size)
    flat._slice(0, filled).copy_(period._slice(0, filled), True)
    while filled < size:
        count = min(filled, size - filled)
        flat._slice(filled, filled + count).copy_(flat._slice(0, count), True)
        filled += count
    return flat.reshape(shape)


@functools.cache
def _blank_period(dtype):
    return upload(np.full(_PERIOD, accuracy.BLANK, np.uint16).view(dtype))


def blank(shape, dtype):
    if 0 in shape:
        return upload(np.empty(shape, dtype))
    return repeated(_blank_period(dtype), shape)


@functools.cache
def _pool(kind, role):
    """Two periods, on the host and on the device, so that a period may start anywhere."""
    rng = np.random.default_rng(zlib.crc32(role.encode()))
    host = np.tile(random_values(rng, kind, _PERIOD), 2)
    return host, upload(host)


class Noise:
    """Random values [E, rows, width]: a periodic sequence from a random start.

    Operands of one product take different `role`s, since rows that happened to be equal would not
    be zero-mean data.
    """

    def __init__(self, rng, kind, role, shape):
        self.host, self.device = _pool(kind, role)
        self.shape = shape
        self.start = 16 * int(rng.integers(_PERIOD // 16))
        self.windows = np.lib.stride_tricks.sliding_window_view(self.host.view("u1"), shape[2])

    def __getitem__(self, index):
        expert, rows = index
        _, height, width = self.shape
        starts = self.start + (int(expert) * height + rows.astype(np.int64)) * width
        return self.windows[starts % _PERIOD].view(self.host.dtype)

    def array(self):
        return np.resize(self.host[self.start : self.start + _PERIOD], self.shape)

    def tensor(self, *shape):
        if 0 in shape:
            return upload(np.empty(shape, self.host.dtype))
        return repeated(self.device._slice(self.start, self.start + _PERIOD), shape or self.shape)


@functools.cache
def _staging():
    return np.zeros(_CHUNK_BYTES, np.uint8)


def chunks(tensor):
    """Yields (first row, array) over a tensor's rows. Each array lasts until the next."""
    width, dtype = tensor.shape[-1], numpy_dtype(tensor)
    rows = math.prod(tensor.shape[:-1])
    step = _CHUNK_BYTES // (width * dtype.itemsize)
    for first in range(0, rows, step):
        count = min(step, rows - first)
        array = _staging().view(dtype)[: count * width].reshape(count, width)
        borrow(array).copy_(tensor.reshape([rows, width])._slice(first, first + count), True)
        yield first, array


def release_memory():
    """Hands Paddle's cached memory back, since the workers of a parallel run share one GPU."""
    if not current_place().is_cpu_place():
        paddle.device.empty_cache()
