"""The other libraries' linear layers, each with the quantizer that it runs with in an engine.

A peer makes its own copy of a weight, and returns the layer: given x, that returns the call.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..cases import FOUR_BIT_WEIGHTS, FP8_WEIGHTS
from ..libraries import (
    MACHETE_FORMATS,
    by_token,
    humming_layer,
    humming_options,
    load_deep_gemm,
    machete_layer,
    sgl,
)
from ..timing import Run
from ..weights import BF16, FP8, BandedWeight

Layer = Callable[[Tensor], Run]
Peer = Callable[[BandedWeight], Layer]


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


COMPILING = deepgemm, humming, humming_fp8


def peers_in(format: str) -> list[Peer]:
    """A peer with 16-bit activations competes wherever it takes the same four-bit weights."""
    if format in FP8_WEIGHTS:
        return [deepgemm] if format == "block_fp8" else [sglang, torch_fast]
    peers: list[Peer] = [humming, humming_fp8] if format in FOUR_BIT_WEIGHTS else [humming]
    return [*peers, machete] if format in MACHETE_FORMATS else peers
