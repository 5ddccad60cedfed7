"""A packed weight as the state of a layer."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn

from .. import formats
from ..operators import gemm
from ..operators.arguments import check_dtype, check_shape, contiguous
from ..operators.weight import PackedWeight


class UncastLayer(nn.Layer):
    """Moves with a model but keeps its dtypes: `model.to(dtype=...)` casts even integer buffers."""

    def _apply(self, func: Callable[..., Any], device: Any, dtype: Any, *rest: Any) -> None:
        super()._apply(func, device, None, *rest)


class PackedLayer(UncastLayer):
    """Holds a weight's tensors and its bias as buffers, without copying them."""

    def __init__(self, weight: PackedWeight, bias: paddle.Tensor | None, promote: bool) -> None:
        super().__init__()
        gemm.check_promote(formats.get(weight.format), promote)
        self._format, self._shape = weight.format, weight.shape
        # As plain bytes: FP8 would come back from paddle.save as int8, and then be refused.
        self._keep("data", weight.tensors["data"].view(paddle.uint8))
        self._keep("scale", weight.tensors["scale"])
        self._keep("meta", weight.tensors.get("meta"))
        self._keep("bias", bias)

    @property
    def weight(self) -> PackedWeight:
        """The weight, sharing this layer's memory."""
        layout = formats.get(self._format).layout(self._shape)
        tensors = {key: self._buffers[key] for key in layout}
        tensors["data"] = tensors["data"].view(getattr(paddle, layout["data"].dtypes[0]))
        return PackedWeight(self._format, self._shape, tensors)

    def extra_repr(self) -> str:
        return f"format={self._format}, shape={list(self._shape)}"

    def _keep(self, name: str, tensor: paddle.Tensor | None) -> None:
        if tensor is None:
            setattr(self, name, None)
            return
        buffer = tensor.detach()
        buffer.name = f"{self.full_name()}.{name}"  # a saved model tells tensors apart by name
        self.register_buffer(name, buffer)

    def _inputs(self) -> tuple[Any, ...]:
        """Return data, meta, scale and bias. Those that the layer lacks are None."""
        if not paddle.in_dynamic_mode():  # reading the attribute puts a buffer into the graph
            return self.data, self.meta, self.scale, self.bias
        buffers = self._buffers  # Layer.__getattr__ takes most of a microsecond for each
        return buffers["data"], buffers.get("meta"), buffers["scale"], buffers.get("bias")


def checked_bias(name: str, bias: Any, *shape: int) -> paddle.Tensor | None:
    if bias is None:
        return None
    check_shape(name, bias, *shape)
    check_dtype(name, bias, "float32", "bfloat16", "float16")
    return contiguous(name, bias)


def weight_shape(name: str, weight: Any, *axes: str) -> tuple[int, ...]:
    """Return the shape of a packed weight that must have the named axes."""
    if not isinstance(weight, PackedWeight):
        raise TypeError(
            f"{name} must be a PackedWeight, as pack_weight returns; got {type(weight).__name__}"
        )
    if len(weight.shape) != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}]; got {list(weight.shape)}")
    return weight.shape
