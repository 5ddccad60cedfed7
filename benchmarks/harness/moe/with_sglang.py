"""SGLang's two FP8 blocks: on CUTLASS's grouped GEMM, and in Triton."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton.language as tl
from torch import Tensor

from ..libraries import by_token, sgl
from ..timing import Rotation
from ..weights import BandedWeight
from .problem import Forward, Routed
from .steps import align, by_group, combine, empty, sort_slots, swiglu

TRITON_MODULE = "fused_moe_triton_kernels"
# What that module imports from the rest of SGLang: these modules, and these queries among others.
MOCKED = (
    "batch_invariant_ops layers.moe.utils layers.quantization.fp8_kernel "
    "layers.quantization.int8_kernel utils"
)
QUERIES = "is_batch_invariant_mode_enabled is_hip is_cpu get_bool_env_var get_moe_padding_size"

TILE_MEMBERS = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "num_warps", "num_stages"
SHORT_TILES = [(16, 64, 4, 4), (16, 128, 4, 3), (32, 128, 4, 4)]
TALL_TILES = [(64, 128, 4, 3), (64, 128, 4, 4), (128, 128, 8, 4)]
WIDE_TILE = (128, 256, 8, 4)  # it does not go with block scales


def sglang_cutlass(b: Routed) -> Forward:
    experts, workspace = b.experts, empty(90000, dtype=torch.uint8)
    strides = {n: torch.full([experts.e], n) for n in (experts.h, experts.i, 2 * experts.i)}

    def gemm(q: Tensor, scale: Tensor, w: BandedWeight, sizes: Tensor, offsets: Tensor) -> Tensor:
        n, k = w.values.shape[1:]
        out = empty(b.slots, n)
        operands = q, w.values.mT, scale, w.block_scale.mT, strides[k], strides[k], strides[n]
        sgl().es_fp8_blockwise_scaled_grouped_mm(out, *operands, sizes, offsets[:-1], workspace)
        return out

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        offsets, first, second, tokens, rows = sort_slots(b, ids)
        sources = by_group(x)
        q, scale = (empty(b.slots, each.shape[1], dtype=each.dtype) for each in sources)
        for source, out in zip(sources, (q, scale), strict=True):
            sgl().shuffle_rows(source, tokens, out)
        y = gemm(q, scale, experts.gate_up, first, offsets)
        return combine(b, gemm(*by_group(swiglu(y)), experts.down, second, offsets), weights, rows)

    return forward


@functools.cache
def triton_gemm() -> Any:
    """Loads SGLang's Triton kernels without the rest of SGLang: a bare copy, or its package's."""
    spec = importlib.util.find_spec(TRITON_MODULE)
    if spec is None and (package := importlib.util.find_spec("sglang")) and package.origin:
        for path in Path(package.origin).parent.rglob(f"{TRITON_MODULE}.py"):
            spec = importlib.util.spec_from_file_location(TRITON_MODULE, path)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"neither sglang nor its {TRITON_MODULE}.py is installed")
    rest = mock.MagicMock(sglang_per_token_group_quant_fp8=by_group, scaled_fp8_quant=by_token)
    for name in QUERIES.split():
        setattr(rest, name, lambda *_: 0)
    sys.modules.update({f"sglang.srt.{name}": rest for name in MOCKED.split()})
    module = sys.modules[TRITON_MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.invoke_fused_moe_kernel


def sglang_triton(b: Routed) -> Forward:
    """Tuned for each case over a few tiles."""
    experts, gemm, block = b.experts, triton_gemm(), b.experts.format == "block_fp8"
    first, second = ((w.values, w.scale) for w in (experts.gate_up, experts.down))

    def forward(config: dict[str, int], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        order, out = align(b, ids, config["BLOCK_SIZE_M"]), empty(b.tokens, experts.h)
        y, z = empty(b.slots, 2 * experts.i), empty(b.tokens, experts.top_k, experts.h)
        routing = None, weights, ids, *order
        modes = config, tl.bfloat16, True, False, False, False, not block
        shape = [128, 128] if block else None
        gemm(x, first[0], None, y, None, first[1], *routing, False, experts.top_k, *modes, shape)
        gemm(swiglu(y), second[0], None, z, None, second[1], *routing, True, 1, *modes, shape)
        sgl().moe_sum_reduce(z, out, 1.0)
        return out

    def time(option: Forward) -> float:
        return Rotation([functools.partial(option, *call) for call in b.calls]).us_per_call()

    if b.slots < 12 * experts.e:
        tiles = SHORT_TILES
    elif b.slots < 100 * experts.e:
        tiles = SHORT_TILES[2:] + TALL_TILES[:2]
    else:
        tiles = TALL_TILES + ([] if block else [WIDE_TILE])
    configs = [
        dict(zip(TILE_MEMBERS, tile, strict=True), BLOCK_SIZE_K=128, GROUP_SIZE_M=1)
        for tile in tiles
    ]
    return min((functools.partial(forward, config) for config in configs), key=time)
