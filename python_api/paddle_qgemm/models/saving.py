"""Saving a quantized model in the converter's format."""

import json
import os
import tempfile
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import nn

from ..layers.linear import QuantLinear
from ..layers.moe import QuantMoE
from ..layers.packed import PackedLayer
from ..operators.weight import PackedWeight
from ..storage.formula import ROLES
from ..storage.names import KV_GROUPS, role_of
from .checkpoint import write
from .linears import kv_groups, whole_model


def save_model(
    model: nn.Layer, path: str | os.PathLike[str], *, force: bool = False, config: bool = True
) -> None:
    """Write a model's packed weights, all its other state and its `config` to the folder `path`.

    A tied weight is written once.

    Args:
        force: replace the weights of an existing folder.
        config: write `model.config` too, if there is one.
    """
    files = _config_files(model) if config else {}
    model = whole_model(model)
    weights: dict[str, PackedWeight | paddle.Tensor] = {}
    written = set()
    layers = dict(model.named_sublayers(include_self=True))
    for name, layer in layers.items():
        if isinstance(layer, QuantMoE):
            for role in ROLES:  # `write` adds the bias of a stack
                stack = getattr(layer, role).weight.with_entry(options=layer.options)
                weights[f"{name}.{role}_proj.weight"] = stack
                written.add(id(stack.bias))
        elif isinstance(layer, QuantLinear):
            is_grouped = role_of(name) == "qkv" and kv_groups(layers[name.rpartition(".")[0]])
            order = KV_GROUPS if is_grouped else layer.entry.order
            weights[f"{name}.weight"] = layer.weight.with_entry(order=order, options=layer.options)
        if isinstance(layer, PackedLayer):
            written |= {id(layer.data), id(layer.scale), id(layer.meta)}
    if not weights:
        raise ValueError("model has no quantized layer; call quantize_model first")
    for name, tensor in model.state_dict().items():
        if id(tensor) not in written:
            if not tensor._is_initialized() and 0 not in tensor.shape:
                raise ValueError(f"{name} has no value yet; load or initialize the model first")
            weights[name] = tensor
            written.add(id(tensor))
    write(weights, Path(path), force, "kn", files)


def _config_files(model: nn.Layer) -> dict[str, bytes]:
    config = getattr(model, "config", None)
    if config is None:
        return {}
    if hasattr(config, "save_pretrained"):
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            return {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    try:
        return {"config.json": json.dumps(config, indent=2, default=_fields_of).encode()}
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot save model.config: {error}; pass config=False") from None


def _fields_of(config: object) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    if is_dataclass(config):
        return {field.name: getattr(config, field.name) for field in fields(config)}
    if isinstance(config, SimpleNamespace | Namespace):
        return vars(config)
    raise TypeError(f"JSON cannot hold a {type(config).__name__}")
