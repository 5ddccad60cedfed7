"""The method of FastDeploy's linear layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from fastdeploy import envs
from fastdeploy.model_executor.layers import linear
from fastdeploy.model_executor.utils import create_parameter_and_copy
from paddleformers.utils.log import logger

from ... import formats
from ...formats.tiling import TILE
from ...storage.shards import Shard, deal, padded_size
from .errors import about, missing
from .matrix import Matrix
from .packing import Packer, joined, to_device
from .recipe import NAME
from .traced import SideBySide, TracedLinear

ShardsById = dict[str | None, Shard]  # by FastDeploy's shard id, such as "q"


class LinearMethod(linear.UnquantizedLinearMethod):
    """Runs a layer as `layer.packed`, or as its base class does if it stays in floating point."""

    def __init__(self, packer: Packer) -> None:
        self._packer = packer
        self._received: dict[str | None, Matrix] = {}
        self._parts: list[Matrix] = []  # once all have come
        self._formats: list[str] = []  # theirs, unless the layer is in floating point
        self._is_packed = False

    @property
    def runs_as(self) -> str | None:
        return " and ".join(dict.fromkeys(self._formats)) or None

    def create_weights(
        self, layer: Any, *, model_format: str, output_dim: bool | None = None, **_: Any
    ) -> None:
        # The method loads in its place, so a layer that orders channels its own way would be wrong.
        if getattr(layer, "weight_loader", linear.LinearBase).__module__ != linear.__name__:
            raise ValueError(
                f"{layer.prefix} is a {type(layer).__name__}, which loads its weight in its own "
                f"way; --quantization {NAME} takes FastDeploy's own models and layers"
            )
        self.model_format = model_format

        def load(param: Any, loaded_weight: Any, shard_id: str | None = None) -> None:
            shards = _shards_of(layer, output_dim)  # not sooner: the layer is still being built
            with about(layer.prefix):
                self._receive(layer, shards, loaded_weight, shard_id)

        # This parameter holds nothing. The model delivers the layer's weights under its name.
        layer.weight = layer.create_parameter(shape=[1], dtype="float32")
        layer.weight.weight_loader, layer.weight.takes_matrices = load, True

    def _receive(self, layer: Any, shards: ShardsById, matrix: Any, section: str | None) -> None:
        if not isinstance(matrix, Matrix):
            raise ValueError(f"its weight is {list(matrix.shape)}, where a matrix is expected")
        if section is None:
            self._parts = _shares(matrix, list(shards.values()))
        elif section in shards:
            (self._received[section],) = _shares(matrix, [shards[section]])
            if len(self._received) < len(shards):
                return
            self._parts = [self._received[name] for name in shards]
        else:
            raise ValueError(f"{matrix.weight.name} is loaded as its unknown part {section!r}")

        # MLA reads kv_b_proj's weight as soon as it has come, and knows nothing of scales.
        if layer.prefix.endswith(".kv_b_proj"):
            self._load_floats(layer)
            return
        methods = [self._packer.method_for(part.weight) for part in self._parts]
        self._formats = [] if None in methods else list(map(str, methods))
        if any(methods) and not self._formats:
            logger.warning(f"{layer.prefix} runs in floating point, as a part of it is not packed")

    def process_weights_after_loading(self, layer: Any) -> None:
        """FastDeploy calls this after each part, but packing waits until the model is checked."""

    def check(self, layer: Any) -> None:
        if not self._parts:
            present = " and ".join(sorted(map(str, self._received)))
            raise missing(layer.prefix, f"weight other than {present}" if present else "weight")
        if layer.with_bias and not layer.bias._is_initialized():
            raise missing(layer.prefix, "bias")

    def pack(self, layer: Any) -> None:
        with about(layer.prefix):
            if self._formats:
                del layer.weight
                layer.packed, self._is_packed = self._gemms(layer), True
            else:
                self._load_floats(layer)
                super().process_weights_after_loading(layer)
        del self._parts, self._received, self._packer  # they keep the folder open

    def apply(self, layer: Any, x: paddle.Tensor) -> paddle.Tensor:
        if self._is_packed:
            return layer.packed(x)
        return linear.UnquantizedLinearMethod.apply(self, layer, x)

    def _load_floats(self, layer: Any) -> None:
        parts = []
        for part in self._parts:  # an idle rank gets zeros, as it does in a packed layer
            shape = tuple(map(padded_size, part.shape))
            parts.append(part.floats() if shape == part.shape else np.zeros(shape, np.float32))
        weight = np.concatenate(parts, dtype=np.float32)
        tensor = to_device(weight if self.model_format == "torch" else weight.T)
        create_parameter_and_copy(layer, "weight", tensor.astype(layer.weight_dtype))

    def _gemms(self, layer: Any) -> paddle.nn.Layer:
        """Make one GEMM of the parts, unless that would need a second rounding."""
        pack, kinds = self._packer.pack, {bool(part.weight.quantization) for part in self._parts}
        if len(set(self._formats)) == len(kinds) == 1:
            weights = pack(self._parts, self._formats[0])
            block = formats.get(self._formats[0]).scale_block.rows
            if not any(weight.shape[0] % block for weight in weights[:-1]):
                weights = [joined(weights)]
        else:
            weights = [pack([p], f)[0] for p, f in zip(self._parts, self._formats, strict=True)]
        sizes = [weight.shape[0] for weight in weights]
        biases = [layer.bias] * len(sizes)
        if layer.with_bias and len(sizes) > 1:
            biases = [bias.clone() for bias in paddle.split(layer.bias, sizes)]
        gemms = [
            TracedLinear(weight, bias, batch_invariant=envs.FD_DETERMINISTIC_MODE)
            for weight, bias in zip(weights, biases, strict=True)
        ]
        return gemms[0] if len(gemms) == 1 else SideBySide(gemms)


def _shares(matrix: Matrix, shards: Sequence[Shard]) -> list[Matrix]:
    """Return this rank's share of each section that the matrix holds."""
    sizes = [shard.full_shape[0] for shard in shards]
    if matrix.shape != (shape := (sum(sizes), shards[0].full_shape[1])):
        raise ValueError(
            f"{matrix.weight.name} is {list(matrix.shape)} as [N, K], but config.json makes it "
            f"{list(shape)}"
        )
    if all(shard.is_whole() for shard in shards):  # the sections may share scales
        return [matrix.whole()]
    ends = np.cumsum(sizes)
    return [
        matrix.section(slice(end - size, end)).share(shard.rows[0], shard.columns)
        for shard, size, end in zip(shards, sizes, ends, strict=True)
    ]


def _shards_of(layer: Any, output_dim: bool | None) -> ShardsById:
    """`output_dim` is FastDeploy's: true if the ranks share N, false if K, and None if neither."""
    n, k = layer.output_size, layer.input_size  # of one rank
    parallel = layer.fd_config.parallel_config
    ranks, rank = parallel.tensor_parallel_size, parallel.tensor_parallel_rank
    # Attention needs equal heads on every rank, and FastDeploy cuts a bias evenly. An MLP with no
    # bias takes any width, as long as its two ends agree, and so is cut as the converter cuts it.
    is_mlp = layer.prefix.endswith((".up_gate_proj", ".down_proj")) and not layer.with_bias
    unit = TILE if is_mlp else 1

    def rows(size: int, copies: int = 1) -> Shard:
        own = deal(size, unit, ranks // copies)[rank // copies]
        return replace(Shard.whole((size, k)), rows=(own,))

    if isinstance(layer, linear.QKVParallelLinear):
        kv = rows(layer.kv_num_heads * layer.head_dim, layer.num_kv_head_replicas)
        return {"q": rows(layer.num_heads * layer.head_dim), "k": kv, "v": kv}
    if isinstance(layer, linear.MergedColumnParallelLinear):
        return dict.fromkeys(("gate", "up"), rows(n * ranks // 2))
    if isinstance(layer, linear.MergedReplicatedLinear):
        names = ("gate", "up") if layer.prefix.endswith(".up_gate_proj") else ("q_a", "kv_a")
        return {
            name: Shard.whole((n, k)) for name, n in zip(names, layer.output_sizes, strict=True)
        }
    if output_dim is None:
        return {None: Shard.whole((n, k))}
    if output_dim:
        return {None: rows(n * ranks)}
    return {None: replace(Shard.whole((n, k * ranks)), columns=deal(k * ranks, unit, ranks)[rank])}
