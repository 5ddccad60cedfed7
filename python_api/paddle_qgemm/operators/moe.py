"""The call of the fused mixture of experts. The library checks its tensors."""

from numbers import Real
from typing import Any

import numpy as np
import paddle

from ..storage.formula import ACTIVATIONS
from . import eager, gemm, native
from .arguments import call_eagerly, is_strided, made_contiguous, shape_of
from .tensors import dtype_name

_eager_moe = eager.entry("moe")
# What may be a strided view, by its position among the inputs.
_ROUTED, _MASKED = {1: "x", 3: "topk_ids", 4: "topk_weights"}, {1: "x", 5: "counts"}


def activation_options(activation: Any, limit: Any) -> dict[str, Any]:
    """Check the layer's activation, and return it as the operator's options."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be {' or '.join(ACTIVATIONS)}; got {activation!r}")
    if limit is None:
        return {"activation": activation}
    if not isinstance(limit, Real):
        raise TypeError(f"limit must be a Python number; got {type(limit).__name__}")
    float32 = np.finfo(np.float32)
    if not float(float32.tiny) <= float(limit) <= float(float32.max):
        raise ValueError(f"limit must be positive and within float32's range, or None; got {limit}")
    return {"activation": activation, "limit": float(limit)}


def output_dtype(out_dtype: Any, *allowed: str) -> str:
    name = dtype_name(out_dtype)
    if name not in allowed:
        raise TypeError(f"out_dtype must be {' or '.join(allowed)}; got {name}")
    return name


def routed(options: str, x: Any, x_scale: Any, ids: Any, weights: Any, experts: Any) -> Any:
    """`experts` holds the data, meta, scale and bias of gate_up, and then those of down."""
    if x_scale is not None:
        x_scale = _readable(x_scale, x, "r")
    return _launch((options, x, x_scale, ids, weights, None, *experts), _ROUTED)


def masked(options: str, x: Any, x_scale: Any, counts: Any, experts: Any) -> Any:
    if x_scale is not None:
        x_scale = _readable(x_scale, x, "er")
    return _launch((options, x, x_scale, None, None, counts, *experts), _MASKED)


def _launch(inputs: tuple[Any, ...], may_be_views: dict[int, str]) -> Any:
    if paddle.in_dynamic_mode():
        return call_eagerly(_eager_moe, inputs, may_be_views)
    options, *tensors = made_contiguous(inputs, may_be_views)
    return native.run("qgemm_moe", *tensors, options)[0]


def _readable(x_scale: Any, x: Any, row_axes: str) -> Any:
    if not is_strided("x_scale", x_scale):
        return x_scale
    rank = len(shape_of("x", x))
    return gemm.readable("x_scale", x_scale, row_axes[: rank - 1] + "k" * (x_scale.ndim == rank))
