"""What the solver may round to. Weights are [E, K, N] here: a row for each input channel."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ..formats import Format, QuantizedWeight, e4m3, sparse_fp8, w4a8, wna16
from ..formats.scales import round_up_to
from .arrays import Array, library_of, round_mantissa, to_host

_QUAD = 4
_REACHES = 14.5, 15, 15.5, 16, 16.75, 17.5  # the steps that a group's range may span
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
        self._xp = xp = library_of(channels)
        members, k, n = channels.shape
        self._values = xp.empty(channels.shape, np.int8)
        self._scales = xp.zeros((members, k // span_of(format), n), np.float32)
        self._zeros = xp.zeros_like(self._scales)

    def begin_span(self, first: int, channels: Array, pivots: Array) -> None:
        """Take the candidate whose errors cost the output least: each counts over its pivot."""
        xp, group = self._xp, first // self._integers.group
        scales, zeros = self._scales[:, group], self._zeros[:, group]
        costs, least = xp.square(1 / pivots)[:, None], xp.full_like(scales, np.inf)
        amax = xp.maximum(abs(channels).max(axis=1), e4m3.MIN_AMAX)
        candidates = _asymmetric_grids if self._format.zero_points else _symmetric_grids
        for scale, points in candidates(channels, amax):
            steps = channels / scale[:, None]
            whole = xp.rint(steps)
            for zero in points:
                errors = whole.clip(w4a8.MIN - zero[:, None], w4a8.MAX - zero[:, None])
                errors -= steps
                errors *= errors
                cost = (costs @ errors)[:, 0] * xp.square(scale / amax)  # lest it underflow
                scales[:] = xp.where(cost < least, scale, scales)
                zeros[:] = xp.where(cost < least, zero, zeros)
                least = xp.minimum(cost, least)

    def round(self, index: int, channel: Array) -> Array:
        group = index // self._integers.group
        scale, zero = self._scales[:, group], self._zeros[:, group]
        self._values[:, index] = values = self._integers.nearest(channel / scale, zero, self._xp)
        return (values - zero) * scale

    def room(self, block: slice) -> tuple[Array, Array, Array]:
        """Return the step of each of these rounded weights, and how many it may go down and up."""
        values = self._values[:, block].astype(np.float32)
        size = self._integers.group
        steps = self._scales[:, block.start // size : block.stop // size].repeat(size, axis=1)
        return steps, w4a8.MIN - values, w4a8.MAX - values

    def move(self, block: slice, steps: Array) -> None:
        self._values[:, block] += self._xp.rint(steps).astype(np.int8)

    def result(self, member: int, places: np.ndarray) -> QuantizedWeight:
        groups = places[:: self._integers.group] // self._integers.group
        parts = (self._values, places), (self._scales, groups), (self._zeros, groups)
        values, scales, zeros = (to_host(_columns(array[member], own)) for array, own in parts)
        points = zeros.astype(np.int8) if self._format.zero_points else None
        return QuantizedWeight(self._format, values, scales, points)


def _symmetric_grids(channels: Array, amax: Array) -> Iterator[tuple[Array, list[Array]]]:
    """Yield the candidates of `w4a8.choose_scales`, on the weights' device."""
    xp = library_of(channels)
    extreme = xp.where(channels.max(axis=1) > -channels.min(axis=1), -amax, amax)
    for reach in w4a8._REACHES:
        yield round_mantissa(extreme / reach, 7), [xp.zeros_like(amax)]


def _asymmetric_grids(channels: Array, amax: Array) -> Iterator[tuple[Array, list[Array]]]:
    """Yield scales, each with the zero points to try.

    Both that are next to the range's centre are tried, since one end may hold the costlier weights.
    The last two grids recover weights that were symmetric integers.
    """
    xp = library_of(channels)
    high, low = xp.maximum(channels.max(axis=1), e4m3.MIN_AMAX), xp.minimum(channels.min(axis=1), 0)
    radius, centre = high / 2 - low / 2, high / 2 + low / 2
    for reach in _REACHES:
        scale = round_up_to(radius / (reach / 2), "bfloat16")
        above = xp.rint(-centre / scale)
        yield scale, [zero.clip(w4a8.MIN, w4a8.MAX) for zero in (above - 1, above)]
    yield round_up_to(amax / w4a8.MAX, "bfloat16"), [xp.zeros_like(amax)]
    yield round_up_to(amax / -w4a8.MIN, "bfloat16"), [-(high > -low).astype(np.float32)]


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
