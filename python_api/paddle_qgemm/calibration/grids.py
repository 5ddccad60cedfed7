"""What the solver may round to. Weights are [E, K, N] here: a row for each input channel."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from ..formats import Format, QuantizedWeight, e4m3, sparse_fp8, w4a8, wna16
from .arrays import Array, library_of, round_mantissa, to_host

_QUAD = 4
_SUBNORMAL_STEP = 2.0**-9  # e4m3 is evenly spaced below eight of these
# An e4m3 number is a bfloat16 too, so the upper half of its float32 finds its code.
_CODES = e4m3.encode((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)).view(np.uint8)
_NUMBERS = e4m3.decode(np.arange(256, dtype=np.uint8))


class Grid(Protocol):
    """Channels are numbered in the order in which they are rounded."""

    def begin_span(self, first: int, channels: Array, pivots: Array) -> None:
        """Decide for a span, from its weights as the errors of earlier spans have left them."""

    def round(self, index: int, channel: Array) -> Array:
        """Store a channel of that span, and return what the kernel will multiply by."""

    def result(self, member: int, places: np.ndarray) -> QuantizedWeight:
        """Return a weight as [N, K], on the host. `places` has its channels' numbers."""


def span_of(format: Format) -> int:
    """How many neighbouring channels share a decision: a scale, or a mask."""
    return format.group_size or _QUAD


class IntegerGrid:
    """GPTQ: each group gets its scale, and its zero point if any, when the solver reaches it."""

    def __init__(self, format: Format, channels: Array) -> None:
        self._format, self._integers = format, wna16.IntegerCodec(format.bits, span_of(format))
        self.limits = self._integers.lowest, self._integers.highest
        self._xp = xp = library_of(channels)
        members, k, n = channels.shape
        self._values = xp.zeros_like(channels)  # floats, since annealing goes between the integers
        self._scales = xp.zeros((members, k // span_of(format), n), np.float32)
        self._zeros = xp.zeros_like(self._scales)

    def begin_span(self, first: int, channels: Array, pivots: Array) -> None:
        """Take the candidate whose errors cost the output least: each counts over its pivot."""
        xp, (scales, zeros) = self._xp, self._grid_of(first)
        costs, least = xp.square(1 / pivots)[:, None], xp.full_like(scales, np.inf)
        amax = xp.maximum(abs(channels).max(axis=1), e4m3.MIN_AMAX)
        for scale, zero in self._candidates(channels, amax):
            steps = channels / scale[:, None]
            steps -= self._integers.nearest(steps, zero[:, None], xp) - zero[:, None]
            steps *= steps
            cost = (costs @ steps)[:, 0] * xp.square(scale / amax)  # relative, lest it underflow
            scales[:] = xp.where(cost < least, scale, scales)
            zeros[:] = xp.where(cost < least, zero, zeros)
            least = xp.minimum(cost, least)

    def _candidates(self, channels: Array, amax: Array) -> Iterable[tuple[Array, Array]]:
        """Return the scales and zero points that plain rounding tries, on the weights' device."""
        xp = self._xp
        if self._format.zero_points:
            return self._integers.candidates(channels, "bfloat16", xp)
        extreme = xp.where(channels.max(axis=1) > -channels.min(axis=1), -amax, amax)
        return [(round_mantissa(extreme / r, 7), xp.zeros_like(amax)) for r in w4a8.REACHES]

    def round(self, index: int, channel: Array) -> Array:
        scale, zero = self._grid_of(index)
        self._values[:, index] = values = self._integers.nearest(channel / scale, zero, self._xp)
        return (values - zero) * scale

    def groups(self) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Yield each group's channels, and views of its values, scales and zero points."""
        size = self._integers.group
        for group in range(self._scales.shape[1]):
            span, own = slice(group * size, (group + 1) * size), slice(group, group + 1)
            yield span, self._values[:, span], self._scales[:, own], self._zeros[:, own]

    def _grid_of(self, index: int) -> tuple[Array, Array]:
        group = index // self._integers.group
        return self._scales[:, group], self._zeros[:, group]

    def result(self, member: int, places: np.ndarray) -> QuantizedWeight:
        groups = places[:: self._integers.group] // self._integers.group
        values = to_host(_columns(self._values[member].astype(np.int8), places))
        scales, zeros = (to_host(_columns(a[member], groups)) for a in (self._scales, self._zeros))
        points = zeros.astype(np.int8) if self._format.zero_points else None
        return QuantizedWeight(self._format, values, scales, points)


class SparseFp8Grid:
    """SparseGPT: each quad keeps the two weights that would cost most to lose, rounded to FP8."""

    def __init__(self, format: Format, channels: Array) -> None:
        self._format = format
        xp = library_of(channels)
        self._values = xp.empty_like(channels)
        # Kept weights grow as they make up for pruned ones, and floating point has range to spare.
        self._scales = xp.maximum(4 * abs(channels).max(axis=1), e4m3.MIN_AMAX) / e4m3.MAX

    def begin_span(self, first: int, channels: Array, pivots: Array) -> None:
        self._kept = two_largest(channels / pivots[:, :, None])

    def round(self, index: int, channel: Array) -> Array:
        steps = _round_to_e4m3(channel / self._scales) * self._kept[:, index % _QUAD]
        self._values[:, index] = steps
        return steps * self._scales

    def result(self, member: int, places: np.ndarray) -> QuantizedWeight:
        values = _encode(_columns(self._values[member], places))
        return QuantizedWeight(self._format, values, to_host(self._scales[member]))


def two_largest(quads: Array) -> Array:
    """Mark the two largest magnitudes along axis 1, of length 4; of equal ones, the earlier."""
    a, b, c, d = (abs(quads[:, place]) for place in range(4))
    ab, ac, ad, bc, bd, cd = a >= b, a >= c, a >= d, b >= c, b >= d, c >= d
    wins = (ab, ac, ad), (~ab, bc, bd), (~ac, ~bc, cd), (~ad, ~bd, ~cd)
    return library_of(quads).stack([x & y | z & (x | y) for x, y, z in wins], axis=1)


def to_fp8(weight: Array) -> QuantizedWeight:
    """Round as `fp8.quantize` does, on the weight's device. Packing checks that it is 2:4."""
    scales = library_of(weight).maximum(abs(weight).max(axis=1), e4m3.MIN_AMAX) / e4m3.MAX
    values = _encode(_round_to_e4m3(weight / scales[:, None]))
    return QuantizedWeight(sparse_fp8.FORMAT, values, to_host(scales))


def dequantize(weight: QuantizedWeight, xp: Array) -> Array:
    """For any of the grids. Only the small numbers travel to the device."""
    if (group := weight.format.group_size) is None:
        numbers = xp.asarray(_NUMBERS).take(xp.asarray(weight.values.view(np.uint8)))
        return numbers * xp.asarray(weight.scales)[:, None]

    def spread(groups: np.ndarray) -> Array:
        return xp.asarray(groups).repeat(group, axis=1)[:, : weight.shape[1]]

    steps = xp.asarray(weight.values).astype(np.float32)
    if weight.zeros is not None:
        steps -= spread(weight.zeros)
    steps *= spread(weight.scales)
    return steps


def _round_to_e4m3(steps: Array) -> Array:
    xp = library_of(steps)
    small = xp.rint(steps / _SUBNORMAL_STEP) * _SUBNORMAL_STEP
    large = round_mantissa(steps.clip(-e4m3.MAX, e4m3.MAX), 3)
    return xp.where(abs(steps) < 8 * _SUBNORMAL_STEP, small, large)


def _encode(numbers: Array) -> np.ndarray:
    codes = library_of(numbers).asarray(_CODES).take(numbers.view(np.uint32) >> 16)
    return to_host(codes).view(e4m3.DTYPE)


def _columns(rows: Array, places: np.ndarray) -> Array:
    xp = library_of(rows)
    return xp.ascontiguousarray(rows[xp.asarray(places)].T)
