"""Saving a quantized model in the converter's format, and loading such a checkpoint into one."""

import os
import warnings
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

from ..formats.checks import FLOAT_DTYPES
from ..layers.linear import QuantLinear
from ..layers.moe import QuantMoE
from ..layers.packed import PackedLayer
from ..layers.parallel import ColumnParallelQuantLinear, ParallelQuantMoE, RowParallelQuantLinear
from ..operators.tensors import dtype_name, to_numpy, to_paddle
from ..operators.weight import PackedWeight
from ..storage.manifest import read_manifest
from .checkpoint import Checkpoint, load, save
from .linears import Linears, check_model, obstacle
from .unfusing import Finder, pieces_of


def save_model(model: nn.Layer, path: str | os.PathLike[str], *, force: bool = False) -> None:
    """Write a model's packed weights and all its other state to the folder `path`.

    A tied weight is written once. `force` replaces the weights of an existing folder.
    """
    check_model(model)
    weights: dict[str, PackedWeight | paddle.Tensor] = {}
    written = set()
    experts: dict[PackedLayer, str] = {}
    for name, layer in model.named_sublayers():
        if isinstance(layer, ColumnParallelQuantLinear | RowParallelQuantLinear | ParallelQuantMoE):
            raise ValueError(f"model must be whole, but {name} holds one rank's shard")
        if isinstance(layer, QuantMoE):
            experts |= {layer.gate_up: f"{name}.gate_up_proj", layer.down: f"{name}.down_proj"}
        if isinstance(layer, PackedLayer):
            weights[f"{experts.get(layer, name)}.weight"] = layer.weight
            written |= {id(layer.data), id(layer.scale), id(layer.meta)}
    if not weights:
        raise ValueError("model has no quantized layer; call quantize_model first")
    for name, tensor in model.state_dict().items():
        if id(tensor) not in written:
            weights[name] = tensor
            written.add(id(tensor))
    save(weights, path, force=force)


def load_model(model: nn.Layer, path: str | os.PathLike[str]) -> None:
    """Load what `save_model` or `paddle-qgemm convert` wrote into an unquantized model, in place.

    Each `nn.Linear` whose weight is packed becomes a `QuantLinear` on the current device, and the
    rest of the model's state is set. If the two do not fit, the model is left as it was.
    """
    linears = Linears(model)
    if any(isinstance(layer, PackedLayer) for layer in model.sublayers()):
        raise ValueError("model is quantized already; load into one that is built afresh")
    if (ranks := read_manifest(Path(path)).ranks) > 1:
        raise ValueError(f"{path} is cut for {ranks} ranks; load each rank's part with load()")
    checkpoint = load(path)
    packed = _packed_weights(linears, checkpoint)
    replaced = {id(linears.layers[name]) for name in packed}
    unused = {f"{name}.weight" for name, layer in linears.layers.items() if id(layer) in replaced}
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in unused}
    sources = _sources(state, linears, checkpoint)
    if extra := checkpoint.tensors.keys() - state.keys():
        warnings.warn(f"model has no place for {_some(extra)} of the checkpoint", stacklevel=2)

    for name, array in sources.items():
        target = state[name]
        cast = array.astype(dtype_name(target.dtype), order="C")
        target.set_value(to_paddle(cast, target.place))
    for name, weight in packed.items():
        linears.replace(name, QuantLinear(weight, linears.layers[name].bias))


def _packed_weights(linears: Linears, checkpoint: Checkpoint) -> dict[str, PackedWeight]:
    finder = Finder(linears.layers)
    packed = {}
    for name, weight in checkpoint.items():
        for layer, piece in pieces_of(name, weight, checkpoint.shards[name], finder):
            linear = linears.layers[layer]
            if reason := obstacle(linear):
                raise ValueError(f"{layer} {reason}, so it cannot take the packed {name}")
            _check_shape(f"{layer}.weight", piece.shape[::-1], linear.weight)
            packed[layer] = piece
    return packed


def _sources(
    state: dict[str, paddle.Tensor], linears: Linears, checkpoint: Checkpoint
) -> dict[str, np.ndarray]:
    """Return the value for each tensor of the model. One name of a tied weight is enough."""
    to_turn = {f"{name}.weight" for name in linears.layers} if checkpoint.layout == "nk" else ()
    sources = {}
    for name in (name for name in state if name in checkpoint.tensors):
        array = to_numpy(checkpoint.tensors[name])
        if state[name].is_floating_point() and array.dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"{name} is {array.dtype} in the checkpoint, and would be cast with no scale; "
                "convert the source again without leaving it out"
            )
        sources[name] = array.T if name in to_turn else array
        _check_shape(name, sources[name].shape, state[name])
    found = {id(state[name]) for name in sources}
    if missing := {name for name, tensor in state.items() if id(tensor) not in found}:
        raise ValueError(f"the checkpoint lacks {_some(missing)} of model")
    return sources


def _check_shape(name: str, shape: tuple[int, ...], target: paddle.Tensor) -> None:
    if shape != tuple(target.shape):
        raise ValueError(
            f"{name} is {list(target.shape)} in model, but the checkpoint gives {list(shape)}"
        )


def _some(names: set[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")
