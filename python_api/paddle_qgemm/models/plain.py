"""Plain tensors between a file and a device, in every dtype that a file may hold."""

import ml_dtypes
import numpy as np
import paddle

from ..operators.tensors import to_numpy, to_paddle

# Paddle has these dtypes, but exchanges them with NumPy only as other integers of the same width.
_AS_INTEGERS = {"float8_e5m2": np.int8, "uint32": np.int32, "uint64": np.int64}


def to_device(array: np.ndarray) -> paddle.Tensor:
    if integers := _AS_INTEGERS.get(array.dtype.name):
        return to_paddle(array.view(integers)).view(getattr(paddle, array.dtype.name))
    if array.dtype == ml_dtypes.float8_e8m0fnu:  # Paddle lacks it, and float32 holds it exactly
        array = array.astype(np.float32)
    return to_paddle(array)


def to_host(name: str, item: paddle.Tensor | np.ndarray) -> np.ndarray:
    """Refuse what would load as another dtype. An array of uint16 is Paddle's bfloat16."""
    if isinstance(item, np.ndarray):
        if item.dtype != ml_dtypes.float8_e8m0fnu:
            return item
    elif item.dtype == paddle.float8_e5m2:
        return to_numpy(item).view(ml_dtypes.float8_e5m2)
    elif item.dtype != paddle.uint16:
        return to_numpy(item)
    raise TypeError(f"{name} is {item.dtype}, which would load as another dtype; cast it first")
