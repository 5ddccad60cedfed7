"""What a recording keeps of a layer and of its calls, as if no rank had cut it."""

from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle import nn

from .. import formats
from ..formats import QuantizedWeight
from ..formats.tiling import TILE
from ..layers.linear import QuantLinear
from ..layers.moe import QuantMoE
from ..layers.packed import PackedLayer
from ..layers.parallel import ParallelQuantMoE, RowParallelQuantLinear, shard_of
from ..layers.shards import from_every_rank
from ..operators.arguments import contiguous
from ..operators.tensors import to_numpy
from ..storage.samples import PROBE_ROWS, Origin

RecordedRows = dict[str, np.ndarray]  # "x" and, for a mixture, "ids" and "weights"


def is_gathered(layer: nn.Layer) -> bool:
    """Whether each rank has only some input channels, so that all take part in recording it."""
    return isinstance(layer, RowParallelQuantLinear) and layer.is_partial


def rows_of(layer: nn.Layer, *args: Any, **kwargs: Any) -> RecordedRows:
    """The arguments are those of a call."""
    if isinstance(layer, QuantMoE):
        return _rows_of_mixture(layer, *args, **kwargs)
    x = to_numpy((*args, *kwargs.values())[0])
    return {"x": _all_channels(layer, x.reshape(-1, x.shape[-1]).astype(ml_dtypes.bfloat16))}


def _rows_of_mixture(
    layer: QuantMoE, x: Any, topk_ids: Any, topk_weights: Any, x_scale: Any = None, **_: Any
) -> RecordedRows:
    first = layer.first_expert or 0
    experts = range(first, first + _whole_shape(layer)[0])
    return routed_rows(_tokens(layer, x, x_scale), topk_ids, topk_weights, experts)


def routed_rows(x: np.ndarray, topk_ids: Any, topk_weights: Any, experts: range) -> RecordedRows:
    ids = to_numpy(topk_ids).reshape(-1, topk_ids.shape[-1]) - experts.start
    is_held = (ids >= 0) & (ids < len(experts))
    weights = to_numpy(topk_weights).reshape(ids.shape).astype(np.float32)
    return {
        "x": x.astype(ml_dtypes.bfloat16),
        "ids": np.where(is_held, ids, -1).astype(np.int32),
        "weights": np.where(is_held, weights, np.float32(0)),
    }


def masked_rows(
    layer: QuantMoE, x: Any, counts: Any, x_scale: Any = None, **_: Any
) -> RecordedRows:
    """Each row is a token that chose one expert. The routing weights are unknown, so all are 1."""
    if isinstance(layer, ParallelQuantMoE) and layer.cuts_experts:
        raise ValueError(
            "`masked` cannot be recorded, since each rank sees only the rows of its own experts; "
            "call the layer with its routing while you record"
        )
    capacity = x.shape[1]
    # The experts take turns, so that the end of the budget, and the rows held out, favour none.
    places, ids = np.nonzero(np.arange(capacity)[:, None] < to_numpy(counts))
    rows = _tokens(layer, x, x_scale, ids * capacity + places)
    return {
        "x": rows.astype(ml_dtypes.bfloat16),
        "ids": ids[:, None].astype(np.int32),
        "weights": np.ones((len(ids), 1), np.float32),
    }


def _tokens(layer: QuantMoE, x: Any, x_scale: Any, used: Any = slice(None)) -> np.ndarray:
    hidden = layer.gate_up.shape[-1]
    rows = to_numpy(x).reshape(-1, x.shape[-1])[:, :hidden]
    if x_scale is None:
        return rows[used]
    scales = to_numpy(x_scale).reshape(len(rows), -1)[used]
    scales = scales if scales.shape[1] == 1 else scales.repeat(TILE, axis=1)[:, :hidden]
    return rows[used].astype(np.float32) * scales


def origin_of(layer: nn.Layer) -> Origin:
    if isinstance(layer, QuantMoE):
        formula, probe = layer.formula, _probe(layer.gate_up)
        return Origin(_whole_shape(layer), probe, formula.activation, formula.limit)
    if isinstance(layer, QuantLinear):
        shard = shard_of(layer)
        shape = shard.full_shape if shard else layer.shape
        return Origin(shape, _all_channels(layer, _probe(layer)))
    probe = to_numpy(contiguous("weight", layer.weight[:, :PROBE_ROWS].astype("float32"))).T
    return Origin(tuple(layer.weight.shape[::-1]), probe)


def _whole_shape(layer: QuantMoE) -> tuple[int, ...]:
    shard = shard_of(layer)
    return shard.matching_gate_up().full_shape if shard else layer.gate_up.shape


def _all_channels(layer: nn.Layer, rows: np.ndarray) -> np.ndarray:
    if not is_gathered(layer):
        return rows
    columns = layer.shard.columns
    parts = from_every_rank((columns.start, rows[:, : len(columns)]), layer.group)
    return np.hstack([part for _, part in sorted(parts, key=lambda pair: pair[0])])


def _probe(layer: PackedLayer) -> np.ndarray:
    """Only the first band of the first expert leaves the device."""
    format, (*experts, n, k) = formats.get(layer.format), layer.shape
    band, arrays = (min(n, TILE), k), {}
    for key, spec in format.layout(band).items():
        tensor: paddle.Tensor = getattr(layer, key)
        arrays[key] = to_numpy((tensor[0] if experts else tensor)[: spec.shape[0]].contiguous())
    arrays["data"] = arrays["data"].view(format.layout(band)["data"].dtypes[0])
    return QuantizedWeight.unpack(format, arrays, band).dequantize()[:PROBE_ROWS]
