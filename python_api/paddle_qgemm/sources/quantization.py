"""What a source's config says of its quantization. Schemes that we would misread are refused."""

import json
import re
from fnmatch import translate

from ..formats import mxfp4
from ..formats.tiling import TILE
from .config import Config

_WAY_OUT = "convert the unquantized model"
ASYMMETRIC = (
    f"asymmetric weights (zero points) fit no format; {_WAY_OUT}, or one quantized symmetrically"
)
ACTIVATION_ORDER = (
    f"groups in activation order fit no format; {_WAY_OUT}, or one quantized with its groups in "
    "order (desc_act=False or static_groups=True in GPTQ, actorder='weight' in compressed-tensors)"
)
OTHER_WIDTH = f"integers of other widths than 4 bits fit no format; {_WAY_OUT}, or one in 4 bits"

_METHODS = ("fp8", "fbgemm_fp8", "w4afp8", "compressed-tensors", "modelopt", "gptq", "mxfp4")
_GPTQ_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first layout stores each zero point less one
_COMPRESSED_FORMATS = (
    "dense",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "sparse-24-bitmask",
)
_MODELOPT_METHODS = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8",
    "MIXED_PRECISION": "w4afp8",  # as SGLang takes it
}
_LIST_KEYS = ("modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers")


class Exclusions:
    """A publisher's list of layers to leave alone: names, globs and `re:` expressions.

    A list may have thousands of names, so they are looked up and not searched.
    """

    def __init__(self, config: Config, key: str) -> None:
        entries = config.fields[key]
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise ValueError(f"{config.path}: {key} must be a list of names; got {entries!r}")
        self.origin = f"{key} in {config.path.name}"
        # Libraries disagree on whether a part's name begins with `model.`.
        self._names = {entry.strip(".").removeprefix("model.") for entry in entries}
        patterns = [entry[3:] for entry in entries if entry.startswith("re:")]
        patterns += [translate(e) for e in entries if "*" in e and not e.startswith("re:")]
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise ValueError(f"{config.path}: {key} has a bad expression: {error}") from None

    def lists(self, layer: str) -> bool:
        parts = layer.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        return not self._names.isdisjoint(runs) or any(p.match(layer) for p in self._patterns)


class Quantization:
    """The `quantization_config`, or the file that stands in for it.

    Attributes:
        method: the `quant_method`, if there is one.
        group_sizes: all that it states.
        zero_offset: how much less than its zero points GPTQ stores.
    """

    def __init__(self, config: Config) -> None:
        own = config.of_text_model().section("quantization_config", "compression_config")
        modelopt = Config.read(config.path.with_name("hf_quant_config.json"))
        autogptq = Config.read(config.path.with_name("quantize_config.json"))
        if autogptq.fields and not own.fields:  # its early releases left config.json alone
            own = Config(autogptq.path, {"quant_method": "gptq"} | autogptq.fields)
        self.method: str | None = None
        if own.fields:
            self.method = _checked_method(own, modelopt.section("quantization"))
        elif modelopt.path.exists():
            self.method = _modelopt_method(modelopt.section("quantization"))
        self.group_sizes = {size for each in (own, *_weights(own)) if (size := _group_size(each))}
        layout = _gptq_layout(own) if self.method == "gptq" else "gptq"
        self.zero_offset = _GPTQ_ZERO_OFFSETS[layout]
        sections = own, own.section("sparsity_config"), modelopt.section("quantization")
        self._exclusions = [
            Exclusions(section, key)
            for section in sections
            for key in _LIST_KEYS
            if section.fields.get(key) and (section is not sections[1] or _is_only_sparse(own))
        ]

    def excluding(self, layer: str) -> str | None:
        """Say which list, if any, excludes this layer."""
        return next((each.origin for each in self._exclusions if each.lists(layer)), None)


def _is_only_sparse(quantization: Config) -> bool:
    return not quantization.fields.get("config_groups")


def _checked_method(quantization: Config, modelopt: Config) -> str:
    fields, method = quantization.fields, quantization.fields.get("quant_method")
    if method == "modelopt" or (method is None and "quant_algo" in fields):
        return _modelopt_method(quantization if "quant_algo" in fields else modelopt)
    if fields.keys() & {"quantization", "is_permuted", "hadamard_block_size"}:
        if "w4afp8" in json.dumps(fields).lower():
            raise ValueError(
                f"{quantization.path}: FastDeploy's W4AFP8 weights are permuted and may be "
                "Hadamard-rotated; convert the unquantized model instead"
            )
        quantization.require("FastDeploy scheme", fields.get("quantization"), ())
    quantization.require("quant_method", method, _METHODS)
    blocks = fields.get("weight_block_size") or [TILE, TILE]
    quantization.require("weight_block_size", blocks, ([TILE, TILE],))
    if method == "gptq":
        _check_gptq(quantization)
    else:
        quantization.require("group size", fields.get("group_size") or TILE, (TILE,))
    if method == "compressed-tensors":
        _check_compressed_tensors(quantization)
    return str(method)


def _modelopt_method(quantization: Config) -> str:
    algorithm = quantization.fields.get("quant_algo")
    quantization.require("quant_algo", algorithm, tuple(_MODELOPT_METHODS))
    return _MODELOPT_METHODS[str(algorithm)]


def _check_compressed_tensors(quantization: Config) -> None:
    path, require = quantization.path, quantization.require
    if quantization.fields.get("transform_config"):
        raise ValueError(f"{path}: weights rotated by a transform_config are unsupported")
    for each in _weights(quantization):
        weights = each.fields
        number = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        if number.startswith("int") and number != "int4":
            raise ValueError(f"{path} has weights in {number}: {OTHER_WIDTH}")
        require("weight type", number, ("float8", "float4", "int4"))
        if not weights.get("symmetric", True):
            raise ValueError(f"{path}: {ASYMMETRIC}")
        if number == "float4" and _group_size(each) != mxfp4.GROUP:
            raise ValueError(f"{path} has another FP4 than MXFP4, such as NVFP4; {_WAY_OUT}")
        if number == "float8":
            require("group size", _group_size(each) or TILE, (TILE,))
        if weights.get("strategy") == "block":
            require("block_structure", weights.get("block_structure"), ([TILE, TILE],))
    for section in (quantization, quantization.section("sparsity_config")):
        require("format", section.fields.get("format") or "dense", _COMPRESSED_FORMATS)


def _weights(quantization: Config) -> list[Config]:
    """Return each of compressed-tensors' descriptions of weights."""
    groups = quantization.section("config_groups")
    described = (groups.section(name).section("weights") for name in groups.fields)
    return [weights for weights in described if weights.fields]


def _group_size(section: Config) -> int | None:
    return None if section.fields.get("group_size") in (0, -1) else section.size("group_size")


def _check_gptq(quantization: Config) -> None:
    path, fields = quantization.path, quantization.fields
    if fields.get("bits", 4) != 4:
        raise ValueError(f"{path} has bits {fields['bits']!r}: {OTHER_WIDTH}")
    if not fields.get("sym", True):
        raise ValueError(f"{path} has sym false: {ASYMMETRIC}")
    # Each of these changes the layers' outputs when the model runs.
    for key in ("rotation", "adapter"):
        if fields.get(key):
            raise ValueError(f"{path}: weights that need their {key} are unsupported; {_WAY_OUT}")


def _gptq_layout(quantization: Config) -> str:
    fields = quantization.fields
    layout = str(fields.get("checkpoint_format") or fields.get("format") or "gptq").lower()
    layout = "marlin" if fields.get("is_marlin_format") else layout
    quantization.require("checkpoint_format", layout, tuple(_GPTQ_ZERO_OFFSETS))
    return layout
