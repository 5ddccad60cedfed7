"""The quantization config, which gives each of FastDeploy's layers its method."""

import re
from pathlib import Path
from typing import Any

from fastdeploy import envs
from fastdeploy.model_executor.layers.linear import LinearBase
from fastdeploy.model_executor.layers.moe.moe import FusedMoE
from fastdeploy.model_executor.layers.quantization.mix_quant import MixQuantConfig
from fastdeploy.model_executor.layers.quantization.quant_base import QuantConfigBase

from ... import formats
from .errors import about
from .experts import Experts
from .folder import ModelFolder
from .linear import LinearMethod
from .moe import MoEMethod
from .packing import Packer
from .recipe import DENSE, EXPERTS, IMAGE_EXPERTS, NAME, NATIVE_METHODS
from .settings import Settings

_IN_DECODER = re.compile(r"(.*\.)(?:layers|mtp_block)\.(\d+)\.(.*\.)?(\w+)")
# The names that checkpoints have for the parts of FastDeploy's fused layers.
_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "up_gate_proj": ("gate_proj", "up_proj"),
    "qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}


class QGemmConfig(QuantConfigBase):
    """A draft model gets a copy of it, made after the main model has loaded.

    Attributes:
        names: all that patterns have been matched against.
        is_dry_run: whether nothing is to be packed, and nothing built that needs a GPU.
    """

    # Norms and activations take these, but use them only if they are given a scale.
    quant_round_type = quant_max_bound = quant_min_bound = 0
    # So FastDeploy's own methods quantize each layer as it arrives, and not all at the end.
    is_checkpoint_bf16 = True
    is_dry_run = False

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.kv_cache_quant_type = settings.cache.get("kv_cache_quant_type")
        self.record = settings.record  # until the first model has taken it
        self.names: set[str] = set()
        self._folder: ModelFolder | None = None

    def name(self) -> str:
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QGemmConfig":
        return cls(Settings.parse(config))

    def folder(self, fd_config: Any) -> ModelFolder:
        """Return that of the model which is being built."""
        if self._folder is None:
            _check_loading(fd_config)
            model = fd_config.model_config
            layout = "nk" if model.model_format == "torch" else "kn"
            self._folder = ModelFolder(
                Path(model.model), model.model_config, layout, fd_config.parallel_config
            )
        return self._folder

    def close_folder(self) -> None:
        self._folder = None

    def get_quant_method(self, layer: Any) -> Any:
        """Return the layer's method, or None to leave it to FastDeploy in floating point."""
        if isinstance(layer, FusedMoE):
            return self._method_of_experts(layer)
        if isinstance(layer, LinearBase):
            return self._method_of_linear(layer)
        return MixQuantConfig.from_config(self.settings.cache).get_quant_method(layer)

    def _method_of_linear(self, layer: Any) -> Any:
        self.folder(layer.fd_config)
        if not (place := _IN_DECODER.fullmatch(layer.prefix)):  # a vision tower or a reward head
            return None
        root, number, parent, last = place.groups("")
        parent = f"{root}{block_of(layer.fd_config, int(number))}.{parent}"
        packers = {
            self._packer(layer, DENSE, parent + last, parent + part)
            for part in _PARTS.get(last, [last])
        }
        if len({packer.choice.method for packer in packers}) > 1:
            raise ValueError(
                f"FastDeploy runs {', '.join(_PARTS[last])} as one layer, {layer.prefix}, so "
                "--quantization must give them one format"
            )
        packer = packers.pop()
        if packer.choice.method in NATIVE_METHODS and not self.is_dry_run:
            return _native(layer, packer.choice.method)
        return LinearMethod(packer)

    def _method_of_experts(self, layer: Any) -> Any:
        block = block_of(layer.fd_config, layer.layer_idx)
        name, first = f"{block}.mlp.experts", layer.ep_rank * layer.num_local_experts
        kind = IMAGE_EXPERTS if layer.moe_tag == "Image" else EXPERTS
        if kind == IMAGE_EXPERTS:  # the layer does not have its offset yet
            first += layer.fd_config.model_config.moe_num_experts[0]
        ids = range(first, first + layer.num_local_experts)
        stored = self.folder(layer.fd_config).experts(block, ids)
        root = stored[0].stack.name.partition(block)[0]
        packers = [
            self._packer(layer, kind, *(f"{root}{name}.{each}_proj" for each in spellings))
            for spellings in (("gate_up", "up_gate"), ("down",))
        ]
        with about(name):
            experts = Experts(layer, stored, packers)
            first_method, second_method = experts.methods
            is_ours = {first_method, second_method} <= set(formats.NAMES)
            if not is_ours and first_method != second_method:
                raise ValueError(
                    f"gate_up would run as {first_method or 'floating point'} and down as "
                    f"{second_method or 'floating point'}; pack both, or leave both to FastDeploy"
                )
        if is_ours or self.is_dry_run:
            return MoEMethod(self, name, experts)
        return first_method and _native(layer, first_method)

    def _packer(self, layer: Any, kind: str, *names: str) -> Packer:
        self.names.update(names)
        model, recipe = layer.fd_config.model_config, self.settings.recipe
        is_mixture = bool(model.moe_num_experts or getattr(model, "num_local_experts", None))
        choice = recipe.choose(names, kind, is_mixture)
        return Packer(choice, recipe.prune, self.folder(layer.fd_config).spares)


def block_of(fd_config: Any, number: int) -> str:
    """Name a decoder layer as the checkpoint does. FastDeploy counts a draft's layers from 0."""
    model = fd_config.model_config
    if model.prefix_layer_name == "mtp_block":
        return f"mtp_block.{number}"
    return f"layers.{model.start_layer_index + number}"


def _native(layer: Any, method: str) -> Any:
    """Return what `--quantization METHOD` gives the layer."""
    layer.is_quantized, layer.native_method = False, method
    return MixQuantConfig(method, method).get_quant_method(layer)


def _check_loading(fd_config: Any) -> None:
    """These features read or write a layer's parameters in FastDeploy's own layouts."""
    load, (architecture, *_) = fd_config.load_config, fd_config.model_config.architectures
    unsupported = {
        "FastDeploy's PaddleFormers back end": architecture.startswith("PaddleFormers"),
        "--dynamic-load-weight": load.dynamic_load_weight,
        "expert load balancing (--enable-eplb)": fd_config.eplb_config.enable_eplb,
        "FD_ENABLE_MODEL_LOAD_CACHE (serve a converted folder)": envs.FD_ENABLE_MODEL_LOAD_CACHE,
        "a loader other than --load-choices default_v1": load.load_choices != "default_v1",
    }
    for feature, is_on in unsupported.items():
        if is_on:
            raise ValueError(f"--quantization {NAME} does not work with {feature}")
