"""The steps between the GEMMs that several peers share. Most are SGLang's kernels."""

from typing import Any

import torch
from torch import Tensor

from ..libraries import sgl
from ..weights import BF16, FP8
from . import glue
from .problem import Routed

I32, F32 = torch.int32, torch.float32


def empty(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.empty(shape, dtype=dtype)


def align(b: Routed, ids: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Slots sorted by expert and padded to `size`; each tile's expert; the padded count."""
    e = b.experts.e
    room = b.slots * size if b.slots <= e else b.slots + (e + 1) * (size - 1)
    result = empty(room, dtype=I32), empty(-(-room // size), dtype=I32), empty(1, dtype=I32)
    sgl().moe_align_block_size(ids, e + 1, size, *result, empty(e + 2, dtype=I32), True)
    return result


def sort_slots(b: Routed, ids: Tensor) -> list[Tensor]:
    """Offsets; both GEMMs' sizes; each row's token; each slot's row."""
    e = b.experts.e
    result = [empty(*shape, dtype=I32) for shape in ([e + 1], [e, 3], [e, 3], [b.slots], [b.slots])]
    sgl().prepare_moe_input(ids, result[0], None, *result[1:], e, b.experts.i, b.experts.h)
    return result


def by_group(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    q, scale = empty(*x.shape, dtype=FP8), empty(len(x), x.shape[1] // 128, dtype=F32)
    sgl().sgl_per_token_group_quant_8bit(x, q, scale, 128, 1e-10, -448, 448, False)
    return q, scale


def swiglu(y: Tensor) -> Tensor:
    out = empty(len(y), y.shape[1] // 2)
    sgl().silu_and_mul(out, y)
    return out


def combine(b: Routed, y: Tensor, weights: Tensor, rows: Tensor | None = None) -> Tensor:
    h, top_k = b.experts.h, b.experts.top_k
    out = empty(b.tokens, h)
    glue.combine[b.tokens, h // 512](y, rows, weights, out, h, top_k, rows is not None, num_warps=2)
    return out
