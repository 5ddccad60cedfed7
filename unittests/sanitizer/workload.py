"""Launches every kernel through the C interface. Arguments: the tool, a share, of how many."""

import itertools
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from paddle_qgemm import formats
from support import c_interface, reference, variants
from support.accuracy import assert_same_bits
from support.c_interface import call, dtype_code, enumerator, matmul_args, structure
from support.numbers import BF16, FP8, FP16, FP32, blocks
from support.problems import FORMATS, GROUPINGS, SGLANG, Case, draw

from . import memory
from .memory import DeviceArray, blank

RACECHECK_LIBRARY = Path(__file__).parents[2] / "build" / "libqgemm_racecheck.so"


def scales(array):
    """[experts, rows, K blocks], whose axes of length 1 broadcast."""
    experts, rows, k_blocks = array.shape
    return structure(
        "scales",
        data=DeviceArray(array),
        expert_stride=rows * k_blocks * (experts > 1),
        row_stride=k_blocks * (rows > 1),
        block_stride=k_blocks > 1,
    )


def gemm(rng, case, bad_groups=None):
    problem = draw(rng, case)
    operands = {"groups": problem.groups, "bias": problem.bias}
    if case.format == SGLANG:
        operands["w"], w_scale = problem.sglang_weight()
        operands["groups"], operands["span_sizes"] = problem.sglang_groups()
    else:
        packed = formats.get(case.format).pack(*problem.quantized_weight())
        operands.update(w=packed["data"], w_meta=packed.get("meta"))
        w_scale = packed["scale"]
    if bad_groups:
        operands["groups"] = np.array(bad_groups, np.int32)
    if case.grouping == "expert_index":
        operands["workspace"] = np.zeros(case.rows + 2, np.int32)
    operands["a"] = np.pad(problem.a.values[0], [(0, 0), (0, -case.k % 16)])

    row_major = case.format in ("fp8", "block_fp8")
    by_expert = case.grouping == "masked"
    a_scale = problem.a.scales.reshape(case.shape(-1)) if by_expert else problem.a.scales
    out = blank(case.shape(case.n), case.dtype)
    args = matmul_args(
        case,
        **{name: DeviceArray(array) for name, array in operands.items() if array is not None},
        a_pitch=operands["a"].shape[-1],
        a_scale=scales(a_scale),
        w_pitch=operands["w"].shape[-1],
        w_scale=scales(problem.w.scales if row_major else w_scale.reshape(1, 1, -1)),
        w_scale_dtype=dtype_code(w_scale.dtype),
        bias_expert_stride=case.n * (case.bias == "expert"),
        bias_dtype=dtype_code(case.bias_dtype),
        out=out,
    )
    call("matmul", args)
    if not bad_groups:
        problem.check(out.read())


def quantize_args(x, granularity, rows, k, pitch, counts=None):
    """The arguments, the codes and the scales of quantizing to [experts, rows, pitch]."""
    experts = len(x)
    width = blocks(k) if granularity == "per_block" else 1
    shape = (1,) if granularity.endswith("tensor") else (experts, rows, width)
    codes, scale = blank((experts, rows, pitch), FP8), DeviceArray(np.ones(shape, FP32))
    args = structure(
        "quantize_args",
        granularity=enumerator(granularity),
        experts=experts,
        capacity=x.shape[1],
        k=k,
        counts=counts and DeviceArray(np.array(counts, np.int32)),
        x=DeviceArray(x),
        x_dtype=dtype_code(x.dtype),
        q=codes,
        q_pitch=pitch,
        scale=scale,
        scale_expert_stride=rows * width,
        scale_row_stride=width,
        scale_block_stride=1,
        workspace=blank(2048, FP32),
    )
    return args, codes, scale


def quantize(rng, granularity, dtype, k, counts):
    x = rng.standard_normal((2, 3, k)).astype(dtype)
    args, codes, _ = quantize_args(x, granularity, 3, k, k, counts)
    call("quantize", args)
    used = np.arange(3) < np.array(counts or [3, 3])[:, None]
    static = np.ones(1, FP32) if granularity == "static_tensor" else None
    expected, _ = reference.quantize(x[used], granularity.split("_")[1], scale=static)
    assert_same_bits(codes.read()[used], expected)


def moe(rng, granularity, dtype, k, id_dtype):
    """The four kernels around the GEMMs, with ids on both sides of the range that is held."""
    tokens, top_k, experts = 37, 3, 5
    slots, pitch = tokens * top_k, k + -k % 16
    ids = rng.integers(-1, experts + 4, slots, id_dtype)
    offsets, rows = blank(experts + 1, np.int32), blank(slots, np.int32)
    route = {"first_expert": 2, "experts": experts, "id_bytes": ids.itemsize, "slots": slots}
    call(
        "moe_route",
        structure("route_args", **route, ids=DeviceArray(ids), offsets=offsets, rows=rows),
    )
    held = (ids >= 2) & (ids < 2 + experts)
    assert sorted(rows.read()[held]) == list(range(held.sum()))

    x = rng.standard_normal((1, tokens, k)).astype(dtype)
    each_token, _, _ = quantize_args(x, granularity, slots, k, pitch)
    call("moe_gather", structure("gather_args", quantize=each_token, rows=rows, top_k=top_k))
    gate_up = rng.standard_normal((1, slots, 2 * k)).astype(BF16)
    call("moe_swiglu", quantize_args(gate_up, granularity, slots, k, pitch, [held.sum()])[0])

    for weights in (BF16, FP16, FP32):
        out = blank((tokens, k), dtype)
        combine = structure(
            "combine_args",
            tokens=tokens,
            top_k=top_k,
            n=k,
            y=DeviceArray(np.ones((slots, k), BF16)),
            rows=rows,
            weights=DeviceArray(np.ones(slots, weights)),
            weights_dtype=dtype_code(weights),
            out=out,
            out_dtype=dtype_code(dtype),
        )
        call("moe_combine", combine)
        assert (out.read().astype(FP32) == held.reshape(tokens, -1).sum(1, keepdims=True)).all()


def kernel_cases(family, tool):
    """Each kernel's smallest problem, unsplit and split, and one that goes round its ring."""
    cases = {}
    for least_k in (1, variants.LONGER_THAN_ANY_RING):
        for (kernel, splits), case in variants.cheapest_cases(*family, least_k).items():
            # Racecheck records every access, so a large launch takes it minutes.
            if tool != "racecheck" or (least_k == 1 and splits == 1) or case.n <= 128:
                cases.setdefault((kernel, splits > 1, least_k), case)
    return dict.fromkeys(cases.values())


def steps(tool):
    """Every GEMM kernel; then the edges of every buffer; then the small kernels."""
    for family in variants.FAMILIES:
        yield from (partial(gemm, case=case) for case in kernel_cases(family, tool))

    for format in FORMATS:
        for grouping, rows in itertools.product(GROUPINGS, (1, 17, 129, 257)):
            n = 72 if rows == 17 or grouping == "dense" else 131
            case = Case(format, grouping, (0, rows), n, k=133, spare=0, bias="expert")
            yield partial(gemm, case=case)
        for grouping, groups in [("offsets", [-9, 99, 5, 1 << 30]), ("masked", [-9, 21, 1 << 30])]:
            yield partial(gemm, case=Case(format, grouping, (20,) * 3, spare=0), bad_groups=groups)

    granularities = ("static_tensor", "per_tensor", "per_token", "per_block")
    for granularity, dtype in itertools.product(granularities, (BF16, FP16, FP32)):
        for k, counts in [(272, None), (77, None), (40_000, [-1, 9]), (1077, [2, 3])]:
            yield partial(quantize, granularity=granularity, dtype=dtype, k=k, counts=counts)
    for granularity, dtype in itertools.product(granularities[2:], (BF16, FP16, FP32)):
        for k, id_dtype in [(272, np.int32), (77, np.int64)]:
            yield partial(moe, granularity=granularity, dtype=dtype, k=k, id_dtype=id_dtype)

    for format in FORMATS:  # several tiles for a block
        yield partial(gemm, case=Case(format, "offsets", (17,) * 300, n=64, k=16, spare=0))


def main():
    tool, share, shares = sys.argv[1], *map(int, sys.argv[2:])
    if tool == "racecheck":
        c_interface.KERNEL_LIBRARY = RACECHECK_LIBRARY
    start = time.monotonic()
    memory.use_first_gpu()
    for index, step in list(enumerate(steps(tool)))[share::shares]:
        print(f"{time.monotonic() - start:5.1f} s", step.func.__name__, step.keywords, flush=True)
        step(np.random.default_rng(index))
        memory.synchronize()


if __name__ == "__main__":
    main()
