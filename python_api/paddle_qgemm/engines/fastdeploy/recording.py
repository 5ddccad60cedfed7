"""The flag's key "record": the first rank writes its layers' inputs while it serves."""

from dataclasses import replace
from functools import partial
from typing import Any

import paddle
from fastdeploy.model_executor.layers.linear import RowParallelLinear
from paddleformers.utils.log import logger

from ...layers.linear import QuantLinear
from ...layers.moe import QuantMoE
from ...models.recording import Recording, choose
from ...models.rows import origin_of, routed_rows, rows_of
from ...operators.tensors import to_numpy
from ...storage.samples import TOKENS, is_recording
from .settings import Record


class TrafficRecorder:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._recording = Recording(record.folder, record.tokens or TOKENS)
        self._is_serving = False
        self._full = 0  # layers

    def attach(self, model: Any) -> None:
        owners = {name: layer for name, layer in model.named_sublayers() if _is_recordable(layer)}
        packed = {name: _first_of(layer.packed) for name, layer in owners.items()}
        has_experts = any(isinstance(layer, QuantMoE) for layer in packed.values())
        chosen = choose(packed, self._record.include or ("experts" if has_experts else ()))
        for name, layer in chosen.items():
            if isinstance(layer, QuantMoE):
                owners[name].quant_method.on_routed = partial(self._on_routed, name, owners[name])
            else:
                layer.register_forward_post_hook(partial(self._on_linear, name))
        self._layers = len(chosen)
        model.register_forward_pre_hook(self._before_step)
        model.register_forward_post_hook(self._after_step)

    def _before_step(self, _model: Any, args: tuple) -> None:
        """FastDeploy warms up, and measures its memory, on made-up tokens."""
        _inputs, forward_meta = args
        self._is_serving = not forward_meta.is_dummy_or_profile_run

    def _after_step(self, *_: Any) -> None:
        """What is complete is written at once."""
        recording, self._is_serving = self._recording, False
        full = sum(count == recording.tokens for count in recording.counts.values())
        if full > self._full:
            self._full = full
            recording.flush()
            if recording.is_writing:
                logger.info(
                    f"{recording.folder} has all the rows of {full} of {self._layers} layers"
                )

    def _on_linear(self, name: str, layer: QuantLinear, args: tuple, _output: Any) -> None:
        if self._is_serving:
            self._recording.add(name, partial(origin_of, layer), partial(rows_of, layer, *args))

    def _on_routed(self, name: str, owner: Any, x: paddle.Tensor, ids: Any, weights: Any) -> None:
        if self._is_serving:
            shape = owner.num_experts, *owner.packed.gate_up.shape[1:]
            self._recording.add(
                name,
                lambda: replace(origin_of(owner.packed), shape=shape),
                lambda: routed_rows(to_numpy(x), ids, weights, range(owner.num_experts)),
            )


def start(fd_config: Any) -> TrafficRecorder | None:
    """Only the first model to load records, and so not a draft model."""
    config, graphs = fd_config.quant_config, fd_config.graph_opt_config
    record, config.record = config.record, None
    if record is None:
        return None
    if graphs.use_cudagraph or graphs.graph_opt_level:
        raise ValueError(
            '"record" needs a model that runs eagerly; add --graph-optimization-config '
            """'{"use_cudagraph": false, "graph_opt_level": 0}'"""
        )
    parallel = fd_config.parallel_config
    if parallel.data_parallel_rank or parallel.tensor_parallel_rank:
        return None
    if is_recording(record.folder):  # a server that is restarted with its flags must come up
        logger.warning(f"not recording, since {record.folder} holds a recording already")
        return None
    return TrafficRecorder(record)


def _is_recordable(layer: Any) -> bool:
    """One rank sees only a part of the channels of a row-parallel layer."""
    is_cut = isinstance(layer, RowParallelLinear) and layer.tp_size > 1 and not layer.split_token
    return "packed" in layer._sub_layers and not is_cut


def _first_of(packed: Any) -> Any:
    """GEMMs that run side by side read one input."""
    return packed[0] if isinstance(packed, paddle.nn.LayerList) else packed
