"""Quantized GEMM operators for PaddlePaddle on Hopper GPUs."""

from importlib import import_module
from typing import Any

from . import _native

__version__ = "0.1.0"

# Public name -> its module, imported on first use: converting a checkpoint never loads Paddle.
_EXPORTS = {
    "PackedWeight": "weight",
    "pack_weight": "packing",
    "pack_quantized": "packing",
    "quantize": "ops",
    "matmul": "ops",
    "QuantLinear": "layers.linear",
    "QuantMoE": "layers.moe",
    "ColumnParallelQuantLinear": "layers.parallel",
    "RowParallelQuantLinear": "layers.parallel",
    "ParallelQuantMoE": "layers.parallel",
    "load": "checkpoint",
    "save": "checkpoint",
    "quantize_model": "models.quantize",
    "save_model": "models.storage",
    "load_model": "models.storage",
}

__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name == "compat":
        return import_module(".compat", __name__)
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _native.load()  # before the module imports Paddle: its error says how to get the right one
    globals()[name] = getattr(import_module(f".{_EXPORTS[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
