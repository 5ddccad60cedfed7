"""The call of the fused mixture of experts. The library checks its tensors."""

from numbers import Real
from typing import Any

import numpy as np
import paddle

from . import gemm, native
from .arguments import contiguous, is_strided, shape_of
from .tensors import dtype_name

ACTIVATIONS = ("swiglu", "swiglu_oai", "geglu_tanh")

_eager_moe = native.eager("moe")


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
    if paddle.in_dynamic_mode():
        # The library checks every stride, so only a call that it refuses is looked at here too.
        try:
            return _eager_moe((options, x, x_scale, ids, weights, None, *experts))
        except (TypeError, ValueError):
            named = ("x", x), ("topk_ids", ids), ("topk_weights", weights)
            if not any(is_strided(name, tensor) for name, tensor in named):
                raise
    routing = contiguous("topk_ids", ids), contiguous("topk_weights", weights)
    return _launch(options, contiguous("x", x), x_scale, *routing, None, *experts)


def masked(options: str, x: Any, x_scale: Any, counts: Any, experts: Any) -> Any:
    if x_scale is not None:
        x_scale = _readable(x_scale, x, "er")
    counts = contiguous("counts", counts)
    return _launch(options, contiguous("x", x), x_scale, None, None, counts, *experts)


def _launch(options: str, *inputs: Any) -> Any:
    if paddle.in_dynamic_mode():
        return _eager_moe((options, *inputs))
    return native.run("qgemm_moe", *inputs, options)[0]


def _readable(x_scale: Any, x: Any, row_axes: str) -> Any:
    if not is_strided("x_scale", x_scale):
        return x_scale
    rank = len(shape_of("x", x))
    return gemm.readable("x_scale", x_scale, row_axes[: rank - 1] + "k" * (x_scale.ndim == rank))
