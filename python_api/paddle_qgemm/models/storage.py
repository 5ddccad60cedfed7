"""Saving a quantized model in the converter's format, and loading such a checkpoint into one."""

import json
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

from ..layers.linear import QuantLinear
from ..layers.moe import QuantMoE
from ..layers.packed import PackedLayer
from ..layers.parallel import ParallelQuantMoE
from ..operators.tensors import dtype_name, to_numpy, to_paddle
from ..operators.weight import PackedWeight
from ..storage.manifest import read_manifest
from ..storage.names import KV_GROUPS, role_of, some
from ..storage.parts import Entry
from ..storage.shards import Shard
from .checkpoint import Checkpoint, entries, load, methods, write
from .linears import Linears, check_whole, kv_groups, obstacle
from .moe import options_of, take_blocks
from .state import check_shape, plain_values, tie_error
from .unfusing import Finder, fit_packed


def save_model(model: nn.Layer, path: str | os.PathLike[str], *, force: bool = False) -> None:
    """Write a model's packed weights, all its other state and its `config` to the folder `path`.

    A tied weight is written once. `force` replaces the weights of an existing folder.
    """
    check_whole(model)
    weights: dict[str, PackedWeight | paddle.Tensor] = {}
    written = set()
    experts: dict[PackedLayer, str] = {}
    layers = dict(model.named_sublayers(include_self=True))
    options = {m.gate_up: options_of(m) for m in layers.values() if isinstance(m, QuantMoE)}
    for name, layer in model.named_sublayers():
        if isinstance(layer, QuantMoE):
            experts |= {layer.gate_up: f"{name}.gate_up_proj", layer.down: f"{name}.down_proj"}
        if isinstance(layer, PackedLayer):
            weights[f"{experts.get(layer, name)}.weight"] = weight = layer.weight
            written |= {id(layer.data), id(layer.scale), id(layer.meta)}
            if layer in experts and layer.bias is not None:
                weights[f"{experts[layer]}.bias"] = layer.bias
                written.add(id(layer.bias))
            is_grouped = role_of(name) == "qkv" and kv_groups(layers[name.rpartition(".")[0]])
            entries[weight] = Entry(
                weight.format,
                weight.shape,
                Shard.whole(weight.shape),
                method=methods.get(layer),
                order=KV_GROUPS if is_grouped else None,
                options=options.get(layer),
            )
    if not weights:
        raise ValueError("model has no quantized layer; call quantize_model first")
    for name, tensor in model.state_dict().items():
        if id(tensor) not in written:
            weights[name] = tensor
            written.add(id(tensor))
    write(weights, Path(path), force, "kn", _config_files(model))


def _config_files(model: nn.Layer) -> dict[str, bytes]:
    config = getattr(model, "config", None)
    if config is None:
        return {}
    if hasattr(config, "save_pretrained"):
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            return {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    try:
        return {"config.json": json.dumps(dict(config), indent=2).encode()}
    except (TypeError, ValueError):
        warnings.warn("model.config is not saved: it is no dict that JSON can hold", stacklevel=3)
        return {}


def load_model(model: nn.Layer, path: str | os.PathLike[str]) -> None:
    """Load what `save_model` or `paddle-qgemm convert` wrote into an unquantized model, in place.

    Each `nn.Linear` whose weight is packed becomes a `QuantLinear` on the current device, each
    `QuantMoE` or layer of stacked experts the checkpoint's `QuantMoE`, and the rest of the model's
    state is set. If the two do not fit, the model is left as it was. Build the model under
    `paddle.LazyGuard()`, and those layers' float weights are never allocated.
    """
    linears = Linears(model)
    if any(isinstance(layer, QuantLinear | ParallelQuantMoE) for layer in model.sublayers()):
        raise ValueError("model is quantized already; load into one that is built afresh")
    if (ranks := read_manifest(Path(path)).ranks) > 1:
        raise ValueError(f"{path} is cut for {ranks} ranks; load each rank's part with load()")
    checkpoint, finder = load(path), Finder(linears)
    blocks = take_blocks(checkpoint, linears.mixtures)
    packed = _packed_weights(checkpoint, finder)
    replaced = {id(linears.layers[name]): name for name in packed}
    gone = {id(t) for name in blocks for t in linears.mixtures[name].state_dict().values()}
    state = {name: tensor for name, tensor in model.state_dict().items() if id(tensor) not in gone}
    for name, layer in linears.layers.items():
        if id(layer) in replaced:
            state.pop(f"{name}.weight", None)
            if f"{name}.weight" in checkpoint.tensors:
                raise tie_error(name, replaced[id(layer)])
    values, extra = plain_values(state, checkpoint, finder)
    if extra:
        warnings.warn(f"model has no place for {some(extra)} of the checkpoint", stacklevel=2)

    for name, array in values.items():
        _set(state[name], array)
    for name, (weight, method) in packed.items():
        linears.replace(name, QuantLinear(weight, linears.layers[name].bias), method)
    for name, block in blocks.items():
        linears.replace(name, block)
    linears.discard(packed, keep=state.values())


def _packed_weights(
    checkpoint: Checkpoint, finder: Finder
) -> dict[str, tuple[PackedWeight, str | None]]:
    """Return the weight and its method for each layer to replace, under one of its names."""
    packed: dict[str, tuple[PackedWeight, str | None]] = {}
    first_names: dict[int, str] = {}
    for layer, weight, source in fit_packed(checkpoint, checkpoint.shards, finder):
        linear, entry = finder.linears.layers[layer], entries[checkpoint[source]]
        if reason := obstacle(linear):
            raise ValueError(f"{layer} {reason}, so it cannot take the packed {source}")
        check_shape(f"{layer}.weight", weight.shape[::-1], linear.weight)
        if entry.order not in (None, KV_GROUPS) and (finder.linears.kv_groups(layer) or 1) > 1:
            raise ValueError(f"{source} is fused in {entry.order}, but {layer} by KV group")
        if id(linear) not in first_names:
            first_names[id(linear)], packed[layer] = layer, (weight, entry.method)
        elif not _same(packed[first_names[id(linear)]][0], weight):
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
