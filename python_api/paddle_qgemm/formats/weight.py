"""A quantized weight on the host, unpacked. All cutting, padding and joining goes through it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .checks import check_array, check_shape
from .table import get
from .tiling import TILE, ArraySpec, RowIndex, Shape, pad, pad_groups, tiles
from .traits import Format, ScaleBlock


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight [N, K] or [E, N, K]: `(values - zeros) * (scales * global_scales)`.

    Nothing here rounds, apart from `quantize` and `fit`. Results may share their input's memory.

    Attributes:
        values: one to a byte. Integers are signed, so int4 is int8 from -8 to 7.
        scales: float32, one for each of the format's scale blocks.
        zeros: int8 beside each scale and signed as the values are, if the format has zero points.
        global_scales: float32, if the format has them. There is one for each channel, since those
            of joined parts and of experts may differ.
    """

    format: Format
    values: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None = None
    global_scales: np.ndarray | None = None

    def __post_init__(self) -> None:
        format, shape = self.format, self.shape
        specs = {"scales": ArraySpec(format.scale_shape(shape), ("float32",))}
        if format.zero_points:
            specs["zeros"] = ArraySpec(format.scale_shape(shape), ("int8",))
        if format.global_scale:
            specs["global_scales"] = ArraySpec(shape[:-1], ("float32",))
        _check_groups(format, shape, self.scales.shape)
        for name in ("scales", "zeros", "global_scales"):
            if (name in specs) == ((array := getattr(self, name)) is None):
                raise ValueError(f"{format.name} {'needs' if name in specs else 'has no'} {name}")
            if array is not None:
                check_array(name, array, specs[name])

    @classmethod
    def of(
        cls,
        format: Format | str,
        values: np.ndarray,
        scales: np.ndarray,
        zeros: np.ndarray | None = None,
        global_scales: np.ndarray | float | None = None,
        group: int | None = None,
    ) -> "QuantizedWeight":
        """Take a weight as checkpoints have it.

        Args:
            scales: in any floating-point dtype.
            zeros: None for symmetric weights.
            global_scales: one in all, for each expert or for each channel.
            group: how many weights along K share a scale, if more than the format's do.
        """
        format, shape = _record(format), values.shape
        check_shape("values", shape)
        scales = scales.astype(np.float32, copy=False)
        if format.zero_points and zeros is None:
            zeros = np.zeros(scales.shape, np.int8)
        if group and group != format.group_size:
            scales = _spread("scales", scales, group, format, shape)
            zeros = None if zeros is None else _spread("zeros", zeros, group, format, shape)
        channels = None if global_scales is None else per_channel(global_scales, shape[:-1])
        return cls(format, values, scales, zeros, channels)

    @classmethod
    def quantize(
        cls, format: Format | str, weight: np.ndarray, **options: Any
    ) -> "QuantizedWeight":
        """Round a floating-point weight. A sparse format takes `prune=` and `mask=`."""
        return cls.from_arrays(format, _record(format).quantize(weight, **options))

    @classmethod
    def prune_and_quantize(cls, format: Format | str, weight: np.ndarray) -> "QuantizedWeight":
        """Quantize any weight, pruning it by magnitude if the format is sparse."""
        return cls.from_arrays(format, _record(format).prune_and_quantize(weight))

    @classmethod
    def zero(cls, format: Format | str, shape: Shape) -> "QuantizedWeight":
        return cls.quantize(format, np.zeros(shape, np.float32))

    @classmethod
    def unpack(
        cls, format: Format | str, arrays: Mapping[str, np.ndarray], shape: Shape
    ) -> "QuantizedWeight":
        return cls.from_arrays(format, _record(format).unpack(arrays, shape))

    @classmethod
    def from_arrays(cls, format: Format | str, arrays: Sequence[np.ndarray]) -> "QuantizedWeight":
        """Take what one of a format's own functions returns."""
        format = _record(format)
        values, scales, *third = arrays
        if format.global_scale:
            return cls(format, values, scales, None, *third)
        return cls(format, values, scales, *third)

    @classmethod
    def join(cls, parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Put weights one after the other along N."""
        check_joinable(parts[0].format, [part.shape for part in parts])
        axis = len(parts[0].shape) - 2
        return _merge(parts, lambda arrays: np.concatenate(arrays, axis))

    @classmethod
    def stack(cls, experts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        return _merge(experts, np.stack)

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """What the format's own functions take."""
        arrays = self.values, self.scales, self.zeros, self.global_scales
        return tuple(array for array in arrays if array is not None)

    def __getitem__(self, experts: int | slice) -> "QuantizedWeight":
        return self.from_arrays(self.format, [array[experts] for array in self.arrays])

    def dequantize(self) -> np.ndarray:
        return self.format.dequantize(*self.arrays)

    def pack(self) -> dict[str, np.ndarray]:
        return self.format.pack(*self.arrays)

    def fit(self) -> tuple["QuantizedWeight", int]:
        """Return it as `pack` will hold it, and how many groups had to be rounded for that."""
        values, scales, rounded = self.format.fit(self.values, self.scales)
        return replace(self, values=values, scales=scales), rounded

    def to(self, format: Format | str) -> "QuantizedWeight":
        """Return the same numbers in a format that holds them."""
        format = _record(format)
        if not format.holds(self.format):
            raise ValueError(f"{format.name} cannot hold a {self.format.name} weight as it is")
        return self.of(
            format, self.values, self.scales, self.zeros, self.global_scales, self.format.group_size
        )

    def cut(self, rows: range | None = None, columns: range | None = None) -> "QuantizedWeight":
        """Return these output and input channels. The rows may have a step."""
        (n, k), (height, width) = self.shape[-2:], self.format.scale_block
        rows, columns = range(n) if rows is None else rows, range(k) if columns is None else columns
        self.format.check_cut(rows, columns)
        along_k = [_blocks(columns, width)] if width else []
        blocks: RowIndex = (..., _blocks(rows, height), *along_k)
        return QuantizedWeight(
            self.format,
            self.values[..., _blocks(rows, 1), _blocks(columns, 1)],
            self.scales[blocks],
            None if self.zeros is None else self.zeros[blocks],
            None if self.global_scales is None else self.global_scales[..., _blocks(rows, 1)],
        )

    def pad(self, n: int, k: int) -> "QuantizedWeight":
        """Fill it up to [..., n, k] with weights of zero."""
        if self.shape[-2:] == (n, k):
            return self
        blocks, group = self.format.scale_shape((n, k)), self.format.group_size or k
        return QuantizedWeight(
            self.format,
            pad(self.values, n, k)
            if self.zeros is None
            else pad_groups(self.values, self.zeros, group, n, k),
            pad(self.scales, *blocks),
            None if self.zeros is None else pad(self.zeros, *blocks),
            None if self.global_scales is None else pad(self.global_scales, n),
        )


def check_joinable(format: Format, shapes: Sequence[Shape]) -> None:
    got = ", ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
    if len({(*shape[:-2], shape[-1]) for shape in shapes}) > 1:
        raise ValueError(f"weights may differ in N alone; got {got}")
    if any(shape[-2] % format.scale_block.rows for shape in shapes[:-1]):
        raise ValueError(
            f"{format.scale_block.rows} channels share a scale in {format.name}, so every N but "
            f"the last must be a multiple of that; got {got}. "
            "Join the weights before they are quantized"
        )


def per_channel(scales: np.ndarray | float, channels: Shape) -> np.ndarray:
    """Spread a scale of a whole weight, or one for each expert, over `channels`, [N] or [E, N]."""
    array, experts = np.asarray(scales).astype(np.float32, copy=False), channels[:-1]
    if array.shape == (*channels, 1):
        return array[..., 0]
    if array.size == 1:
        return np.full(channels, array.item(), np.float32)
    if array.shape in (experts, (*experts, 1), (*experts, 1, 1)):
        return array.repeat(channels[-1]).reshape(channels)
    return array


def cut_packed(
    format: Format, arrays: Mapping[str, np.ndarray], shape: Shape, rows: range, columns: range
) -> dict[str, np.ndarray]:
    """Copy a part of a packed [N, K] weight. Whole tiles need no unpacking."""
    on_tiles = (
        channels.start % TILE == 0 and (channels.stop % TILE == 0 or channels.stop == size)
        for channels, size in zip((rows, columns), shape, strict=True)
    )
    if format.row_major or not all(on_tiles):
        part = QuantizedWeight.unpack(format, arrays, shape).cut(rows, columns)
        return replace(part, values=part.values.copy(), scales=part.scales.copy()).pack()
    own, narrow, wide = {}, format.layout((TILE, TILE)), format.layout((TILE, 2 * TILE))
    for key, spec in format.layout((len(rows), len(columns))).items():
        bands = arrays[key].reshape(tiles(shape[0]), -1)[_blocks(rows, TILE)]
        if narrow[key] != wide[key]:  # scales of whole channels have no axis for K
            bands = bands.reshape(len(bands), tiles(shape[1]), -1)[:, _blocks(columns, TILE)]
        own[key] = bands.copy().reshape(spec.shape)
    return own


def _record(format: Format | str) -> Format:
    return format if isinstance(format, Format) else get(format)


def _blocks(channels: range, size: int) -> slice:
    if not channels:
        return slice(0)
    return slice(channels.start // size, -(-channels.stop // size), channels.step)


def _check_groups(format: Format, values: Shape, scales: Shape) -> None:
    k, group = values[-1], format.group_size
    if group and scales[:-1] == values[:-1] and scales[-1] not in (0, -(-k // group)):
        raise ValueError(
            f"scales of shape {list(scales)} mean groups of {-(-k // scales[-1])} along K = {k}; "
            f"{format.name} has groups of {group}"
        )


def _spread(name: str, array: np.ndarray, group: int, format: Format, shape: Shape) -> np.ndarray:
    """Repeat what belongs to a coarse group for each of the format's groups within it."""
    own = format.group_size or shape[-1]
    if group % own and group < shape[-1]:
        raise ValueError(f"{format.name} has groups of {own}, so it cannot hold groups of {group}")
    coarse = ScaleBlock(format.scale_block.rows, group).shape(shape)
    check_array(name, array, ArraySpec(coarse, (array.dtype.name,)))
    return array[..., np.arange(0, shape[-1], own) // group].reshape(format.scale_shape(shape))


def _merge(
    parts: Sequence[QuantizedWeight], merge: Callable[[Sequence[np.ndarray]], np.ndarray]
) -> QuantizedWeight:
    if len(names := {part.format.name for part in parts}) > 1:
        raise ValueError(f"weights must have one format; got {' and '.join(sorted(names))}")
    alike = zip(*(part.arrays for part in parts), strict=True)
    return QuantizedWeight.from_arrays(parts[0].format, [merge(arrays) for arrays in alike])
