"""The layouts of paddle_qgemm.formats, made on the GPU: NumPy would take minutes at these sizes.

Each takes a Problem's w and w_scale, so N and K are multiples of 128.
"""

import torch
from torch import Tensor

from paddle_qgemm.formats.sparse_fp8 import KEPT_POSITIONS

from .problem import Problem

Weights = dict[str, Tensor]

STRIDED = ("fp8", "block_fp8")  # the formats whose scales are found by their strides


def sparse_fp8(w: Tensor, scale: Tensor) -> Weights:
    e, n, k = w.shape
    quads = w.view(torch.uint8).view(e, n, k // 4, 4)
    quads = quads.masked_fill(quads == 0x80, 0)  # -0.0
    zero = (quads == 0).unbind(-1)
    low, high, nibbles = torch.zeros(3, e, n, k // 4, dtype=torch.uint8)
    for first, second in reversed(KEPT_POSITIONS):  # of several that fit, the first wins
        dropped = [zero[place] for place in range(4) if place not in (first, second)]
        fits = dropped[0] & dropped[1]
        low, high = quads[..., first].where(fits, low), quads[..., second].where(fits, high)
        nibbles = nibbles.masked_fill(fits, first + 4 * second)
    data = torch.stack([low, high], -1).view(e, n // 128, 2, 64, k // 128, 64)
    words = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).view(torch.int32)
    words = words.view(e, n // 128, 8, 2, 8, k // 128, 2, 2)
    return {
        "data": data.permute(0, 1, 4, 3, 2, 5).reshape(e, n, k // 2),
        "meta": words.permute(0, 1, 5, 6, 2, 4, 7, 3).reshape(e, n, k // 32),
        "scale": scale.view(e, n // 16, 2, 8).transpose(2, 3).reshape(e, n),
    }


def row_major(w: Tensor, scale: Tensor) -> Weights:
    return {"data": w, "scale": scale}


def w4a8(w: Tensor, scale: Tensor) -> Weights:
    e, n, k = w.shape
    zigzag = ((w << 1) ^ (w >> 7)).view(torch.uint8)
    # Channels are (half, warp, h, g) and K is (pair, word, q, b); h picks the nibble.
    low, high = zigzag.view(e, n // 128, 2, 4, 2, 8, k // 128, 2, 4, 4, 4).unbind(4)
    tiles = (low | high << 4).permute(0, 1, 5, 2, 6, 3, 4, 8, 7, 9)
    return {
        "data": tiles.reshape(e, n // 128, k // 128, 8192),
        "scale": scale.view(e, n // 128, 128, k // 128).transpose(2, 3).contiguous(),
    }


def w4a8_sglang(w: Tensor, scale: Tensor) -> Weights:
    e, n, k = w.shape
    pack = 4 if k % 512 == 0 else 1
    return {
        "data": (w[..., 1::2] << 4) | (w[..., 0::2] & 15),
        "scale": scale.view(e, n, -1, pack).transpose(1, 2).reshape(e, -1, n * pack).contiguous(),
    }


def sglang_problem_sizes(p: Problem) -> Tensor:
    return torch.tensor([[p.n, rows, p.k] for rows in p.counts.tolist()], dtype=torch.int32)


PACKERS = {
    "sparse_fp8": sparse_fp8,
    "fp8": row_major,
    "block_fp8": row_major,
    "w4a8": w4a8,
    "w4a8_sglang": w4a8_sglang,
}
