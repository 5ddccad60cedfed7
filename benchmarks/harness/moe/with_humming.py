"""Humming's blocks: one gathers the tokens in its loads, one takes them sorted, and one masked."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from ..libraries import humming_layer, humming_options
from ..weights import BandedWeight
from .problem import Forward, Masked, Routed
from .steps import align, combine, sort_slots

SWIGLU = {
    "activation_type": "binary_split",
    "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b",
}


def projection(
    b: Routed | Masked, w: BandedWeight, gemm_type: str, **activation: str
) -> tuple[Any, Any, int]:
    """The step that makes its input, its GEMM, and the rows of its tile.

    With bfloat16 inputs that step quantizes nothing, and launches nothing if it has nothing to do.
    """
    from humming.forward import may_process_input

    layer = humming_layer(w, b.experts.e)
    options = humming_options(layer, b.slots, gemm_type)

    def prepare(x: Tensor, **layout: Any) -> dict[str, Tensor]:
        q, groups, tokens = may_process_input(layer.humming_config, x, **activation, **layout)
        return {"inputs": q, "input_scale": tokens if groups is None else groups}

    gemm = functools.partial(layer, **options, valid_shape_m=b.slots)
    return prepare, gemm, json.loads(options["tuning_config"])["block_shape"][0]


def humming_indexed(b: Routed) -> Forward:
    prepare, gate_up, size = projection(b, b.experts.gate_up, "indexed")
    activate, down, down_size = projection(b, b.experts.down, "indexed", **SWIGLU)
    names = "sorted_ids", "expert_ids", "num_tokens_padded"

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        order = {
            each: dict(zip(names, align(b, ids, each), strict=True)) for each in {size, down_size}
        }
        y = gate_up(**prepare(x), **order[size], top_k=b.experts.top_k)
        return combine(b, down(**activate(y), **order[down_size], top_k=1), weights)

    return forward


def humming_grouped(b: Routed) -> Forward:
    prepare, gate_up, _ = projection(b, b.experts.gate_up, "grouped_contiguous")
    activate, down, _ = projection(b, b.experts.down, "grouped_contiguous", **SWIGLU)

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        offsets, _, _, _, rows = sort_slots(b, ids)
        offsets = offsets.to(torch.int64)
        inputs = prepare(x, layout="scatter", scatter_idx=rows.view(ids.shape))
        y = gate_up(**inputs, expert_layout=offsets)
        return combine(b, down(**activate(y), expert_layout=offsets), weights, rows)

    return forward


def humming_masked(b: Masked) -> Forward:
    """For the formats whose rows have one scale or none. It is tuned for the rows that count."""
    _, gate_up, _ = projection(b, b.experts.gate_up, "grouped_masked")
    activate, down, _ = projection(b, b.experts.down, "grouped_masked", **SWIGLU)
    x_scale = b.scales.flatten().contiguous().view(-1, 1) if b.is_fp8 else None

    def forward(x: Tensor, counts: Tensor) -> Tensor:
        y = gate_up(inputs=x.flatten(0, 1), input_scale=x_scale, expert_layout=counts)
        inputs = activate(y, layout="grouped_mask", expert_tokens=counts)
        return down(**inputs, expert_layout=counts).view(x.shape)

    return forward
