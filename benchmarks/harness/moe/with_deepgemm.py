"""DeepGEMM's blocks: its grouped GEMMs between fused Triton kernels, and its one-kernel blocks."""

import types
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..libraries import e8m0_codes, load_deep_gemm, vllm_deep_gemm
from ..weights import FP8, nibbles
from . import glue
from .problem import Experts, Forward, Masked, Routed
from .steps import F32, I32, align, combine, empty

ROW_PROGRAMS = 64  # the most that share an expert's rows in the masked activation
EXPERTS_AT_ONCE = 8  # laying out MXFP4 takes many times the weights' memory

ONE_RANK = types.SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)


def programs_along(width: int) -> int:
    return -(-width // 1024)


def deepgemm_contiguous(b: Routed) -> Forward:
    """Its buffers are no larger than these calls need."""
    experts, room = b.experts, int(((b.counts + 127) // 128).sum(1).max()) * 128

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        order, index, rows = align(b, ids, 128), empty(room, dtype=I32), empty(b.slots, dtype=I32)
        for w, top_k in ((experts.gate_up, experts.top_k), (experts.down, 0)):
            n, k = w.values.shape[1:]
            q, scale = empty(room, k, dtype=FP8), empty(k // 128, room, dtype=F32)
            glue.sorted_rows[room, programs_along(k)](
                x, *order, q, scale, index, rows, b.slots, room, top_k, k, num_warps=1
            )
            x = empty(room, n)
            load_deep_gemm().m_grouped_fp8_gemm_nt_contiguous(
                (q, scale.T), (w.values, w.block_scale), x, index
            )
        return combine(b, x, weights, rows)

    return forward


def _one_kernel(b: Routed, kernel: Any, layers: Any, inbox: Any) -> Forward:
    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        inputs, out = (inbox.x, inbox.x_sf, inbox.topk_idx, inbox.topk_weights), empty(*x.shape)
        glue.tokens[b.tokens, programs_along(b.experts.h)](
            x, ids, weights, *inputs, b.experts.top_k, b.experts.h, num_warps=1
        )
        kernel(out, *layers, inbox)
        return out

    return forward


def deepgemm_mega(b: Routed) -> Forward:
    """It runs on one rank, where symmetric memory is ordinary memory."""
    deep_gemm, experts = load_deep_gemm(), b.experts

    def handle(buffer: Tensor, group: Any) -> Any:
        return types.SimpleNamespace(buffer_ptrs=[buffer.data_ptr()])

    symmetric_memory = "torch.distributed._symmetric_memory"
    with mock.patch.multiple(symmetric_memory, empty=torch.empty, rendezvous=handle):
        inbox = deep_gemm.get_symm_buffer_for_mega_moe(
            ONE_RANK, experts.e, b.tokens, experts.top_k, experts.h, experts.i
        )
    layers = deep_gemm.transform_weights_for_mega_moe_sm90(
        *((w.values, w.block_scale) for w in (experts.gate_up, experts.down))
    )
    return _one_kernel(b, deep_gemm.fp8_mega_moe, layers, inbox)


def _vllm_mega_layers(experts: Experts) -> list[tuple[Tensor, Tensor]]:
    transform = vllm_deep_gemm().transform_weights_for_mega_moe
    both = experts.gate_up, experts.down
    if experts.format != "mxfp4":
        return list(transform(*((w.values, w.block_scale) for w in both)))
    packed = [(nibbles(w.values).view(torch.int8), e8m0_codes(w).view(I32)) for w in both]
    spans = (slice(e, e + EXPERTS_AT_ONCE) for e in range(0, experts.e, EXPERTS_AT_ONCE))
    parts = [transform(*((values[at], scale[at]) for values, scale in packed)) for at in spans]
    layers = []
    for pieces in zip(*parts, strict=True):
        values, scale = map(torch.cat, zip(*pieces, strict=True))
        layers.append((values, scale.mT.contiguous().mT))
    return layers


def vllm_mega(b: Routed) -> Forward:
    """The one-kernel block of vLLM's fork, which takes MXFP4 weights too."""
    deep_gemm, experts = vllm_deep_gemm(), b.experts
    sizes = experts.e, b.tokens, experts.top_k, experts.h, experts.i
    mma_type = "fp8xfp4" if experts.format == "mxfp4" else "fp8xfp8"
    inbox = deep_gemm.get_symm_buffer_for_mega_moe(ONE_RANK, *sizes, mma_type=mma_type)
    return _one_kernel(b, deep_gemm.fp8_fp4_mega_moe, _vllm_mega_layers(experts), inbox)


def deepgemm_masked(b: Masked) -> Forward:
    gemm, experts = load_deep_gemm().fp8_m_grouped_gemm_nt_masked, b.experts
    e, capacity, inner = experts.e, b.capacity, experts.i
    gate_up, down = ((w.values, w.block_scale) for w in (experts.gate_up, experts.down))
    x_scale = load_deep_gemm().get_mn_major_tma_aligned_tensor(b.block_scales)
    y, out = empty(e, capacity, 2 * inner), empty(e, capacity, experts.h)
    q, scale = empty(e, capacity, inner, dtype=FP8), empty(e, inner // 128, capacity, dtype=F32)
    grid = min(2 * b.mean, ROW_PROGRAMS), programs_along(inner), e

    def forward(x: Tensor, counts: Tensor) -> Tensor:
        gemm((x, x_scale), gate_up, y, counts, b.mean)
        glue.masked_swiglu[grid](y, counts, q, scale, capacity, inner, num_warps=1)
        gemm((q, scale.mT), down, out, counts, b.mean)
        return out

    return forward
