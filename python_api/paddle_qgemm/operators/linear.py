"""The call of the linear layer. The library checks its tensors."""

from typing import Any

import paddle

from . import eager, native
from .arguments import DYNAMIC, call_eagerly, contiguous, shape_of

_eager_linear = eager.entry("linear")
_X = {1: "x"}  # by its position among the inputs


def launch(options: str, k: int, x: Any, weight: tuple[Any, ...]) -> Any:
    """`weight` holds the data, meta, scale and bias."""
    # In a graph the operator checks only when it runs, as an error in shape inference aborts.
    shape = shape_of("x", x)
    if not shape or shape[-1] not in (k, DYNAMIC):
        raise ValueError(f"x must have shape [..., {k}]; got {list(shape)}")
    if paddle.in_dynamic_mode():
        return call_eagerly(_eager_linear, (options, x, *weight), _X)
    return native.run("qgemm_linear", contiguous("x", x), *weight, options)[0]
