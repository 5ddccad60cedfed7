"""Loading a folder of packed weights into a model."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

from ..layers.linear import DEFAULTS, QuantLinear
from ..layers.moe import QuantMoE
from ..layers.packed import BIAS_DTYPES, placeholder
from ..layers.state import KEYS
from ..operators.tensors import dtype_name, to_numpy, to_paddle
from ..operators.weight import PackedWeight
from ..storage.formula import ROLES
from ..storage.manifest import read_manifest
from ..storage.names import KV_GROUPS, some
from .checkpoint import Checkpoint, load
from .linears import Linears, obstacle, whole_model
from .moe import take_blocks, tuning_of
from .state import check_shape, plain_values, tie_error
from .unfusing import Finder, fit_packed

# A source's fixed scales for activations. Our layers find their own on each call, and a model that
# has no place for those of the KV cache does not quantize it.
_STATIC_SCALES = ("input_scale", "input_global_scale", "activation_scale", "k_scale", "v_scale")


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
    model = whole_model(model)
    linears = Linears(model, quantized=True)
    if (ranks := read_manifest(Path(path)).ranks) > 1:
        raise ValueError(f"{path} is cut for {ranks} ranks; load each rank's part with load()")
    checkpoint, finder = load(path, exclude=exclude), Finder(linears)
    if shards := [name for name, weight in checkpoint.items() if not weight.shard.is_whole()]:
        raise ValueError(f"{min(shards)} is one rank's shard; load it with load()")
    layers: dict[str, nn.Layer] = {**take_blocks(checkpoint, linears.mixtures)}
    packed = _packed_weights(checkpoint, finder)
    state = _plain_state(model, linears, checkpoint, [*packed, *layers])
    values, extra = plain_values(state, checkpoint, finder)
    if extra := {name for name in extra if name.rpartition(".")[2] not in _STATIC_SCALES}:
        raise ValueError(
            f"model has no place for {some(extra)} of the checkpoint; if it is meant to do "
            "without, pass exclude="
        )

    # Nothing fails from here on.
    for name, array in values.items():
        _set(state[name], array)
    originals = linears.layers | linears.mixtures
    for name, weight in packed.items():
        options = (weight.entry.options or {}) | tuning_of(originals[name])
        layers[name] = QuantLinear(weight, _bias_of(name, originals[name], state), **options)
    for name, layer in layers.items():
        if _is_quantized(originals[name]):
            originals[name].become(layer)
        else:
            linears.replace(name, layer)
    linears.discard((n for n in packed if not _is_quantized(originals[n])), keep=state.values())


def _is_quantized(layer: nn.Layer) -> bool:
    return isinstance(layer, QuantLinear | QuantMoE)


def _bias_of(name: str, linear: nn.Layer, state: dict[str, paddle.Tensor]) -> paddle.Tensor | None:
    return state.get(f"{name}.bias") if _is_quantized(linear) else linear.bias


def _plain_state(
    model: nn.Layer, linears: Linears, checkpoint: Checkpoint, packed: list[str]
) -> dict[str, paddle.Tensor]:
    """Return the model's state but for what the layers named in `packed` get from their weights.

    A `QuantLinear` gets a new bias of the stored dtype, since other layers may share its old one.
    """
    state, layers = dict(model.state_dict()), linears.layers | linears.mixtures
    firsts = {id(layers[name]): name for name in packed}
    biases: dict[int, paddle.Tensor] = {}
    for name, layer in layers.items():
        first = firsts.get(id(layer))
        if first is None:
            if _is_quantized(layer):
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
        stored = checkpoint.tensors.get(f"{name}.bias")
        if isinstance(layer, QuantLinear) and (layer.has_bias or stored is not None):
            dtype = "" if stored is None else dtype_name(stored.dtype)
            bias = placeholder(layer.shape[:1], dtype if dtype in BIAS_DTYPES else "float32")
            state[f"{name}.bias"] = biases.setdefault(id(layer), bias)
    return state


def _packed_weights(checkpoint: Checkpoint, finder: Finder) -> dict[str, PackedWeight]:
    """Return the weight for each linear layer that gets one, under one of the layer's names."""
    packed: dict[str, PackedWeight] = {}
    first_names: dict[int, str] = {}
    for layer, weight, source in fit_packed(checkpoint, finder):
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
