"""The other libraries' GEMMs, each called in the fastest way that it offers.

Each function makes its own copy of the weights.
"""

import functools
from collections.abc import Callable
from statistics import median_high

import torch
from torch import Tensor

from ..cases import FP8_WEIGHTS, WEIGHT_ONLY, GemmCase
from ..contender import Call
from ..libraries import (
    MACHETE_FORMATS,
    humming_layer,
    humming_options,
    load_deep_gemm,
    machete_layer,
    sgl,
    sglang_w4a8,
)
from ..timing import capture, replay_us
from ..weights import BF16, FP8
from .problem import GemmProblem

Peer = Callable[[GemmProblem], Call]


def block_scales(p: GemmProblem) -> tuple[Tensor, Tensor]:
    """The block scales of a and w; all ones where a block-scaled peer stands in for another."""
    if p.format == "block_fp8":
        return p.a_scale, p.w.scale
    return torch.ones(p.m, p.k // 128), torch.ones(p.e, p.n // 128, p.k // 128)


def with_row_scales(p: GemmProblem, out: Tensor) -> Tensor:
    """For peers timed without the per-token and per-channel scales."""
    if p.format == "block_fp8":
        return out
    return out * p.a_scale * p.w.scale[p.expert_of_row, :, 0]


def torch_by_row(p: GemmProblem, fast: bool) -> Call:
    w, scale = p.w.values[0].clone().T, p.w.scale[0].T.contiguous()
    return Call(
        lambda: torch._scaled_mm(p.a, w, p.a_scale, scale, out_dtype=BF16, use_fast_accum=fast)
    )


def torch_fast(p: GemmProblem) -> Call:
    return torch_by_row(p, True)


def torch_promoted(p: GemmProblem) -> Call:
    return torch_by_row(p, False)


def cublaslt_per_tensor(p: GemmProblem) -> Call:
    w, one = p.w.values[0].clone().T, torch.ones(())
    return Call(
        lambda: torch._scaled_mm(p.a, w, one, one, out_dtype=BF16, use_fast_accum=True),
        lambda out: with_row_scales(p, out),
    )


def sglang(p: GemmProblem) -> Call:
    w = p.w.values[0].clone().T
    return Call(lambda: sgl().fp8_scaled_mm(p.a, w, p.a_scale, p.w.scale[0], BF16, None))


CUSPARSELT_PLANS: dict[GemmCase, dict[str, int]] = {}


def cusparselt_plan(w: Tensor, a: Tensor) -> dict[str, int]:
    """Its own search is noisy, so search several times and time each answer."""
    search, timed = torch._C._cusparselt.mm_search, []
    for found in {search(w, a, None, None, BF16, False)[:3] for _ in range(5)}:
        plan = dict(zip(("alg_id", "split_k", "split_k_mode"), found, strict=True))
        run = functools.partial(torch._cslt_sparse_mm, w, a, out_dtype=BF16, **plan)
        graph = capture([run] * 4)
        timed.append((min(replay_us(graph) for _ in range(3)), plan))
    return min(timed, key=lambda entry: entry[0])[1]


def cusparselt(p: GemmProblem) -> Call:
    """It has no grouped GEMM: one call per expert, with the counts known on the host."""
    calls, sizes = [], []
    for span, w in zip(p.spans, p.w.values, strict=True):
        if rows := span.stop - span.start:
            a = torch.nn.functional.pad(p.a[span].view(torch.uint8), (0, 0, 0, -rows % 16))
            calls.append((torch._cslt_compress(w), a.view(FP8).T))
            sizes.append(rows)
    if p.case not in CUSPARSELT_PLANS:
        CUSPARSELT_PLANS[p.case] = cusparselt_plan(*calls[sizes.index(median_high(sizes))])
    plan = CUSPARSELT_PLANS[p.case]
    return Call(
        lambda: [torch._cslt_sparse_mm(w, a, out_dtype=BF16, **plan) for w, a in calls],
        lambda outs: with_row_scales(
            p, torch.cat([out.T[:rows] for out, rows in zip(outs, sizes, strict=True)])
        ),
    )


def torch_grouped(p: GemmProblem) -> Call:
    w, ends = p.w.values.clone().transpose(1, 2), p.offsets[1:].clone()
    a_scale, w_scale = p.a_scale[:, 0].contiguous(), p.w.scale[..., 0].contiguous()
    return Call(
        lambda: torch._scaled_grouped_mm(
            p.a, w, a_scale, w_scale, ends, out_dtype=BF16, use_fast_accum=True
        )
    )


def deepgemm(p: GemmProblem) -> Call:
    deep_gemm = load_deep_gemm()
    lhs = p.a, deep_gemm.get_mn_major_tma_aligned_tensor(p.a_scale)
    rhs, out = (p.w.values[0].clone(), p.w.scale[0]), torch.empty(p.m, p.n, dtype=BF16)
    return Call(lambda: deep_gemm.fp8_gemm_nt(lhs, rhs, out, compiled_dims="nk"), lambda _: out)


def deepgemm_contiguous(p: GemmProblem) -> Call:
    deep_gemm, (a_scale, w_scale) = load_deep_gemm(), block_scales(p)
    sizes = (p.counts + 127) // 128 * 128
    a, a_scale, index = p.placed(sizes.cumsum(0) - sizes, int(sizes.sum()), a_scale)
    groups = torch.full((len(a),), -1, dtype=torch.int32)
    groups[index] = p.expert_of_row.int()
    lhs, rhs = (
        (a, deep_gemm.get_mn_major_tma_aligned_tensor(a_scale)),
        (p.w.values.clone(), w_scale),
    )
    out = torch.empty(len(a), p.n, dtype=BF16)
    return Call(
        lambda: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, groups),
        lambda _: with_row_scales(p, out[index]),
    )


def deepgemm_masked(p: GemmProblem) -> Call:
    deep_gemm, (a_scale, w_scale) = load_deep_gemm(), block_scales(p)
    a, a_scale, index = p.masked(a_scale)
    lhs, rhs = (
        (a, deep_gemm.get_mn_major_tma_aligned_tensor(a_scale)),
        (p.w.values.clone(), w_scale),
    )
    out = torch.empty(*a.shape[:2], p.n, dtype=BF16)
    return Call(
        lambda: deep_gemm.fp8_m_grouped_gemm_nt_masked(lhs, rhs, out, p.counts, p.case.rows),
        lambda _: with_row_scales(p, out.view(-1, p.n)[index]),
    )


def sglang_int4(p: GemmProblem) -> Call:
    weights, sizes = sglang_w4a8(p.w), p.sglang_sizes()
    w, scale = weights["data"], weights["scale"]
    ks, ns = torch.full((p.e, 3), p.k), torch.full((p.e, 3), p.n)
    out, a_scale, starts = torch.empty(p.m, p.n, dtype=BF16), p.a_scale[0].clone(), p.offsets[:-1]
    return Call(
        lambda: sgl().cutlass_w4a8_moe_mm(
            out, p.a, w, a_scale, scale, starts, sizes, ks, ks, ns, ns, 128, 8
        ),
        lambda _: out,
    )


def humming(p: GemmProblem) -> Call:
    layer = humming_layer(p.w, p.case.experts)
    options = humming_options(layer, p.m, "grouped_contiguous" if p.case.experts else "dense")
    if p.case.experts:
        options["expert_layout"] = p.offsets.long()
    if p.format not in WEIGHT_ONLY:
        options["input_scale"] = p.a_scale
    return Call(functools.partial(layer, p.a, **options))


def machete(p: GemmProblem) -> Call:
    return Call(functools.partial(machete_layer(p.w), p.a))


COMPILING = deepgemm, deepgemm_contiguous, deepgemm_masked, humming


def peers_in(case: GemmCase) -> list[Peer]:
    """Dense FP8 kernels compete in sparse_fp8 too, since a user would otherwise run those."""
    by_channel = "sparse_fp8", "fp8"
    dense: dict[Peer, tuple[str, ...]] = {
        torch_fast: by_channel,
        torch_promoted: ("fp8",),
        cublaslt_per_tensor: by_channel,
        sglang: by_channel,
        cusparselt: ("sparse_fp8",),
        deepgemm: ("block_fp8",),
        machete: tuple(format for format in MACHETE_FORMATS if format in WEIGHT_ONLY),
    }
    grouped: dict[Peer, tuple[str, ...]] = {
        cusparselt: ("sparse_fp8",),
        torch_grouped: by_channel,
        deepgemm_contiguous: FP8_WEIGHTS,
        deepgemm_masked: FP8_WEIGHTS,
        sglang_int4: ("w4a8",),
    }
    entrants = (grouped if case.experts else dense).items()
    return [*(peer for peer, formats in entrants if case.format in formats), humming]
