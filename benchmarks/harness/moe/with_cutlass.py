"""vLLM's and MSLK's blocks on CUTLASS's grouped GEMMs, which take rows sorted by expert."""

import functools
from collections.abc import Callable

import torch
import triton
from torch import Tensor

from ..libraries import cutlass_w4a8, mslk, mslk_int4, vllm
from ..weights import BF16, FP8, BandedWeight
from . import glue
from .problem import Forward, Routed
from .steps import F32, combine, empty, sort_slots

VALUES_PER_WARP = 1024

# Takes the sorted rows, their scales if they are FP8, and the experts' counts of them.
CountedGemm = Callable[[Tensor, Tensor | None, Tensor], Tensor]


def gemm_input(
    b: Routed, x: Tensor, tokens: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """In one launch, each row's token, or without `tokens` the SwiGLU of x. FP8 rows get scales."""
    width = b.experts.i if tokens is None else b.experts.h
    out, room = empty(b.slots, width, dtype=dtype), triton.next_power_of_2(width)
    scale = empty(b.slots, dtype=F32) if dtype == FP8 else None
    warps = max(room // VALUES_PER_WARP, 1)
    glue.whole_rows[b.slots,](x, tokens, out, scale, width, room, num_warps=warps)
    return out, scale


def vllm_w4a8(b: Routed) -> Forward:
    experts = b.experts

    def projection(w: BandedWeight) -> Callable[..., Tensor]:
        (e, n, k), (words, word_strides, tables, channel_scale) = w.shape, cutlass_w4a8(w)
        table_strides = torch.tensor([[n, 0]] * e)
        strides = torch.full([e], k), word_strides, torch.full([e], n), table_strides

        def gemm(q: Tensor, scale: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
            out, scales = empty(b.slots, n), (scale, channel_scale, tables)
            vllm().cutlass_w4a8_moe_mm(out, q, words, *scales, 128, starts, sizes, *strides, None)
            return out

        return gemm

    gate_up, down = projection(experts.gate_up), projection(experts.down)

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        offsets, first, second, tokens, rows = sort_slots(b, ids)
        offsets = offsets.to(torch.int64)
        # The weights are this GEMM's first operand, so it needs the sizes in another order.
        vllm().get_cutlass_moe_mm_problem_sizes_from_expert_offsets(
            offsets, first, second, experts.i, experts.h, True
        )
        y = gate_up(*gemm_input(b, x, tokens, FP8), offsets[:-1], first)
        return combine(b, down(*gemm_input(b, y, None, FP8), offsets[:-1], second), weights, rows)

    return forward


def _mslk(
    b: Routed, projection: Callable[[BandedWeight], CountedGemm], dtype: torch.dtype
) -> Forward:
    gate_up, down = projection(b.experts.gate_up), projection(b.experts.down)

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        offsets, _, _, tokens, rows = sort_slots(b, ids)
        counts = torch.sub(offsets[1:], offsets[:-1], out=empty(b.experts.e, dtype=torch.int64))
        y = gate_up(*gemm_input(b, x, tokens, dtype), counts)
        return combine(b, down(*gemm_input(b, y, None, dtype), counts), weights, rows)

    return forward


def mslk_fp8(b: Routed) -> Forward:
    def projection(w: BandedWeight) -> CountedGemm:
        gemm, channel_scale = mslk().f8f8bf16_rowwise_grouped_stacked, w.scale[..., 0].contiguous()
        return lambda q, scale, counts: gemm(q, w.values, scale, channel_scale, counts)

    return _mslk(b, projection, FP8)


def mslk_w4a8(b: Routed) -> Forward:
    def projection(w: BandedWeight) -> CountedGemm:
        words, _, tables, channel_scale = cutlass_w4a8(w)
        gemm, weight = mslk().f8i4bf16_shuffled_grouped, words.view(torch.int8)
        return lambda q, scale, counts: gemm(q, weight, scale, channel_scale, tables, counts)

    return _mslk(b, projection, FP8)


@functools.lru_cache(maxsize=2)  # a block's two weights, which its cases share
def _int4_projection(w: BandedWeight) -> CountedGemm:
    weight = mslk_int4(w)
    return lambda x, _, counts: mslk().bf16i4bf16_shuffled_grouped(x, *weight, counts)


def mslk_w4a16(b: Routed) -> Forward:
    """Only for symmetric weights: its grouped GEMM ignores the offsets."""
    return _mslk(b, _int4_projection, BF16)
