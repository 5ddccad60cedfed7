"""Loads the peer libraries, and gives them copies of a weight in their own layouts."""

import functools
import importlib.util
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cases import WEIGHT_ONLY
from .weights import BF16, FP8, BandedWeight, nibbles

# What Machete has kernels for, with the formats' weights as they are drawn here.
MACHETE_FORMATS = "w4a8", "w4a16", "w4a16_g64", "w8a16"
# MSLK's int4 kernels with bfloat16 inputs need groups of 64 or more.
MSLK_INT4_FORMATS = "w4a8", "w4a16", "w4a16_g64"

FLASHINFER_MODULE = "fp8bs_gemm_decodem_sm90"
FP8_CODES = 127  # those that are positive or zero, and finite
LARGEST_GROUP_SCALE = 448 / 8  # times any int4, it must still fit in FP8

_FP8, _INT4, _FP4 = {"dtype": "float8e4m3"}, {"dtype": "uint4"}, {"dtype": "float4e2m1"}
_BLOCKS = {"group_size": 128, "group_size_n": 128, "scale_type": "block", "scale_dtype": "float32"}
_HUMMING_WEIGHTS: dict[str, dict[str, Any]] = {
    "sparse_fp8": _FP8,
    "fp8": _FP8,
    "block_fp8": {**_FP8, **_BLOCKS},
    "w4a8": {**_INT4, "group_size": 128},
    "mxfp4": {**_FP4, "group_size": 32, "scale_dtype": "float8e8m0"},
    "w4a16": {**_INT4, "group_size": 128, "has_zero_point": True},
    "w4a16_g64": {**_INT4, "group_size": 64},
    "w4a16_g32": {**_INT4, "group_size": 32},
    "w8a16": {"dtype": "uint8"},
    "nvfp4": {**_FP4, "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}


def _find(package: str, file: str, *folders: str) -> Path:
    """A package's file, with none of its Python imported: in its folder, or a bare copy's."""
    for entry in sys.path:
        for folder in folders:
            if (path := Path(entry, folder, file)).exists():
                return path
    raise ModuleNotFoundError(f"{package} is not installed")


def _load_operators(package: str, file: str, *folders: str) -> None:
    torch.ops.load_library(str(_find(package, file, *folders)))


@functools.cache
def sgl() -> Any:
    _load_operators("sglang-kernel", "common_ops.abi3.so", "sgl_kernel/sm90", "sgl_ops")
    return torch.ops.sgl_kernel


@functools.cache
def vllm() -> Any:
    _load_operators("vllm", "_C_stable_libtorch.abi3.so", "vllm", "vllm_ops")
    return torch.ops._C


@functools.cache
def mslk() -> Any:
    _load_operators("mslk-cuda", "mslk.so", "mslk")
    return torch.ops.mslk


@functools.cache
def flashinfer_few_rows() -> Any:
    """Its "specialized" block-FP8 kernel: a bare copy, or else its package compiles it."""
    try:
        library = _find("flashinfer-python", f"{FLASHINFER_MODULE}.so", "flashinfer_ops")
    except ModuleNotFoundError:
        recipes = importlib.import_module("flashinfer.jit.gemm")
        return getattr(recipes, f"gen_{FLASHINFER_MODULE}_module")().build_and_load()
    return importlib.import_module("tvm_ffi").load_module(str(library))


@functools.cache
def load_deep_gemm() -> Any:
    module = importlib.import_module("deep_gemm")
    module.set_pdl(True)  # off by default; it lets a GEMM start while its quantizer runs
    return module


@functools.cache
def vllm_deep_gemm() -> Any:
    """vLLM's fork, under a name of its own, since SGLang's is in the same process."""
    path = _find("vllm", "deep_gemm/__init__.py", "vllm/third_party", "vllm_ops")
    spec = importlib.util.spec_from_file_location("vllm_deep_gemm", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.set_pdl(True)
    return module


def by_token(x: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    """SGLang's quantizer with a scale for each row."""
    q, scale = torch.empty(x.shape, dtype=FP8), torch.empty(len(x), 1)
    sgl().sgl_per_token_quant_fp8(x, q, scale)
    return q, scale


def words_of(w: BandedWeight) -> Tensor:
    """A copy of the values as int32, with integers in offset binary and the lowest k first."""
    if w.format == "w8a16":
        codes = w.values ^ -128
    elif w.values.dtype == torch.int8:
        codes = nibbles(w.values + 8)
    else:
        codes = nibbles(w.values) if w.values.dtype == torch.uint8 else w.values.clone()
    return codes.contiguous().view(torch.int32)


def e8m0_codes(w: BandedWeight) -> Tensor:
    """An mxfp4 weight's scales as bytes."""
    return (w.scale.view(torch.int32) >> 23).to(torch.uint8)


def sglang_w4a8(w: BandedWeight) -> dict[str, Tensor]:
    e, n, k = w.shape
    pack = 4 if k % 512 == 0 else 1
    scale = w.scale.view(e, n, -1, pack).transpose(1, 2).reshape(e, -1, n * pack)
    return {"data": nibbles(w.values), "scale": scale.clone(memory_format=torch.contiguous_format)}


class CutlassW4A8(NamedTuple):
    """The layout of CUTLASS's FP8 x int4 main loop, which vLLM and MSLK both use."""

    words: Tensor  # int32 [E, N, K / 8], reordered
    strides: Tensor  # of those, for vLLM's grouped GEMM
    tables: Tensor  # FP8 [E, K / 128, 8, N], though a channel's eight multiples lie together
    channel_scale: Tensor  # [E, N]


def two_level_scales(w: BandedWeight) -> tuple[Tensor, Tensor]:
    """A w4a8 weight's scales as FP8 [E, K / 128, N] times float32 [E, N]. This rounds them."""
    scale = w.scale.float().mT
    channel_scale = scale.amax(1) / LARGEST_GROUP_SCALE
    return (scale / channel_scale[:, None]).contiguous().to(FP8), channel_scale.contiguous()


@functools.lru_cache(maxsize=2)  # a block's two weights, which its cases and both libraries share
def cutlass_w4a8(w: BandedWeight) -> CutlassW4A8:
    """vLLM lays it out, since it does so on the GPU and MSLK on one core of the host."""
    e, n, _ = w.shape
    group_scale, channel_scale = two_level_scales(w)
    words, strides = vllm().cutlass_encode_and_reorder_int4b_grouped(
        nibbles(w.values).view(torch.int32)
    )
    # The host makes the tables, slowly, so it makes only one for each code.
    codes = torch.arange(FP8_CODES, dtype=torch.uint8).view(FP8)
    by_code = vllm().cutlass_pack_scale_fp8(codes).view(torch.int64)
    tables = by_code[group_scale.view(torch.uint8).int()].view(FP8).view(e, -1, 8, n)
    return CutlassW4A8(words, strides, tables, channel_scale)


def mslk_int4(w: BandedWeight) -> tuple[Tensor, Tensor, Tensor]:
    """A copy for bfloat16 inputs: the values, and [E, groups, N] scales and offsets."""
    scale = w.scale.mT.clone(memory_format=torch.contiguous_format)
    offsets = torch.zeros_like(scale) if w.zeros is None else (-scale * w.zeros.mT).contiguous()
    experts = zip(nibbles(w.values), scale, strict=True)
    return torch.stack([mslk().preshuffle_i4(*each)[0] for each in experts]), scale, offsets


def humming_layer(w: BandedWeight, experts: int, fp8_inputs: bool = True) -> Any:
    """0 experts is a dense layer. A weight-only format always has bfloat16 inputs."""
    from humming.layer import HummingLayer

    inputs = None
    if fp8_inputs and w.format not in WEIGHT_ONLY:
        inputs = {**_FP8, "group_size": 128} if w.format == "block_fp8" else dict(_FP8)
    config = dict(_HUMMING_WEIGHTS[w.format])
    layer = HummingLayer(
        *w.shape[1:], config, inputs, num_experts=experts or None, torch_dtype=BF16
    ).cuda()
    tensors = {"weight": words_of(w), "weight_scale": w.scale}
    if w.format == "mxfp4":
        tensors["weight_scale"] = e8m0_codes(w).view(torch.float8_e8m0fnu)
    if w.format == "nvfp4":
        tensors["weight_scale_2"] = torch.full([w.shape[0]], w.global_scale)
    if w.zeros is not None:  # eight channels to a word, lowest first: [E, N / 8, groups]
        tensors["zero_point"] = nibbles(w.zeros.mT + 8).contiguous().view(torch.int32).mT
    for name, tensor in tensors.items():
        slot = getattr(layer, name)
        slot.data = tensor.to(slot.dtype, copy=True).contiguous().view(slot.shape)
    layer.transform()
    return layer


def humming_options(layer: Any, rows: int, gemm_type: str) -> dict[str, Any]:
    """Its own tuning for these rows. Unless it is told, it compiles a kernel for every range."""
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer.humming_config, shape_m=rows, gemm_type=gemm_type)
    options = {"tuning_config": json.dumps(tuning)}
    if gemm_type != "dense":
        options["compute_config"] = json.dumps({"gemm_type": gemm_type})
    return options


def machete_layer(w: BandedWeight) -> Callable[[Tensor], Tensor]:
    """vLLM's kernel for a dense weight and bfloat16 inputs."""
    bits = 8 if w.format == "w8a16" else 4
    bias = 1 << bits - 1
    # vLLM's id of an unsigned integer type: its bits, its bias, and that it has no NaN.
    kind = bits << 8 | (bias if w.zeros is None else 0) << 17 | 1 << 50
    packed = vllm().machete_prepack_B(words_of(w)[0].T, BF16, kind, BF16)
    scale = w.scale[0].T.clone(memory_format=torch.contiguous_format)
    offsets = None if w.zeros is None else (-scale * (w.zeros[0].T + bias)).contiguous()
    group = w.shape[2] // len(scale)
    return lambda x: vllm().machete_mm(
        x, packed, kind, None, scale, offsets, group, None, None, None
    )
