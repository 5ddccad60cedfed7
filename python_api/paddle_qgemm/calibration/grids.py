"""What the solver may round to. Weights are [K, N] here: one row for each input channel."""

from typing import ClassVar, Protocol

import numpy as np

from ..formats import e4m3, two_four, w4a8
from ..formats.tiling import TILE


class Grid(Protocol):
    span: ClassVar[int]  # neighbouring channels that share a decision: a mask or a scale
    values: np.ndarray  # [K, N], as rounded so far
    scales: np.ndarray  # in the format's shape

    def __init__(self, channels: np.ndarray) -> None: ...

    def begin_span(self, indices: np.ndarray, channels: np.ndarray, pivots: np.ndarray) -> None:
        """Decide for a span, from its weights as the errors of earlier spans have left them."""

    def round(self, index: int, channel: np.ndarray) -> np.ndarray:
        """Store a channel of that span, and return what the kernel will multiply by."""


class Int4Grid:
    """GPTQ: each group of 128 gets its scale when the solver reaches it."""

    span: ClassVar[int] = TILE

    def __init__(self, channels: np.ndarray) -> None:
        self.values = np.empty(channels.shape, np.int8)
        self.scales = np.empty(w4a8.scale_shape(channels.T.shape), np.float32)

    def begin_span(self, indices: np.ndarray, channels: np.ndarray, pivots: np.ndarray) -> None:
        self._scale = w4a8.choose_scales(np.ascontiguousarray(channels.T))
        self.scales[:, indices[0] // TILE] = self._scale

    def round(self, index: int, channel: np.ndarray) -> np.ndarray:
        self.values[index] = w4a8.round_to_int4(channel / self._scale)
        return self.values[index] * self._scale


class SparseFp8Grid:
    """SparseGPT: each quad keeps the two weights that would cost most to lose, rounded to FP8."""

    span: ClassVar[int] = 4

    def __init__(self, channels: np.ndarray) -> None:
        self.values = np.empty(channels.shape, e4m3.DTYPE)
        # Kept weights grow as they make up for pruned ones, and floating point has range to spare.
        self.scales = e4m3.scale_for(4 * np.abs(channels).max(axis=0))

    def begin_span(self, indices: np.ndarray, channels: np.ndarray, pivots: np.ndarray) -> None:
        self._kept = dict(zip(indices, two_four.magnitude_mask(channels.T / pivots).T, strict=True))

    def round(self, index: int, channel: np.ndarray) -> np.ndarray:
        self.values[index] = e4m3.encode(np.where(self._kept[index], channel / self.scales, 0))
        return e4m3.decode(self.values[index]) * self.scales
