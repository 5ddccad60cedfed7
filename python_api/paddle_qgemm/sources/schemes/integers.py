"""What all integer schemes share: `(value - zero) * scale`, in groups along K."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...formats import QuantizedWeight
from ...formats.tiling import TILE, Shape
from ...storage.files import FileTensor
from ..quantization import Stated
from ..weight import Tensors, Weight
from .scales import Unreadable, checked_floats, describe, group_size, read_floats

# Given a weight, its bits and some rows, these return signed int8: a code less 2 ** (bits - 1).
Decoder = Callable[[Weight, int, range], np.ndarray]

_INT4_FORMATS = {TILE: "w4a16", 64: "w4a16_g64", 32: "w4a16_g32"}


def unpack(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Return the first `count` codes of each row, from its lowest bit up, as signed values."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        codes = stream
    elif bits == 4:
        pairs = stream.astype(np.uint16)
        codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    else:
        each = np.unpackbits(stream, -1, count * bits, "little").reshape(len(stream), count, bits)
        codes = np.packbits(each, -1, "little")[..., 0]
    return (codes[:, :count] - np.uint8(1 << bits - 1)).view(np.int8)


def in_words(weight: Weight, bits: int, rows: range) -> np.ndarray:
    """Decode rows that fill words along K."""
    return unpack(weight.parts["codes"].read_rows(rows), bits, weight.shape[1])


def across_words(words: FileTensor, bits: int, rows: range) -> np.ndarray:
    """Return the words that hold these rows, where a column fills words along N."""
    size = 8 * words.dtype.itemsize
    return words.read_rows(range(rows.start * bits // size, -(-rows.stop * bits // size))).T


@dataclass(frozen=True, slots=True)
class Integers:
    """Reads the parts "codes", "scale" [N, groups], and perhaps "zeros" and "order"."""

    bits: int
    group: int
    values: Decoder
    zeros: Decoder | None
    format: str | None

    def __call__(self, weight: Weight, rows: range) -> QuantizedWeight | np.ndarray:
        values, scale = self.values(weight, self.bits, rows), weight.parts["scale"]
        scales = read_floats(scale, rows if scale.shape[0] > 1 else range(1))
        scales = np.broadcast_to(scales, (len(rows), scale.shape[1]))
        zeros = self.zeros(weight, self.bits, rows) if self.zeros else None
        if self.format:
            return QuantizedWeight.of(self.format, values, scales, zeros, group=self.group)
        order = weight.parts.get("order")
        groups = order.read() if order else np.arange(values.shape[1]) // self.group
        floats = values.astype(np.float32)
        if zeros is not None:
            floats -= zeros[:, groups]
        with np.errstate(all="ignore"):  # the slab refuses what is not finite, and names it
            return floats * scales[:, groups]


def integer_weight(
    name: str,
    shape: Shape,
    parts: Tensors,
    originals: tuple[FileTensor | None, ...],
    stated: Stated,
    bits: int,
    values: Decoder,
    zeros: Decoder | None = None,
) -> Weight:
    """`zeros` is None for symmetric weights. The part "order" gives each input channel's group."""
    scale, k = checked_floats(parts["scale"]), shape[-1]
    is_single = scale.shape == (*shape[:-2], 1, 1)
    if not (scale.shape[:-1] == shape[:-1] or is_single) or not scale.nbytes:
        raise Unreadable(f"{describe(scale)} for a weight of {list(shape)}")
    if order := parts.get("order"):
        size = _size_of_ordered_groups(order, shape, scale)
    else:
        size = group_size(scale, k, stated.group_sizes)
        if stated.in_activation_order and size < k:
            raise Unreadable(
                f"{name} has its groups in activation order, by desc_act or actorder, but no g_idx "
                "says which channels they hold"
            )
    format, scheme = None, f"int{bits} in activation order"
    if size:
        parts = {key: part for key, part in parts.items() if key != "order"}
        format = _narrowest_format(bits, size if size < k else 0, zeros is None)
        scheme = f"int{bits} in groups of {size}"
    return Weight(
        name,
        shape,
        parts,
        Integers(bits, size or k, values, zeros, format),
        tuple(filter(None, originals)),
        format,
        None if format else scheme,
        stated.fp8_activations,
        "nk",
    )


def _narrowest_format(bits: int, group: int, is_symmetric: bool) -> str | None:
    """A group of 0 is the whole channel. Narrower integers lose nothing in wider ones."""
    if bits > 4:
        return None if group % TILE else "w8a16"
    if is_symmetric and group % TILE == 0:
        return "w4a8"
    return next((format for size, format in _INT4_FORMATS.items() if group % size == 0), None)


def _size_of_ordered_groups(order: FileTensor, shape: Shape, scale: FileTensor) -> int | None:
    """Return None if its groups are not runs of neighbours."""
    k = shape[-1]
    if order.shape != (*shape[:-2], k) or order.dtype.kind != "i":
        raise Unreadable(f"{order.name} is {list(order.shape)} for {k} input channels")
    groups = order.read().reshape(-1, k)
    if groups.min() < 0 or groups.max() != scale.shape[-1] - 1:
        raise Unreadable(
            f"{scale.name} has {scale.shape[-1]} groups for {k} input channels, but {order.name} "
            f"numbers them from {groups.min()} to {groups.max()}"
        )
    size = max(1, int((groups[0] == 0).sum()))
    return size if (groups == np.arange(k) // size).all() else None
