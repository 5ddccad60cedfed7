"""FP4 e2m1, the values of MXFP4 and NVFP4, and the bytes in which checkpoints hold them."""

import ml_dtypes
import numpy as np

from .checks import check_values, first_position
from .tiling import row_chunks

DTYPE = np.dtype(ml_dtypes.float4_e2m1fn)  # a byte for each value, with the sign in bit 3

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_MIDPOINTS = (_MAGNITUDES[:-1] + _MAGNITUDES[1:]) / 2
_VALUE_OF_CODE = np.concatenate([_MAGNITUDES, -_MAGNITUDES])


def encode(x: np.ndarray) -> np.ndarray:
    """Round to the nearest e2m1, ties to even, saturating."""
    magnitudes, codes = np.abs(x), np.signbit(x).view(np.uint8) * np.uint8(8)
    for below, midpoint in enumerate(_MIDPOINTS):
        codes += (magnitudes >= midpoint if below % 2 else magnitudes > midpoint).view(np.uint8)
    return codes.view(DTYPE)


def round_magnitudes(x: np.ndarray) -> np.ndarray:
    """Round float32 numbers that are not negative as `encode` does, and keep them as float32."""
    x = np.minimum(x, 6)
    # In a sum with 2 ** 22 times its power of two, a number keeps one bit after its first.
    large = np.maximum((x.view(np.uint32) & 0x7F800000).view(np.float32), 1) * 2**22
    x += large
    x -= large
    return x


def decode(values: np.ndarray) -> np.ndarray:
    """Return e2m1 values as float32."""
    return _VALUE_OF_CODE.take(values.view(np.uint8), mode="wrap")


def check(values: np.ndarray) -> None:
    """Refuse anything but a weight of e2m1 numbers, such as a view of two in each byte."""
    check_values(values, DTYPE.name)
    for rows in row_chunks(values.shape):
        if (codes := values[rows].view(np.uint8)).max() > 15:
            raise ValueError(
                f"values of {DTYPE} must have one e2m1 value in a byte; got more at "
                f"{first_position(codes > 15, rows)}. Pass pairs as uint8"
            )


def from_nibbles(pairs: np.ndarray) -> np.ndarray:
    """Turn bytes [..., K / 2], with even k in the low nibble, into values [..., K]."""
    spread = pairs.view(np.uint8).astype(np.uint16, order="C")
    spread |= spread << 4
    spread &= 0x0F0F
    return spread.view(DTYPE)


def from_e8m0(exponents: np.ndarray) -> np.ndarray:
    """Turn bytes b into the float32 scales 2 ** (b - 127). The byte 255 is NaN."""
    return exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
