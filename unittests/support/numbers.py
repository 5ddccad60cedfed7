"""The number formats, and random values in them."""

import functools

import ml_dtypes
import numpy as np

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
FP4 = np.dtype(ml_dtypes.float4_e2m1fn)
BF16 = np.dtype(ml_dtypes.bfloat16)
FP16 = np.dtype(np.float16)
FP32 = np.dtype(np.float32)

BLOCK = 128
MX_GROUP = 32
NV_GROUP = 16

# Each kind of value, as a function of a generator and a count.
_KINDS = {
    "normal": lambda rng, count: rng.standard_normal(count).astype(FP8),
    "normal_bfloat16": lambda rng, count: rng.standard_normal(count).astype(BF16),
    "normal_float16": lambda rng, count: rng.standard_normal(count).astype(FP16),
    "uniform": lambda rng, count: rng.uniform(-448, 448, count).astype(FP8),
    # Sums of 16,384 such products stay within the 13 bits that the tensor core keeps.
    "integers": lambda rng, count: rng.integers(-3, 4, count).astype(FP8),
    "integers_bfloat16": lambda rng, count: rng.integers(-3, 4, count).astype(BF16),
    "integers_float16": lambda rng, count: rng.integers(-3, 4, count).astype(FP16),
    "int4": lambda rng, count: rng.integers(-8, 8, count, np.int8),
    "e2m1": lambda rng, count: rng.integers(0, 16, count, np.uint8).view(FP4),
    "bytes": lambda rng, count: rng.integers(-128, 128, count, np.int8),
    "sparse_codes": lambda rng, count: rng.integers(0, 6, count, np.uint8),
}


def blocks(length):
    return -(-length // BLOCK)


def bits(array):
    """The same memory as unsigned integers, in which NaNs and signed zeros compare exactly."""
    return array.view(f"u{array.itemsize}")


@functools.cache
def _table(kind):
    return _KINDS[kind](np.random.default_rng(0), 1 << 16)


def random_values(rng, kind, shape):
    """Drawn from a table, which is ten times as fast as rounding each to FP8."""
    return _table(kind).take(rng.integers(0, 1 << 16, shape, np.uint16))


def correlated(rng, rows, k):
    """Inputs like a transformer's: correlated channels, of very different sizes."""
    mixing = np.eye(k) + rng.normal(size=(k, 16)) @ rng.normal(size=(16, k)) / 8
    return (rng.normal(size=(rows, k)) @ mixing * rng.lognormal(0, 0.7, k)).astype(np.float32)


def fp8_integers(rng, *shape):
    """Float32 rows that quantizing does not change, since every scale is a power of two."""
    x = rng.integers(-3, 4, shape).astype(FP32)
    x[..., ::BLOCK] = 448 / 128
    return x * rng.choice(FP32.type([0.5, 1, 2]), (*shape[:-1], 1))


def in_mx_groups(rng, integers, group=MX_GROUP):
    """Writes -3 to 3 as e2m1 values, of every code, times a power of two for each group."""
    *rows, k = integers.shape
    factors = rng.choice(FP32.type([0.5, 1, 2]), (*rows, -(-k // group)))
    return (integers.astype(FP32) / factors.repeat(group, axis=-1)[..., :k]).astype(FP4), factors


def random_scales(rng, shape):
    """Of both signs and within a factor of three, so that every output counts in the norm."""
    scales = rng.random(shape, np.float32) - np.float32(0.5)
    return scales + np.copysign(np.float32(0.25), scales)


def exact_scales(rng, shape):
    """Powers of two of both signs, and now and then a zero."""
    choices = np.array([0, *[0.25, 0.5, 1, 2, -0.25, -0.5, -1, -2] * 4], np.float32)
    return rng.choice(choices if np.prod(shape) > 32 else choices[1:], shape)


def misshapen(array):
    """Yields the array with the wrong length on each axis in turn."""
    for axis in range(array.ndim):
        # One row of a bias or of scales would rightly broadcast, so take a row too many there.
        yield np.delete(array, 0, axis) if array.shape[axis] > 2 else array.repeat([2, 1], axis)
