"""Whether the kernels run on a device."""

import ctypes
import re
from typing import Any

import numpy as np
import paddle

from . import native

_obstacles: dict[str, str | None] = {}


def current_place() -> Any:
    return paddle.framework._current_expected_place_()


def obstacle(place: Any) -> str | None:
    """Why the operators do not run on `place`, or None if they do. One tiny call finds out."""
    if str(place) not in _obstacles:
        x = paddle.to_tensor(np.ones((1, 16), np.float32), place=place)
        try:
            native.run("qgemm_quantize", x, None, None, "token", False, False)
        except (RuntimeError, ValueError) as error:  # less Paddle's code and source line
            _obstacles[str(place)] = re.sub(r"^\(\w+\) | \(at .*", "", " ".join(str(error).split()))
        else:
            _obstacles[str(place)] = None
    return _obstacles[str(place)]


def driver_cuda_version() -> str | None:
    """The newest CUDA that NVIDIA's driver supports, or None if there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else None
