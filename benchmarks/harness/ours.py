"""This project's GEMM, through the C header."""

import functools
import math

import torch

from . import c_interface as c
from .cases import FORMATS
from .contender import Call, Contender
from .packing import PACKERS, Weights, sglang_problem_sizes
from .problem import BF16, Problem


@functools.lru_cache(maxsize=1)
def _packed(p: Problem, layout: str) -> Weights:
    return PACKERS[layout](p.w, p.w_scale)


def copy_of_weights(p: Problem, layout: str) -> Weights:
    packed = _packed(p, layout).items()
    return {name: part.clone(memory_format=torch.contiguous_format) for name, part in packed}


def matmul(p: Problem, weights: Weights, grouping: str, batch_invariant: bool = False) -> Call:
    """The "spans" grouping goes with weights in SGLang's layout."""
    layout = "w4a8_sglang" if grouping == "spans" else p.case.format
    a, a_scale, rows = p.a[None], p.a_scale[None], slice(None)
    if grouping == "masked":
        a, a_scale, rows = p.masked(p.a_scale)
    if layout == "block_fp8":
        a_scale = a_scale.mT.contiguous().mT  # column-major, as DeepGEMM is given them
    out = torch.full((a.shape[0] * a.shape[1], p.n), math.nan, dtype=BF16)
    data, scale = weights["data"], weights["scale"]
    args = c.MatmulArgs(
        format=c.FORMATS.index(layout),
        grouping=c.GROUPINGS.index(grouping),
        experts=p.e,
        rows=len(out),
        n=p.n,
        k=p.k,
        a=a.data_ptr(),
        a_pitch=p.k,
        a_scale=c.Scales.of(a_scale),
        a_scale_rows=1,
        w=data.data_ptr(),
        w_pitch=data.shape[-1],
        w_meta=weights["meta"].data_ptr() if "meta" in weights else None,
        w_scale=c.Scales.of(scale) if layout in ("fp8", "block_fp8") else (scale.data_ptr(),),
        w_scale_dtype=c.DTYPES.index(scale.dtype),
        out=out.data_ptr(),
        out_dtype=c.DTYPES.index(BF16),
        batch_invariant=batch_invariant,
    )
    span_sizes = None
    if grouping == "masked":
        args.groups, args.expected_rows = p.counts.data_ptr(), math.ceil(p.m / p.e)
    elif grouping != "dense":
        args.groups = p.offsets.data_ptr()
    if grouping == "spans":
        span_sizes = sglang_problem_sizes(p)
        args.span_sizes, args.a_scale = span_sizes.data_ptr(), c.Scales(a_scale.data_ptr())
    return Call(c.Launch(args, p, a, a_scale, weights, span_sizes, out), lambda _: out[rows])


def kernel_name(call: Call) -> str:
    assert isinstance(call.run, c.Launch) and isinstance(call.run.args, c.MatmulArgs)
    return c.kernel_name(call.run.args)


def ours(p: Problem, batch_invariant: bool = False) -> Call:
    grouping = "offsets" if p.case.experts else "dense"
    return matmul(p, copy_of_weights(p, p.case.format), grouping, batch_invariant)


def ours_batch_invariant(p: Problem) -> Call:
    return ours(p, batch_invariant=True)


def ours_sglang_layout(p: Problem) -> Call:
    return matmul(p, copy_of_weights(p, "w4a8_sglang"), "spans")


OURS = [
    Contender(ours, " ".join(FORMATS), dense=True, moe=True),
    Contender(ours_sglang_layout, "w4a8", moe=True),
]
BATCH_INVARIANT = Contender(ours_batch_invariant, " ".join(FORMATS), dense=True, moe=True)
