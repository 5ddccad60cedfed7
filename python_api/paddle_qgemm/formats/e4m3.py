"""FP8 e4m3 by table lookup, which is several times faster than ml_dtypes' casts."""

import ml_dtypes
import numpy as np

from .checks import check_values, first_position
from .tiling import row_chunks

DTYPE = np.dtype(ml_dtypes.float8_e4m3fn)
MAX = np.float32(448)
MIN_AMAX = np.float32(1e-30)  # keeps the scale of zeros finite, as in the activation quantizers

_BFLOAT16_VALUES = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
with np.errstate(invalid="ignore"):
    _CODE_OF_BFLOAT16 = _BFLOAT16_VALUES.clip(-MAX, MAX).astype(DTYPE).view(np.uint8)
_VALUE_OF_CODE = np.arange(256, dtype=np.uint8).view(DTYPE).astype(np.float32)


def scale_for(amax: np.ndarray) -> np.ndarray:
    """Return the scale that maps a largest magnitude to 448."""
    return np.maximum(amax, MIN_AMAX) / MAX


def encode(x: np.ndarray) -> np.ndarray:
    """Round to the nearest e4m3, ties to even, saturating."""
    bits = np.asarray(x, np.float32).view(np.uint32)
    # Any dropped bit sets the lowest kept one, so a value just past a tie is not taken for a tie.
    index = bits & 0xFFFF
    index += 0xFFFF
    index |= bits
    index >>= 16
    return _CODE_OF_BFLOAT16.take(index, mode="wrap").view(DTYPE)


def decode(values: np.ndarray) -> np.ndarray:
    """Return e4m3 values as float32."""
    return _VALUE_OF_CODE.take(values.view(np.uint8), mode="wrap")


def check(values: np.ndarray) -> None:
    """Refuse anything but a weight of e4m3 numbers."""
    check_values(values, DTYPE.name)
    for rows in row_chunks(values.shape):
        is_nan = values[rows].view(np.uint8) & 0x7F == 0x7F
        if is_nan.any():
            raise ValueError(f"values must be finite; got NaN at {first_position(is_nan, rows)}")
