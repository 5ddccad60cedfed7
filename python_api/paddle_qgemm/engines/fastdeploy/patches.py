"""The four places where the plug-in changes FastDeploy, and the check that they are as expected.

Each passes on what is not meant for the plug-in. A worker has imported `parse_quant_config` by
name before plug-ins load, so the patches go on what that function reads and calls.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import settings

SUPPORTED = "FastDeploy 2.6"

_EXECUTOR = "fastdeploy.model_executor"
_QUANTIZATION = f"{_EXECUTOR}.layers.quantization"
_MOE = f"{_EXECUTOR}.layers.moe"

# What the methods call, or stand in for, with the parameters that they count on.
_INTERFACE = {
    f"{_EXECUTOR}.layers.linear:QKVParallelLinear.weight_loader": (
        "self param loaded_weight loaded_shard_id"
    ),
    f"{_EXECUTOR}.load_weight_utils:get_weight_iterator": "model_path",
    f"{_EXECUTOR}.utils:process_final_after_loading": "model fd_config",
    f"{_MOE}.moe:FusedMoE.weight_loader": "self param loaded_weight expert_id shard_id",
    f"{_MOE}.fused_moe_backend_base:MoEMethodBase.apply": (
        "self layer x gate topk_ids_hookfunc shared_experts"
    ),
    f"{_MOE}.moe:get_moe_scores": (
        "gating_output n_group topk_group top_k routed_scaling_factor e_score_correction_bias "
        "renormalize expert_id_to_ep_rank_array expert_in_rank_num_list "
        "tokens_per_expert_stats_list redundant_ep_rank_num_plus_one topk_reduce_func "
        "use_fused_cast"
    ),
}
_READER = "fastdeploy.config:ModelConfig.read_model_config"
_NAMER = f"{_QUANTIZATION}:_get_offline_quant_config_name"
_FINDER = f"{_QUANTIZATION}:get_quantization_config"
_LOADER = f"{_EXECUTOR}.model_loader.default_loader_v1:DefaultModelLoaderV1.load_weights"


@functools.cache
def patch_configuration() -> None:
    namer = "quantization_config is_torch_weight is_v1_loader"
    check({_READER: "self", _NAMER: namer, _FINDER: "quantization"})
    _wrap(_READER, _read_model_config)
    _wrap(_NAMER, _name_of_config)
    _wrap(_FINDER, _class_of_config)


@functools.cache
def patch_loader() -> None:
    """This waits until it is needed, since plug-ins can load while the loader is half imported."""
    check({**_INTERFACE, _LOADER: "self model fd_config enable_cache"})
    _wrap(_LOADER, _load_weights)


def check(functions: dict[str, str]) -> None:
    for name, expected in functions.items():
        try:
            found = " ".join(inspect.signature(pkgutil.resolve_name(name)).parameters)
        except (ImportError, AttributeError) as error:
            raise _unsupported(f"lacks {name}") from error
        if found != expected:
            raise _unsupported(f"has {name}({found}) where ({expected}) is expected")


def _unsupported(difference: str) -> RuntimeError:
    return RuntimeError(
        f"paddle-qgemm's plug-in supports {SUPPORTED}, but the installed one {difference}. "
        f"Install {SUPPORTED}, or take {settings.NAME} out of FD_PLUGINS"
    )


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function by `wrapper`, which gets the original as its first argument."""
    original = pkgutil.resolve_name(name)
    owner, _, attribute = name.replace(":", ".").rpartition(".")

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(pkgutil.resolve_name(owner), attribute, wrapped)


def _read_model_config(original: Callable[..., None], self: Any) -> None:
    """Put the flag in the place of config.json's quantization, which FastDeploy would prefer."""
    from fastdeploy.utils import parse_quantization

    original(self)
    if config := settings.resolve(parse_quantization(self.quantization), Path(self.model)):
        self.quantization_config = config


def _name_of_config(
    original: Callable[..., str], quantization_config: Any, *args: Any, **kwargs: Any
) -> str:
    name = quantization_config.get("quantization")
    return name if name in settings.NAMES else original(quantization_config, *args, **kwargs)


def _class_of_config(original: Callable[..., type], quantization: str) -> type:
    if quantization not in settings.NAMES:
        return original(quantization)
    patch_loader()
    from .config import QGemmConfig

    return QGemmConfig


def _load_weights(
    original: Callable[..., None], self: Any, model: Any, fd_config: Any, enable_cache: bool = False
) -> None:
    from .config import QGemmConfig
    from .loader import load_weights

    if isinstance(fd_config.quant_config, QGemmConfig):
        load_weights(model, fd_config)
        self.clean_memory_fragments()
    else:
        original(self, model, fd_config, enable_cache)
