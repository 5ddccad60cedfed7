"""Scales are float32 on the host, and are stored in 16 bits wherever that changes none of them."""

from collections.abc import Sequence

import ml_dtypes  # noqa: F401  # gives NumPy the name "bfloat16"
import numpy as np

from .tiling import ArraySpec


def fits(scales: np.ndarray, dtype: str) -> bool:
    """Whether each of these float32 numbers is exactly one of `dtype`."""
    bits = scales.view(np.uint32)
    if dtype == "bfloat16":
        return not (bits & 0xFFFF).any()
    with np.errstate(over="ignore"):
        return np.array_equal(scales.astype(dtype).astype(np.float32).view(np.uint32), bits)


def narrowest(scales: np.ndarray, dtypes: Sequence[str]) -> np.ndarray:
    """Return float32 scales in the first of `dtypes` that holds them all."""
    dtype = next((dtype for dtype in dtypes[:-1] if fits(scales, dtype)), dtypes[-1])
    return np.ascontiguousarray(scales, dtype)


def round_up_to(scales: np.ndarray, dtype: str) -> np.ndarray:
    """Round positive float32 numbers up to bfloat16 or float16, and keep them as float32."""
    dropped = 16 if dtype == "bfloat16" else 13
    rounded = ((scales.view(np.uint32) + (1 << dropped) - 1) >> dropped << dropped).view(np.float32)
    return rounded if dtype == "bfloat16" else np.ceil(rounded * 2**24) / 2**24  # its subnormals


def concatenate(arrays: Sequence[np.ndarray], spec: ArraySpec, axis: int = 0) -> np.ndarray:
    """Join the packed arrays of a weight's parts, whose scales may differ in dtype."""
    if len({array.dtype for array in arrays}) == 1:
        return np.concatenate(arrays, axis).reshape(spec.shape)
    wide = np.concatenate([array.astype(np.float32) for array in arrays], axis)
    return narrowest(wide, spec.dtypes).reshape(spec.shape)
