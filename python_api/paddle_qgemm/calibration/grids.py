"""What the solver may round to. Weights are [K, N] here: one row for each input channel."""

from typing import ClassVar, Protocol

import numpy as np

from ..formats import e4m3, w4a8
from ..formats.tiling import TILE
from .arrays import Array, library_of, round_mantissa, to_host

_SUBNORMAL_STEP = 2.0**-9  # e4m3 is evenly spaced below eight of these


class Grid(Protocol):
    span: ClassVar[int]  # neighbouring channels that share a decision: a mask or a scale

    def __init__(self, channels: Array) -> None: ...

    def begin_span(self, indices: np.ndarray, channels: Array, pivots: Array) -> None:
        """Decide for a span, from its weights as the errors of earlier spans have left them."""

    def round(self, index: int, channel: Array) -> Array:
        """Store a channel of that span, and return what the kernel will multiply by."""

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the [K, N] values and the format's scales, on the host."""


class Int4Grid:
    """GPTQ: each group of 128 gets its scale when the solver reaches it."""

    span: ClassVar[int] = TILE

    def __init__(self, channels: Array) -> None:
        self._xp = xp = library_of(channels)
        self._values = xp.empty(channels.shape, np.int8)
        self._scales = xp.empty(w4a8.scale_shape(channels.T.shape), np.float32)

    def begin_span(self, indices: np.ndarray, channels: Array, pivots: Array) -> None:
        """Search the candidates of `w4a8.choose_scales`, on the weights' device."""
        xp, high, low = self._xp, channels.max(axis=0), channels.min(axis=0)
        amax = xp.maximum(xp.maximum(high, -low), e4m3.MIN_AMAX)
        extreme = xp.where(high > -low, -amax, amax)
        best, least = extreme, xp.full_like(amax, np.inf)
        for reach in w4a8._REACHES:
            scale = round_mantissa(extreme / reach, 7)
            steps = channels / scale
            steps -= self._to_int4(steps)
            error = xp.einsum("kn,kn->n", steps, steps) * xp.square(scale / amax)
            best, least = xp.where(error < least, scale, best), xp.minimum(error, least)
        self._scales[:, indices[0] // TILE] = self._scale = best

    def round(self, index: int, channel: Array) -> Array:
        self._values[index] = steps = self._to_int4(channel / self._scale)
        return steps * self._scale

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        return to_host(self._values), to_host(self._scales)

    def _to_int4(self, steps: Array) -> Array:
        return self._xp.rint(steps).clip(w4a8.MIN, w4a8.MAX)


class SparseFp8Grid:
    """SparseGPT: each quad keeps the two weights that would cost most to lose, rounded to FP8."""

    span: ClassVar[int] = 4

    def __init__(self, channels: Array) -> None:
        self._xp = xp = library_of(channels)
        self._values = xp.empty_like(channels)
        # Kept weights grow as they make up for pruned ones, and floating point has range to spare.
        self._scales = xp.maximum(4 * abs(channels).max(axis=0), e4m3.MIN_AMAX) / e4m3.MAX

    def begin_span(self, indices: np.ndarray, channels: Array, pivots: Array) -> None:
        ranks = self._xp.argsort(-abs(channels / pivots[:, None]), 0, kind="stable").argsort(0)
        self._kept = dict(zip(indices, ranks < 2, strict=True))

    def round(self, index: int, channel: Array) -> Array:
        xp = self._xp
        steps = xp.where(self._kept[index], channel / self._scales, np.float32(0))
        small = xp.rint(steps / _SUBNORMAL_STEP) * _SUBNORMAL_STEP
        large = round_mantissa(steps.clip(-e4m3.MAX, e4m3.MAX), 3)
        self._values[index] = steps = xp.where(abs(steps) < 8 * _SUBNORMAL_STEP, small, large)
        return steps * self._scales

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        return e4m3.encode(to_host(self._values)), to_host(self._scales)
