"""This project's GEMM, through the C header."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from build_support.c_interface import Library, describe, dtype_code, enumerator, structure

from .. import results
from ..cases import WEIGHT_ONLY, WITH_FAST_SUM
from ..contender import Call
from ..launch import Launch, multiprocessors, name_of, our_library, scales, weight_members
from ..libraries import sglang_w4a8
from ..weights import BF16, Packed
from .problem import GemmProblem


def copy_of_weights(p: GemmProblem, grouping: str) -> Packed:
    """The "spans" grouping goes with weights in SGLang's layout."""
    return sglang_w4a8(p.w) if grouping == "spans" else p.w.copy_of_packed()


def matmul(
    p: GemmProblem,
    weights: Packed,
    grouping: str,
    library: Library | None = None,
    row_major_scales: bool = False,
    **options: Any,
) -> Call:
    """`options` are more members of qgemm_matmul_args."""
    layout = "w4a8_sglang" if grouping == "spans" else p.format
    a, a_scale, rows = p.a[None], p.a_scale[None], slice(None)
    if grouping == "masked":
        a, a_scale, rows = p.masked(p.a_scale)
    if layout == "block_fp8" and not row_major_scales:
        a_scale = a_scale.mT.contiguous().mT  # column-major, as DeepGEMM is given them
    out = torch.full((a.shape[0] * a.shape[1], p.n), math.nan, dtype=BF16)
    kind = {"a_dtype": dtype_code(BF16)} if layout in WEIGHT_ONLY else {"a_scale": scales(a_scale)}
    args = structure(
        "matmul_args",
        grouping=enumerator(grouping),
        experts=p.e,
        rows=len(out),
        n=p.n,
        k=p.k,
        a=a.data_ptr(),
        a_pitch=p.k * a.itemsize,
        **kind,
        a_scale_rows=1,
        **weight_members(layout, weights),
        out=out.data_ptr(),
        out_dtype=dtype_code(BF16),
        **options,
    )
    span_sizes = None
    if grouping == "masked":
        args.groups, args.expected_rows = p.counts.data_ptr(), math.ceil(p.m / p.e)
    elif grouping != "dense":
        args.groups = p.offsets.data_ptr()
    if grouping == "spans":
        span_sizes = p.sglang_sizes()
        args.span_sizes = span_sizes.data_ptr()
        args.a_scale = structure("scales", data=a_scale.data_ptr())
    chosen = "" if library else describe(our_library().list_plans(args, multiprocessors())[0])
    library, scratch, plan = library or our_library(), None, None
    if row_major_scales and (size := library.function("scratch_bytes")(args)):
        scratch = torch.empty(size, dtype=torch.uint8)  # as the operator gives it
        plan = structure("plan", scratch=scratch.data_ptr())
    held = p, a, a_scale, weights, span_sizes, scratch, out
    return Call(Launch(library, "matmul", args, held, plan), lambda _: out[rows], out, chosen)


def launch_of(call: Call) -> Launch:
    assert isinstance(call.run, Launch)
    return call.run


def contenders(
    p: GemmProblem, other_builds: list[Library], all_forms: bool
) -> dict[str, Callable[[GemmProblem], Call]]:
    def ours(p: GemmProblem, grouping: str = "", **options: Any) -> Call:
        grouping = grouping or ("offsets" if p.case.experts else "dense")
        return matmul(p, copy_of_weights(p, grouping), grouping, **options)

    forms: dict[str, dict[str, Any]] = {results.OURS: {}}
    if p.format in WITH_FAST_SUM:
        forms[results.FAST_SUM] = {"fast_sum": True}
    if all_forms:
        forms[results.BATCH_INVARIANT] = {"batch_invariant": True}
        if p.format == "block_fp8":
            forms[results.ROW_MAJOR_SCALES] = {"row_major_scales": True}
        if p.format == "w4a8" and p.case.experts:
            forms[results.SGLANG_LAYOUT] = {"grouping": "spans"}
    forms |= {name_of(library): {"library": library} for library in other_builds}
    return {name: functools.partial(ours, **options) for name, options in forms.items()}
