"""Streaming the inputs of a model's layers to a folder, for the converter to calibrate on."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle import nn

from .. import formats
from ..formats.tiling import TILE
from ..layers.linear import QuantLinear
from ..layers.moe import QuantMoE
from ..layers.packed import PackedLayer
from ..operators.arguments import integer
from ..operators.tensors import to_numpy
from ..storage.names import some
from ..storage.samples import Origin, Writer
from ..storage.selection import Selection
from .linears import check_eager, check_whole
from .moe import options_of

_PROBE_ROWS = 8


@contextmanager
def record(
    model: nn.Layer,
    folder: str | os.PathLike[str],
    *,
    tokens: int = 131072,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
) -> Iterator[None]:
    """Inside this block, write the inputs of each `QuantMoE`, `QuantLinear` and `nn.Linear`.

    Args:
        model: any eager model. What it computes does not change.
        folder: a new or empty folder, to give to `paddle-qgemm convert --calibration`.
        tokens: how many rows each layer records before it stops.
        include, exclude: patterns that choose layers, as in `paddle-qgemm convert`.
    """
    if integer("tokens", tokens) < 1:
        raise ValueError(f"tokens must be at least 1; got {tokens}")
    # A selection wants a format, but only its choice of layers is used.
    layers = _choose_layers(model, Selection(formats.NAMES[0], include, exclude))
    writer = Writer(Path(folder))
    counts: Counter[str] = Counter()

    def on_call(name: str, layer: nn.Layer, args: tuple, kwargs: dict, output: Any) -> None:
        room = tokens - counts[name]
        if not room or 0 in output.shape:
            return
        if not counts[name]:
            writer.introduce(name, _origin(layer))
        rows = _rows_of(layer, *args, **kwargs)
        writer.add(name, {key: array[:room] for key, array in rows.items()})
        counts[name] += min(room, len(rows["x"]))

    with ExitStack() as cleanup:
        cleanup.callback(writer.flush)
        for name, layer in layers.items():
            # After the call, when the layer has checked its arguments.
            hook = layer.register_forward_post_hook(partial(on_call, name), with_kwargs=True)
            cleanup.callback(hook.remove)
        yield
    if idle := layers.keys() - counts.keys():
        warnings.warn(f"never called, and so not recorded: {some(idle)}", stacklevel=3)


def _choose_layers(model: nn.Layer, selection: Selection) -> dict[str, nn.Layer]:
    check_eager(model)
    check_whole(model)
    kinds = QuantMoE | QuantLinear | nn.Linear
    layers = {name: layer for name, layer in model.named_sublayers() if isinstance(layer, kinds)}
    # Patterns see a mixture as the converter's do, whatever the model calls it.
    weights = {
        name: f"{name}.experts.gate_up_proj.weight" if isinstance(layer, QuantMoE) else name
        for name, layer in layers.items()
    }
    selection.check(list(weights.values()))
    if chosen := {n: layer for n, layer in layers.items() if selection.format_of(weights[n])}:
        return chosen
    raise ValueError("model contains no QuantMoE, QuantLinear or nn.Linear that is chosen")


def _rows_of(layer: nn.Layer, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
    if isinstance(layer, QuantMoE):
        return _routed_rows(layer, *args, **kwargs)
    x = to_numpy((*args, *kwargs.values())[0])
    return {"x": x.reshape(-1, x.shape[-1]).astype(ml_dtypes.bfloat16)}


def _routed_rows(
    layer: QuantMoE, x: Any, topk_ids: Any, topk_weights: Any, x_scale: Any = None, **_: Any
) -> dict[str, np.ndarray]:
    experts, _inner, hidden = layer.gate_up._shape
    rows = to_numpy(x).reshape(-1, x.shape[-1])[:, :hidden]
    if x_scale is not None:
        scales = to_numpy(x_scale.contiguous()).reshape(len(rows), -1)
        rows = rows.astype(np.float32) * (
            scales if scales.shape[1] == 1 else scales.repeat(TILE, axis=1)[:, :hidden]
        )
    ids = to_numpy(topk_ids).reshape(len(rows), -1) - options_of(layer)["first_expert"]
    is_held = (ids >= 0) & (ids < experts)
    weights = to_numpy(topk_weights).reshape(ids.shape).astype(np.float32)
    return {
        "x": rows.astype(ml_dtypes.bfloat16),
        "ids": np.where(is_held, ids, -1).astype(np.int32),
        "weights": np.where(is_held, weights, np.float32(0)),
    }


def _origin(layer: nn.Layer) -> Origin:
    if isinstance(layer, QuantMoE):
        options, gate_up = options_of(layer), layer.gate_up
        return Origin(gate_up._shape, _probe(gate_up), options["activation"], options.get("limit"))
    if isinstance(layer, QuantLinear):
        return Origin(layer._shape, _probe(layer))
    probe = to_numpy(layer.weight[:, :_PROBE_ROWS].astype("float32").contiguous()).T
    return Origin(tuple(layer.weight.shape[::-1]), probe)


def _probe(layer: PackedLayer) -> np.ndarray:
    """Only the first band of the first expert leaves the device."""
    format, (*experts, n, k) = formats.get(layer._format), layer._shape
    band, arrays = (min(n, TILE), k), {}
    for key, spec in format.layout(band).items():
        tensor: paddle.Tensor = layer._buffers[key]
        arrays[key] = to_numpy((tensor[0] if experts else tensor)[: spec.shape[0]].contiguous())
    arrays["data"] = arrays["data"].view(format.layout(band)["data"].dtypes[0])
    return format.dequantize(*format.unpack(arrays, band))[:_PROBE_ROWS]
