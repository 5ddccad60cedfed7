"""What a source's config says of its quantization. Schemes that we would misread are refused."""

import json
import re
from fnmatch import translate

from ...formats.tiling import TILE
from .config import Config

_METHODS = ("fp8", "fbgemm_fp8", "w4afp8", "compressed-tensors", "modelopt")
_COMPRESSED_FORMATS = (
    "dense",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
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
    def __init__(self, config: Config) -> None:
        own = config.of_text_model().section("quantization_config", "compression_config")
        modelopt = Config.read(config.path.with_name("hf_quant_config.json"))
        self.method: str | None = None
        if own.fields:
            self.method = _checked_method(own, modelopt.section("quantization"))
        elif modelopt.path.exists():
            self.method = _modelopt_method(modelopt.section("quantization"))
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
    for section in (quantization, quantization.section("sparsity_config")):
        require("format", section.fields.get("format") or "dense", _COMPRESSED_FORMATS)
    if quantization.fields.get("transform_config"):
        raise ValueError(f"{path}: weights rotated by a transform_config are unsupported")
    groups = quantization.section("config_groups")
    for name in groups.fields:
        weights = groups.section(name).section("weights").fields
        if not weights:
            continue
        number = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        require("weight type", number, ("float8", "int4"))
        if not weights.get("symmetric", True):
            raise ValueError(f"{path}: asymmetric weights (zero points) are unsupported")
        if weights.get("group_size") not in (None, -1):
            require("group size", weights["group_size"], (TILE,))
        if weights.get("strategy") == "block":
            require("block_structure", weights.get("block_structure"), ([TILE, TILE],))
