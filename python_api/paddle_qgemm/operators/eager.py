"""Eager calls: by custom_ops/eager.cc, or in a build without it by the registered operators.

Both ways take the same tuple. Paddle would copy a strided tensor in silence, and so leave `out`
unwritten, so by either only scales may be strided.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle

from . import native
from .arguments import check_contiguous, contiguous

_MATMUL = ("x", "x_scale", "w", "w_meta", "w_scale", "groups", "span_sizes", "bias", "out")
_LINEAR = ("x", "w", "w_meta", "w_scale", "bias")
_MOE = (
    *("x", "x_scale", "topk_ids", "topk_weights", "counts"),
    *("gate_up", "gate_up_meta", "gate_up_scale", "gate_up_bias"),
    *("down", "down_meta", "down_scale", "down_bias"),
)


def entry(name: str) -> Callable[[tuple[Any, ...]], Any]:
    """Returns the quickest way into "matmul", "linear" or "moe"."""
    return native.eager_entry(name) if native.has_eager_entry() else REGISTERED[name]


def _matmul(arguments: tuple[Any, ...]) -> Any:
    options, *tensors = arguments
    *inputs, out = _checked(_MATMUL, tensors)
    with paddle.no_grad():
        if out is None:
            return native.run("qgemm_matmul", *inputs, options)[0]
        native.run("qgemm_matmul_out", *inputs, out, options)
    return None


def _layer(operator: str, names: tuple[str, ...], arguments: tuple[Any, ...]) -> Any:
    options, *tensors = arguments
    with paddle.no_grad():
        return native.run(operator, *_checked(names, tensors), options)[0]


def _checked(names: tuple[str, ...], tensors: list[Any]) -> list[Any]:
    checked = []
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is not None and not isinstance(tensor, paddle.Tensor):
            raise TypeError(f"{name} must be a dense Paddle tensor")
        if tensor is not None:
            if not name.endswith("_scale") and 0 not in tensor.shape:
                check_contiguous(name, tensor)
            tensor = contiguous(name, tensor)
        checked.append(tensor)
    return checked


REGISTERED: dict[str, Callable[[tuple[Any, ...]], Any]] = {
    "matmul": _matmul,
    "linear": partial(_layer, "qgemm_linear", _LINEAR),
    "moe": partial(_layer, "qgemm_moe", _MOE),
}
