"""A packed weight as the state of a layer."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn

from .. import formats
from ..operators import gemm
from ..operators.arguments import DYNAMIC, shape_of
from ..operators.weight import PackedWeight


class UncastLayer(nn.Layer):
    """Moves with a model but keeps its dtypes: `model.to(dtype=...)` casts even integer buffers."""

    def _apply(self, func: Callable[..., Any], device: Any, dtype: Any, *rest: Any) -> None:
        super()._apply(func, device, None, *rest)


class PackedLayer(UncastLayer):
    """Holds a weight's tensors as buffers, without copying them, and multiplies by it."""

    def __init__(self, weight: PackedWeight, promote: bool, batch_invariant: bool) -> None:
        super().__init__()
        traits = formats.get(weight.format)
        gemm.check_promote(traits, promote)
        self._format, self._shape = weight.format, weight.shape
        self._promote, self._batch_invariant = bool(promote), bool(batch_invariant)
        self._block_scales = traits.x_granularity == "block"
        # As plain bytes: FP8 would come back from paddle.save as int8, and then be refused.
        self._keep("data", weight.tensors["data"].view(paddle.uint8))
        self._keep("scale", weight.tensors["scale"])
        self._keep("meta", weight.tensors.get("meta"))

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

    def _check_input(self, x: paddle.Tensor) -> None:
        shape, k = shape_of("x", x), self._shape[-1]
        if not shape or shape[-1] not in (k, DYNAMIC):
            raise ValueError(f"x must have shape [..., {k}]; got {list(shape)}")

    def _multiply(
        self,
        xq: paddle.Tensor,
        xs: paddle.Tensor,
        xs_axes: str,
        *,
        out_dtype: str = "bfloat16",
        bias: paddle.Tensor | None = None,
        offsets: paddle.Tensor | None = None,
        expected_rows: int = 0,
    ) -> paddle.Tensor:
        n, k = self._shape[-2:]
        options = gemm.options(
            self._format,
            n,
            k,
            out_dtype=out_dtype,
            grouping="dense" if offsets is None else "offsets",
            x_scale_axes=xs_axes,
            w_scale_axes=gemm.packed_scale_axes(formats.get(self._format), self._shape),
            promote=self._promote,
            batch_invariant=self._batch_invariant,
            expected_rows=expected_rows,
        )
        return gemm.launch(options, xq, xs, self.data, self.scale, self.meta, offsets, bias)


def weight_shape(name: str, weight: Any, *axes: str) -> tuple[int, ...]:
    """Return the shape of a packed weight that must have the named axes."""
    if not isinstance(weight, PackedWeight):
        raise TypeError(
            f"{name} must be a PackedWeight, as pack_weight returns; got {type(weight).__name__}"
        )
    if len(weight.shape) != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}]; got {list(weight.shape)}")
    return weight.shape
