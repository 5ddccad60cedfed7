"""Loading a model whose layers have the plug-in's methods."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastdeploy.model_executor import load_weight_utils, utils
from fastdeploy.model_executor.layers.attention.attention import Attention
from fastdeploy.model_executor.layers.linear import LinearBase
from paddleformers.utils.log import logger

from ...operators.tensors import to_paddle
from . import recording, sources
from .linear import LinearMethod
from .packing import about
from .pieces import Packed, Piece
from .settings import Source, source_of
from .slots import is_slot, missing


@load_weight_utils.measure_time()
def load_weights(model: Any, fd_config: Any) -> None:
    """Take the place of `DefaultModelLoaderV1.load_weights`."""
    folder = Path(fd_config.model_config.model)
    source = source_of(folder)
    recorder = recording.start(fd_config)  # what it refuses need not wait for the weights
    for parameter in model.parameters():
        if source is not Source.FLOAT and not is_slot(parameter):
            load = getattr(parameter, "weight_loader", utils.default_weight_loader(fd_config))
            parameter.weight_loader = _dequantizing(load, fd_config.model_config.model_format)
    model.load_weights(_weights(folder, source, fd_config))
    for layer in model.sublayers():
        is_stock = isinstance(layer, LinearBase) and type(layer.quant_method) is not LinearMethod
        if is_stock and not layer.weight._is_initialized():
            raise missing(layer.prefix, "weight")
        if isinstance(layer, Attention):
            _check_cache_scales(layer)
    utils.process_final_after_loading(model, fd_config)
    if recorder:
        recorder.attach(model)


def _check_cache_scales(attention: Any) -> None:
    for name in "cache_k_scale", "cache_v_scale", "cache_k_zp", "cache_v_zp":
        if hasattr(attention, name) and not getattr(attention, name)._is_initialized():
            raise ValueError(
                f"the KV cache is quantized, but layer {attention.layer_id} got no {name}. Put the "
                "model's kv_cache_scale.json beside config.json, or use the kv_cache_quant_type "
                "block_wise_fp8, which needs no stored scales"
            )


def _weights(folder: Path, source: Source, fd_config: Any) -> sources.Weights:
    if source is Source.CONVERTED:
        rank = sources.rank_of(folder, fd_config.parallel_config)
        weights, scales = sources.converted_weights(folder, rank), folder / "kv_cache_scale.json"
        if scales.exists():
            return itertools.chain(weights, load_weight_utils.kv_cache_scale_iterator(scales))
        return weights
    weights = load_weight_utils.get_weight_iterator(str(folder))
    if source is Source.BLOCK_FP8:
        return sources.block_fp8_weights(weights, fd_config.model_config.model_format)
    return weights


def _dequantizing(load: Callable[..., None], model_format: str) -> Callable[..., None]:
    """Let a layer that FastDeploy keeps in floating point, such as the head, take a piece."""

    @functools.wraps(load)  # models look at a loader's signature
    def wrapper(param: Any, loaded: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(loaded, Piece):
            logger.warning(f"{loaded.name} is dequantized, since FastDeploy does not quantize it")
            with about(loaded.name):
                whole = loaded.take(*map(range, loaded.shape))
            weight = whole.dequantize() if isinstance(whole, Packed) else whole
            loaded = to_paddle(weight if model_format == "torch" else weight.T.copy(), "cpu")
        load(param, loaded, *args, **kwargs)

    return wrapper
