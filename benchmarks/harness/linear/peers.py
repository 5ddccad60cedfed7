"""The other libraries' linear layers, each with the quantizer that it runs with in an engine.

A peer makes its own copy of a weight, and returns the layer: given x, that returns the call.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..cases import FORMATS, FOUR_BIT_WEIGHTS, FP8_WEIGHTS, LinearCase
from ..libraries import (
    MACHETE_FORMATS,
    MSLK_INT4_FORMATS,
    by_token,
    cutlass_w4a8,
    flashinfer_few_rows,
    humming_layer,
    humming_options,
    load_deep_gemm,
    machete_layer,
    mslk,
    mslk_int4,
    sgl,
    vllm,
)
from ..timing import Run
from ..weights import BF16, FP8, BandedWeight

Layer = Callable[[Tensor], Run]
Peer = Callable[[BandedWeight], Layer]

FLASHINFER_MOST_ROWS = 24


def _layer_of(forward: Callable[[Tensor], Tensor]) -> Layer:
    return lambda x: functools.partial(forward, x)


def bfloat16(w: BandedWeight) -> Layer:
    """cuBLAS on the unquantized weight."""
    weight = w.real(0).to(BF16).T
    return _layer_of(lambda x: x @ weight)


def sglang(w: BandedWeight) -> Layer:
    weight, weight_scale = w.values[0].clone().T, w.scale[0]

    def forward(x: Tensor) -> Tensor:
        q, scale = by_token(x)
        return sgl().fp8_scaled_mm(q, weight, scale, weight_scale, BF16, None)

    return _layer_of(forward)


def torch_fast(w: BandedWeight) -> Layer:
    """PyTorch's GEMM with its fast sum, after SGLang's quantizer."""
    weight, weight_scale = w.values[0].clone().T, w.scale[0].T.contiguous()

    def forward(x: Tensor) -> Tensor:
        q, scale = by_token(x)
        return torch._scaled_mm(q, weight, scale, weight_scale, out_dtype=BF16, use_fast_accum=True)

    return _layer_of(forward)


def mslk_fp8(w: BandedWeight) -> Layer:
    """With its fast sum, which is its default, after SGLang's quantizer."""
    weight, weight_scale = w.values[0].clone(), w.scale[0, :, 0].contiguous()

    def forward(x: Tensor) -> Tensor:
        q, scale = by_token(x)
        return mslk().f8f8bf16_rowwise(q, weight, scale.view(-1), weight_scale)

    return _layer_of(forward)


def flashinfer(w: BandedWeight) -> Layer:
    """One kernel, which quantizes its own input."""
    weight, weight_scale, n = w.values[0].clone(), w.scale[0], w.shape[1]

    def forward(x: Tensor) -> Tensor:
        out = x.new_empty(len(x), n)
        flashinfer_few_rows().run(x, weight, weight_scale, 0.0, out)
        return out

    return _layer_of(forward)


def deepgemm(w: BandedWeight) -> Layer:
    """After SGLang's quantizer, which writes the scales as DeepGEMM reads them."""
    weight, (_, n, k) = (w.values[0].clone(), w.scale[0]), w.shape

    def forward(x: Tensor) -> Tensor:
        rows, q = len(x), torch.empty(x.shape, dtype=FP8)
        scale, out = torch.empty(k // 128, -(-rows // 4) * 4).T[:rows], x.new_empty(rows, n)
        sgl().sgl_per_token_group_quant_8bit(x, q, scale, 128, 1e-10, -448, 448, False)
        load_deep_gemm().fp8_gemm_nt((q, scale), weight, out, compiled_dims="nk")
        return out

    return _layer_of(forward)


def _humming(w: BandedWeight, fp8_inputs: bool) -> Layer:
    layer = humming_layer(w, 0, fp8_inputs)
    return lambda x: functools.partial(layer, x, **humming_options(layer, len(x), "dense"))


def humming(w: BandedWeight) -> Layer:
    return _humming(w, fp8_inputs=False)


def humming_fp8(w: BandedWeight) -> Layer:
    """It quantizes its own input."""
    return _humming(w, fp8_inputs=True)


def machete(w: BandedWeight) -> Layer:
    return _layer_of(machete_layer(w))


def vllm_w4a8(w: BandedWeight) -> Layer:
    """Its CUTLASS kernel, after SGLang's quantizer."""
    words, _, tables, channel_scale = (part[0].clone() for part in cutlass_w4a8(w))
    weight, weight_scale = words.T, channel_scale[:, None]

    def forward(x: Tensor) -> Tensor:
        q, scale = by_token(x)
        return vllm().cutlass_w4a8_mm(q, weight, tables, 128, weight_scale, scale, None, None)

    return _layer_of(forward)


def mslk_w4a8(w: BandedWeight) -> Layer:
    """After SGLang's quantizer."""
    words, _, tables, channel_scale = (part[0].clone() for part in cutlass_w4a8(w))
    weight = words.view(torch.int8)

    def forward(x: Tensor) -> Tensor:
        q, scale = by_token(x)
        return mslk().f8i4bf16_shuffled(q, weight, scale, channel_scale, tables)

    return _layer_of(forward)


def mslk_w4a16(w: BandedWeight) -> Layer:
    weight = [part[0] for part in mslk_int4(w)]
    return _layer_of(lambda x: mslk().bf16i4bf16_shuffled(x, *weight))


COMPILING = deepgemm, flashinfer, humming, humming_fp8


def peers_in(case: LinearCase) -> list[Peer]:
    """A peer with 16-bit activations competes wherever it takes the same four-bit weights."""
    by_channel = "sparse_fp8", "fp8"
    entrants: dict[Peer, tuple[str, ...]] = {
        sglang: by_channel,
        torch_fast: by_channel,
        mslk_fp8: by_channel,
        deepgemm: ("block_fp8",),
        flashinfer: ("block_fp8",) if case.rows <= FLASHINFER_MOST_ROWS else (),
        humming: tuple(format for format in FORMATS if format not in FP8_WEIGHTS),
        humming_fp8: FOUR_BIT_WEIGHTS,
        machete: MACHETE_FORMATS,
        vllm_w4a8: ("w4a8",),
        mslk_w4a8: ("w4a8",),
        mslk_w4a16: MSLK_INT4_FORMATS,
    }
    return [peer for peer, formats in entrants.items() if case.format in formats]
