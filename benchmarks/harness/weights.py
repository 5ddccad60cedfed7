"""Seeded random weights: their numbers for the peers and the reference, and our packed bytes.

Each band of 128 channels is packed on its own. So a weight is a few random bands in a random order,
and the package's own NumPy packer lays out gigabytes at once. Every band has an address of its own,
so no cache can tell.
"""

import functools
import itertools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from paddle_qgemm import formats
from paddle_qgemm.formats.tiling import TILE

from .cases import FP8_WEIGHTS

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16

BANDS = 11
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]  # by code
E2M1_RMS, INT4_RMS, INT8_RMS = 2.9, 4.6, 74  # of codes that are drawn uniformly

Packed = dict[str, Tensor]


class Numbers(NamedTuple):
    """w = (values - zeros) * scale * global_scale, with each scale spread over its block."""

    values: Tensor  # FP8, int8, or uint8 with an e2m1 code in each
    scale: Tensor  # [..., N or N / 128, groups along K]
    zeros: Tensor | None = None  # int8, shaped as the scales
    global_scale: float = 1.0


def prune_two_of_four(w: Tensor) -> None:
    """Zeroes the two smallest of every four. Comparing them is much quicker than sorting."""
    places = w.view(-1, 4).unbind(1)
    sizes = [place.abs() for place in places]
    larger = torch.zeros(4, len(sizes[0]), dtype=torch.uint8)  # how many beat each of the four
    for first, second in itertools.combinations(range(4), 2):
        first_wins = sizes[first] > sizes[second]
        larger[first] += ~first_wins
        larger[second] += first_wins
    for place, count in zip(places, larger, strict=True):
        place.masked_fill_(count >= 2, 0)


def draw_bands(format: str, k: int, coarse: bool) -> Numbers:
    """The scales about keep the variance of the input. Each kind is as checkpoints have it."""
    shape = BANDS, TILE, k

    def scales(rows: int, groups: int, rms: float = 1) -> Tensor:
        return (torch.rand(BANDS, rows, groups) + 0.5) / (rms * k**0.5)

    if format in FP8_WEIGHTS:
        w = torch.randn(shape, dtype=BF16)
        if format == "sparse_fp8":
            prune_two_of_four(w)
        if format == "block_fp8":
            return Numbers(w.to(FP8), scales(1, k // TILE))
        return Numbers(w.to(FP8), scales(1 if coarse else TILE, 1).expand(-1, TILE, 1))
    if format == "w8a16":  # symmetric and per channel, as FastDeploy's wint8
        values = torch.randint(-127, 128, shape, dtype=torch.int8)
        return Numbers(values, scales(TILE, 1, INT8_RMS).to(BF16))

    groups = formats.get(format).scale_shape(shape)[-1]
    if format == "mxfp4":
        # Humming rounds a group that lies more than 11 exponents below its expert's largest, so a
        # wider spread than these four would have it multiply other values than we do.
        middle = 127 - round(math.log2(E2M1_RMS * k**0.5))
        exponents = torch.randint(middle - 2, middle + 2, (BANDS, TILE, groups), dtype=torch.int32)
        codes = torch.randint(len(E2M1), shape, dtype=torch.uint8)
        return Numbers(codes, (exponents << 23).view(torch.float32))
    if format == "nvfp4":
        whole = 1 / (128 * E2M1_RMS * k**0.5)
        codes = torch.randint(len(E2M1), shape, dtype=torch.uint8)
        return Numbers(codes, (scales(TILE, groups, E2M1_RMS) / whole).to(FP8), None, whole)
    values, scale = torch.randint(-8, 8, shape, dtype=torch.int8), scales(TILE, groups, INT4_RMS)
    # Groups of 128 have zero points, as AWQ's do. The smaller groups are symmetric.
    zeros = torch.randint(-3, 3, scale.shape, dtype=torch.int8) if format == "w4a16" else None
    return Numbers(values, scale.to(BF16), zeros)


def scaled(values: Tensor, scale: Tensor, zeros: Tensor | None = None) -> Tensor:
    """A matrix in float32, with each scale spread over its block. uint8 values are e2m1 codes."""
    numbers = torch.tensor(E2M1)[values.int()] if values.dtype == torch.uint8 else values.float()
    (rows, columns), k = scale.shape, values.shape[1]
    blocks = numbers.view(rows, -1, columns, k // columns)
    if zeros is not None:
        blocks = blocks - zeros.float()[:, None, :, None]
    return (blocks * scale.float()[:, None, :, None]).view(-1, k)


def nibbles(values: Tensor) -> Tensor:
    """Two four-bit values in a byte, with the even place in the low half."""
    return (values[..., 1::2] << 4) | (values[..., 0::2] & 15)


class BandedWeight:
    """[E, N, K], with N and K multiples of 128. Its arrays are those of `Numbers`.

    With `coarse`, a per-channel FP8 scale is the same for 128 channels, so that the peers'
    block-scaled kernels can multiply by the same weight.
    """

    def __init__(self, format: str, e: int, n: int, k: int, coarse: bool = False) -> None:
        self.format, self.shape = format, (e, n, k)
        self._bands = draw_bands(format, k, coarse)
        self._order = torch.randint(BANDS, (e, n // TILE))
        self.global_scale = self._bands.global_scale

    def _in_order(self, bands: Tensor) -> Tensor:
        """From [BANDS, rows, columns] to [E, N / 128 * rows, columns]."""
        as_bytes = bands.contiguous().view(BANDS, -1).view(torch.uint8)
        whole = as_bytes.index_select(0, self._order.ravel()).view(bands.dtype)
        return whole.view(len(self._order), -1, bands.shape[-1])

    @functools.cached_property
    def values(self) -> Tensor:
        return self._in_order(self._bands.values)

    @functools.cached_property
    def scale(self) -> Tensor:
        return self._in_order(self._bands.scale)

    @functools.cached_property
    def zeros(self) -> Tensor | None:
        return None if self._bands.zeros is None else self._in_order(self._bands.zeros)

    @functools.cached_property
    def block_scale(self) -> Tensor:
        """[E, N / 128, K / 128], of a block_fp8 weight or a coarse one."""
        if self.format == "block_fp8":
            return self.scale
        return self.scale[:, ::TILE].expand(-1, -1, self.shape[2] // TILE).contiguous()

    @functools.cached_property
    def _real_bands(self) -> Tensor:
        values, scale, zeros, global_scale = self._bands
        flat = (None if part is None else part.flatten(0, 1) for part in (values, scale, zeros))
        return scaled(*flat).view(values.shape) * global_scale

    def real(self, expert: int) -> Tensor:
        """[N, K] in float32."""
        return self._real_bands[self._order[expert]].flatten(0, 1)

    @functools.cached_property
    def packed(self) -> Packed:
        layout, parts = formats.get(self.format).layout(self.shape), {}
        for name, array in self._bands_on_host().pack().items():
            as_bytes = torch.tensor(
                np.ascontiguousarray(array).reshape(BANDS, 1, -1).view(np.uint8)
            )
            dtype = getattr(torch, array.dtype.name)
            parts[name] = self._in_order(as_bytes).view(dtype).view(layout[name].shape)
        return parts

    def copy_of_packed(self) -> Packed:
        return {name: part.clone() for name, part in self.packed.items()}

    def _bands_on_host(self) -> formats.QuantizedWeight:
        values, scale, zeros, global_scale = self._bands
        kinds = {FP8: ml_dtypes.float8_e4m3fn, torch.uint8: ml_dtypes.float4_e2m1fn}
        numbers = values.view(torch.int8).cpu().numpy().view(kinds.get(values.dtype, np.int8))
        scales = scale.float().cpu().numpy()
        return formats.QuantizedWeight.of(
            self.format,
            numbers,
            scales[..., 0] if self.format in ("sparse_fp8", "fp8") else scales,
            None if zeros is None else zeros.cpu().numpy(),
            global_scale if self.format == "nvfp4" else None,
            group=self.shape[2] if self.format == "w8a16" else None,
        )
