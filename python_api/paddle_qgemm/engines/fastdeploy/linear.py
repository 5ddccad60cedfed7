"""The method of FastDeploy's linear layers."""

from typing import Any

import numpy as np
import paddle
from fastdeploy import envs
from fastdeploy.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from fastdeploy.model_executor.utils import create_parameter_and_copy
from paddleformers.utils.log import logger

from ... import formats
from ...layers.linear import QuantLinear
from ...operators.joining import join_weights
from ...operators.weight import PackedWeight
from . import cuts
from .packing import Packer, about, upload
from .pieces import HostWeight, Packed, as_piece
from .settings import NAME
from .slots import missing, open_slot


class LinearMethod(UnquantizedLinearMethod):
    """Runs a layer as `layer.packed`, or as its base class does if it stays in floating point."""

    def __init__(self, packer: Packer) -> None:
        self._packer = packer
        self._parts: dict[str | None, HostWeight] = {}
        self._weights: list[PackedWeight] = []  # until the layer has them
        self._is_float = False

    def create_weights(
        self, layer: Any, *, model_format: str, output_dim: bool | None = None, **_: Any
    ) -> None:
        # The method loads in its place, so a layer that orders channels its own way would be wrong.
        if getattr(layer, "weight_loader", LinearBase).__module__ != LinearBase.__module__:
            raise ValueError(
                f"{layer.prefix} is a {type(layer).__name__}, which loads its weight in its own "
                f"way; --quantization {NAME} takes FastDeploy's own models and layers"
            )
        self.model_format = model_format

        def load(param: Any, loaded_weight: Any, shard_id: str | None = None) -> None:
            cut = cuts.of_linear(layer, output_dim)  # not sooner: the layer is still being built
            with about(layer.prefix):
                self._receive(layer, cut, loaded_weight, shard_id)

        open_slot(layer, "weight", load)

    def _receive(self, layer: Any, cut: cuts.Cut, loaded: Any, section: str | None) -> None:
        piece = as_piece("its weight", loaded, self.model_format)
        if section is None:
            parts = list(cut.fused().take(piece, None).values())
        else:
            self._parts |= cut.take(piece, section)
            if len(self._parts) < len(cut.sections):
                return
            parts = [self._parts.pop(name) for name in cut.sections]

        del layer.weight
        # MLA's decoding reads kv_b_proj's weight itself, and knows nothing of scales.
        if not layer.prefix.endswith(".kv_b_proj") and all(map(self._packer.format_of, parts)):
            self._weights = _join(self._packer.pack(parts))
            return
        self._is_float = True
        if len({type(part) for part in parts}) > 1:
            logger.warning(f"{layer.prefix} runs in floating point, as a part of it is not packed")
        floats = [part.dequantize() if isinstance(part, Packed) else part for part in parts]
        weight = np.concatenate(floats, dtype=np.float32)
        tensor = upload(weight if self.model_format == "torch" else weight.T)
        create_parameter_and_copy(layer, "weight", tensor.astype(layer.weight_dtype))

    def process_weights_after_loading(self, layer: Any) -> None:
        if not (self._weights or self._is_float):
            present = " and ".join(map(str, self._parts))
            raise missing(layer.prefix, f"weight other than {present}" if present else "weight")
        if layer.with_bias and not layer.bias._is_initialized():
            raise missing(layer.prefix, "bias")
        if self._is_float:
            super().process_weights_after_loading(layer)
            return
        # FastDeploy may move the model's buffers, and a reference here would keep the old ones.
        weights, self._weights = self._weights, []
        sizes = [weight.shape[0] for weight in weights]
        biases = [layer.bias] * len(sizes)
        if layer.with_bias and len(sizes) > 1:
            biases = [bias.clone() for bias in paddle.split(layer.bias, sizes)]
        gemms = [
            QuantLinear(weight, bias, batch_invariant=envs.FD_DETERMINISTIC_MODE)
            for weight, bias in zip(weights, biases, strict=True)
        ]
        layer.packed = gemms[0] if len(gemms) == 1 else _SideBySide(gemms)

    def apply(self, layer: Any, x: paddle.Tensor) -> paddle.Tensor:
        return super().apply(layer, x) if self._is_float else layer.packed(x)


def _join(weights: list[PackedWeight]) -> list[PackedWeight]:
    """Make one weight of a layer's parts, unless that would need a second rounding."""
    format = weights[0].format
    block = formats.get(format).scale_block.rows
    if any(w.format != format for w in weights) or any(w.shape[0] % block for w in weights[:-1]):
        return weights
    return [join_weights(weights)] if len(weights) > 1 else weights


class _SideBySide(paddle.nn.LayerList):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return paddle.concat([gemm(x) for gemm in self], axis=-1)
