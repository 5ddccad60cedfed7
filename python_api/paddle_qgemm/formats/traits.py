"""The record that holds all that the rest of the package knows about a weight format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np

from .tiling import TILE, ArraySpec, Shape

# Values and scales, with no padding; then the zero points or global scales, if a format has them.
Quantized = tuple[np.ndarray, ...]


class ScaleBlock(NamedTuple):
    """The weights that share a scale. Both sizes divide 128, since weights are cut there."""

    rows: int
    columns: int | None  # None is the whole row

    def shape(self, weight: Shape) -> Shape:
        """Return the shape of a weight's scales. Scales of whole rows have no axis for K."""
        *experts, n, k = weight
        rows = (*experts, -(-n // self.rows))
        return rows if self.columns is None else (*rows, -(-k // self.columns))


PER_CHANNEL = ScaleBlock(1, None)
PER_GROUP = ScaleBlock(1, TILE)
PER_BLOCK = ScaleBlock(TILE, TILE)

_BITS = {"e4m3": 8, "e2m1": 4, "int4": 4, "int8": 8}


def _always_fits(values: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    return values, scales, 0


@dataclass(frozen=True, kw_only=True)
class Format:
    """A weight format. Its functions take weights of shape [N, K] or [E, N, K].

    Outside this folder, reach those functions through `QuantizedWeight`.

    Attributes:
        name: what users, stored files and the operators call it.
        value_type: the numbers that its values are, such as "e4m3", "e2m1", "int4" or "int8".
        scale_block: the weights that share a scale.
        zero_points: whether an integer beside each scale is taken from the values first.
        global_scale: whether the scales are multiplied by a second one, in float32.
        sparse: whether it is 2:4 sparse. If so, `quantize` also takes `prune=` and `mask=`.
        row_major: whether the packed arrays are the FP8 values, with padded rows, and the float32
            scales as they are. Such tensors need no repacking.
        bytes_per_weight: what a GEMM reads for each weight, apart from negligible scales.
        x_granularity: what shares a scale in the activations. "token" also allows one for all.
            None means that they stay in 16 bits.
        needs_x_scale: whether unscaled activations are refused.
        has_fast_sum: whether the sum can stay in the FP8 tensor core, which is less accurate.
        packs_on_gpu: whether gpu_kernels/pack/ makes it too. If not, a GPU tensor goes to the host.
        quantize: rounds a floating-point weight to values and scales.
        dequantize: turns values and scales into a float32 weight.
        fit: returns values and scales as `pack` will hold them, and how many scales' weights it
            had to round for that. What `quantize` and `unpack` return always fits.
        layout: the arrays that the kernels read, by name: "data", "scale" and perhaps "meta".
        pack: turns values and scales into those arrays, losslessly if they fit. The converter joins
            the arrays of bands of 128 rows along their first axis, so each is packed on its own.
        unpack: the inverse of `pack`, given the weight's shape.
    """

    name: str
    value_type: str
    scale_block: ScaleBlock
    zero_points: bool = False
    global_scale: bool = False
    sparse: bool = False
    row_major: bool = False
    bytes_per_weight: float
    x_granularity: Literal["token", "block"] | None = "token"
    needs_x_scale: bool = True
    has_fast_sum: bool = False
    packs_on_gpu: bool = False
    quantize: Callable[..., Quantized]
    dequantize: Callable[..., np.ndarray]
    fit: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, int]] = _always_fits
    layout: Callable[[Shape], dict[str, ArraySpec]]
    pack: Callable[..., dict[str, np.ndarray]]
    unpack: Callable[[Mapping[str, np.ndarray], Shape], Quantized]

    @property
    def bits(self) -> int:
        return _BITS[self.value_type]

    @property
    def group_size(self) -> int | None:
        """How many weights along K share a scale. None is all of them."""
        return self.scale_block.columns

    @property
    def weight_only(self) -> bool:
        return self.x_granularity is None

    def scale_shape(self, shape: Shape) -> Shape:
        return self.scale_block.shape(shape)

    def check_cut(self, rows: range, columns: range) -> None:
        """Refuse a part of a weight that would need other scales."""
        height, width = self.scale_block
        splits_rows = rows and (rows.start % height or (height > 1 and rows.step > 1))
        if splits_rows or (columns and columns.start % (width or 1)):
            raise ValueError(
                f"a part starts at [{rows.start}, {columns.start}], among weights that share a "
                f"scale in {self.name}"
            )

    def joins_packed(self, shapes: Sequence[Shape]) -> bool:
        """Whether packed weights join end to end. A tile that two would share is built anew."""
        return self.row_major or not any(shape[-2] % TILE for shape in shapes[:-1])

    def holds(self, other: "Format") -> bool:
        """Whether a weight of `other` has the same values in this format, which `to` then gives."""
        if self.zero_points and other.value_type.startswith("int"):
            # Signed values stay as they are in more bits, and a group's halves share its scale.
            return self.bits >= other.bits and (other.group_size or 0) % (self.group_size or 1) == 0
        numbers = attrgetter("value_type", "scale_block", "zero_points", "global_scale")
        return bool(numbers(self) == numbers(other))

    def prune_and_quantize(self, weight: np.ndarray) -> Quantized:
        """Quantize any weight, pruning it by magnitude if the format is sparse."""
        return self.quantize(weight, prune="magnitude") if self.sparse else self.quantize(weight)
