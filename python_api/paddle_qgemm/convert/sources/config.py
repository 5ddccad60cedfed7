"""The few facts that the converter takes from a model's config.json."""

import json
from pathlib import Path
from typing import Any

from ...formats.tiling import TILE
from ...storage.files import read_json

_COMPRESSED_FORMATS = (
    "dense",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mixed-precision",
    "sparse-24-bitmask",
)


class Config:
    """Reading it refuses the quantization schemes whose weights we would misread."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "config.json"
        self.fields = read_json(self.path) if self.path.exists() else {}
        self.fields |= _section(self.fields, "text_config", self.path)
        quantization = _section(self.fields, "quantization_config", self.path) or _section(
            self.fields, "compression_config", self.path
        )
        self.quant_method = quantization.get("quant_method")
        if quantization:
            self._check_quantization(quantization)
        elif (modelopt := folder / "hf_quant_config.json").exists():
            # SGLang takes ModelOpt's mixed precision to mean W4AFP8.
            algorithm = _section(read_json(modelopt), "quantization", modelopt).get("quant_algo")
            if algorithm not in ("FP8", "MIXED_PRECISION"):
                raise ValueError(f"{modelopt}: unsupported quant_algo {algorithm!r}")
            self.quant_method = "fp8" if algorithm == "FP8" else "w4afp8"

    def size(self, key: str) -> int | None:
        value = self.fields.get(key)
        if value is None:
            return None
        if not isinstance(value, int | float) or value < 1 or value % 1:
            raise ValueError(f"{self.path}: {key} must be a positive integer; got {value!r}")
        return int(value)

    def _check_quantization(self, quantization: dict[str, Any]) -> None:
        if quantization.keys() & {"quantization", "is_permuted", "hadamard_block_size"}:
            if "w4afp8" in json.dumps(quantization).lower():
                raise ValueError(
                    f"{self.path}: FastDeploy's W4AFP8 weights are permuted and may be "
                    "Hadamard-rotated; convert the unquantized model instead"
                )
            self._require("FastDeploy scheme", quantization.get("quantization"), ())
        self._require("quant_method", self.quant_method, ("fp8", "w4afp8", "compressed-tensors"))
        blocks = quantization.get("weight_block_size") or [TILE, TILE]
        self._require("weight_block_size", blocks, ([TILE, TILE],))
        self._require("group size", quantization.get("group_size") or TILE, (TILE,))
        if self.quant_method == "compressed-tensors":
            self._check_compressed_tensors(quantization)

    def _check_compressed_tensors(self, quantization: dict[str, Any]) -> None:
        for section in (quantization, _section(quantization, "sparsity_config", self.path)):
            self._require("format", section.get("format") or "dense", _COMPRESSED_FORMATS)
        if quantization.get("transform_config"):
            raise ValueError(f"{self.path}: weights rotated by a transform_config are unsupported")
        groups = _section(quantization, "config_groups", self.path)
        for name in groups:
            weights = _section(_section(groups, name, self.path), "weights", self.path)
            if not weights:
                continue
            number = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
            self._require("weight type", number, ("float8", "int4"))
            if not weights.get("symmetric", True):
                raise ValueError(f"{self.path}: asymmetric weights (zero points) are unsupported")
            if weights.get("group_size") not in (None, -1):
                self._require("group size", weights["group_size"], (TILE,))
            if weights.get("strategy") == "block":
                self._require("block_structure", weights.get("block_structure"), ([TILE, TILE],))

    def _require(self, what: str, value: Any, supported: tuple[Any, ...]) -> None:
        if value not in supported:
            choices = ", ".join(map(str, supported)) or "the unquantized model"
            raise ValueError(f"{self.path}: unsupported {what} {value!r}; supported: {choices}")


def _section(fields: dict[str, Any], key: str, path: Path) -> dict[str, Any]:
    section = fields.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{path}: {key} must be a JSON object; got {section!r}")
    return section
