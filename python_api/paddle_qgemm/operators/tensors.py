"""NumPy arrays to Paddle tensors and back, with the dtypes that Paddle does not exchange itself."""

from typing import Any

import ml_dtypes
import numpy as np
import paddle

# Paddle hands these over as integers of the same width.
_NUMPY_DTYPES = {paddle.float8_e4m3fn: ml_dtypes.float8_e4m3fn, paddle.bfloat16: ml_dtypes.bfloat16}


def to_numpy(value: Any) -> np.ndarray:
    """Copy a Paddle tensor to the host. Anything else goes through `np.asarray`."""
    if not isinstance(value, paddle.Tensor):
        return np.asarray(value)
    array = (value.to_dense() if value.is_sparse() else value).numpy()
    return array.view(_NUMPY_DTYPES.get(value.dtype, array.dtype))


def to_paddle(array: np.ndarray, place: Any = None) -> paddle.Tensor:
    """Copy an array to `place`, by default the current device."""
    if array.dtype == ml_dtypes.float8_e4m3fn:
        return paddle.to_tensor(array.view(np.uint8), place=place).view(paddle.float8_e4m3fn)
    if array.dtype == ml_dtypes.bfloat16:
        array = array.view(np.uint16)
    return paddle.to_tensor(array, place=place)


def as_bytes(tensor: paddle.Tensor) -> paddle.Tensor:
    """View a contiguous tensor as uint8. A slice of wider numbers is copied.

    Paddle's `view` to a narrower dtype multiplies a slice's offset, and so reads other memory.
    """
    if tensor.element_size() > 1 and tensor.offset:
        tensor = paddle.concat([tensor])
    return tensor.view(paddle.uint8)


def dtype_name(dtype: Any) -> str:
    """Return 'bfloat16' for paddle.bfloat16, for ml_dtypes.bfloat16 and for 'bfloat16'."""
    return getattr(dtype, "__name__", str(dtype)).removeprefix("paddle.")
