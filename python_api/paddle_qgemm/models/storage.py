"""Saving a quantized model in the converter's format, and loading such a checkpoint into one."""

import json
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ..layers.linear import DEFAULTS, QuantLinear
from ..layers.moe import QuantMoE
from ..layers.packed import BIAS_DTYPES, PackedLayer, placeholder
from ..layers.state import KEYS
from ..operators.tensors import dtype_name, to_numpy, to_paddle
from ..operators.weight import PackedWeight
from ..storage.formula import ROLES
from ..storage.manifest import read_manifest
from ..storage.names import KV_GROUPS, layer_of, role_of, some
from .checkpoint import Checkpoint, load, write
from .linears import Linears, check_whole, kv_groups, obstacle
from .moe import take_blocks, tuning_of
from .state import check_shape, plain_values, tie_error
from .unfusing import Finder, fit_packed


def save_model(
    model: nn.Layer, path: str | os.PathLike[str], *, force: bool = False, config: bool = True
) -> None:
    """Write a model's packed weights, all its other state and its `config` to the folder `path`.

    A tied weight is written once.

    Args:
        force: replace the weights of an existing folder.
        config: write `model.config` too, if there is one.
    """
    files, model = _config_files(model) if config else {}, _enclosed(model)
    weights: dict[str, PackedWeight | paddle.Tensor] = {}
    written = set()
    layers = dict(model.named_sublayers(include_self=True))
    for name, layer in layers.items():
        if isinstance(layer, QuantMoE):
            for role in ROLES:  # `write` adds the bias of a stack
                stack = getattr(layer, role)
                weights[f"{name}.{role}_proj.weight"] = stack.weight.with_entry(
                    options=layer.options
                )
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


def _enclosed(model: nn.Layer) -> nn.Layer:
    """A model that is one quantized layer needs a name for it."""
    if isinstance(model, QuantLinear | QuantMoE):
        model = nn.LayerDict({"layer": model})
    check_whole(model)
    return model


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


def load_model(
    model: nn.Layer, path: str | os.PathLike[str], *, exclude: str | Iterable[str] = ()
) -> None:
    """Load what `save_model` or `paddle-qgemm convert` wrote into a model, in place.

    Each `nn.Linear` whose weight is packed becomes a `QuantLinear` on the current device, and each
    layer of stacked experts a `QuantMoE`. Layers that are quantized already take the checkpoint's
    weights and options, and the rest of the model's state is set. If the two do not fit, the model
    is left as it was. Build the model under `paddle.LazyGuard()`, and the float weights of the
    packed layers are never allocated.

    Args:
        exclude: patterns for the checkpoint's tensors that the model is meant to do without.
    """
    model = _enclosed(model)
    linears = Linears(model, quantized=True)
    if (ranks := read_manifest(Path(path)).ranks) > 1:
        raise ValueError(f"{path} is cut for {ranks} ranks; load each rank's part with load()")
    checkpoint, finder = load(path, exclude=exclude), Finder(linears)
    # A packed layer finds the scale of its input on each call, and needs none from its source.
    for source in (source for sources in checkpoint.sources.values() for source in sources):
        for suffix in "input_scale", "input_global_scale":
            checkpoint.tensors.pop(f"{layer_of(source)}.{suffix}", None)
    blocks = take_blocks(checkpoint, linears.mixtures)
    packed = _packed_weights(checkpoint, finder)
    state = _plain_state(model, linears, checkpoint, [*packed, *blocks])
    values, extra = plain_values(state, checkpoint, finder)
    if extra:
        raise ValueError(
            f"model has no place for {some(extra)} of the checkpoint; if it is meant to do "
            "without, pass exclude="
        )
    biases = {id(state[name]): values[name] for name in values if name.endswith(".bias")}
    built: dict[str, nn.Layer] = dict(blocks)
    for name, weight in packed.items():
        layer, bias = linears.layers[name], state.get(f"{name}.bias")
        if isinstance(layer, QuantLinear) and bias is not None:
            array = biases[id(bias)]
            bias = to_paddle(array if array.dtype.name in BIAS_DTYPES else array.astype(np.float32))
        built[name] = QuantLinear(weight, bias, **(weight.entry.options or {}) | tuning_of(layer))

    for name, array in values.items():
        _set(state[name], array)
    originals = linears.layers | linears.mixtures
    for name, layer in built.items():
        if isinstance(originals[name], QuantLinear | QuantMoE):
            originals[name].become(layer)
            continue
        if name in packed:  # a lazy bias has its memory only now
            layer.hold(packed[name], originals[name].bias)
        linears.replace(name, layer)
    floats = (name for name in packed if isinstance(originals[name], nn.Linear))
    linears.discard(floats, keep=state.values())


def _plain_state(
    model: nn.Layer, linears: Linears, checkpoint: Checkpoint, packed: list[str]
) -> dict[str, paddle.Tensor]:
    """Return the model's state but for what the layers named in `packed` get from their weights."""
    state, layers = dict(model.state_dict()), linears.layers | linears.mixtures
    firsts = {id(layers[name]): name for name in packed}
    biases: dict[int, paddle.Tensor] = {}
    for name, layer in layers.items():
        first = firsts.get(id(layer))
        if first is None:
            if isinstance(layer, QuantLinear | QuantMoE):
                raise ValueError(
                    f"{name} is quantized in model, but is not packed in the checkpoint"
                )
            continue
        if f"{name}.weight" in checkpoint.tensors:
            raise tie_error(name, first)
        keys: Iterable[str]
        if isinstance(layer, QuantMoE):
            keys = [f"{role}.{key}" for role in ROLES for key in KEYS]
        elif isinstance(layer, QuantLinear):
            keys = KEYS
        else:
            keys = ["weight"] if name in linears.layers else layer.state_dict()
        for key in keys:
            state.pop(f"{name}.{key}", None)
        if isinstance(layer, QuantLinear) and (
            layer.has_bias or f"{name}.bias" in checkpoint.tensors
        ):
            state[f"{name}.bias"] = biases.setdefault(id(layer), placeholder(layer.shape[:1]))
    return state


def _packed_weights(checkpoint: Checkpoint, finder: Finder) -> dict[str, PackedWeight]:
    """Return the weight for each linear layer that gets one, under one of the layer's names."""
    packed: dict[str, PackedWeight] = {}
    first_names: dict[int, str] = {}
    for layer, weight, source in fit_packed(checkpoint, checkpoint.shards, finder):
        linear, entry = finder.linears.layers[layer], checkpoint[source].entry
        if isinstance(linear, nn.Linear) and (reason := obstacle(linear)):
            raise ValueError(f"{layer} {reason}, so it cannot take the packed {source}")
        check_shape(f"{layer}.weight", weight.shape[::-1], finder.linears.shape(layer)[::-1])
        if entry.order not in (None, KV_GROUPS) and (finder.linears.kv_groups(layer) or 1) > 1:
            raise ValueError(f"{source} is fused in {entry.order}, but {layer} by KV group")
        if id(linear) not in first_names:
            tuning = {k: v for k, v in (entry.options or {}).items() if k in DEFAULTS}
            first_names[id(linear)] = layer
            packed[layer] = weight.with_entry(method=entry.method, options=tuning)
        elif not _same(packed[first_names[id(linear)]], weight):
            raise tie_error(first_names[id(linear)], layer)
    return packed


def _same(a: PackedWeight, b: PackedWeight) -> bool:
    return a.format == b.format and all(
        to_numpy(tensor).tobytes() == to_numpy(b.tensors[key]).tobytes()
        for key, tensor in a.tensors.items()
    )


def _set(target: paddle.Tensor, array: np.ndarray) -> None:
    is_lazy = not target._is_initialized()
    cast = array.astype(dtype_name(target.dtype), order="C")
    target.set_value(to_paddle(cast, None if is_lazy else target.place))
    if is_lazy:  # or a later `initialize()` would draw it at random after all
        target._init_func = lambda *_: None
