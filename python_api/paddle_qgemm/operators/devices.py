"""Whether the kernels run on a device."""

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
        except (RuntimeError, ValueError) as error:
            _obstacles[str(place)] = str(error)
        else:
            _obstacles[str(place)] = None
    return _obstacles[str(place)]
