"""The four places where the plug-in changes FastDeploy.

Each passes on what is not meant for the plug-in. A worker has imported `parse_quant_config` by
name before plug-ins load, so the patches go on what that function reads and calls.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import recipe, settings
from .interface import EXECUTOR, find, require

_QUANTIZATION = f"{EXECUTOR}.layers.quantization"
_LOADER = f"{EXECUTOR}.model_loader.default_loader_v1:DefaultModelLoaderV1.load_weights"


@functools.cache
def patch_configuration() -> None:
    _wrap("fastdeploy.config:ModelConfig.read_model_config", "self", _read_model_config)
    namer = "quantization_config is_torch_weight is_v1_loader"
    _wrap(f"{_QUANTIZATION}:_get_offline_quant_config_name", namer, _name_of_config)
    _wrap(f"{_QUANTIZATION}:get_quantization_config", "quantization", _class_of_config)


@functools.cache
def patch_loader() -> None:
    """This waits until it is needed, since plug-ins can load while the loader is half imported."""
    _wrap(_LOADER, "self model fd_config", _load_weights)


def _wrap(name: str, parameters: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function by `wrapper`, which gets the original as its first argument."""
    require(name, parameters)
    original = find(name)
    owner, _, attribute = name.replace(":", ".").rpartition(".")

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(find(owner), attribute, wrapped)


def _read_model_config(original: Callable[..., None], self: Any) -> None:
    """Put the flag in the place of config.json's quantization, which FastDeploy would prefer."""
    from fastdeploy.utils import parse_quantization

    original(self)
    flag = self.quantization  # the first builds of 2.6 parse nothing but text
    flag = parse_quantization(flag) if isinstance(flag, str) else flag
    if config := settings.resolve(flag, Path(self.model)):
        self.quantization_config = config


def _name_of_config(
    original: Callable[..., str], quantization_config: Any, *args: Any, **kwargs: Any
) -> str:
    name = quantization_config.get("quantization")
    return name if name in recipe.NAMES else original(quantization_config, *args, **kwargs)


def _class_of_config(original: Callable[..., type], quantization: str) -> type:
    if quantization not in recipe.NAMES:
        return original(quantization)
    patch_loader()
    from .config import QGemmConfig

    return QGemmConfig


def _load_weights(
    original: Callable[..., None], self: Any, model: Any, fd_config: Any, *args: Any, **kwargs: Any
) -> None:
    from .config import QGemmConfig
    from .loader import load_weights

    if isinstance(fd_config.quant_config, QGemmConfig):
        load_weights(model, fd_config)
        self.clean_memory_fragments()
    else:
        original(self, model, fd_config, *args, **kwargs)
