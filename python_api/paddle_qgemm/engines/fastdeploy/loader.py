"""Loading a model whose layers have the plug-in's methods."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastdeploy.model_executor import load_weight_utils, utils
from fastdeploy.model_executor.layers.attention.attention import Attention
from fastdeploy.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from fastdeploy.model_executor.layers.moe.moe import FusedMoE
from paddleformers.utils.log import logger

from ...storage.selection import check_patterns
from . import recording
from .config import block_of
from .errors import about, missing
from .folder import ModelFolder
from .interface import EXECUTOR, require
from .linear import LinearMethod
from .matrix import Matrix
from .moe import MoEMethod
from .recipe import NAME

_CACHE_SCALES = ("cache_k_scale", "cache_v_scale", "cache_k_zp", "cache_v_zp")
# FastDeploy would miss these only in its first step. Some other parameters it never reads.
_ALWAYS_READ = (
    "input_layernorm",
    "post_attention_layernorm",
    "embed_tokens.embeddings",
    "lm_head.linear",
)


@load_weight_utils.measure_time()
def load_weights(model: Any, fd_config: Any) -> None:
    """Take the place of `DefaultModelLoaderV1.load_weights`."""
    config = fd_config.quant_config
    require(f"{EXECUTOR}.utils:process_final_after_loading", "model fd_config")
    loader = "self param loaded_weight loaded_shard_id"
    require(f"{EXECUTOR}.layers.linear:QKVParallelLinear.weight_loader", loader, is_all=True)
    _deliver(model, fd_config)
    config.close_folder()
    layers = [layer for layer in model.sublayers() if hasattr(layer, "quant_method")]
    for layer in layers:
        _check(layer)
    for name, parameter in model.named_parameters():
        owner = name.removesuffix(".weight")
        if owner.endswith(_ALWAYS_READ) and not parameter._is_initialized():
            raise missing(owner, "weight")
    speculative = fd_config.speculative_config
    if speculative.method != "mtp" or speculative.model_type == "mtp":  # no draft is to come
        check_patterns(config.settings.recipe.patterns, config.names)
    if config.is_dry_run:
        return

    recorder = recording.start(fd_config)
    for line in describe(model):
        logger.info(f"{NAME}: {line}")
    for layer in layers:
        if isinstance(layer.quant_method, LinearMethod | MoEMethod):
            layer.quant_method.pack(layer)
        elif isinstance(layer, Attention) and layer.quant_method:
            layer.quant_method.process_weights_after_loading(layer)
    utils.process_final_after_loading(model, fd_config)
    if recorder:
        recorder.attach(model)


def describe(model: Any) -> list[str]:
    """Say what each kind of layer runs as."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for layer in model.sublayers():
        if isinstance(layer, LinearBase | FusedMoE) and not getattr(layer, "skip_quant", False):
            method = getattr(layer.quant_method, "runs_as", getattr(layer, "native_method", None))
            counts[_kind_of(layer)][method or "floating point"] += 1
    return [
        f"{kind} in {', '.join(f'{method} ({count})' for method, count in methods.items())}"
        for kind, methods in counts.items()
    ]


def _kind_of(layer: Any) -> str:
    if isinstance(layer, FusedMoE):
        return "image experts" if layer.moe_tag == "Image" else "routed experts"
    if type(layer.quant_method) is UnquantizedLinearMethod:
        return "layers outside the decoder"
    if ".shared_experts." in layer.prefix:
        return "shared experts"
    return "dense MLPs" if ".mlp." in layer.prefix else "attention"


def _deliver(model: Any, fd_config: Any) -> None:
    """Let the model's own `load_weights` say which layer each tensor is for."""
    folder = fd_config.quant_config.folder(fd_config)
    native_blocks = {
        block_of(fd_config, layer.layer_idx)
        for layer in model.sublayers()
        if isinstance(layer, FusedMoE) and not isinstance(layer.quant_method, MoEMethod)
    }
    items = folder.items(native_blocks)
    if (scales := folder.path / "kv_cache_scale.json").exists():
        items = itertools.chain(items, load_weight_utils.kv_cache_scale_iterator(scales))
    with _reading(model, folder, utils.default_weight_loader(fd_config)):
        model.load_weights(items)


@contextmanager
def _reading(model: Any, folder: ModelFolder, default: Callable[..., None]) -> Iterator[None]:
    """Have FastDeploy's own parameters read what they are given, so a draft reads only its part."""
    native = {
        id(parameter): layer.native_method
        for layer in model.sublayers()
        if hasattr(layer, "native_method")
        for parameter in layer.parameters()
    }
    loaders = [
        (parameter, getattr(parameter, "weight_loader", default))
        for parameter in model.parameters()
        if not hasattr(parameter, "takes_matrices")
    ]

    def reading(load: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(load)  # models look at a loader's signature
        def wrapper(param: Any, item: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(item, Matrix) and item.weight.quantization:
                name, stored = item.weight.name, item.weight.quantization
                if method := native.get(id(param)):
                    raise ValueError(
                        f"{name} is stored in {stored}, but --quantization asks for {method}; "
                        "give it null, so that it runs as it is"
                    )
                logger.warning(f"{name} is dequantized, since FastDeploy does not quantize it")
                with about(name):
                    item = folder.tensor(item)
            load(param, folder.tensor(item), *args, **kwargs)

        return wrapper

    for parameter, load in loaders:
        parameter.weight_loader = reading(load)
    yield
    for parameter, load in loaders:
        parameter.weight_loader = load


def _check(layer: Any) -> None:
    if isinstance(layer.quant_method, LinearMethod | MoEMethod):
        layer.quant_method.check(layer)
    elif isinstance(layer, LinearBase):
        parts = getattr(layer.weight, "tensor_track", None)  # of a fused layer that is to quantize
        if not layer.weight._is_initialized() or (parts and not parts.is_fully_copied()):
            raise missing(layer.prefix or type(layer).__name__, "weight")
    elif isinstance(layer, Attention):
        for name in _CACHE_SCALES:
            if hasattr(layer, name) and not getattr(layer, name)._is_initialized():
                raise ValueError(
                    f"the KV cache is quantized, but layer {layer.layer_id} got no {name}. Put the "
                    "model's kv_cache_scale.json beside config.json, or use the "
                    "kv_cache_quant_type block_wise_fp8, which needs no stored scales"
                )
